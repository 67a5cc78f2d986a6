"""How far a rank has got after any batch, and the plain data that this is saved as.

Working out a `Progress` after every batch would be slow. So a `Tracker` only notes where the latest
batch came from (`BatchOrigins`), and the progress is computed when a state is asked for.

Format 2 holds the rules, and a digest of each open window. `format1` makes up for their absence.
Format 3 has more rules and more facts. A rule that a state lacks takes its field's default.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ringfeed_readers.memory import Indices
from ringfeed_readers.reader import Splitting

from ..runtime.ranks import RankInfo
from . import format1
from .batching import Cuts
from .cursors import FINISHED, WHOLE, Cursor, OpenWindow, Position, Span, SplitCursor
from .rules import OrderSettings, Rules, SourceRules
from .shares import Shares

VERSION = 3
GIVEN_WEIGHTS = "given weights"  # a fact that messages show, and that is never compared
CONTENTS = "files' contents"  # a fact that is compared only where both sides could read it
_NUMBERS = ("epoch", "batches", "rows", "epoch_start", "limit", "resized")


@dataclass(frozen=True, slots=True)
class Progress:
    """How far a rank has got. Only delivered batches count."""

    epoch: int = 0
    batches: int = 0  # in this epoch or, in an endless stream, in all epochs
    rows: int = 0  # in those batches
    positions: tuple[Position, ...] | None = None  # one per source; None before the first batch
    epoch_start: int = 0  # in an endless stream, `batches` when this epoch began
    limit: int | None = None  # the batcher's amount that all ranks will end on, once known
    resized: bool = False  # the epoch began with another number of ranks
    drawn: tuple[int, ...] = ()  # in a mix with `bucket_by`, the rows from each source


@dataclass(frozen=True)
class RankProgress:
    """What one rank's state says, once it is decoded."""

    rank: int
    world_size: int
    progress: Progress
    needs_recount: bool = False  # its limit is void, and only all ranks' states tell another


class WindowMark(NamedTuple):
    """A window, and the position after it. A mark holds no rows, so it can outlive its window."""

    window: OpenWindow
    after: Position

    def at(self, row: int) -> Position:
        """The position once the window's rows before `row` are delivered."""
        if row == self.window.stop:
            return self.after
        return self.after._replace(windows=(self.window._replace(start=row), *self.after.windows))


class WindowPlaces(NamedTuple):
    """Where the rows of an unshuffled window lie in the data."""

    chunks: list[tuple[int, int, int]]  # each one's split, its number there, and its first row
    lengths: list[int]
    order: Indices | None  # the arrangement's rows, with `bucket_by`

    def of(self, start: int, stop: int) -> Indices:
        """The split, the chunk and the row in that chunk, for each of the rows `start..stop`."""
        rows = np.arange(start, stop) if self.order is None else self.order[start:stop]
        starts = np.cumsum([0, *self.lengths])
        chunks = np.searchsorted(starts, rows, side="right") - 1
        places = np.array(self.chunks, np.int64)[chunks]
        places[:, 2] += rows - starts[chunks]
        return places


class MarkedRows(NamedTuple):
    """Rows `start..stop` of one of a source's windows."""

    source: int
    mark: WindowMark
    places: WindowPlaces | None
    start: int
    stop: int


class BatchOrigins(NamedTuple):
    """Where some consecutive batches came from, which gives the state after any of them."""

    before: Progress
    parts: list[MarkedRows]  # the batches' rows, in order
    cuts: Cuts
    repeats: int = 0  # how many of the last rows only pad this rank's steps
    left_out: tuple[int, ...] = ()  # the rows that the batch builder skipped as damaged

    def progress(self, rows: int) -> Progress:
        """The progress once the batches that hold the first `rows` rows are delivered."""
        before = self.before
        assert before.positions is not None
        positions, drawn = list(before.positions), list(before.drawn)
        for source, mark, _, start, stop in self.within(0, rows):
            positions[source] = mark.at(stop)
            if drawn:
                drawn[source] += stop - start
        return replace(
            before,
            batches=before.batches + self.cuts.batches_before(rows),
            rows=before.rows + rows,
            positions=tuple(positions),
            drawn=tuple(drawn),
        )

    def within(self, start: int, stop: int) -> Iterator[MarkedRows]:
        """The parts that hold rows `start..stop` of these batches, cut to just those rows."""
        at = 0
        for part in self.parts:
            if at >= stop:
                return
            rows = part.stop - part.start
            if start <= at and at + rows <= stop:
                yield part
            elif start < at + rows:
                low, high = max(start - at, 0), min(stop - at, rows)
                yield part._replace(start=part.start + low, stop=part.start + high)
            at += rows


