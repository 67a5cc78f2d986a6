import gc
import multiprocessing
import os
import sys
from pathlib import Path

import pytest

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    HF_HUB_OFFLINE="1",
    HF_DATASETS_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="1",
)
# Idle threads of torch and NumPy would spin on the cores that workers and other tests need.
os.environ.update(OMP_WAIT_POLICY="PASSIVE", OPENBLAS_THREAD_TIMEOUT="4")
# Since Python 3.14 a Dataset's workers come from a server, and each would import torch.
multiprocessing.set_forkserver_preload(["torch", "ringfeed.dataloader.fetching"])

import numpy  # noqa: E402, F401  (before pyarrow: see `ringfeed.__getattr__`)


@pytest.fixture(scope="session")
def corpus():
    """Public files from other projects, which are kept outside this one."""
    default = Path(__file__).parents[2] / "shared" / "corpus"
    folder = Path(os.environ.get("RINGFEED_CORPUS", default))
    if not folder.is_dir():
        pytest.skip("no corpus: set RINGFEED_CORPUS")
    return folder


def pytest_collection_finish():
    """Spare every later search for cycles the millions of objects that the imports have made."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """A loader with no seed follows torch's. This runs before the fixtures of any scope."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    """A format that a test registers goes with the test."""
    from ringfeed_readers import registry

    creators = {name: registry[name] for name in registry.names()}
    monkeypatch.setattr(registry, "_loaded", creators)


@pytest.fixture
def one_thread():
    """The models are tiny, and torch's idle threads would spin on the workers' cores."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
