"""A tiny training run, and ways to pause, fail and damage its saves."""

import contextlib
import copy
import errno
import multiprocessing
import os
import threading
from pathlib import Path
from unittest import mock

import torch

import ckptfast
from ckptfast.format.container import HEADER_SIZE
from ckptfast.format.names import step_name
from tests.support import ranks

PATIENCE = 60


def make_state(seed=0):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(
        torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(), torch.nn.Linear(8, 1)
    )
    optim = torch.optim.AdamW(model.parameters(), lr=0.1)
    sched = torch.optim.lr_scheduler.MultiStepLR(optim, [2, 4])
    return {"model": model, "optim": optim, "sched": sched, "rng": ckptfast.RNGState(), "log": []}


def train_step(state):
    state["optim"].zero_grad()
    loss = state["model"](torch.randn(6, 4)).square().mean()
    loss.backward()
    state["optim"].step()
    state["sched"].step()
    state["log"].append(loss.item())


def values(state):
    """A copy of what training has changed, for ``assert_same``."""
    moments = state["optim"].state_dict()["state"]
    return copy.deepcopy([state["model"].state_dict(), moments, state["log"]])


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def marked(value):
    """A state whose one tensor shows which save it came from."""
    return {"x": torch.full((4,), float(value))}


def path_of(folder, step):
    return Path(folder, step_name(step))


def damage_tensor(file):
    """Flip a bit of the first chunk, so that the file opens but cannot be restored."""
    data = bytearray(file.read_bytes())
    data[HEADER_SIZE] ^= 1
    file.write_bytes(data)


def cut_off(file):
    os.truncate(file, file.stat().st_size // 2)


def zero_out(file):
    file.write_bytes(bytes(file.stat().st_size))


@contextlib.contextmanager
def failing_commits():
    with mock.patch("os.replace", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        yield


@contextlib.contextmanager
def paused_commits():
    """Hold saves just before their commit. Gives an event that is set once one is there."""
    reached, go, replace = threading.Event(), threading.Event(), os.replace

    def paused(*args, **kwargs):
        reached.set()
        assert go.wait(PATIENCE)
        replace(*args, **kwargs)

    with mock.patch("os.replace", paused):
        try:
            yield reached
        finally:
            go.set()


@contextlib.contextmanager
def child_process(function, *args):
    """Run ``function(pipe, *args)`` in a child. Gives the process and our end of the pipe."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(ranks._PRELOAD)
    ours, theirs = context.Pipe()
    call = (function.__code__.co_filename, function.__module__, function.__name__)
    process = context.Process(target=_call, args=(call, theirs, *args))
    process.start()
    theirs.close()
    try:
        yield process, ours
    finally:
        process.kill()
        process.join()
        ours.close()


def _call(call, *args):
    torch.set_num_threads(1)
    ranks._find(*call)(*args)
