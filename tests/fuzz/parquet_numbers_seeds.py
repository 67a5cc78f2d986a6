import io
import struct
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def seeds() -> list[bytes]:
    rng, found = np.random.default_rng(0), []
    for wide, optional, dictionary, version in product([0, 1], [0, 1], [0, 1], ["1.0", "2.0"]):
        rows = 1200 if dictionary and wide else 40
        values = rng.integers(9, size=rows).repeat(rng.choice([1, 1, 12], rows))[:rows]
        field = pa.field("x", pa.int64() if wide else pa.int32(), bool(optional))
        column = pa.array(values, field.type, mask=values < 2 * optional)
        file = io.BytesIO()
        pq.write_table(
            pa.table([column], pa.schema([field])),
            file,
            compression=None,
            use_dictionary=bool(dictionary),
            data_page_version=version,
            data_page_size=1 if rows < 100 else None,
            write_batch_size=16,
            write_statistics=False,
            write_page_checksum=bool(wide),
        )
        size = pq.read_metadata(file).row_group(0).column(0).total_compressed_size
        head = struct.pack("<BHB", wide | optional << 1, rows - 1, 6)
        found.append(head + file.getvalue()[4 : 4 + size])
    return found
