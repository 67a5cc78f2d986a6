"""Fetching a Dataset's samples and collating them, with the results that DataLoader gives."""

import dataclasses
import math
import random
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from ..errors import add_note
from ..order.rules import derive
from ..runtime.dtypes import BFLOAT16, TENSOR_DTYPES, Array, Unwritten, is_dense, is_tensor

IN_PLACE_BYTES = 512 << 10  # a smaller stack of samples is quicker to copy than to plan for
_IN_PLACE_TORCH_TYPES = {f"torch.{name}" for name in (*map(str, TENSOR_DTYPES), BFLOAT16.name)}
NUMBER_TYPES = {int: np.int64, float: np.float64}
_SEARCHED_DEPTH = 8  # of attributes and items, in which a Dataset's generators are looked for
_SEARCHED_ITEMS = 256  # a larger container holds the data, and is not searched


def become_dataset_worker(dataset: Any, number: int, workers: int, seed: int) -> None:
    """Make this process look, to torch and to a Dataset, like one of DataLoader's workers."""
    import torch
    from torch.utils.data._utils import worker

    torch.set_num_threads(1)  # a fork would hang in the OpenMP threads that it no longer has
    worker._worker_info = worker.WorkerInfo(
        id=number, num_workers=workers, seed=seed, dataset=dataset
    )
    # In a worker, collate functions build their results in /dev/shm, which a ring makes needless.
    torch.UntypedStorage._new_shared = classmethod(  # type: ignore[assignment,method-assign]
        lambda kind, size, *, device="cpu": kind(size, device=device)
    )


def innermost(dataset: Any) -> Any:
    """The Dataset beneath any plain `Subset`s."""
    import torch

    while type(dataset) is torch.utils.data.Subset:
        dataset = dataset.dataset
    return dataset


def has_plain_tensors(dataset: Any) -> bool:
    """Whether it is a `TensorDataset`, or a `Subset` of one, whose tensors a block can hold."""
    import torch

    def is_plain(tensor: Any) -> bool:
        if type(tensor) is not torch.Tensor or tensor.requires_grad:
            return False
        return tensor.is_cpu and is_dense(tensor) and str(tensor.dtype) in _IN_PLACE_TORCH_TYPES

    inner = innermost(dataset)
    return type(inner) is torch.utils.data.TensorDataset and all(map(is_plain, inner.tensors))


def is_stored(dataset: Any) -> bool:
    """Whether the samples are already in memory, and fetching one runs none of the user's code."""
    import torch

    is_sequence = type(innermost(dataset)) in (list, tuple, np.ndarray, torch.Tensor)
    return is_sequence or has_plain_tensors(dataset)


def fetch_samples(dataset: Any, indices: Any) -> Any:
    """A map-style Dataset's samples. An exception gains a note with the index that raised it."""
    # A Subset's own `__getitems__` only loops, and would hide which sample failed.
    fetch_together = getattr(innermost(dataset), "__getitems__", None) and dataset.__getitems__
    samples, index = [], indices
    try:
        if fetch_together:
            return fetch_together(indices)
        for index in indices:
            samples.append(dataset[index])
    except Exception as error:
        note_index(error, dataset, index)
        raise
    return samples


def note_index(error: Exception, dataset: Any, index: Any) -> None:
    add_note(error, f"It was raised by {type(dataset).__name__} at index {index!r:.200}.")


def index_tensors(dataset: Any, indices: Any, *, in_place: bool) -> list[Any] | None:
    """The default batch of a plain `TensorDataset`, or of a `Subset` of one, with no samples made.

    Returns None for any other Dataset, and for any index that could be an error.
    """
    import torch

    if not has_plain_tensors(dataset) or type(indices) is not list:
        return None
    inner = innermost(dataset)
    tensors = inner.tensors
    try:
        while dataset is not inner:
            indices, dataset = [dataset.indices[index] for index in indices], dataset.dataset
    except Exception:
        return None
    if set(map(type, indices)) != {int}:
        return None
    if min(indices) < 0 or max(indices) >= min(map(len, tensors), default=0):
        return None
    rows, batch = torch.from_numpy(np.array(indices, np.int64)), []
    for tensor in tensors:
        select = partial(torch.index_select, tensor, 0, rows)
        shape = len(indices), *tensor.shape[1:]
        batch.append((in_place and _unwritten(tensor, shape, select)) or select())
    return batch


def held_generators(holder: Any) -> list[Any]:
    """The random generators that a Dataset or a function holds, in an order that doesn't vary."""
    import torch

    kinds = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
    found, seen, level = [], {id(torch.default_generator)}, [holder]
    for _ in range(_SEARCHED_DEPTH):
        level = list({id(value): value for value in level if id(value) not in seen}.values())
        seen.update(map(id, level))
        found += [value for value in level if isinstance(value, kinds)]
        level = [member for value in level for member in _members(value)]
    return found


