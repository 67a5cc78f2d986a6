import base64
import datetime
import decimal
import io
import os
import re
import subprocess
import unicodedata
import uuid
from html.parser import HTMLParser

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from PIL import Image

from helpers.tfrecords import example, write
from helpers.writers import WRITERS, write_lines
from ringfeed import Reader, mix, read
from ringfeed.records import preview
from ringfeed_readers.registry import registry

HOSTILE = '</td><script>alert("&amp;")</script><img src=x>\x1b[2J\x07\x9b\u202e\r\n'
ESCAPED = r"<img src=x>\x1b[2J\x07\x9b\u202e\r\n"


class Page(HTMLParser):
    """What a browser makes of some records."""

    def __init__(self, records):
        super().__init__()
        self.tags, self.images, self.rows, self.text, self._cell = set(), [], [], "", False
        self.source = records._repr_html_()
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            data = base64.b64decode(dict(attributes)["src"].partition(",")[2])
            self.images.append(Image.open(io.BytesIO(data)))
        elif tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")
            self._cell = True

    def handle_endtag(self, tag):
        self._cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.text += data
        if self._cell:
            self.rows[-1][-1] += data


def stored(tmp_path, columns, name="a.arrow"):
    table = pa.table(columns)
    with pa.ipc.new_file(tmp_path / name, table.schema) as writer:
        writer.write_table(table)
    return read(tmp_path / name)


def picture(colour, kind, size=(640, 320), mode="RGB"):
    Image.new(mode, size, colour).save(out := io.BytesIO(), kind)
    return out.getvalue()


def test_the_text_has_format_files_size_schema_and_rows(tmp_path):
    (tmp_path / "a.csv").write_text("id,name,price\n1,fig,0.5\n20,,NA\n")
    (tmp_path / "b.csv").write_text("id,name,price\n" + "3,plum,12.25\n" * 100)
    assert repr(read(tmp_path)).splitlines() == [
        "Records: csv, 2 files, 1.3 kB",
        "a.csv, b.csv",
        "",
        "   id  name      price",
        "int64  string  float64",
        "-----  ------  -------",
        '    1  "fig"       0.5',
        '   20  ""         null',
        *['    3  "plum"    12.25'] * 3,
    ]


@pytest.mark.parametrize("write_files", WRITERS)
def test_every_format_shows_its_first_rows_without_a_worker(tmp_path, monkeypatch, write_files):
    monkeypatch.setattr(subprocess, "Popen", None)
    records = read(write_files(tmp_path, [2, 0, 500]))
    rows = Page(records).rows[1:]
    assert [re.search(r"\d+", row[0])[0] for row in rows] == list("01234")
    assert all(row[0] in repr(records) for row in rows)
    assert len(records.head(7)) == 7


def test_a_preview_of_endless_data_reads_only_its_start(tmp_path, monkeypatch):
    made = []

    class Endless(Reader):
        def schema(self):
            return pa.schema({"n": pa.int64()})

        def read(self, split, schema):
            while True:
                made.append(len(made))
                yield pa.record_batch({"n": [1, 2]})

    monkeypatch.setitem(registry._creators(), "endless", [Endless])
    records = read(write_lines(tmp_path, [1]), "endless")
    assert records.schema.names == ["n"]
    assert not made
    assert len(records.head(5)) == len(Page(records).rows[1:]) == 5
    assert len(made) == 6
    monkeypatch.setattr(preview, "_SEARCH_SECONDS", 0)
    assert "No more rows came" in repr(records.filter(pc.field("n") > 2))


def test_the_rows_are_given_once_metadata_or_a_count_tells(tmp_path):
    pq.write_table(pa.table({"x": range(1234)}), tmp_path / "a.parquet", row_group_size=500)
    records = read(tmp_path)
    assert "1,234 rows" in repr(records)
    some = records.filter(pc.field("x") >= 1000)
    assert "rows" not in repr(some)
    some.count()
    assert ", 234 rows" in repr(some)


