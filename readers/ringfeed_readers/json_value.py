"""`JSON_VALUE`, the Arrow type of JSON values that no other type holds unchanged."""

import json
from typing import Any

import pyarrow as pa


class _JsonScalar(pa.ExtensionScalar):  # type: ignore[misc]
    def as_py(self, **options: Any) -> Any:
        return None if self.value is None else json.loads(self.value.as_py())


class JsonValueType(pa.ExtensionType):  # type: ignore[misc]
    """It stores JSON text, and gives Python what `json.loads` makes of that.

    >>> pa.array(['"a"', '{"b": [2, 2.5]}']).cast(JSON_VALUE).to_pylist()
    ['a', {'b': [2, 2.5]}]
    >>> print(JSON_VALUE)
    json
    """

    def __init__(self) -> None:
        super().__init__(pa.string(), "ringfeed.json")

    def __str__(self) -> str:
        return "json"

    def __hash__(self) -> int:
        return hash(self.extension_name)

    def __arrow_ext_serialize__(self) -> bytes:
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage: pa.DataType, text: bytes) -> "JsonValueType":
        return cls()

    def __arrow_ext_scalar_class__(self) -> type[pa.ExtensionScalar]:
        return _JsonScalar


JSON_VALUE = JsonValueType()
pa.register_extension_type(JSON_VALUE)
