"""`split` and `take`."""

import random
import re
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.fs
import pytest

from helpers.numbered_files import FORMATS, STEPS, numbers_in, write_numbered
from ringfeed import Loader, mix, read
from ringfeed.records import cache_build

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


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr(cache_build, "all_workers", lambda: 0)


@pytest.mark.parametrize("step", STEPS)
def test_a_row_keeps_its_part_with_a_cache_and_as_files_and_folders_are_added(
    tmp_path, in_process, step
):
    r, add, outputs = random.Random(step), STEPS[step].add, STEPS[step].outputs
    format, data, part_of = r.choice(["jsonl", "csv", "parquet"]), tmp_path / "data", {}
    paths = r.choice([data, f"{data}/**/*{FORMATS[format].suffix}"])
    for turn, folder in enumerate(["2024/may", "2024/june", "2025"]):
        sizes = [r.randrange(20, 60) for _ in range(r.randint(1, 2))]
        write_numbered(data / folder, format, "", sizes, len(part_of), 9, r)
        rows = [numbers(part) for part in read(paths).split([0.6, 0.4], seed=7)]
        known, part_of = part_of, {n: part for part in (0, 1) for n in rows[part]}
        assert len(part_of) == len(known) + sum(sizes)
        assert known.items() <= part_of.items()
        if turn == 1:
            cached = add(read(paths).cache(tmp_path), "id", None)
        else:
            cached = add(read(paths), "id", None).cache(tmp_path)
        for own, part in zip(rows, cached.split([0.6, 0.4], seed=7), strict=True):
            found = numbers(part)
            if step == "pack":
                found = [n for row in found for n in row if n]
            assert found == [n for row in own for n in outputs(row)]


@pytest.mark.parametrize(
    "chain",
    [
        lambda rows, cache: cache(cache(rows).select(["id"])),
        lambda rows, cache: cache(rows).take(70).select(["id"]),
        lambda rows, cache: cache(rows.take(70)),
        lambda rows, cache: cache(rows.split([0.7, 0.3])[0]),
        lambda rows, cache: cache(rows).split([0.7, 0.3])[0],
        lambda rows, cache: mix([cache(rows), rows.take(9)], [3, 1]),
    ],
)
def test_caches_anywhere_among_takes_splits_and_mixes_change_no_part(tmp_path, in_process, chain):
    write_numbered(tmp_path / "a" / "b", "jsonl", "", [60, 30], 0, 9, random.Random(0))
    rows = STEPS["multiply"].add(read(tmp_path / "a"), "id", None)
    plain, cached = (
        [part.head(999) for part in chain(rows, cache).split([0.5, 0.5])]
        for cache in (lambda records: records, lambda records: records.cache(tmp_path))
    )
    assert cached == plain
    assert all(plain)


@pytest.mark.parametrize("store", [False, True])
def test_root_holds_the_parts_of_a_list_that_grows(tmp_path, store):
    for number, year in enumerate(["2024", "2025"]):
        write_numbered(tmp_path / "a" / year, "jsonl", "", [80], 80 * number, 9, random.Random(0))
    options, top = {}, tmp_path / "a"
    if store:
        files = pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())
        options, top = {"filesystem": files}, "a"
    held_out = numbers(read(top, **options).split([0.7, 0.3])[1])
    first = read([f"{top}/2024"], **options)
    assert numbers(first.split([0.7, 0.3], root=top)[1]) == [n for n in held_out if n < 80]
    with pytest.raises(ValueError, match="holds all the files"):
        first.split([0.7, 0.3], root=f"{top}/2025")[1].count()


def test_a_folder_of_photos_keeps_its_parts_when_a_class_is_added(tmp_path):
    found = []
    for name in ("cat", "dog"):
        (tmp_path / name).mkdir()
        for number in range(40):
            (tmp_path / name / f"{number}.jpg").write_bytes(b"x")
        found.append(read(tmp_path).split([0.5, 0.5])[0].head(99)["path"].to_pylist())
    assert found[0] == [path for path in found[1] if path.startswith("cat")]


def test_a_state_on_the_files_common_folder_names_the_root_that_resumes_it(tmp_path):
    """Format 2 knew rows by their paths below that folder, whichever one the user named."""
    write_numbered(common := tmp_path / "2024", "jsonl", "", [90], 0, 9, random.Random(0))

    def loader(paths, **options):
        return Loader(read(paths).split([0.7, 0.3], **options)[0], 8, num_workers=0)

    batches = iter(saving := loader(common))
    next(batches)
    state = saving.state_dict() | {"version": 2}
    with pytest.raises(ValueError, match="pass root=") as refusal:
        loader(tmp_path).load_state_dict(state)
    resumed = loader(tmp_path, root=re.search("root='(.*)'", str(refusal.value))[1])
    resumed.load_state_dict(state)
    assert list(resumed) == list(batches)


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
