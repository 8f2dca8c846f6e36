"""``iter_tensors`` yields verified tensors of one checkpoint, in bounded memory."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import safetensors.torch
import torch

import ckptfast
from ckptfast import PerRank, iter_tensors
from ckptfast.reading import iterate
from ckptfast.reading.native import NativeCheckpoint
from tests.support.foreign import save_hub_folder
from tests.support.restoring import flip_a_bit_of
from tests.support.threaded_ranks import save_from_threads
from tests.support.values import assert_same

WRITERS = {
    "file": lambda state, path: ckptfast.save(state, path, compression="none"),
    "ranks": lambda state, path: save_from_threads([state, state], path, compression="none"),
    "torch": torch.save,
    "safetensors": safetensors.torch.save_file,
    "hub": save_hub_folder,
}


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(iterate, "BATCH_BYTES", 1 << 20)


def weights(seed=0):
    """Tensors that share a batch, and that take several."""
    generator = torch.Generator().manual_seed(seed)
    shapes = [(3,), (), (0, 2), (701, 999), (500, 400), (7, 5), (600, 1000), (9,)]
    return {f"w{n}": torch.randn(shape, generator=generator) for n, shape in enumerate(shapes)}


def open_files(folder):
    links = (os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())
    return [link for link in links if link.startswith(str(folder))]


@pytest.mark.parametrize("writer", WRITERS)
def test_every_format_gives_tensors_that_stay_valid(tmp_path, writer):
    WRITERS[writer](weights(), tmp_path / "a")
    assert_same(dict(iter_tensors(tmp_path / "a")), weights())
    assert not open_files(tmp_path)


@pytest.mark.parametrize("writer", ["file", "torch"])
def test_names_ties_and_layouts(tmp_path, writer):
    tied, turned = torch.nn.Parameter(torch.randn(4)), torch.randn(900, 700).t()
    sparse = torch.eye(3).to_sparse()
    WRITERS[writer]({"m": {"a": tied, "b": tied}, "n": 1, "l": [turned, sparse]}, tmp_path / "a")
    found = dict(iter_tensors(tmp_path / "a"))
    assert list(found) == ["m/a", "m/b", "l/0", "l/1"]
    found["m/a"].zero_()
    assert torch.equal(found["m/b"], tied)
    assert torch.equal(found["l/0"], turned)
    assert torch.equal(found["l/1"].to_dense(), torch.eye(3))


def test_values_of_single_ranks_are_named_by_rank(tmp_path):
    states = [{"own": PerRank(torch.full([2], rank))} for rank in range(2)]
    save_from_threads(states, tmp_path / "a")
    found = {name: tensor.tolist() for name, tensor in iter_tensors(tmp_path / "a")}
    assert found == {"own/0": [0, 0], "own/1": [1, 1]}


def test_the_arguments_choose_a_step_keys_and_a_device(tmp_path):
    with ckptfast.Checkpointer(tmp_path, incremental="delta") as run:
        for step in range(3):
            run.save(step, {"model": weights(step), "other": torch.ones(1)})
    found = dict(iter_tensors(tmp_path, 1, "model", "*/w[0-5]"))
    assert_same(found, {f"model/{key}": weights(1)[key] for key in ("w6", "w7")})
    assert torch.equal(dict(iter_tensors(tmp_path))["model/w3"], weights(2)["w3"])
    assert [t.is_meta for _, t in iter_tensors(tmp_path, map_location="meta")] == [True] * 9
    with pytest.raises(ckptfast.StateMismatchError, match="matches nothing"):
        next(iter_tensors(tmp_path, select="modle"))


class Holder:
    def __init__(self):
        self.tensor = torch.ones(2)


def test_tensors_inside_a_pickle_are_not_passed_over(tmp_path):
    ckptfast.save({"h": Holder(), "w": torch.ones(1)}, tmp_path / "a", allow_pickle=True)
    with pytest.raises(ckptfast.UnsupportedTypeError, match="'h' is a pickled object"):
        next(iter_tensors(tmp_path / "a"))
    assert list(dict(iter_tensors(tmp_path / "a", exclude="h"))) == ["w"]


@pytest.mark.parametrize("writer", ["file", "torch"])
@pytest.mark.parametrize("key", ["w3", "w5"])
def test_damage_raises_in_place_of_its_tensor(tmp_path, writer, key):
    state, seen = weights(), []
    WRITERS[writer](state, tmp_path / "a")
    flip_a_bit_of(state[key].flatten()[-8:], tmp_path / "a")
    with pytest.raises(ckptfast.CorruptCheckpointError, match=key):
        seen.extend(name for name, _ in iter_tensors(tmp_path / "a"))
    assert seen == list(state)[: list(state).index(key)]
    assert not open_files(tmp_path)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("in_place", [False, True])
def test_a_replaced_checkpoint_gives_no_mixture(tmp_path, writer, in_place):
    old, path = weights(0), tmp_path / "a"
    WRITERS[writer](old, path)
    tensors = iter_tensors(path)
    found = dict([next(tensors)])
    if in_place and path.is_file():
        WRITERS[writer](weights(1), tmp_path / "b")
        path.write_bytes((tmp_path / "b").read_bytes())
    else:
        WRITERS[writer](weights(1), path)
    try:
        found.update(tensors)
        assert len(found) == len(old)
    except ckptfast.CheckpointError:
        pass
    assert [key for key in found if not torch.equal(found[key], old[key])] == []


def test_it_reads_ahead_and_an_abandoned_read_stops(tmp_path, monkeypatch):
    ckptfast.save(weights(), tmp_path / "a")
    read, began, ended = NativeCheckpoint.try_read, threading.Event(), threading.Event()

    def endless_after_the_first(self, requests, meter):
        if requests[0].tensor == 0:
            return read(self, requests, meter)
        began.set()
        try:
            while True:
                meter.advance(1)
        finally:
            ended.set()

    monkeypatch.setattr(NativeCheckpoint, "try_read", endless_after_the_first)
    for _ in iter_tensors(tmp_path / "a"):
        assert began.wait(60)
        assert open_files(tmp_path)
        break
    assert ended.is_set()
    assert not open_files(tmp_path)


MEASURE = """
import sys, ckptfast
from pathlib import Path

def peak():
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) << 10

iterate, total = ckptfast.iter_tensors, 0
before = peak()
for _, tensor in iterate(sys.argv[1]):
    total += tensor.nbytes
    del tensor
print(total, peak() - before)
left_open = iterate(sys.argv[1])
next(left_open)  # The program must end cleanly during a read.
"""


def test_memory_stays_within_the_largest_tensor_and_256_mb(tmp_path):
    large, small = torch.zeros(300 << 20, dtype=torch.uint8), torch.zeros(5 << 20)
    ckptfast.save([large, large, *[small] * 20, large], tmp_path / "a", compression="max")
    command = [sys.executable, "-c", MEASURE, tmp_path / "a"]
    total, peak = map(int, subprocess.check_output(command, stderr=subprocess.STDOUT).split())
    assert total == 1300 << 20
    assert large.nbytes <= peak < large.nbytes + 256e6
