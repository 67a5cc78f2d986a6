"""A `TensorPlan`'s arrays, with no loader around it."""

from ringfeed.batch.plan import TensorPlan
from ringfeed.runtime.allocator import BlockWriter, arrays_in
from ringfeed.runtime.ring import Heap


def built(plan, prepared, schema):
    """The arrays of some prepared rows, as they lie in their block."""
    return arrays_in(*BlockWriter(Heap()).write(plan.build(prepared, schema, plan.context())))


def arrays_for(tensors, batch, hidden=frozenset()):
    plan = TensorPlan(tensors, hidden)
    return built(plan, plan.prepare(batch), batch.schema)
