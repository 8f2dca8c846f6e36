"""Counts the requests that it takes to go on with a long run on S3. See ``object_store``."""

from __future__ import annotations

import hashlib
import multiprocessing
import pickle
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from operator import methodcaller
from pathlib import Path
from typing import Any

import torch

import ckptfast
from ckptfast.format.names import INDEX_NAME, step_name
from ckptfast.runs.index import write_index
from ckptfast.runs.listing import read_run
from ckptfast.storage import locate
from ckptfast.storage.s3.reader import version_tag_of
from tests.support import s3
from tests.support.forging import forge
from tests.support.threaded_ranks import ThreadedCheckpointer

CALLS = ("latest", "resume", "first save", "next save")
_PATIENCE = 600


def state_at(step: int) -> dict[str, torch.Tensor]:
    """More than the first request for a file fetches, as any real checkpoint is."""
    return {"w": torch.rand(16 << 10, generator=torch.Generator().manual_seed(step))}


def open_run(url: str, ranks: int, port: int) -> Any:
    return ThreadedCheckpointer(url, ranks, metric="loss", storage_options=s3.options_for(port))


def save(run: Any, step: int) -> None:
    run.save(step, state_at(step), metrics={"loss": 1 / (1 + step)}, blocking=True)


def old_steps(steps: int, ranks: int) -> dict[str, bytes]:
    """The files of a run with its index: one small save, given each step's summary in turn."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with closing(ThreadedCheckpointer(folder, ranks, metric="loss")) as run:
            run.save(0, {"w": torch.ones(4)}, metrics={"loss": 1}, blocking=True)
        (first,) = read_run(locate(folder)).entries
        assert first.summary is not None
        saved = {
            str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*.*") if p.is_file()
        }
        files, entries = {}, []
        for step in range(steps):
            facts: dict[str, Any] = {"step": step, "sequence": step + 1}
            facts |= {"created": time.time(), "metrics": {"loss": 1 / (1 + step)}}
            for name, data in saved.items():
                if name.endswith(".ckpt"):
                    data = forge(data, summary=methodcaller("update", facts))
                    entry = replace(
                        first,
                        location=locate(folder / step_name(step)),
                        summary=replace(first.summary, **facts),
                        version_tag=version_tag_of(hashlib.md5(data).hexdigest(), len(data)),
                    )
                    entries.append(entry)
                files[name.replace(step_name(0), step_name(step))] = data
        write_index(locate(folder), entries)
        return {**files, INDEX_NAME: (folder / INDEX_NAME).read_bytes()}


def add_step(url: str, ranks: int, step: int, port: int) -> None:
    with closing(open_run(url, ranks, port)) as run:
        save(run, step)


def count(url: str, ranks: int, last: int, proxy: s3.Proxy) -> dict[str, int]:
    """A new job's requests, over all of its ranks. It leaves two more steps in the run."""
    state = state_at(0)
    found: list[Any] = []
    with closing(open_run(url, ranks, proxy.port)) as run:
        calls: tuple[Callable[[], object], ...] = (
            lambda: found.append(run.first.latest),
            lambda: found.append(run.resume(state)),
            lambda: save(run, last + 1),
            lambda: save(run, last + 2),
        )
        counts = {}
        for name, call in zip(CALLS, calls, strict=True):
            proxy.reset()
            call()
            counts[name] = len(proxy.requests) - _renewals(proxy.requests, name)
    if found != [f"{url}/{step_name(last)}", last] or not state["w"].equal(state_at(last)["w"]):
        raise ckptfast.CheckpointError(f"{url} should go on from step {last}, but gave {found}")
    return counts


def _renewals(requests: list[s3.Request], call: str) -> int:
    """A lock is rewritten every few seconds, which counts the server's slowness and not the run."""
    puts = [r.key for r in requests if r.operation == "put" and "lock." in r.key]
    return len(puts) - len({key for key in puts if call == "first save" or "/.lock." not in key})


def _save_from(url: str, ranks: int, port: int, first: int) -> None:
    run = open_run(url, ranks, port)
    for step in range(first, first + 100):
        save(run, step)


def kill_writer(url: str, ranks: int, first: int, last: int, proxy: s3.Proxy) -> None:
    """Have a process commit steps ``first`` to ``last``, and kill it just before the next one."""
    commit = step_name(last + 1) + ("/root.ckpt" if ranks > 1 else "")
    rule = proxy.inject("hang", lambda r: r.operation == "put" and r.key.endswith(commit))
    arguments = url, ranks, proxy.port, first
    writer = multiprocessing.get_context("spawn").Process(target=_save_from, args=arguments)
    writer.start()
    try:
        if not rule.reached.wait(_PATIENCE):
            raise TimeoutError(f"the writer of {url} did not reach step {last + 1}")
    finally:
        writer.kill()
        writer.join()
        proxy.reset()


def measure(kept: int) -> Iterator[tuple[str, dict[str, int]]]:
    """Counts do not depend on the server's speed, so moto serves."""
    kinds = {"single files": 1, "2 ranks": 2}
    buckets = {
        f"ranks-{ranks}": {f"run/{name}": data for name, data in old_steps(kept - 1, ranks).items()}
        for ranks in kinds.values()
    }
    with tempfile.NamedTemporaryFile() as preload:
        Path(preload.name).write_bytes(pickle.dumps(buckets))
        with s3.moto_server(preload.name) as port, s3.Proxy(port) as proxy:
            for kind, ranks in kinds.items():
                url = f"s3://ranks-{ranks}/run"
                add_step(url, ranks, kept - 1, port)
                yield kind, count(url, ranks, kept - 1, proxy)
                # Three commits are the most that a writer makes without updating the index.
                kill_writer(url, ranks, kept + 2, kept + 4, proxy)
                yield f"{kind}, after a kill", count(url, ranks, kept + 4, proxy)
