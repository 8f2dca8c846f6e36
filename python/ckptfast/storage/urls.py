"""Tells URLs from local paths, and refuses a mistyped URL that would pass for a folder's name."""

from __future__ import annotations

import os
import re
from urllib.parse import unquote

_SCHEME = r"[a-z][a-z0-9+._-]+"
_STORES = (
    "s3[an]?|r2|gs|gcs|az|abfss?|adl|wasbs?|oss|oci|tos|hf|(?:web)?hdfs|dbfs|lakefs|https?|webdav"
    "|s?ftps?|ssh|scp|smb|gdrive|dropbox|github|memory|file"
)
_URL = re.compile(rf"(?:\w+::)*{_SCHEME}://", re.I)
_SCHEMES_OF_A_CHAIN = re.compile(rf"(?:^|(?<=::))(?:\w+::)*{_SCHEME}://", re.I)
_MISTYPED = re.compile(
    rf"""(?<![\w.+-]) (?:
        {_SCHEME} \ *:\ * //                     # Something stands before it.
        | (?:{_STORES}) \ *[:;] [/\\]            # pathlib has merged the two slashes.
        | {_SCHEME} :/ (?= [^/:@]+ : [^/]* @ )   # The same, with a user and a password.
        | ^ (?:{_STORES}) (?: // | : (?= [^/:@]+ : [^/]* @ ) )  # The colon or slashes are missing.
        | ^ [\w.-]+ @ [\w.-]+ :/                 # It is in the form that scp takes.
    )""",
    re.I | re.X,
)


def as_url(text: str) -> str | None:
    """Return ``text`` with its schemes in lower case if it is a URL, and ``None`` if it is not."""
    if not _URL.match(text):
        return None
    if text != text.rstrip():
        raise ValueError("The URL ends with a space or a line break. Remove it.")
    return _SCHEMES_OF_A_CHAIN.sub(lambda found: found[0].lower(), text)


def path_in_url(url: str) -> str:
    """The local path that a ``file:`` URL, or fsspec's ``local://``, stands for."""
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
    """Raise unless ``path`` is an honest local path. The message never shows a password."""
    for found in _MISTYPED.finditer(path):
        # An absolute path may lead through a folder of such a name, if that exists.
        if not (os.path.isabs(path) and os.path.isdir(path[: found.end()])):
            raise ValueError(
                f"The path holds {found[0]!r}, so it looks like a mistyped URL. Pass a URL as a "
                "str that begins with 'scheme://': pathlib and os.path would spoil it. If you do "
                "mean a local folder of that name, create it and give its absolute path."
            )


def ends_with_slash(path: str | bytes | os.PathLike[str]) -> bool:
    """Whether the spelling of ``path`` says that it is a folder, as ``out/`` and ``out/.`` do."""
    return os.fsdecode(path).endswith(("/", "/.", "/.."))
