"""`save`, `save_async`, `load` and `restore`, in a process that has called them before."""

from __future__ import annotations

import gc
import pickle
import random
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

import ckptfast
from benchmarks import files
from benchmarks.calls.trial import (
    LIBRARIES,
    OURS,
    SAFETENSORS,
    SUFFIXES,
    TORCH,
    Clock,
    Sides,
    Trial,
    check_equal,
    check_file,
    scramble,
    write,
)
from benchmarks.peers import PEERS, dcp_writer
from benchmarks.tensors import host_buffers
from benchmarks.training import State
from tests.support.identical import blank_like, check_identical


def save(trial: Trial) -> Sides:
    state = trial.state

    def side(library: str, clock: Clock, folder: Path) -> None:
        path = folder / f"saved{SUFFIXES[library]}"
        with clock:
            write(library, state, path)
        check_file(path, state)

    return {library: partial(side, library) for library in LIBRARIES}


def save_async(trial: Trial) -> Sides:
    """The stall of a later save. DCP copies into buffers that it keeps."""
    from torch.distributed.checkpoint.staging import BlockingAsyncStager
    from torch.distributed.checkpoint.state_dict_saver import async_save

    state: dict[str, Any] = trial.state
    stager = BlockingAsyncStager(cache_staged_state_dict=True)
    stager.state_dict_cache = dict(host_buffers(state))

    def ours(clock: Clock, folder: Path) -> None:
        with clock:
            pending = ckptfast.save_async(state, folder / "saved")
        pending.result()
        check_file(folder / "saved", state)

    def dcp(clock: Clock, folder: Path) -> None:
        writer = dcp_writer(folder)
        with clock:
            future: Any = async_save(
                state, storage_writer=writer, async_stager=stager, no_dist=True
            )
        future.result()
        if trial.is_first("DCP"):  # It reads many tensors back very slowly.
            check_dcp(folder, state)

    return {OURS: ours, "DCP": dcp}


def check_dcp(folder: Path, expected: State) -> None:
    PEERS["dcp"].restore(targets := blank_like(expected), folder)
    check_identical(targets, expected)


def load(trial: Trial) -> Sides:
    def side(library: str, clock: Clock, _: Path) -> None:
        path, read = trial.saved(library), LIBRARIES[library].load
        assert read is not None
        with clock:
            loaded = read(path, "cpu")
        check_identical(loaded, trial.state)

    return {library: partial(side, library) for library in LIBRARIES}


def load_select(trial: Trial) -> Sides:
    """One tensor of each layer. The peers copy it out of a mapped file."""
    wanted = {key: trial.state[key] for key in list(trial.state)[::4]}

    def from_safetensors(path: Path) -> State:
        with safe_open(path, "pt") as file:
            return {key: file.get_tensor(key).clone() for key in wanted}

    def from_torch(path: Path) -> State:
        mapped = torch.load(path, mmap=True, weights_only=False)
        return {key: mapped[key].clone() for key in wanted}

    def side(library: str, read: Callable[[Path], State], clock: Clock, _: Path) -> None:
        path = trial.saved(library)
        with clock:
            loaded = read(path)
        check_identical(loaded, wanted)

    return {
        OURS: partial(side, OURS, partial(ckptfast.load, select=list(wanted))),
        TORCH: partial(side, TORCH, from_torch),
        SAFETENSORS: partial(side, SAFETENSORS, from_safetensors),
    }


def iter_tensors(trial: Trial) -> Sides:
    """Each tensor is copied to its place and dropped, as a server does."""

    def from_safetensors(path: Path) -> Iterator[tuple[str, torch.Tensor]]:
        with safe_open(path, "pt") as file:
            yield from ((key, file.get_tensor(key)) for key in file.offset_keys())

    def side(library: str, clock: Clock, _: Path) -> None:
        path = trial.saved(library)
        targets = {key: torch.zeros_like(tensor) for key, tensor in trial.state.items()}
        with clock:
            for key, tensor in (ckptfast.iter_tensors if library == OURS else from_safetensors)(
                path
            ):
                targets[key].copy_(tensor)
        check_identical(targets, trial.state)

    return {library: partial(side, library) for library in (OURS, SAFETENSORS)}


def restore(
    trial: Trial, *, file: str | None = None, dtype: torch.dtype | None = None, cold: bool = False
) -> Sides:
    """The peers map a file and copy from it. With `file`, both sides read that library's."""
    expected = {key: tensor.to(dtype or tensor.dtype) for key, tensor in trial.state.items()}
    targets = blank_like(expected)

    def side(library: str, clock: Clock, _: Path) -> None:
        path = trial.saved(file or library)
        scramble(targets)
        if cold:
            files.drop_cache(path)
        with clock:
            LIBRARIES[library].restore(targets, path)
        check_identical(targets, expected)

    return {library: partial(side, library) for library in ((OURS, file) if file else LIBRARIES)}


restore_cold = partial(restore, cold=True)
restore_cast = partial(restore, dtype=torch.float32)
restore_safetensors = partial(restore, file=SAFETENSORS)
restore_torch = partial(restore, file=TORCH)


def _rows(trial: Trial, seed: int, nested: bool) -> list[dict[str, Any]]:
    """A log of metrics. A large one has 100,000 rows."""
    rng = random.Random(seed)
    return [
        {"step": seed + step, "loss": rng.random(), "lr": rng.random()}
        | ({"scores": [rng.random(), rng.random()]} if nested else {"split": "train"})
        for step in range(max(2, round(trial.spec.nbytes / 4800)))
    ]


def load_dicts(trial: Trial, *, nested: bool = False, into_live: bool = False) -> Sides:
    """A list of small dicts, beside plain unpickling."""
    state = {"history": _rows(trial, 0, nested)}
    expected, path, pickled = repr(state), trial.folder / "ours", trial.folder / "pickled"
    ckptfast.save(state, path)
    files.fill_cache(path)
    pickled.write_bytes(pickle.dumps(state))

    def side(read: Callable[[], object], clock: Clock, _: Path) -> None:
        gc.collect()
        with clock:
            loaded = read()
        check_equal(repr(loaded), expected)

    def restoring(clock: Clock, _: Path) -> None:
        live = {"history": _rows(trial, 1, nested)}
        gc.collect()
        with clock:
            ckptfast.restore(live, path)
        check_equal(repr(live), expected)

    return {
        OURS: restoring if into_live else partial(side, lambda: ckptfast.load(path)),
        "pickle": partial(side, lambda: pickle.loads(pickled.read_bytes())),
    }


load_nested_dicts = partial(load_dicts, nested=True)
restore_dicts = partial(load_dicts, into_live=True)
