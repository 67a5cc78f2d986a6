"""How well a shuffle mixes files that are stored to be read from their start."""

import gzip
import json
import lzma
import shutil
import tempfile
from contextlib import contextmanager
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import zstandard

import ringfeed
from helpers.columnar_files import mixed_table
from helpers.compressors import COMPRESSORS
from helpers.resuming import stored
from helpers.web_server import serving
from helpers.writers import WRITERS, batches_of, flat
from ringfeed import Loader, ReadError, mix, read
from ringfeed.order import rules
from ringfeed.records import mixing
from ringfeed_readers import Reader

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ROWS = 6000
BUFFER = 64 << 10


def write_shards(folder, sizes, suffix=".csv"):
    """Each row holds its file's number, and its place in that file from 0 to 1."""
    for number, size in enumerate(sizes):
        rows = [{"file": number, "place": (row + 0.5) / size} for row in range(size)]
        path = folder / f"{number:03}{suffix}"
        if suffix == ".parquet":
            pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=size // 4)
        else:
            lines = (f"{row['file']},{row['place']:.6f}\n" for row in rows)
            path.write_text("file,place\n" + "".join(lines))
    return folder


def loader_of(records, buffer=BUFFER, **options):
    usual = {"shuffle": True, "seed": 0, "num_workers": 0}
    return Loader(records, 256, shuffle_buffer_bytes=buffer, **usual | options)


def epoch_of(folder, column, buffer=BUFFER, epoch=0):
    loader = loader_of(read(folder), buffer, shuffle="window")
    loader.set_epoch(epoch)
    return np.concatenate([batch[column].to_numpy().copy() for batch in loader])


def correlation_with_step(values):
    return np.corrcoef(np.arange(len(values)), values)[0, 1]


@pytest.mark.parametrize("epoch", [0, 1])
@pytest.mark.parametrize(
    "sizes", [[8000] * 10 + [2000] * 10, [80_000] + [2000] * 10], ids=["ten large", "one large"]
)
def test_each_tenth_of_an_epoch_holds_the_rare_classes_in_proportion(tmp_path, sizes, epoch):
    is_rare = epoch_of(write_shards(tmp_path, sizes), "file", epoch=epoch) >= len(sizes) - 10
    for tenth in np.array_split(is_rare, 10):
        assert tenth.mean() == pytest.approx(0.2, abs=0.05)


def test_openings_are_staggered_where_there_are_more_files_than_are_open(tmp_path, monkeypatch):
    monkeypatch.setattr(rules, "_MOST_OPEN", 8)
    places = epoch_of(write_shards(tmp_path, [3000] * 48), "place", buffer=16 << 10)
    assert correlation_with_step(places) < 0.25
    # Files that opened together would send the mean from 0 to 1 and back, six times.
    middle = np.array_split(places, 30)[5:-5]
    assert all(0.35 < part.mean() < 0.65 for part in middle)


def test_row_groups_are_shuffled_however_many_files_there_are(tmp_path, monkeypatch):
    monkeypatch.setattr(rules, "_MOST_OPEN", 4)
    write_shards(tmp_path, [400] * 130, ".parquet")
    loader = Loader(read(tmp_path), 256, shuffle="window", shuffle_buffer_bytes=1, num_workers=0)
    table = pa.Table.from_batches(list(loader))
    _, first_rows = np.unique(table["file"].to_numpy(), return_index=True)
    assert len(table) == 130 * 400
    assert (table["place"].to_numpy()[first_rows] > 0.25).mean() > 0.5


def is_mixed(ids, rows=ROWS):
    """Whether each row came once, and in an order that owes little to the file's."""
    return sorted(ids) == list(range(rows)) and abs(correlation_with_step(ids)) < 0.3


def quoted_csv(line_end="\n"):
    """Sorted rows, each with a cell whose second line looks like a row."""
    lines = (f'{i},"a{line_end}{i + 1},""b"" {"x" * 90}"' for i in range(ROWS))
    return line_end.join(["id,text", *lines, ""])


@pytest.fixture
def sorted_csv(tmp_path):
    (tmp_path / "a.csv").write_text(quoted_csv())
    return tmp_path / "a.csv"


@pytest.fixture
def sorted_gzip(tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(quoted_csv().encode(), 1))
    return tmp_path / "a.csv.gz"


@pytest.fixture
def full_disk(monkeypatch):
    usage = shutil.disk_usage(tempfile.gettempdir())
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=0))


@pytest.fixture
def bars(monkeypatch):
    """The title of each progress bar, and the last share that it showed."""
    shown = []

    @contextmanager
    def progress_bar(title):
        shares = []
        yield lambda share, words: shares.append(share)
        shown.append((title, round(shares[-1], 1)))

    monkeypatch.setattr(mixing, "progress_bar", progress_bar)
    return shown


