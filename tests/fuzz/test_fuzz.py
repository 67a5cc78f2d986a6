"""A short seeded run of every fuzz target, and proof that the driver finds bugs."""

import shutil

import pytest

from fuzz import run

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")

# Only a search that is guided by coverage gets through all four comparisons.
PLANTED = """
extern "C" int LLVMFuzzerTestOneInput(const volatile unsigned char* data, unsigned long size) {
  if (size < 4 || data[0] != '1' || data[1] != '2' || data[2] != '3' || data[3] != '4') return 0;
  return data[size];
}
"""
OVERFLOWING = """\
extern "C" int LLVMFuzzerTestOneInput(const unsigned char* data, unsigned long size) {
  return size ? 2147483647 - 200 + data[0] : 0;
}
"""


@pytest.mark.parametrize("name", run.targets())
def test_a_short_run_finds_nothing(name):
    passed, report = run.fuzz(name, runs=2000)
    assert passed, report
    assert "2000 runs" in report


def test_a_planted_overread_is_found_and_saved(tmp_path):
    (tmp_path / "planted.cpp").write_text(PLANTED)
    settings = {"folder": tmp_path, "findings": tmp_path}
    passed, report = run.fuzz("planted", runs=2_000_000, inputs=[b"abcd"], **settings)
    assert not passed
    assert "heap-buffer-overflow" in report
    (saved,) = tmp_path.glob("finding-*")
    assert saved.read_bytes().startswith(b"1234")
    assert not run.fuzz("planted", runs=0, inputs=[saved.read_bytes()], **settings)[0]
    assert run.fuzz("planted", runs=0, inputs=[b"abcd"], **settings)[0]


def test_a_short_run_finds_undefined_behaviour_and_a_replay_names_it(tmp_path):
    (tmp_path / "overflowing.cpp").write_text(OVERFLOWING)
    settings = {"folder": tmp_path, "findings": tmp_path}
    passed, report = run.fuzz("overflowing", runs=2000, inputs=[b"a"], **settings)
    assert not passed
    assert "overflowing.cpp:2" in report
    (saved,) = tmp_path.glob("finding-*")
    _, report = run.fuzz("overflowing", runs=0, inputs=[saved.read_bytes()], **settings)
    assert "signed integer overflow" in report
