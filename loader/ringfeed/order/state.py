"""Encoding a rank's progress as plain data, decoding it, and checking that it still applies.

Format 2 holds the rules, and a digest of each open window. `format1` makes up for their absence.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from ringfeed_readers.reader import Splitting

from ..runtime.ranks import RankInfo
from . import format1
from .cursors import WHOLE, Cursor, OpenWindow, Position, Span, SplitCursor
from .progress import Progress, RankProgress
from .rules import OrderSettings, Rules, SourceRules
from .shares import Shares

VERSION = 2
GIVEN_WEIGHTS = "given weights"  # a fact that messages show, and that is never compared
_NUMBERS = ("epoch", "batches", "rows", "epoch_start", "limit", "resized")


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


def check_facts(state: Mapping[str, Any], facts: Mapping[str, Any]) -> None:
    with well_formed():
        found = differences(facts, state["fingerprint"], "now", "in the state")
    if found:
        raise ValueError(
            f"The state is from another loader: {found}. Only weights, sources, batch_size and "
            "steps_per_epoch may change, with load_state_dict(state, strict=False)."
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
    begun = [_encode_split(split) for split in cursor.begun]
    return [cursor.epoch, begun, [list(span) for span in cursor.spans], cursor.eager, cursor.slots]


def _decode_cursor(data: Sequence[Any]) -> Cursor:
    epoch, begun, spans, *rest = data
    return Cursor(epoch, tuple(map(_decode_split, begun)), tuple(Span(*s) for s in spans), *rest)


def _encode_split(split: SplitCursor) -> list[Any]:
    if split.portion == WHOLE and not split.stride and not split.bookmark:
        return [split.ordinal, split.chunk]
    *numbers, bookmark = split
    return [*numbers, list(bookmark)]


def _decode_split(data: Sequence[Any]) -> SplitCursor:
    split = SplitCursor(*data)
    return split._replace(bookmark=tuple(split.bookmark))
