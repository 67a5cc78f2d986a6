"""Lines whose keys are those of the target's declared plan."""

import json


def seeds() -> list[bytes]:
    rows = [
        {"a": -128, "b": 0.25, "c": 'é\n"😀' + "text " * 20, "d": True, "h": {"x": [None, 1e300]}},
        {"e": [0, 7, 65535, None, *range(90, 130)], "f": [{"a": "s"}, None], "g": {"k": 1, "": 2}},
        {"a": 4.0, "b": float("nan"), "c": [1], "d": None, "f": None, "i": 2**64 - 1},
        {"b": -float("inf"), "e": [], "g": None, "i": 10**20, "j": [[{"k": "\ud800"}]]},
    ]
    lines = [json.dumps(row).encode() for row in rows]
    return [
        *lines,
        json.dumps(rows, indent=1).encode(),
        json.dumps({"a": rows[0], "e": rows[1:3]}).encode(),
        b"\r\n\n".join(lines),
        json.dumps(rows[0] | rows[1], ensure_ascii=False, separators=(",", ":")).encode(),
        b'{"e": [1], "f": [{}, {}], "e": [2, 3], "\\u0066": null, "b": 1e-999}\n[1]\n{"a":',
        b'{"h": ' + b"[" * 63 + b"]" * 63 + b"}",
    ]
