"""Pinned loaders that need state format 3. Add cases freely, but never change or remove one."""

import ringfeed
from golden.cases import LAST, LATER, LOPSIDED, MIDDLE, PACKED, PADDING, SHUFFLED, case
from golden.indexed import BUCKETS, GLOBAL, IMAGES, RANDOM, Samples, table


def subset(root):
    from torch.utils.data import Subset

    return Subset(Samples(701), range(700, 0, -3))


def part_below_root(root):
    return ringfeed.read(root / "jsonl").split([0.7, 0.3], root=root)[0]


CASES = {
    "weights": case(table(), (MIDDLE, LATER), weights="seconds", **GLOBAL),
    "weights 2": case(table(), ranks=(2, 2), weights=[n % 4 for n in range(401)], **GLOBAL),
    "balance": case(IMAGES, batch_size=7, balance="label", **RANDOM),
    "window": case("csv", **(SHUFFLED | {"shuffle": "window"})),
    "window gzip 2": case("lines-gzip", ranks=(2, 2), **(SHUFFLED | {"shuffle": "window"})),
    "indexed csv": case("csv-1mib", batch_size=101, shuffle=True, shuffle_buffer_bytes=100_000),
    "pad on request": case(LOPSIDED, (PADDING,), (2, 2), batch_size=23, uneven="pad"),
    "no row repeated 3": case(LOPSIDED, (MIDDLE, LAST), (3, 3), batch_size=97),
    "no row repeated packed 2": case(PACKED, ranks=(2, 2)),
    "buckets in step 3": case(table(), ranks=(3, 3), **BUCKETS, **SHUFFLED),
    "subset": case(subset, **RANDOM),
    "part below root": case(part_below_root, **SHUFFLED),
}
