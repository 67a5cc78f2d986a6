"""`weights=` and `balance=`: rows are drawn with replacement, in proportion."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch

from ringfeed import Loader, mix, read
from ringfeed_readers.formats import files

ROWS = 20_000
IDS = np.arange(ROWS)
LABELS = np.searchsorted([10, 100, 1000], IDS, side="right")
TABLE = pa.table({"id": IDS, "label": LABELS, "weight": IDS % 4})


def drawn(records, column="id", batch_size=1000, **options):
    loader = Loader(records, batch_size, **{"seed": 0, "num_workers": 0} | options)
    return np.concatenate([np.asarray(batch[column]).copy() for batch in loader])


def shares(values):
    return np.unique(values, return_counts=True)[1] / len(values)


@pytest.mark.parametrize("weights", ["weight", IDS % 4, torch.tensor(IDS % 4 / 7), list(IDS % 4)])
def test_rows_are_drawn_in_proportion(weights):
    ids = drawn(read(TABLE), weights=weights)
    assert len(ids) == ROWS and (ids % 4).all()
    assert shares(ids % 4) == pytest.approx([1 / 6, 2 / 6, 3 / 6], abs=0.015)


def test_draws_are_independent_and_differ_by_epoch():
    loader = Loader(read(TABLE), ROWS, weights=np.ones(ROWS), seed=0, num_workers=0)
    first, second = (next(iter(loader))["id"].to_numpy().copy() for _ in range(2))
    assert len(set(first)) / ROWS == pytest.approx(1 - 1 / np.e, abs=0.01)
    assert len(set(first) | set(second)) / ROWS == pytest.approx(1 - 1 / np.e**2, abs=0.01)


@pytest.mark.parametrize("kind", [pa.int64(), pa.string(), pa.dictionary(pa.int8(), pa.string())])
def test_each_value_is_drawn_equally_often_and_so_is_each_of_its_rows(kind):
    labels = pa.array(LABELS, mask=LABELS == 2).cast(pa.string()).cast(kind)
    ids = drawn(read(TABLE.set_column(1, "label", labels)), balance="label")
    assert shares(LABELS[ids]) == pytest.approx([0.25] * 4, abs=0.015)
    assert shares(ids[ids < 10]) == pytest.approx([0.1] * 10, abs=0.02)


def test_a_part_of_a_split_is_balanced_over_its_own_rows():
    part, _ = read(TABLE).split([0.5, 0.5])
    ids = drawn(part, balance="label")
    assert set(ids) <= set(drawn(part))
    assert shares(LABELS[ids]) == pytest.approx([0.25] * 4, abs=0.02)


def test_ranks_share_out_the_draws_of_one_epoch():
    ranks = [drawn(read(TABLE), balance="label", rank=rank, world_size=2) for rank in (0, 1)]
    assert sorted(np.concatenate(ranks)) == sorted(drawn(read(TABLE), balance="label"))


def test_a_folder_is_balanced_with_no_file_opened(tmp_path, monkeypatch):
    for number in range(400):
        (tmp_path / "ab"[number < 20]).mkdir(exist_ok=True)
        (tmp_path / "ab"[number < 20] / f"{number}.wav").write_bytes(b"x")
    records = read(tmp_path)
    with monkeypatch.context() as patch:
        patch.delattr(files, "_from_disk")
        loader = Loader(records, 400, balance="label", seed=0, num_workers=0)
    assert next(iter(loader))["label"].to_numpy().mean() == pytest.approx(0.5, abs=0.1)


def test_a_dataset_is_balanced_as_the_error_advises():
    dataset = [{"label": label} for label in LABELS[:2000]]
    with pytest.raises(ValueError, match=r"1 / np.bincount\(labels\)\[labels\]"):
        Loader(dataset, 8, balance="label")
    labels = drawn(dataset, "label", weights=1 / np.bincount(LABELS[:2000])[LABELS[:2000]])
    assert shares(labels) == pytest.approx([0.25] * 4, abs=0.04)


def test_a_filter_or_a_csv_file_is_balanced_through_a_cache(tmp_path):
    (tmp_path / "a.csv").write_text("id,label\n" + "".join(f"{i},{LABELS[i]}\n" for i in IDS))
    for records in (read(tmp_path / "a.csv"), read(TABLE).filter(pc.field("id") > 8)):
        with pytest.raises(ValueError, match=r"balance=.*\.cache\("):
            Loader(records, 8, balance="label")
        labels = drawn(records.cache(tmp_path / "cache"), "label", balance="label")
        assert shares(labels) == pytest.approx([0.25] * 4, abs=0.015)


def test_a_state_is_refused_under_other_weights():
    state = Loader(read(TABLE), 8, weights=IDS).state_dict()
    for options in ({"weights": IDS + 1}, {"balance": "label"}, {"shuffle": "global"}):
        with pytest.raises(ValueError, match="weights="):
            Loader(read(TABLE), 8, **options).load_state_dict(state)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"weights": [1, 2]}, "20,000 rows"),
        ({"weights": IDS - 1}, "-1 for row 0"),
        ({"weights": np.where(IDS == 5, np.nan, 1)}, "nan for row 5"),
        ({"weights": IDS * 0}, "no number above 0"),
        ({"weights": ["a"] * ROWS}, "must be numbers"),
        ({"weights": "wait"}, "'wait', which is not in"),
        ({"balance": True}, "a column's name"),
        ({"weights": IDS, "balance": "label"}, "not both"),
    ],
)
def test_wrong_arguments_are_named(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        Loader(read(TABLE), 8, **options)


def test_a_mix_has_weights_of_its_own():
    with pytest.raises(ValueError, match="A mix takes no balance="):
        Loader(mix([read(TABLE)] * 2, [1, 1]), 8, balance="label", steps_per_epoch=1)
