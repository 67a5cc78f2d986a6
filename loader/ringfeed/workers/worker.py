"""A worker process: it runs the tasks that it is sent, in order, until it is dismissed."""

import gc
import os
import socket
import sys
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

import numpy  # noqa: F401  (it must come before pyarrow: see `ringfeed.__getattr__`)
import pyarrow as pa

from ringfeed_readers.io.streams import read_for

from ..job import Job
from ..runtime import system
from ..runtime.ring import Arena, Ring, SparePages
from .tasks import Channel, Exit, Failure, Greeting, Instructions, TaskContext


def main(connection: int) -> None:
    """The whole life of a fresh interpreter."""
    serve(connection)
    os._exit(1)  # a thread or an exit handler of the user's could keep the process


def serve(connection: int, job: Job | None = None, files: list[int] | None = None) -> None:
    """Run tasks. A process that was started with its job also has its own numbers for the rings."""
    gc.freeze()  # a search for cycles would copy every page that a fork has inherited
    system.keep_freed_pages()
    system.wake_without_preempting()
    pa.set_cpu_count(1)
    read_for(os.getppid())
    os.set_inheritable(connection, False)
    if "PYTHONBREAKPOINT" not in os.environ:
        sys.breakpointhook = _refuse_breakpoint
    channel = Channel(socket.socket(fileno=connection))
    try:
        _serve(channel, job, files)
    except SystemExit as ending:
        _flush_output()
        channel.send(Exit(f"called sys.exit({ending.code!r})"))
    except BaseException as error:
        traceback.print_exc()
        _flush_output()
        channel.send(Exit(f"raised {error!r}"))


def _serve(channel: Channel, job: Job | None, files: list[int] | None) -> None:
    messages = _messages(channel)
    greeting: Greeting | None = next(messages, None)
    if greeting is None:
        return
    noticed: list[tuple[type[Warning], str]] = []

    def notice(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        noticed.append(
            (category if category.__module__ == "builtins" else UserWarning, str(message))
        )

    warnings.showwarning = notice
    try:
        if greeting.job is not None:
            job = greeting.job.load()
            greeting.job.close()
        assert job is not None
        job.builder.start_worker(greeting.worker)
    except Exception as error:
        channel.send(Failure(error))
        return
    arena = Arena(files or greeting.files)
    for file in arena.files:
        os.set_inheritable(file, False)
    chunks = Ring(arena, greeting.chunks, greeting.chunk_segment_bytes)
    batches = Ring(arena, greeting.batches)  # whose segments stay small, as each is pinned whole
    context = TaskContext(job, chunks, batches, arena.view(greeting.activity))
    spare = SparePages([chunks] if greeting.pins_batches else [chunks, batches])
    gc.freeze()  # what the imports made needn't be searched for cycles again and again
    told: Instructions
    for told in messages:
        for block in told.freed:
            ring = chunks if block.segment < greeting.batches else batches
            ring.free(block)
        for split in told.finished_splits:
            context.close_split(split)
        if told.owed_bytes:
            spare.give_back(told.owed_bytes)
        if told.task is None:
            continue
        result, spent = context.run(told.number, told.task)
        _flush_output()
        channel.send((result, spent, noticed, spare.surplus))
        noticed.clear()
        if channel.is_broken:
            return


def _flush_output() -> None:
    """A worker may end by a kill, which flushes nothing."""
    for stream in (sys.stdout, sys.stderr):
        if stream:
            stream.flush()


def _refuse_breakpoint(*_: Any, **__: Any) -> None:
    raise RuntimeError(
        "breakpoint() was called in a worker, which has no terminal. Pass num_workers=0 to debug."
    )


def _messages(channel: Channel) -> Iterator[Any]:
    while (messages := channel.receive()) is not None:
        yield from messages
