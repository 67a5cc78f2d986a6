"""Cells of text that each hold a JSON value, as in a CSV file or a tar."""

import numpy as np
import pyarrow as pa

from .plan import Plan


def cells_plan(type: pa.DataType, name: str = "") -> Plan:
    """It refuses a type that JSON can't fill."""
    return Plan(pa.schema({name: type}), [name], False, bare=True)


def parse_cells(cells: pa.Array, type: pa.DataType) -> pa.Array | None:
    r"""None if any isn't JSON of this type. Members that a struct lacks are left out.

    >>> parse_cells(pa.array(["[3,\n0]", None]), pa.list_(pa.int8())).to_pylist()
    [[3, 0], None]
    """
    import pyarrow.compute as pc

    plan = cells_plan(type)
    # A CR is white space between tokens, and as wrong as a line feed inside one.
    texts = pc.replace_substring(cells.cast(pa.large_binary()), "\n", "\r").fill_null(b"null")
    nothing, feed = (pa.scalar(text, texts.type) for text in (b"", b"\n"))
    lines = pc.binary_join_element_wise(texts, nothing, feed)
    size = pc.sum(pc.binary_length(lines)).as_py() or 0
    data = np.frombuffer(lines.buffers()[2] or b"", np.uint8, size)
    batch, faults, *_ = plan.native.decode(data, False, plan.import_batch)
    if faults or len(batch) != len(cells):
        return None
    try:
        return plan.in_schema(batch).column(0)
    except pa.ArrowInvalid:
        return None
