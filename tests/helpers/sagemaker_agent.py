"""A stand-in for the agent that feeds a SageMaker job's channels through FIFOs."""

import json
import os
import threading
from contextlib import suppress

from ringfeed.records.sagemaker import read_channel


class Agent:
    def __init__(self, root):
        self.data, self.config, self.state = root / "data", root / "config", root / "state"
        self.data.mkdir(parents=True)
        self.config.mkdir()
        self.folders = {"pipe_dir": self.data, "config_dir": self.config, "state_dir": self.state}
        self._channels, self._threads, self._stop = {}, [], threading.Event()

    def declare(self, channel="train", mode="Pipe", sharded=False, wrapper="None"):
        self._channels[channel] = {
            "TrainingInputMode": mode,
            "S3DistributionType": "ShardedByS3Key" if sharded else "FullyReplicated",
            "RecordWrapperType": wrapper,
        }
        (self.config / "inputdataconfig.json").write_text(json.dumps(self._channels))

    def serve(self, *epochs, channel="train", first=0, step=1 << 20, **settings):
        """Make each epoch's FIFO once the last is closed, and write it `step` bytes at a time."""
        self.declare(channel, **settings)

        def run():
            for index, data in enumerate(epochs, first):
                fifo = self.data / f"{channel}_{index}"
                if not fifo.exists():
                    os.mkfifo(fifo)
                if self._stop.is_set():
                    return
                with suppress(BrokenPipeError), open(fifo, "wb", 0) as pipe:
                    left = memoryview(data)
                    while left:
                        left = left[pipe.write(left[:step]) :]

        self._threads.append(threading.Thread(target=run, daemon=True))
        self._threads[-1].start()

    def read(self, format="TextLine", channel="train", **options):
        options.setdefault("file_creation_timeout", 60)
        return read_channel(channel, format, **self.folders, **options)

    def index(self, channel="train"):
        path = self.state / f".{channel}-pipe_mode-state"
        return path.read_text() if path.exists() else None

    def close(self):
        self._stop.set()
        for fifo in self.data.iterdir():
            os.close(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK))
