"""States that change as training changes them, and a look into incremental checkpoints."""

import contextlib
import os
from unittest import mock

import torch

import ckptfast
from ckptfast.storage.local import LocalLocation
from tests.support.reference_reader import DELTA, ROW, read_manifest, shard_paths

CHUNK = 1 << 20


def weights(nbytes, seed, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(seed)
    return (torch.randn(nbytes // dtype.itemsize, generator=generator) * 0.02).to(dtype)


def nudge(tensor, seed, share=0.02):
    """Move a share of the elements by one unit in the last place."""
    bits = tensor.view({2: torch.int16, 4: torch.int32}[tensor.element_size()])
    chosen = torch.rand(bits.shape, generator=torch.Generator().manual_seed(seed)) < share
    bits += chosen.to(bits.dtype)


def copy_of(state):
    return {key: v.clone() if isinstance(v, torch.Tensor) else v for key, v in state.items()}


def assert_all_load(run, expected, steps=None, **options):
    """Each listed step verifies, and loads as ``expected[step]``. Returns the steps."""
    steps = ckptfast.Checkpointer(run, **options).steps() if steps is None else steps
    for step in steps:
        loaded = ckptfast.load(run, step=step, **options)
        torch.testing.assert_close(loaded, expected[step], rtol=0, atol=0, equal_nan=True)
        assert ckptfast.verify(f"{run}/step-{step:08}.ckpt", **options).ok
    return steps


def without_links():
    return mock.patch.object(LocalLocation, "hard_link", return_value=False)


def links(enabled):
    return contextlib.nullcontext() if enabled else without_links()


def shards_in(folder):
    return sorted(folder.rglob("*.shard"))


def needed_shards(run):
    return {path for root in run.glob("step-*/root.ckpt") for path in shard_paths(root.parent)}


def reused_and_deltas(run, step):
    """How many chunks a step reuses, and how many it stores as deltas."""
    folder = run / f"step-{step:08}.ckpt"
    own = (folder / "root.ckpt").read_bytes()[16:32].hex()
    tables = [read_manifest(path.read_bytes())[1]["chunks"] for path in folder.glob(f"{own}-*")]
    rows = [row[6:8] for table in tables for row in ROW.iter_unpack(table)]
    return sum(file > 0 for file, _ in rows), rows.count((0, DELTA))


def disk_usage(folder):
    """Each file once, however many names it has."""
    return sum({(s := os.stat(p)).st_ino: s.st_size for p in shards_in(folder)}.values())
