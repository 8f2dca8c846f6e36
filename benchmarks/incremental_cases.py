"""The cases of `benchmarks.incremental`. Each checks what it reads back, and yields its figures."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import torch
from torch import nn

import ckptfast
from benchmarks import files, steps, training, workloads
from benchmarks.measure import Figures, interleave, timed
from benchmarks.memory import PeakMemory
from benchmarks.peers import PEERS
from benchmarks.settings import Outcome, Settings
from benchmarks.targets import Target, time_ratio
from benchmarks.tensors import copy_into
from benchmarks.training import State, Training
from tests.support import s3
from tests.support.identical import blank_like, check_identical

LORA_MODEL = "distilbert/distilgpt2"
LORA_RANK = 8
LATENCY = 0.02
_SLOTS = ("weight", "exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class Trial:
    folder: Path
    nbytes: float
    """The size to which recorded bf16 weights are repeated."""
    repeats: int


def lora(trial: Trial) -> Iterator[Target]:
    yield from _lora(trial, LORA_MODEL, training.pretrained(LORA_MODEL)).targets


def run_lora(settings: Settings, workload: str) -> Outcome:
    """The same case, as a suite."""
    trial = Trial(settings.folder, 0, settings.repeats)
    if workload == "builtin-lora":
        return _lora(trial, "a built-in transformer", training.builtin(settings.size * 1e9 / 4))
    return _lora(trial, LORA_MODEL, training.pretrained(LORA_MODEL))


def _lora(trial: Trial, model: str, run: Training) -> Outcome:
    run = _with_lora(run)
    live = {"model": run.model, "optimizer": run.optimizer}
    results: list[ckptfast.SaveResult] = []
    folder = trial.folder / "run"
    with ckptfast.Checkpointer(folder, incremental="reuse", on_commit=results.append) as ckpt:

        def ours() -> Figures:
            run.step()
            seconds = timed(lambda: ckpt.save(len(results), live, blocking=True))
            return {"s": seconds, "written_mb": results[-1].written_bytes / 1e6}

        def safetensors() -> Figures:
            run.step()
            with files.scratch(trial.folder) as place:
                seconds = timed(lambda: PEERS["safetensors"].save(run.state(), place / "file"))
                return {"s": seconds, "written_mb": files.stored_bytes(place) / 1e6}

        contestants = {"ckptfast": ours, "safetensors": safetensors}
        contestants["moonclip"] = _Moonclip(run, trial.folder / "moonclip")
        ours()
        times = interleave(contestants, trial.repeats)

        # The saves so far were blocking, so this one finds no snapshot buffer to use again.
        before = {key: tensor.clone() for key, tensor in run.state().items()}
        run.step()
        with PeakMemory() as memory:
            ckpt.save(len(results), live)
            ckpt.wait()
    check_identical(ckptfast.load(results[-1].path)["model"], run.model.state_dict())
    changed = {key: now for key, now in run.state().items() if not torch.equal(now, before[key])}
    raw, written = workloads.nbytes(changed), results[-1].written_bytes
    alone = ckptfast.save(changed, trial.folder / "changed").stored_bytes
    case = f'LoRA with "reuse", {_mb(workloads.nbytes(before))}'
    theirs = times["moonclip"].median("written_mb")
    targets = [
        Target(
            f"{case}: bytes over the changed bytes",
            f"{_mb(written)}; {_mb(raw)} changed",
            written / raw,
            1.2,
            at_most=True,
        ),
        Target(
            "The same, over the changed tensors compressed",
            f"{_mb(written)}; {_mb(alone)}",
            written / alone,
            1.2,
            at_most=True,
        ),
        time_ratio("Its speed over safetensors with `fsync`", times, "safetensors", "ckptfast", 10),
        time_ratio("Its speed over moonclip's later saves", times, "moonclip", "ckptfast", None),
        Target(
            "Its bytes over moonclip's",
            f"{_mb(written)}; {_mb(theirs * 1e6)}" if theirs else "",
            written / (theirs * 1e6) if theirs else None,
            None,
        ),
        Target(
            "Memory of a background save, beyond the changed bytes",
            f"{_mb(memory.extra)} in all",
            (memory.extra - raw) / 1e6,
            64,
            " MB",
            at_most=True,
        ),
    ]
    description = f'LoRA on {model}, with incremental="reuse"'
    return Outcome(times, workloads.nbytes(before), [], description, targets)


class _Adapter(nn.Module):
    """A low-rank update to a layer that makes queries, keys and values."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.down = nn.Linear(width, LORA_RANK, bias=False)
        self.up = nn.Linear(LORA_RANK, 3 * width, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, _: nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> Any:
        return output + self.up(self.down(inputs[0]))


def _with_lora(run: Training) -> Training:
    torch.manual_seed(0)
    run.model.requires_grad_(False)
    for name, layer in list(run.model.named_modules()):
        if name.endswith((".c_attn", ".qkv")):
            layer.add_module("lora", adapter := _Adapter(min(layer.get_parameter("weight").shape)))
            layer.register_forward_hook(adapter)
    learning = [parameter for parameter in run.model.parameters() if parameter.requires_grad]
    run.optimizer, run.batch = torch.optim.AdamW(learning, lr=1e-4), 1
    run.step()  # Until then, half of each adapter has no gradient.
    return run


class _Moonclip:
    """Later saves by one manager, which keeps its base in memory."""

    def __init__(self, run: Training, folder: Path) -> None:
        self._run, self._folder, self._steps = run, folder, itertools.count()
        self._manager: Any = None

    def __call__(self) -> Figures:
        from moonclip import CheckpointManager

        if self._manager is None:
            options: dict[str, Any] = {"compression_level": 1, "async_save": False}
            self._manager = CheckpointManager(str(self._folder), **options)
            self._save()
        self._run.step()
        before = files.stored_bytes(self._folder)
        seconds = timed(self._save)
        return {"s": seconds, "written_mb": (files.stored_bytes(self._folder) - before) / 1e6}

    def _save(self) -> None:
        from moonclip.pytorch import flatten_state_dict

        tensors = flatten_state_dict(self._run.state(), "state", as_tensors=True)[0]
        self._manager.save_raw(next(self._steps), tensors)
        files.make_durable(self._folder)


class _Replay:
    """A module and its AdamW, which go back and forth between two recorded states."""

    def __init__(self, run: steps.Run, copies: int = 1) -> None:
        self._run = run
        self._names = list(run.fp32(0)) * copies
        weights = run.fp32(0)
        self._model = nn.ParameterList(torch.zeros_like(weights[name]) for name in self._names)
        self._optimizer = torch.optim.AdamW(self._model.parameters())
        for weight in self._model:
            moments = {slot: torch.zeros_like(weight) for slot in _SLOTS[1:]}
            self._optimizer.state[weight] = {"step": torch.zeros(()), **moments}
        self.live = {"model": self._model, "optimizer": self._optimizer}

    def go_to(self, save: int) -> None:
        for slot in _SLOTS:
            recorded = self._run.fp32(save % 2 * steps.STEPS, slot)
            for name, weight in zip(self._names, self._model, strict=True):
                self._optimizer.state[weight].get(slot, weight.detach()).copy_(recorded[name])

    def check(self, path: str) -> None:
        saved = ckptfast.load(path)
        check_identical(saved["model"], self._model.state_dict())
        for index, weight in enumerate(self._model):
            check_identical(saved["optimizer"]["state"][index], self._optimizer.state[weight])


def full_training(trial: Trial) -> Iterator[Target]:
    run = steps.load(workloads.MODEL)
    replay = _Replay(run, _copies(run.fp32(0), trial.nbytes))
    commits: list[tuple[float, ckptfast.SaveResult]] = []

    def save(ckpt: ckptfast.Checkpointer, numbers: Iterator[int]) -> Figures:
        replay.go_to(number := next(numbers))
        os.sync()  # so that the other's pruning does not fall on this save
        start = time.perf_counter()
        ckpt.save(number, replay.live, blocking=True)
        return {"s": commits[-1][0] - start}

    options: dict[str, Any] = {
        "keep_last": 1,
        "on_commit": lambda result: commits.append((time.perf_counter(), result)),
    }
    with (
        ckptfast.Checkpointer(trial.folder / "reuse", incremental="reuse", **options) as reuse,
        ckptfast.Checkpointer(trial.folder / "plain", **options) as plain,
    ):
        contestants = {
            "plain": partial(save, plain, itertools.count()),
            "reuse": partial(save, reuse, itertools.count()),
        }
        for warm_up in (*contestants.values(), *contestants.values()):
            warm_up()
        replay.check((result := commits[-1][1]).path)
        times = interleave(contestants, trial.repeats)
    name = f'Full training, {_mb(result.raw_bytes)}: time with "reuse" over without'
    yield time_ratio(name, times, "reuse", "plain", 1.05, at_most=True)


def training_deltas(trial: Trial) -> Iterator[Target]:
    for model in steps.FAMILIES:
        replay = _Replay(steps.load(model))
        results, fixed = (_save_replay(trial, replay, every) for every in (None, steps.CHAIN))
        shares = _shares(results)
        name = f'{model.partition("/")[2]} with AdamW, "delta", {steps.STEPS} steps apart'
        detail = f"{_mb(results[0].raw_bytes)} raw; a full save is {shares[0]:.1f}%"
        yield Target(f"{name}: bytes over raw", detail, shares[1], 74, "%", at_most=True)
        name = f"The same, as the mean of {len(shares)} saves with the full ones"
        detail = f"{fmean(_shares(fixed)):.2f}% with `full_every={steps.CHAIN}`"
        yield Target(name, detail, fmean(shares), None, "%")


def _save_replay(
    trial: Trial, replay: _Replay, full_every: int | None
) -> list[ckptfast.SaveResult]:
    results: list[ckptfast.SaveResult] = []
    with (
        files.scratch(trial.folder) as folder,
        ckptfast.Checkpointer(
            folder, incremental="delta", full_every=full_every, on_commit=results.append
        ) as ckpt,
    ):
        for number in range(steps.CHAIN):
            replay.go_to(number)
            ckpt.save(number, replay.live, blocking=True)
        replay.check(results[-1].path)
    return results


def _shares(results: list[ckptfast.SaveResult]) -> list[float]:
    return [100 * result.written_bytes / result.raw_bytes for result in results]


def restores(trial: Trial) -> Iterator[Target]:
    run = steps.load(workloads.MODEL)
    near = [run.bf16(step) for step in range(steps.CHAIN)]
    far = [run.bf16(step % 2 * steps.STEPS) for step in range(steps.CHAIN)]
    for states, full_every in itertools.product((near, far), (None, steps.CHAIN)):
        with files.scratch(trial.folder) as folder:
            yield _restore_chain(trial, folder, states, full_every)


def _restore_chain(
    trial: Trial, folder: Path, states: list[State], full_every: int | None
) -> Target:
    copies = _copies(states[0], trial.nbytes)
    live = blank_like(_repeated(states[0], copies))
    chain: list[ckptfast.SaveResult] = []
    with ckptfast.Checkpointer(
        folder / "run", incremental="delta", full_every=full_every, on_commit=chain.append
    ) as ckpt:
        for number, state in enumerate(states):
            copy_into(live, _repeated(state, copies))
            ckpt.save(number, live, blocking=True)
            if number > 1 and chain[-1].written_bytes > 1.5 * chain[-2].written_bytes:
                chain.pop()  # Chunks were stored whole again, so their chains had ended.
                break
    expected = _repeated(states[len(chain) - 1], copies)
    copy_into(live, expected)
    ckptfast.save(live, folder / "plain")

    def restore(path: Path) -> Figures:
        for tensor in live.values():
            tensor.zero_()
        files.drop_cache(folder)
        seconds = timed(lambda: ckptfast.restore(live, path))
        check_identical(live, expected)
        return {"s": seconds}

    paths = {"chain": Path(chain[-1].path), "plain": folder / "plain"}
    times = interleave({name: partial(restore, p) for name, p in paths.items()}, trial.repeats)
    if full_every is None:
        name = (
            f"Cold restore of {_mb(chain[0].raw_bytes)} at the end of a chain, "
            f"{_changed(states[: len(chain)]):.1%} changed in each save: time over a plain one"
        )
    else:
        name = f"The same with `full_every={full_every}`"
    target = time_ratio(name, times, "chain", "plain", None if full_every else 2, at_most=True)
    cycle = f"a chain of {len(chain)} saves, with a mean of {fmean(_shares(chain)):.1f}% of raw"
    return replace(target, workload=f"{target.workload}; {cycle}")


def follower(trial: Trial) -> Iterator[Target]:
    environment = {k: v for k, v in os.environ.items() if not k.startswith("AWS_")}
    with (
        mock.patch.dict(os.environ, environment | s3.ENVIRONMENT, clear=True),
        s3.moto_server() as port,
        s3.Proxy(port, LATENCY) as proxy,
    ):
        yield from _follow(trial, port, proxy)


def _follow(trial: Trial, port: int, proxy: s3.Proxy) -> Iterator[Target]:
    import s3fs
    from safetensors.torch import load, save

    run, url = steps.load(workloads.MODEL), "s3://benchmark/run"
    copies = _copies(run.bf16(0), trial.nbytes)
    first = _repeated(run.bf16(0), copies)
    live, followed, loaded = blank_like(first), blank_like(first), blank_like(first)
    copy_into(live, first)
    direct, slow = s3.direct_client(port), s3.direct_client(proxy.port)
    direct.create_bucket(Bucket="benchmark")
    direct.put_object(Bucket="benchmark", Key="peer", Body=save(live))
    slow_options = s3.options_for(proxy.port)
    filesystem = s3fs.S3FileSystem(use_listings_cache=False, **slow_options)
    filesystem.size("benchmark/peer")  # Connections are not part of the race.
    slow.head_object(Bucket="benchmark", Key="peer")

    def peer(fetch: Callable[[], bytes]) -> Figures:
        seconds = timed(lambda: copy_into(loaded, load(fetch())))
        check_identical(loaded, first)
        return {"s": seconds}

    results: list[ckptfast.SaveResult] = []
    with ckptfast.Checkpointer(
        url,
        incremental="delta",
        full_every=20,
        on_commit=results.append,
        storage_options=s3.options_for(port),
    ) as ckpt:
        reader = ckptfast.Follower(url, followed, storage_options=slow_options)

        def ours() -> Figures:
            copy_into(live, _repeated(run.bf16(len(results)), copies))
            ckpt.save(len(results), live, blocking=True)
            proxy.reset()
            seconds = timed(reader.update)
            check_identical(followed, live)
            written = results[-1].written_bytes
            figures = {"fetched": proxy.bytes_down / written, "delta": written}
            figures["requests"] = len(proxy.requests)
            return {"s": seconds, "poll": timed(reader.update), **figures}

        ours()
        peers = {
            "one GET": partial(
                peer, lambda: slow.get_object(Bucket="benchmark", Key="peer")["Body"].read()
            ),
            "s3fs": partial(peer, partial(filesystem.cat_file, "benchmark/peer")),
        }
        times = interleave({"ckptfast": ours, **peers}, trial.repeats)
    fastest = min(peers, key=lambda name: times[name].median("s") or float("inf"))
    name = f"A follower of {_mb(results[0].raw_bytes)}, one step behind: speed over safetensors"
    yield time_ratio(name, times, fastest, "ckptfast", 10)
    fetched, delta, requests = map(times["ckptfast"].median, ("fetched", "delta", "requests"))
    detail = f"a delta of {_mb(delta)}; {requests:g} requests" if delta else ""
    yield Target("Its bytes fetched over the delta", detail, fetched, 1.2, at_most=True)
    poll = times["ckptfast"].median("poll")
    yield Target("Its look at a run with nothing new", "", poll and 1e3 * poll, None, " ms")


def _copies(state: State, nbytes: float) -> int:
    return max(1, round(nbytes / workloads.nbytes(state)))


def _repeated(state: State, copies: int) -> State:
    """The same tensors under more names. Copy them before a save, which would find them tied."""
    return {f"{copy}.{name}": tensor for copy in range(copies) for name, tensor in state.items()}


def _changed(states: list[State]) -> float:
    """The mean share of the elements that differ from one state to the next."""
    pairs = [(old[name], new[name]) for old, new in itertools.pairwise(states) for name in old]
    return sum(int((a != b).sum()) for a, b in pairs) / sum(a.numel() for a, _ in pairs)


def _mb(nbytes: float) -> str:
    return f"{nbytes / 1e6:.{0 if nbytes >= 1e7 else 2}f} MB"
