import pytest

from helpers.web_server import serving
from ringfeed_readers.io import stores


@pytest.fixture(autouse=True)
def no_waits_and_no_proxy(monkeypatch):
    """A request is still tried as many times as it is for a user."""
    monkeypatch.setattr(stores, "RETRY_SECONDS", (0,) * len(stores.RETRY_SECONDS))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def web():
    with serving() as server:
        yield server
