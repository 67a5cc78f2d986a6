"""A loader's progress, and the plain data that it is saved as."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...job import Feed, Job
from ..cursors import Cursor, Lane, OpenWindow, Position
from ..splits import UNIT

VERSION = 1


@dataclass(frozen=True, slots=True)
class Progress:
    """How far a rank has got. Only delivered batches count."""

    epoch: int = 0
    batches: int = 0  # of this epoch or, in an endless stream, of all
    rows: int = 0  # likewise
    positions: tuple[Position, ...] | None = None  # one per source; None before the first batch
    epoch_start: int = 0  # in an endless stream, `batches` when this epoch began
    limit: int | None = None  # the `rows` that all ranks will end on, once known
    resized: bool = False  # the epoch began with another number of ranks


@dataclass(frozen=True)
class Saved:
    rank: int
    world_size: int
    progress: Progress


def fingerprint(job: Job, settings: Mapping[str, Any]) -> dict[str, Any]:
    """All that decides which rows make which batch. Data that was moved keeps its fingerprint."""
    facts: dict[str, Any] = {**settings}
    if len(job.feeds) > 1:
        facts["weights"] = list(job.weights)
    for number, feed in enumerate(job.feeds):
        suffix = f" of source {number}" if len(job.feeds) > 1 else ""
        facts |= {name + suffix: value for name, value in _feed_facts(feed).items()}
    return facts


def _feed_facts(feed: Feed) -> dict[str, Any]:
    scan, files = feed.scan, feed.scan.source.files
    names = [(os.path.basename(file.path), file.size, *file.keys) for file in files]
    options = {k: v for k, v in scan.options.items() if k not in ("buffer_capacity", "read_size")}
    return {
        "format": scan.format,
        "files": f"{len(files)} of {sum(f.size or 0 for f in files)} bytes, {_digest(names)}",
        "options": _digest(sorted((name, _plain(value)) for name, value in options.items())),
        "columns": None if scan.schema is None else _digest(scan.schema.names),
        "steps": [step.name for step in feed.steps],
        "splits": [len(feed.table), feed.table.chunk_bytes],
    }


def _plain(value: Any) -> Any:
    """An option, without what differs from run to run: addresses, and the order of a set."""
    if isinstance(value, list | tuple | set | frozenset):
        items = [_plain(item) for item in value]
        return items if isinstance(value, list | tuple) else sorted(items, key=repr)
    return (
        repr(value) if isinstance(value, str | bytes | int | float | None) else type(value).__name__
    )


def _digest(value: Any) -> str:
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=6).hexdigest()


def differences(ours: Mapping[str, Any], theirs: Mapping[str, Any], here: str, there: str) -> str:
    """What differs between two fingerprints, in words. Empty if nothing does."""
    names = [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]
    return "; ".join(f"{n} is {ours.get(n)!r} {here}, but {theirs.get(n)!r} {there}" for n in names)


def encode(saved: Saved, facts: Mapping[str, Any]) -> dict[str, Any]:
    progress = saved.progress
    positions = progress.positions and [_encode_position(p) for p in progress.positions]
    return {
        "version": VERSION,
        "fingerprint": json.loads(json.dumps(facts)),
        "rank": saved.rank,
        "world_size": saved.world_size,
        "epoch": progress.epoch,
        "batches": progress.batches,
        "rows": progress.rows,
        "epoch_start": progress.epoch_start,
        "limit": progress.limit,
        "resized": progress.resized,
        "sources": positions,
    }


def decode(state: Mapping[str, Any], facts: Mapping[str, Any]) -> Saved:
    if not isinstance(state, Mapping) or not isinstance(state.get("version"), int):
        raise ValueError("This is not a state from Loader.state_dict(), nor a list of them.")
    if state["version"] != VERSION:
        raise ValueError(
            f"The state has format version {state['version']}, and this ringfeed reads "
            f"version {VERSION}. Upgrade ringfeed."
        )
    try:
        found = differences(facts, state["fingerprint"], "now", "in the state")
        positions = state["sources"] and tuple(map(_decode_position, state["sources"]))
        numbers = {
            k: state[k] for k in ("epoch", "batches", "rows", "epoch_start", "limit", "resized")
        }
        saved = Saved(state["rank"], state["world_size"], Progress(positions=positions, **numbers))
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"The state is damaged: {error!r}.") from error
    if found:
        raise ValueError(f"The state is from another loader: {found}.")
    return saved


def check_complete(states: Sequence[Saved]) -> list[Saved]:
    """Every rank's state, in order. Processes of one rank may each have given theirs."""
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


def _encode_position(position: Position) -> dict[str, Any]:
    return {
        "windows": [
            [_encode_cursor(w.cursor), w.chunks, w.start, w.stop] for w in position.windows
        ],
        "cursors": [_encode_cursor(cursor) for cursor in position.cursors],
        "next_pass": position.next_pass,
        "padding": position.padding,
    }


def _decode_position(data: Mapping[str, Any]) -> Position:
    windows = tuple(OpenWindow(_decode_cursor(cursor), *rest) for cursor, *rest in data["windows"])
    cursors = tuple(map(_decode_cursor, data["cursors"]))
    return Position(windows, cursors, data["next_pass"], data["padding"])


def _encode_cursor(cursor: Cursor) -> list[Any]:
    lanes = [list(lane[:2] if lane[2:] == (0, UNIT) else lane) for lane in cursor.lanes]
    return [cursor.epoch, lanes, [list(span) for span in cursor.spans]]


def _decode_cursor(data: Sequence[Any]) -> Cursor:
    epoch, lanes, spans = data
    return Cursor(epoch, tuple(Lane(*lane) for lane in lanes), tuple((a, b) for a, b in spans))
