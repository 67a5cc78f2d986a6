"""What import-linter can't say of the packages."""

import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import ringfeed

ROOT = Path(__file__).parents[1]
WITH_TORCH = (
    "ringfeed.cli",
    "ringfeed.dataloader",
    "ringfeed.arguments",
    "ringfeed.loader",
    "ringfeed.epochs",
    "ringfeed.feeder",
    "ringfeed.resume",
    "ringfeed.seeds",
    "ringfeed.showing",
    "ringfeed.frameworks.dataloader",
    "ringfeed.batch.delivery",
)


def test_only_the_training_loops_side_imports_torch():
    modules = []
    for path in [*(ROOT / "loader").rglob("*.py"), *(ROOT / "readers").rglob("*.py")]:
        _, *names = path.relative_to(ROOT).with_suffix("").parts
        if not ".".join(names).startswith(WITH_TORCH) and not names[-1].startswith("__"):
            modules.append(".".join(names))
    assert len(modules) > 80
    script = f"import sys, {', '.join(modules)}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("line", ["from ringfeed import read", "import ringfeed.workers.worker"])
def test_numpy_is_loaded_before_pyarrow(line):
    """Under conda, the first of them decides which libstdc++ torch gets."""
    script = f"import sys; sys.modules['pyarrow'] = None\ntry: {line}\nexcept ImportError: pass"
    subprocess.run([sys.executable, "-c", f"{script}\nsys.modules['numpy']"], check=True)


def test_the_version_is_the_installed_one():
    assert ringfeed.__version__ == metadata.version("ringfeed")