@pytest.mark.parametrize("suffix", ["csv", "tar", "tfrecord", "rec"])
def test_a_plain_file_is_entered_where_it_lies(tmp_path, full_disk, suffix):
    (write,) = (write for write in WRITERS if write.__name__ == f"write_{suffix}")
    rows = 400 if suffix == "tar" else 10_000
    records = read(write(tmp_path, [rows]))
    assert is_mixed(flat(batches_of(loader_of(records, 4096))), rows)


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_rows_with_quoted_line_breaks_are_exact_in_any_codec(tmp_path, suffix):
    data = quoted_csv().encode()
    (tmp_path / f"a.csv{suffix}").write_bytes(COMPRESSORS[suffix](data))
    table = pa.Table.from_batches(list(loader_of(read(tmp_path))))
    assert is_mixed(table["id"].to_pylist())
    breaks = pyarrow.csv.ParseOptions(newlines_in_values=True)
    expected = pyarrow.csv.read_csv(pa.BufferReader(data), parse_options=breaks)
    assert table.sort_by("id").to_pydict() == expected.to_pydict()


@pytest.mark.parametrize(
    ("name", "data", "options"),
    [
        ("a.csv", quoted_csv().encode("utf-16"), {"encoding": "utf-16"}),
        ("a.csv", quoted_csv("\r").encode(), {}),
        (
            "a.json",
            json.dumps([{"id": i, "a": "x" * 90} for i in range(ROWS)], indent=1).encode(),
            {},
        ),
    ],
    ids=["UTF-16", "CR alone", "a JSON document"],
)
def test_a_file_that_is_rewritten_as_it_is_read_mixes_too(tmp_path, name, data, options):
    (tmp_path / name).write_bytes(data)
    assert is_mixed(flat(batches_of(loader_of(read(tmp_path, **options)))))


def test_a_format_of_the_users_mixes_with_no_more_code(tmp_path):
    @ringfeed.register("numbers")
    class Numbers(Reader):
        def schema(self):
            return pa.schema({"id": pa.int64()})

        def read(self, split, schema):
            yield pa.record_batch({"id": np.fromfile(split.file.path, np.int64)})

    np.arange(ROWS).tofile(tmp_path / "a")
    assert is_mixed(flat(batches_of(loader_of(read(tmp_path / "a", "numbers"), 4096))))


def write_row_group(path, **options):
    table = mixed_table(ROWS).drop_columns("kind")
    pq.write_table(table, path, max_rows_per_page=16, use_dictionary=False, **options)
    return table


