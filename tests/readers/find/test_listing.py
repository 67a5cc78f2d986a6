"""Globs on a local disk."""

import errno
import glob
import os

import pytest

from helpers.writers import write_lines
from ringfeed_readers.errors import Unavailable
from ringfeed_readers.find.listing import glob_below
from ringfeed_readers.scan import open_scan


@pytest.mark.parametrize("pattern", ["*/*.txt", "**/*.txt", "**"])
@pytest.mark.parametrize("number", [errno.EIO, errno.EMFILE], ids=errno.errorcode.get)
def test_a_glob_never_leaves_out_a_folder_that_fails(tmp_path, monkeypatch, pattern, number):
    def scandir(path, real=os.scandir):
        if path.endswith("/b"):
            raise OSError(number, os.strerror(number), path)
        return real(path)

    write_lines(tmp_path / "a", [1]), write_lines(tmp_path / "b", [1])
    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(Unavailable, match=f"/b: .*{os.strerror(number)}"):
        open_scan(f"{tmp_path}/{pattern}")


def test_globs_match_what_the_standard_library_does(tmp_path):
    for name in ["a/1.txt", "a/b/2.txt", "a/b/b/3.csv", "a/.x/4.txt", ".5.txt", "6.txt", "c/b"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    for link, target in {"folder": "a/b", "file": "6.txt", "broken": "nothing"}.items():
        (tmp_path / link).symlink_to(target)
    parts = ["*", "**", "*.txt", ".*", "[a-c]", "?", "b", "1.txt", "f*", "a**"]
    patterns = [f"{a}/{b}" for a in parts[:6] for b in ["", *parts]]
    patterns += [f"{a}/{b}" for a in patterns for b in parts if a[-1] != "/"]
    for pattern in parts + patterns:
        expected = glob.glob(pattern, root_dir=tmp_path, recursive=True)
        expected = [name for name in expected if os.path.lexists(f"{tmp_path}/{name}")]
        assert sorted(glob_below(str(tmp_path), pattern)) == sorted(expected), pattern
