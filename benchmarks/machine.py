"""A description of the machine, without which a figure means little."""

from __future__ import annotations

import os
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import ckptfast
from benchmarks.files import cache_drops
from benchmarks.settings import CORES

_LIBRARIES = ("safetensors", "tensorizer", "torchsnapshot", "moonclip")


def describe(folder: Path, device: str) -> dict[str, Any]:
    cpu = {
        key.strip(): value.strip()
        for key, _, value in (line.partition(":") for line in _lines("/proc/cpuinfo"))
    }
    versions = {"ckptfast": ckptfast.__version__, "torch": str(torch.__version__)}
    return {
        "cpu": cpu.get("model name", platform.machine()),
        "cores": CORES,
        "threads_per_core": int(cpu.get("siblings", 1)) // max(1, int(cpu.get("cpu cores", 1))),
        "memory_gb": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9),
        "gpu": None if device == "cpu" else torch.cuda.get_device_name(),
        "file_system": file_system(folder),
        "cache_drops": cache_drops(folder),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "python": platform.python_version(),
        "versions": versions | {name: _version(name) for name in _LIBRARIES},
    }


def file_system(folder: Path) -> str:
    kinds = {Path(fields[1]): fields[2] for fields in map(str.split, _lines("/proc/mounts"))}
    folder = folder.resolve()
    return next((kinds[path] for path in (folder, *folder.parents) if path in kinds), "unknown")


def _lines(path: str) -> list[str]:
    return Path(path).read_text().splitlines()


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