class Tracker:
    """Where a loader stands. Each of its passes is a new epoch, unless a state was loaded."""

    def __init__(self) -> None:
        self._base = Progress()  # at the start of the pass
        self._loaded: list[RankProgress] | None = None  # until a pass settles the rank
        self._begun = False  # a pass of this epoch has begun, so the next is of a new one
        self.delivered: tuple[BatchOrigins, int] | None = None  # and how many of their rows

    @property
    def progress(self) -> Progress:
        base = self._base
        if self.delivered is None:
            return base
        origins, rows = self.delivered
        progress = origins.progress(rows)
        limit = base.limit if progress.limit is None else progress.limit
        return replace(progress, epoch=base.epoch, epoch_start=base.epoch_start, limit=limit)

    @property
    def is_mid_epoch(self) -> bool:
        """Whether the next pass goes on from a loaded state."""
        return self._loaded is not None

    def load(self, states: list[RankProgress]) -> None:
        """Take one rank's state, or every rank's. The earliest epoch among them goes on."""
        epoch = min(saved.progress.epoch for saved in states)
        current = (saved.progress for saved in states if saved.progress.epoch == epoch)
        self._base = max(current, key=lambda progress: progress.rows)
        if any(s.progress.positions is not None or s.progress.epoch > epoch for s in states):
            self._loaded = states

    def resolve(self, rank: RankInfo) -> tuple[Progress, list[RankProgress] | None]:
        """This rank's progress, and the states to inherit from if the number of ranks changed."""
        states = self._loaded
        if states is None:
            return self.progress, None
        for saved in states:
            is_own = (saved.rank, saved.world_size) == (rank.rank, rank.world_size)
            if is_own and not (saved.needs_recount and len(states) == saved.world_size):
                return self._own(saved.progress), None
        if len(states) < states[0].world_size:
            raise ValueError(
                f"The state is from rank {states[0].rank} of {states[0].world_size}, but this is "
                f"rank {rank.rank} of {rank.world_size}. Load this rank's own state, or the list "
                "of all ranks' states."
            )
        return self._base, states

    def set_epoch(self, epoch: int) -> None:
        if self._begun or epoch != self._base.epoch:
            self._move_to(epoch)

    def begin_pass(self, rank: RankInfo) -> tuple[Progress, list[RankProgress] | None]:
        self.end_pass()
        return self.resolve(rank)

    def begun(self, progress: Progress) -> None:
        """Note that a pass has begun from `progress`."""
        self._base, self._loaded, self._begun, self.delivered = progress, None, True, None

    def unbegun(self) -> "Tracker":
        """A tracker whose next pass goes on from here, rather than with a new epoch."""
        tracker = type(self)()
        tracker._base = self.progress
        return tracker

    def end_pass(self) -> None:
        if self._begun:
            self._move_to(self._base.epoch + 1)

    def _move_to(self, epoch: int) -> None:
        self._base, self._loaded, self._begun, self.delivered = Progress(epoch), None, False, None

    def _own(self, saved: Progress) -> Progress:
        if saved.epoch == self._base.epoch:
            return saved
        # This rank had finished the epoch that others are still in.
        return replace(self._base, positions=(FINISHED,))


