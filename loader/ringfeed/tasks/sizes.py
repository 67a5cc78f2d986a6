"""The size of each row of a chunk, by which `bucket_by` groups them."""

import numpy as np
import pyarrow as pa

from ..order.batches.buckets import Sizes

_LISTS = (pa.ListType, pa.LargeListType, pa.ListViewType, pa.LargeListViewType)


def check_column(schema: pa.Schema, name: str) -> None:
    if name not in schema.names:
        raise ValueError(f'bucket_by finds no column "{name}" among {schema.names}.')
    kind = schema.field(name).type
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
    if not (is_number or isinstance(kind, (*_LISTS, pa.FixedSizeListType))):
        raise TypeError(
            f'bucket_by needs a column of lists or numbers, but "{name}" is {kind}. '
            "Add a column of lengths with map_batches."
        )


def sizes_of(batches: list[pa.RecordBatch], name: str, most: int | None, path: str) -> Sizes:
    """A null list has no items. Raises for a size that fits in no batch."""
    import pyarrow.compute as pc

    check_column(batches[0].schema, name)
    column = pa.chunked_array([batch[name] for batch in batches])
    if column.type.num_fields:
        column = pc.list_value_length(column).fill_null(0)
    sizes: Sizes = column.to_numpy().astype(np.float64)
    if not (np.isfinite(sizes) & (sizes >= 0)).all():
        raise ValueError(
            f'A row of {path} has a "{name}" that is null, negative or not finite, so bucket_by '
            "can't place it. Leave such rows out with filter."
        )
    if most is not None and sizes.max() > most:
        raise ValueError(
            f'A row of {path} has a "{name}" of {sizes.max():,.10g}, which is over '
            f"max_tokens={most}. Raise that, or cut such rows with map_batches, or filter them."
        )
    return sizes
