"""What users are shown of a loader's work: progress, stats, and quantities in words."""

from ringfeed_readers.errors import printable


def size_text(size: float) -> str:
    """A number of bytes in decimal units.

    >>> size_text(999), size_text(1500), size_text(999_999), size_text(3 * 10**12)
    ('999 B', '1.5 kB', '1.0 MB', '3.0 TB')
    """
    if size < 1000:
        return f"{size:.0f} B"
    for unit in ("kB", "MB", "GB", "TB", "PB"):  # noqa: B007
        size /= 1000
        if size < 999.95:
            break
    return f"{size:.1f} {unit}"


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def batches_text(number: int) -> str:
    return "1 batch" if number == 1 else f"{number:,} batches"


def loader_text(
    kind: str,
    source: str,
    batch_size: int | None,
    workers: int | None,
    length: str | None,
    rank: tuple[int, int] | None,
) -> str:
    """The repr of either loader. `rank` is a rank and the number of ranks, if they are known."""
    facts = [f"batch_size={batch_size}", f"num_workers={workers}", length or "length unknown"]
    facts.append("rank {} of {}".format(*rank) if rank else "rank unknown")
    return printable(f"<{kind} of {source}: {', '.join(facts)}>")
