import struct

from helpers.tfrecords import example, record


def seeds() -> list[bytes]:
    mixed = {"a": [1, 300], "b": [0.5, 2.0], "c": [b"x", "é".encode() * 9], "d": None}
    groups = [
        [example({"id": n, "x": 0.5, "a_rather_long_key_name": -n}) for n in (0, 1, 2**40, 2**62)],
        [example(mixed), example({"a": int, "c": bytes}), b"", example(mixed)],
        [example({"ids": [n**9 for n in range(40)], "k" * 130: b"v" * 200})],
        [example({"n": 1}, {"s": [[1, 2], None, [3, 4]], "t": [b"a", b"b"], "n": [0.5]})] * 2,
        [example({"a": [1, 2]}) + example({"a": b"x"}) + b"\x1b\x08\x01\x1c", example({"a": 3})],
        [example({"a": n}) for n in range(70)],
        [example({str(n): None for n in range(140)})],
    ]
    found = []
    for payloads in groups:
        bare = b"".join(struct.pack("<H", len(payload)) + payload for payload in payloads)
        found += [bytes([2, *[choice] * 4]) + bare for choice in (0, 1, 3, 0x35, 14)]
        found += [bytes(5) + bare, b"\3\0\0\0\0" + b"".join(map(record, payloads))]
    return found
