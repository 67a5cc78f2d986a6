"""`pack` of aligned columns and of whole documents. test_steps.py has its plain form."""

import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ringfeed import Loader, ReadError, read

EOS, PAD = {"ids": 1, "labels": -1, "weights": 0.5}, {"labels": -100}


def records_of(folder, documents):
    """A document's labels are its ids negated, and its weights are their quarters."""

    def column(change, kind):
        return pa.array([ids and [change(i) for i in ids] for ids in documents], kind)

    columns = {
        "ids": column(int, pa.list_(pa.int32())),
        "labels": column(lambda i: -i, pa.large_list(pa.int64())),
        "weights": column(lambda i: i / 4, pa.list_(pa.float32())),
    }
    pq.write_table(pa.table(columns), folder / "a.parquet")
    return read(folder / "a.parquet")


def pieces_of(batches):
    """Each run of positions from 0, as its ids. The other columns and the padding are checked."""
    for row in pa.Table.from_batches(batches).to_pylist():
        used = sum(row["attention_mask"])
        ids, padding = row["ids"][:used], len(row["ids"]) - used
        assert row["attention_mask"] == [1] * used + [0] * padding and used
        assert row["ids"][used:] == row["position_ids"][used:] == [0] * padding
        assert row["labels"] == [-i for i in ids] + [-100] * padding
        assert row["weights"] == [0.5 if i == 1 else i / 4 for i in ids] + [0] * padding
        starts = [at for at in range(used) if row["position_ids"][at] == 0]
        for start, stop in zip(starts, [*starts[1:], used], strict=True):
            assert row["position_ids"][start:stop] == list(range(stop - start))
            yield ids[start:stop]


@pytest.mark.parametrize("seed", range(30))
def test_aligned_columns_keep_every_token_and_whole_documents_stay_whole(tmp_path, seed):
    r = random.Random(seed)
    length, eos = r.choice([1, 7, 64]), r.choice([None, EOS])
    sizes = [r.choice([0, 1, length, r.randrange(2 * length)]) for _ in range(r.choice([9, 400]))]
    documents = [[r.randrange(2, 999) for _ in range(size)] for size in [1, *sizes]]
    documents.insert(r.randrange(9), None)
    due = [ids + [1] * bool(eos) for ids in documents if ids is not None]
    records = records_of(tmp_path, documents)
    options = {"eos": eos, "pad": PAD, "attention_mask": True, "labels": None}

    joined = records.pack(list(EOS), length, **options)
    pieces = pieces_of(Loader(joined, 5, num_workers=0))
    assert [i for piece in pieces for i in piece] == [i for ids in due for i in ids]

    whole = records.pack(list(EOS), length, split=False, truncate=True, **options)
    pieces = list(pieces_of(Loader(whole, 5, shuffle=r.random() < 0.5, num_workers=0)))
    cut = [ids[:length] for ids in due if ids]
    assert sorted(pieces) == sorted(cut)


def test_whole_documents_fill_their_rows_and_get_other_neighbours_each_epoch(tmp_path):
    sizes = np.random.default_rng(0).lognormal(np.log(30), 0.8, 2000).astype(int).clip(1, 400)
    records = records_of(tmp_path, [[number + 2] * size for number, size in enumerate(sizes)])
    packed = records.pack("ids", 400, split=False)
    assert packed.schema.names == ["ids", "position_ids"]

    def rows(batches):
        return [frozenset(row) - {0} for batch in batches for row in batch["ids"].to_pylist()]

    loader = Loader(packed, 8, shuffle=True, num_workers=0)
    first, second = rows(loader), rows(loader)
    assert len(first) == len(second) == packed.count() and sizes.sum() / (400 * len(first)) > 0.95
    assert sorted(number for row in second for number in row) == list(range(2, 2002))
    assert len(set(first) & set(second)) < len(first) / 5


@pytest.mark.parametrize(("name", "options"), [("labels", {}), ("y", {"labels": "y"})])
def test_labels_are_int64_and_neither_padding_nor_a_first_token_is_trained_on(name, options):
    ids = pa.array([[5, 6], [7, 8, 9]], pa.list_(pa.uint8()))
    packed = read(pa.table({"ids": ids, name: ids})).pack(["ids", name], 4, eos=1, pad=2, **options)
    assert packed.schema.field(name).type.value_type == pa.int64()
    assert pa.table(packed).to_pydict() == {
        "ids": [[5, 6, 1, 7], [8, 9, 1, 2]],
        name: [[-100, 6, 1, -100], [8, 9, 1, -100]],
        "position_ids": [[0, 1, 2, 0], [0, 1, 2, 0]],
    }
    with pytest.raises(TypeError, match="pass labels=None"):
        read(pa.table({name: [[0.5]]})).pack(name, 4, **options).head()


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_document_that_truncation_leaves_no_label_is_a_bad_row(tmp_path, is_cached):
    path = tmp_path / "a.jsonl"
    path.write_text('{"labels": [1, 2, 3, 4]}\n{"labels": [5, -100, -100, 6]}\n')

    def packed(**options):
        records = read(path, **options).cache(tmp_path) if is_cached else read(path, **options)
        return records.pack("labels", 3, split=False, truncate=True)

    place = "" if is_cached else r"a\.jsonl, line 2: "
    with pytest.raises(ReadError, match=f"{place}a document of 4 tokens has no label"):
        packed().head()
    loader = Loader(packed(on_error="skip"), 2, num_workers=0)
    with pytest.warns(UserWarning, match="Skipped"):
        assert [batch["labels"].to_pylist() for batch in loader] == [[[-100, 2, 3]]]
    assert loader.stats().skipped == 1


@pytest.mark.parametrize(
    ("column", "options", "message"),
    [
        ("ids", {"split": False, "eos": 1}, "4 tokens with its eos, but a row has 3"),
        ("ids", {"truncate": True}, "needs that too"),
        (["ids", "labels"], {"eos": {"ids": 1}}, r"needs a value for \['labels'\]"),
        (["ids", "labels"], {"pad": {"label": 1}}, r"names \['label'\]"),
        (["ids", "ids"], {}, "twice"),
        (["ids", "position_ids"], {}, "can't pack"),
        ("ids", {"labels": "targets"}, "labels names 'targets'"),
        ("ids", {"pad": 0.5}, "does not fit"),
    ],
)
def test_what_cannot_be_packed_says_why(tmp_path, column, options, message):
    with pytest.raises(ValueError, match=message):
        records_of(tmp_path, [[5, 6, 7]]).pack(column, 3, **options).head()


def test_columns_of_different_lengths_are_refused(tmp_path):
    pq.write_table(pa.table({"a": [[1, 2], [3]], "b": [[1], [2, 3]]}), tmp_path / "a.parquet")
    with pytest.raises(ValueError, match='2 values in "a" and 1 values in "b"'):
        read(tmp_path).pack(["a", "b"], 4).head()
