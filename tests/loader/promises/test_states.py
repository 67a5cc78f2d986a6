"""What a state holds, what a resume spares, and which states are refused.

`test_resume.py` has the contract that every kind of loader keeps.
"""

import gzip
import json
import random
from itertools import islice
from pathlib import Path

import pytest

from helpers.resuming import resumed, stored, unbroken
from helpers.writers import (
    batches_of,
    flat,
    ids_of,
    write_gzip,
    write_lines,
    write_parquet,
    write_tfrecord,
)
from ringfeed import Loader, read

SIZES = [400, 0, 3, 250, 347]
ROWS = sum(SIZES)
SHUFFLED = {"shuffle": True, "shuffle_buffer_bytes": 4000, "num_workers": 0}


def test_a_resume_runs_no_transform_on_skipped_batches_and_keeps_their_randomness(tmp_path):
    records, calls = read(write_parquet(tmp_path, SIZES)), []

    def transform(batch, rng):
        calls.append(ids_of(batch))
        return {"id": batch["id"].to_numpy() + 1000 * rng.integers(1000)}

    batches, states = unbroken(Loader(records, 64, transform=transform, **SHUFFLED))
    inputs = calls[9:]
    calls.clear()
    assert batches_of(resumed(records, states[9], transform=transform, **SHUFFLED)) == batches[9:]
    assert calls == inputs


def test_a_resume_reads_nothing_before_its_window(tmp_path):
    records = read(write_lines(tmp_path, SIZES))
    batches, states = unbroken(Loader(records, 64, num_workers=0))
    (tmp_path / "part-000.txt").unlink()
    assert batches_of(resumed(records, states[8], num_workers=0)) == batches[8:]


def test_set_epoch_keeps_a_loaded_position_only_for_its_own_epoch(tmp_path):
    records = read(write_lines(tmp_path, SIZES))
    loader = Loader(records, 64, **SHUFFLED)
    loader.set_epoch(3)
    batches, states = unbroken(loader)
    following = batches_of(loader)
    for epoch, expected in [(3, batches[4:]), (4, following)]:
        loader = resumed(records, states[4], **SHUFFLED)
        loader.set_epoch(epoch)
        assert batches_of(loader) == expected


def test_a_state_taken_after_a_break_goes_on_from_there(tmp_path):
    records = read(write_lines(tmp_path, SIZES))
    loader = Loader(records, 64, **SHUFFLED)
    seen = flat(batches_of(islice(loader, 5)))
    assert sorted(seen + flat(batches_of(resumed(records, stored(loader), **SHUFFLED)))) == list(
        range(ROWS)
    )


def test_a_resume_skips_the_same_damage(tmp_path):
    write_tfrecord(tmp_path, [900, 900])
    for path in tmp_path.iterdir():
        data = bytearray(path.read_bytes()[:9001])
        data[4000] ^= 1
        path.write_bytes(data)
    records = read(tmp_path, on_error="skip")
    with pytest.warns(UserWarning, match="Skipped"):
        batches, states = unbroken(Loader(records, 48, **SHUFFLED))
        for step, state in enumerate(states):
            assert batches_of(resumed(records, state, 48, **SHUFFLED)) == batches[step:]


def test_a_state_is_small_with_128_files_open(tmp_path):
    loader = Loader(
        read(write_tfrecord(tmp_path, [100] * 200)),
        500,
        **{**SHUFFLED, "shuffle": "window", "shuffle_buffer_bytes": 9000},
    )
    # Two cursors each hold every open file's offset and turn.
    assert 2000 < max(len(json.dumps(state)) for state in unbroken(loader)[1]) < 20_000


def test_a_mismatch_says_what_differs(tmp_path):
    records = read(write_lines(tmp_path / "a", SIZES))
    state = unbroken(Loader(records, 64, **SHUFFLED))[1][3]
    with pytest.raises(ValueError, match="seed is 1 now, but 0 in the state"):
        resumed(records, state, seed=1, **SHUFFLED)
    with pytest.raises(ValueError, match="batch_size is 32 now, but 64"):
        resumed(records, state, 32, **SHUFFLED)
    with pytest.raises(ValueError, match="files is '2 of"):
        resumed(read(write_lines(tmp_path / "b", [5, 5])), state, **SHUFFLED)
    with pytest.raises(ValueError, match="format version 99"):
        resumed(records, {**state, "version": 99}, **SHUFFLED)
    for wrong in ({}, None, [], {"version": 1}):
        with pytest.raises(ValueError, match="state"):
            resumed(records, wrong, **SHUFFLED)
    moved = read((tmp_path / "a").rename(tmp_path / "moved"))
    assert len(batches_of(resumed(moved, state, **SHUFFLED))) == 13


@pytest.mark.parametrize(
    ("write", "sizes", "buffer", "shuffle"),
    [
        (write_lines, SIZES, 3000, True),
        (write_lines, SIZES, 3000, False),
        (write_parquet, SIZES, 1 << 28, True),
        (write_gzip, [9000], 3000, True),
        (write_gzip, [9000], 3000, False),
    ],
)
def test_resizing_again_and_again_loses_and_repeats_no_row(tmp_path, write, sizes, buffer, shuffle):
    records, r = read(write(tmp_path, sizes)), random.Random(buffer)
    size = sum(sizes) // 80
    options = {
        "shuffle": shuffle,
        "shuffle_buffer_bytes": buffer,
        "uneven": "allow",
        "num_workers": 0,
    }
    seen, states = [], None
    for world, last in [(3, False), (2, False), (2, False), (5, False), (1, False), (4, True)]:
        loaders = [Loader(records, size, rank=k, world_size=world, **options) for k in range(world)]
        for loader in loaders:
            if states:
                loader.load_state_dict(states)
            rows = flat(batches_of(islice(loader, None if last else r.randrange(5))))
            assert rows or not last
            seen += rows
        states = [stored(loader) for loader in loaders]
    assert sorted(seen) == list(range(sum(sizes)))
    assert sorted(flat(flat(batches_of(loader)) for loader in loaders)) == list(range(sum(sizes)))


