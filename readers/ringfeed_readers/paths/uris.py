"""A URI's parts, so that its password and query can be kept out of its path."""

import re
from dataclasses import dataclass, field

from ..errors import ReadError

_START = re.compile(r"(?P<scheme>[A-Za-z][\w+.-]*://)(?P<authority>[^/?]*)(?P<tail>.*)", re.DOTALL)
# Elsewhere than on the web, a question mark may be a wildcard.
_TAIL = re.compile(r"(?P<rest>.*?)(?P<query>\?\w+=[^?]*)?", re.DOTALL)
_WEB_TAIL = re.compile(r"(?P<rest>[^?#]*)(?P<query>\?[^#]*)?.*", re.DOTALL)
_HOST = re.compile(r"(\[.*\]|[^:]*)(:\d*)?")
_WEB = ("http://", "https://")


@dataclass(frozen=True)
class Uri:
    """It is `scheme + user@ + host + rest + query`.

    >>> uri = Uri.parse("https://me:pw@host/a.csv?sig=1")
    >>> uri.label + uri.rest, uri.origin, uri.query
    ('https://host/a.csv', 'https://me:pw@host', '?sig=1')
    """

    scheme: str
    user: str = field(repr=False)
    host: str
    rest: str
    query: str = field(repr=False)

    @classmethod
    def parse(cls, name: str) -> "Uri | None":
        start = _START.fullmatch(name)
        if not start:
            return None
        scheme = start["scheme"]
        user, _, host = start["authority"].rpartition("@")
        if "@" in start["tail"] and not _HOST.fullmatch(host):  # it is the start of a password
            remedy = "In a password, write / as %2F and ? as %3F."
            raise ReadError(f"{scheme}…", "is not a valid URI", remedy=remedy)
        tail = (_WEB_TAIL if _is_web(scheme) else _TAIL).fullmatch(start["tail"])
        assert tail
        return cls(scheme, user, host, tail["rest"], tail["query"] or "")

    @property
    def is_web(self) -> bool:
        return _is_web(self.scheme)

    @property
    def origin(self) -> str:
        return f"{self.scheme}{self.user}@{self.host}" if self.user else self.scheme + self.host

    @property
    def label(self) -> str:
        """The origin as it may be shown. A name alone can be part of it, as Azure's container."""
        return self.scheme + self.host if self.is_web or ":" in self.user else self.origin


def _is_web(scheme: str) -> bool:
    return scheme.lower().removeprefix("fsspec+") in _WEB
