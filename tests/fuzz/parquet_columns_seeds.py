import io
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

INTEGERS, STRINGS = ["DELTA_BINARY_PACKED"], ["DELTA_LENGTH_BYTE_ARRAY", "DELTA_BYTE_ARRAY"]
STREAMS = ["BYTE_STREAM_SPLIT"]
# As the target numbers them, with their encodings other than plain and a dictionary.
TYPES = [
    (pa.int32(), INTEGERS + STREAMS),
    (pa.int64(), INTEGERS + STREAMS),
    (pa.int8(), INTEGERS),
    (pa.float16(), STREAMS),
    (pa.bool_(), ["RLE"]),
    (pa.string(), STRINGS),
    (pa.large_binary(), STRINGS),
    (pa.decimal128(5), INTEGERS),
    (pa.decimal128(15), INTEGERS),
    (pa.decimal128(20), []),
    (pa.timestamp("ns"), []),
    (pa.string(), []),
]


def column_of(rng, type, rows, optional, depth):
    values = rng.integers(9, size=rows).repeat(rng.choice([1, 1, 12], rows))[:rows]
    column = pa.array(values, mask=values < 2 * optional)
    if not (pa.types.is_timestamp(type) or pa.types.is_boolean(type)):
        column = column.cast(pa.string())
    field, column = pa.field("x", type, optional), column.cast(type)
    for _ in range(depth):
        offsets = [0, 0, *range(0, len(column), 5), len(column)]
        column = pa.ListArray.from_arrays(offsets, column, pa.list_(field))
        field = pa.field("x", column.type)
    return pa.table([column], pa.schema([field]))


def seeds() -> list[bytes]:
    rng, found = np.random.default_rng(0), []
    for number, (type, encodings) in enumerate(TYPES):
        for encoding in [None, None, "PLAIN", *encodings]:
            optional, depth = bool(rng.integers(2)), int(rng.choice([0, 0, 1, 1, 2, 3]))
            rows = 1200 if encoding is None and rng.integers(2) else 40
            table, file = column_of(rng, type, rows, optional, depth), io.BytesIO()
            pq.write_table(
                table,
                file,
                compression=None,
                use_dictionary=encoding is None,
                column_encoding=encoding,
                data_page_version=rng.choice(["1.0", "2.0"]),
                data_page_size=1 if rows < 100 else None,
                write_batch_size=16,
                write_statistics=False,
                write_page_checksum=bool(rng.integers(2)),
                store_decimal_as_integer=True,
                use_deprecated_int96_timestamps=True,
            )
            chunk = pq.read_metadata(file).row_group(0).column(0)
            flags = optional | depth << 4
            head = struct.pack("<BHHBB", flags, len(table) - 1, chunk.num_values, 6, number)
            found.append(head + file.getvalue()[4 : 4 + chunk.total_compressed_size])
    return found
