"""`hf://`, with huggingface_hub's own client and a mock of the Hub on loopback."""

import hashlib
import importlib
import json
import pickle
import re

import pytest

import ringfeed
from helpers.stored_rows import encoded, lines, loaded
from helpers.web_server import Answer

hub = pytest.importorskip("huggingface_hub", minversion="1.0")

LINES = lines(12_000)
REPOSITORY = "hf://datasets/team/corpus"


class Hub:
    """One data set. Each commit is a dict of files, and `main` is the last."""

    def __init__(self, web):
        self.web, self.commits, self.refusals = web, {}, []

    def commit(self, files):
        self.commits[f"{len(self.commits):040x}"] = files

    def __call__(self, request, _):
        if self.refusals and self.refusals[-1] in request.name:
            self.refusals.pop()
            return Answer(429, b"Slow down")
        route = r"(?:api/)?datasets/team/corpus(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        if not (asked := re.fullmatch(route, request.name)):
            return Answer(404, headers={"X-Error-Code": "RepoNotFound"})
        verb, revision, path = asked.groups()
        commit = revision if revision in self.commits else list(self.commits)[-1]
        files = self.commits[commit]
        if verb == "resolve":
            return self.web.answer_with(files[path], request)
        if verb != "tree":
            return Answer(200, json.dumps({"id": "team/corpus", "sha": commit}).encode())
        entries = {}
        for name, data in files.items():
            folder, oid = name.rpartition("/")[0], hashlib.sha1(data).hexdigest()
            if folder == path or (not path and "recursive=true" in request.query.lower()):
                entries[name] = {"type": "file", "path": name, "size": len(data), "oid": oid}
            if folder and not path:
                entries[folder] = {"type": "directory", "path": folder, "oid": "0"}
        return Answer(200, json.dumps(list(entries.values())).encode())


@pytest.fixture
def mock(web, monkeypatch):
    """The library stays offline, but for a client that can reach nothing except the mock."""
    http = importlib.import_module("huggingface_hub.utils._http")
    httpx = getattr(http, "httpx2", None) or http.httpx

    def only_the_mock(request):
        assert str(request.url).startswith(web.origin + "/")

    def client():
        return httpx.Client(event_hooks={"request": [only_the_mock]}, trust_env=False)

    template = web.origin + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(hub.constants, "ENDPOINT", web.origin)
    monkeypatch.setattr(hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(http.time, "sleep", lambda seconds: None)
    hub.HfFileSystem.clear_instance_cache()
    hub.set_client_factory(client)
    web.intercept = Hub(web)
    web.intercept.commit({"data/a.parquet": encoded(".parquet", LINES), "README.md": b"# A"})
    yield web.intercept
    hub.set_client_factory(http.default_client_factory)
    hub.HfFileSystem.clear_instance_cache()


@pytest.mark.parametrize("path", ["", "/data", "/data/*.parquet", "@main/data/a.parquet"])
def test_a_repository_is_read_by_any_kind_of_path(mock, path):
    assert loaded(pickle.loads(pickle.dumps(ringfeed.read(REPOSITORY + path)))) == LINES


def test_one_column_takes_its_own_bytes_and_no_lookups(mock, web):
    filesystem = hub.HfFileSystem(endpoint=web.origin, token=False)
    records = ringfeed.read(f"{REPOSITORY}/data", columns=["n"], filesystem=filesystem)
    web.log.clear()
    assert records.head(len(LINES))["n"].to_pylist() == list(range(len(LINES)))
    assert web.sent < 1.1 * 8 * len(LINES)
    assert not [entry for entry in web.log if entry.path.startswith("api/")]


@pytest.mark.parametrize("refused", ["revision", "tree", "resolve"])
def test_a_429_loses_no_file(mock, refused):
    mock.refusals += [refused] * 2
    assert loaded(ringfeed.read(f"{REPOSITORY}/data/*.parquet", on_error="skip")) == LINES
    assert not mock.refusals


def test_a_push_changes_only_later_reads_and_their_cache(mock, tmp_path):
    old = ringfeed.read(f"{REPOSITORY}/data", cache_dir=tmp_path)
    mock.commit({"data/a.parquet": encoded(".parquet", lines(12_000, 1))})
    assert loaded(old) == LINES
    assert loaded(ringfeed.read(f"{REPOSITORY}/data", cache_dir=tmp_path)) == lines(12_000, 1)


def test_a_missing_repository_is_an_error(mock):
    with pytest.raises(ringfeed.ReadError, match="team/other/data: does not exist"):
        ringfeed.read("hf://datasets/team/other/data")
