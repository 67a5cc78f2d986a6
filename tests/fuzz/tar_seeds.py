import tarfile


def _member(name, data=b"", format=tarfile.GNU_FORMAT, **fields):
    info = tarfile.TarInfo(name)
    for field, value in {"size": len(data), **fields}.items():
        setattr(info, field, value)
    return info.tobuf(format) + data + bytes(-len(data) % 512)


def seeds() -> list[bytes]:
    pax, end = tarfile.PAX_FORMAT, bytes(1024)
    archives = [
        _member("a.jpg", b"x") + _member("a.CLS") + _member("b.jpg") + _member("a.txt"),
        _member("d", type=tarfile.DIRTYPE) + _member("d/._a.jpg") + _member("__m__/a.b"),
        _member("a.jpg") + _member("a.jpg") + _member("b.__key__") + _member("\udcff.c"),
        _member("d" * 120 + "/a.jpg", b"y" * 600) + _member("l", linkname="x" * 120, type=b"2"),
        _member("d" * 120 + "/a.jpg", format=tarfile.USTAR_FORMAT),
        _member("é.jpg", b"abc", pax, pax_headers={"size": "3", "mtime": "0.5"}),
        _member("s.bin", b"", pax, pax_headers={"GNU.sparse.name": "t.bin"}),
        _member("s.bin", type=tarfile.GNUTYPE_SPARSE),
        _member("huge.bin", size=2**62),
        _member("a.jpg") + end + _member("a.jpg"),
        b"".join(_member(f"{n}.a") for n in range(50)),
    ]
    settings = [b"\x00\x00\x00", b"\xf2\x30\x40", b"\x01\xff\x00"]
    return [setting + archive + end for setting in settings for archive in archives]
