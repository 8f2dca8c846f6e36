import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks import runner
from benchmarks.__main__ import main
from benchmarks.settings import CORES

ROOT = Path(__file__).parents[2]


def test_every_suite_runs_and_measures_every_target(tmp_path):
    options = {
        "--workloads": "builtin-train",
        "--size": "0.0005",
        "--small-count": "20",
        "--repeats": "1",
        "--peers": "ckptfast,ckptfast-fast,torch.save,safetensors,dcp",
        "--dir": tmp_path / "scratch",
        "--json": tmp_path / "results.json",
    }
    command = [sys.executable, "-m", "benchmarks", *(f"{k}={v}" for k, v in options.items())]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    runs = json.loads(options["--json"].read_text())["runs"]
    assert [run["suite"] for run in runs] == list(runner.SUITES)
    for run in runs[1:]:  # The first is the limits, where a file system may refuse O_DIRECT.
        assert run["rows"]
        assert [row["error"] for row in run["rows"].values() if row["error"]] == []
    assert "Targets" in done.stdout
    assert "not measured" not in done.stdout or CORES == 1
    assert ElementTree.parse(tmp_path / "results.svg").getroot().tag.endswith("svg")
    assert list(options["--dir"].iterdir()) == []


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--suites=lop", "'lop' is not one of limits,"),
        ("--peers=pickle", "'pickle' is not one of ckptfast,"),
        ("--repeats=0", "0 is not above zero"),
    ],
)
def test_a_bad_option_is_refused_before_anything_runs(argument, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([argument])
    assert message in capsys.readouterr().err
