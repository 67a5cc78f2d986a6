import sys

import pyarrow as pa
import pytest

from ringfeed_readers.reader import Reader, Source
from ringfeed_readers.registry import Registry, registry

SOURCE = Source(())


class Fast(Reader):
    suffixes = (".w",)

    def __init__(self, source, *, width=1):
        if width > 8:
            raise NotImplementedError("width is over 8")
        super().__init__(source)

    def schema(self):
        return pa.schema([])

    def read(self, split, schema):
        return iter(())


class General(Fast):
    suffixes = (".W", ".words")

    def __init__(self, source, *, width=1, quote=None):
        super().__init__(source)


@pytest.fixture
def words():
    own = Registry()
    assert own.register("words")(Fast) is Fast
    own.register("Words")(General)
    return own


def test_the_first_creator_that_accepts_the_options_is_taken(words):
    assert type(words.create("words", SOURCE)) is Fast
    assert type(words.create("WORDS", SOURCE, width=9)) is General
    assert type(words.create("words", SOURCE, quote='"')) is General


def test_create_all_gives_every_one_that_accepts_in_order(words):
    assert [type(reader) for reader in words.create_all("words", SOURCE)] == [Fast, General]
    assert [type(reader) for reader in words.create_all("words", SOURCE, width=9)] == [General]


def test_the_decorator_can_put_a_creator_first(words):
    @words.register("words", first=True)
    def fastest(source):
        return Fast(source)

    assert words["words"] == [fastest, Fast, General]


def test_a_definition_run_again_keeps_its_place(words):
    again = type("Fast", (Fast,), {"__module__": Fast.__module__})
    words.register("words")(again)
    assert words["words"] == [again, General]


def test_the_listing_shows_suffixes_creators_and_options(words):
    assert str(words).splitlines() == [
        "words  .w .words",
        f"    {__name__}.Fast(width)",
        f"    {__name__}.General(width, quote)",
    ]


def test_unknown_names_and_options_list_the_known_ones(words):
    with pytest.raises(ValueError, match=r"'word'\. Known: words"):
        words.create("word", SOURCE)
    with pytest.raises(TypeError, match=r"'wide'.* width, quote"):
        words.create("words", SOURCE, wide=1)


def test_the_built_in_formats_are_known():
    assert {"arrow", "lines", "parquet", "tfrecord"} <= set(registry.names())


def test_an_installed_package_registers_and_a_broken_one_only_warns(tmp_path, monkeypatch):
    (tmp_path / "plugged_in.py").write_text("def create(source):\n    return 'plugged'\n")
    info = tmp_path / "plugged_in-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugged-in\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[ringfeed.readers]\nparquet = plugged_in:create\nbroken = plugged_in:absent\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    own = Registry({"parquet": ["parquet.reader:ParquetFormat"]})
    with pytest.warns(UserWarning, match="plugged_in:absent"):
        built_in, plugged = own.create_all("parquet", SOURCE)
    del sys.modules["plugged_in"]
    assert (type(built_in).__name__, plugged) == ("ParquetFormat", "plugged")
    assert own.names() == ["parquet"]