@pytest.mark.parametrize("uneven", ["pad", "drop"])
def test_equal_steps_hold_across_resumes_and_resizes(tmp_path, uneven):
    write_lines(tmp_path, [600, 50])
    (tmp_path / "part-001.txt").write_text("".join(f"{i} {'x' * 200}\n" for i in range(600, 650)))
    records, options = read(tmp_path), {"num_workers": 0, "uneven": uneven}
    runs = [unbroken(Loader(records, 8, rank=k, world_size=2, **options)) for k in range(2)]
    for rank, (batches, states) in enumerate(runs):
        for step in range(0, len(states), 7):
            loader = resumed(records, states[step], 8, rank=rank, world_size=2, **options)
            assert batches_of(loader) == batches[step:]
    step = 2 if uneven == "drop" else 20  # by then rank 1 is padding
    states = [states[step] for _, states in runs]
    rest = [
        batches_of(resumed(records, states, 8, rank=k, world_size=3, **options)) for k in range(3)
    ]
    assert len({tuple(map(len, batches)) for batches in rest}) == 1
    seen = flat(flat(batches[:step]) for batches, _ in runs) + flat(map(flat, rest))
    assert set(seen) == set(range(650)) if uneven == "pad" else len(seen) == len(set(seen))


def test_another_ranks_state_or_a_partial_list_is_refused(tmp_path):
    records, options = read(write_lines(tmp_path, SIZES)), {**SHUFFLED, "uneven": "allow"}
    states = [
        unbroken(Loader(records, 64, rank=k, world_size=3, **options))[1][2] for k in range(3)
    ]
    with pytest.raises(ValueError, match=r"lacks the states of ranks \[1\]"):
        resumed(records, states[::2], rank=0, world_size=3, **options)
    for rank, world in [(1, 3), (0, 2)]:
        with pytest.raises(ValueError, match="list of all ranks' states"):
            resumed(records, states[0], rank=rank, world_size=world, **options)


@pytest.mark.parametrize("shuffle", [False, True])
def test_an_endless_stream_is_whole_passes_cut_into_epochs(tmp_path, shuffle):
    records = read(write_lines(tmp_path, SIZES))
    options = {**SHUFFLED, "shuffle": shuffle, "steps_per_epoch": 7}
    loader = Loader(records, 64, **options)
    batches = flat(batches_of(loader) for _ in range(7))
    assert len(loader) == 7 and len(batches) == 49 and {len(batch) for batch in batches} == {64}
    passes = [flat(batches)[at : at + ROWS] for at in range(0, 3 * ROWS, ROWS)]
    assert all(sorted(rows) == list(range(ROWS)) for rows in passes)
    assert (passes[0] != passes[1]) == shuffle
    with Loader(records, 64, **{**options, "num_workers": int(shuffle)}) as loader:
        got = batches_of(islice(loader, 3))
        for epoch in (9, 0, 0):
            loader.set_epoch(epoch)
            got += batches_of(loader)
        loader.close()
        assert got + batches_of(loader) == batches[:31]


def test_an_endless_stream_is_resized_without_losing_a_pass(tmp_path):
    records, seen, states = read(write_lines(tmp_path, [120])), [], None
    for world, steps in [(3, 9), (2, 7), (5, 4), (1, 1000)]:
        options = {**SHUFFLED, "steps_per_epoch": 1000, "world_size": world}
        loaders = [Loader(records, 10, rank=rank, **options) for rank in range(world)]
        for loader in loaders:
            if states:
                loader.load_state_dict(states)
            seen += flat(batches_of(islice(loader, steps)))
        states = [stored(loader) for loader in loaders]
    assert sorted(seen[:1200]) == sorted(list(range(120)) * 10)


def write_fixture_data(folder):
    """Never change this: the saved states are of these bytes."""
    for shard in range(3):
        text = "".join(f"{i} {'x' * (i % 7)}\n" for i in range(shard * 3000, shard * 3000 + 3000))
        (folder / f"{shard}.txt").write_text(text)
    text = "".join(f"{i} y\n" for i in range(9000, 12000))
    (folder / "3.txt.gz").write_bytes(gzip.compress(text.encode(), compresslevel=0, mtime=0))
    return folder


def test_states_of_format_version_1_resume_to_the_same_rows(tmp_path):
    records = read(write_fixture_data(tmp_path))
    for case in json.loads((Path(__file__).parent / "states_v1.json").read_text()):
        loader = resumed(records, case["state"], 100, num_workers=0, **case["options"])
        assert [[len(b), b[0], sum(b)] for b in batches_of(loader)] == case["batches"]


@pytest.mark.parametrize("changed", ["the window's rows", "the cursor after it"])
def test_a_state_of_format_version_1_checks_all_that_it_holds(tmp_path, changed):
    case = json.loads((Path(__file__).parent / "states_v1.json").read_text())[1]
    write_fixture_data(tmp_path)
    if changed == "the window's rows":
        for path in tmp_path.glob("*.txt"):  # the same size, with fewer lines
            path.write_text(path.read_text().replace("xx\n", "xx "))
    else:
        ((_, (lane,), _),) = case["state"]["sources"][0]["cursors"]
        lane[1] += 1
    loader = resumed(read(tmp_path), case["state"], 100, num_workers=0, **case["options"])
    with pytest.raises(RuntimeError, match="has other rows"):
        next(iter(loader))
