import csv
import io
import itertools
import os
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from ringfeed_readers.errors import ReadError, skipping
from ringfeed_readers.formats import lines
from ringfeed_readers.formats.lines import LinesFormat
from ringfeed_readers.framing import LineCut, line_frames
from ringfeed_readers.io.file import File
from ringfeed_readers.reader import MAX_RECORD_BYTES, Source, Split

BOM = b"\xef\xbb\xbf"


@pytest.fixture
def stored(tmp_path):
    def store(data):
        (tmp_path / "a.txt").write_bytes(data)
        return File(str(tmp_path / "a.txt"), len(data))

    return store


@pytest.fixture
def piped(tmp_path):
    names = (tmp_path / f"fifo{n}" for n in itertools.count())

    def write(path, data):
        with suppress(BrokenPipeError):
            path.write_bytes(data)

    def pipe(data):
        os.mkfifo(path := next(names))
        pool.submit(write, path, data)
        return File(str(path), None)

    with ThreadPoolExecutor() as pool:
        yield pipe


@pytest.fixture(params=["stored", "piped"])
def either(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def bytes_read(monkeypatch):
    counts = []

    class Counted(io.FileIO):
        def readinto(self, buffer):
            counts.append(super().readinto(buffer))
            return counts[-1]

    def open_counted(file, start=0, stop=None):
        stream = Counted(file.path)
        stream.seek(start)
        return stream

    monkeypatch.setattr(File, "open", open_counted)
    return counts


def read(file, cuts=(), chunk_bytes=2 << 20, skip=False, limit=MAX_RECORD_BYTES, **options):
    source = Source((file,), skip_errors=skip, max_record_bytes=limit)
    reader = pickle.loads(pickle.dumps(LinesFormat(source, **options)))
    (whole,) = reader.splits()
    rows = []
    for start, stop in itertools.pairwise([0, *cuts, whole.stop] if whole.divisible else [0, 0]):
        split = replace(whole, start=start, stop=stop) if whole.divisible else whole
        for batch in reader.read(replace(split, chunk_bytes=chunk_bytes), reader.schema()):
            batch.validate(full=True)
            assert batch.schema == reader.schema()
            rows += batch["text"].to_pylist()
    return rows


def text_lines(data):
    text = data.decode("utf-8-sig").replace("\r\n", "\n")
    return text.removesuffix("\n").split("\n") if text else []


@pytest.mark.parametrize(
    ("data", "rows"),
    [
        (b"", []),
        (BOM, []),
        (b"\n", [""]),
        (BOM + b"a\r\n\r\nb", ["a", "", "b"]),
        (b"a\n" + BOM + b"b\n", ["a", "\ufeffb"]),
        (b"a\r\r\nb\rc\nd\r", ["a\r", "b\rc", "d\r"]),
        ("a\u2028b\x85c\0d\x0c\n".encode(), ["a\u2028b\x85c\0d\x0c"]),
    ],
)
def test_only_lf_ends_a_row_and_only_a_bom_and_one_cr_are_dropped(either, data, rows):
    assert read(either(data)) == rows


def test_bytes_and_other_delimiters_keep_bom_and_cr(stored):
    file = stored(BOM + b"a\r\nb\r|c")
    assert read(file, encoding=None) == [BOM + b"a\r", b"b\r|c"]
    assert read(file, delimiter="|") == ["\ufeffa\r\nb\r", "c"]
    assert read(file, delimiter="|", encoding="utf-8-sig") == ["a\r\nb\r", "c"]
    assert LinesFormat(Source(()), encoding=None).schema() == pa.schema({"text": pa.binary()})


@pytest.mark.parametrize("ending", [b"", b"\n", b"\r\n"])
def test_every_pair_of_split_boundaries_gives_the_same_rows(stored, ending):
    data = BOM + "é\r\n\n\nlonger 😀\n\ufeff\r\nz".encode() + ending
    file = stored(data)
    for cuts in itertools.combinations_with_replacement(range(len(data) + 1), 2):
        assert read(file, cuts) == text_lines(data), cuts


@pytest.mark.parametrize("seed", range(20))
def test_no_size_changes_the_rows(either, seed):
    rng = random.Random(seed)
    pieces = ["\n", "\r\n", "\r", "é", "😀", "word " * 20, "long " * 30_000]
    data = "".join(rng.choices(pieces, [5, 2, 1, 5, 1, 5, 0.05], k=rng.choice([30, 1500]))).encode()
    rows = read(
        either(data),
        sorted(rng.choices(range(len(data)), k=rng.randrange(6))),
        rng.choice([997, 70_000, 1 << 21]),
        buffer_capacity=rng.choice([None, None, 5000]),
        read_size=rng.choice([None, 333, 1 << 16]),
    )
    assert rows == text_lines(data)


@pytest.mark.parametrize("seed", range(40))
def test_large_ranges_give_the_same_rows_through_the_small_buffer(stored, monkeypatch, seed):
    monkeypatch.setattr(lines, "_PIECE_BYTES", 256)
    monkeypatch.setattr(lines, "_PIECE_OVERHANG", 64)
    rng = random.Random(seed)
    pieces = [b"\n", b"\r\n", "é".encode(), BOM, b"word " * 3, b"long " * 70, b"\n" * 900]
    weights = [5, 2, 5, 1, 5, rng.choice([0, 0.05]), rng.choice([0, 0.01])]
    data = rng.choice([b"", BOM]) + b"".join(rng.choices(pieces, weights, k=1500))
    file = stored(data)
    for _ in range(25):
        cuts = sorted([rng.randrange(5), *rng.choices(range(len(data)), k=4)])
        assert read(file, cuts) == text_lines(data), cuts


def test_a_large_range_is_read_once_and_its_faults_are_found(stored, bytes_read):
    good = BOM + "é line\r\n".encode() * 250_000
    assert read(stored(good), [1_100_001]) == ["é line"] * 250_000
    assert sum(bytes_read) < 1.1 * len(good)
    with pytest.raises(ReadError, match="line 250001: "):
        read(stored(good + b"\xff\n" + good))
    file = stored(good)
    os.truncate(file.path, 700_000)
    with pytest.raises(ReadError, match="shrunk"):
        read(file)


def test_a_line_longer_than_any_buffer_is_one_row(either):
    assert read(either(b"a\n" + b"x" * 5_000_000 + b"\nb")) == ["a", "x" * 5_000_000, "b"]


def test_lines_may_get_much_shorter_within_a_frame(stored):
    data = b"x" * 50_000 + b"\n" * 20_000 + b"\xff\nz"
    with skipping(True) as skipped:
        assert read(stored(data), skip=True) == ["x" * 50_000, *[""] * 19_999, "z"]
    assert len(skipped) == 1


def test_a_range_inside_a_giant_line_reads_little_more_than_itself(stored, bytes_read):
    file = stored(b"x" * 3_000_000)
    reader = LinesFormat(Source((file,)))
    split = replace(reader.splits()[0], start=1000, stop=2000)
    assert sum(map(len, reader.read(split, reader.schema()))) == 0
    assert sum(bytes_read) < 10_000


def test_a_pipes_frames_end_at_the_first_line_end_past_the_target(piped):
    split = replace(Split.whole(piped(b"abc\n" * 5 + b"z")), chunk_bytes=8)
    frames = [(f.offset, f.line, f.data.tobytes()) for f in line_frames(split, 10, 99, read_size=3)]
    assert frames == [(0, 1, b"abc\nabc\n"), (8, 3, b"abc\nabc\n"), (16, 5, b"abc\nz")]


def test_an_unfinished_line_is_searched_once():
    cut, data = LineCut(10, 1000), np.zeros(100, np.uint8)
    assert cut(data[:60], 500, False) == 0
    data[30] = 10  # a cut that looked here again would find it
    assert cut(data[:80], 500, False) == 0
    data[90] = 10
    assert cut(data, 500, False) == 91


@pytest.mark.parametrize("chunk_bytes", [100, 1 << 21])
def test_bytes_that_are_not_utf8_are_an_error_with_their_place(either, chunk_bytes):
    good = "é line\n".encode() * 500
    with pytest.raises(ReadError, match=r"line 501: .*0xe9.*encoding=") as caught:
        read(either(good + b"caf\xe9\n" + good), [1234], chunk_bytes)
    assert caught.value.offset == len(good) + 3


def test_a_character_cut_by_the_delimiter_is_not_utf8(stored):
    assert read(stored("é".encode() + b"\xffb"), delimiter=b"\xff") == ["é", "b"]
    with pytest.raises(ReadError, match="not UTF-8"):
        read(stored("aéb".encode() * 50), delimiter=b"\xa9")


def test_skipping_leaves_out_only_the_bad_lines(either):
    with skipping(True) as skipped:
        assert read(either(b"\xff\na\nb\xc3\n\xa9\nc\n\xe2\x82"), [5], skip=True) == ["a", "c"]
    assert [error.offset for error in skipped] == [0, 5, 7, 11]


def test_skipping_does_not_read_the_file_again(stored, bytes_read):
    file = stored((b"a" * 1000 + b"\xff\n") * 200)
    with skipping(True) as skipped:
        assert read(file, [100_000], skip=True) == []
    assert len(skipped) == 200
    assert sum(bytes_read) < 1.5 * file.size


def test_a_line_over_the_limit_is_skipped_wherever_splits_fall(stored):
    data = b"12345\n123456\nab\n" + b"x" * 20 + b"\ncd\n123456"
    file = stored(data)
    for cut in range(len(data)):
        with skipping(True) as skipped:
            assert read(file, [cut], skip=True, limit=5) == ["12345", "ab", "cd"]
        assert [error.offset for error in skipped] == [6, 16, 40]


@pytest.mark.parametrize("length", [100_001, 3_000_000])
def test_a_line_over_the_limit_is_refused(either, length):
    file = either(b"y" * 100_000 + b"\n" + b"x" * length + b"\na\n")
    with pytest.raises(ReadError, match=r"offset 100001: .*max_record_bytes \(100,000\)"):
        read(file, chunk_bytes=50_000, limit=100_000)


def test_a_giant_line_is_refused_before_it_is_read(stored, bytes_read):
    with pytest.raises(ReadError, match="max_record_bytes"):
        read(stored(b"x" * 3_000_000), [1000], limit=100_000)
    assert sum(bytes_read) < 200_000


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
@pytest.mark.parametrize("left", [0, 4, 19_998])
def test_a_file_that_shrank_is_an_error(stored, left, encoding):
    file = stored(b"a\n" * 10_000)
    os.truncate(file.path, left)
    with pytest.raises(ReadError, match="shrunk"):
        read(file, [5000], encoding=encoding)


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
def test_what_is_appended_after_listing_is_not_read(stored, encoding):
    file = stored(b"a\nb\n")
    stored(b"a\nb\nc\n")
    assert read(file, [3], encoding=encoding) == ["a", "b"]


@pytest.mark.parametrize(
    ("encoding", "word"),
    [
        ("cp1252", "café €"),
        ("cp037", "café"),
        ("shift_jis", "ポ表"),
        ("iso2022_kr", "한글"),
        ("utf-16", "\u0a0a\u010a😀"),
        ("utf-32-be", "\u0a0a😀"),
    ],
)
def test_other_encodings_are_read(either, encoding, word):
    data = f"{word}\r\n\n{word}|{word}".encode(encoding)
    assert read(either(data), [3], 4, encoding=encoding, read_size=3) == [
        word,
        "",
        f"{word}|{word}",
    ]
    rows = read(either(data), encoding=encoding, delimiter="|")
    assert rows == [f"{word}\r\n\n{word}", word]


def test_bytes_outside_another_encoding_are_named_or_skipped(stored):
    file = stored(b"\xe9\nb\x81\nc\n")
    with pytest.raises(ReadError, match=r"line 2: the text is not cp1252.*encoding="):
        read(file, chunk_bytes=1, encoding="cp1252")
    with skipping(True) as skipped:
        assert read(file, skip=True, encoding="cp1252") == ["é", "c"]
    assert [error.line for error in skipped] == [2]


def test_utf16_needs_its_name_and_its_byte_order(stored):
    with pytest.raises(ReadError, match=r"line 1: .*encoding="):
        read(stored("a\n".encode("utf-16")))
    with pytest.raises(ReadError, match=r"not utf-16.*encoding="):
        read(stored("a\n".encode("utf-16-le")), encoding="utf-16")
    assert read(stored("\ufeffa\n".encode("utf-16-le")), encoding="utf-16-le") == ["a"]


@pytest.mark.parametrize(
    "options",
    [
        {"delimiter": ""},
        {"delimiter": "\r\n"},
        {"delimiter": b"\xa7", "encoding": "latin-1"},
        {"encoding": "klingon"},
        {"encoding": "hex"},
        {"read_size": 0},
        {"buffer_capacity": 1.5},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        LinesFormat(Source(()), **options)


def test_the_corpus_gives_its_row_counts_and_pythons_lines(corpus):
    with open(corpus / "MANIFEST.tsv", encoding="utf-8") as manifest:
        entries = csv.DictReader(manifest, delimiter="\t", quoting=csv.QUOTE_NONE)
        counts = {corpus / e["path"]: int(e["rows"]) for e in entries if e["format"] == "text"}
    assert counts
    for path, count in counts.items():
        rows = read(File(str(path), path.stat().st_size), chunk_bytes=1000)
        assert len(rows) == count
        assert rows == text_lines(path.read_bytes())
