"""A loader's stats as a picture. Colours for text and background come from matplotlib's style."""

import textwrap
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from .display import COLOURS, time_spent
from .figures import Figures

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LABELLED_SHARE = 0.07
_SUFFIXES = (".png", ".svg", ".pdf")


def _matplotlib(module: str) -> ModuleType:
    try:
        if getattr(import_module("matplotlib"), "__version_info__", ()) < (3, 6):
            raise ImportError("Plots need matplotlib 3.6 or later: pip install -U matplotlib")
        return import_module(f"matplotlib.{module}")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("Plots need matplotlib: pip install matplotlib") from error


def draw_stats(stats: Figures, ax: "Axes | None") -> "Axes":
    if ax is None:
        ax = _matplotlib("pyplot").subplots(figsize=(7.5, 2.6), layout="constrained")[1]
    spent = time_spent(stats)
    for row, parts in enumerate(spent.values()):
        left = 0.0
        for name, _, share in parts:
            ax.barh(row, share, 0.7, left, color=COLOURS[name], label=name)
            if share >= _LABELLED_SHARE:
                colour = None if name == "idle" else "black"  # idle shows the background
                middle = left + share / 2
                ax.text(middle, row, f"{share:.0%}", ha="center", va="center", color=colour)
            left += share
    ax.set_yticks(range(len(spent)), list(spent))
    ax.set(xlim=(0, 1), xticks=[], ylim=(max(len(spent), 1) - 0.5, -0.5))
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    ax.set_title(textwrap.fill(stats.verdict, 84), loc="left", fontsize="medium")
    if spent:
        ax.legend(
            loc="upper left",
            bbox_to_anchor=(0, 0),
            ncols=len(COLOURS),
            frameon=False,
            borderaxespad=0,
            handlelength=1,
            handletextpad=0.4,
            columnspacing=1.2,
        )
    return ax


def check_destination(path: Path) -> None:
    """Raise what `save_sweep` would."""
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"{path}: a plot's name must end in one of {', '.join(_SUFFIXES)}.")
    if not path.parent.is_dir():
        raise ValueError(f"{path}: there is no folder {path.parent}.")
    _matplotlib("figure")


def save_sweep(trials: Sequence[Figures], verdict: str, path: Path) -> None:
    """Rows per second by the number of workers, with each bar coloured by its limit."""
    figure = _matplotlib("figure").Figure(figsize=(7.5, 4), dpi=150, layout="constrained")
    ax = figure.subplots()
    limits = [stats.limit or "unknown" for stats in trials]
    for limit in dict.fromkeys(limits):
        places = [place for place, other in enumerate(limits) if other == limit]
        rates = [trials[place].rows_per_second for place in places]
        colour = COLOURS.get(limit, COLOURS["training step"])
        ax.bar_label(ax.bar(places, rates, 0.6, color=colour, label=limit), fmt="{:,.0f}")
    ax.set_xticks(range(len(trials)), [str(stats.num_workers) for stats in trials])
    ax.set(xlabel="num_workers", ylabel="rows/s", xlim=(-0.7, len(trials) - 0.3))
    ax.yaxis.set_major_formatter(_matplotlib("ticker").EngFormatter())
    ax.margins(y=0.1)
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(title="limit", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    figure.suptitle(textwrap.fill(verdict, 92), x=0.01, ha="left", fontsize="medium")
    figure.savefig(path)