class EndlessTracker(Tracker):
    """Where an endless stream stands. A new epoch changes its name, and not its position."""

    _has_state = False

    def load(self, states: list[RankProgress]) -> None:
        super().load(states)
        self._has_state = True

    def set_epoch(self, epoch: int) -> None:
        is_placed = self._has_state or self._begun or self._base.positions
        if epoch > self._base.epoch and not is_placed:
            raise ValueError(
                f"With steps_per_epoch, epoch {epoch} goes on from where the one before it ended, "
                "but this loader is at its start, so it would give the first epoch's rows. To "
                "resume, call load_state_dict before set_epoch. To begin anew, count epochs from "
                "0, or first call loader.load_state_dict(loader.state_dict())."
            )
        super().set_epoch(epoch)

    def _move_to(self, epoch: int) -> None:
        progress = self.progress
        self._base = replace(progress, epoch=epoch, epoch_start=progress.batches)
        self._begun, self.delivered = False, None

    def _own(self, saved: Progress) -> Progress:
        return replace(saved, epoch=self._base.epoch, epoch_start=self._base.epoch_start)


def check_complete(states: Sequence[RankProgress]) -> list[RankProgress]:
    """Return one state for each rank, in order. A rank's processes may each have given a copy."""
    by_rank = {saved.rank: saved for saved in states}
    sizes = {saved.world_size for saved in states}
    if len(sizes) != 1 or any(by_rank[saved.rank] != saved for saved in states):
        raise ValueError("A list of states must hold one from each rank of one run.")
    world_size = sizes.pop()
    if missing := [rank for rank in range(world_size) if rank not in by_rank]:
        raise ValueError(
            f"The list lacks the states of ranks {missing[:8]} of {world_size}, so their rows "
            "would be lost. Gather them with torch.distributed.all_gather_object."
        )
    epochs = [saved.progress.epoch for saved in states]
    ahead = [saved.progress for saved in states if saved.progress.epoch > min(epochs)]
    if any(p.epoch > min(epochs) + 1 or (p.positions and not p.epoch_start) for p in ahead):
        raise ValueError(f"The states are from different epochs: {sorted(set(epochs))}.")
    return [by_rank[rank] for rank in range(world_size)]


def encode(saved: RankProgress, facts: Mapping[str, Any], rules: Rules) -> dict[str, Any]:
    progress = saved.progress
    positions = progress.positions and [encode_position(p) for p in progress.positions]
    return {
        "version": VERSION,
        "fingerprint": json.loads(json.dumps(facts)),
        "rules": encode_rules(rules),
        "rank": saved.rank,
        "world_size": saved.world_size,
        **{name: getattr(progress, name) for name in _NUMBERS},
        "sources": positions,
        "drawn": list(progress.drawn),
    }


def decode(state: Mapping[str, Any], shares: Shares) -> RankProgress:
    """Decode one rank's state. `shares` may be any rank's, but must have the state's rules."""
    version = version_of(state)
    with well_formed():
        rank = RankInfo(state["rank"], state["world_size"])
        positions = state["sources"] and tuple(map(decode_position, state["sources"]))
        if positions and version == 1:
            positions = tuple(
                format1.upgraded(
                    position, eager=shares.is_eager(source, rank), resized=state["resized"]
                )
                for source, position in enumerate(positions)
            )
        numbers = {name: state[name] for name in _NUMBERS}
        progress = Progress(positions=positions, drawn=tuple(state.get("drawn", ())), **numbers)
    return RankProgress(rank.rank, rank.world_size, progress)


def encode_rules(rules: Rules) -> dict[str, Any]:
    """Encode all but the settings, which the fingerprint holds."""
    encoded = {name: value for name, value in vars(rules).items() if name != "settings"}
    return encoded | {"sources": [asdict(source) for source in rules.sources]}


def version_of(state: Any) -> int:
    if not isinstance(state, Mapping) or not isinstance(version := state.get("version"), int):
        raise ValueError("This is not a state from Loader.state_dict(), nor a list of them.")
    if not 1 <= version <= VERSION:
        raise ValueError(
            f"The state has format version {version}, and this ringfeed reads up to "
            f"version {VERSION}. Upgrade ringfeed."
        )
    return version


