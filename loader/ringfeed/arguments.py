"""What a loader is given: checking it, and choosing the batch builder."""

import math
import multiprocessing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from multiprocessing.context import BaseContext
from numbers import Real
from typing import Any

import torch
from torch.utils.data import IterableDataset, default_collate

from .batch.builders import (
    ArrowBuilder,
    BatchBuilder,
    CollateBuilder,
    DatasetBuilder,
    TensorsBuilder,
    TransformBuilder,
)
from .batch.plan import TensorPlan
from .batch.specs import Spec
from .engine.equal_steps import Uneven
from .errors import require_int
from .job import Job
from .order.batching import check_bucket_column
from .records.plan import Plan
from .records.records import Records, plan_of
from .records.sources import scan_of_dataset
from .records.steps import Filter, Map
from .runtime.functions import UserFunction
from .runtime.ranks import Members, find_rank, process_group

_DATALOADER_ARGUMENTS = {
    "dataset": "Pass the Dataset as the first argument, with no name.",
    "sampler": "Pass shuffle=True for a random order. Ranks get their shares with no sampler.",
    "batch_sampler": "Pass batch_size=, shuffle= and drop_last=.",
    "pin_memory": 'Pass device="cuda", which delivers batches on the GPU from pinned memory.',
    "pin_memory_device": "Pass device=, which delivers batches there.",
    "generator": "Pass seed=, which decides the order and the augmentation.",
    "worker_init_fn": "Every random generator is seeded for each batch.",
    "persistent_workers": "A Dataset's workers start in each epoch, and all others persist.",
    "prefetch_factor": "Workers keep as far ahead as the loop needs.",
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A loader's arguments that workers don't need."""

    drop_last: bool
    num_workers: int | None
    device: Any
    rank: int | None
    world_size: int | None
    members: Members
    uneven: Uneven
    steps_per_epoch: int | None
    in_order: bool
    timeout: float | None
    max_restarts: int
    valid_keys: tuple[str, ...]  # under which a batch says which of its rows aren't repeats
    forks_each_epoch: bool  # as for a Dataset, whose workers must see what the program sees
    context: BaseContext | None  # from `multiprocessing_context=`

    def worker_context(self) -> Any:
        """The context that starts the workers, or None if they are fresh interpreters."""
        # `multiprocessing` refuses a daemon's children.
        if not self.forks_each_epoch or multiprocessing.current_process().daemon:
            return None
        method = multiprocessing.get_start_method(allow_none=True) or "fork"
        return self.context or multiprocessing.get_context(method)


def refuse_unknown(arguments: Mapping[str, Any]) -> None:
    for name in arguments:
        if name not in _DATALOADER_ARGUMENTS:
            raise TypeError(f"Loader got an unexpected keyword argument {name!r}.")
        raise TypeError(
            f"Loader has no {name}=. {_DATALOADER_ARGUMENTS[name]} Or use ringfeed.DataLoader, "
            "which takes all of torch's arguments."
        )


def checked_context(records: Any, context: Any) -> Any:
    """Check `multiprocessing_context=`, and return the context that it names, if any."""
    if context is not None and isinstance(records, Records):
        raise ValueError(
            "multiprocessing_context= is for a Dataset. The workers of Records are always new "
            "interpreters, as Polars and the clients of stores don't survive a fork."
        )
    if not isinstance(context, str | BaseContext | None):
        raise TypeError(f"multiprocessing_context must be a context or its name, not {context!r}.")
    return multiprocessing.get_context(context) if isinstance(context, str) else context


def place_of(rank: Any, world_size: Any, group: Any) -> tuple[int | None, int | None, Members]:
    """Check these three arguments, and return the rank, the size and the members that they give."""
    if group is None:
        if (rank is None) != (world_size is None):
            raise ValueError("Give both rank and world_size, or neither.")
        if rank is not None:
            given = require_int("rank", rank, 0), require_int("world_size", world_size, 1)
            rank, world_size, *_ = find_rank(*given)
        return rank, world_size, None
    if rank is not None or world_size is not None:
        raise ValueError("group= tells the rank and world_size, so pass neither with it.")
    if (dist := process_group()) is None or dist.get_backend() == "mpi":
        raise ValueError(
            "group= needs torch.distributed.init_process_group(), with any backend but 'mpi'. "
            "Without that, pass rank= and world_size=."
        )
    if isinstance(group, dist.DeviceMesh):
        if group.ndim != 1:
            raise ValueError(
                f"The mesh has {group.ndim} dimensions, {group.mesh_dim_names or 'unnamed'}, and "
                'group= takes the one along which the data is shared out, such as mesh["dp"].'
            )
        is_member = group.get_coordinate() is not None
        group = group.get_group() if is_member else dist.GroupMember.NON_GROUP_MEMBER
    if group is dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(
            f"Process {dist.get_rank()} isn't in the group. Make the loader only in its members."
        )
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a process group or a DeviceMesh, not {group!r}.")
    members = tuple(dist.get_process_group_ranks(group))
    return members.index(dist.get_rank()), len(members), members


def plan_for(records: Any) -> Plan:
    if isinstance(records, Records):
        return plan_of(records)
    if isinstance(records, IterableDataset):
        raise TypeError(
            f"{type(records).__name__} is an IterableDataset, which can be neither shared out nor "
            "resumed. Pass a map-style Dataset, or ringfeed.read() of its files."
        )
    return Plan.of(scan_of_dataset(records))


def for_shuffle(plan: Plan, shuffle: Any) -> tuple[Plan, bool]:
    """Return the plan to read, and whether the shuffle differs from what True would give."""
    if not isinstance(shuffle, str) or shuffle in ("", "window"):
        return plan, False
    if shuffle != "global":
        raise ValueError(f'shuffle must be True, False, "window" or "global", not {shuffle!r}.')
    plan = plan.with_random_access()
    return plan, any(source.traits.views_runs for source in plan.sources)


def check_columns(records: Any, plan: Plan, **names: str | None) -> None:
    """Check the arguments that name a column: `bucket_by` and `valid_column`."""
    for argument, name in names.items():
        if argument == "bucket_by" and name is not None and not isinstance(records, Records):
            raise ValueError(
                f"A Dataset has no columns, so it takes no {argument}=. Pass ringfeed.read() of "
                "its files."
            )
        if not isinstance(name, str | None):
            raise TypeError(f"{argument} must be a column's name, not {name!r}.")
    if (bucket_by := names["bucket_by"]) is not None and plan.schema is not None:
        check_bucket_column(plan.schema, bucket_by)


def checked_budget(max_tokens: Any, bucket_by: str | None) -> float | None:
    """Check `max_tokens`, and return it as a plain number, which a state can hold."""
    if max_tokens is None:
        return None
    if isinstance(max_tokens, bool) or not isinstance(max_tokens, Real):
        raise TypeError(f"max_tokens must be a number, not {max_tokens!r}.")
    if not 0 < (budget := float(max_tokens)) < math.inf:
        raise ValueError(f"max_tokens must be finite and above 0, not {max_tokens}.")
    if bucket_by is None:
        raise ValueError("max_tokens needs bucket_by=, the column whose lengths it counts.")
    return int(budget) if budget.is_integer() else budget


def aspect_edges(
    tensors: Any, bucket_by: str | None, max_tokens: Any, drop_last: bool
) -> tuple[float, ...]:
    """The aspects at which any `Image` with a list of sizes changes from one to the next."""
    specs = tensors.values() if isinstance(tensors, Mapping) else ()
    edges = {edge for spec in specs if isinstance(spec, Spec) for edge in spec.aspect_edges}
    if edges and (bucket_by != "aspect" or max_tokens is not None):
        raise ValueError(
            "A batch holds images of one size. For an Image with a list of sizes, add "
            '.probe(column) to the records, and pass bucket_by="aspect" with no max_tokens.'
        )
    if edges and drop_last:
        raise ValueError(
            "With a list of sizes, each window ends a short batch of every size, so dropping those "
            "would lose many rows. Leave out drop_last."
        )
    return tuple(sorted(edges))


def without_valid_column(tensors: Any, name: str | None) -> tuple[Any, tuple[str, ...]]:
    """Take `valid_column` out of `tensors=`, as workers don't make it. Also returns its keys."""
    if name is None:
        return tensors, ()
    if isinstance(tensors, Mapping):
        keys = tuple(key for key, spec in tensors.items() if spec == name)
        return {key: spec for key, spec in tensors.items() if key not in keys}, keys or (name,)
    if isinstance(tensors, list | tuple):
        tensors = [spec for spec in tensors if spec != name]
    return tensors, (name,)


def draws_randomly(job: Job, tensors: Any) -> bool:
    """Whether the seed may change which rows a batch has, or what they hold."""
    specs = tensors.values() if isinstance(tensors, Mapping) else ()
    return (
        job.rules.settings.shuffle
        or job.builder.calls_user
        or any(isinstance(step, Map | Filter) for source in job.sources for step in source.steps)
        or any(isinstance(spec, Spec) and spec.decodes for spec in specs)
    )


def builder_for(
    records: Any,
    plan: Plan,
    *,
    transform: Callable[..., Any] | None,
    collate_fn: Callable[[Any], Any] | None,
    tensors: Any,
    device: torch.device | None,
) -> BatchBuilder:
    """Choose the builder that makes the kind of batch that these arguments ask for."""
    dataset = None if isinstance(records, Records) else records
    if dataset is None and collate_fn is None:
        is_implied = tensors is None and device is not None
        wanted = _tensor_plan(plan, True if is_implied else tensors, transform, device)
        if transform is not None:
            function = UserFunction(transform)
            return TransformBuilder(function, plan.hidden, wanted, tensors_are_implied=is_implied)
        return ArrowBuilder(plan.hidden) if wanted is None else TensorsBuilder(wanted)
    if transform is not None or not (tensors is None or tensors is False):
        name = "tensors" if transform is None else "transform"
        if dataset is None:
            raise ValueError(f"collate_fn makes the whole batch, so it excludes {name}=.")
        raise ValueError(
            f"A Dataset has no columns, so it takes no {name}=. Do that work in its __getitem__ "
            "or in collate_fn=, or pass ringfeed.read() of its files."
        )
    if collate_fn is not None and not callable(collate_fn):
        raise TypeError(f"collate_fn must be a function of a list of samples, not {collate_fn!r}.")
    own = None if collate_fn is default_collate else collate_fn
    if dataset is None:
        return CollateBuilder(own, plan.hidden, keeps_numpy=device is None)
    return DatasetBuilder(own, dataset, keeps_numpy=device is None)


def _tensor_plan(
    plan: Plan, tensors: Any, transform: Any, device: torch.device | None
) -> TensorPlan | None:
    if tensors is None or tensors is False:
        return None
    is_far = device is not None and device.type != "cpu"
    hidden = plan.hidden
    if tensors is True:
        hidden |= {name for source in plan.sources for name in source.scan.leftover_indexes}
    tensor_plan = TensorPlan(tensors, hidden, goes_to_device=is_far)
    if transform is None and plan.schema is not None:
        tensor_plan.check(plan.schema)
    return tensor_plan
