"""Arrow types, as `--schema` spells them."""

import argparse
import ast
from typing import Any

import pyarrow as pa

_FACTORIES = (
    *("binary", "bool_", "decimal128", "decimal256", "dictionary", "duration"),
    *("fixed_shape_tensor", "large_list", "list_", "map_", "struct", "time32", "time64"),
    "timestamp",
)


def parse_type(text: str) -> pa.DataType:
    """A type's name, or the pyarrow call that makes it, which is how errors advise one.

    >>> [str(parse_type(text)) for text in ("float32", "pa.int8()", "list_(bool, 2)")]
    ['float', 'int8', 'fixed_size_list<item: bool>[2]']
    """
    try:
        found = _value(ast.parse(text.strip(), mode="eval").body)
        if isinstance(found, pa.DataType):
            return found
    except (SyntaxError, ValueError, TypeError, OverflowError):
        pass
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a type. Try int64, float32, bool, string, binary, timestamp[ms], "
        "list_(int64) or list_(float32, 4)"
    )


def _value(node: ast.expr) -> Any:
    """Nothing is evaluated but literals and pyarrow's type factories."""
    match node:
        case ast.Call(function, arguments, []):
            name = ast.unparse(function).removeprefix("pa.")
            if name in _FACTORIES:
                return getattr(pa, name)(*map(_value, arguments))
            if not arguments:
                return pa.type_for_alias(name)
        case ast.Name() | ast.Subscript():
            return pa.type_for_alias(ast.unparse(node))
        case ast.List(items) | ast.Tuple(items):
            return tuple(map(_value, items))
        case ast.Dict(keys, values):
            return {key and _value(key): _value(v) for key, v in zip(keys, values, strict=True)}
    return ast.literal_eval(node)
