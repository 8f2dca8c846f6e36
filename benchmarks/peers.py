"""How each library saves and loads a flat dict of tensors, with its fastest settings.

Imports are local, so that a missing library fails its own row only.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

import ckptfast
from benchmarks.files import make_durable, scratch
from benchmarks.memory import discard_pages
from benchmarks.settings import CORES
from benchmarks.tensors import copy_into
from benchmarks.training import State

IO_THREADS = min(max(CORES, 4), 16)


@dataclass(frozen=True)
class Peer:
    settings: str
    save: Callable[[State, Path], object]
    """Returns once the checkpoint is on stable storage."""
    restore: Callable[[State, Path], object]
    """Fills live tensors."""
    load: Callable[[Path, str], State] | None = None
    """Returns new tensors on a device, with no byte left to be paged in."""


def warm_up(peer: Peer, parent: Path, device: str) -> None:
    """Keeps imports and other one-time work out of the first sample."""
    tiny = {"tensor": torch.ones(1024, device=device)}
    with scratch(parent) as folder:
        peer.save(tiny, folder / "checkpoint")
        peer.restore(tiny, folder / "checkpoint")
        if peer.load is not None:
            peer.load(folder / "checkpoint", device)


def _ckptfast_save(compression: Any, state: State, path: Path) -> None:
    ckptfast.save(state, path, compression=compression)


def _ckptfast_restore(targets: State, path: Path) -> None:
    ckptfast.restore(targets, path)


def _ckptfast_load(path: Path, device: str) -> State:
    state: State = ckptfast.load(path, device)
    return state


def _torch_save(state: State, path: Path, *, crc: bool = False) -> None:
    before = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(crc)
    try:
        torch.save(state, path)
    finally:
        torch.serialization.set_crc32_options(before)
    make_durable(path)


def _torch_restore(targets: State, path: Path) -> None:
    copy_into(targets, torch.load(path, "cpu", mmap=True, weights_only=False))


def _torch_load(path: Path, device: str, *, weights_only: bool = False) -> State:
    state: State = torch.load(path, device, weights_only=weights_only)
    return state


def _safetensors_save(state: State, path: Path) -> None:
    from safetensors.torch import save_file

    save_file(state, path)
    make_durable(path)


def _safetensors_restore(targets: State, path: Path) -> None:
    from safetensors.torch import load_file

    copy_into(targets, load_file(path))


def _safetensors_load(path: Path, device: str) -> State:
    from safetensors.torch import load_file

    if device != "cpu":
        return load_file(path, device)
    if "backend" in inspect.signature(load_file).parameters:
        return load_file(path, backend="pread")
    return {key: mapped.clone() for key, mapped in load_file(path).items()}


def dcp_writer(path: Path) -> Any:
    from torch.distributed.checkpoint.filesystem import FileSystemWriter

    return FileSystemWriter(path, thread_count=IO_THREADS, sync_files=True)


def _dcp_save(state: State, path: Path) -> None:
    from torch.distributed.checkpoint.state_dict_saver import save

    save(state, storage_writer=dcp_writer(path), no_dist=True)
    make_durable(path)


def _dcp_restore(targets: State, path: Path) -> None:
    from torch.distributed.checkpoint.state_dict_loader import load

    load(targets, checkpoint_id=path, no_dist=True)


def _tensorizer_save(state: State, path: Path) -> None:
    from tensorizer import TensorSerializer

    serializer = TensorSerializer(path)
    serializer.write_state_dict(state)
    serializer.close()
    make_durable(path)


def _tensorizer_restore(targets: State, path: Path) -> None:
    from tensorizer import TensorDeserializer

    device = next(iter(targets.values())).device
    with TensorDeserializer(str(path), device=device, num_readers=IO_THREADS) as loaded:
        copy_into(targets, loaded)
        _leaked.extend(tensor for tensor in loaded.values() if tensor.is_cpu)


# tensorizer 2.12 never frees the CPU tensors that it loads, so a long run would exhaust the memory.
_leaked: list[torch.Tensor] = []


def free_leaked() -> None:
    """Call it after a restore has been timed, so that no peer pays for it."""
    while _leaked:
        discard_pages(_leaked.pop())


def _torchsnapshot_save(state: State, path: Path) -> None:
    from torchsnapshot import Snapshot, StateDict

    Snapshot.take(str(path), {"state": StateDict(state)})
    make_durable(path)


def _torchsnapshot_restore(targets: State, path: Path) -> None:
    from torchsnapshot import Snapshot, StateDict

    Snapshot(str(path)).restore({"state": StateDict(targets)})


def _moonclip(path: Path) -> Any:
    from moonclip import CheckpointManager

    return CheckpointManager(
        str(path), compression_level=1, async_save=False, keep_base_in_memory=False
    )


def _moonclip_save(state: State, path: Path) -> None:
    from moonclip.pytorch import flatten_state_dict

    _moonclip(path).save_raw(0, flatten_state_dict(state, "state", as_tensors=True)[0])
    make_durable(path)


def _moonclip_restore(targets: State, path: Path) -> None:
    copy_into(targets, _moonclip(path).load_latest()[1]["state"])


PEERS = {
    "ckptfast": Peer(
        "defaults", partial(_ckptfast_save, "auto"), _ckptfast_restore, _ckptfast_load
    ),
    **{
        f"ckptfast-{mode}": Peer(
            f'compression="{mode}"', partial(_ckptfast_save, mode), _ckptfast_restore
        )
        for mode in ("none", "fast", "max")
    },
    "torch.save": Peer(
        "no CRC, weights_only=False, mmap into live tensors",
        _torch_save,
        _torch_restore,
        _torch_load,
    ),
    "torch.save-defaults": Peer(
        "defaults",
        partial(_torch_save, crc=True),
        lambda targets, path: copy_into(targets, _torch_load(path, "cpu", weights_only=True)),
        partial(_torch_load, weights_only=True),
    ),
    "safetensors": Peer(
        "mmap into live tensors", _safetensors_save, _safetensors_restore, _safetensors_load
    ),
    "dcp": Peer(f"torch.distributed.checkpoint, {IO_THREADS} writers", _dcp_save, _dcp_restore),
    "tensorizer": Peer(
        f"{IO_THREADS} readers, hashes not verified", _tensorizer_save, _tensorizer_restore
    ),
    "torchsnapshot": Peer("defaults", _torchsnapshot_save, _torchsnapshot_restore),
    "moonclip": Peer("zstd level 1, synchronous", _moonclip_save, _moonclip_restore),
}
DEFAULT_PEERS = tuple(name for name in PEERS if name != "torch.save-defaults")