@pytest.mark.parametrize("codec", ["snappy", "gzip"])
def test_a_row_group_is_entered_at_its_pages_or_else_unpacked(tmp_path, request, codec):
    expected = write_row_group(tmp_path / "a.parquet", compression=codec).drop_columns("user")
    if codec == "snappy":
        request.getfixturevalue("full_disk")
    records = read(tmp_path, columns=expected.column_names)
    loader = loader_of(records, 32 << 10)
    table = pa.Table.from_batches(list(loader))
    assert is_mixed(table["id"].to_pylist()) and len(loader) == -(-ROWS // 256)
    assert table.sort_by("id").to_pydict() == expected.to_pydict()
    only_ids = loader_of(records, 32 << 10, tensors=["id"])
    assert flat(batches_of(only_ids)) == table["id"].to_pylist()


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.parquet"])
def test_a_store_and_a_worker_give_the_order_of_a_disk(tmp_path, sorted_csv, sorted_gzip, name):
    write_row_group(tmp_path / "a.parquet")
    expected = batches_of(islice(loader_of(read(tmp_path / name)), 3))
    with serving() as server:
        server.files[name] = (tmp_path / name).read_bytes()
        with loader_of(read(f"{server.origin}/{name}"), num_workers=1) as loader:
            assert batches_of(islice(loader, 3)) == expected


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.parquet"])
def test_a_split_and_a_map_get_the_rows_that_they_do_in_order(
    tmp_path, sorted_csv, sorted_gzip, name
):
    write_row_group(tmp_path / "a.parquet")
    part, _ = read(tmp_path / name).split([0.5, 0.5])
    firsts = read(tmp_path / name).map_batches(lambda batch: batch[1:], batch_size=10)
    for records in (part, firsts):
        in_order = flat(batches_of(loader_of(records, shuffle=False)))
        assert sorted(flat(batches_of(loader_of(records, 16 << 10)))) == in_order


def test_files_are_gone_over_once_for_all_loaders_with_a_bar(sorted_csv, sorted_gzip, bars):
    for records in (read(sorted_csv), read(sorted_gzip)):
        assert batches_of(loader_of(records)) != batches_of(loader_of(records, seed=1))
    assert bars == [("Indexing", 1), ("Unpacking", 1)]


def test_data_that_mixes_well_as_it_is_stays_unindexed(tmp_path, monkeypatch, bars):
    monkeypatch.setattr(rules, "_MOST_OPEN", 8)
    loader_of(read(write_shards(tmp_path, [2000] * 2)), 1 << 20)
    loader_of(read(write_shards(tmp_path, [300] * 80)), 16 << 10)
    (tmp_path / "a.txt").write_text("a row\n" * 9000)
    (tmp_path / "b.txt.gz").touch()
    loader_of(read([tmp_path / "a.txt", tmp_path / "b.txt.gz"]), 4096)
    assert not bars


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_many_shards_past_the_bounds_start_at_once_and_stats_tell(
    tmp_path, monkeypatch, bars, suffix
):
    monkeypatch.setattr(mixing, "_INDEXED_BYTES", 1000)
    for path in list(write_shards(tmp_path, [600] * 64).iterdir()):
        data = COMPRESSORS[suffix](path.read_bytes())
        path.rename(f"{path}{suffix}").write_bytes(data)
    loader = loader_of(read(tmp_path), 96 << 10)
    places = np.concatenate([batch["place"].to_numpy().copy() for batch in loader])
    stats = loader.stats()
    assert stats.shuffle_correlation == pytest.approx(correlation_with_step(places), abs=0.15)
    assert stats.shuffle_places >= 32 and "shuffled from" in str(stats) and not bars


@pytest.mark.parametrize("limit", ["_INDEXED_BYTES", "_UNPACKED_BYTES", "room"])
def test_few_files_past_the_bounds_are_refused_with_advice_that_works(
    tmp_path, monkeypatch, request, sorted_gzip, limit
):
    if limit == "room":
        request.getfixturevalue("full_disk")
    else:
        monkeypatch.setattr(mixing, limit, 1000)
    records = read(sorted_gzip, on_error="skip")
    with pytest.raises(ReadError, match=r'a\.csv\.gz.*file order.*\.cache\(.*shuffle="window"'):
        loader_of(records)
    ids = flat(batches_of(loader := loader_of(records, shuffle="window")))
    assert sorted(ids) == list(range(ROWS)) and correlation_with_step(ids) > 0.9
    assert loader.stats().shuffle_correlation > 0.9
    monkeypatch.undo()
    assert is_mixed(flat(batches_of(loader_of(records.cache(tmp_path / "cache")))))


@pytest.mark.parametrize(("saved", "loaded"), [(True, "window"), ("window", True)])
def test_a_state_goes_on_in_its_own_order_under_either_shuffle(sorted_gzip, saved, loaded):
    first, second = (loader_of(read(sorted_gzip), shuffle=shuffle) for shuffle in (saved, loaded))
    batches = iter(first)
    next(batches)
    second.load_state_dict(stored(first))
    assert batches_of(second) == batches_of(batches)


def test_damage_is_skipped_and_counted_in_each_epoch_as_it_is_in_order(sorted_gzip):
    sorted_gzip.write_bytes(sorted_gzip.read_bytes()[:-2000])
    with pytest.raises(ReadError, match="cut short"):
        list(loader_of(read(sorted_gzip)))
    records = read(sorted_gzip, on_error="skip")
    with pytest.warns(UserWarning, match="Skipped.*cut short"):
        rows, loader = sum(map(len, loader_of(records, shuffle=False))), loader_of(records)
        assert all(is_mixed(flat(batches_of(loader)), rows) for _ in range(2))
    assert ROWS / 2 < rows < ROWS and loader.stats().skipped == 2


def test_a_file_that_changes_after_it_is_indexed_is_an_error(sorted_csv):
    loader = loader_of(read(sorted_csv))
    sorted_csv.write_text(quoted_csv()[:-9])
    with pytest.raises(ReadError, match="changed"):
        list(loader)


@pytest.mark.parametrize("suffix", [".xz", ".zst"])
def test_fewer_files_are_open_where_their_decoders_keep_a_long_history(tmp_path, suffix):
    def open_files(window_log):
        filters = [{"id": lzma.FILTER_LZMA2, "preset": 0, "dict_size": 1 << window_log}]
        settings = zstandard.ZstdCompressionParameters(window_log=window_log)
        stream = zstandard.ZstdCompressor(compression_params=settings).compressobj()
        if suffix == ".xz":
            stream = lzma.LZMACompressor(filters=filters)
        (tmp_path / f"a.txt{suffix}").write_bytes(stream.compress(b"row\n") + stream.flush())
        return loader_of(read(tmp_path)).state_dict()["rules"]["sources"][0]["open_splits"]

    assert open_files(20) >= 14 and open_files(26) == 8


def test_windows_give_up_what_the_open_files_of_many_sources_take(tmp_path):
    (tmp_path / "a.txt.zst").write_bytes(pa.compress(b"row\n", "zstd", asbytes=True))

    def windows_of(sources):
        mixed = mix([read(tmp_path)] * sources, [1] * sources)
        loader = Loader(mixed, 8, shuffle=True, steps_per_epoch=1)
        return sum(source.window_bytes for source in loader._feeder.job.rules.sources) >> 20

    assert [windows_of(sources) for sources in (4, 64, 128)] == [256, 192, 128]
