"""What the machine lacks is not damage, so `on_error="skip"` never drops rows for it."""

import errno
import os
import resource
from contextlib import contextmanager, suppress
from itertools import count

import pyarrow as pa
import pytest
from pyarrow import fs

from helpers.writers import WRITERS, batches_of, flat, write_gzip
from ringfeed import Loader, ReadError, mix, read
from ringfeed_readers import schemas
from ringfeed_readers.errors import Unavailable, is_shortage
from ringfeed_readers.io import file

every_format = pytest.mark.parametrize("write", WRITERS, ids=lambda write: write.__name__)
STREAMED = [write for write in WRITERS if write.__name__ not in ("write_parquet", "write_arrow")]
[write_csv] = [write for write in WRITERS if write.__name__ == "write_csv"]


def all_ids(records):
    with Loader(records, 100, num_workers=0) as loader:
        return flat(batches_of(loader))


@contextmanager
def spare_descriptors(spare):
    """Lower the process's limit to about this many more than it has open."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + spare, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@contextmanager
def no_descriptors():
    with spare_descriptors(0):
        taken = []
        with suppress(OSError):
            while True:
                taken.append(os.open(os.devnull, os.O_RDONLY))
        try:
            yield
        finally:
            for descriptor in taken:
                os.close(descriptor)


@every_format
def test_running_out_of_descriptors_is_never_skipped(tmp_path, write):
    write(tmp_path, [300, 300])
    assert all_ids(read(tmp_path)) == list(range(600))  # which imports all that is needed
    loader = Loader(read(tmp_path, on_error="skip"), 100, num_workers=0)
    with pytest.raises(ReadError, match=r"Too many open files.*ulimit -n"), no_descriptors():
        batches_of(loader)


@pytest.mark.parametrize("write", STREAMED, ids=lambda write: write.__name__)
@pytest.mark.parametrize("number", [errno.EIO, errno.ESTALE], ids=errno.errorcode.get)
def test_whichever_read_fails_no_row_is_lost(tmp_path, monkeypatch, write, number):
    """Each read in turn fails once, from the search for the format to the epoch's end."""
    (folder := tmp_path / "day=1").mkdir()
    write(folder, [40, 40])

    class Flaky:
        def __init__(self, *arguments):
            self._file = open(*arguments)  # noqa: SIM115

        def __getattr__(self, name):
            return getattr(self._file, name)

        def readinto(self, buffer):
            if next(reads) == failing:
                raise OSError(number, os.strerror(number))
            return self._file.readinto(memoryview(buffer)[:4096])

    monkeypatch.setattr(file, "open", Flaky, raising=False)
    failing = 0
    while True:
        reads = count()
        try:
            ids = all_ids(read(tmp_path, on_error="skip", schema={"day": pa.int8()}))
        except Unavailable as error:
            assert os.strerror(number) in str(error)
            failing += 1
        else:
            break
    assert next(reads) == failing > 1, "a failure was swallowed"
    assert ids == list(range(80))


@pytest.mark.parametrize(
    "error",
    [
        pa.ArrowMemoryError("malloc of size 65536 failed"),
        OSError("ZSTD decompress failed: Allocation error : not enough memory"),
        OSError("LZ4 decompress failed: ERROR_allocation_failed"),
    ],
)
def test_a_decompressor_without_memory_is_never_skipped(tmp_path, monkeypatch, error):
    def starved(codec, first_byte):
        raise error

    records = read(write_gzip(tmp_path, [10]), on_error="skip")
    monkeypatch.setattr("ringfeed_readers.io.compression._decompressor_for", starved)
    with pytest.raises(ReadError, match="more memory"):
        all_ids(records)


def test_a_cast_without_memory_is_no_misfit(monkeypatch):
    monkeypatch.setattr(schemas._Caster, "_cast", lambda *_: pa.allocate_buffer(1 << 60))
    with pytest.raises(MemoryError):
        schemas._Caster(rounds=False).cast(pa.array([1]), pa.field("x", pa.int8()), "x")


def test_what_pyarrow_raises_is_told_apart(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (1 << 40, limits[1]))
    try:
        with pytest.raises(MemoryError) as memory:
            pa.allocate_buffer(1 << 41)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    with pytest.raises(MemoryError) as absurd:  # only damage asks for so much
        pa.allocate_buffer(1 << 60)
    with pytest.raises(OSError) as descriptors, no_descriptors():
        pa.OSFile(__file__)
    with pytest.raises(OSError) as damage:
        pa.decompress(b"not zstd", 10, "zstd")
    assert is_shortage(memory.value) and is_shortage(descriptors.value)
    assert not is_shortage(absurd.value) and not is_shortage(damage.value)


@pytest.mark.parametrize(("sources", "on_store"), [(9, True), (100, False)])
def test_the_sources_of_a_mix_share_their_descriptors(tmp_path, sources, on_store):
    files = 450 // sources
    write_csv(tmp_path, [150] * files)
    path, store = tmp_path, None
    if on_store:
        path, store = (
            tmp_path.name,
            fs.SubTreeFileSystem(str(tmp_path.parent), fs.LocalFileSystem()),
        )
    mixed = mix([read(path, filesystem=store) for _ in range(sources)], [1] * sources)
    options = {"shuffle": True, "shuffle_buffer_bytes": 1 << 20, "steps_per_epoch": 150}
    with spare_descriptors(300), Loader(mixed, sources * files, num_workers=0, **options) as loader:
        ids = flat(batches_of(loader))
    assert sorted(ids) == sorted([*range(150 * files)] * sources)
