"""A DataLoader's place in its epoch: recording it, saving it, and going on from it.

A sampler that has `state_dict` is asked. Any other is run again, under the generators that it drew
from the first time, and its first items are passed over. A digest of those items proves that it
gave the same order.
"""

import base64
import random
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch

VERSION = 1
KIND = "ringfeed.DataLoader"
_KEPT_POSITIONS = 3  # Lightning may hold one batch in its step, and one that it has read ahead
_GLOBAL = ("torch", "python", "numpy")


class Unsaved(NamedTuple):
    """Stands for a state that its owner failed to give. Only a resume fails for it."""

    reason: str


def states_of(owners: Sequence[Any]) -> tuple[Any, ...]:
    """A copy of each object's `state_dict()`, or None for one that has no state."""
    states: list[Any] = []
    for owner in owners:
        try:
            has_state = hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict")
            states.append(deepcopy(owner.state_dict()) if has_state else None)
        except Exception as error:
            states.append(Unsaved(f"{type(owner).__name__}.state_dict() raised {error!r}"))
    return tuple(states)


def load_states(owners: Sequence[Any], states: Sequence[Any]) -> None:
    for owner, state in zip(owners, states, strict=True):
        if state is not None:
            owner.load_state_dict(deepcopy(state))


class SamplerPosition(NamedTuple):
    drawn: int = 0
    digest: int = 0  # of the items that were drawn, as far as they are whole numbers
    states: tuple[Any, ...] = (None, None, None)  # of the sampler, batch sampler and iterator
    is_spent: bool = False  # it has ended, and a sampler's own state may have forgotten that


class WorkerPosition(NamedTuple):
    """How far one copy of the Dataset has got."""

    batches: int = 0
    states: tuple[Any, ...] = (None, None)  # of the Dataset and of its iterator
    has_ended: bool = False


class Position(NamedTuple):
    """Where an epoch stands after some batches were delivered."""

    batches: int
    sampler: SamplerPosition  # before the first item whose batch was not delivered
    ahead: tuple[int, ...]  # the later items whose batches were delivered out of order
    workers: tuple[WorkerPosition, ...]
    next_worker: int


