import pytest
import torch

from benchmarks import memory, workloads
from benchmarks.settings import Settings
from benchmarks.suites import large


def filled(pool):
    state = {key: torch.empty(shape).bfloat16() for key, shape in large.shapes(0).items()}
    for _, stretch, values in large.stretches(state, pool):
        stretch.copy_(values)
    return state


def test_the_full_size_has_the_parameters_of_llama_2_7b():
    shapes = large.shapes(large.GIGABYTES).values()
    assert sum(torch.Size(shape).numel() for shape in shapes) == 6_738_415_616


def test_the_pool_repeats_without_a_gap_and_equal_chunks_are_found():
    pool = torch.randn(10_001).bfloat16()
    state = filled(pool)
    values = torch.cat([tensor.flatten() for tensor in state.values()])
    assert values.equal(pool.repeat(20)[: len(values)])
    large.check_distinct(state)
    with pytest.raises(ValueError, match="equals an earlier one"):
        large.check_distinct(filled(pool[:16]))


def test_a_library_is_stopped_when_memory_runs_low_and_the_next_one_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(workloads, "load", lambda name, size: {"w": torch.randn(9999).bfloat16()})
    monkeypatch.setattr(large, "RESERVE", 1000)
    readings = iter([10**12, 999])  # The first is the check that the state fits.
    monkeypatch.setattr(memory, "available", lambda: next(readings, 10**12))
    sizes = {"size": 0, "large_size": 0, "small_count": 0, "repeats": 1}
    peers = "ckptfast", "torch.save"
    settings = Settings(folder=tmp_path, in_memory=False, device="cpu", peers=peers, **sizes)
    first, second = large.run(settings, "weights").rows.values()
    assert first.error.startswith("does not fit")
    assert (second.error, len(second.samples)) == (None, 5)
    assert [path.name for path in tmp_path.iterdir()] == ["pool"]
