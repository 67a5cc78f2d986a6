"""Telling a store's address from its passwords and signatures, which nothing may show or keep."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

_SECRET_OPTION = re.compile(r"secret|token|passw|passphrase|credential|authorization|key$", re.I)
_SIGNING = re.compile(
    r"x-(amz|goog|oss)-.*|(aws|oss)accesskeyid|googleaccessid|signature|expires|policy|key-pair-id",
    re.IGNORECASE,
)
_AZURE_SIGNING = re.compile(r"sig|s[eiprstv]|s(dd|ip|pr|rt)|sk\w+")
_QUERY = re.compile(r"\?[^\s'\"]*=[^\s'\"]*")
_USER = re.compile(r"(?<=://)[^\s/]*:[^\s/]*@")
_SHORTEST_SECRET_VALUE = 12  # of a query. Hiding every "1" or "http" would garble a message


def scrubbed(text: str, secrets: Iterable[str] = ()) -> str:
    """A library's message, less these secrets and any URL's password and query.

    >>> scrubbed("403 for 'https://me:pw@host/a.csv?sig=1', key abc", ["abc"])
    "403 for 'https://host/a.csv', key ***"
    """
    text = _USER.sub("", _QUERY.sub("", text))
    forms = {form for secret in secrets for form in (secret, unquote(secret)) if form}
    for form in sorted(forms, key=len, reverse=True):
        text = text.replace(form, "***")
    return text


def secrets_in_uri(user: str, query: str) -> tuple[str, ...]:
    """Of what stands before a URI's `@`, and from its `?` on."""
    values = (parameter.partition("=")[2] for parameter in query.split("&"))
    long = [value for value in values if len(value) >= _SHORTEST_SECRET_VALUE]
    return (user.partition(":")[2], query, *long)


def secrets_in_options(options: Any, is_secret: bool = False) -> Iterator[str]:
    """The passwords, keys and tokens among a filesystem's options, however they are nested."""
    if isinstance(options, Mapping):
        for name, value in options.items():
            yield from secrets_in_options(value, is_secret or _is_secret(name))
    elif isinstance(options, list | tuple):
        for value in options:
            yield from secrets_in_options(value, is_secret)
    elif is_secret and isinstance(options, str):
        yield options


def unsigned(query: str) -> list[str]:
    """The parameters that may choose the object. An unknown kind of signature is among them.

    >>> unsigned("versionId=7&X-Amz-Signature=9f&X-Amz-Expires=60"), unsigned("sv=1&sig=9f&se=2")
    (['versionId=7'], [])
    """
    parameters = query.removeprefix("?").split("&")
    named = [(parameter.partition("=")[0], parameter) for parameter in parameters]
    is_azure = {"sv", "sig"} <= {name for name, _ in named}
    signing = _AZURE_SIGNING if is_azure else _SIGNING
    return [parameter for name, parameter in named if parameter and not signing.fullmatch(name)]


def identity_of(*options: Any) -> str:
    """A digest that tells stores or objects apart, and that new credentials don't change."""
    return hashlib.sha256(ascii(_public(options)).encode()).hexdigest()[:32]


def _public(options: Any) -> Any:
    if isinstance(options, Mapping):
        shown = sorted((name for name in options if not _is_secret(name)), key=str)
        return [(name, _public(options[name])) for name in shown]
    if isinstance(options, list | tuple):
        return [_public(value) for value in options]
    return options


def _is_secret(name: object) -> bool:
    return bool(_SECRET_OPTION.search(str(name)))
