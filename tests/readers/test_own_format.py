"""The readers of docs/guides/adding-a-format.md, and of `Reader`'s docstring, on any file."""

import doctest
import gzip
import re
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import fs

import ringfeed
from ringfeed_readers import File, Reader, ReadError, Source, Split

PAGE = Path(__file__).parents[2] / "docs" / "guides" / "adding-a-format.md"
WORDS = [f"wörd{number}" for number in range(30_000)]
DIGITS = [bytes([number]) * 784 for number in range(100)]


@pytest.fixture
def page(tmp_path, monkeypatch):
    """The page's blocks have run."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus" / "0.txt").write_text("to be\n")
    (tmp_path / "digits.u8").write_bytes(b"".join(DIGITS))
    namespace = {"__name__": "page"}
    for block in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL):
        exec(block, namespace)


@pytest.fixture(params=["local", "uri", "store"])
def stored(request, page, tmp_path, monkeypatch):
    """Writes a file, and gives the arguments of `read` that name it."""

    def store(name, text):
        data = text.encode()
        (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        if request.param == "store":
            filesystem = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
            return {"paths": name, "filesystem": filesystem}
        return {"paths": (tmp_path / name).as_uri() if request.param == "uri" else tmp_path / name}

    if request.param == "store":  # where the bare name must not work as a local path
        monkeypatch.chdir(tmp_path / "corpus")
    return store


def column(records, name, num_workers=0):
    with ringfeed.Loader(records, 1000, num_workers=num_workers) as loader:
        return [value for batch in loader for value in batch[name].to_pylist()]


@pytest.mark.parametrize("name", ["a.words", "a.words.gz"])
def test_the_pages_reader_reads_any_file(page, stored, name):
    text = "".join(f"{a} {b}\n" for a, b in zip(WORDS[::2], WORDS[1::2], strict=True))
    assert column(ringfeed.read(**stored(name, text)), "word") == WORDS


@pytest.mark.parametrize("name", ["a", "a.gz"])
def test_the_pages_framed_reader_reports_or_skips_a_bad_line(page, stored, name):
    lines = [*range(3000), "oops", *range(3000, 4000)]
    place = stored(name, "".join(f"{line}\n" for line in lines))
    with pytest.raises(ReadError, match=r"line 3001: .*oops"):
        column(ringfeed.read(**place, format="numbers"), "number")
    records = ringfeed.read(**place, format="numbers", on_error="skip")
    with pytest.warns(UserWarning, match="line 3001"):
        assert column(records, "number") == list(range(4000))


def test_the_pages_reader_runs_in_a_worker(page, tmp_path):
    (tmp_path / "a.words.gz").write_bytes(gzip.compress("\n".join(WORDS).encode()))
    assert column(ringfeed.read("a.words.gz"), "word", num_workers=1) == WORDS


def test_the_docstrings_reader_reads_a_compressed_file(tmp_path):
    namespace = {"Reader": Reader, "pa": pa}
    for example in doctest.DocTestParser().get_examples(Reader.__doc__):
        exec(example.source, namespace)
    size = (tmp_path / "a.gz").write_bytes(gzip.compress(b"to be\nor\n"))
    file = File(str(tmp_path / "a.gz"), size, "gzip")
    reader = namespace["Words"](Source((file,)))
    (batch,) = reader.read(Split.whole(file), reader.schema())
    assert batch.to_pydict() == {"word": ["to", "be", "or"]}


def test_a_binary_file_starts_where_asked_and_reads_past_its_stop(tmp_path):
    size = (tmp_path / "a").write_bytes(b"one\ntwo\nthree")
    with File(str(tmp_path / "a"), size).open_binary(4, 6) as file:
        assert list(file) == [b"two\n", b"three"]
    assert file.closed


def test_a_binary_file_raises_damage_as_a_read_error(tmp_path):
    size = (tmp_path / "a.gz").write_bytes(gzip.compress("\n".join(WORDS).encode())[:-100])
    file = File(str(tmp_path / "a.gz"), size, "gzip")
    with file.open_binary() as opened, pytest.raises(ReadError, match="cut short"):
        opened.read()


def test_the_pages_indexed_reader_is_counted_and_shuffled(page):
    records = ringfeed.read("digits.u8", "digits")
    assert records.count() == 100 and records.head(100)["pixels"].to_pylist() == DIGITS
    loader = ringfeed.Loader(records, 64, shuffle=True, num_workers=0)
    shuffled = [pixels for batch in loader for pixels in batch["pixels"].to_pylist()]
    assert shuffled != DIGITS and sorted(shuffled) == DIGITS
