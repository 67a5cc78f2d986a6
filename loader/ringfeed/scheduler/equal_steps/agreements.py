"""How a rank learns how many rows it may deliver. A batch of varying size counts as one."""

from typing import Protocol


class Agreement(Protocol):
    @property
    def is_saved(self) -> bool:
        """Whether a state must hold the final limit, as the rank's own rows don't tell it."""

    def unsettled(self) -> "Agreement":
        """What holds in the next epoch, whatever the ranks will then agree on."""

    def limit(self, own: int, final: bool, wanted: int) -> tuple[int, bool]:
        """How many rows every rank delivers at least, and whether that is all. Never blocks.

        This rank has at least `own` rows, or just that many if `final`.
        """

    def waited(self, seconds: float) -> None:
        """The training loop has had to wait this long for a higher limit."""

    def leave(self) -> None:
        """The pass is over."""


class Alone:
    """A rank that delivers just its own rows."""

    is_saved = False

    def unsettled(self) -> Agreement:
        return self

    def limit(self, own: int, final: bool, wanted: int) -> tuple[int, bool]:
        return own, final

    def waited(self, seconds: float) -> None:
        """It never waits."""

    def leave(self) -> None:
        """No other rank depends on this one."""


class Unsettled(Alone):
    """Before an epoch begins. A rank that pads is sure to deliver all its own rows."""

    def __init__(self, pad: bool) -> None:
        self._pad = pad

    def limit(self, own: int, final: bool, wanted: int) -> tuple[int, bool]:
        return own if self._pad else 0, False


class Counted(Alone):
    """The limit is known from a count of every rank's rows."""

    is_saved = True

    def __init__(self, rows: int, pad: bool) -> None:
        self.rows, self._pad = rows, pad

    def unsettled(self) -> Agreement:
        return Unsettled(self._pad)

    def limit(self, own: int, final: bool, wanted: int) -> tuple[int, bool]:
        if (own > self.rows) if self._pad else (final and own < self.rows):
            raise RuntimeError(
                "This rank's rows differ from those that were counted. A map or filter must "
                "draw its randomness from `rng`, or the ranks need a process group."
            )
        return self.rows, not self._pad or final
