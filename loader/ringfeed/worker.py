"""A worker process: it runs the tasks that it is sent, in order, until it is killed."""

import gc
import os
import pickle
import socket
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from ringfeed_readers.files.ownership import read_for

from .memory.ring import Arena, Ring
from .memory.spare_pages import SparePages
from .tasks import (
    collate,  # noqa: F401  (loaded before the first task is timed)
    read,  # noqa: F401  (loaded before the first task is timed)
)
from .tasks.context import TaskContext
from .tasks.failure import Failure
from .workers.channel import Channel, Greeting, Instructions


def main(connection: int) -> None:
    pa.set_cpu_count(1)
    read_for(os.getppid())
    channel = Channel(socket.socket(fileno=connection))
    messages = _messages(channel)
    greeting: Greeting = next(messages)
    noticed: list[tuple[type[Warning], str]] = []

    def notice(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        noticed.append(
            (category if category.__module__ == "builtins" else UserWarning, str(message))
        )

    warnings.showwarning = notice
    try:
        job = pickle.loads(greeting.job)
    except Exception as error:
        channel.send(Failure(error))
        return
    arena = Arena(greeting.arena)
    rings = [Ring(arena, greeting.ring + i, greeting.segment_bytes) for i in range(2)]
    context = TaskContext(job, rings[0], rings[1], arena.view(greeting.activity))
    spare = SparePages(rings[:1] if greeting.pins_batches else rings)
    gc.freeze()  # what the imports made needn't be searched for cycles again and again
    told: Instructions
    for told in messages:
        for block in told.freed:
            rings[block.ring - greeting.ring].free(block)
        for split in told.finished_splits:
            context.close_split(split)
        if told.owed_bytes:
            spare.give_back(told.owed_bytes)
        if told.task is None:
            continue
        result, seconds = context.run(told.number, told.task)
        for stream in (sys.stdout, sys.stderr):  # a worker ends by a kill
            if stream:
                stream.flush()
        channel.send((result, seconds, noticed, spare.surplus))
        noticed.clear()


def _messages(channel: Channel) -> Iterator[Any]:
    while (messages := channel.receive()) is not None:
        yield from messages
