import io
import struct
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def seeds() -> list[bytes]:
    rng, found = np.random.default_rng(0), []
    for wide, optional, dictionary, is_text, is_list in product([0, 1], repeat=5):
        rows = 1200 if dictionary and wide else 40
        values = rng.integers(9, size=rows).repeat(rng.choice([1, 1, 12], rows))[:rows]
        field = pa.field("x", pa.int64() if wide else pa.int32(), bool(optional))
        column = pa.array(values, field.type, mask=values < 2 * optional)
        if is_text:
            column, field = column.cast(pa.string()), field.with_type(pa.string())
        if is_list:
            column = pa.ListArray.from_arrays(
                [0, 0, *range(0, rows + 1, 5)], column, pa.list_(field)
            )
            field = pa.field("x", column.type)
        file = io.BytesIO()
        pq.write_table(
            pa.table([column], pa.schema([field])),
            file,
            compression=None,
            use_dictionary=bool(dictionary),
            data_page_version=rng.choice(["1.0", "2.0"]),
            data_page_size=1 if rows < 100 else None,
            write_batch_size=16,
            write_statistics=False,
            write_page_checksum=bool(wide),
        )
        chunk = pq.read_metadata(file).row_group(0).column(0)
        flags = wide | optional << 1 | is_text * 48 | is_list << 6
        head = struct.pack("<BHHB", flags, len(column) - 1, chunk.num_values, 6)
        found.append(head + file.getvalue()[4 : 4 + chunk.total_compressed_size])
    return found
