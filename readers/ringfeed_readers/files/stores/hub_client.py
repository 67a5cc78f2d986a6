"""The Hugging Face Hub. A repository is read at the commit that its branch had when it was listed.

A commit never changes, so reading takes no lookups, which the Hub rations.
"""

from collections.abc import Callable
from typing import Any

from .client import Info, Listed
from .fsspec_client import FsspecClient


class HubClient(FsspecClient):
    def __init__(self, filesystem: Any, make: Callable[[], Any] | None = None) -> None:
        super().__init__(filesystem, make)
        self._commits: dict[tuple[str, str, str], str] = {}

    def info(self, name: str) -> Info | None:
        try:
            return super().info(self._pinned(name))
        except FileNotFoundError:
            return None

    def entries(self, folder: str, deep: bool) -> dict[str, Info]:
        try:
            return super().entries(self._pinned(folder), deep)
        except FileNotFoundError:
            return {}

    def read(self, listed: Listed, start: int, stop: int) -> Any:
        return super().read(listed._replace(name=self._pinned(listed.name)), start, stop)

    def check(self, listed: Listed) -> None:
        with self._using() as filesystem:
            place = filesystem.resolve_path(listed.name)
        if not _is_in_repository(place):
            super().check(listed)

    def _pinned(self, name: str) -> str:
        from huggingface_hub import HfApi

        with self._using() as filesystem:
            place = filesystem.resolve_path(name)
        if not _is_in_repository(place):
            return name
        key = kind, repository, revision = place.repo_type, place.repo_id, place.revision
        if key not in self._commits:
            api = HfApi(endpoint=filesystem.endpoint, token=filesystem.token)
            commit = api.repo_info(repository, repo_type=kind, revision=revision).sha
            self._commits[key] = commit or revision
        prefix = "" if kind == "model" else f"{kind}s/"
        return f"{prefix}{repository}@{self._commits[key]}/{place.path_in_repo}".rstrip("/")


def _is_in_repository(place: Any) -> bool:
    """The Hub's buckets have no commits."""
    return hasattr(place, "revision")
