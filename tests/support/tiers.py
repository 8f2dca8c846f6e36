"""Ways to hold, fail and kill the copies of a local tier."""

import contextlib
import errno
import os
import threading
from pathlib import Path
from unittest import mock

import torch

from ckptfast.errors import StorageError
from ckptfast.training.keeper import Keeper
from tests.support.training import PATIENCE


def big(value):
    """A state of more than one chunk, which shows which save it came from."""
    return {"x": torch.full((400_000,), float(value))}


def value_of(state):
    (value,) = state["x"].unique().tolist()
    return value


def steps_in(folder):
    return sorted(int(path.name[5:13]) for path in Path(folder).glob("step-*"))


def settle(ckpt):
    """Wait for the local commit alone."""
    ckpt._collect()


def kill(ckpt):
    """End a Checkpointer as the death of its process would, after the copies that are due."""
    settle(ckpt)
    route = ckpt._route
    copier = route._tier and route._tier.copier
    if copier:
        copier.wait_until_idle()
    with mock.patch.object(type(copier), "flush") if copier else contextlib.nullcontext():
        if route._tier:
            route._tier.is_taken_over = False
        ckpt.close()


@contextlib.contextmanager
def frozen_store():
    """Hold whatever is about to be written to the run's folder. Gives an event for the first."""
    reached, go, begin = threading.Event(), threading.Event(), Keeper.begin

    def paused(*args):
        reached.set()
        assert go.wait(PATIENCE)
        begin(*args)

    with mock.patch.object(Keeper, "begin", paused):
        try:
            yield reached
        finally:
            go.set()


@contextlib.contextmanager
def dead_store():
    """Gives an event that is set once a copy has failed."""
    reached = threading.Event()

    def fail(*_):
        reached.set()
        raise StorageError(errno.EHOSTUNREACH, "The store is down.")

    with mock.patch.object(Keeper, "begin", fail):
        yield reached


@contextlib.contextmanager
def full(folder):
    """No file in the folder can be given any bytes."""
    replace = os.replace

    def no_room(source, target):
        if target.startswith(f"{folder}/") and os.path.getsize(source):
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(source, target)

    with mock.patch("os.replace", no_room):
        yield
