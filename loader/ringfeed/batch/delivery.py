"""Turning leased blocks into the user's batches, in the training process.

On the CPU a batch is a view of its block, unless the user keeps too many. To a CUDA device it goes
in one copy, straight from a pinned ring.
"""

import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch

from .._gather import unpack
from ..runtime.allocator import Fields, arrays_in
from ..runtime.blocks import Lease, Ledger, as_batch, joined, schema_from_key
from ..runtime.dtypes import BFLOAT16, Array, BFloat16
from ..runtime.ring import RingBlock, Segment
from .builders import BatchBlock, BatchBuilder

Unload: TypeAlias = Callable[[BatchBlock], Iterator[Any]]  # a block's batches, one for each cut

_MAX_IN_FLIGHT = 8
_PORTABLE = 1  # cudaHostRegisterPortable


class Unloader:
    """Makes a block's batches on the CPU, and moves them to a `device` other than CUDA."""

    def __init__(
        self,
        ledger: Ledger,
        builder: BatchBuilder,
        device: torch.device | None = None,
        *,
        always_copy: bool = False,
    ) -> None:
        self._ledger, self._builder = ledger, builder
        self._device, self._always_copy = device, always_copy

    def __call__(self, block: BatchBlock) -> Iterator[Any]:
        copy = self._always_copy or not self._ledger.lend(block.block)
        if isinstance(block.content, bytes):
            return _record_batches(block, block.content, copy)
        batches = _tensors(block, block.content, copy)
        if self._device is not None:
            batches = map(self._moved, batches)
        return map(self._builder.finish, batches, repeat(block.skeleton))

    def _moved(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {k: v if isinstance(v, list) else v.to(self._device) for k, v in batch.items()}


def _record_batches(block: BatchBlock, key: bytes, copy: bool) -> Iterator[Any]:
    lease: Lease = block.block
    schema, first = schema_from_key(key).schema, block.first_row
    whole = as_batch(unpack(lease, lease.address, lease.size), schema)
    for start, stop in block.cuts.bounds():
        batch = whole if first is None else whole.slice(start - first, stop - start)
        yield joined([batch], schema) if copy else batch


def _tensors(block: BatchBlock, fields: Fields, copy: bool) -> Iterator[Any]:
    arrays, first = arrays_in(np.asarray(block.block), fields), block.first_row
    if first is None:
        return iter([{name: _whole(array, copy) for name, array in arrays.items()}])
    rows = [slice(start - first, stop - first) for start, stop in block.cuts.bounds()]
    columns = [_sliced(array, rows, copy) for array in arrays.values()]
    return (dict(zip(arrays, batch, strict=True)) for batch in zip(*columns, strict=True))


def _whole(array: Array | list[Any], copy: bool) -> Any:
    """A tensor gets a storage of its own, so saving or sending it takes no other along."""
    if isinstance(array, list):
        return array
    tensor = torch.from_numpy(array.copy() if copy else array)
    return tensor.view(torch.bfloat16) if type(array) is BFloat16 else tensor


def _sliced(array: Array | list[Any], rows: list[slice], copy: bool) -> Iterator[Any]:
    is_plain = type(array) is np.ndarray and not copy
    convert = torch.from_numpy if is_plain else partial(_whole, copy=copy)
    return map(convert, map(array.__getitem__, rows))


class Event(Protocol):
    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class Device(Protocol):
    """All that a `Sender` asks of a GPU."""

    def register(self, address: int, size: int) -> str | None:
        """Pin host memory. Return CUDA's words for a failure, or None."""

    def unregister(self, address: int) -> None: ...

    def stage(self, host: torch.Tensor) -> torch.Tensor:
        """Return a copy in pinned memory."""

    def copy(self, host: torch.Tensor) -> tuple[torch.Tensor, Event]:
        """Begin a copy on a side stream. `host` must stay as it is until the event."""

    def hand_over(self, data: torch.Tensor, event: Event) -> None:
        """Make a copy safe to use, and to drop, on the caller's stream."""


class Cuda:
    def __init__(self, device: torch.device) -> None:
        if not torch.cuda.is_available():
            raise RuntimeError(f"device={str(device)!r} needs a GPU, but PyTorch finds none.")
        index = torch.cuda.current_device() if device.index is None else device.index
        self._device = torch.device("cuda", index)
        self._stream = torch.cuda.Stream(self._device)

    def register(self, address: int, size: int) -> str | None:
        return self._call(torch.cuda.cudart().cudaHostRegister, address, size, _PORTABLE)

    def unregister(self, address: int) -> None:
        self._call(torch.cuda.cudart().cudaHostUnregister, address)

    def _call(self, function: Callable[..., Any], *arguments: int) -> str | None:
        with torch.cuda.device(self._device):
            code = function(*arguments)
            if int(code) == 0:
                return None
            with suppress(RuntimeError):  # the next kernel reports the failure, which clears it
                torch.ones(1, device=self._device)
        return f"CUDA error {int(code)}: {torch.cuda.cudart().cudaGetErrorString(code)}"

    def stage(self, host: torch.Tensor) -> torch.Tensor:
        with torch.cuda.device(self._device):
            return torch.empty_like(host, pin_memory=True).copy_(host)

    def copy(self, host: torch.Tensor) -> tuple[torch.Tensor, Event]:
        # Without the guard, leaving the stream would open a context on the thread's own device.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            return host.to(self._device, non_blocking=True), self._stream.record_event()

    def hand_over(self, data: torch.Tensor, event: Any) -> None:
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(event)
        data.record_stream(stream)


def open_device(device: torch.device) -> Device:
    return Cuda(device)


class _SentBatch(NamedTuple):
    data: torch.Tensor
    event: Event
    fields: Fields
    skeleton: bytes | None


class _CopyInFlight(NamedTuple):
    event: Event
    host: torch.Tensor


class Sender:
    """Sends blocks to a GPU. Calling it begins a block's copy, and `receive` makes the batch.

    PyTorch doesn't guard memory that we pin, so each block's lease is held until its copy is done.
    """

    def __init__(self, device: Device, ledger: Ledger, builder: BatchBuilder) -> None:
        self._device, self._arena, self._builder = device, ledger.arena, builder
        self._registered: dict[int, Segment] = {}  # by place. Holding a segment keeps it mapped
        self._in_flight: deque[_CopyInFlight] = deque()
        self._can_register = True

    def __call__(self, block: BatchBlock) -> Iterator[_SentBatch]:
        assert not isinstance(block.content, bytes) and block.first_row is None
        self._release(_MAX_IN_FLIGHT - 1)
        host = torch.from_numpy(np.asarray(block.block))
        if not self._pin(block.block):
            host = self._device.stage(host)
        data, event = self._device.copy(host)
        self._in_flight.append(_CopyInFlight(event, host))
        yield _SentBatch(data, event, block.content, block.skeleton)

    def receive(self, sent: _SentBatch) -> Any:
        """Return the batch, with its tensors ready for the caller's stream."""
        self._device.hand_over(sent.data, sent.event)
        tensors = {
            name: field if isinstance(field, list) else _tensor_in(sent.data, *field)
            for name, field in sent.fields.items()
        }
        return self._builder.finish(tensors, sent.skeleton)

    def close(self) -> None:
        self._release(0)
        while self._registered:
            _, segment = self._registered.popitem()
            self._device.unregister(segment.address)

    def _release(self, most: int) -> None:
        """Let go of the blocks whose copies are done, and wait until at most `most` are left."""
        copies = self._in_flight
        while copies and (len(copies) > most or copies[0].event.query()):
            copies[0].event.synchronize()
            copies.popleft()

    def _pin(self, lease: Lease) -> bool:
        """Pin a block's segment if that is worth doing, and return whether it is pinned."""
        if self._arena is None or not isinstance(lease.block, RingBlock):
            return False  # in-process, there is no ring to pin once and for all
        place, segment = lease.block.segment, lease.segment
        is_alive = self._arena.is_mapped(place)  # a dead worker's last blocks aren't worth pinning
        if place not in self._registered and self._can_register and is_alive:
            self._unpin_retired()
            failure = self._device.register(segment.address, len(segment.data))
            if failure is None:
                self._registered[place] = segment
            else:
                self._can_register = False
                warnings.warn(
                    f"The rings can't be pinned ({failure}), so batches take an extra copy on "
                    "their way to the GPU.",
                    RuntimeWarning,
                    stacklevel=2,
                )
        return place in self._registered

    def _unpin_retired(self) -> None:
        """Unpin the segments of dead workers, which are never filled again."""
        assert self._arena is not None
        for place in [place for place in self._registered if not self._arena.is_mapped(place)]:
            self._release(0)
            self._device.unregister(self._registered[place].address)
            del self._registered[place]


def _tensor_in(data: torch.Tensor, dtype: str, shape: tuple[int, ...], place: int) -> Any:
    """Share `data`'s storage. As views, autograd would take a write to one for a write to all."""
    kind = torch.bfloat16 if dtype == BFLOAT16.name else getattr(torch, np.dtype(dtype).name)
    tensor: Any = torch.empty(0, dtype=kind, device=data.device)
    return tensor.set_(data.untyped_storage(), place // kind.itemsize, shape)