def test_users_text_stays_text_wherever_it_is(tmp_path):
    columns = {HOSTILE[30:]: [HOSTILE], "b": [b"<script>\x1b"], "s": [{"<script>\x1b": 1}]}
    records = stored(tmp_path, columns, "<script>\x1b.arrow")

    def fail(batch):
        raise ValueError(HOSTILE)

    fail.__name__ = HOSTILE
    for shown in (records, records.map_batches(fail), mix([records, records], [1, 1])):
        page, text = Page(shown), repr(shown)
        assert not page.tags & {"script", "img"}
        assert (page.source + text).replace("\n", "").isprintable()
        assert ESCAPED in page.text
        assert r"<script>\x1b.arrow" in text
    assert 'alert(\\"&amp;\\")' in Page(records).rows[1][0]


def test_long_values_are_cut_and_say_how_long_they_are(tmp_path):
    columns = {
        "text": ["é" * 10**6],
        "marks": ["\u0301" * 10**5],
        "bytes": [bytes(10**6)],
        "list": pa.ListArray.from_arrays([0, 10**6], np.arange(10**6)),
        "name" * 1000: [1],
    }
    records = stored(tmp_path, columns)
    for shown in (repr(records), Page(records).source):
        assert len(shown) < 4000
        assert all(size in shown for size in ("2.0 MB", "200.0 kB", "1.0 MB", "1,000,000 items"))


def test_wide_data_wraps_and_wide_characters_line_up(tmp_path):
    text = repr(stored(tmp_path, {f"c{i}": ["東京都庁舎", "e\u0301"] for i in range(60)}))
    assert re.findall(r"\bc(\d+)", text) == [str(i) for i in range(50)]
    assert "10 more columns" in text
    lines = [unicodedata.normalize("NFC", re.sub("[一-龥]", "ww", x)) for x in text.splitlines()]
    assert max(map(len, lines)) <= 100
    assert len({tuple(m.start() for m in re.finditer(r"\S+", x)) for x in lines[3:8]}) == 1


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (pa.array([0.1], pa.float32()), "0.1"),
        (pa.array([2**64 - 1], pa.uint64()), "18446744073709551615"),
        (pa.array([decimal.Decimal("1.50")]), "1.50"),
        (pa.array([1], pa.timestamp("ns")), "1970-01-01 00:00:00.000000001"),
        (pa.array([7], pa.timestamp("s", "Nowhere/Land")), "7"),
        (pa.array([datetime.date(2020, 2, 29)]), "2020-02-29"),
        (pa.array([2**62], pa.duration("s")), f"{2**62} s"),
        (pa.array(["null"]).dictionary_encode(), '"null"'),
        (pa.array(["view"], pa.string_view()), '"view"'),
        (pa.nulls(1), "null"),
        (pa.array([[("k", [True])]], pa.map_(pa.string(), pa.list_(pa.bool_()))), '{"k": [true]}'),
        (pa.array([{"a": None, "b": b"\xff"}]), r"{a: null, b: b'\xff'}"),
        (pa.array([uuid.UUID(int=1).bytes], pa.uuid()), str(uuid.UUID(int=1))),
        (
            pa.FixedShapeTensorArray.from_numpy_ndarray(np.array([np.eye(2, dtype=int)])),
            "[1, 0, 0, 1]",
        ),
        (pc.run_end_encode(pa.array([5])), "5"),
        (pa.UnionArray.from_sparse(pa.array([1], pa.int8()), [pa.array([1]), pa.array([2])]), "2"),
    ],
)
def test_a_value_of_any_type_is_shown(tmp_path, array, expected):
    assert Page(stored(tmp_path, {"x": array})).rows[1:] == [[expected]]


