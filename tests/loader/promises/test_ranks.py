"""Shares and equal steps, with every rank in this process."""

import tracemalloc

import numpy as np
import pytest

from helpers.writers import WRITERS, batches_of, flat, write_gzip, write_lines, write_tfrecord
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


@pytest.mark.parametrize("shuffle", [False, True])
def test_ranks_with_no_rows_pad_with_the_others(tmp_path, shuffle):
    batches = [batches_of(x) for x in ranks(read(write_lines(tmp_path, [2])), 5, shuffle=shuffle)]
    assert all(len(b) == 1 and len(b[0]) == 1 for b in batches)
    assert set(flat(map(flat, batches))) == {0, 1}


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
