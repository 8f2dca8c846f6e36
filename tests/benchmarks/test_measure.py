import importlib

import pytest
import torch

from benchmarks.measure import interleave
from benchmarks.memory import PeakMemory
from benchmarks.peers import PEERS, Peer
from benchmarks.settings import Settings
from benchmarks.suites import roundtrip
from tests.support.identical import WrongResultError, check_identical


def test_each_round_runs_everyone_and_starts_with_another():
    order = []
    results = interleave({n: lambda n=n: order.append(n) or {"s": len(order)} for n in "abc"}, 3)
    assert "".join(order) == "abcbcacab"
    assert results["a"].median("s") == 6


def test_a_failing_or_missing_contestant_is_reported_and_the_rest_go_on():
    once = iter([{"s": 1.0}])
    contestants = {
        "flaky": lambda: next(once),
        "missing": lambda: importlib.import_module("no_such_peer"),
        "fine": lambda: {"s": 2.0},
    }
    results = interleave(contestants, 3)
    assert results["flaky"].error.startswith("failed: StopIteration")
    assert results["flaky"].median("s") is None
    assert results["missing"].error == "not installed: no_such_peer"
    assert results["fine"].samples == {"s": [2.0, 2.0, 2.0]}


def test_a_peer_that_restores_nothing_gets_no_time(tmp_path, monkeypatch):
    monkeypatch.setitem(PEERS, "idle", Peer("", torch.save, lambda targets, path: None))
    monkeypatch.setattr(roundtrip.workloads, "load", lambda *_, **__: {"w": torch.arange(9.0)})
    settings = Settings(
        folder=tmp_path,
        in_memory=False,
        device="cpu",
        size=1,
        large_size=1,
        small_count=1,
        repeats=1,
        peers=("torch.save", "idle"),
    )
    rows = roundtrip.run(settings, "any").rows
    assert rows["torch.save"].error is None
    assert "'w' is not what was saved" in rows["idle"].error


@pytest.mark.parametrize(
    "other",
    [
        {"w": torch.tensor([-0.0, torch.nan])},
        {"w": torch.tensor([0.0, torch.nan]).view(torch.int32)},
        {"w": torch.tensor([[0.0, torch.nan]])},
        {},
    ],
)
def test_results_are_compared_by_bits(other):
    state = {"w": torch.tensor([0.0, torch.nan])}
    check_identical({"w": state["w"].clone()}, state)
    with pytest.raises(WrongResultError):
        check_identical(other, state)


def test_extra_memory_counts_what_is_touched():
    with PeakMemory() as memory:
        held = b"\1" * 64_000_000
    assert memory.extra > 0.9 * len(held)
