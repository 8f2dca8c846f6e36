"""Ways to block, fail and kill the copies of a local tier.

Only ``settle`` and ``kill`` use private names of the ``Checkpointer``.
"""

import contextlib
import errno
import os
import threading
from pathlib import Path
from unittest import mock

import torch

from ckptfast.errors import StorageError
from tests.support.storage_calls import before_writing_steps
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
    """Wait for the local commit alone, and raise or warn as the next ``save`` would."""
    ckpt._outcomes.collect()


def kill(ckpt):
    """End a Checkpointer as the death of its process would, after the copies that are due.

    It waits until those are done or one has failed. It then releases the locks and the threads,
    copies nothing more, and leaves the local folder as it is.
    """
    settle(ckpt)
    tier = ckpt._tier
    if tier and tier.is_open:
        tier.replicator.wait_until_idle()
        tier.is_taken_over = False
    with (
        mock.patch.object(tier.replicator, "flush")
        if tier and tier.is_open
        else contextlib.nullcontext()
    ):
        ckpt.close()


@contextlib.contextmanager
def frozen_store(run):
    """Block each write of a step to ``run``. Gives an event that is set by the first."""
    reached, go = threading.Event(), threading.Event()

    def pause():
        reached.set()
        assert go.wait(PATIENCE)

    with before_writing_steps(run, pause):
        try:
            yield reached
        finally:
            go.set()


@contextlib.contextmanager
def dead_store(run):
    """Fail each write of a step to ``run``. Gives an event that is set by the first."""
    reached = threading.Event()

    def fail():
        reached.set()
        raise StorageError(errno.EHOSTUNREACH, "The store is down.")

    with before_writing_steps(run, fail):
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
