"""A 7B transformer in bf16, which leaves too little memory for a second copy.

Each library gets a new process, which saves the tensors and then loads back into the same ones.
"""

from __future__ import annotations

import shutil
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import xxhash

from benchmarks import files, memory, workloads
from benchmarks.isolation import Stopped, isolated
from benchmarks.measure import Figures, Result, timed
from benchmarks.peers import PEERS, warm_up
from benchmarks.settings import Outcome, Settings
from benchmarks.targets import Target, time_ratio
from benchmarks.training import State
from ckptfast.format.schema import CHUNK_SIZE
from tests.support.identical import check_identical

GIGABYTES = 13.48
SECONDS = 460
"""For all the libraries together, which leaves time to clean up within 8 minutes."""
RESERVE = 1.5e9
"""A library is stopped when the machine has less memory available."""

_ORDER = ("ckptfast", "safetensors", "torch.save", "dcp", "tensorizer", "torchsnapshot", "moonclip")


def shapes(gigabytes: float) -> dict[str, tuple[int, ...]]:
    """Those of Llama 2 7B, with another width for another size."""
    width = 16 * max(1, round(256 * (gigabytes / GIGABYTES) ** 0.5))
    hidden, words = width * 43 // 16, width * 125 // 16
    layer: dict[str, tuple[int, ...]] = {
        **{f"self_attn.{kind}_proj": (width, width) for kind in "qkvo"},
        **{f"mlp.{kind}_proj": (hidden, width) for kind in ("gate", "up")},
        "mlp.down_proj": (width, hidden),
        **{f"{kind}_layernorm": (width,) for kind in ("input", "post_attention")},
    }
    return {
        "embed_tokens.weight": (words, width),
        **{f"layers.{n}.{name}.weight": shape for n in range(32) for name, shape in layer.items()},
        "norm.weight": (width,),
        "lm_head.weight": (words, width),
    }


def stretches(state: State, pool: torch.Tensor) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """Each stretch of the tensors, beside the values that it has when `pool` repeats over them."""
    at = 0
    for name, tensor in state.items():
        rest = tensor.view(-1)
        while count := min(len(rest), len(pool) - at):
            yield name, rest[:count], pool[at : at + count]
            rest, at = rest[count:], (at + count) % len(pool)


def check_distinct(state: State) -> None:
    seen = set()
    for name, tensor in state.items():
        for chunk in tensor.view(-1).view(torch.uint8).split(CHUNK_SIZE):
            if (digest := xxhash.xxh3_128_digest(chunk.numpy().data)) in seen:
                raise ValueError(f"a chunk of {name} equals an earlier one")
            seen.add(digest)


def _trial(name: str, source: Path, gigabytes: float, folder: Path) -> Iterator[Figures]:
    peer, pool, path = PEERS[name], torch.load(source), folder / "checkpoint"
    state = {key: torch.empty(shape, dtype=pool.dtype) for key, shape in shapes(gigabytes).items()}
    for _, stretch, values in stretches(state, pool):
        stretch.copy_(values)
    if name == "ckptfast":  # The others get the same bytes.
        check_distinct(state)
    with memory.PeakMemory() as saving:
        warm_up(peer, folder, "cpu")
        seconds = timed(lambda: peer.save(state, path))
    size = 100 * files.stored_bytes(path) / workloads.nbytes(state)
    yield {"save_s": seconds, "size_percent": size, "save_extra_mb": saving.extra / 1e6}
    for tensor in state.values():
        tensor.fill_(1)
    files.drop_cache(path)
    with memory.PeakMemory() as loading:
        seconds = timed(lambda: peer.restore(state, path))
    for key, stretch, values in stretches(state, pool):
        check_identical({key: stretch}, {key: values})
    kept = max(0, loading.base - saving.base)
    yield {"cold_live_s": seconds, "live_extra_mb": (kept + loading.extra) / 1e6}


def _write_pool(settings: Settings, workload: str, path: Path) -> None:
    tensors = workloads.load(workload, size=settings.size).values()
    pool = torch.cat([tensor.flatten() for tensor in tensors])
    # With an odd length, each repeat falls differently on chunks, and on the blocks of a disk.
    torch.save(pool[: (len(pool) - 1) | 1], path)
    files.make_durable(path)


def run(settings: Settings, workload: str) -> Outcome:
    deadline = time.monotonic() + SECONDS
    nbytes = sum(2 * torch.Size(shape).numel() for shape in shapes(settings.large_size).values())
    description = f"the shape of a 7B transformer, filled with {workloads.describe(workload)}"
    room = min(memory.available(), shutil.disk_usage(settings.folder).free)
    if settings.in_memory or room < nbytes + 2 * RESERVE:
        note = f"Skipped: it needs {(nbytes + 2 * RESERVE) / 1e9:.0f} GB of memory, and of a disk."
        return Outcome({}, nbytes, [note], description)
    _write_pool(settings, workload, source := settings.folder / "pool")
    rows = {name: Result() for name in _ORDER if name in settings.peers}
    for name, row in rows.items():
        if (left := deadline - time.monotonic()) <= 0:
            row.error = "out of time: not started"
            continue
        with files.scratch(settings.folder) as folder:
            trial = partial(_trial, name, source, settings.large_size, folder)
            try:
                for figures in isolated(trial, left, reserve=RESERVE):
                    row.samples |= {metric: [value] for metric, value in figures.items()}
            except Stopped as error:
                row.error = str(error)
                if row.error.startswith("failed"):  # Its save may have been wrong.
                    row.samples.clear()
    note = (
        "One sample each, in turn. The weights repeat, and no two chunks are equal. Extra memory "
        "includes imports and what the save kept, and leaves out mapped files. A save is unchecked "
        "if its load was stopped."
    )
    return Outcome(rows, nbytes, [note], description, list(_targets(rows, nbytes)))


def _targets(rows: dict[str, Result], nbytes: int) -> Iterator[Target]:
    if "ckptfast" not in rows:
        return
    for what, seconds, extra in (
        (f"Save of {nbytes / 1e9:.3g} GB", "save_s", "save_extra_mb"),
        ("Its cold load", "cold_live_s", "live_extra_mb"),
    ):
        yield Target(f"{what}: extra memory", "", rows["ckptfast"].median(extra), 256, " MB", True)
        times = {name: row.median(seconds) for name, row in rows.items() if name != "ckptfast"}
        if finished := [(time, name) for name, time in times.items() if time]:
            name = f"{what}: speed over the fastest peer"
            yield time_ratio(name, rows, min(finished)[1], "ckptfast", None, metric=seconds)
