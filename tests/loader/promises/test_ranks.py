"""Shares and equal steps, with every rank in this process."""

import random
import tracemalloc
import warnings
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from helpers.resume_kinds import KINDS
from helpers.resuming import stopped, stored
from helpers.sequences import write_sequences
from helpers.writers import (
    WRITERS,
    batches_of,
    flat,
    ids_of,
    write_gzip,
    write_lines,
    write_tfrecord,
)
from ringfeed import Loader, read
from ringfeed.order.cursors import UNIT, SplitOrder, SplitTable, splits_in
from ringfeed.order.rules import OrderSettings, Rules
from ringfeed.order.shares import share
from ringfeed_readers.formats.tfrecord import TFRecordFormat
from ringfeed_readers.io.file import File
from ringfeed_readers.reader import Split


def ranks(records, world, size=32, **options):
    return [
        Loader(records, size, rank=r, world_size=world, num_workers=0, **options)
        for r in range(world)
    ]


@pytest.mark.parametrize("sizes", [[3000], [2000, 1, 700, 0, 299]])
@pytest.mark.parametrize("write", WRITERS)
def test_ranks_share_the_rows_evenly_and_differently_each_epoch(tmp_path, write, sizes):
    records = read(write(tmp_path, sizes))
    records.count()
    loaders = ranks(records, 3, shuffle=True, uneven="allow")
    epochs = []
    for _ in range(2):
        lengths = [len(loader) for loader in loaders]
        batches = [batches_of(loader) for loader in loaders]
        assert list(map(len, batches)) == lengths
        epochs.append(list(map(flat, batches)))
        assert sorted(flat(epochs[-1])) == list(range(3000))
        assert all(850 < len(rows) < 1150 for rows in epochs[-1])
    assert set(epochs[0][0]) != set(epochs[1][0])


def test_one_gzip_file_is_shared_within_five_percent(tmp_path):
    loaders = ranks(read(write_gzip(tmp_path, [100_000])), 4, 1000, uneven="allow")
    rows = [flat(batches_of(loader)) for loader in loaders]
    assert sorted(flat(rows)) == list(range(100_000))
    assert max(map(len, rows)) < 1.05 * min(map(len, rows))


def test_a_rank_decodes_only_its_own_share_of_one_file(tmp_path, monkeypatch):
    monkeypatch.setattr("ringfeed.order.rules._COUNTED_BYTES", 0)  # small data is counted first
    records, decoded, decode = read(write_tfrecord(tmp_path, [8000])), [], TFRecordFormat.decode

    def counting(*arguments):
        decoded.append(len(batch := decode(*arguments)))
        return batch

    monkeypatch.setattr(TFRecordFormat, "decode", counting)
    assert len(flat(batches_of(ranks(records, 4, uneven="allow")[1]))) == sum(decoded) < 2100


@pytest.fixture
def lopsided(tmp_path):
    """Equal bytes are far from equal rows here."""
    write_lines(tmp_path, [900])
    (tmp_path / "z.txt").write_text("".join(f"{i} {'x' * 200}\n" for i in range(900, 950)))
    return read(tmp_path)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("uneven", ["pad", "drop"])
def test_equal_steps_without_a_process_group(lopsided, uneven, shuffle, drop_last):
    lopsided.count()
    loaders = ranks(lopsided, 3, 7, uneven=uneven, shuffle=shuffle, drop_last=drop_last)
    steps = [len(loader) for loader in loaders]
    batches = [batches_of(loader) for loader in loaders]
    assert steps == [len(batches[0])] * 3
    assert len({tuple(map(len, b)) for b in batches}) == 1
    assert all(len(batch) == 7 for batch in batches[0][: None if drop_last else -1])
    rows = flat(map(flat, batches))
    padded, dropped = (sum(getattr(x.stats(), n) for x in loaders) for n in ("padded", "dropped"))
    assert (padded, dropped) == (len(rows) - len(set(rows)), 950 - len(set(rows)))
    assert not padded if uneven == "drop" else drop_last or not dropped


@pytest.mark.parametrize("options", [{"uneven": "pad"}, {"shuffle": True}])
def test_ranks_with_no_rows_pad_with_the_others(tmp_path, options):
    batches = [batches_of(x) for x in ranks(read(write_lines(tmp_path, [2])), 5, **options)]
    assert all(len(b) == 1 and len(b[0]) == 1 for b in batches)
    assert set(flat(map(flat, batches))) == {0, 1}


