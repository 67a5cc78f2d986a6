"""A DataLoader whose workers make whole batches with pyarrow."""

from functools import partial

from ..workloads import Workload
from ..workloads.common import Epoch
from .arrow_readers import batches
from .dataloader import over_shards


def build(workload: Workload, files: list[str]) -> Epoch:
    return over_shards(files, partial(batches, workload), batch_size=None)
