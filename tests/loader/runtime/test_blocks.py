import datetime
import decimal
import random
import uuid
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

import ringfeed
from ringfeed._gather import Gather, Rows, permute
from ringfeed.runtime import blocks
from ringfeed.runtime.ring import Heap

N = 61


def columns(seed):
    r = random.Random(seed)

    def some(make):
        return [None if r.random() < 0.2 else make() for _ in range(N)]

    def number():
        return r.randrange(100)

    def text():
        return "é" * r.randrange(12)

    def numbers():
        return [r.choice([None, number()]) for _ in range(r.randrange(4))]

    def word():
        return f"w{r.randrange(seed, seed + 9)}"

    kinds = pa.array([r.randrange(2) for _ in range(N)], pa.int8())
    places = pa.array([kinds[:i].to_pylist().count(kinds[i].as_py()) for i in range(N)], pa.int32())
    members = [pa.array(some(number)), pa.array(some(text))]
    words = pa.dictionary(pa.int8(), pa.string())
    return {
        "null": pa.nulls(N),
        "bool": pa.array(some(lambda: r.random() < 0.5)),
        "int8": pa.array(some(number), pa.int8()),
        "uint64": pa.array(some(lambda: 2**64 - 1 - number()), pa.uint64()),
        "float16": pa.array(np.arange(N, dtype=np.float16)),
        "decimal": pa.array(some(lambda: decimal.Decimal(number())), pa.decimal128(9, 2)),
        "decimal256": pa.array(some(lambda: decimal.Decimal(number())), pa.decimal256(50, 2)),
        "date": pa.array(some(lambda: datetime.date(2000, 1, 1 + number() % 28))),
        "time": pa.array(some(number), pa.time32("ms")),
        "timestamp": pa.array(some(number), pa.timestamp("us", "UTC")),
        "interval": pa.array(some(lambda: (1, number(), 3)), pa.month_day_nano_interval()),
        "fixed_binary": pa.array(some(lambda: r.randbytes(3)), pa.binary(3)),
        "string": pa.array(some(text)),
        "large_binary": pa.array(some(lambda: r.randbytes(number())), pa.large_binary()),
        "string_view": pa.array(some(text), pa.string_view()),
        "list": pa.array(some(numbers)),
        "nested": pa.array(some(lambda: [numbers(), None]), pa.large_list(pa.list_(pa.int16()))),
        "list_view": pa.array(some(numbers), pa.list_view(pa.int32())),
        "large_list_view": pa.array(some(numbers), pa.large_list_view(pa.int32())),
        "fixed_list": pa.array(some(lambda: [text(), None]), pa.list_(pa.string(), 2)),
        "struct": pa.array(some(lambda: {"a": number(), "b": {"c": numbers()}})),
        "map": pa.array(some(lambda: [(text(), number())]), pa.map_(pa.string(), pa.int32())),
        "sparse_union": pa.UnionArray.from_sparse(kinds, members),
        "dense_union": pa.UnionArray.from_dense(kinds, places, members),
        "run_end": pa.RunEndEncodedArray.from_arrays([5, 6, 40, N], [word(), None, word(), "z"]),
        "dictionary": pa.array(some(word), words),
        "shared_dictionary": pa.DictionaryArray.from_arrays(kinds, ["a", None]),
        "dictionary_in_list": pa.array(some(lambda: [word(), word()]), pa.list_(words)),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(N * 6).reshape(N, 2, 3)),
        "uuid": pa.array(some(lambda: uuid.UUID(int=number()).bytes), pa.uuid()),
    }


def gathered(batches, rows):
    form = blocks.wire_schema(batches[0].schema)
    gather = Gather(form.layout, [blocks.export(batch) for batch in batches], rows)
    result = blocks.as_batch(blocks.source_in(blocks.write(gather, Heap())[1]), form.schema)
    result.validate(full=True)
    return result


@pytest.mark.parametrize("longest", [0, 1, 9])
def test_any_rows_of_any_type_are_copied(longest):
    r = random.Random(longest)
    batches = [pa.record_batch(columns(seed))[seed * 3 : N - seed] for seed in range(3)]
    values = [batch.to_pylist() for batch in batches]
    for _ in range(10):
        rows, expected = Rows(), []
        for _ in range(20):
            source, start, length = r.randrange(3), r.randrange(40), r.randint(0, longest)
            rows.add(source, start, length)
            expected += values[source][start : start + length]
        assert gathered(batches, rows).to_pylist() == expected