def assert_spread(make, world, rows, *, numbers_in=ids_of):
    """Equal steps with each row once, which a resume at any step goes on with."""
    runs = [[(numbers_in(b), stored(x)) for b in x] for x in map(make, range(world))]
    assert len(set(map(len, runs))) == 1
    assert sorted(flat(batch for batch, _ in flat(runs))) == sorted(rows)
    for rank, run in enumerate(runs):
        for step in {0, len(run) // 2, max(0, len(run) - 2), len(run) - 1}:
            (loader := make(rank)).load_state_dict(run[step][1])
            assert list(map(numbers_in, loader)) == [batch for batch, _ in run[step + 1 :]]
    return runs


@pytest.mark.parametrize("seed", range(20))
def test_unshuffled_ranks_take_equal_steps_and_deliver_each_row_once(tmp_path, seed):
    r = random.Random(seed)
    sizes = [r.choice([0, 1, r.randrange(200)]) for _ in range(r.randrange(3))]
    sizes.append(r.randrange(5, 300))
    records, rows = read(write_sequences(tmp_path, sizes)), range(sum(sizes))
    if r.random() < 0.6:  # the later ranks keep far fewer rows
        dense, every = r.randrange(len(rows)), r.choice([2, 5, 40])
        rows = [row for row in rows if row < dense or row % every == 0]
        records = records.filter(pc.field("id").isin(rows))
    world, size = r.randint(2, 5), r.choice([3, 8, 32])
    options = r.choice(
        [{}, {}, {"bucket_by": "tokens"}, {"bucket_by": "tokens", "max_tokens": 300}]
    )
    options |= {"shuffle_buffer_bytes": r.choice([4000, 1 << 20])}
    fewest, steps = len(rows) // world, -(-len(rows) // (world * size))
    if "max_tokens" in options:  # its shares are equal in bytes, as rows don't tell its batches
        own = [batches_of(x) for x in ranks(records, world, size, uneven="allow", **options)]
        fewest, steps = min(len(flat(batches)) for batches in own), max(map(len, own))

    def make(rank):
        return ranks(records, world, size, **options)[rank]

    if fewest < steps:
        for rank in range(world):
            with pytest.raises(ValueError, match=f"rows for {steps} steps.*valid_column="):
                next(iter(make(rank)))
        return
    runs = [[batch for batch, _ in run] for run in assert_spread(make, world, rows)]
    assert len(runs[0]) == steps and all(0 < len(batch) <= size for batch in flat(runs))
    if "max_tokens" in options:
        assert all(any({*batch} <= {*one} for one in flat(own)) for batch in flat(runs))
    else:
        assert records.count() == len(rows) and len(make(0)) == steps


@pytest.mark.parametrize(
    "name", ["gzip", "skipped lines", "skipped files", "Dataset", "indexed filter", "map", "pack"]
)
def test_every_kind_of_source_is_spread_over_equal_steps(tmp_path, name):
    kind = KINDS[name]
    records = kind.write(tmp_path)

    def make(rank):
        return kind.loader(records, False, rank=rank, world_size=3, batch_size=10)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Skipped")
        assert_spread(make, 3, kind.numbers, numbers_in=kind.numbers_in)


def test_unshuffled_ranks_resume_as_fewer_with_equal_steps_and_each_row_once(tmp_path):
    records = read(write_sequences(tmp_path, [700, 250])).filter(pc.field("id") > 149)
    before, states, _ = zip(*(stopped(x, 4) for x in ranks(records, 3, 7)), strict=True)
    after = ranks(records, 2, 7)
    for loader in after:
        loader.load_state_dict(states)
    rest = list(map(batches_of, after))
    assert len(rest[0]) == len(rest[1])
    assert sorted(flat(flat([*before, *rest]))) == list(range(150, 950))


def test_joined_parquet_chunks_are_spread_and_resume_on_fewer_ranks(tmp_path):
    ids = np.arange(400_000)
    table = pa.table({"id": ids} | {f"x{n}": ids for n in range(15)})
    options = {"compression": "none", "use_dictionary": False, "row_group_size": 90_000}
    pq.write_table(table, tmp_path / "a.parquet", **options)
    before, after = (ranks(read(tmp_path), world, 20_000) for world in (3, 2))
    assert before[0]._feeder.job.rules.sources[0].splitting.joined_bytes
    assert [len(loader) for loader in before] == [7] * 3
    seen = [batch["id"].to_numpy() for loader in before for batch in islice(loader, 2)]
    for loader in after:
        loader.load_state_dict(list(map(stored, before)))
    rests = [[batch["id"].to_numpy() for batch in loader] for loader in after]
    assert list(map(len, rests)) == [7, 7]
    assert np.array_equal(np.sort(np.concatenate(seen + flat(rests))), ids)


def test_ranks_with_too_few_rows_pad_for_a_caller_that_leaves_repeats_out(tmp_path, monkeypatch):
    monkeypatch.setattr(Loader, "_ringfeed_may_pad", True)
    own = []
    for loader in ranks(read(write_lines(tmp_path, [3])), 4) * 2:
        (batch,) = loader
        own += ids_of(batch)[: len(batch) - (loader.stats().padded > 0)]
    assert own == [0, 1, 2] * 2


def test_a_state_that_padded_goes_on_so_in_a_loader_with_no_uneven(tmp_path):
    records = read(write_lines(tmp_path, [9]))
    _, state, rest = stopped(ranks(records, 4, 2, uneven="pad")[0], 1)
    (loader := ranks(records, 4, 2)[0]).load_state_dict(state)
    assert batches_of(loader) == rest == [[0]]


@pytest.mark.parametrize("uneven", ["pad", "drop"])
@pytest.mark.parametrize("name", ["gzip", "parquet", "lines", "filter", "table in windows"])
def test_known_rows_give_one_length_in_every_epoch(tmp_path, monkeypatch, name, uneven):
    """With batches of one row, the length shows any difference between the shares."""
    monkeypatch.setattr("ringfeed.order.rules._COUNTED_BYTES", 0)  # as for large data
    kind = KINDS[name]
    records, rows = kind.write(tmp_path), len(kind.numbers)
    assert records.count() == rows
    for world in (3, 7):
        options = {"world_size": world, "uneven": uneven}
        each = -(-rows // world) if uneven == "pad" else rows // world
        single = kind.loader(records, True, rank=1, batch_size=1, **options)
        for epoch in range(3):
            single.set_epoch(epoch)
            assert len(single) == each
    loaders = [kind.loader(records, True, rank=rank, **options) for rank in range(world)]
    for _ in range(2):
        shares = [flat(map(kind.numbers_in, loader)) for loader in loaders]
        assert set(map(len, shares)) == {each} and len({*flat(shares)}) == min(rows, each * world)


@pytest.mark.parametrize("name", ["gzip", "parquet", "lines", "filter", "Dataset", "table"])
def test_known_rows_are_shared_out_equally_after_each_resize(tmp_path, name):
    """Only the rows that don't divide among the last ranks are repeated."""
    kind, seen, states = KINDS[name], [], None
    records = kind.write(tmp_path)
    assert name == "Dataset" or records.count()
    for world, steps in [(4, 3), (3, 5), (2, None)]:
        loaders = [
            kind.loader(records, True, rank=n, world_size=world, batch_size=7) for n in range(world)
        ]
        for loader in loaders:
            if states:
                loader.load_state_dict(states)
            seen += flat(map(kind.numbers_in, islice(loader, steps)))
        states = list(map(stored, loaders))
    assert set(seen) == set(kind.numbers)
    assert len(seen) - len(kind.numbers) == (len(kind.numbers) - 7 * (12 + 15)) % 2


def test_a_million_rows_are_shared_out_with_none_repeated(tmp_path):
    pq.write_table(pa.table({"id": np.arange(1_000_000, dtype=np.int32)}), tmp_path / "a.parquet")
    loaders = ranks(read(tmp_path), 4, 50_000, shuffle=True)
    rows = np.concatenate([batch["id"] for loader in loaders for batch in loader])
    assert np.array_equal(np.sort(rows), np.arange(1_000_000))


@pytest.mark.parametrize("buffer", [256 << 20, 20_000], ids=["one window", "many"])
@pytest.mark.parametrize("max_tokens", [None, 8192])
def test_eight_ranks_take_buckets_of_like_length_in_one_step(tmp_path, max_tokens, buffer):
    lengths = np.random.default_rng(0).lognormal(np.log(300), 0.8, 32_000).astype(int).clip(8, 8192)
    for number, part in enumerate(np.array_split(lengths, 12)):
        pq.write_table(pa.table({"length": part}), tmp_path / f"{number}.parquet")
    options = {"bucket_by": "length", "max_tokens": max_tokens, "shuffle_buffer_bytes": buffer}
    loaders = ranks(read(tmp_path), 8, 64 if max_tokens else 32, shuffle=True, **options)
    longest = np.array([[batch["length"].to_numpy().max() for batch in x] for x in loaders])
    assert np.mean(longest.max(axis=0) / longest.mean(axis=0)) < 1.15
    steps = longest.shape[1]
    assert abs(np.corrcoef(np.arange(steps), np.log(longest[0]))[0, 1]) < 3 / steps**0.5


def test_the_rank_comes_from_the_launcher_at_the_first_batch(lopsided, monkeypatch):
    batches = iter(Loader(lopsided, 32, num_workers=0, uneven="allow"))
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    assert batches_of(batches) == batches_of(ranks(lopsided, 2, uneven="allow")[1])


@pytest.mark.parametrize("divisible", [False, True])
def test_the_schedule_of_100_terabytes_on_1024_ranks(divisible):
    sizes = np.random.default_rng(0).lognormal(0, 0.8, 30_000)
    sizes = (sizes * 1e14 / sizes.sum()).astype(np.int64).tolist()
    splits = [Split.whole(File(str(i), size), divisible=divisible) for i, size in enumerate(sizes)]
    tracemalloc.start()
    order = SplitOrder(SplitTable(splits, 2 << 20), 5, Rules(OrderSettings(), ()))
    share(order, 0, 7, 1024)
    assert tracemalloc.get_traced_memory()[1] < 50e6
    tracemalloc.stop()
    spans = [span for rank in range(1024) for span in share(order, 0, rank, 1024).spans]
    assert [0, *(stop for _, stop in spans)] == [*(start for start, _ in spans), order.length]
    for span in spans[:: 300 if divisible else 1]:
        ours = list(splits_in([span]))
        size = sum(order.table.shape(order[x.ordinal])[0] * (x.high - x.low) / UNIT for x in ours)
        assert size == pytest.approx(1e14 / 1024, rel=0.01)
