import itertools
import random

import numpy as np
import pytest

from ringfeed_readers import _lines

every_path = pytest.mark.parametrize("widest", list(_lines.Simd))
EDGES = bytes.fromhex("007f808f909fa0bfc0c1c2dfe0e1ecedeef0f1f3f4f5ff")


def array(data):
    return np.frombuffer(data, np.uint8)


def first_fault(data):
    try:
        data.decode()
    except UnicodeDecodeError as error:
        return error.start
    return None


def check_utf8(data, widest):
    assert _lines.is_utf8(array(data), widest) == (first_fault(data) is None), data


@every_path
def test_every_pair_of_bytes_is_judged_as_python_does(widest):
    for first, second in itertools.product(range(256), repeat=2):
        rest = b"\x80" * ((first >= 0xE0) + (first >= 0xF0))
        check_utf8(b"a" * 31 + bytes([first, second]) + rest, widest)


@every_path
def test_sequences_of_edge_bytes_are_judged_as_python_does(widest):
    for *start, last in itertools.product(EDGES, EDGES, EDGES, b"a\x80\xbf\xc2"):
        check_utf8(b"a" * 62 + bytes([*start, last]), widest)


@every_path
def test_a_fault_is_found_at_every_place(widest):
    whole = [character.encode() for character in "é€😀"]
    faulty = [one[:cut] for one in whole for cut in range(1, len(one))] + [b"\x80", b"\xff"]
    for sequence, before, after in itertools.product(whole + faulty, range(340), [0, 1, 33, 300]):
        check_utf8(b"a" * before + sequence + b"a" * after, widest)


@every_path
@pytest.mark.parametrize("seed", range(60))
def test_split_agrees_with_bytes_split_and_stays_in_its_buffers(seed, widest):
    rng = random.Random(seed)
    delimiter = rng.choice([10, 10, 10, 0, 0xA9, 0xFF])
    strip_cr, validate = delimiter == 10 and rng.random() < 0.8, rng.random() < 0.8
    pieces = [bytes([delimiter]), b"\r", b"a", "é😀".encode(), b"word " * 9, b"\xe2\x82"]
    weights = [rng.choice([0.01, 1, 30]), 1, 1, 1, rng.choice([0, 1]), rng.choice([0, 0, 0.003])]
    data = b"".join(rng.choices(pieces, weights, k=rng.choice([0, 5, 200, 20_000])))

    *ended, last = data.split(bytes([delimiter]))
    expected, faults, at = [], [], 0
    for index, line in enumerate([*ended, last] if last else ended):
        if validate and (fault := first_fault(line)) is not None:
            faults.append((index, at + fault))
        else:
            expected.append(line.removesuffix(b"\r") if strip_cr and index < len(ended) else line)
        at += len(line) + 1

    assert _lines.count(array(data), delimiter, widest) == len(ended)
    offsets = np.full(len(expected) + 1 + 100, -7, np.int32)
    values = np.full(len(data) + 200, 7, np.uint8)
    rows, invalid = _lines.split(
        array(data), delimiter, strip_cr, validate, offsets[:-100], values[:-200], 0, widest
    )
    assert [values[a:b].tobytes() for a, b in itertools.pairwise(offsets[: rows + 1])] == expected
    assert invalid == faults
    assert (offsets[-100:] == -7).all() and (values[-200:] == 7).all()


@every_path
@pytest.mark.parametrize(("offsets", "values"), [(0, 1000), (500, 1000), (501, 999)])
def test_split_refuses_buffers_that_are_too_small(offsets, values, widest):
    buffers = np.zeros(offsets, np.int32), np.zeros(values, np.uint8)
    with pytest.raises(ValueError):
        _lines.split(array(b"a\n" * 500), 10, True, True, *buffers, 0, widest)
