"""What the rows of some files, or of a table, depend on. Its form never changes."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np

from ringfeed_readers.files import File
from ringfeed_readers.files.versions import LocalVersion, ObjectVersion
from ringfeed_readers.folder import Folder
from ringfeed_readers.places import Renumbered
from ringfeed_readers.reader import REMOTE_THREADS
from ringfeed_readers.scan import Scan

from ..sources.table import TableReader
from .key import is_ours


def source_recipe(scan: Scan) -> Any:
    """What a scan's rows depend on."""
    reader, source = scan.reader, scan.source
    options = sorted(scan.options.items())
    asked = (
        scan.schema.names if scan.schema else [],
        sorted(source.types.items()),
        source.skip_errors,
    )
    if isinstance(reader, TableReader):
        return "table", asked, reader.batches
    kind = type(reader.reader if isinstance(reader, Renumbered) else reader)
    code = None if is_ours(kind.__module__) else kind
    with ThreadPoolExecutor(REMOTE_THREADS) as threads:
        each = threads.map if any(file.is_remote for file in source.files) else map
        files = list(each(_file_recipe, source.files))
    return scan.format, code, options, asked, source.max_record_bytes, files


def _file_recipe(file: File) -> Any:
    version: Any = None
    if isinstance(file, Folder):
        return file.path, file.subfolders, file.entries, None if file.is_remote else _times(file)
    if isinstance(file.version, LocalVersion):
        version = file.version.modified_ns
    elif isinstance(file.version, ObjectVersion):
        file.filesystem.find_tag(file.path, file.size, file.version)  # times are coarse
        version = file.filesystem.address.identity, file.version.tag or file.version.modified_ns
    return file.path, file.size, file.compression, file.keys, version


def _times(folder: Folder) -> Any:
    """A folder is listed without them."""
    found = np.zeros((folder.count, 2), np.int64)
    for number in range(folder.count):
        with suppress(FileNotFoundError):  # whoever reads the file reports this
            status = os.stat(folder.path_of(*folder.names([number])))
            found[number] = status.st_size, status.st_mtime_ns
    return found
