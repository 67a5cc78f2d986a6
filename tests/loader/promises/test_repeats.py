"""`valid_column`, and the places of a batch's rows."""

import numpy as np
import pytest

from helpers.sequences import write_sequences
from helpers.writers import WRITERS, flat, ids_of
from ringfeed import Loader, read

RESULTS = {
    "arrow": {},
    "tensors": {"tensors": ["id"]},
    "named": {"tensors": {"id": "id", "valid": "valid"}},
    "transform": {"transform": lambda batch: {"id": batch["id"]}},
    "collate_fn": {"collate_fn": lambda rows: {"id": np.array([row["id"] for row in rows])}},
}


def halved(tmp_path):
    """Nearly all of its rows are the first of three ranks'."""
    records = read(write_sequences(tmp_path, [300], lengths=lambda row: 5))
    return records.filter(lambda batch: [i < 100 or i % 50 == 0 for i in batch["id"].to_pylist()])


@pytest.mark.parametrize("result", RESULTS)
def test_valid_rows_are_every_row_once_and_the_others_are_the_padded(tmp_path, result):
    records, own, options = halved(tmp_path), [], {"world_size": 3, "num_workers": 0}
    for rank in range(3):
        loader = Loader(records, 8, rank=rank, valid_column="valid", **options, **RESULTS[result])
        batches = list(loader)
        ids, valid = (
            np.concatenate([np.asarray(b[key]) for b in batches]) for key in ("id", "valid")
        )
        assert valid.dtype == bool and (~valid).sum() == loader.stats().padded
        own += ids[valid].tolist()
    assert loader.stats().padded > 50 and own == [*range(100), 100, 150, 200, 250]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"valid_column": "id"}, "another name"),
        ({"transform": lambda batch: batch[1:]}, "made 7 rows of 8"),
        ({"transform": lambda batch: 12}, "Return a dict"),
    ],
)
def test_a_batch_that_cannot_be_marked_says_why(tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(Loader(halved(tmp_path), 8, **{"valid_column": "ok", "num_workers": 0} | options))


def in_order_of_places(loaders):
    found = []
    for loader in loaders:
        for batch in loader:
            rows = loader._ringfeed_last_rows()
            assert rows.rows == len(batch)
            found += list(zip(rows.places.tolist(), ids_of(batch), strict=True))[: rows.own]
    return [row for _, row in sorted(found)]


@pytest.mark.parametrize("write", WRITERS)
def test_places_sort_all_ranks_rows_into_file_order(tmp_path, write):
    records = read(write(tmp_path, [700, 1, 333])).map_batches(lambda batch: batch)
    loaders = [Loader(records, 50, rank=r, world_size=3, num_workers=0) for r in range(3)]
    assert in_order_of_places(loaders) == list(range(1034))


def test_places_undo_buckets(tmp_path):
    records = read(write_sequences(tmp_path, [500, 77]))
    options = {"bucket_by": "tokens", "max_tokens": 400, "shuffle_buffer_bytes": 9000}
    loaders = [Loader(records, 50, rank=r, world_size=2, num_workers=0, **options) for r in (0, 1)]
    assert flat(map(ids_of, loaders[0]))[:50] != list(range(50))
    assert in_order_of_places(loaders) == list(range(577))
