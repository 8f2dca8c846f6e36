import importlib.util

import pytest
import torch

from benchmarks import incremental, steps, training, workloads


@pytest.fixture(scope="module")
def recording():
    """As `steps.load` gives, from a model that needs no download."""
    run, recorded = training.builtin(1), {}
    run.batch = 1
    run.optimizer.param_groups[0]["lr"] = 2e-6
    weight = run.model.blocks[0].up.weight
    for step in range(steps.STEPS + 1):
        run.step()
        values = {"bf16": weight.bfloat16(), "weight": weight, **run.optimizer.state[weight]}
        recorded |= {f"{slot} {step}/up": value.detach().clone() for slot, value in values.items()}
    assert not torch.equal(recorded["bf16 0/up"], recorded["bf16 1/up"])
    return steps.Run(recorded)


@pytest.mark.parametrize(
    ("case", "rows"), [("lora", 6), ("full", 1), ("train", 2), ("restore", 4), ("follower", 3)]
)
def test_each_case_prints_its_rows(case, rows, recording, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(steps, "load", lambda model: recording)
    monkeypatch.setattr(steps, "FAMILIES", [workloads.MODEL])
    monkeypatch.setattr(training, "pretrained", lambda name: training.builtin(1))
    code = incremental.main(["--only", case, "--size=0.0001", "--repeats=1", f"--dir={tmp_path}"])
    out = capsys.readouterr().out
    lacks_peer = case == "lora" and importlib.util.find_spec("moonclip") is None
    assert code == lacks_peer, out
    assert out.count("not measured") == 2 * lacks_peer
    assert sum(line.startswith("|") for line in out.splitlines()) == 2 + rows
    assert not list(tmp_path.iterdir())