def _members(value: Any) -> Iterator[Any]:
    if type(value) in (list, tuple, dict, OrderedDict):
        if len(value) <= _SEARCHED_ITEMS:
            yield from value.values() if isinstance(value, dict) else value
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif dataclasses.is_dataclass(type(value)):  # it may have slots
        yield from (getattr(value, field.name, None) for field in dataclasses.fields(value))
    elif not isinstance(value, type | ModuleType | FunctionType):
        yield from getattr(value, "__dict__", {}).values()


def seed_generators(generators: list[Any], seed: int) -> None:
    for number, generator in enumerate(generators):
        own = derive(seed, "held", number)
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own).state
        elif isinstance(generator, random.Random | np.random.RandomState):
            generator.seed(own >> 32)
        else:
            generator.manual_seed(own)


class DefaultCollate:
    """torch's `default_collate`, but large samples are stacked straight into the batch's block.

    Such a stack is `Unwritten` until then, so only containers that run none of the user's code
    may hold it. All other samples are left to torch, as are large ones without `in_place`.
    """

    def __init__(self, *, in_place: bool) -> None:
        from torch.utils.data._utils import collate

        self.in_place = in_place
        # A worker's torch lacks the handlers that the user has registered in this process.
        self.added = {
            kind: handler
            for kind, handler in collate.default_collate_fn_map.items()
            if getattr(handler, "__module__", None) != collate.__name__
        }

    @property
    def is_plain(self) -> bool:
        """Whether the user has added no handler, and no mode such as a default device."""
        import torch

        return not (self.added or torch.overrides.has_torch_function_unary(0))

    def __call__(self, samples: Any) -> Any:
        import torch

        is_users = self.added and isinstance(samples[0], tuple(self.added))
        # A default device overrides torch's functions, but not NumPy's.
        is_overridden = torch.overrides.has_torch_function_unary(samples[0])
        collated = None if is_users or is_overridden else self._collate_plain(samples)
        if collated is not None and (self.in_place or type(collated) is not Unwritten):
            return collated
        torchs = torch.utils.data._utils.collate
        handlers = torchs.default_collate_fn_map
        return torchs.collate(
            samples, collate_fn_map=handlers | self.added if self.added else handlers
        )

    def _collate_plain(self, samples: Any) -> Any:
        """Collate plain containers, numbers, arrays and tensors, and return None for the rest."""
        first, kind = samples[0], type(samples[0])
        if kind in (dict, OrderedDict):
            return kind((key, self([sample[key] for sample in samples])) for key in first)
        is_named_tuple = kind.__base__ is tuple and hasattr(kind, "_fields")
        if (is_named_tuple or kind in (list, tuple)) and len(set(map(len, samples))) == 1:
            members = map(self, zip(*samples, strict=True))
            return kind(*members) if is_named_tuple else list(members)
        if kind in NUMBER_TYPES:
            return _stack_numbers(samples)
        if isinstance(first, np.ndarray):
            return _stack_arrays(samples)
        return _stack_tensors(samples) if is_tensor(first) else None


def _stack_numbers(samples: Any) -> Any:
    """Return None unless the samples are Python's numbers, of one type, that a tensor can hold."""
    import torch

    kind, *others = set(map(type, samples))
    try:
        return None if others else torch.from_numpy(np.array(samples, NUMBER_TYPES[kind]))
    except OverflowError:
        return None


def _stack_tensors(samples: Any) -> Any:
    """Return None unless the samples are plain tensors that are alike."""
    import torch

    first = samples[0]
    if set(map(type, samples)) != {torch.Tensor} or not (is_dense(first) and first.is_cpu):
        return None
    if len(samples) * first.nbytes < IN_PLACE_BYTES:
        stacked = torch.stack(samples)
        return stacked if stacked.dtype is first.dtype else None
    if len(set(map(attrgetter("dtype"), samples))) > 1:  # `stack` itself refuses other shapes
        return None
    return _unwritten(first, (len(samples), *first.shape), partial(torch.stack, samples))


def _unwritten(like: Any, shape: tuple[int, ...], make: Callable[..., Any]) -> Unwritten | None:
    """A tensor that `make(out=)` writes into its block. None if it is too small to be worth it."""
    import torch

    def write(out: Array) -> None:
        with torch.no_grad():
            make(out=torch.from_numpy(out).view(like.dtype))

    is_large = math.prod(shape) * like.itemsize >= IN_PLACE_BYTES
    if not is_large or str(like.dtype) not in _IN_PLACE_TORCH_TYPES:
        return None
    return Unwritten(str(like.dtype).removeprefix("torch."), shape, write)


def _stack_arrays(samples: Any) -> Any:
    """Return None unless the samples are plain NumPy arrays that are alike."""
    import torch

    def is_like_first(sample: Any) -> bool:
        is_plain = type(sample) in (np.ndarray, np.memmap)
        return is_plain and sample.dtype == dtype and sample.shape == shape

    dtype, shape = samples[0].dtype, samples[0].shape
    if dtype not in TENSOR_DTYPES or not all(map(is_like_first, samples)):
        return None
    if len(samples) * samples[0].nbytes < IN_PLACE_BYTES:
        return torch.from_numpy(np.array(samples))
    return Unwritten(dtype.str, (len(samples), *shape), lambda out: np.stack(samples, out=out))
