"""The floors: as declared, as `make compat` installs them, and as they are checked at run time."""

import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.version import Version

from helpers.writers import write_lines
from ringfeed import Loader, read
from ringfeed.frameworks.detect import FLOORS
from ringfeed.frameworks.trainer import TrainerMixin

ROOT = Path(__file__).parents[2]


def versions_in(text, pattern):
    return {(name, Version(version)) for name, version in re.findall(pattern, text)}


def declared():
    """The floors of the dependencies, and of all extras but the tests' own."""
    text = (ROOT / "pyproject.toml").read_text()
    needs = text[text.index("\ndependencies = [") : text.index("\ntest = [")]
    assert all(">=" in need for need in re.findall(r'"(.+?)"', needs))
    return versions_in(needs, r'"(\w+)>=([\d.]+)"')


def test_the_floors_that_are_checked_are_the_declared_ones():
    checked = {(name.removeprefix("pytorch_"), Version(floor)) for name, floor in FLOORS.items()}
    assert checked <= declared()


def test_make_compat_installs_every_declared_floor():
    text = "".join(path.read_text() for path in (ROOT / "tests" / "compat").glob("oldest*.yml"))
    assert declared() <= versions_in(text.replace("pytorch", "torch"), r"- (\w+)==?([\d.]+)")


def test_make_quick_and_make_compat_name_tests_that_exist():
    rule = "names: ; @echo $(QUICK_TESTS) $(foreach name,$(COMPAT),$(TESTS_$(name)))"
    command = ["make", "--no-print-directory", f"--eval={rule}", "names"]
    names = subprocess.check_output(command, cwd=ROOT, text=True).split()
    assert names and [name for name in names if not (ROOT / name).exists()] == []


@pytest.fixture
def pretend(monkeypatch):
    def imported(package, version):
        monkeypatch.setitem(sys.modules, package, SimpleNamespace(__version__=version))

    return imported


@pytest.fixture
def loader(tmp_path):
    return Loader(read(write_lines(tmp_path, [40])), 10, steps_per_epoch=4, num_workers=0)


def iterate_in(module, loader):
    """As a method would, of a class of that module."""
    owner = type("Owner", (), {"__module__": module})()
    return eval("next(iter(loader))", {"__name__": module}, {"self": owner, "loader": loader})


@pytest.mark.parametrize("package", ["lightning", "pytorch_lightning"])
@pytest.mark.parametrize("version", ["2.5.2", "2.5.1.post0", "1.9.5"])
def test_an_old_lightning_may_validate_but_not_fit(pretend, loader, package, version):
    pretend(package, version)
    with pytest.raises(ImportError, match=f"this is {version}. .* '{package}>=2.5.3'"):
        iterate_in(f"{package}.loops.fit_loop", loader)
    assert len(iterate_in(f"{package}.loops.evaluation_loop", loader)) == 10


@pytest.mark.parametrize("version", ["4.56.2", "4.9.0"])
def test_an_old_transformers_is_refused(pretend, version):
    pretend("transformers", version)
    with pytest.raises(ImportError, match=f"transformers 4.57.1 and later, but this is {version}"):
        type("Trainer", (TrainerMixin,), {})


@pytest.mark.parametrize("version", ["4.57.1", "4.100.0", "5.0.0.dev0", "unknown"])
def test_any_other_transformers_is_taken(pretend, version):
    pretend("transformers", version)
    assert issubclass(type("Trainer", (TrainerMixin,), {}), TrainerMixin)


def test_plots_refuse_an_old_matplotlib(monkeypatch, loader):
    monkeypatch.setitem(sys.modules, "matplotlib", SimpleNamespace(__version_info__=(3, 5, 3)))
    with pytest.raises(ImportError, match=r"matplotlib 3\.6 or later"):
        loader.stats().plot()
