"""Floats that no fast path takes, which the kernels leave to the platform's C or C++ library."""

import numpy as np
import pyarrow as pa
import pytest

from ringfeed import read

DOUBLES = [
    "4.9406564584124654e-324",  # the least
    "2.4703282292062328e-324",  # just enough to round up to it
    "2.2250738585072011e-308",  # the greatest subnormal
    "-2.2250738585072014e-308",
    "1.7976931348623157e308",
    "9007199254740993.000000000000000000001",
    "0.1000000000000000055511151231257827",
    "0.000e-999",
]


def column_of(path, lines, **options):
    path.write_text("".join(f"{line}\n" for line in lines))
    return pa.table(read(path, **options))["x"].to_pylist()


def test_doubles_are_the_nearest(tmp_path):
    expected = [float(text) for text in DOUBLES]
    assert column_of(tmp_path / "a.csv", ["x", *DOUBLES]) == expected
    assert column_of(tmp_path / "a.jsonl", [f'{{"x": {text}}}' for text in DOUBLES]) == expected


def test_a_float32_is_rounded_once(tmp_path):
    limits = np.finfo(np.float32)
    expected = {
        "1.4e-45": limits.smallest_subnormal,
        "3.4028235e38": limits.max,
        "1.00000005960464477539062500001": 1 + limits.eps,  # as a double, it would be a tie
    }
    found = column_of(tmp_path / "a.csv", ["x", *expected], schema={"x": pa.float32()})
    assert found == list(map(float, expected.values()))


@pytest.mark.parametrize("text", ["1e-400", "2.4703282292062327e-324", "1.7976931348623159e308"])
def test_out_of_range_is_text_in_csv_and_as_python_has_it_in_json(tmp_path, text):
    assert column_of(tmp_path / "a.csv", ["x", text]) == [text]
    assert column_of(tmp_path / "a.jsonl", [f'{{"x": {text}}}']) == [float(text)]
