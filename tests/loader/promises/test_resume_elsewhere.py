"""What a resume may change without changing a row, and what it must refuse."""

import gzip
import random

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import ringfeed
from helpers.resuming import read_as_store, resumed, stopped, stored
from helpers.writers import WRITERS, batches_of, flat, write_lines, write_parquet
from ringfeed import Loader, read
from ringfeed.order import rules
from ringfeed_readers import Reader
from ringfeed_readers.io.file import File

HERE = {"num_workers": 0}
SHUFFLED = {"shuffle": True, "shuffle_buffer_bytes": 4000, **HERE}


def write_shards(write, folder):
    """Twenty uneven files. Gives their rows, of which a tar's are far larger."""
    divisor = 20 if write.__name__ == "write_tar" else 2
    sizes = [(60 + 7 * shard) // divisor for shard in range(20)]
    write(folder, sizes)
    return sum(sizes)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("write", WRITERS)
def test_a_disk_and_a_store_give_the_same_batches_and_share_states(tmp_path, write, shuffle):
    rows, options = write_shards(write, tmp_path), {**SHUFFLED, "shuffle": shuffle}
    places = read(tmp_path), read_as_store(tmp_path)
    runs = [stopped(Loader(records, 64, **options), rows // 128) for records in places]
    assert runs[0] == runs[1]
    before, state, after = runs[0]
    assert sorted(flat(before + after)) == list(range(rows))
    assert batches_of(resumed(places[1], state, **options)) == after


@pytest.mark.parametrize(("saved_on", "resumed_on"), [(1, 2), (2, 1), (2, 3)])
def test_a_large_compressed_file_in_order_moves_to_other_ranks(tmp_path, saved_on, resumed_on):
    """It is larger than a decompressor's read, so chunks that ended with reads would differ."""
    r, rows = random.Random(0), 30_000
    text = "".join(f"{i} {r.randbytes(r.randrange(40)).hex()}\n" for i in range(rows))
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(text.encode(), 1))
    records, options = read(tmp_path), {"uneven": "allow", **HERE}
    runs = [
        stopped(Loader(records, 500, rank=rank, world_size=saved_on, **options), 13)
        for rank in range(saved_on)
    ]
    seen, states = flat(flat(before) for before, _, _ in runs), [state for _, state, _ in runs]
    for rank in range(resumed_on):
        place = {"rank": rank, "world_size": resumed_on}
        seen += flat(batches_of(resumed(records, states, 500, **place, **options)))
    assert sorted(seen) == list(range(rows))


@pytest.mark.parametrize("sizes", [{"buffer_capacity": 300}, {"read_size": 100}])
def test_read_sizes_change_no_batch(tmp_path, sizes):
    write_lines(tmp_path, [3000, 2000])
    _, state, after = stopped(Loader(read(tmp_path), 64, **SHUFFLED), 30)
    assert batches_of(resumed(read(tmp_path, **sizes), state, **SHUFFLED)) == after


@pytest.mark.parametrize("write", WRITERS[:5])
def test_a_state_keeps_its_order_when_the_constants_change(tmp_path, monkeypatch, write):
    rows = write_shards(write, tmp_path)
    loader = Loader(read(tmp_path), 64, **SHUFFLED)
    before, state, after = stopped(loader, rows // 128)
    following = batches_of(loader)

    monkeypatch.setattr(rules, "MIN_CHUNK_BYTES", 300)
    monkeypatch.setattr(rules, "_OPEN_BYTES", 1 << 20)
    monkeypatch.setattr(rules, "_ENOUGH_OPEN", 3)
    monkeypatch.setattr(rules, "_MOST_OPEN", 3)
    records = read(tmp_path)
    assert batches_of(Loader(records, 64, **SHUFFLED)) != before + after
    loader = resumed(records, state, **SHUFFLED)
    assert batches_of(loader) == after
    assert batches_of(resumed(records, stored(loader), **SHUFFLED)) == following


@pytest.mark.parametrize("write", [WRITERS[number] for number in (4, 5, 8, 9)])
def test_a_late_resume_of_one_file_reads_from_its_place(tmp_path, monkeypatch, write):
    monkeypatch.setattr(rules, "MIN_CHUNK_BYTES", 4 << 10)
    rows = 500 if write.__name__ == "write_tar" else 20_000
    records = read(write(tmp_path, [rows]))
    _, state, after = stopped(Loader(records, rows // 100, **HERE), 90)
    (path,), starts, open_file = tmp_path.iterdir(), [], File.open

    def noted(file, start=0, stop=None):
        starts.append(start)
        return open_file(file, start, stop)

    monkeypatch.setattr(File, "open", noted)
    assert batches_of(resumed(records, state, rows // 100, **HERE)) == after
    assert max(starts) > 0.8 * path.stat().st_size


def test_long_filters_refuse_each_others_states(tmp_path):
    records = read(write_parquet(tmp_path, [1000]))

    def among(ids):
        return records.filter(pc.field("id").isin(ids))

    _, state, after = stopped(Loader(among(range(900)), 64, **HERE), 3)
    assert batches_of(resumed(among(list(range(900))), state, **HERE)) == after
    with pytest.raises(ValueError, match="filter values is"):
        resumed(among([*range(450), 999, *range(451, 900)]), state, **HERE)


def test_other_column_types_refuse_a_state(tmp_path):
    write_parquet(tmp_path, [1000])
    _, state, _ = stopped(Loader(read(tmp_path), 64, **HERE), 3)
    with pytest.raises(ValueError, match="types is"):
        resumed(read(tmp_path, schema={"id": pa.int32()}), state, **HERE)


def test_a_dict_option_counts_by_its_values_and_not_their_order(tmp_path, monkeypatch):
    class Shifted(Reader):
        def __init__(self, source, shifts):
            super().__init__(source)
            self.shifts = shifts

        def schema(self):
            return pa.schema({"id": pa.int64()})

        def read(self, split, schema):
            yield pa.record_batch({"id": [self.shifts["a"] + i for i in range(500)]})

    ringfeed.register("shifted")(Shifted)
    write_lines(tmp_path, [10])
    first, reordered, other = (
        read(tmp_path, "shifted", shifts=shifts)
        for shifts in ({"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": 2, "b": 2})
    )
    _, state, after = stopped(Loader(first, 64, **HERE), 3)
    assert batches_of(resumed(reordered, state, **HERE)) == after
    with pytest.raises(ValueError, match="options is"):
        resumed(other, state, **HERE)


@pytest.mark.parametrize("options", [HERE, SHUFFLED])
def test_a_filter_that_keeps_other_rows_of_a_window_is_noticed(tmp_path, options):
    (tmp_path / "a.txt").write_text("".join(f"{i:05} xxxxxxxxx\n" for i in range(4000)))

    def records(every):
        return read(tmp_path).filter(lambda batch: [n % every > 0 for n in range(len(batch))])

    _, state, _ = stopped(Loader(records(5), 50, **options), 31)
    with pytest.raises(RuntimeError, match=r"a window of .*a\.txt has other rows"):
        next(iter(resumed(records(2), state, 50, **options)))
