"""Names a process so that another can tell, for certain or not at all, whether it still runs."""

from __future__ import annotations

import functools
import hashlib
import os
import secrets
from dataclasses import dataclass

OWNER_PATTERN = r"[0-9a-f]{12}-[0-9a-f]{8}-\d{1,9}-\d{1,20}"


@dataclass(frozen=True)
class Owner:
    boot: str
    """One run of one kernel."""
    namespace: str
    """The container within it: what ``pid`` and ``started`` are relative to."""
    pid: int
    started: int
    """The start time in clock ticks, which tells a process from a later one with its pid."""

    def __str__(self) -> str:
        return f"{self.boot}-{self.namespace}-{self.pid}-{self.started}"

    @classmethod
    def parse(cls, text: str) -> Owner:
        boot, namespace, pid, started = text.split("-")
        return cls(boot, namespace, int(pid), int(started))

    def alive(self) -> bool | None:
        """``None`` where this process cannot tell, as for another host or container."""
        me = this_process()
        if (self.boot, self.namespace) != (me.boot, me.namespace):
            return None
        try:
            os.kill(self.pid, 0)
        except ProcessLookupError:
            return False
        except PermissionError:
            pass
        try:
            started, ended = _status(self.pid)
        except OSError:  # hidden from this user, or it has only just gone
            return None
        return started == self.started and not ended


def this_process() -> Owner:
    return _describe(os.getpid())


@functools.lru_cache(maxsize=1)
def _describe(pid: int) -> Owner:
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            boot = _digest(file.read(), 6)
        if os.readlink("/proc/self") == str(pid):  # else /proc shows another namespace's pids
            links = [f"/proc/self/ns/{kind}" for kind in ("pid", "time")]
            spaces = "".join(os.readlink(link) for link in links if os.path.lexists(link))
            return Owner(boot, _digest(spaces, 4), pid, _status(pid)[0])
    except OSError:
        boot = secrets.token_hex(6)
    return Owner(boot, secrets.token_hex(4), pid, 0)


def _status(pid: int) -> tuple[int, bool]:
    """When the process started, and whether it is a zombie with no thread left."""
    with open(f"/proc/{pid}/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].split()
    return int(fields[19]), fields[0] in (b"Z", b"X") and int(fields[17]) <= 1


def _digest(text: str, size: int) -> str:
    return hashlib.blake2b(text.encode(), digest_size=size).hexdigest()
