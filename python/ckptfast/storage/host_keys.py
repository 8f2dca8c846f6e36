"""Checks an SFTP server's key against OpenSSH's known_hosts files before any login.

fsspec reads no such file and accepts every key. paramiko's own reader does not know wildcards,
and fails on a file with an ``@revoked`` or ``@cert-authority`` line.
"""

from __future__ import annotations

import errno
import functools
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import paramiko
from fsspec.utils import infer_storage_options

from ckptfast.errors import StorageError

_FILES = ("~/.ssh/known_hosts", "/etc/ssh/ssh_known_hosts")


def with_host_key_check(url: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options for fsspec's SFTP file system at ``url``, with the key check added."""
    options = dict(given)
    server = {**infer_storage_options(url), **options}
    host, port = server.get("host", "").lower(), int(server.get("port", 22))
    name = host if port == 22 else f"[{host}]:{port}"
    chosen = options.pop("known_hosts", None)
    files = [os.path.expanduser(file) for file in ([chosen] if chosen else _FILES)]
    known, revoked = _keys_of(name, files)
    if known:  # The user's policy is only for servers that are not known.
        options.pop("host_key_policy", None)
    has_policy = options.get("host_key_policy") is not None

    def check(key: paramiko.PKey) -> None:
        text = key.get_base64()
        if text in revoked:
            cause = "it has been revoked. Ask the server's administrator to replace it."
        elif text in known or has_policy:
            return
        else:
            cause = (
                "it differs from the known one, so another machine may be posing as the server."
                if known
                else "it is not known."
            ) + (
                " If the server's administrator confirms that fingerprint, put this line in "
                f"{files[0]}, in place of any other for the server:\n{name} {key.get_name()} {text}"
            )
        raise StorageError(
            errno.EACCES, f"Refusing the host key {key.fingerprint} of {name}: {cause}"
        )

    factory = functools.partial(_CheckedTransport, check=check, kinds=set(known.values()))
    return {**options, "transport_factory": factory}


class _CheckedTransport(paramiko.Transport):  # type: ignore[misc]
    """An SSH transport that passes the server's key to ``check`` before it logs in."""

    def __init__(self, sock: Any, *, check: Any, kinds: set[str], **options: Any) -> None:
        super().__init__(sock, **options)
        self._check_host_key = check
        # A server has keys of several types, so ask for one of a type that is known.
        security = self.get_security_options()
        security.key_types = sorted(
            security.key_types,
            key=lambda kind: ("ssh-rsa" if kind.startswith("rsa-sha2") else kind) not in kinds,
        )

    def start_client(self, event: Any = None, timeout: float | None = None) -> None:
        super().start_client(event, timeout)
        try:
            self._check_host_key(self.get_remote_server_key())
        except BaseException:
            self.close()
            raise


def _keys_of(name: str, files: Sequence[str]) -> tuple[dict[str, str], set[str]]:
    """Return a server's known keys with their types, and its revoked keys, all in base64."""
    known, revoked = {}, set()
    for file in files:
        lines = []
        with suppress(FileNotFoundError, PermissionError):
            lines = Path(file).read_text("utf-8", "replace").splitlines()
        for line in lines:
            match line.split():
                case ["@revoked", hosts, _, key, *_] if _matches(hosts, name):
                    revoked.add(key)
                case [hosts, kind, key, *_] if hosts[0] not in "#@" and _matches(hosts, name):
                    known[key] = kind
    return known, revoked


def _matches(hosts: str, name: str) -> bool:
    """Return whether the host patterns of a known_hosts line, perhaps hashed, cover ``name``."""
    if hosts.startswith("|1|"):
        with suppress(ValueError, AssertionError):  # paramiko asserts the length of the salt.
            return bool(paramiko.HostKeys.hash_host(name, hosts) == hosts)
    # Brackets enclose a host that has a port. They are no class of characters.
    patterns = hosts.lower().replace("[", "[[]").split(",")
    hits = [pattern for pattern in patterns if fnmatchcase(name, pattern.removeprefix("!"))]
    return bool(hits) and not any(pattern.startswith("!") for pattern in hits)
