"""The copy of a shard to another node, beside gloo's own rate between the same two processes.

Run it with ``python -m benchmarks.node_copy``. Both processes are on this machine and talk over
loopback. A copy goes from tmpfs to tmpfs, and is checked and committed. It takes the pages of the
copy before it, as in a run that has begun to prune.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d

import ckptfast
from benchmarks.measure import Figures, Result, interleave, timed
from benchmarks.tables import print_table, with_spread
from ckptfast.format.names import step_name
from ckptfast.ranks.peers import Peers
from ckptfast.reading.copying import copy_container
from ckptfast.runtime.progress import Meter
from ckptfast.storage.pages import Pages

GLOO, COPY = "gloo's send and recv", "open and copy_container"
TARGET = 0.7
_NAME = step_name(1)
_TIMEOUT = 120.0


def _join(store: Any, rank: int) -> tuple[Any, Peers]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    gloo: Any = c10d.ProcessGroupGloo
    peers = Peers(c10d.PrefixStore("peers", store), rank, _TIMEOUT)
    return gloo(c10d.PrefixStore("plain", store), rank, 2), peers


def _hold(port: int, folder: str, size: int) -> None:
    pages, payload, wanted = Pages(folder, _TIMEOUT), torch.rand(size // 4), torch.ones(1)
    shard: Any = pages.folder / _NAME
    ckptfast.save(payload, shard, compression="none")
    group, peers = _join(c10d.TCPStore("127.0.0.1", port), 0)
    with closing(peers), peers.serving(pages.folder):
        while group.recv([wanted], 1, 0).wait() and wanted:
            group.send([payload], 1, 1).wait()


def measure(folder: Path, size: int, repeats: int) -> dict[str, Result]:
    store = c10d.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    holder = multiprocessing.get_context("spawn").Process(
        target=_hold, args=(store.port, str(folder / "holder"), size), daemon=True
    )
    holder.start()
    group, peers = _join(store, 1)
    pages = Pages(str(folder / "reader"), _TIMEOUT)
    target, received = pages.folder / _NAME, torch.zeros(size // 4)

    def plain() -> None:
        arrival = group.recv([received], 0, 1)
        group.send([torch.ones(1)], 0, 0).wait()
        arrival.wait()

    def copy() -> None:
        with closing(peers.open(0, _NAME)) as file:
            copy_container(file, target, Meter(_TIMEOUT))

    def rate_of_copy() -> Figures:
        target.remove()
        return {"GB/s": size / timed(copy) / 1e9}

    with closing(peers), closing(pages):
        plain()
        copy()
        contestants = {GLOO: lambda: {"GB/s": size / timed(plain) / 1e9}, COPY: rate_of_copy}
        results = interleave(contestants, repeats)
    group.send([torch.zeros(1)], 0, 0).wait()
    holder.join()
    if not ckptfast.verify(str(target)).ok:
        raise RuntimeError("the copy is damaged")
    return results


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dir", default="/dev/shm", help="a folder on tmpfs")
    parser.add_argument("--megabytes", type=int, default=1000, help="the size of the shard")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--json", type=Path, help="write the figures here")
    args = parser.parse_args(argv)

    with tempfile.TemporaryDirectory(dir=args.dir) as folder:
        results = measure(Path(folder), args.megabytes * 10**6, args.repeats)
    plain = results[GLOO].median("GB/s")
    rows = []
    for name, result in results.items():
        share = f"{rate / plain:.0%}" if plain and (rate := result.median("GB/s")) else result.error
        rows.append([name, with_spread(result.samples.get("GB/s")), share or ""])
    title = f"{args.megabytes:,} MB between two processes, over loopback"
    print_table(title, ["", "GB/s", f"of gloo's rate (target: {TARGET:.0%})"], rows)
    if args.json:
        args.json.write_text(json.dumps({name: r.to_json() for name, r in results.items()}))


if __name__ == "__main__":
    main()
