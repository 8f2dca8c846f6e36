import json
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks import chart, commands, runner
from benchmarks.__main__ import main
from benchmarks.settings import CORES

ROOT = Path(__file__).parents[2]


def test_every_suite_runs_and_measures_every_target(tmp_path):
    options = {
        "--workloads": "builtin-train",
        "--size": "0.0005",
        "--large-size": "0.001",
        "--suites": ",".join(runner.SUITES),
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
        errors = [row["error"] for name, row in run["rows"].items() if "O_DIRECT" not in name]
        assert [error for error in errors if error and "not installed" not in error] == []
    unmeasured = [line for line in done.stdout.splitlines() if "not measured" in line]
    assert all(re.search("moonclip|lm-resiliency", line) for line in unmeasured) or CORES == 1
    assert ElementTree.parse(tmp_path / "results.svg").getroot().tag.endswith("svg")
    assert all(title in (tmp_path / "results.svg").read_text() for title in chart._TITLES.values())
    assert list(options["--dir"].iterdir()) == []


def test_all_has_every_command_that_the_docs_quote():
    text = (ROOT / "docs/internals/benchmarks.md").read_text()
    # A command that gives its interpreter's path needs that stack's own environment.
    quoted = set(re.findall(r"(?<!/)python -m (benchmarks\.[\w.]*\w)", text))
    run = {command.split()[0] for command in commands.COMMANDS.values()}
    assert quoted - run <= {"benchmarks.chart", "benchmarks.report"}


def test_a_suite_that_fails_loses_neither_the_next_nor_what_it_printed(
    tmp_path, monkeypatch, capfd
):
    monkeypatch.setitem(commands.COMMANDS, "codec", "json.tool --json-lines {folder}/../lines")
    (tmp_path / "lines").write_text('"the first table"\nbroken\n')
    options = ["--suites=memory,codec,names", f"--workloads={tmp_path}", "--small-count=5"]
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert main([*options, f"--dir={tmp_path}", f"--json={tmp_path / 'results.json'}"]) == 1
    out = capfd.readouterr().out
    assert "ten times the names" in out
    assert "the first table" in out
    assert "the first table" in (tmp_path / "results.json").read_text()
    assert out.endswith("Failed: memory, codec\n")


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--suites=lop", "'lop' is not one of roundtrip,"),
        ("--peers=pickle", "'pickle' is not one of ckptfast,"),
        ("--repeats=0", "0 is not above zero"),
    ],
)
def test_a_bad_option_is_refused_before_anything_runs(argument, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([argument])
    assert message in capsys.readouterr().err
