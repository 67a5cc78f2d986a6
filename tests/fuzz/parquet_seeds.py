import io

import pyarrow as pa
import pyarrow.parquet as pq


def seeds() -> list[bytes]:
    table = pa.table({"id": [1, 2, 3], "name": ["a", None, "ccc"], "tags": [[0.5], [], None]})
    found = []
    for columns, groups, extras in [(1, 1, False), (2, 3, True), (3, 1, True), (3, 3, False)]:
        file = io.BytesIO()
        options = {"use_dictionary": extras, "write_page_index": extras, "store_schema": False}
        pq.write_table(table.select(range(columns)), file, row_group_size=3 // groups, **options)
        data = file.getvalue()
        size = int.from_bytes(data[-8:-4], "little")
        found.append(bytes([groups, columns]) + data[-8 - size : -8])
    return [*found, b"\0\0" + b"\x1c" * 70, b"\0\0\x1b\x02\x87" + b"\x01a12345678" * 2 + b"\0"]
