"""What ckptfast sets out to reach, worked out from the figures of one run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from benchmarks.measure import Result
from benchmarks.tables import print_table, with_spread

_FAST_SIZES = {"weights": (68.0, 67.5), "train": (85.5, 84.5)}
_SAVE_LEADS = {"weights": 1.6, "train": 1.4}


@dataclass(frozen=True)
class Target:
    name: str
    workload: str
    measured: float | None
    bound: float | None
    """`None` for a figure that is only reported."""
    unit: str = "x"
    at_most: bool = False

    @property
    def shown(self) -> str:
        return "" if self.measured is None else f"{self.measured:.2f}{self.unit}"

    @property
    def goal(self) -> str:
        if self.bound is None:
            return ""
        return f"{'at most' if self.at_most else 'at least'} {self.bound:g}{self.unit}"

    @property
    def verdict(self) -> str:
        if self.measured is None:
            return "not measured"
        if self.bound is None:
            return ""
        met = self.measured <= self.bound if self.at_most else self.measured >= self.bound
        return "met" if met else "missed"

    @property
    def cells(self) -> list[str]:
        return [self.name, self.shown, self.goal, self.verdict, self.workload]


class _Run:
    def __init__(self, entry: dict[str, Any]) -> None:
        self.workload: str = entry["workload"]
        self.raw_bytes: int = entry["raw_bytes"]
        self.on_gpu = entry.get("device", "cpu") != "cpu"
        self._rows: dict[str, Any] = entry["rows"]

    def medians(self, metric: str) -> dict[str, float]:
        return {
            name: row["metrics"][metric]["median"]
            for name, row in self._rows.items()
            if metric in row["metrics"]
        }

    def ratio(self, metric: str, top: str, bottom: str = "ckptfast") -> float | None:
        medians = self.medians(metric)
        return medians[top] / medians[bottom] if {top, bottom} <= medians.keys() else None

    def speed(self, what: str, metric: str, peer: str, bound: float | None) -> Target:
        """How many times as fast as `peer` ckptfast is."""
        shown = peer if metric == "save_s" else peer.replace("torch.save", "torch.load")
        return Target(f"{what}, speed over {shown}", self.workload, self.ratio(metric, peer), bound)

    def lead(self, what: str, metric: str, bound: float | None) -> Target:
        """How many times as fast as the fastest peer ckptfast is."""
        peers = {k: v for k, v in self.medians(metric).items() if not k.startswith("ckptfast")}
        fastest = min(peers, key=peers.__getitem__, default="none ran")
        name = f"{what}, speed over the fastest peer ({fastest})"
        return Target(name, self.workload, self.ratio(metric, fastest), bound)


def time_ratio(
    name: str,
    times: Mapping[str, Result],
    over: str,
    under: str,
    bound: float | None,
    at_most: bool = False,
    metric: str = "s",
) -> Target:
    """One contestant's median time over another's."""
    a, b = times[over].median(metric), times[under].median(metric)
    detail = "; ".join(
        f"{who} {with_spread(samples)} s"
        if (samples := times[who].samples.get(metric))
        else f"{who} {times[who].error}"
        for who in (over, under)
    )
    return Target(name, detail, a / b if a and b else None, bound, at_most=at_most)


def print_targets(title: str, targets: Iterable[Target]) -> None:
    if rows := [target.cells for target in targets]:
        print_table(title, ["Case", "Measured", "Target", "", "From"], rows)


def evaluate(entry: dict[str, Any], in_memory: bool) -> Iterator[Target]:
    """The targets of one entry of a report's ``runs``."""
    run = _Run(entry)
    yield from (Target(**fields) for fields in entry.get("targets", ()))
    match entry["suite"]:
        case "roundtrip":
            yield from _on_tmpfs(run) if in_memory else _on_disk(run)
            yield from _warm_loads(run)
            yield from _sizes(run)
        case "load-pretrained":
            yield run.lead("warm load_pretrained", "warm_live_s", 2 if run.on_gpu else None)
        case "memory":
            for what, metric in (("save", "save_extra_mb"), ("restore", "live_extra_mb")):
                extra = run.medians(metric).get("ckptfast")
                yield Target(f"extra memory of a {what}", run.workload, extra, 256, " MB", True)
        case "stall":
            yield from _stalls(run)
        case "small":
            yield run.speed("durable save", "save_s", "torch.save", 2)
            yield run.speed("warm load", "warm_new_s", "torch.save", 2)
        case "threads":
            scaling = run.ratio("fast_gbps", "x2", "x1")
            yield Target("null sink, 2 threads over 1", run.workload, scaling, 1.8)


def _on_disk(run: _Run) -> Iterator[Target]:
    yield run.speed("durable save", "save_s", "safetensors", 1.25)
    lead = 2 if run.on_gpu else _SAVE_LEADS.get(run.workload.removeprefix("builtin-"))
    yield run.lead("durable save", "save_s", lead)
    share, disk_gbps = None, max(run.medians("write_gbps").values(), default=None)
    if disk_gbps and (seconds := run.medians("save_s").get("ckptfast")):
        percent = run.medians("size_percent")["ckptfast"]
        share = percent * run.raw_bytes / seconds / 1e9 / disk_gbps
    yield Target("stored bytes a second, of the best raw write", run.workload, share, 90, "%")
    yield run.lead("cold load into live tensors", "cold_live_s", 1.5)
    yield run.speed("cold load into new tensors", "cold_new_s", "torch.save", 1)


def _on_tmpfs(run: _Run) -> Iterator[Target]:
    yield run.speed("save to tmpfs", "save_s", "safetensors", 1)
    size = run.medians("size_percent").get("ckptfast")
    yield Target('size with "auto" on tmpfs (100% is backed off)', run.workload, size, None, "%")


def _warm_loads(run: _Run) -> Iterator[Target]:
    for kind in ("new", "live"):
        what, metric = f"warm load into {kind} tensors", f"warm_{kind}_s"
        yield run.speed(what, metric, "torch.save", 2)
        yield run.speed(what, metric, "safetensors", 2 if run.on_gpu else {"live": 1}.get(kind))


def _sizes(run: _Run) -> Iterator[Target]:
    """The bounds were set for particular weights, and say nothing about others."""
    size = run.medians("size_percent").get("ckptfast-fast")
    for bound in _FAST_SIZES.get(run.workload, (None,)):
        yield Target('size with "fast"', run.workload, size, bound, "%", at_most=True)


def _stalls(run: _Run) -> Iterator[Target]:
    for ours, bound in (("ckptfast.save_async", 3), ("ckptfast overlapped", 20)):
        for theirs in ("dcp.async_save", "dcp.async_save, reused buffers"):
            ratio = run.ratio("stall_s", theirs, ours)
            yield Target(f"stall of {theirs} over {ours}", run.workload, ratio, bound)
    ratio = run.ratio("stall_s", "ckptfast.save_async", "plain copy")
    name = "stall of ckptfast.save_async over a plain copy"
    yield Target(name, run.workload, ratio, 1.3, at_most=True)
