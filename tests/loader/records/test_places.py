"""`__file__` and `__offset__`, and the place that an exception names."""

import gzip
import io
import json
import os
import random
import struct
import tarfile
import threading
import traceback

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ringfeed
from helpers.numbered_files import FORMATS, numbers_in, write_numbered
from ringfeed import Loader, read

PLACES = ["__file__", "__offset__"]


def number_at(format, data, offset):
    """The number of the row whose record starts there."""
    rest = data[offset:]
    if format == "tar":
        with tarfile.open(fileobj=io.BytesIO(rest)) as archive:
            return int(archive.extractfile(archive.next()).read())
    if format == "jsonl":
        return json.loads(rest.split(b"\n")[0])["id"]
    assert offset == 0 or data[offset - 1] == ord("\n")
    return int(rest.replace(b",", b" ").split()[0])


@pytest.mark.parametrize("codec", ["", ".gz"])
@pytest.mark.parametrize("format", FORMATS)
def test_every_format_tells_where_each_row_is(tmp_path, format, codec):
    kind, sizes = FORMATS[format], [300, 0, 150]
    codec = codec if codec in kind.codecs else ""
    write_numbered(tmp_path / "data", format, codec, sizes, 0, 200, random.Random(0))
    records = read(tmp_path / "data", columns=[*PLACES, kind.column], **kind.options or {})
    table = pa.Table.from_batches(Loader(records, 64, shuffle=True, num_workers=0))
    assert table.schema.names == [*PLACES, kind.column]
    found = sorted(
        zip(
            numbers_in(table.combine_chunks().to_batches()[0]),
            *table.select(PLACES).to_pydict().values(),
            strict=True,
        )
    )
    paths = sorted((tmp_path / "data").iterdir())
    assert [path for _, path, _ in found] == [str(paths[0])] * 300 + [str(paths[2])] * 150
    data = (gzip.decompress if codec else bytes)(paths[2].read_bytes())
    offsets = [offset for _, _, offset in found[300:]]
    if format in ("lines", "jsonl", "csv", "tar"):
        assert [number_at(format, data, offset) for offset in offsets] == list(range(300, 450))
    elif format == "tfrecord":
        ends = [at + 16 + struct.unpack_from("<Q", data, at)[0] for at in offsets]
        assert [0, *ends] == [*offsets, len(data)]
    elif format == "recordio":
        assert {data[at : at + 4].hex() for at in offsets} == {"0a23d7ce"}
        assert offsets == sorted(set(offsets))
    else:
        assert offsets == list(range(150))


def test_blank_and_damaged_records_move_no_other_row(tmp_path):
    text = b'\xef\xbb\xbf{"a": 1}\n\n  \n{"a": \n\r\n{"a": 2}\nnonsense\n{"a": 3}'
    (tmp_path / "a.jsonl").write_bytes(text)
    with pytest.warns(UserWarning, match="Skipped"):
        rows = read(tmp_path, columns=["a", "__offset__"], on_error="skip").head().to_pydict()
    assert rows == {"a": [1, 2, 3], "__offset__": [text.index(b'{"a": %d' % n) for n in (1, 2, 3)]}


def test_files_windows_tables_and_partitions(tmp_path):
    (tmp_path / "cat").mkdir()
    (tmp_path / "cat" / "0.jpg").write_bytes(b"x")
    rows = read(tmp_path, columns=PLACES).head().to_pylist()
    assert rows == [{"__file__": str(tmp_path / "cat" / "0.jpg"), "__offset__": 0}]
    for name in "ab":
        np.arange(8, dtype="u2").tofile(tmp_path / f"{name}.bin")
    windows = read(tmp_path / "*.bin", "tokens", dtype="u2", length=4, columns=PLACES).head()
    assert windows["__offset__"].to_pylist() == [0, 1, 0, 1]
    assert windows["__file__"][2].as_py() == str(tmp_path / "b.bin")
    rows = read(pa.table({"a": [5, 6]}), columns=[*PLACES, "a"]).head().to_pydict()
    assert rows == {"__file__": [None, None], "__offset__": [0, 1], "a": [5, 6]}
    pq.write_to_dataset(pa.table({"day": [1, 2, 2], "x": [7, 8, 9]}), tmp_path / "days", ["day"])
    rows = read(tmp_path / "days", columns=["__offset__", "day"]).head().to_pydict()
    assert rows == {"__offset__": [0, 0, 1], "day": [1, 2, 2]}


def test_a_stored_column_of_that_name_stays_as_it_is(tmp_path):
    (tmp_path / "a.csv").write_text("__file__,x\nmine,1\n")
    rows = read(tmp_path, columns=PLACES).head().to_pydict()
    assert rows == {"__file__": ["mine"], "__offset__": [11]}


def test_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "a.jsonl")
    writer = threading.Thread(target=pipe.write_text, args=['{"a": 1}\n{"a": 2}\n'])
    writer.start()
    (batch,) = Loader(read(pipe, columns=["__offset__", "a"]), 9, num_workers=0)
    writer.join()
    assert batch.to_pydict() == {"__offset__": [0, 9], "a": [1, 2]}


def test_the_rows_of_a_users_format_are_numbered(tmp_path):
    @ringfeed.register("words")
    class Words(ringfeed.Reader):
        def schema(self):
            return pa.schema({"word": pa.string()})

        def read(self, split, schema):
            with split.file.open_binary() as file:
                yield from (pa.record_batch({"word": line.decode().split()}) for line in file)

    (tmp_path / "a").write_text("to be\nor not\n")
    rows = read(tmp_path / "a", "words", columns=["word", "__offset__"]).head().to_pydict()
    assert rows == {"word": ["to", "be", "or", "not"], "__offset__": [0, 1, 2, 3]}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("stage", ["step", "transform"])
def test_an_exception_arrives_as_itself_and_its_traceback_names_the_place(tmp_path, stage, workers):
    def refuse(batch):
        if 2 in batch["a"].to_pylist():
            raise KeyError("two")
        return batch

    (tmp_path / "good.csv").write_text("a\n1\n")
    (tmp_path / "other.csv").write_text("a\n2\n")
    records, options = read(tmp_path), {"transform": refuse}
    if stage == "step":
        records, options = records.map_batches(refuse), {}
    with pytest.raises(KeyError) as raised:
        list(Loader(records, 1, num_workers=workers, **options))
    assert raised.value.args == ("two",)
    assert "other.csv from offset 2 on" in "".join(traceback.format_exception(raised.value))
