"""Made-up sources, and a model of reading them, for testing the order with no files."""

from dataclasses import replace
from types import SimpleNamespace

from ringfeed.order.cursors import SplitTable, kept
from ringfeed.order.interleave import interleaving_from
from ringfeed.order.rules import SPLITTING, OrderSettings, Rules, SourceRules
from ringfeed_readers.io.file import File
from ringfeed_readers.reader import Split

CHUNK = 1000  # bytes
PLAIN = SourceRules(
    number=0,
    splitting=SPLITTING,
    chunk_bytes=CHUNK,
    window_bytes=0,
    shuffles_splits=False,
    open_splits=1,
    small_split_bytes=0,
    eager_alone=False,
)


def splits_of(sizes, divisible=False):
    return [
        Split(File(f"file-{n}", size), 0, size, size, divisible) for n, size in enumerate(sizes)
    ]


def job_of(splits, settings=None, scope="world", **rules):
    """What `Shares` needs of a job with one source."""
    made = Rules(settings or OrderSettings(), (replace(PLAIN, **rules),))
    return SimpleNamespace(rules=made, tables=[SplitTable(splits, CHUNK)], scopes=[scope])


def draw_job(r, endless=False, **rules):
    """A job under random rules, with `counts`: each chunk's rows, which sizes only hint at."""
    sizes = [r.randrange(1, r.choice([2, 5, 30]) * CHUNK) for _ in range(r.choice([1, 2, 5, 12]))]
    splits = [replace(split, divisible=r.random() < 0.2) for split in splits_of(sizes)]
    shuffle = r.random() < 0.7
    drawn = {
        "shuffles_splits": shuffle,
        "open_splits": r.choice([1, 2, 4, 16]),
        "timed_turns": r.random() < 0.6,
        "small_split_bytes": r.choice([0, 3 * CHUNK, 99 * CHUNK]),
        "cycled_chunks": r.choice([0, 256]),
        "dithers": r.random() < 0.5,
    }
    settings = OrderSettings(shuffle=shuffle, seed=r.randrange(99), endless=endless)
    job = job_of(splits, settings, **drawn | rules)
    (table,) = job.tables
    job.counts = []
    for size, is_one_chunk in map(table.shape, range(len(table))):
        chunks = 1 if is_one_chunk else r.randrange(2 + 3 * size // CHUNK // 2)
        job.counts.append([r.randrange(9) for _ in range(chunks)])
    return job


def all_rows(job):
    """Every row, as its split, its chunk and its number there."""
    return [
        (split, chunk, row)
        for split, chunks in enumerate(job.counts)
        for chunk, rows in enumerate(chunks)
        for row in range(rows)
    ]


def walk(job, order, cursor):
    """Read a cursor as the engine does. Yields each chunk's rows, and the interleaving after it."""
    (rules,) = job.rules.sources
    interleaving = interleaving_from(cursor, order, rules)
    while not interleaving.ended:
        left = interleaving.current()
        split = order[left.ordinal]
        size, is_one_chunk = order.table.shape(split)
        for chunk in range(left.chunk, len(job.counts[split])):
            if portion := left.portion if is_one_chunk else kept(chunk, left.portion, size, rules):
                interleaving.advance(left._replace(chunk=chunk + 1))
                rows = portion.rows_of(job.counts[split][chunk], chunk, rules)
                yield [(split, chunk, row) for row in rows], interleaving
                break
        else:
            interleaving.advance(None)


def rows_read(job, order, cursor):
    return [row for rows, _ in walk(job, order, cursor) for row in rows]
