"""Watching what a worker does, to say where it died or stalled."""

from ringfeed_readers.errors import printable
from ringfeed_readers.memory import Bytes

from ..job import Job
from ..system import linux
from ..tasks.context import ACTIVITY, COLLATE, NO_OFFSET, STAGES, Activity

_IMPORT_SECONDS = 20.0  # of computing, which a worker may spend on its start with no blame


class Watch:
    """The training process's view of the activity that one worker writes to shared memory."""

    def __init__(self, job: Job, pid: int, shared: Bytes) -> None:
        self._job, self._pid, self._shared = job, pid, shared
        self._last_seen: tuple[int, Activity] | None = None
        self._seen_since = 0.0

    def has_begun(self, task: int) -> bool:
        return self._activity().task == task

    def seconds_stalled(self, task: int, now: float) -> float:
        """Since the worker, which owes that task, was last seen to get on."""
        activity = self._activity()
        if self._last_seen != (task, activity):  # a read can be torn, so only our own clock counts
            self._last_seen, self._seen_since = (task, activity), now
        seconds = now - self._seen_since
        if not activity.task:
            seconds -= min(sum(linux.process_seconds(self._pid)), _IMPORT_SECONDS)
        return seconds

    def describe(self, task: int) -> str:
        """Where a worker that owes that task is."""
        activity = self._activity()
        if not activity.task:
            return "starting (importing modules, or loading your functions)"
        if activity.task != task:
            return "between two tasks (it may have been stopped)"
        split = self._job.tables[activity.feed][activity.split]
        path, place = printable(split.file.path), f"offset {activity.offset}"
        if activity.offset == NO_OFFSET:
            place = (
                f"chunk {activity.chunk} of its split at {split.start} (a row group, row or offset)"
            )
        rows = "on a window that starts with" if activity.stage >= COLLATE else "on"
        return f"in the {STAGES[activity.stage]} stage, {rows} {path}, {place}"

    def _activity(self) -> Activity:
        return Activity(*ACTIVITY.unpack_from(self._shared.data))
