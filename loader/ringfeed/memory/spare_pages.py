"""When rings give back their spare pages: those that are resident, but under no block.

A fresh page costs a fault, and a whole window is freed only to be filled again. So spare pages stay
for as long as the pool could use them all. But a ring serves one worker, and the load moves between
workers, so each ring would come to keep a peak of its own. Hence one rule: the rings hold no more
than was once in use together, plus an allowance for each worker.

A worker's *surplus* is its spare bytes less that allowance, and may be negative.
"""

from collections import deque
from collections.abc import Sequence

from .ring import Ring

_ALLOWANCE_BYTES = 32 << 20  # what two tasks fill, unless their blocks are larger
_LEAST_POOL_ALLOWANCE_BYTES = 128 << 20  # among few workers, the load swings by more
_WORTH_A_MESSAGE_BYTES = 4 << 20


class SparePages:
    """A worker's side. It must not be given a ring that may be pinned for a GPU."""

    def __init__(self, rings: Sequence[Ring]) -> None:
        self._rings = rings

    @property
    def surplus(self) -> int:
        allowance = max(_ALLOWANCE_BYTES, *(2 * ring.largest_block for ring in self._rings))
        return sum(ring.spare_bytes for ring in self._rings) - allowance

    def give_back(self, size: int) -> None:
        """Less, if tasks have drawn on the surplus since that much was asked for."""
        kept = max(0, self.surplus - size)
        for ring in sorted(self._rings, key=lambda ring: ring.spare_bytes, reverse=True):
            ring.give_back(self.surplus - kept)


class Account:
    """The training process's reckoning of one worker's surplus, once that has heard all the news.

    A worker states its surplus with each result. By then, more has been freed or asked back.
    """

    def __init__(self) -> None:
        self.surplus = 0
        self.owed = 0  # bytes that the worker is yet to be asked for
        self._changes = 0  # their sum, ever
        self._changes_by_task: deque[int] = deque()  # as each unanswered task was sent

    def add(self, size: int) -> None:
        self.surplus += size
        self._changes += size

    def ask_back(self, size: int) -> None:
        self.owed += size
        self.add(-size)

    def note_task(self) -> None:
        self._changes_by_task.append(self._changes)

    def note_result(self, surplus: int) -> None:
        self.surplus = surplus + self._changes - self._changes_by_task.popleft()


def ask_back_excess(accounts: Sequence[Account], room: int) -> None:
    """Bring the surpluses within `room`, at the expense of the largest."""
    room += max(0, _LEAST_POOL_ALLOWANCE_BYTES - len(accounts) * _ALLOWANCE_BYTES)
    excess = sum(account.surplus for account in accounts) - room
    if excess < _WORTH_A_MESSAGE_BYTES:
        return
    for account in sorted(accounts, key=lambda account: account.surplus, reverse=True):
        size = min(excess, account.surplus)
        if size <= 0:
            return
        account.ask_back(size)
        excess -= size