def saved_rules(state: Mapping[str, Any], settings: OrderSettings) -> Rules | None:
    """The rules that a state holds, or None for format 1."""
    if version_of(state) == 1:
        return None
    with well_formed():
        encoded = state["rules"]
        sources = tuple(
            SourceRules(**{**source, "splitting": Splitting(**source["splitting"])})
            for source in encoded["sources"]
        )
        return Rules(**{**encoded, "settings": settings, "sources": sources})


def check_facts(state: Mapping[str, Any], facts: Mapping[str, Any], advice: str = "") -> None:
    with well_formed():
        found = differences(facts, state["fingerprint"], "now", "in the state")
    if found:
        raise ValueError(
            f"The state is from another loader: {found}. Only weights, sources, batch_size and "
            f"steps_per_epoch may change, with load_state_dict(state, strict=False).{advice}"
        )


def window_digest(chunks: list[tuple[int, int, int, int]]) -> str:
    """A digest of the split, number, offset and rows of each of a window's chunks."""
    return hashlib.blake2b(repr(chunks).encode(), digest_size=6).hexdigest()


def is_same_window(saved: OpenWindow, rebuilt: OpenWindow, after: Cursor) -> bool:
    """Whether a window that a resume has rebuilt is the one that the state describes."""
    if saved.stop > rebuilt.stop:
        return False
    if saved.digest == rebuilt.digest:
        return True
    return format1.describes_window(saved.digest, rebuilt.stop, after)


def differences(ours: Mapping[str, Any], theirs: Mapping[str, Any], here: str, there: str) -> str:
    """Say what differs between two fingerprints. The text is empty if nothing does."""
    names = [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]
    return "; ".join(
        f"{name} is {_shown(ours, name)} {here}, but {_shown(theirs, name)} {there}"
        for name in names
        if name != GIVEN_WEIGHTS
        and not (name.startswith(CONTENTS) and None in (ours.get(name), theirs.get(name)))
    )


def _shown(facts: Mapping[str, Any], name: str) -> str:
    value = facts.get(name)
    if name == "weights" and value is not None:
        value = facts.get(GIVEN_WEIGHTS) or [round(weight / sum(value), 6) for weight in value]
    return repr(value)


@contextmanager
def well_formed() -> Iterator[None]:
    """Report an error in taking a state apart as damage to that state."""
    try:
        yield
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(f"The state is damaged: {error!r}.") from error


def encode_position(position: Position) -> dict[str, Any]:
    return {
        "windows": [[_encode_cursor(cursor), *rest] for cursor, *rest in position.windows],
        "cursors": [_encode_cursor(cursor) for cursor in position.cursors],
        "next_pass": position.next_pass,
        "padding": position.padding,
    }


def decode_position(data: Mapping[str, Any]) -> Position:
    windows = tuple(OpenWindow(_decode_cursor(cursor), *rest) for cursor, *rest in data["windows"])
    cursors = tuple(map(_decode_cursor, data["cursors"]))
    return Position(windows, cursors, data["next_pass"], data["padding"])


def _encode_cursor(cursor: Cursor) -> list[Any]:
    begun: list[list[Any]] = []
    for split in cursor.begun:
        if split.portion == WHOLE and not split.stride and not split.bookmark:
            begun.append([split.ordinal, split.chunk])
        else:
            *numbers, bookmark = split
            begun.append([*numbers, list(bookmark)])
    return [cursor.epoch, begun, [list(span) for span in cursor.spans], cursor.eager, cursor.slots]


def _decode_cursor(data: Sequence[Any]) -> Cursor:
    epoch, begun, spans, *rest = data
    splits = [SplitCursor(*split) for split in begun]
    splits = [split._replace(bookmark=tuple(split.bookmark)) for split in splits]
    return Cursor(epoch, tuple(splits), tuple(Span(*span) for span in spans), *rest)
