"""A progress bar that appears once work has taken a while, and goes when it is done."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from html import escape
from importlib import import_module
from typing import Any, TypeAlias

DELAY_SECONDS = 0.5
_REDRAW_SECONDS = 0.2

# Moves a bar. It takes the fraction of the work that is done, and a few words to show beside it.
ShowProgress: TypeAlias = Callable[[float, str], None]


def progress_bar(title: str, *, enabled: bool = True) -> AbstractContextManager[ShowProgress]:
    """Show a bar in a notebook or on a terminal. Nothing is written to a log file."""
    ipython = sys.modules.get("IPython")
    if enabled and ipython and hasattr(ipython.get_ipython(), "kernel"):
        return _in_notebook(title)
    if enabled and sys.stderr and sys.stderr.isatty():
        return _on_terminal(title)
    return nullcontext(lambda share, words: None)


@contextmanager
def _on_terminal(title: str) -> Iterator[ShowProgress]:
    from tqdm import tqdm

    with tqdm(
        desc=title,
        total=1,
        bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}",
        delay=DELAY_SECONDS,
        mininterval=_REDRAW_SECONDS,
        miniters=0,
        smoothing=0,
        dynamic_ncols=True,
        leave=False,
    ) as bar:

        def report(share: float, words: str) -> None:
            bar.set_postfix_str(words, refresh=False)
            bar.update(share - bar.n)

        yield report


@contextmanager
def _in_notebook(title: str) -> Iterator[ShowProgress]:
    """Draw without tqdm, whose notebook bar needs widgets, and whose text shows as an error."""
    display: Any = import_module("IPython.display").display
    handle, due = None, time.monotonic() + DELAY_SECONDS

    def report(share: float, words: str) -> None:
        nonlocal handle, due
        if time.monotonic() < due:
            return
        due = time.monotonic() + _REDRAW_SECONDS
        text = f"{share:.0%}, {words}"
        bar = f'<progress value="{share:.3f}" style="vertical-align:middle"></progress>'
        shown = {
            "text/plain": f"{title} {text}",
            "text/html": f"{escape(title)} {bar} {escape(text)}",
        }
        if handle is None:
            handle = display(shown, raw=True, display_id=True)
        else:
            handle.update(shown, raw=True)

    try:
        yield report
    finally:
        if handle is not None:
            handle.update({"text/plain": "", "text/html": ""}, raw=True)
