"""The files that golden states were taken on. They must be the same bytes everywhere, for good.

A state's fingerprint holds names and sizes. So whatever a library encoded is in the archive, and
what is too large or too many for that is built here by arithmetic alone.
"""

import hashlib
import struct
import tarfile
import zlib
from pathlib import Path

HERE = Path(__file__).parent
ARCHIVE = HERE / "inputs.tar.xz"
STORED_CACHE = HERE / "stored_cache.tar.xz"
MIB = 1 << 20


def text_of(id):
    return f"{id} {'abcdefg'[id % 7] * (5 + id * 37 % 61)}"


def long_lines(size, template):
    """At least `size` bytes of numbered lines, whose lengths vary."""
    lines, total = [], 0
    while total < size:
        id = len(lines)
        lines.append(template % (id, b"x" * (300 + id * 7919 % 1009)))
        total += len(lines[-1])
    return b"".join(lines)


def _blocks(data, size):
    for start in range(0, len(data), size):
        yield data[start : start + size], start + size >= len(data)


def stored_gzip(data):
    """One gzip member of stored blocks (RFC 1952 and 1951)."""
    parts = [b"\x1f\x8b\x08\0\0\0\0\0\0\xff"]
    for block, last in _blocks(data, 65_535):
        parts += [struct.pack("<BHH", last, len(block), len(block) ^ 0xFFFF), block]
    return b"".join([*parts, struct.pack("<II", zlib.crc32(data), len(data))])


def raw_zstd(data):
    """One zstd frame of raw blocks, with a window of 128 KiB (RFC 8878)."""
    parts = [b"\x28\xb5\x2f\xfd\x00\x38"]
    for block, last in _blocks(data, 100_000):
        parts += [(len(block) << 3 | last).to_bytes(3, "little"), block]
    return b"".join(parts)


def _built():
    line, csv, jsonl = b"%d %b\n", b"%d,%b\n", b'{"id": %d, "text": "%b"}\n'
    yield "gzip-9mib/0.txt.gz", stored_gzip(long_lines(9 * MIB, line))
    yield "gzip-17mib/0.csv.gz", stored_gzip(b"id,text\n" + long_lines(17 * MIB, csv))
    yield "zstd-9mib/0.jsonl.zst", raw_zstd(long_lines(9 * MIB, jsonl))
    yield "csv-1mib/0.csv", b"id,text\n" + long_lines(MIB, csv)
    yield "lines-400kib/0.txt", long_lines(400 << 10, line)
    for id in range(2060):
        yield f"lines-2060/{id:04}.txt", b"%d\n" % id
    for id in range(61):
        yield f"images/{('cat', 'dog', 'eel')[id * id % 7 % 3]}/{id:02}.ppm", _image(id)
    for number, (start, stop) in enumerate([(0, 1003), (1003, 1100), (1100, 1811)]):
        yield f"tokens/{number}.bin", struct.pack(f"<{stop - start}H", *range(start, stop))
    slots = [b"%11d\n" % id for id in range(601)]
    yield "slots/0.slots", b"".join(slots)
    slots[5::47] = [b"not a digit\n"] * len(slots[5::47])
    yield "slots-damaged/0.slots", b"".join(slots)


def _image(id):
    """8 by 8 pixels that all differ."""
    return b"P6 8 8 255\n" + bytes(level for at in range(64) for level in (id, at * 4, 255 - at))


def _archived(path):
    with tarfile.open(path) as archive:
        for member in archive:
            yield member.name, archive.extractfile(member).read()


def unpack(root):
    """Write every input under `root`. The result has a digest of each folder's names and bytes."""
    hashes = {}
    for files in (_archived(ARCHIVE), _archived(STORED_CACHE), _built()):
        for name, data in files:
            path = root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
            folder = hashes.setdefault(name.partition("/")[0], hashlib.sha256())
            folder.update(f"{name} {len(data)}\n".encode())
            folder.update(data)
    return {name: folder.hexdigest()[:16] for name, folder in hashes.items()}
