"""The oldest frameworks that loaders work with. pip holds to these only if an extra is named."""

import re
import sys
import warnings

FLOORS = {
    "accelerate": "1.1",
    "lightning": "2.5.3",
    "pytorch_lightning": "2.5.3",
    "torchdata": "0.11",
    "transformers": "4.57.1",
}


def require(package: str) -> None:
    """For a framework whose older versions lack something that a loader relies on."""
    if message := _too_old(package):
        raise ImportError(message)


def warn_if_old(package: str) -> None:
    """For a framework whose older versions are untested, and may well work."""
    if message := _too_old(package):
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _too_old(package: str) -> str | None:
    """What to tell the user, if the imported package states a version below its floor."""
    version = str(getattr(sys.modules.get(package), "__version__", ""))
    floor = FLOORS.get(package, "0")
    if not _release(version) or _release(version) >= _release(floor):
        return None
    return (
        f"ringfeed supports {package} {floor} and later, but this is {version}. "
        f"Run: pip install '{package}>={floor}'"
    )


def _release(version: str) -> tuple[int, ...]:
    """A version's leading numbers.

    >>> _release("2.10.0rc1+cpu")
    (2, 10, 0)
    """
    found = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, found[0].split("."))) if found else ()