def test_images_become_small_thumbnails_wherever_they_are_nested(tmp_path):
    columns = {
        "plain": [picture("red", "JPEG")],
        "listed": [[picture("lime", "PNG"), picture("blue", "BMP")]],
        "member": [{"bytes": picture("red", "WEBP"), "path": "a.webp"}],
        "deep": [picture(128 * 257, "PNG", mode="I;16")],
    }
    records = stored(tmp_path, columns)
    page = Page(records)
    colours = [image.getpixel((20, 20)) for image in page.images]
    expected = [(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 0, 0), (128, 128, 128)]
    np.testing.assert_allclose(colours, expected, atol=4)
    assert {image.size for image in page.images} == {(80, 40)}
    assert len(page.source) < 10_000
    assert "<BMP, 614.5 kB>" in repr(records)


def test_a_damaged_or_enormous_image_is_only_named(tmp_path):
    images = [picture("red", "PNG")[:80], picture(0, "PNG", (6000, 6000), "1")]
    page = Page(stored(tmp_path, {"image": images}))
    assert not page.images
    assert [row[0][:5] for row in page.rows[1:]] == ["<PNG,"] * 2


def test_damage_is_shown_and_not_raised(tmp_path):
    paths = [write(tmp_path / f"{i}.tfrecord", [example({"id": i})]) for i in range(3)]
    strict, lenient = read(tmp_path), read(tmp_path, on_error="skip")
    listed = paths[1].stat()
    paths[1].write_bytes(b"\xff" * listed.st_size)
    os.utime(paths[1], ns=(listed.st_atime_ns, listed.st_mtime_ns))  # decay leaves the time alone
    assert Page(strict).rows[1:] == [["[0]"]]
    assert Page(lenient).rows[1:] == [["[0]"], ["[2]"]]
    assert all("1.tfrecord, offset 0" in text for text in (Page(strict).text, Page(lenient).text))
    assert "ZeroDivisionError" in repr(lenient.map_batches(lambda batch: 1 / 0))
    paths[0].unlink()
    assert "Can't be read" in repr(strict)
    assert "does not exist any more" in repr(lenient)


def test_a_mix_shows_each_source_and_hides_control_columns(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.jsonl").write_text(f'{{"x": "{name}", "secret": 1}}\n' * 9)
    sources = [read(path, columns=["x", "^secret"]) for path in sorted(tmp_path.iterdir())]
    page = Page(mix(sources, [4, 1]))
    assert page.rows[1:] == [['"a"']] * 4 + [['"b"']]
    assert re.search("80% jsonl.*a.jsonl.*20% jsonl.*b.jsonl", page.text)
    assert "secret" not in page.text


def test_showing_a_fifo_leaves_its_bytes_in_it(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with open(os.open(tmp_path / "fifo", os.O_RDWR | os.O_NONBLOCK), "r+b", 0) as pipe:
        pipe.write(b"x\n1\n")
        records = read(tmp_path / "fifo", "csv", schema={"x": pa.int8()})
        for shown in (records, records.map_batches(lambda batch: batch)):
            assert "csv, 1 pipe" in repr(shown)
            assert Page(shown).rows == [["xint8"]]
        for use_up in (records.head, records.count, lambda: pa.table(records)):
            with pytest.raises(TypeError, match="pipe"):
                use_up()
        assert pipe.read(99) == b"x\n1\n"


def test_a_step_runs_on_a_few_rows_only(tmp_path):
    sizes = []

    def slow(batch):
        sizes.append(len(batch))
        return {"ids": [[n] * 3 for n in batch["n"].to_pylist()]}

    records = stored(tmp_path, {"n": range(5000)})
    assert Page(records.map_batches(slow)).rows[1:] == [[f"[{n}, {n}, {n}]"] for n in range(5)]
    assert sizes == [6]
    assert len(Page(records.map_batches(slow).take(3)).rows[1:]) == 3 and sizes == [6, 4]
    packed = records.map_batches(slow).pack("ids", 9)
    found = [row[0] for row in Page(packed).rows[1:]]
    assert max(sizes) < 30 and found == list(map(str, packed.head()["ids"].to_pylist()))
    late = records.filter(lambda batch: batch["n"].to_numpy() % 1000 == 7)
    assert Page(late).rows[1:] == [[str(n)] for n in range(7, 5000, 1000)]
