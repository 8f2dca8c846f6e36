import pytest

from benchmarks import targets
from benchmarks.measure import Result


def run(suite, workload, rows):
    rows = {
        name: Result({metric: [value] for metric, value in figures.items()}).to_json()
        for name, figures in rows.items()
    }
    return {"suite": suite, "workload": workload, "raw_bytes": 2e9, "rows": rows}


def outcomes(entry, in_memory=False):
    evaluated = targets.evaluate(entry, in_memory)
    return {target.name: (target.measured, target.verdict) for target in evaluated}


SAVES = {
    "ckptfast": {"save_s": 2.0, "size_percent": 85.0},
    "ckptfast-none": {"save_s": 1.0},
    "safetensors": {"save_s": 4.0},
    "dcp": {"save_s": 3.0},
    "torch.save": {},
}


@pytest.mark.parametrize(("workload", "verdict"), [("train", "met"), ("weights", "missed")])
def test_the_fastest_peer_is_never_one_of_our_own_rows(workload, verdict):
    found = outcomes(run("roundtrip", workload, SAVES))
    assert found["durable save, speed over the fastest peer (dcp)"] == (1.5, verdict)


def test_a_gpu_has_higher_targets():
    rows = SAVES | {
        "ckptfast": SAVES["ckptfast"] | {"warm_live_s": 2},
        "safetensors": {"warm_live_s": 3},
    }
    for suite, name in (
        ("roundtrip", "durable save, speed over the fastest peer (dcp)"),
        ("roundtrip", "warm load into live tensors, speed over safetensors"),
        ("load-pretrained", "warm load_pretrained, speed over the fastest peer (safetensors)"),
    ):
        assert outcomes(run(suite, "train", rows) | {"device": "cuda"})[name] == (1.5, "missed")


def test_the_disk_rate_counts_stored_bytes_against_the_best_raw_write():
    raw = {"a": {"write_gbps": 0.5}, "b": {"write_gbps": 1.0}}
    found = outcomes(run("roundtrip", "train", raw | SAVES))
    assert found["stored bytes a second, of the best raw write"] == (85.0, "missed")


def test_a_target_without_figures_is_not_met():
    found = outcomes(run("roundtrip", "train", SAVES))
    assert found["cold load into new tensors, speed over torch.load"] == (None, "not measured")


def test_tmpfs_has_its_own_target_and_no_cold_ones():
    found = outcomes(run("roundtrip", "train", SAVES), in_memory=True)
    assert found["save to tmpfs, speed over safetensors"] == (2.0, "met")
    assert not any("cold" in name for name in found)


def test_a_stall_is_better_when_shorter():
    stalls = {"ckptfast.save_async": 0.25, "dcp.async_save": 1.0, "plain copy": 0.125}
    found = outcomes(run("stall", "train", {k: {"stall_s": v} for k, v in stalls.items()}))
    assert found["stall of dcp.async_save over ckptfast.save_async"] == (4.0, "met")
    assert found["stall of ckptfast.save_async over a plain copy"] == (2.0, "missed")