class Recorder:
    """Follows one epoch. An iterator draws from its sampler through `draw`."""

    def __init__(self, loader: Any, saved: dict[str, Any] | None) -> None:
        self._samplers = [loader.sampler, loader.batch_sampler]
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        self._named_by_epoch = [
            one
            for one in (sampler, loader.batch_sampler)
            if hasattr(one, "set_epoch") and isinstance(getattr(one, "epoch", None), int)
        ]
        self._own = {
            name: generator
            for name, owner in [("loader", loader), ("sampler", sampler)]
            if isinstance(generator := getattr(owner, "generator", None), torch.Generator)
        }
        self._is_iterable = isinstance(loader.dataset, torch.utils.data.IterableDataset)
        workers = (WorkerPosition(),) * max(loader.num_workers, 1)
        self.recent = deque([Position(0, SamplerPosition(), (), workers, 0)], _KEPT_POSITIONS)
        self.sampler = SamplerPosition()
        is_torchs = type(loader.batch_sampler) is torch.utils.data.BatchSampler
        self._batch_size = loader.batch_sampler.batch_size if is_torchs else 0
        self.seed, self.has_ended, self._has_drawn = 0, False, False
        self._follows_epoch = False  # a state from between two epochs was loaded
        self._generators: list[dict[str, Any]] = []  # what `iter`, then the first draw, drew from
        self._epochs: list[int] = []
        self.saved: dict[str, Any] | None = None  # the unfinished epoch that this one continues
        if saved is not None:
            self._load(saved)

    def _load(self, saved: dict[str, Any]) -> None:
        if saved["has_ended"]:
            for name, state in saved["generators"][0].items():
                self._set_generator(name, state)
            load_states(self._samplers, saved["samplers"][:2])
            self._follows_epoch = saved["batches"] > 0
            return
        workers = tuple(
            WorkerPosition(batches, tuple(states), has_ended)
            for batches, states, has_ended in saved["workers"]
        )
        is_by_worker = self._is_iterable or any(one.states != (None, None) for one in workers)
        if len(workers) != len(self.recent[0].workers):
            if is_by_worker:
                raise ValueError(
                    f"The state holds the places of {len(workers)} copies of the Dataset, so it "
                    "needs the num_workers that it was saved with."
                )
            workers = self.recent[0].workers
        self.sampler = SamplerPosition(
            saved["drawn"], saved["digest"], tuple(saved["samplers"]), saved["is_spent"]
        )
        self._has_drawn = saved["drawn"] > 0
        next_worker = saved["next_worker"] % len(workers)
        self.recent[0] = Position(
            saved["batches"], self.sampler, tuple(saved["ahead"]), workers, next_worker
        )
        self.saved, self.seed = saved, saved["seed"]
        self._generators, self._epochs = list(saved["generators"]), saved["epochs"]

    def starting(self) -> AbstractContextManager[None]:
        """The context in which the epoch's iterators are made."""
        return self._recording() if self.saved is None else self.as_it_began(0)

    def first_draw(self) -> AbstractContextManager[None]:
        """The context of the epoch's first item, at which many samplers draw their order."""
        is_first, self._has_drawn = not self._has_drawn, True
        if not is_first:
            return nullcontext()
        return self.as_it_began(1) if len(self._generators) > 1 else self._recording()

    @contextmanager
    def starting_workers(self, *, persistent: bool) -> Iterator[None]:
        """Undo the draws of a start that the run which saved the state would not have made."""
        kept = self._generator_states()
        yield
        if self.saved is not None or (persistent and self._follows_epoch):
            for name, state in kept.items():
                self._set_generator(name, _encoded(state))

    @contextmanager
    def _recording(self) -> Iterator[None]:
        """Note the generators that the block draws from, as they were before it."""
        if not self._generators:
            self._epochs = [sampler.epoch for sampler in self._named_by_epoch]
        before = self._generator_states()
        yield
        after = self._generator_states()
        self._generators.append(
            {name: _encoded(state) for name, state in before.items() if state != after[name]}
        )

    def begun(self, items: Iterator[Any], seed: int) -> None:
        self.seed = seed
        self.sampler = SamplerPosition(states=states_of([*self._samplers, items]))
        self.recent[0] = self.recent[0]._replace(sampler=self.sampler)

    @contextmanager
    def as_it_began(self, phase: int) -> Iterator[None]:
        """Give the block the generators that the saved epoch had at `iter`, or at its first draw.

        The global generators are put back afterwards.
        """
        kept = self._generator_states()
        for name, state in self._generators[phase].items() if phase < len(self._generators) else ():
            self._set_generator(name, state)
        try:
            yield
        finally:
            for name in _GLOBAL:
                self._set_generator(name, _encoded(kept[name]))

    def restore_samplers(self) -> None:
        for sampler, epoch in zip(self._named_by_epoch, self._epochs, strict=False):
            sampler.set_epoch(epoch)
        load_states(self._samplers, self.sampler.states[:2])

    def pass_over(self, items: Iterator[Any]) -> None:
        """Bring a new iterator of the sampler to the saved position."""
        drawn, digest, states, _ = self.sampler
        load_states([items], states[2:])
        if states != (None, None, None) or self._is_iterable:
            return
        found = SamplerPosition()
        with self.as_it_began(1):
            for item in map(next, repeat(items, drawn)):  # `iter(items)` may begin again
                found = SamplerPosition(found.drawn + 1, _digest(found.digest, item))
        if found.drawn != drawn or digest not in (None, found.digest):
            raise RuntimeError(
                "The sampler doesn't give the order that it gave when the state was saved, so "
                "going on would lose or repeat samples. Use the same Dataset, sampler, batch size "
                "and number of ranks, or give the sampler state_dict and load_state_dict."
            )
        self.sampler = self.sampler._replace(digest=found.digest)

    def draw(self, items: Iterator[Any]) -> Any:
        drawn, digest, states, is_spent = self.sampler
        if is_spent and self.saved is not None and states != (None, None, None):
            raise StopIteration
        with self.first_draw():
            item = next(items)
        if states != (None, None, None):
            states = states_of([*self._samplers, items])
        is_spent = self._batch_size > 0 and len(item) < self._batch_size
        self.sampler = SamplerPosition(drawn + 1, _digest(digest or 0, item), states, is_spent)
        return item

    def state(self, position: Position, *, has_ended: bool) -> dict[str, Any]:
        """A position as plain data, but for what the user's own `state_dict` methods gave."""
        drawn, digest, samplers, is_spent = position.sampler
        generators, workers = self._generators, position.workers
        if has_ended:  # the next epoch needs only what the loader's own objects have come to
            now = self._generator_states()
            generators = [{name: _encoded(now[name]) for name in self._own}]
            samplers, workers = states_of([*self._samplers, None]), ()
        states = [*samplers, *(state for worker in workers for state in worker.states)]
        failed = next((state.reason for state in states if isinstance(state, Unsaved)), None)
        if failed:
            return {"kind": KIND, "version": VERSION, "failed": failed}
        return {
            "kind": KIND,
            "version": VERSION,
            "has_ended": has_ended,
            "batches": position.batches,
            "drawn": drawn,
            "digest": digest,
            "is_spent": is_spent,
            "ahead": list(position.ahead),
            "samplers": list(samplers),
            "epochs": list(self._epochs),
            "generators": list(generators),
            "seed": self.seed,
            "workers": [[one.batches, list(one.states), one.has_ended] for one in workers],
            "next_worker": position.next_worker,
        }

    def _generator_states(self) -> dict[str, Any]:
        """Each state as bytes, with whatever else it holds."""
        version, words, gauss = random.getstate()
        _, keys, *rest = np.random.get_state()
        return {
            "python": (np.array(words, np.uint32).tobytes(), version, gauss),
            "numpy": (np.asarray(keys).tobytes(), *rest),
            "torch": (torch.get_rng_state().numpy().tobytes(),),
            **{name: (own.get_state().numpy().tobytes(),) for name, own in self._own.items()},
        }

    def _set_generator(self, name: str, state: Sequence[Any]) -> None:
        text, *rest = state
        data = bytearray(zlib.decompress(base64.b64decode(text)))
        if name == "python":
            version, gauss = rest
            random.setstate((version, tuple(np.frombuffer(data, np.uint32).tolist()), gauss))
        elif name == "numpy":
            place, has_gauss, gauss = rest
            keys = np.frombuffer(data, np.uint32)
            np.random.set_state(("MT19937", keys, place, has_gauss, gauss))
        elif name == "torch" or name in self._own:
            generator = self._own.get(name, torch.default_generator)
            generator.set_state(torch.frombuffer(data, dtype=torch.uint8))


