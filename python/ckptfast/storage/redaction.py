"""Keeps credentials out of names and messages."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

# Up to the last '@' before the host: secret keys may hold '/', and are not always escaped.
_USER_AND_PASSWORD = re.compile(r"(?<=://)(?:[^/\s@:]*:(?!\d+/|:)[^\s@]*@(?:[^/\s]*@)?|[^/\s]*@)")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s=]+=[^\s'\"]*")
_SECRET_OPTION = re.compile(r"key|secret|token|pass|credential|auth|sas|connection_string", re.I)
_SHORTEST_SECRET = 4


def without_credentials(text: str) -> str:
    """``text`` without the user, password and query of any URL in it."""
    return _QUERY.sub(r"\1", _USER_AND_PASSWORD.sub("", text))


def scrub(text: str, secrets: list[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return without_credentials(text)


def secrets_in(options: object, *, secret: bool = False) -> Iterator[str]:
    """The values in nested ``options`` whose names suggest a credential."""
    if isinstance(options, Mapping):
        for name, value in options.items():
            yield from secrets_in(value, secret=secret or bool(_SECRET_OPTION.search(str(name))))
    elif isinstance(options, list | tuple):
        for value in options:
            yield from secrets_in(value, secret=secret)
    elif secret and isinstance(options, str):
        yield options


def secrets_in_url(url: str) -> Iterator[str]:
    """The password and the query values of ``url``, which an error may quote on their own."""
    for match in _USER_AND_PASSWORD.finditer(url):
        yield match[0].rstrip("@").rpartition(":")[2]
    for pair in url.partition("?")[2].split("&"):
        yield pair.partition("=")[2]
