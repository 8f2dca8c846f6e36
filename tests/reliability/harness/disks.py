"""Small file systems of our own: one that really fills, and one that really loses its cache."""

from __future__ import annotations

import dataclasses
import errno
import fcntl
import os
import shutil
import struct
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import ckptfast
from ckptfast.format.names import intent_name
from tests.reliability.harness.scenarios import Scenario, scratch
from tests.reliability.harness.tally import Tally, require

_SIZE = 32 << 20
_SHUTDOWN, _WITHOUT_FLUSHING = 0x8004587D, 2  # EXT4_IOC_SHUTDOWN, EXT4_GOING_FLAGS_NOLOGFLUSH


def _system(*command: str | Path) -> None:
    subprocess.run(command, check=True, capture_output=True)


@contextmanager
def _image(parent: Path) -> Iterator[Path]:
    with scratch(parent) as folder:
        with open(folder / "image", "wb") as file:
            file.truncate(_SIZE)
        _system("mkfs.ext4", "-q", "-b", "4096", folder / "image")
        yield folder / "image"


@contextmanager
def _mounted(parent: Path, *arguments: str | Path) -> Iterator[Path]:
    with scratch(parent) as point:
        _system("mount", *arguments, point)
        try:
            yield point
        finally:
            _system("umount", "--lazy", point)


@contextmanager
def small_disk(parent: Path, kind: str) -> Iterator[Path]:
    if kind == "tmpfs":
        with _mounted(parent, "-t", "tmpfs", "-o", f"size={_SIZE}", "tmpfs") as point:
            yield point
    else:
        with _image(parent) as image, _mounted(parent, "-o", "loop", image) as point:
            yield point


def can_mount(parent: Path, kind: str) -> bool:
    with suppress(OSError, subprocess.CalledProcessError), small_disk(parent, kind):
        return True
    return False


def _fill(file: Path, leave: int) -> None:
    with open(file, "wb", buffering=0) as stream:
        for step in 1 << 20, 4096:
            with suppress(OSError):
                while True:
                    os.posix_fallocate(stream.fileno(), stream.seek(0, os.SEEK_END), step)
        stream.truncate(max(0, stream.seek(0, os.SEEK_END) - leave))
        os.fsync(stream.fileno())


def fill(scenario: Scenario, parent: Path, kind: str, steps: int) -> Tally:
    """Save with ever more room, from none to enough, and once more when the disk is emptied."""
    scenario = dataclasses.replace(scenario, size=1 << 20)

    def case(disk: Path, room: int) -> str:
        with scratch(disk) as folder, scratch(disk) as filler:
            scenario.save(folder, 1)
            _fill(filler / "zeros", room)
            errors = scenario.attempt(folder, 2)
            for error in filter(None, errors):
                full = isinstance(error, ckptfast.StorageError) and error.errno == errno.ENOSPC
                require(full, f"it raised {error!r}")
            require(scenario.found(folder) == (1 if all(errors) else 2), "the wrong version stayed")
            # The intent file outlasts a failed save, since a late rank may yet add its shard.
            intent = scenario.path(Path()) / intent_name(2) if all(errors) else None
            left = [path for path in scenario.stray_files(folder) if path != intent]
            require(not left, f"it left {left}")
            (filler / "zeros").unlink()
            scenario.save(folder, 3)
            scenario.check_recovered(folder, 3)
        return "old" if all(errors) else "new"

    tally = Tally()
    with small_disk(parent, kind) as disk:
        for step in range(steps):
            room = (scenario.size + (128 << 10)) * step // (steps - 1)
            tally.add(f"{room} bytes free", partial(case, disk, room))
    return tally


def cut(scenario: Scenario, parent: Path, count: int) -> Tally:
    """Stop ext4 dead as soon as a save returns, and look at what had reached its device."""

    def case(saves: int) -> str:
        with _image(parent) as image:
            with _mounted(parent, "-o", "loop,commit=600", image) as disk:
                handle = os.open(disk, os.O_RDONLY)
                try:
                    for version in range(1, saves + 1):
                        scenario.save(disk, version)
                    (disk / "unsynced").write_text("the control")
                    fcntl.ioctl(handle, _SHUTDOWN, struct.pack("I", _WITHOUT_FLUSHING))
                finally:
                    os.close(handle)
                after = Path(shutil.copyfile(image, image.with_name("after")))
            with _mounted(parent, "-o", "loop", after) as disk:
                control = disk / "unsynced"
                require(not (control.exists() and control.read_text()), "the cut lost nothing")
                require(scenario.found(disk) == saves, "a save that had returned was lost")
        return "new"

    tally = Tally()
    for number in range(count):
        tally.add(f"cut {number}", partial(case, 1 + number % 3))
    return tally
