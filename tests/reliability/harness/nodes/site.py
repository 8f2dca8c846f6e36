"""The machines and their network. This process is their switch, and forks all that runs on them.

With namespaces, a node has its own network stack, host name, process ids and tmpfs. That tmpfs is
at the same path on every node, and lasts until the node is removed. Otherwise a node is only a
folder and a group of processes, on loopback.
"""

from __future__ import annotations

import ctypes
import itertools
import os
import shutil
import signal
import subprocess
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)
_FLAGS = {"mnt": 0x20000, "uts": 0x4000000, "net": 0x40000000}
_NEW_PIDS = 0x20000000
_PR_SET_PDEATHSIG = 1
_SUBNET = "10.77.0"


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _run(*commands: str) -> None:
    for command in commands:
        subprocess.run(command.split(), check=True)


def _mount(source: object, target: object, kind: str, flags: int = 0) -> None:
    _check(_libc.mount(str(source).encode(), str(target).encode(), kind.encode(), flags, None))


def _fork(call: Callable[[], object]) -> int:
    """A process that does not outlive this one. Its status is 1 if ``call`` raises."""
    if pid := os.fork():
        return pid
    try:
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        call()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


class Group:
    """A process and its descendants."""

    def __init__(self, call: Callable[[], object]) -> None:
        self._pid = _fork(lambda: (os.setpgid(0, 0), call()))
        os.setpgid(self._pid, self._pid)
        self._status: int | None = None

    def status(self) -> int | None:
        if self._status is None:  # It is left a zombie, so that its id stays ours until ``kill``.
            ended = os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            return ended and ended.si_status
        return self._status

    def signal(self, number: int) -> None:
        if self._status is None:
            os.killpg(self._pid, number)

    def kill(self) -> None:
        if self._status is None:
            self.signal(signal.SIGKILL)
            self._status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])


class Site:
    def __init__(self, folder: Path, is_isolated: bool) -> None:
        self.folder, self.is_isolated = folder, is_isolated
        self.address = f"{_SUBNET}.1" if is_isolated else "127.0.0.1"
        self._numbers = itertools.cycle(range(10, 250))
        if is_isolated:
            _run("ip link set lo up", "ip link add name switch type bridge")
            _run(f"ip addr add {self.address}/24 dev switch", "ip link set switch up")
            hosts = "".join(f"{_SUBNET}.{n} node{n}\n" for n in range(10, 250))
            self._replace("hosts", f"127.0.0.1 localhost\n{self.address} switch\n{hosts}")
            self._replace("nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\n")
            (folder / "local").mkdir()

    def _replace(self, name: str, text: str) -> None:
        """In this mount namespace only."""
        (self.folder / name).write_text(text)
        with suppress(FileNotFoundError):
            _mount(self.folder / name, f"/etc/{name}", "", 4096)  # MS_BIND

    def new_node(self) -> Node:
        return (IsolatedNode if self.is_isolated else Node)(self, next(self._numbers))


class Node:
    address, interface = "127.0.0.1", "lo"

    def __init__(self, site: Site, number: int) -> None:
        self.name = f"node{number}"
        self.local = self.files = site.folder / self.name
        """``local`` as the node's processes name it, and as this one reaches it."""
        self._running: list[Group] = []

    def start(self, call: Callable[[], object]) -> Group:
        self._running.append(Group(call))
        return self._running[-1]

    def kill(self) -> None:
        """Its files stay."""
        while self._running:
            self._running.pop().kill()

    def unplug(self) -> None:
        """Packets are lost without a word. Loopback cannot do that, so the node freezes instead."""
        for group in self._running:
            group.signal(signal.SIGSTOP)

    def remove(self) -> None:
        self.kill()
        shutil.rmtree(self.files, ignore_errors=True)


class IsolatedNode(Node):
    interface = "eth0"

    def __init__(self, site: Site, number: int) -> None:
        super().__init__(site, number)
        self.address, self.local = f"{_SUBNET}.{number}", site.folder / "local"
        ready, theirs = Pipe(duplex=False)
        self._owner = _fork(lambda: self._keep(theirs))
        theirs.close()
        ready.recv()
        self.files = Path(f"/proc/{self._owner}/root{self.local}")
        _run(f"ip link add name {self.name} type veth peer name eth0 netns {self._owner}")
        _run(f"ip link set {self.name} master switch up")
        inside = f"ip addr add {self.address}/24 dev eth0", "ip link set eth0 up"
        os.waitpid(_fork(lambda: (self._enter(), _run("ip link set lo up", *inside))), 0)

    def _keep(self, ready: Connection) -> None:
        """The namespaces last as long as this process."""
        _check(_libc.unshare(sum(_FLAGS.values())))
        _check(_libc.sethostname(self.name.encode(), len(self.name)))
        _mount("tmpfs", self.local, "tmpfs")
        os.chmod(self.local, 0o700)  # A new tmpfs is open to all, like /dev/shm.
        ready.send(True)
        signal.pause()

    def _enter(self) -> None:
        folder = os.getcwd()
        for kind in _FLAGS:
            with open(f"/proc/{self._owner}/ns/{kind}") as namespace:
                _check(_libc.setns(namespace.fileno(), 0))
        os.chdir(folder)

    def start(self, call: Callable[[], object]) -> Group:
        def boot() -> None:
            self._enter()
            _check(_libc.unshare(_FLAGS["mnt"] | _NEW_PIDS))
            first = _fork(lambda: (_mount("proc", "/proc", "proc"), call()))
            os._exit(int(bool(os.waitpid(first, 0)[1])))

        return super().start(boot)

    def unplug(self) -> None:
        _run(f"ip link set {self.name} nomaster")

    def plug_in(self) -> None:
        _run(f"ip link set {self.name} master switch")

    def shun(self, on: bool) -> None:
        """Nodes for which this is on lose each other's packets, but reach all the rest."""
        _run(f"ip link set {self.name} type bridge_slave isolated {'on' if on else 'off'}")

    def remove(self) -> None:
        self.kill()
        _run(f"ip link delete {self.name}")
        os.kill(self._owner, signal.SIGKILL)
        os.waitpid(self._owner, 0)
