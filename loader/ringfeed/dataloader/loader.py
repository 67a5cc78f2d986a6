"""`DataLoader`, and `patch_torch`, which gives torch's own class the same iterators."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import torch
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter, _SingleProcessDataLoaderIter

from ..frameworks.detect import Host, detect
from ..frameworks.lightning import unloaded_state
from ..report import batches_text, loader_text
from ..report.stats import Setup, Stats, stats_of
from ..runtime import system
from ..runtime.ranks import process_group, rank_cores
from ..workers.pool import Counters
from .iterator import InProcessIterator, WorkersIterator
from .resuming import Recorder, own_state

_Batch = TypeVar("_Batch", covariant=True)
_MOST_VERDICTS = 10

# While this is a dict, loaders with one description share their counters, and are listed in it.
watched: dict[str, tuple[Counters, Setup]] | None = None


class DataLoader(torch.utils.data.DataLoader[_Batch]):
    """`torch.utils.data.DataLoader`, with the same arguments and the same batches, bit for bit.

    Batches are collated in shared memory, a dead worker is replaced, and an epoch can be resumed.
    With `device=`, every tensor of a batch is delivered there.

    >>> [batch.tolist() for batch in DataLoader(range(5), batch_size=2, num_workers=1)]
    [[0, 1], [2, 3], [4]]
    """

    _recorder: Recorder | None = None
    _loaded: dict[str, Any] | None = None
    _epoch = 0  # Lightning's number for the newest iterator's epoch

    def __init__(self, *arguments: Any, device: Any = None, **options: Any) -> None:
        self._device = None if device is None else torch.device(device)
        super().__init__(*arguments, **options)
        if device is not None:  # frameworks build a loader again from its public attributes
            self.device = self._device

    def __iter__(self) -> Iterator[_Batch]:  # type: ignore[override]
        if not isinstance(self._iterator, WorkersIterator):
            return super().__iter__()
        self._iterator.begin(self, self._new_recorder())
        return self._iterator

    def _get_iterator(self) -> Any:
        return _iterator_of(self, self._new_recorder(), self._device)

    def _new_recorder(self) -> Recorder:
        if (fit := _host_of(self).fit_loop) is not None:
            self._follow(fit)
        loaded, self._loaded = self._loaded, None
        self._recorder = Recorder(self, loaded)
        return self._recorder

    def _follow(self, fit: Any) -> None:
        """Lightning starts a resumed loader before it names the epoch, and may load no state."""
        if self._loaded is None and self._recorder is None and (state := unloaded_state(self, fit)):
            self.load_state_dict(state)
        self._epoch = (self._loaded or {}).get("epoch", fit.epoch_progress.current.processed)
        if self._loaded is not None:
            for sampler in (self.sampler, getattr(self.batch_sampler, "sampler", None)):
                if callable(set_epoch := getattr(sampler, "set_epoch", None)):
                    set_epoch(self._epoch)

    def state_dict(self) -> Any:
        """The position after the last batch of the newest iterator. It never raises."""
        if self._loaded is not None:
            return self._loaded
        recorder = self._recorder or Recorder(self, None)
        position, has_ended = recorder.recent[-1], recorder.has_ended or self._recorder is None
        host = _host_of(self)
        if (fit := host.fit_loop) is not None:
            # Lightning may hold batches that it hasn't trained on, and may end an epoch early.
            progress = fit.epoch_loop.batch_progress
            trained, is_in_step = progress.current.processed, progress.current.ready
            position = next((one for one in recorder.recent if one.batches == trained), position)
            is_last = progress.is_last_batch or trained >= fit.trainer.num_training_batches
            has_ended = self._recorder is None or (is_last and is_in_step == trained)
        rank, world_size = _rank()
        state = recorder.state(position, has_ended=has_ended)
        state |= {"rank": rank, "world_size": world_size}
        if fit is not None:  # only rank 0's checkpoint is kept
            state["epoch"] = self._epoch + (has_ended and self._recorder is not None)
            with suppress(Exception):
                return host.checkpointed(state) or state
        return state

    def load_state_dict(self, state: Any) -> None:
        """Make the next iterator give the samples that were left, in the order that they had."""
        self._loaded = own_state(state, _rank()[0])

    def stats(self) -> Stats:
        """What this loader has done so far. Print it to see what limits it."""
        return stats_of(*_account_of(self))

    def __repr__(self) -> str:
        length = None
        if not isinstance(self.dataset, torch.utils.data.IterableDataset):
            with suppress(Exception):  # a sampler may have no length
                length = batches_text(len(self))
        size = getattr(self.batch_sampler, "batch_size", None)
        names = type(self).__name__, type(self.dataset).__name__
        return loader_text(*names, size, self.num_workers, length, _rank())


def patch_torch() -> None:
    """Give every torch DataLoader in this process ringfeed's workers and rings.

    That includes subclasses, and those that frameworks build. One that defines torch's private
    `_get_iterator` keeps its own.
    """
    torch.utils.data.DataLoader._get_iterator = patched_iterator  # type: ignore[method-assign,assignment]


def patched_iterator(loader: Any) -> Any:
    """`DataLoader._get_iterator`, once patched. It gives torch's iterators where ours won't do."""
    # A subclass that wraps this method may rely on anything in them.
    is_wrapped = sum("_get_iterator" in vars(kind) for kind in type(loader).__mro__) > 1
    if not is_wrapped and system.AVAILABLE and _starts_processes(loader):
        return _iterator_of(loader)
    if not loader.num_workers:
        return _SingleProcessDataLoaderIter(loader)
    loader.check_worker_number_rationality()
    return _MultiProcessingDataLoaderIter(loader)


def print_verdicts() -> None:
    """Write what limited each watched loader to standard error, the longest waited for first."""
    found = [(name, stats_of(*account)) for name, account in (watched or {}).items()]
    found.sort(key=lambda pair: -pair[1].waited_seconds)
    lines = [
        f"ringfeed: {name} gave {batches_text(stats.batches)}. {stats.verdict}\n"
        for name, stats in found
        if stats.batches
    ]
    if len(lines) > _MOST_VERDICTS:
        lines[_MOST_VERDICTS:] = [f"ringfeed: and {len(lines) - _MOST_VERDICTS:,} more.\n"]
    with suppress(AttributeError, OSError, ValueError):  # the program may have closed the stream
        sys.stderr.write("".join(lines))  # in one write, as ranks share it


def _iterator_of(loader: Any, recorder: Recorder | None = None, device: Any = None) -> Any:
    counters, _ = _account_of(loader)
    if not loader.num_workers:
        return InProcessIterator(loader, counters, recorder, device)
    if not system.AVAILABLE:
        raise OSError("ringfeed's workers need Linux. Pass num_workers=0.")
    if not _starts_processes(loader):
        raise ValueError("ringfeed's workers are processes. Leave out multiprocessing_context=.")
    loader.check_worker_number_rationality()
    return WorkersIterator(loader, counters, recorder, device)


def _starts_processes(loader: Any) -> bool:
    """MONAI has a `multiprocessing` context whose workers are threads."""
    kind = (loader.multiprocessing_context or torch.multiprocessing).Process
    return isinstance(kind, type) and issubclass(kind, BaseProcess)


def _host_of(loader: Any) -> Host:
    try:
        return detect(loader)
    except ImportError:  # a framework that is too old is taken for a plain loop
        return Host()


def _account_of(loader: Any) -> tuple[Counters, Setup]:
    """A loader's counters, and what its verdict depends on."""
    if "_ringfeed_account" not in vars(loader):
        setup = Setup(
            cores=rank_cores(ask_others=False),
            in_order=getattr(loader, "in_order", False),  # an old torch can't be advised to drop it
            endless=True,  # it has no steps_per_epoch
            restarts_workers=not loader.persistent_workers,
        )
        account = Counters(), setup
        if watched is not None:
            account = watched.setdefault(_description(loader), account)
        vars(loader)["_ringfeed_account"] = account
    found: tuple[Counters, Setup] = vars(loader)["_ringfeed_account"]
    return found


def _description(loader: Any) -> str:
    """Words that tell a program's loaders apart, and that fit one which is made again."""
    parts = [type(loader.dataset).__name__]
    if not isinstance(loader.dataset, torch.utils.data.IterableDataset):  # whose length may be dear
        with suppress(Exception):
            parts[0] += f" of {len(loader.dataset):,}"
    if size := getattr(loader.batch_sampler, "batch_size", None):
        parts.append(f"batch_size={size}")
    rank, world_size = _rank()
    place = f" on rank {rank}" if world_size > 1 else ""
    return f"{type(loader).__name__}({', '.join(parts)}, num_workers={loader.num_workers}){place}"


def _rank() -> tuple[int, int]:
    dist = process_group()
    return (dist.get_rank(), dist.get_world_size()) if dist else (0, 1)
