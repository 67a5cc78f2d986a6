"""Saving a loader's state as JSON would, and going on from it."""

import json
from itertools import islice

import pyarrow.fs

from helpers.writers import batches_of, ids_of
from ringfeed import Loader, read


def stored(loader):
    return json.loads(json.dumps(loader.state_dict()))


def resumed(records, state, size=64, **options):
    loader = Loader(records, size, **options)
    loader.load_state_dict(state)
    return loader


def unbroken(loader):
    """An epoch's batches, and the state before each and after the last."""
    batches, states = [], [stored(loader)]
    for batch in loader:
        batches.append(ids_of(batch))
        states.append(stored(loader))
    return batches, states


def stopped(loader, steps):
    """The batches before a step, the state there, and the batches after it."""
    running = iter(loader)
    before = batches_of(islice(running, steps))
    return before, stored(loader), batches_of(running)


def read_as_store(folder, **options):
    filesystem = pyarrow.fs.SubTreeFileSystem(str(folder.parent), pyarrow.fs.LocalFileSystem())
    return read(folder.name, filesystem=filesystem, **options)
