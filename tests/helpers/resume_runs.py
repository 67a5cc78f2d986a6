"""Running the legs of a case: all of a leg's ranks, one after another, in this process."""

import json
import os
import random
import signal
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice

import pyarrow.fs
import pytest

from helpers.fake_pool import faked
from helpers.numbered_files import FORMATS, STEPS, TEXT_COLUMNS, numbers_in, write_numbered
from helpers.processes import children
from helpers.resume_cases import IDS_PER_SOURCE, Leg
from ringfeed import Loader, mix, read

_KILLS = 2  # of a loader's real workers, at most


@dataclass
class Part:
    """What a rank did with one pass, or with a part of one."""

    batches: list  # of rows, each a tuple of its numbers
    padded: int
    dropped: int
    ended: bool  # its loop ran out, so its state is of the next epoch
    state: dict


class Run:
    """A case's files, and loaders over them."""

    def __init__(self, case, folder):
        self.case, self._folder, self._random = case, folder / "data", random.Random(case.seed)
        for number, s in enumerate(case.sources):
            place, first = self._folder / f"source-{number}", number * IDS_PER_SOURCE
            write_numbered(place, s.format, s.codec, s.sizes, first, s.width, self._random)

    def leg(self, leg, before, passes):
        """For each of `passes`, which are numbers of steps or None, a `Part` for each rank.

        The ranks go on from the states of the parts `before`, if there are any.
        """
        records, real_rank = self._records(leg), self._random.randrange(leg.ranks)
        by_rank = []
        for rank in range(leg.ranks):
            pool = "none" if leg.pool == "real" and rank != real_rank else leg.pool
            with self._loader(records, leg, rank, pool, before) as (loader, step):
                by_rank.append([_train(loader, steps, step) for steps in passes])
        return [list(parts) for parts in zip(*by_rank, strict=True)]

    def batches_on_one_rank(self, before):
        """An endless stream's batches, epoch after epoch."""
        leg = Leg(1, None, on_store=self.case.legs[-1].on_store)
        with self._loader(self._records(leg), leg, 0, "none", before) as (loader, _):
            while True:
                yield from map(_rows, loader)

    def _records(self, leg):
        if leg.moved:
            self._folder = self._folder.rename(f"{self._folder}-moved")
        case, made = self.case, []
        for number, source in enumerate(case.sources):
            format, path = FORMATS[source.format], self._folder / f"source-{number}"
            options = dict(format.options or {})
            if source.format == "lines":
                options |= leg.read_sizes or {}
            if leg.on_store:
                disk, path = pyarrow.fs.LocalFileSystem(), path.name
                options["filesystem"] = pyarrow.fs.SubTreeFileSystem(str(self._folder), disk)
            made.append(STEPS[case.step].add(read(path, **options), format.column, case.map_rows))
        return made[0] if len(made) == 1 else mix(made, [source.weight for source in case.sources])

    @contextmanager
    def _loader(self, records, leg, rank, pool, before):
        """A rank's loader, and what to do in place of a training step."""
        case, r = self.case, self._random
        column = FORMATS[case.sources[0].format].column if STEPS[case.step].keeps_columns else "id"
        loader = Loader(
            records,
            **case.options,
            rank=rank,
            world_size=leg.ranks,
            num_workers=0 if pool == "none" else leg.workers,
            tensors=[column] if leg.tensors and column not in TEXT_COLUMNS else None,
        )
        if not before:
            loader.set_epoch(0 if case.is_endless else case.epoch)
        elif leg.loads_own_state and len(before) == leg.ranks and not before[rank].ended:
            loader.load_state_dict(before[rank].state)
        else:
            loader.load_state_dict([part.state for part in before])
        with ExitStack() as stack:
            step = _Killer(r) if pool == "real" else None
            if pool == "fake":
                deaths = 0.1 if leg.kills else 0
                rig = stack.enter_context(faked(pytest.MonkeyPatch(), r.random(), deaths))

                def step():
                    rig.step(r.choice([0, 0, 1, 5]))

            yield stack.enter_context(loader), step


class _Killer:
    """Kills a worker that has started since it was made: at the first step, and at a later one."""

    def __init__(self, r):
        self._random, self._others, self._kills = r, set(children()), 0

    def __call__(self):
        if self._kills < _KILLS and (not self._kills or self._random.random() < 0.1):
            self._kills += 1
            if workers := sorted(set(children()) - self._others):
                with suppress(ProcessLookupError):
                    os.kill(workers[self._kills % len(workers)], signal.SIGKILL)


def _train(loader, steps, step):
    at_first, batches = loader.stats(), []
    for batch in islice(loader, steps):
        batches.append(_rows(batch))
        if step:
            step()
    now = loader.stats()
    return Part(
        batches,
        padded=now.padded - at_first.padded,
        dropped=now.dropped - at_first.dropped,
        ended=steps is None or len(batches) < steps,
        state=json.loads(json.dumps(loader.state_dict())),
    )


def _rows(batch):
    return [
        tuple(filter(None, row)) if isinstance(row, list) else (row,) for row in numbers_in(batch)
    ]
