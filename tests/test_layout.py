"""What import-linter can't say of the packages."""

import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import ringfeed

ROOT = Path(__file__).parents[1]
PACKAGES = sorted(
    str(path.parent.relative_to(ROOT))
    for top in ("loader", "readers", "benchmarks")
    for path in (ROOT / top).rglob("__init__.py")
)
WITH_TORCH = ("cli", "delivery", "loader")


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_has_at_most_ten_modules(package):
    assert len(list((ROOT / package).glob("*.py"))) <= 10


def test_only_the_training_loops_side_imports_torch():
    modules = []
    for path in [*(ROOT / "loader").rglob("*.py"), *(ROOT / "readers").rglob("*.py")]:
        _, *names = path.relative_to(ROOT).with_suffix("").parts
        if names[1] not in WITH_TORCH and not names[-1].startswith("__"):
            modules.append(".".join(names))
    assert len(modules) > 100
    script = f"import sys, {', '.join(modules)}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_version_is_the_installed_one():
    assert ringfeed.__version__ == metadata.version("ringfeed")
