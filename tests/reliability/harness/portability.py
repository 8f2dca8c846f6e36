"""Installs one wheel beside the oldest and the newest torch. Each reads what the other wrote."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tests.reliability.harness.interposer import REPOSITORY

_TEST_TOOLS = (
    "pytest",
    "pytest-timeout",
    "hypothesis",
    "omegaconf",
    "psutil",
    "safetensors",
    "xxhash",
)
_EXCHANGE = "tests.support.exchange"

SUITES = ("format", "tree", "ranks", "saving", "reading", "restoring", "training")


def _run(*command: object, cwd: Path = REPOSITORY, env: dict[str, str] | None = None) -> str:
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=env,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stdout[-4000:]}{done.stderr[-4000:]}")
    return done.stdout.strip()


def build_wheel(folder: Path) -> Path:
    """Build the wheel that `make wheel` does, with the tools beside this Python."""
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    _run(REPOSITORY / ".ci" / "wheel", folder, env=os.environ | {"PATH": path})
    return next(folder.glob("ckptfast-*.whl"))


def make_environments(folder: Path) -> list[Path]:
    """Pythons with the oldest dependencies that pyproject.toml allows, and with the newest."""
    line = re.search(r"^dependencies = (.*)", (REPOSITORY / "pyproject.toml").read_text(), re.M)
    assert line is not None
    bounds = re.findall(r'"(\w+)>=([\d.]+)"', line[1])
    pythons = []
    for age, pattern in {"oldest": "{}=={}.*", "newest": "{}>={}"}.items():
        _run(sys.executable, "-m", "venv", folder / age)
        pythons.append(folder / age / "bin" / "python")
        _run(pythons[-1], "-m", "pip", "install", *(pattern.format(*bound) for bound in bounds))
    return pythons


def install(python: Path, wheel: Path) -> None:
    _run(python, "-m", "pip", "install", *_TEST_TOOLS)
    _run(python, "-m", "pip", "install", "--force-reinstall", "--no-deps", wheel)


def run_readme(python: Path) -> str:
    """Run the README's example twice, outside the checkout and with no compiler on the path."""
    example = re.search(
        r"^```python\n(.*?)^```", (REPOSITORY / "README.md").read_text(), re.M | re.S
    )
    assert example is not None
    with tempfile.TemporaryDirectory() as name:
        folder, env = Path(name), {"PATH": str(python.parent)}
        for _ in range(2):
            _run(python, "-c", example[1], cwd=folder, env=env)
        (run,) = {step.parent for step in folder.rglob("step-*.ckpt")}
        _run("ckptfast", "verify", run, cwd=folder, env=env)
    return "runs, resumes and verifies"


def write(python: Path, folder: Path) -> str:
    """Save the samples under this Python, and return its version of torch."""
    return _run(python, "-m", _EXCHANGE, "write", folder)


def read(python: Path, folder: Path) -> str:
    _run(python, "-m", _EXCHANGE, "read", folder)
    return "identical"


def test(python: Path, suites: Sequence[str]) -> str:
    """Run part of the test suite against the installed wheel, and return pytest's last line."""
    paths = [f"tests/{suite}" for suite in suites]
    return _run(python, "-m", "pytest", "-q", "-p", "no:cacheprovider", *paths).splitlines()[-1]
