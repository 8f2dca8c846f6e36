"""Tells URLs from local paths, refuses mistyped ones, and keeps credentials out of messages."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from urllib.parse import unquote

_SCHEME = r"[a-z][a-z0-9+._-]+"
_STORES = (
    "s3[an]?|r2|gs|gcs|az|abfss?|adl|wasbs?|oss|oci|tos|hf|(?:web)?hdfs|dbfs|lakefs|https?|webdav"
    "|s?ftps?|ssh|scp|smb|gdrive|dropbox|github|memory|file"
)
# The patterns here are compiled on first use, since a plain path needs none.
_SCHEMES_OF_A_CHAIN = rf"(?i)(?:^|(?<=::))(?:\w+::)*{_SCHEME}://"
_MISTYPED = rf"""(?ix) (?<![\w.+-]) (?:
        {_SCHEME} \ *:\ * //                     # Something stands before it.
        | (?:{_STORES}) \ *[:;] [/\\]            # pathlib has merged the two slashes.
        | {_SCHEME} :/ (?= [^/:@]+ : [^/]* @ )   # The same, with a user and a password.
        | ^ (?:{_STORES}) (?: // | : (?= [^/:@]+ : [^/]* @ ) )  # The colon or slashes are missing.
        | ^ [\w.-]+ @ [\w.-]+ :/                 # It is in the form that scp takes.
    )"""


def as_url(text: str) -> str | None:
    """Return ``text`` with its schemes in lower case if it is a URL, and ``None`` if it is not."""
    if "://" not in text or not re.match(_SCHEMES_OF_A_CHAIN, text):
        return None
    if text != text.rstrip():
        raise ValueError("The URL ends with a space or a line break. Remove it.")
    return re.sub(_SCHEMES_OF_A_CHAIN, lambda found: found[0].lower(), text)


def path_in_url(url: str) -> str:
    """Return the local path that a ``file:`` URL, or fsspec's ``local://``, stands for."""
    scheme, _, path = url.partition(":")
    if scheme == "local":
        return path.removeprefix("//")
    if path.startswith("//"):
        host, slash, rest = path[2:].partition("/")
        if host.lower() not in ("", "localhost", ".", "..", "~") or not host + slash:
            raise ValueError(
                "A file: URL takes three slashes before an absolute path, as in 'file:///data/a', "
                "and cannot name another host. Give a relative path without 'file://'."
            )
        path = ("" if host.lower() == "localhost" else host) + slash + rest
    decoded = unquote(path, errors="surrogateescape")
    if decoded != path and os.path.lexists(path):
        raise ValueError(
            f"The file: URL stands for {decoded!r}, but {path!r} exists. Give the one that you "
            "mean as a plain path."
        )
    return decoded


def refuse_mistyped_url(path: str) -> None:
    """Raise ``ValueError`` if a local path looks like a mistyped URL. It never shows a password."""
    for found in re.finditer(_MISTYPED, path) if ":" in path or ";" in path or "//" in path else ():
        # An absolute path may lead through a folder of such a name, if that exists.
        if not (os.path.isabs(path) and os.path.isdir(path[: found.end()])):
            raise ValueError(
                f"The path holds {found[0]!r}, so it looks like a mistyped URL. Pass a URL as a "
                "str that begins with 'scheme://': pathlib and os.path would spoil it. If you do "
                "mean a local folder of that name, create it and give its absolute path."
            )


def ends_with_slash(path: str | bytes | os.PathLike[str]) -> bool:
    """Return whether ``path`` is spelled as a folder, as ``out/`` and ``out/.`` are."""
    return os.fsdecode(path).endswith(("/", "/.", "/.."))


# Up to the last '@' before the host: secret keys may hold '/', and are not always escaped.
# In Azure's 'abfs://container@account', what looks like a user is the container.
_USER_AND_PASSWORD = (
    r"(?<=://)(?:[^/\s@:]*:(?!\d+/|:)[^\s@]*@(?:[^/\s]*@)?"
    r"|(?<!abfs://)(?<!abfss://)(?<!az://)[^/\s]*@)"
)
_QUERY = r"(://[^\s?]*)\?[^\s=]+=[^\s'\"]*"
_SECRET_OPTION = r"(?i)key|secret|token|pass|credential|auth|sas|connection_string"
_SHORTEST_SECRET = 4


def without_credentials(text: str) -> str:
    """Return ``text`` without the user, password and query of any URL in it."""
    return re.sub(_QUERY, r"\1", re.sub(_USER_AND_PASSWORD, "", text))


def scrub(text: str, secrets: list[str]) -> str:
    """Return ``text`` with these ``secrets`` masked, and without the credentials of any URL."""
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return without_credentials(text)


def secrets_in(options: object, *, secret: bool = False) -> Iterator[str]:
    """Yield the strings in nested ``options`` whose names suggest a credential."""
    if isinstance(options, Mapping):
        for name, value in options.items():
            yield from secrets_in(
                value, secret=secret or bool(re.search(_SECRET_OPTION, str(name)))
            )
    elif isinstance(options, list | tuple):
        for value in options:
            yield from secrets_in(value, secret=secret)
    elif secret and isinstance(options, str):
        yield options


def secrets_in_url(url: str) -> Iterator[str]:
    """Yield the password and the query values of ``url``, which an error may quote on their own."""
    for match in re.finditer(_USER_AND_PASSWORD, url):
        yield match[0].rstrip("@").rpartition(":")[2]
    for pair in url.partition("?")[2].split("&"):
        yield pair.partition("=")[2]
