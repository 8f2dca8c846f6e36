"""Jobs of ``torchrun`` on three nodes that share nothing but a network, all on this machine."""

from __future__ import annotations

import functools
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tests.reliability.harness.interposer import REPOSITORY
from tests.reliability.harness.tally import Tally

NAMESPACES, LOOPBACK = "namespaces", "loopback"
_UNSHARE = ["unshare", "-Urnm", "--pid", "--fork", "--kill-child", "--mount-proc"]
_PROBE = "ip link add name hub type bridge && ip link add name one type veth peer name two"


def _environment() -> dict[str, str]:
    """Without anything that would send a request elsewhere."""
    kept = {k: v for k, v in os.environ.items() if "PROXY" not in k.upper() and k[:4] != "AWS_"}
    path = f"{kept['PATH']}:/usr/sbin:/sbin"
    return kept | {"PATH": path, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


@functools.cache
def best_isolation() -> str:
    if not shutil.which("unshare"):
        return LOOPBACK
    probe = subprocess.run([*_UNSHARE, "sh", "-c", _PROBE], env=_environment(), capture_output=True)
    return LOOPBACK if probe.returncode else NAMESPACES


def run(
    scenarios: Sequence[str], folder: Path, isolation: str, seed: int = 0, kills: int = 0
) -> dict[str, Tally]:
    """Play some of ``scenarios.ALL``, or all if none is named. ``kills`` are the random ones."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        arguments = [scratch, isolation, str(seed), str(kills), *scenarios]
        command = [sys.executable, "-m", f"{__name__}.scenarios", *arguments]
        done = subprocess.run(
            [*_UNSHARE, *command] if isolation == NAMESPACES else command,
            cwd=REPOSITORY,
            env=_environment(),
            stderr=subprocess.PIPE,
            text=True,
        )
        if done.returncode:
            raise RuntimeError(f"the nodes could not be set up:\n{done.stderr}")
        return pickle.loads(Path(scratch, "tallies").read_bytes())
