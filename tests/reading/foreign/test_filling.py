"""Reading the files of other tools: at exit, when interrupted, and with few descriptors."""

import json
import os
import subprocess
import sys
import threading

import pytest
import safetensors.torch
import torch

import ckptfast
from ckptfast.reading.handles import OPEN_AT_ONCE
from ckptfast.reading.opening import with_checkpoint
from ckptfast.runtime.waiting import Latch, in_parallel
from tests.support.values import assert_same


def test_a_large_tensor_loads_in_an_exit_handler(tmp_path):
    torch.save(torch.ones(1 << 20), tmp_path / "a.pt")
    program = (
        "import atexit, sys, ckptfast\n"
        "ckptfast.load(sys.argv[1])\n"
        "atexit.register(lambda: print(int(ckptfast.load(sys.argv[1]).sum())))\n"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, tmp_path / "a.pt"], capture_output=True, text=True
    )
    assert done.stdout == f"{1 << 20}\n", done.stderr


def test_a_long_call_is_told_to_stop_when_its_caller_is_interrupted():
    stop, begun, told = Latch(), threading.Event(), []

    def long_call(_):
        begun.set()
        told.append(stop.wait(60))

    def poll():
        if begun.is_set():
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        in_parallel(long_call, [1, 2], width=1, poll=poll, stop=stop)
    assert told == [True]


def test_a_model_of_many_shards_holds_few_descriptors(tmp_path):
    state = {f"w{n}": torch.full((2,), n) for n in range(3 * OPEN_AT_ONCE)}
    for key, value in state.items():
        safetensors.torch.save_file({key: value}, tmp_path / key)
    index = {"weight_map": {key: key for key in state}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))

    def descriptors(*_):
        with os.scandir("/proc/self/fd") as links:
            return sum(os.path.realpath(link).startswith(str(tmp_path)) for link in links)

    assert 0 < with_checkpoint(tmp_path, descriptors) <= OPEN_AT_ONCE
    assert_same(ckptfast.load(tmp_path), state)
    assert descriptors() == 0
