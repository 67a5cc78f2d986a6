"""What a cache's steps read while it is built, beside their rows: files, variables and modules.

A key can't hold these, as they are known only once the steps have run. So every process of a build
appends them to a log, the manifest keeps them, and each use of the cache checks them.
"""

import hashlib
import json
import os
import re
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from ..order.rules import digest
from ..runtime.captures import is_installed, is_library
from ..runtime.functions import UserFunction, checking_draws
from .cache_key import Mentions

_HASHED_BYTES = 64 << 20  # a larger file is known by its size and time
_SYSTEM_PATHS = re.compile(r"/(dev(?!/shm/)|proc|sys)/")
_TOOLS_PATHS = re.compile(r"/(etc|run|var/run)/|.*/\.")  # where libraries keep logins and caches
_DEVICE_VARIABLES = ("LOCAL_RANK", "CUDA_VISIBLE_DEVICES")  # in which one build's ranks differ
_LOOKUPS = ("get", "getenv", "__contains__", "expandvars")  # they read a variable for their caller

_active: "Watch | None" = None  # no context variable, as a step may have threads of its own


class Input(NamedTuple):
    """One thing that a step read. It holds no value, which may be a secret."""

    kind: str  # "variable" or "path". A log also has "written", for what is the steps' own
    name: str
    digest: str = ""
    stamp: str = ""  # a path's size and time, which spare reading it while they stay

    def now(self) -> str:
        """The digest that it has in this process."""
        if self.kind == "variable":
            return digest(os.environ.get(self.name))
        return self.digest if _stamp(self.name) == self.stamp else _contents(self.name)


def changes(inputs: Iterable[Input]) -> list[tuple[str, str]]:
    """The name and the new digest of each input that is not what it was."""
    return sorted({(one.name, now) for one in inputs if (now := one.now()) != one.digest})


def read_logs(paths: Iterable[Path]) -> list[Input]:
    found = set()
    for path in paths:
        for line in path.read_text().splitlines():
            with suppress(ValueError):  # its writer was killed, before it gave the rows
                found.add(Input(*json.loads(line)))
    written = {one.name for one in found if one.kind == "written"}
    return sorted(one for one in found if os.path.realpath(one.name) not in written)


def _stamp(path: str) -> str:
    with suppress(OSError):
        status = os.stat(path)
        return f"{status.st_size} {status.st_mtime_ns}"
    return ""


def _contents(path: str) -> str:
    with suppress(OSError):
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            return digest(sorted(os.listdir(path)))
        if stat.S_ISREG(status.st_mode) and status.st_size <= _HASHED_BYTES:
            return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16]
    return _stamp(path)


class Watch:
    """Logs the inputs of one builder's steps. Each of its workers gets a copy."""

    def __init__(self, log: Path, functions: list[Any]) -> None:
        self.log, self._builder = log, os.getpid()
        self._variables = dict(os.environ)  # a worker's differ, in its limits on threads
        self._started = _start_time()
        self._seen: set[tuple[str, str]] = set()
        self._modules = 0  # how many this process had after its last call
        mentions = Mentions(functions)
        self._imported = mentions.imported
        log.touch()
        # Python isn't told of a file that pyarrow or a tokenizer opens, but the code names it.
        for name in filter(os.path.isfile, mentions.texts):
            self.note("path", name)

    def note(self, kind: str, name: str) -> None:
        if (kind, name) in self._seen:
            return
        self._seen.add((kind, name))
        found = Input(kind, name)
        if kind == "variable":
            found = Input(kind, name, digest(self._variables.get(name)))
        elif kind == "path":
            stamp = _stamp(name)  # before the contents, so that a change in between shows
            found = Input(kind, name, _contents(name), stamp)
        with open(self.log, "a") as log:
            log.write(json.dumps(found) + "\n")

    @contextmanager
    def watching(self) -> Iterator[None]:
        global _active
        _install_hooks()
        outer, _active, before = _active, self, set(sys.modules)
        try:
            yield
        finally:
            _active = outer
        if self._modules != len(sys.modules):
            self._note_modules(before)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_modules": 0}

    def _note_modules(self, before: set[str]) -> None:
        """Note the user's modules whose code the key may not have seen.

        Those are the ones that a step imports as it runs, with all that they import in turn, and
        any that was edited after the builder could have imported it, as a worker has the new code.
        """
        self._modules = len(sys.modules)
        files = {
            name: file
            for name, module in list(sys.modules.items())
            if name != "__main__" and not is_library(name)
            if (file := getattr(module, "__file__", None)) and os.path.isfile(file)
        }
        packages = {name.partition(".")[0] for name in files} | {""}  # "" is a relative import's
        imports_users = not (packages.isdisjoint(self._imported) and before.issuperset(files))
        for name, file in files.items():
            if os.getpid() == self._builder:  # it holds the rest of the program too
                is_input = name not in before
            else:
                is_input = imports_users or os.stat(file).st_ctime > self._started
            if is_input:
                self.note("path", file)


def _start_time() -> float:
    """When this process began. Only Linux tells, and only there do workers run."""
    with suppress(OSError):
        ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
        return time.time() - age
    return 0


@cache
def _install_hooks() -> None:
    """Python can't remove an audit hook, so both stay, and do nothing outside a watched call."""
    sys.addaudithook(_audit)
    kind: Any = type(os.environ)
    look_up = kind.__getitem__

    def watched_look_up(variables: Any, name: Any) -> Any:
        if _active is not None and isinstance(name, str) and name not in _DEVICE_VARIABLES:
            for frame in _callers():
                if not is_library(_module_of(frame)):  # a library's own variables only tune it
                    _active.note("variable", name)
                if frame.f_code.co_name not in _LOOKUPS:
                    break
        return look_up(variables, name)

    kind.__getitem__ = watched_look_up


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if _active is None or event not in ("open", "os.listdir", "os.scandir", "os.rename"):
        return
    path = arguments[1] if event == "os.rename" else arguments[0]
    if isinstance(path, int):
        return
    is_direct = True  # only the standard library stands between the user's code and the file
    for frame in _callers():
        module = _module_of(frame)
        if frame.f_code is Watch.note.__code__ or module.startswith("importlib"):
            return
        if not is_library(module):
            break
        is_direct &= module.partition(".")[0] in sys.stdlib_module_names
    name = os.fsdecode(path or ".")
    # A file that is opened with "r+", as `numpy.memmap` does by default, is an input.
    if event == "os.rename" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_CREAT)):
        _active.note("written", os.path.realpath(name))
    elif is_installed(full := os.path.abspath(name)) or _SYSTEM_PATHS.match(full):
        return
    elif is_direct or not _TOOLS_PATHS.match(full):
        _active.note("path", name)


def _callers() -> Iterator[FrameType]:
    """The frames above the hook that iterates over them."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or "__main__"


class WatchedFunction(UserFunction):
    """A step's function while a cache is built."""

    def __init__(self, function: Callable[..., Any], watch: Watch) -> None:
        super().__init__(function)
        self._watch = watch

    def __reduce__(self) -> tuple[Any, ...]:
        return WatchedFunction, (self.function, self._watch)

    def __call__(self, batch: Any, seed: int) -> Any:
        with self._watch.watching(), checking_draws():
            result = super().__call__(batch, seed)
        if self.draws:
            raise ValueError(
                f"{self.name} draws from a global random generator, so a cache would repeat one "
                "draw in every epoch. Put that step after cache(). To keep one draw, make a "
                "generator with a seed of your own, such as numpy.random.default_rng(0)."
            )
        return result
