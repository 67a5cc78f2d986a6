"""The plain data that a loader's progress is saved as."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ..cursors import WHOLE, Cursor, Lane, OpenWindow, Position, Span
from .progress import Progress, Saved

VERSION = 1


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
    lanes = [_encode_lane(lane) for lane in cursor.lanes]
    return [cursor.epoch, lanes, [list(span) for span in cursor.spans]]


def _encode_lane(lane: Lane) -> list[int]:
    return [lane.position, lane.chunk] if lane.stretch == WHOLE else list(lane)


def _decode_cursor(data: Sequence[Any]) -> Cursor:
    epoch, lanes, spans = data
    return Cursor(epoch, tuple(Lane(*lane) for lane in lanes), tuple(Span(*span) for span in spans))
