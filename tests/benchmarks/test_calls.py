import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ckptfast
from benchmarks.calls import cases, report, running
from benchmarks.calls.__main__ import main
from benchmarks.calls.states import DTYPES, Spec
from benchmarks.measure import Result
from ckptfast import cli

ROOT = Path(__file__).parents[2]
KINDS = {case.kind: case for case in cases.CASES}


def benchmark(folder, *options):
    """In a process of its own, since the frameworks keep global state."""
    places = [f"--dir={folder / 'scratch'}", f"--json={folder / 'calls.json'}"]
    command = [sys.executable, "-m", "benchmarks.calls", "--repeats=1", *places, *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert list((folder / "scratch").iterdir()) == []
    return done.stdout, json.loads((folder / "calls.json").read_text())["cases"]


def test_each_kind_of_case_runs_and_the_worst_is_printed_first(tmp_path):
    names = [case.name for case in KINDS.values()]
    printed, entries = benchmark(tmp_path, "--scale=1e-4", "--only", *names)
    assert {entry["name"] for entry in entries} == set(names)
    ratios = [entry["ratio"] for entry in entries]
    assert ratios == sorted(ratios)
    rows = [line.split()[1] for line in printed.splitlines() if line.startswith("| ")]
    assert rows[2:] == [entry["name"] for entry in entries]


def test_all_that_does_io_has_a_case():
    no_io = {"PendingSave", "PerRank", "RNGState", "Sharded", "Stages", "register", "__version__"}
    homes = {name: getattr(getattr(ckptfast, name), "__module__", "") for name in ckptfast.__all__}
    results = "ckptfast.errors", "ckptfast.records", "ckptfast.reports"
    names = {name for name in homes if homes[name] not in results}
    wanted = {name.lower() for name in names - no_io}
    wanted |= {f"command_{name}" for name in cli.main.commands if name != "bench"}
    assert wanted - set(KINDS) - {kind.split("_")[0] for kind in KINDS} == set()
    assert set(cases.GOALS) <= {case.name for case in cases.CASES}


def test_a_restore_that_stops_filling_its_targets_fails_the_case(tmp_path, monkeypatch):
    restores = [lambda *_: None, ckptfast.restore]
    monkeypatch.setattr(ckptfast, "restore", lambda *arguments: restores.pop()(*arguments))
    (fields,) = running.run(KINDS["restore"], Spec.parse("tiny"), tmp_path, repeats=1)
    entry = report.judged({"name": "restore/tiny", "error": None, **fields})
    assert entry["ratio"] is None
    assert entry["error"].startswith("ckptfast failed: WrongResultError")


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_state_has_the_size_dtype_and_layout_of_its_name(dtype):
    plain, transposed, channels_last = (
        Spec.parse(f"tiny-{dtype}{layout}").make()
        for layout in ("", "-transposed", "-channels_last")
    )
    assert sum(tensor.nbytes for tensor in plain.values()) == pytest.approx(50e3, rel=0.05)
    assert {tensor.dtype for tensor in plain.values()} == {DTYPES[dtype]}
    key = "layers.0.up.weight"
    assert len(plain[key].float().unique()) > 50
    assert transposed[key].stride(0) == 1
    assert not channels_last[key].is_contiguous()
    assert channels_last[key].is_contiguous(memory_format=torch.channels_last)


def test_a_ratio_is_over_the_fastest_peer_and_a_target_over_the_one_it_names():
    def judged(name, **seconds):
        sides = {side: Result({"s": [value]}).to_json() for side, value in seconds.items()}
        return report.judged({"name": name, "error": None, "sides": sides})

    entries = report.worst_first(
        [
            judged("save/large", ckptfast=1, torch=3, safetensors=1.9),
            judged("load/medium", ckptfast=2, torch=4, safetensors=1),
            judged("command_diff_equal/large", ckptfast=0.5, safetensors=5),
        ]
    )
    assert [(e["ratio"], e["target"]["measured"], e["target"]["verdict"]) for e in entries] == [
        (0.5, 2, "met"),
        (1.9, 1.9, "missed"),
        (10, 0.5, "missed"),
    ]


def test_a_profile_covers_a_call_and_a_new_process(tmp_path):
    options = ["--only", "load/tiny-many-fp8", "command_insp*", "--profile", "--scale=0.01"]
    printed, entries = benchmark(tmp_path, *options)
    assert {entry["name"] for entry in entries} == {"load/tiny-many-fp8", "command_inspect/medium"}
    assert "ckptfast/reading/load.py" in printed
    assert "ckptfast/cli/" in printed


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--only=lod", "'lod' matches no case"),
        ("--only=load/huge", "'huge' is not a size"),
        ("--scale=0", "--scale must be above zero"),
    ],
)
def test_a_bad_option_is_refused_before_anything_runs(argument, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([argument])
    assert message in capsys.readouterr().err
