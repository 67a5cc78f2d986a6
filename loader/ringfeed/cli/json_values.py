"""Arrow values, whole, as what strict JSON can hold."""

import base64
import math
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from ..report.cells import is_string, leaf_text, plain


def json_object(names: Iterable[str], values: Iterable[pa.Scalar]) -> dict[str, Any]:
    """A name that comes again gets a `_` more.

    >>> json_object(["x", "x", "y"], map(pa.scalar, [b"hi", float("inf"), [1, None]]))
    {'x': 'aGk=', 'x_': 'inf', 'y': [1, None]}
    """
    members: dict[str, Any] = {}
    for name, value in zip(names, values, strict=True):
        while name in members:
            name += "_"
        members[name] = _json_value(value)
    return members


def _json_value(value: pa.Scalar) -> Any:
    value = plain(value)
    kind = value.type
    if not value.is_valid:
        return None
    if isinstance(value, pa.BinaryScalar):
        data = value.as_buffer().to_pybytes()
        if is_string(value):
            return data.decode(errors="replace")
        return base64.b64encode(data).decode()
    if isinstance(value, pa.StructScalar):
        return json_object(kind.names, (value[index] for index in range(kind.num_fields)))
    if isinstance(value, pa.ListScalar):
        return [_json_value(item) for item in value.values]
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return value.as_py()
    text = leaf_text(value)
    return float(text) if pa.types.is_floating(kind) and math.isfinite(float(text)) else text
