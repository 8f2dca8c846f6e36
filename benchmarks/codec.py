"""The codec alone on one core, beside ZipNN: ``python -m benchmarks.codec``.

ckptfast's times include its checksums; ZipNN has none. ZipNN is timed on pieces of several sizes,
each a fresh clone that is still in the cache, and its best time counts. Its size is that of whole
tensors, which is its smallest. Every round trip is checked.
"""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from benchmarks import workloads
from benchmarks.measure import Figures, Result, interleave
from benchmarks.tables import print_table, with_spread
from ckptfast import _native

HELD_OUT = "google/flan-t5-small"  # Never tune on this one.
WORKLOADS = ("weights", "train", "openai-community/gpt2", HELD_OUT)
ZIPNN_PIECES = {"ZipNN, 1 MiB pieces": 1 << 20, "ZipNN, 4 MiB pieces": 4 << 20}
ZIPNN_WHOLE = "ZipNN, whole tensors"

# The values of Element and Effort in csrc/codec/chunk.h.
ELEMENTS = {torch.float16: 6, torch.bfloat16: 7, torch.float32: 8}
EFFORTS = {"fast": 1, "max": 2}

Tensors = Sequence[torch.Tensor]


def figures(tensors: Tensors, runs: Sequence[tuple[int, float, float]]) -> Figures:
    """Sums (stored bytes, encode seconds, decode seconds) into a percentage and two GB/s."""
    raw = sum(tensor.nbytes for tensor in tensors)
    stored, encode, decode = (sum(column) for column in zip(*runs, strict=True))
    return {"size": 100 * stored / raw, "encode": raw / encode / 1e9, "decode": raw / decode / 1e9}


def run_ckptfast(tensors: Tensors, effort: str) -> Figures:
    runs = [
        _native.time_codec(t.data_ptr(), t.nbytes, ELEMENTS[t.dtype], EFFORTS[effort])
        for t in tensors
    ]
    return figures(tensors, runs)


def run_zipnn(tensors: Tensors, piece_size: int | None) -> Figures:
    from zipnn import ZipNN

    codec = ZipNN(input_format="torch", threads=1)
    runs = []
    for tensor in tensors:
        for piece in tensor.split((piece_size or tensor.nbytes) // tensor.itemsize):
            clone = piece.clone()  # ZipNN reorders its input in place.
            start = time.perf_counter()
            stored = codec.compress(clone)
            middle = time.perf_counter()
            back = codec.decompress(stored)
            runs.append((len(stored), middle - start, time.perf_counter() - middle))
            if not torch.equal(back.view(torch.uint8), piece.view(torch.uint8)):
                raise RuntimeError("ZipNN returned other bytes")
    return figures(tensors, runs)


def measure(workload: str, repeats: int) -> dict[str, Result]:
    state = workloads.load(workload)
    tensors = [t.view(-1) for t in state.values() if t.dtype in ELEMENTS and t.numel() > 0]
    for_speed = {"fast": partial(run_ckptfast, tensors, "fast")}
    for_speed |= {name: partial(run_zipnn, tensors, size) for name, size in ZIPNN_PIECES.items()}
    for_size = {
        "max": partial(run_ckptfast, tensors, "max"),
        ZIPNN_WHOLE: partial(run_zipnn, tensors, None),
    }
    return interleave(for_speed, repeats) | interleave(for_size, 1)


def speedup(results: dict[str, Result], metric: str) -> str:
    ours = results["fast"].median(metric)
    theirs = max(results[name].median(metric) or 0 for name in (*ZIPNN_PIECES, ZIPNN_WHOLE))
    return f"{ours / theirs:.1f}x" if ours and theirs else ""


def report(workload: str, results: dict[str, Result]) -> None:
    rows = [
        [
            name,
            result.error or f"{result.median('size'):.2f}%",
            with_spread(result.samples.get("encode")),
            with_spread(result.samples.get("decode")),
        ]
        for name, result in results.items()
    ]
    rows.append(["fast / best ZipNN", "", speedup(results, "encode"), speedup(results, "decode")])
    title = f"{workload}: {workloads.describe(workload)}"
    print_table(title, ["codec", "size", "encode, GB/s", "decode, GB/s"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, help="or Hugging Face models")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--json", type=Path, help="also write every sample to this file")
    options = parser.parse_args()
    torch.set_num_threads(1)
    measured = {}
    for workload in options.workloads:
        measured[workload] = measure(workload, options.repeats)
        report(workload, measured[workload])
    if options.json:
        content = {w: {n: r.to_json() for n, r in rs.items()} for w, rs in measured.items()}
        options.json.write_text(json.dumps(content, indent=1) + "\n")
    if any(results[effort].error for results in measured.values() for effort in EFFORTS):
        raise SystemExit("ckptfast failed: see above")


if __name__ == "__main__":
    main()
