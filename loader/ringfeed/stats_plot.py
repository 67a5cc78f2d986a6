"""A loader's stats as a picture. Colours for text and background come from matplotlib's style."""

import textwrap
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from .stats_display import COLOURS, time_spent

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from .stats import Stats

_LABELLED_SHARE = 0.07


def pyplot() -> ModuleType:
    try:
        return import_module("matplotlib.pyplot")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("Plots need matplotlib: pip install matplotlib") from error


def draw_stats(stats: "Stats", ax: "Axes | None") -> "Axes":
    if ax is None:
        ax = pyplot().subplots(figsize=(7.5, 2.6), layout="constrained")[1]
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
