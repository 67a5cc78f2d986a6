"""How a `Loader` shows itself: in a line of text, and by a batch as the model gets it.

As in a preview, all text from the data goes through `printable`, and in HTML through `escape` too.
"""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from html import escape
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ringfeed_readers.errors import printable
from ringfeed_readers.memory import ceil_div

from .batch.audio import Audio
from .batch.pixels import PixelSpec
from .feeder import Feeder
from .records import preview
from .report import batches_text, counted, loader_text
from .report.media import html_picture, html_player
from .runtime.dtypes import Array, is_tensor
from .runtime.ranks import RankInfo

_ROWS = 5
_MOST_ENTRIES = 50
_MOST_FRAMES = 4  # of a clip
_PICTURE_SIDE = 112
_LEAST_SIDE = 8  # of a tensor that is taken for pictures by its shape alone
_LINE_WIDTH, _CELL_WIDTH = 100, 60


def summary(feeder: Feeder, dataset: Any, rank: RankInfo | None) -> str:
    """It reads no rows and waits for no other rank, as `len` may."""
    plan, job, settings = feeder.plan, feeder.job, feeder.settings
    size, ranks = job.rules.settings.batch_size, rank.world_size if rank else 1
    if settings.steps_per_epoch is not None:
        length = batches_text(settings.steps_per_epoch)
    elif plan.total is None or not job.batcher.counts_rows:
        length = None
    else:
        rows = ceil_div(plan.total, ranks)
        length = batches_text(rows // size if settings.drop_last else ceil_div(rows, size))
        length = length if ranks == 1 and job.source.rowwise else f"about {length}"
    source = preview.source_text(plan) if dataset is None else type(dataset).__name__
    workers = feeder.counters.workers or settings.num_workers
    return loader_text("Loader", source, size, workers, length, rank and rank[:2])


def show(batch: Any, title: str, specs: Mapping[str, Any]) -> None:
    """Display a batch in a notebook, or else print it. `specs` are those of its tensors."""
    if batch is None:
        text, html = f"{title}\nThere are no batches.", None
    elif isinstance(batch, pa.RecordBatch):
        rows = [[column[row] for column in batch.columns] for row in range(min(_ROWS, len(batch)))]
        details = [f"The first batch is a RecordBatch of {counted(len(batch), 'row')}."]
        shown = preview.Preview(title, details, schema=batch.schema, rows=rows)
        text = preview.as_text(shown, _LINE_WIDTH, _MOST_ENTRIES)
        html = preview.as_html(shown, _MOST_ENTRIES, lead="")
    else:
        found = list(islice(_entries(batch, "batch"), _MOST_ENTRIES + 1))
        notes = ["The batch has more entries."] if found[_MOST_ENTRIES:] else []
        specs = {f"batch[{key!r}]": spec for key, spec in specs.items()}
        entries = [_Entry(name, value, specs.get(name)) for name, value in found[:_MOST_ENTRIES]]
        text = "\n".join([title, *map(str, entries), *notes])
        html = _as_html(entries, title, notes)
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    if shell and html:
        sys.modules["IPython"].display.display({"text/plain": text, "text/html": html}, raw=True)
    else:
        print(text)


def _entries(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Each tensor or other value in a batch, with the expression that gives it."""
    if isinstance(value, Mapping):
        members = list(value.items())
    elif isinstance(value, list | tuple) and not all(v is None or np.isscalar(v) for v in value):
        members = list(enumerate(value))
    else:
        yield name, value
        return
    for key, member in members:
        yield from _entries(member, f"{name}[{key!r}]")


class _Entry(NamedTuple):
    name: str
    value: Any
    spec: Any

    @property
    def is_array(self) -> bool:
        value = self.value
        if is_tensor(value):
            return "strided" in str(value.layout) and not (value.is_nested or value.is_quantized)
        return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"

    @property
    def rows(self) -> int | None:
        has_rows = self.value.ndim if self.is_array else isinstance(self.value, list | tuple)
        return len(self.value) if has_rows else None

    @property
    def kind(self) -> str:
        if self.is_array:
            return f"{str(self.value.dtype).removeprefix('torch.')} {list(self.value.shape)}"
        return type(self.value).__name__ + ("" if self.rows is None else f" of {self.rows:,}")

    def __str__(self) -> str:
        name = _line(self.name, _CELL_WIDTH)
        return _line(f"{name}: {self.kind} = {self._text(self.value)}", _LINE_WIDTH)

    def html(self, row: int) -> str:
        value, spec, label = self.value[row], self.spec, printable(f"{self.name}[{row}]")
        if isinstance(spec, Audio) and not spec.mask:
            return html_player(np.atleast_2d(_numbers(value)), spec.rate, label)
        if self.is_array and (frames := _pictures(value, spec)):
            return " ".join(html_picture(frame, label, _PICTURE_SIDE) for frame in frames)
        return escape(_line(self._text(value), _CELL_WIDTH))

    def _text(self, value: Any) -> str:
        if not self.is_array:
            return repr(value[:_LINE_WIDTH] if isinstance(value, str | bytes | list) else value)
        numbers = value.reshape(-1)[:_LINE_WIDTH].tolist()
        text = ", ".join(f"{one:.4g}" if isinstance(one, float) else str(one) for one in numbers)
        return f"[{text}]" if value.ndim else text


def _as_html(entries: list[_Entry], title: str, notes: list[str]) -> str:
    """Entries of the most common length are the table's columns, and the others follow it."""
    lengths = Counter(entry.rows for entry in entries if entry.rows)
    rows = max(lengths, key=lengths.__getitem__, default=0)
    columns = [entry for entry in entries if entry.rows == rows]
    head = [preview.html_heading(_line(c.name, _CELL_WIDTH), printable(c.kind)) for c in columns]
    body = ["".join(f"<td>{c.html(row)}</td>" for c in columns) for row in range(min(_ROWS, rows))]
    others = [str(entry) for entry in entries if entry.rows != rows]
    return preview.html_page(title, [], head, body, [*others, *notes])


def _pictures(value: Any, spec: Any) -> list[Array]:
    """What one row looks like, as uint8 `[H, W]` or `[H, W, C]`, if it is a picture or a clip."""
    if isinstance(spec, PixelSpec) and value.ndim == 2:  # a mask, whose ids get distinct colours
        return [(_numbers(value)[:, :, None] * (67, 151, 211) % 256).astype(np.uint8)]
    looks_so = value.ndim in (3, 4) and value.shape[-3] in (1, 3)
    if not (isinstance(spec, PixelSpec) or (looks_so and min(value.shape[-2:]) >= _LEAST_SIDE)):
        return []
    frames = value if value.ndim == 4 else value[None]
    chosen = np.linspace(0, len(frames) - 1, min(len(frames), _MOST_FRAMES)).astype(int)
    pixels = np.moveaxis(_numbers(frames[chosen.tolist()]), 1, -1)
    if pixels.dtype != np.uint8:
        pixels = np.nan_to_num(pixels.astype(float), posinf=0, neginf=0)
        if isinstance(spec, PixelSpec):
            pixels = pixels * (spec.std or 1) + (spec.mean or 0)
        elif pixels.min(initial=0) < 0 or pixels.max(initial=0) > 1:  # by unknown amounts
            pixels = (pixels - pixels.min()) / (np.ptp(pixels) or 1)
        pixels = np.rint(255 * pixels).clip(0, 255).astype(np.uint8)
    return list(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def _numbers(value: Any) -> Array:
    if is_tensor(value):  # NumPy lacks bfloat16
        value = (value.float() if value.is_floating_point() else value).numpy(force=True)
    return np.asarray(value)


def _line(text: str, width: int) -> str:
    return preview.cut(printable(text[: 4 * width + 1]), width)
