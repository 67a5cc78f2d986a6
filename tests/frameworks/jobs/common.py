"""What every job does on its rank: join the group, make loaders, and write down what it found."""

import json
from datetime import timedelta

import torch.distributed as dist

import ringfeed
import ringfeed.order.rules

ringfeed.order.rules._COUNTED_BYTES = 0  # so that shares are uneven in rows, as large data's are

TIMEOUT = timedelta(seconds=120)
KINDS = {
    "plain": {},
    "counted": {"count": True, "size": 20},
    "endless": {"steps_per_epoch": 5},
    "alone": {"count": True, "rank": 0, "world_size": 1, "size": 40},
}


def make(count=False, size=16, **options):
    records = ringfeed.read("data", on_error="skip")  # so that no metadata tells its rows
    if count:
        records.count()
    defaults = {"shuffle": True, "seed": 1, "num_workers": 0, "tensors": ["id", "x"]}
    return ringfeed.Loader(records, size, **{**defaults, **options})


def workers_for(kind):
    """One kind is enough to show that workers make no difference."""
    return 1 if kind == "plain" else 0


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def error_of(action):
    try:
        action()
    except (RuntimeError, ValueError, OSError) as error:
        return str(error)


def run(*scenarios):
    """Each scenario adds its results to one dict, which starts with those of a plain loop."""
    dist.init_process_group("gloo", timeout=TIMEOUT)
    found = {}
    for kind, options in KINDS.items():
        loader = make(**options)
        found[f"loop {kind}"] = [ids(loader) for _ in range(3)]
    for scenario in scenarios:
        scenario(found)
    with open(f"found{dist.get_rank()}.json", "w") as file:
        json.dump(found, file)
    dist.barrier()
    dist.destroy_process_group()
