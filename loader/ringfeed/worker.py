"""A worker process: it runs the tasks that it is sent, in order, until it is killed."""

import gc
import pickle
import socket
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from .memory.ring import Arena, Ring, RingBlock, ring_of
from .tasks import collate  # noqa: F401  (loaded before the first task is timed)
from .tasks import read as read_tasks  # noqa: F401  (loaded before the first task is timed)
from .tasks.context import Failure, Workbench
from .workers.channel import Channel


class Greeting(NamedTuple):
    job: bytes
    arena: int
    ring: int  # for chunks; the next is for batches
    segment_bytes: int
    activity: RingBlock


def main(connection: int) -> None:
    pa.set_cpu_count(1)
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
    bench = Workbench(job, rings[0], rings[1], arena.view(greeting.activity))
    gc.freeze()  # what the imports made needn't be searched for cycles again and again
    for number, task, freed, finished in messages:
        for block in freed:
            rings[ring_of(block) - greeting.ring].free(block)
        for lane in finished:
            bench.close_lane(lane)
        result, seconds = bench.run(number, task)
        for stream in (sys.stdout, sys.stderr):  # a worker ends by a kill
            if stream:
                stream.flush()
        channel.send((result, seconds, noticed))
        noticed.clear()


def _messages(channel: Channel) -> Iterator[Any]:
    while (messages := channel.receive()) is not None:
        yield from messages
