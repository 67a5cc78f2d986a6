"""`split` and `take`."""

import random
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.fs
import pytest

from helpers.numbered_files import FORMATS, STEPS, numbers_in, write_numbered
from ringfeed import Loader, mix, read

MIN_CHUNK = "ringfeed.order.rules.MIN_CHUNK_BYTES"  # hundreds of tiny chunks would only cost time


def numbers(records, **options):
    return [
        n for batch in Loader(records, 999, num_workers=0, **options) for n in numbers_in(batch)
    ]


def on_ranks(records, r):
    world = r.choice([1, 3])
    options = {"world_size": world, "uneven": "allow", "seed": r.randrange(9)}
    options |= {"shuffle": r.random() < 0.7, "shuffle_buffer_bytes": r.choice([3000, 1 << 28])}
    epoch, found = r.randrange(4), []
    for rank in range(world):
        loader = Loader(records, r.choice([97, 512]), rank=rank, num_workers=0, **options)
        loader.set_epoch(epoch)
        found += [n for batch in loader for n in numbers_in(batch)]
    return sorted(found)


@pytest.mark.parametrize("format", FORMATS)
def test_parts_are_disjoint_complete_and_the_same_however_they_are_read(
    tmp_path, monkeypatch, format
):
    monkeypatch.setattr(MIN_CHUNK, 40_000 if format == "tar" else 2500)
    r, kind = random.Random(format), FORMATS[format]
    codec = "" if format == "npy" else r.choice(kind.codecs)
    write_numbered(tmp_path / "a", format, codec, [250, 0, 9, 141], 0, 60, r)
    shutil.copytree(tmp_path / "a", tmp_path / "far" / "b")
    store = pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())
    options, fractions = kind.options or {}, [0.1, 0.6, 0.3]
    parts = [numbers(part) for part in read(tmp_path / "a", **options).split(fractions, seed=5)]
    assert sorted(n for part in parts for n in part) == list(range(400))
    assert [len(part) for part in parts] == pytest.approx([40, 240, 120], abs=35)
    for records in (
        read(tmp_path / "a", columns=[kind.column, "^__offset__"], **options),
        read(sorted((tmp_path / "far" / "b").iterdir(), reverse=True), **options),
        read("far/b", filesystem=store, **options),
    ):
        assert [on_ranks(part, r) for part in records.split(fractions, seed=5)] == parts
    assert numbers(read(tmp_path / "a", **options).split(fractions, seed=6)[0]) != parts[0]
    if format in ("npy", "arrow"):
        part = read(tmp_path / "a").split(fractions, seed=5)[1]
        assert sorted(numbers(part, shuffle="global")) == parts[1]


def test_all_that_steps_make_of_a_row_stays_together(tmp_path):
    write_numbered(tmp_path / "a", "jsonl", "", [300], 0, 9, random.Random(0))
    step = STEPS["multiply"]
    for made, rows in zip(
        step.add(read(tmp_path), "id", None).split([0.5, 0.5]),
        read(tmp_path).split([0.5, 0.5]),
        strict=True,
    ):
        assert numbers(made) == [n for row in numbers(rows) for n in step.outputs(row)]


@pytest.mark.parametrize("by", [None, "id"])
def test_a_part_can_be_split_again_with_the_same_seed(tmp_path, by):
    rest, _ = read(pa.table({"id": range(4000)})).split([0.5, 0.5], by=by)
    for records in (rest, rest.cache(tmp_path)):
        first, second = map(numbers, records.split([0.5, 0.5], by=by))
        assert sorted(first + second) == numbers(rest)
        assert len(first) == pytest.approx(1000, abs=120)


def test_equal_values_are_in_one_part_whatever_their_type():
    users = np.arange(600) % 200 * 10**10
    found = []
    for column in (users, users.astype(float), pa.array(users.astype(str)).dictionary_encode()):
        records = read(pa.table({"id": range(600), "user": column}), columns=["id", "^user"])
        found.append([numbers(part) for part in records.split([0.7, 0.3], by="user")])
    first, second = found[0]
    assert found == [found[0]] * 3
    assert sorted(first + second) == list(range(600))
    assert second
    assert not {n % 200 for n in first} & {n % 200 for n in second}


def test_the_other_parts_are_not_opened(tmp_path):
    for number in range(60):
        (tmp_path / f"{number}.jpg").write_bytes(b"x")
    small, large = read(tmp_path).split([0.2, 0.8])
    others = large.head(60)["path"].to_pylist()
    for name in others:
        (tmp_path / name).unlink()
    loader = Loader(small, 1, shuffle=True, num_workers=0)
    assert len(loader) == len(list(loader)) == 60 - len(others)


def test_token_windows_keep_their_parts_on_the_way_into_tensors(tmp_path):
    np.arange(4000, dtype="u2").tofile(tmp_path / "a.bin")
    for part in read(tmp_path / "a.bin", "tokens", dtype="u2", length=4).split([0.9, 0.1]):
        loader = Loader(part, 1000, shuffle=True, tensors=True, num_workers=0)
        (batch,) = loader
        assert sorted(batch["input_ids"].tolist()) == part.head(1000)["input_ids"].to_pylist()


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("format", ["jsonl", "csv", "parquet", "arrow stream", "table"])
def test_take_gives_the_first_rows_and_a_split_divides_those(tmp_path, monkeypatch, format, step):
    monkeypatch.setattr(MIN_CHUNK, 6000)
    r = random.Random(format + step)
    if format == "table":
        records = read(pa.table({"id": range(2600)}))
    else:
        write_numbered(tmp_path / "a", format, "", [1500, 1100], 0, 30, r)
        records = read(tmp_path / "a")
    records = STEPS[step].add(records, "id", None)
    rows = numbers(records)
    for count in (0, r.randrange(1, len(rows)), len(rows) + 1):
        taken = records.take(count)
        assert numbers(taken) == rows[:count]
        assert on_ranks(taken, r) == sorted(rows[:count])
        assert len(Loader(taken, 1)) == len(rows[:count])
    if step != "pack":
        taken = records.take(count := r.randrange(1, len(rows)))
        for part, whole in zip(taken.split([0.5, 0.5]), records.split([0.5, 0.5]), strict=True):
            assert numbers(part) == sorted({*numbers(whole)} & {*rows[:count]})
            assert numbers(part.take(5)) == numbers(part)[:5]


def test_a_part_refuses_another_parts_state():
    first, second = read(pa.table({"id": range(90)})).split([0.5, 0.5])
    state = Loader(first, 20, shuffle=True).state_dict()
    with pytest.raises(ValueError, match="steps"):
        Loader(second, 20, shuffle=True).load_state_dict(state)


def test_refusals():
    records = read(pa.table({"id": [1], "ids": [[1]]}))
    for fractions in ([0.8, 0.1], [1.5, -0.5], [], [float("nan")]):
        with pytest.raises(ValueError, match="add up to 1"):
            records.split(fractions)
    with pytest.raises(ValueError, match='no column "user"'):
        records.split([1], by="user")[0].head()
    with pytest.raises(TypeError, match="one value a row"):
        records.split([1], by="ids")[0].head()
    with pytest.raises(TypeError, match="endless"):
        mix([records], [1]).take(1)
