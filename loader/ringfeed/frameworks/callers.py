"""Reading the call stack."""

import inspect
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType

_GO_BETWEENS = ("ringfeed", "torch", "torchdata")


def stack() -> Iterator[tuple[str, FrameType]]:
    """The frames of this thread with their modules' names, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield str(frame.f_globals.get("__name__")), frame
        frame = frame.f_back


def caller(loader_type: type) -> str:
    """The package that is calling a loader: directly, or through a DataLoader or an override."""
    methods = _code_of(loader_type)
    for module, frame in stack():
        package = module.partition(".")[0]
        if package not in _GO_BETWEENS and id(frame.f_code) not in methods:
            return package
    return ""


@lru_cache(maxsize=64)
def _code_of(kind: type) -> dict[int, CodeType]:
    """By identity, the code of a class's methods, of their decorators, and of what they define."""
    found: dict[int, CodeType] = {}
    members = [member for base in kind.__mro__ for member in vars(base).values()]
    while members:
        member = members.pop()
        if inspect.isfunction(member):
            members += [member.__code__, getattr(member, "__wrapped__", None)]
        elif isinstance(member, CodeType):
            found[id(member)] = member
            members += member.co_consts
    return found
