"""The promises, on a folder whose files are a row each."""

import json
import os
import shutil
import signal
from collections import Counter

import numpy as np
import pyarrow.compute as pc
import pytest

from helpers.class_folders import CLASSES, walked, write_classes
from helpers.resuming import read_as_store, resumed, stored
from ringfeed import Loader, mix, read

HERE = {"num_workers": 0}
SHUFFLED = {"shuffle": True, **HERE}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("files") / "train", 67)


@pytest.fixture(scope="module")
def paths(root):
    return [row["path"] for row in walked(root)]


def rows_of(batches):
    return [batch.to_pylist() for batch in batches]


def paths_of(batches):
    return [path for batch in batches for path in batch["path"].to_pylist()]


@pytest.mark.parametrize("shuffle", [False, True])
def test_any_workers_and_a_store_give_the_same_batches_of_every_file_once(root, shuffle):
    expected = rows_of(Loader(read(root), 16, shuffle=shuffle, **HERE))
    rows = [row for batch in expected for row in batch]
    assert sorted(rows, key=lambda row: row["path"]) == walked(root)
    assert (rows == walked(root)) != shuffle
    for records, workers in ((read(root), int(not shuffle)), (read_as_store(root), int(shuffle))):
        with Loader(records, 16, shuffle=shuffle, num_workers=workers) as loader:
            batches = list(loader)
        assert rows_of(batches) == expected and len(loader) == len(expected)
        assert json.loads(batches[0].schema.field("label").metadata[b"names"]) == list(CLASSES)


def test_a_killed_worker_changes_nothing(root, tmp_path):
    flag = str(tmp_path / "died")

    def die_once(batch):
        if "cow/5.jpg" in batch["path"].to_pylist() and not os.path.exists(flag):
            os.mkdir(flag)
            os.kill(os.getpid(), signal.SIGKILL)
        return batch

    records = read(root)
    expected = rows_of(Loader(records, 16, **SHUFFLED))
    loader = Loader(records, 16, shuffle=True, num_workers=1, transform=die_once)
    with loader, pytest.warns(RuntimeWarning, match="SIGKILL"):
        assert rows_of(loader) == expected


@pytest.mark.parametrize("columns", [None, ["path"]])
@pytest.mark.parametrize("ranks", [2, 7])
def test_ranks_get_equal_shares_and_know_their_steps(root, paths, ranks, columns):
    records = read(root, columns=columns)
    places = [{"rank": rank, "world_size": ranks, **SHUFFLED} for rank in range(ranks)]
    shares = [paths_of(Loader(records, 4, uneven="allow", **place)) for place in places]
    assert sorted(path for share in shares for path in share) == paths
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
    for uneven in ("drop", "pad"):
        loaders = [Loader(records, 4, uneven=uneven, **place) for place in places]
        assert len({len(loader) for loader in loaders} | {len(list(x)) for x in loaders}) == 1


def test_the_shuffle_is_uniform_however_small_the_buffer(root, paths):
    """Chi-squared of each file's place, in fifths, and the distance between neighbours."""
    loader = Loader(read(root, columns=["path"]), 201, shuffle_buffer_bytes=1, **SHUFFLED)
    number_of = {path: number for number, path in enumerate(paths)}
    orders = np.array([[number_of[path] for path in paths_of(loader)] for _ in range(100)])
    counts = np.array([np.bincount(part.ravel()) for part in np.hsplit(orders[:, :200], 5)])
    assert 680 < ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 930  # about 804
    assert np.abs(np.diff(orders)).mean() == pytest.approx(202 / 3, rel=0.02)


def test_steps_and_mixes_see_every_file(root, paths):
    dogs = read(root).filter(pc.field("label") == 2)
    loader = Loader(dogs, 16, **SHUFFLED)
    assert dogs.count() == 67 and len(loader) == 5
    assert sorted(paths_of(loader)) == paths[134:]
    both = mix([read(root / "cat"), read(root / "dog")], [1, 1])
    seen = Counter(paths_of(Loader(both, 10, steps_per_epoch=60, **SHUFFLED)))
    assert len(seen) == 67 and set(seen.values()) <= {7, 8, 9, 10, 11}


def test_a_state_follows_the_folder_but_refuses_other_files(root, tmp_path):
    loader = Loader(read(root), 16, **SHUFFLED)
    running = iter(loader)
    next(running)
    state, rest = stored(loader), rows_of(running)
    moved = shutil.copytree(root, tmp_path / "renamed")
    for records in (read(moved), read_as_store(moved), read(moved / "*" / "*.jpg")):
        assert rows_of(resumed(records, state, 16, **SHUFFLED)) == rest
    (moved / "cow" / "5.jpg").rename(moved / "cow" / "5.png")
    with pytest.raises(ValueError, match="files"):
        resumed(read(moved), state, 16, **SHUFFLED)
    (moved / "cow" / "5.png").rename(moved / "cow" / "5.jpg")
    relabelled = read(moved, classes=["ant", "cat", "cow", "dog"])
    with pytest.raises(ValueError, match="files"):
        resumed(relabelled, state, 16, **SHUFFLED)


def test_files_that_are_all_empty_are_still_rows(tmp_path):
    for name in ("a.txt", "b.txt"):
        (tmp_path / name).touch()
    (batch,) = Loader(read(tmp_path, "files"), 4, num_workers=0)
    assert batch.to_pydict() == {"path": ["a.txt", "b.txt"], "bytes": [b"", b""]}
