"""All the streams of a process share one read-ahead, and read the same whatever their share."""

import random
import weakref
from concurrent.futures import Future
from contextlib import ExitStack, closing

import numpy as np
import pytest

from ringfeed_readers.io import fetch
from ringfeed_readers.io.fetch import Fetcher, RemoteStream

MIB = 1 << 20
DATA = np.random.default_rng(0).integers(0, 256, 40 * MIB, np.uint8)


class Counted(Fetcher):
    """An object in memory, which knows the requests that a stream still holds."""

    def __init__(self):
        super().__init__("a", len(DATA), lambda start, stop: DATA[start:stop], lambda: None)
        self.requests = []

    def request(self, start, stop, receive):
        request = Future()  # done at once, so that no thread holds it
        request.set_result(self._run(start, stop, receive))
        self.requests.append((weakref.ref(request), stop - start))
        return request

    def held(self):
        return sum(size for reference, size in self.requests if reference())


@pytest.mark.parametrize("streams", [1, 9, 100])
def test_streams_share_one_budget(streams):
    """They open one by one, so the early ones have taken more than their final share."""
    rng, ranges, places, most = random.Random(streams), Counted(), {}, 0
    with ExitStack() as stack:
        for _ in range(streams):
            opened = stack.enter_context(closing(RemoteStream(ranges, 0, None)))
            places[opened] = 0
            for one in [opened] * 40 + rng.choices(list(places), k=10):
                buffer = np.empty(rng.randrange(1, 400_000), np.uint8)
                count, at = one.readinto(buffer), places[one]
                assert count and np.array_equal(buffer[:count], DATA[at : at + count])
                places[one] += count
            most = max(most, ranges.held())
    assert 8 * MIB < most < fetch._READ_AHEAD_BYTES + 4 * MIB


@pytest.mark.parametrize("budget", [1, MIB, 48 * MIB])
@pytest.mark.parametrize(("stop", "first"), [(None, 1), (30 * MIB, 8)])
def test_reads_end_at_the_same_places_under_any_budget(monkeypatch, budget, stop, first):
    """Saved states hold chunks that ended where a read did."""
    monkeypatch.setattr(fetch, "_READ_AHEAD_BYTES", budget)
    with closing(RemoteStream(Counted(), 5, stop)) as opened:
        counts = [opened.readinto(bytearray(9 * MIB)) for _ in range(4)]
    assert counts == [first * MIB, 2 * MIB, 2 * MIB, 2 * MIB]
