"""Grain, on two threads of the training process, and on a copy of the photos in ArrayRecord."""

import os
from pathlib import Path
from typing import Any

import grain
from absl import flags
from array_record.python.array_record_module import ArrayRecordWriter

from ...workloads import Workload
from ...workloads.common import WORKERS, Epoch
from .common import crop_of

_LABEL_BYTES = 4


def build(workload: Workload, files: list[str], library: str) -> Epoch:
    flags.FLAGS.mark_as_parsed()
    crop = crop_of(workload, library)

    def cropped(record: bytes) -> dict[str, Any]:
        label = int.from_bytes(record[:_LABEL_BYTES], "little")
        return {"image": crop(record[_LABEL_BYTES:]), "label": label}

    records = grain.MapDataset.source(grain.sources.ArrayRecordDataSource(_copy(workload, files)))
    batches = records.shuffle(seed=0).map(cropped).batch(workload.batch_size)
    loader = batches.to_iter_dataset(grain.ReadOptions(WORKERS, 4 * WORKERS))
    return lambda: loader


def _copy(workload: Workload, files: list[str]) -> str:
    """It is written before the timing, and kept until the shards change."""
    path = Path(files[0]).with_name("photos.array_record")
    if not path.exists() or path.stat().st_mtime < max(map(os.path.getmtime, files)):
        unfinished = path.with_suffix(".unfinished")
        writer = ArrayRecordWriter(str(unfinished), "group_size:1,uncompressed")
        for photo in workload.expected(files):
            writer.write(photo["label"].to_bytes(_LABEL_BYTES, "little") + photo["jpeg"])
        writer.close()
        unfinished.replace(path)
    return str(path)