@pytest.mark.parametrize("shuffle", [False, True])
def test_every_type_survives_the_ring(tmp_path, shuffle):
    expected = []
    for shard in range(2):
        batch = pa.record_batch({"id": np.arange(N) + shard * N, **columns(shard)})
        with pa.ipc.new_stream(tmp_path / f"{shard}.arrow", batch.schema) as writer:
            writer.write_batch(batch)
        expected += batch.to_pylist()
    with ringfeed.Loader(ringfeed.read(tmp_path), 17, shuffle=shuffle, num_workers=1) as loader:
        batches = list(loader)
    for got in batches:
        got.validate(full=True)
        assert got.schema == batch.schema
    rows = [row for got in batches for row in got.to_pylist()]
    assert (sorted(rows, key=lambda row: row["id"]) if shuffle else rows) == expected


def test_a_slice_takes_none_of_its_parent_along():
    texts = pa.array(["long enough to be outside the view"] * 10_000, pa.string_view())
    batch = pa.record_batch({"text": texts})[:2]
    assert blocks.plan_copy([batch], blocks.wire_schema(batch.schema)).size < 1000


def test_rows_past_the_end_are_refused():
    rows = Rows()
    rows.add(0, 2, 2)
    with pytest.raises(ValueError, match="out of bounds"):
        gathered([pa.record_batch({"a": [1, 2, 3]})], rows)


@pytest.mark.parametrize("type", [pa.binary(), pa.large_binary()])
def test_shuffled_strings_of_every_length_are_copied(type):
    r = random.Random(0)
    values = [r.randbytes(size) for size in r.sample(range(70), 70)] + [None]
    for _ in range(20):
        order, rows = r.sample(range(68), 68), Rows()
        for row in order:
            rows.add(0, row, 1)
        found = gathered([pa.record_batch({"a": pa.array(values, type)})[3:]], rows)
        assert found["a"].to_pylist() == [values[3 + row] for row in order]


@pytest.mark.parametrize("offset", [-1, 1, 7])
def test_a_string_outside_its_buffer_is_refused(offset):
    offsets, rows = np.array([0, 2, 4, 6], np.int32), Rows()
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"aabbcc")]
    batch = pa.record_batch({"a": pa.Array.from_buffers(pa.binary(), 3, buffers)})
    offsets[2] = offset
    rows.add(0, 1, 1)
    with pytest.raises(ValueError, match="out of bounds"):
        gathered([batch], rows)


def test_dictionaries_that_outgrow_their_indices_are_refused():
    kind = pa.dictionary(pa.int8(), pa.string())
    batches = [pa.record_batch({"a": pa.array([f"{s}{i}" for i in range(99)], kind)}) for s in "xy"]
    with pytest.raises(OverflowError, match="8-bit"):
        blocks.joined(batches, batches[0].schema)


def interleaved(seed, lengths, start, stop):
    ends = np.cumsum(lengths)
    batches = [
        pa.record_batch({"i": np.arange(e - n, e)}) for n, e in zip(lengths, ends, strict=True)
    ]
    rows = Rows()
    rows.add_interleaved(seed, 0, lengths, start, stop)
    return gathered(batches, rows)["i"].to_pylist()


def test_any_range_of_a_window_is_part_of_one_permutation():
    lengths = [5000, 1, 0, 3000, 9000]
    whole = interleaved(7, lengths, 0, 17001)
    assert sorted(whole) == list(range(17001))
    for start, stop in [(0, 1), (100, 4000), (16990, 17001), (8000, 8000)]:
        assert interleaved(7, lengths, start, stop) == whole[start:stop]


def test_a_batch_takes_a_hypergeometric_number_of_rows_from_a_chunk():
    counts = [sum(i < 2000 for i in interleaved(s, [2000, 6000], 4000, 4400)) for s in range(400)]
    assert np.mean(counts) == pytest.approx(100, abs=1.5)
    assert np.var(counts) == pytest.approx(400 * 0.25 * 0.75 * 7600 / 7999, rel=0.25)


def test_split_orders_are_permutations_and_all_are_equally_likely():
    def order(seed, size):
        indices = np.arange(size)
        permute(seed, size, indices)
        return tuple(indices.tolist())

    for size in (1, 2, 63, 64, 65, 1000):
        assert sorted(order(5, size)) == list(range(size))
    seen = Counter(order(seed * 0x9E3779B9, 4) for seed in range(4800))
    assert len(seen) == 24 and min(seen.values()) > 140 and max(seen.values()) < 260


@pytest.mark.parametrize("size", [700, 4097, 2**40 + 1, 2**63 - 1])
def test_an_index_is_permuted_alike_alone_and_among_others(size):
    together = np.random.default_rng(0).integers(size, size=600)
    alone = together.copy()
    permute(7, size, together)
    for at in range(len(alone)):
        permute(7, size, alone[at : at + 1])
    assert together.tolist() == alone.tolist() and together.max() < size


@pytest.mark.parametrize(("start", "length"), [(2**63 - 1, 3), (0, 2**62)])
def test_a_run_that_only_damage_could_claim_is_refused(start, length):
    with pytest.raises(ValueError, match="out of bounds"):
        Rows().add(0, start, length)
