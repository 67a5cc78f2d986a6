"""Batches as short strings that depend on their values, and not on how Arrow lays them out."""

import hashlib
import json


def columns_of(batch):
    if isinstance(batch, dict):
        return {name: tensor.tolist() for name, tensor in batch.items()}
    return batch.to_pydict()


def digest(batch):
    """The length of the first column, and a hash of the columns' names, order and values."""
    columns = columns_of(batch)
    text = json.dumps(columns, default=bytes.hex)
    return f"{len(next(iter(columns.values())))}:{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def digests(batches):
    return " ".join(map(digest, batches))


def through_json(state):
    return json.loads(json.dumps(state))
