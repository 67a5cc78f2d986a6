"""Python runs this as it starts, in a program under `ringfeed run` and in those that it starts.

A program may set environment variables before it imports torch, so this imports neither torch nor
ringfeed. It waits for the program to import them.
"""

import atexit
import os
import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

_LOADER = "ringfeed.dataloader.loader"


class _AfterImport:
    """A finder that leaves the finding to the others, and calls a module's hook once it has run."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _HOOKS:
            return None
        others = [one for one in sys.meta_path if one is not self and hasattr(one, "find_spec")]
        spec: Any = next(filter(None, (one.find_spec(name, path, target) for one in others)), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                _HOOKS[name](module)

            spec.loader.exec_module = exec_module
        return spec


def _patch(module: Any) -> None:
    """Do what `patch_torch` does. It can't be imported here, as torch is only half imported."""

    def _get_iterator(loader: Any) -> Any:
        return import_module(_LOADER).patched_iterator(loader)

    if find_spec("ringfeed") is not None:  # the program may start another environment's Python
        module.DataLoader._get_iterator = _get_iterator


def _watch(module: Any) -> None:
    module.watched = {}
    os.register_at_fork(after_in_child=module.watched.clear)
    atexit.register(module.print_verdicts)


def _step_aside() -> None:
    """Leave `sys.path`, and run the `sitecustomize` that this one has hidden, if there is one."""
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    own = sys.modules.pop(__name__)
    try:
        if find_spec(__name__) is not None:
            import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, own)


_HOOKS = {"torch.utils.data.dataloader": _patch, _LOADER: _watch}

if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterImport())
    _step_aside()
