"""The tuned readers on threads of the training process: nothing to transport, but one GIL."""

from collections.abc import Iterator
from queue import Queue
from threading import Thread
from typing import Any

from ..workloads import Workload
from ..workloads.common import WORKERS, Epoch
from .arrow_readers import batches


def build(workload: Workload, files: list[str]) -> Epoch:
    def produce(paths: list[str], queue: Queue[Any]) -> None:
        try:
            for path in paths:
                for batch in batches(workload, path):
                    queue.put(batch)
        except Exception as error:
            queue.put(error)
        queue.put(None)

    def epoch() -> Iterator[Any]:
        queue: Queue[Any] = Queue(maxsize=8)
        for worker in range(WORKERS):
            Thread(target=produce, args=(files[worker::WORKERS], queue), daemon=True).start()
        running = WORKERS
        while running:
            item = queue.get()
            if item is None:
                running -= 1
            elif isinstance(item, Exception):
                raise item
            else:
                yield item

    return epoch
