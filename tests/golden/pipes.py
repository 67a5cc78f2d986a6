"""The files that a SageMaker channel in Pipe mode keeps in `state_dir`."""

import json
import os
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import ringfeed

PASSES = 2


def read_pass(root, index):
    """One pass, which must take the FIFO with this number, as there is no other."""
    settings = {"TrainingInputMode": "Pipe", "S3DistributionType": "ShardedByS3Key"}
    (root / "inputdataconfig.json").write_text(json.dumps({"train": settings}))
    folders = {"pipe_dir": root, "config_dir": root, "state_dir": root / "state"}
    fifo = root / f"train_{index}"
    os.mkfifo(fifo)

    def serve():
        with suppress(BrokenPipeError):
            fifo.write_text(f"pass {index}\n")

    writer = threading.Thread(target=serve, daemon=True)
    writer.start()
    try:
        records = ringfeed.read_channel("train", "TextLine", **folders, file_creation_timeout=10)
        with ringfeed.Loader(records, 4, num_workers=0, rank=0, world_size=1) as loader:
            return [text for batch in loader for text in batch["text"].to_pylist()]
    finally:
        reader = os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)  # frees a writer that nobody met
        writer.join()
        os.close(reader)
        fifo.unlink()


def stored(root):
    return {path.name: path.read_text() for path in sorted((root / "state").iterdir())}


def describe():
    with tempfile.TemporaryDirectory() as folder:
        for index in range(PASSES):
            read_pass(Path(folder), index)
        return {"next": PASSES, "files": stored(Path(folder))}
