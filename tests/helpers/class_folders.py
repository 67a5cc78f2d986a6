"""Folders of files that stand for photos, and what `os.walk` finds in them."""

import os
import random

CLASSES = ("cat", "cow", "dog")


def write_files(root, names):
    """Each holds its own name."""
    for name in names:
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.fsencode(name))
    return root


def write_classes(root, each):
    """The files are of uneven sizes, around 1 kB."""
    rng = random.Random(each)
    for name in CLASSES:
        (root / name).mkdir(parents=True)
        for number in range(each):
            (root / name / f"{number}.jpg").write_bytes(rng.randbytes(rng.randrange(2000)))
    return root


def walked(root, suffixes=(".jpg", ".png")):
    """The rows by ImageFolder's rule: sorted classes, sorted walks and sorted names."""
    rows = []
    for label, name in enumerate(sorted(next(os.walk(root))[1])):
        for folder, _, files in sorted(os.walk(root / name, followlinks=True)):
            for path in (root / folder / file for file in sorted(files)):
                if path.name.lower().endswith(suffixes):
                    below = str(path.relative_to(root))
                    rows.append({"path": below, "bytes": path.read_bytes(), "label": label})
    return rows
