"""`http://` and `https://` URLs. Each names one object, as a web server can't be listed."""

from urllib.parse import quote, unquote

from ..errors import ReadError
from ..files.caching.folder import CacheFolder
from ..files.remote import Address, Store
from ..files.stores.secrets import identity_of, secrets_in_uri, unsigned
from ..files.stores.web.spool import Spool
from ..files.stores.web.url_client import UrlClient
from .names import Found, Takes, is_data
from .uris import Uri


class Urls:
    """A `Finder` for the URLs that differ from `uri` only as braces make them."""

    is_thread_safe = True

    def __init__(self, uri: Uri, spool: Spool, cache: CacheFolder | None) -> None:
        self._uri, self._spool, self._cache = uri, spool, cache

    def exists(self, path: str) -> bool:
        """There are no folders, and a URL writes its own braces as %7B and %7D."""
        return False

    def subfolders(self, folder: str) -> list[str]:
        return []

    def match(self, pattern: str, takes: Takes = is_data) -> list[Found]:
        uri, path = self._uri, unquote(pattern)
        user = f"{quote(uri.user, safe='%:')}@" if uri.user else ""
        url = uri.scheme + user + pattern.removeprefix(uri.scheme) + uri.query
        identity = identity_of(path, unsigned(uri.query))
        password = uri.user if ":" in uri.user else f":{uri.user}"  # a name alone is a token
        address = Address(identity, None, secrets=secrets_in_uri(password, uri.query))
        store = Store(
            UrlClient(url, path, identity, self._spool, self._cache), address, self._cache
        )
        info = store.ask(path, lambda client: client.info(""))
        if info is not None:
            return [Found(path, info.size, None, store, info.version)]
        if "*" in pattern:
            remedy = "Name the files in a list, or with braces: part-{000..127}.parquet."
            raise ReadError(path, "is a pattern, but a web server can't be listed", remedy=remedy)
        return []
