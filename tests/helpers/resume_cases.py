"""A run that is stopped and resumed, drawn from a seed: its data, its settings and its legs."""

import math
import random
from dataclasses import dataclass

from helpers.numbered_files import FORMATS, STEPS

IDS_PER_SOURCE = 100_000


@dataclass(frozen=True)
class Source:
    format: str
    codec: str
    sizes: list[int]  # each file's rows
    width: int
    weight: int


@dataclass(frozen=True)
class Leg:
    """From a start or a resume to the next stop. A resume may change all of this."""

    ranks: int
    steps: int | None  # None goes on to the epoch's end
    pool: str = "none"  # or "fake", or "real", which only one of the ranks gets
    workers: int = 0
    kills: bool = False
    on_store: bool = False
    moved: bool = False
    tensors: bool = False
    read_sizes: dict | None = None
    loads_own_state: bool = False  # where it may, rather than the list of all


@dataclass(frozen=True)
class Case:
    seed: int
    sources: list[Source]
    step: str
    map_rows: int | None
    epoch: int
    options: dict  # the Loader's, that no resume may change
    legs: list[Leg]

    @property
    def is_endless(self):
        return "steps_per_epoch" in self.options

    @property
    def keeps_ranks(self):
        return len({leg.ranks for leg in self.legs}) == 1

    def expected(self):
        """For each source, the numbers that a pass delivers."""
        outputs, found = STEPS[self.step].outputs, []
        for number, source in enumerate(self.sources):
            first = number * IDS_PER_SOURCE
            found.append({n for i in range(first, first + sum(source.sizes)) for n in outputs(i)})
        return found


def draw_case(seed):
    r = random.Random(seed)
    step = r.choice([*["none"] * 5, "expression", "filter", "map", "map", "multiply", "pack"])
    kind = r.choice([*["epochs"] * 8, "endless", "mix"])
    formats = [
        r.choice([*FORMATS, "lines"]) for _ in range(r.randint(2, 3) if kind == "mix" else 1)
    ]
    if STEPS[step].keeps_columns:  # a mix's sources must have the same
        formats = formats[:1] * len(formats)
    sources = [_draw_source(r, format, is_endless=kind != "epochs") for format in formats]
    rows = sum(sum(source.sizes) for source in sources)
    size = sum(sum(source.sizes) * (source.width // 3 + 16) for source in sources)
    batch_size = rows // r.choice([2, 7, 20, 50]) + 1
    options = {
        "batch_size": batch_size,
        "shuffle": r.random() < 0.65,
        "shuffle_buffer_bytes": r.choice([1, size // 20 + 1, size // 5, size // 2, 256 << 20]),
        "seed": r.randrange(1000),
        "uneven": r.choice(["pad", "drop", "allow", "allow"]),
        "drop_last": r.random() < 0.1,
    }
    legs = _draw_legs(r, rows // batch_size + 1, is_real=seed % 12 == 11)
    if kind != "epochs":
        options["steps_per_epoch"] = sum(leg.steps or 0 for leg in legs) + r.randint(1, 4)
    return Case(seed, sources, step, r.choice([None, 3, 100]), r.choice([0, 3]), options, legs)


def _draw_source(r, format, *, is_endless):
    codec = r.choice(FORMATS[format].codecs) if r.random() < 0.45 else ""
    rows = r.choice([60, 300]) if is_endless else r.choice([3, 60, 300, 300, 1000, 1500])
    files = r.choices([1, r.randint(2, 7), r.randint(17, 40), r.randint(129, 140)], [5, 12, 2, 1])[
        0
    ]
    shares = [r.choice([0, 0.01, 1, 1, r.random(), 8]) for _ in range(files)]
    shares[r.randrange(files)] += 1
    sizes = [int(rows * share / sum(shares) + r.random()) for share in shares]
    sizes[shares.index(max(shares))] += 1
    if format == "tar":  # whose rows take a KiB at least
        sizes = [math.ceil(size / (10 if is_endless else 4)) for size in sizes]
    return Source(format, codec, sizes, r.choice([0, 20, 200]), r.randint(1, 3))


def _draw_legs(r, batches, *, is_real):
    count, keeps_ranks = r.choice([2, 2, 3]), r.random() < 0.5
    ranks = [r.choice([1, 1, 1, 2, 2, 3, 4, 5]) for _ in range(count)]
    legs = []
    for number, world in enumerate(ranks[:1] * count if keeps_ranks else ranks):
        pool = r.choice(["none", "fake"])
        if is_real and (number == count - 1 or r.random() < 0.3):
            pool = "real"
        most = batches // world + 1
        legs.append(
            Leg(
                ranks=world,
                steps=None if number == count - 1 else r.randint(0, most // (number + 1)),
                pool=pool,
                workers={"none": 0, "fake": r.randint(1, 5), "real": r.randint(1, 2)}[pool],
                kills=pool == "real" or (pool == "fake" and r.random() < 0.5),
                on_store=r.random() < 0.3,
                moved=r.random() < 0.3,
                tensors=r.random() < 0.3,
                read_sizes={
                    "buffer_capacity": r.choice([None, 200, 5000]),
                    "read_size": r.choice([None, 100, 4096]),
                },
                loads_own_state=r.random() < 0.5,
            )
        )
    return legs
