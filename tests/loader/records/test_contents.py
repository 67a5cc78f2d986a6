"""A state is refused on data that changed at its size, and goes on with the same data."""

import gzip
import random
import shutil
import zipfile

import pyarrow as pa
import pyarrow.fs
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, random_split

from ringfeed import Loader, read
from ringfeed.records import sources


def resumes(saved_on, loaded_on):
    state = Loader(saved_on, 10, num_workers=0).state_dict()
    try:
        Loader(loaded_on, 10, num_workers=0).load_state_dict(state)
    except ValueError as error:
        assert "contents" in str(error)
        return False
    return True


def write(folder, kind, seed):
    """The same lines in an order that the seed decides, in files whose sizes it doesn't."""
    lines = [f"{n:09}\n".encode() for n in range(60_000 if kind == "large" else 600)]
    random.Random(seed).shuffle(lines)
    folder.mkdir()
    if kind in ("many", "photos"):
        for number, line in enumerate(lines[:200]):
            (folder / f"{number}.{'txt' if kind == 'many' else 'jpg'}").write_bytes(line)
    elif kind == "gzip":
        data = gzip.compress(b"".join(lines), 0, mtime=len(folder.name))
        (folder / "a.txt.gz").write_bytes(data)
    elif kind == "zip":
        with zipfile.ZipFile(folder / "a.zip", "w") as archive:
            archive.writestr("a.txt", b"".join(lines))
    else:
        (folder / "a.txt").write_bytes(b"".join(lines))
    return folder


@pytest.mark.parametrize("kind", ["small", "large", "many", "photos", "gzip", "zip"])
def test_files_are_known_by_their_bytes_wherever_they_are(tmp_path, kind):
    first = read(write(tmp_path / "a", kind, 0))
    write(tmp_path / "again", kind, 0)
    store = pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())
    assert resumes(first, read("again", filesystem=store))
    other = read(write(tmp_path / "other", kind, 1))
    assert not resumes(first, other)
    assert not resumes(first.take(50), other.take(50))


def test_each_of_hundreds_of_local_files_counts(tmp_path):
    before = read(write(tmp_path / "a", "many", 0))
    for name in ("1.txt", "10.txt", "100.txt"):
        folder = shutil.copytree(tmp_path / "a", tmp_path / name[:-4])
        (folder / name).write_text("rewritten\n")
        assert not resumes(before, read(folder))


def test_a_state_is_saved_even_if_the_files_have_gone(tmp_path):
    records = read(write(tmp_path / "a", "small", 0))
    shutil.rmtree(tmp_path / "a")
    assert resumes(records, read(write(tmp_path / "b", "small", 0)))


def test_a_table_is_known_by_every_value_however_it_is_cut(monkeypatch):
    ids = range(9001)
    columns = {
        "id": [None if n % 7 == 3 else n for n in ids],
        "flag": [n % 3 == 0 for n in ids],
        "words": [[str(n)] * (n % 3) for n in ids],
        "kind": [str(n % 5) for n in ids],
    }

    def table(cut=9001, **changed):
        batches = pa.table(columns | changed).to_batches(cut)
        encoded = [b.set_column(3, "kind", b["kind"].dictionary_encode()) for b in batches]
        return read(pa.Table.from_batches(encoded))

    monkeypatch.setattr(sources, "_PIECE_BYTES", 100_000)
    assert contents_of_records(table()) == contents_of_records(table(777))
    for name, values in columns.items():
        swapped = [*values[:8000], values[8001], values[8000], *values[8002:]]
        assert not resumes(table(), table(**{name: swapped}))


def contents_of_records(records):
    return Loader(records, 10, num_workers=0).state_dict()["fingerprint"]["files' contents"]


@pytest.mark.parametrize(
    "wrapped",
    [lambda part: part, lambda part: Subset(part, range(9)), lambda part: ConcatDataset([part])],
)
def test_a_dataset_is_known_by_the_indices_of_its_subsets(wrapped):
    def part(seed):
        return wrapped(random_split(range(100), [80, 20], torch.Generator().manual_seed(seed))[0])

    assert resumes(part(0), part(0))
    assert not resumes(part(0), part(1))


def test_a_subset_may_have_a_vast_range_or_keys_of_any_kind():
    assert not resumes(*(Subset(range(10**11), range(n, n + 10**9)) for n in (0, 1)))
    for keys in (["a", "b"], [[0], [1, 2]], [object()]):
        assert resumes(Subset({}, keys), Subset({}, keys))