def _encoded(state: Sequence[Any]) -> list[Any]:
    data, *rest = state
    return [base64.b64encode(zlib.compress(data, 1)).decode(), *rest]


def _digest(digest: int, item: Any) -> int:
    """Add an index or a list of them to a digest. Items of other types can't be compared."""
    indices = item if type(item) is list else [item]
    if not indices or not isinstance(indices[0], int | np.integer):
        return digest
    try:
        return zlib.crc32(np.array(indices, np.int64).tobytes(), digest)
    except (TypeError, ValueError, OverflowError):
        return digest


def own_state(loaded: Any, rank: int) -> dict[str, Any]:
    """Check what a user loads, and pick a rank's state if it is a list of all ranks' states."""
    states = loaded if isinstance(loaded, list) else [loaded]
    if not states or not all(isinstance(one, dict) and one.get("kind") == KIND for one in states):
        raise ValueError("This is not a state from ringfeed.DataLoader.state_dict().")
    state: dict[str, Any] = states[rank % len(states)]
    if state["version"] > VERSION:
        raise ValueError(
            f"The state has format version {state['version']}, and this ringfeed reads up to "
            f"version {VERSION}. Upgrade ringfeed."
        )
    if "failed" in state:
        raise ValueError(f"The state has no position, because {state['failed']}.")
    if state["rank"] != rank and len(states) == 1:  # as when only rank 0 saves a checkpoint
        return state | {"digest": None}
    return state
