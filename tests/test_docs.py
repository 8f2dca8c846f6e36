"""Runs each page's samples, follows its links, and checks the signatures in api.md."""

import dataclasses
import inspect
import re
import shlex
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

import ckptfast
from ckptfast.tree import registry
from tests.support.command import run
from tests.support.surface import parameters

ROOT = Path(__file__).parents[1]
GUIDE = ROOT / "docs/guide"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def name_of(page):
    return str(page.relative_to(ROOT))


def samples(page):
    """Each block, padded so that a traceback gives its line on the page."""
    text = page.read_text()
    return [
        "\n" * text.count("\n", 0, match.start(2)) + match[2]
        for match in re.finditer(r"(<!-- not run: .+ -->\n)?```python\n((?s:.*?))```", text)
        if not match[1]
    ]


@pytest.mark.parametrize("page", list(filter(samples, PAGES)), ids=name_of)
def test_the_samples_run(page, tmp_path, monkeypatch):
    """A newcomer may run the README and the guide twice in one folder."""
    monkeypatch.chdir(tmp_path)
    for _ in range(2 if page.parent in (ROOT, GUIDE) else 1):
        with monkeypatch.context() as launch:
            module = types.ModuleType(f"sample_{page.stem}")
            launch.setitem(sys.modules, module.__name__, module)
            for table in "_by_target", "_by_name", "_by_qualified_name":
                launch.setattr(registry, table, getattr(registry, table).copy())
            for code in samples(page):
                exec(compile(code, page, "exec"), vars(module))
    for command in commands(page) if page.parent == GUIDE else ():
        run(*command)


def commands(page):
    """The arguments of each ckptfast command in a shell block, unless it needs a bucket."""
    lines = "".join(re.findall(r"```sh\n((?s:.*?))```", page.read_text())).splitlines()
    local = [line for line in lines if line.startswith("ckptfast ") and "://" not in line]
    return [shlex.split(line, comments=True)[1:] for line in local]


def test_the_script_for_many_ranks_resumes_under_torchrun(tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n((?s:.*?))```", (GUIDE / "distributed.md").read_text())
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(blocks[0])
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr"]
    for last in None, 29:
        command = [*torchrun, "127.0.0.1", "--nproc-per-node", "2", "train.py"]
        assert f"rank 1 resumed from {last}" in subprocess.check_output(command, text=True)
    exec(next(block for block in blocks if "ckptfast.load(" in block), {})


SITUATIONS = re.findall(r'(?m)^\| ([^|]+) \| `"[^"]+", ([^`]+)`', (GUIDE / "README.md").read_text())


@pytest.mark.parametrize("number", range(5))
def test_the_arguments_for_each_situation_save_and_resume(tmp_path, number):
    options = eval(f"dict({SITUATIONS[number][1]})")
    if "local" in options:
        options["local"] = tmp_path / "local"
    for last in None, 7:
        state = {"weight": torch.full((4,), 0.0 if last else 1.0)}
        with ckptfast.Checkpointer(tmp_path / "run", **options) as ckpt:
            assert ckpt.resume(state) == last
            assert state["weight"].all()
            ckpt.save(7, state, force=True)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    for name, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


@pytest.fixture(scope="module")
def documented():
    """The stubs in the signature blocks of api.md, by name. A plain value has only a type."""
    page = (ROOT / "docs/reference/api.md").read_text()
    blocks = re.findall(r"<!-- not run: signatures.* -->\n```python\n((?s:.*?))```", page)
    stubs = {"__name__": "api"}
    exec("\n".join(["from __future__ import annotations", *blocks]), stubs)
    names = stubs | stubs["__annotations__"]
    helpers = {"__name__", "__builtins__", "__annotations__", "annotations"}
    return {name: stub for name, stub in names.items() if name not in helpers}


def members(cls):
    """The public fields and properties, and the parameters of each public method."""
    found = {}
    for base in reversed(cls.__mro__[:-1]):
        found |= dict.fromkeys(inspect.get_annotations(base)) | dict(vars(base))
    return {
        name: parameters(value) if inspect.isfunction(value) else None
        for name, value in found.items()
        if name[0] != "_"
    }


def is_result(cls):
    """Whether only the library makes one, so that its constructor needs no documentation."""
    is_frozen = dataclasses.is_dataclass(cls) and cls.__dataclass_params__.frozen
    return is_frozen or cls is ckptfast.PendingSave


def test_the_api_page_lists_exactly_the_public_names(documented):
    assert sorted(documented) == sorted(ckptfast.__all__)


@pytest.mark.parametrize("name", ckptfast.__all__)
def test_the_api_page_gives_the_real_signature(documented, name):
    stub, real = documented[name], getattr(ckptfast, name)
    if inspect.isfunction(real):
        assert parameters(stub) == parameters(real)
    elif not inspect.isclass(real):
        assert stub == type(real).__name__
    elif issubclass(real, Exception):
        assert [c.__name__ for c in stub.__mro__] == [c.__name__ for c in real.__mro__]
        assert inspect.get_annotations(stub).keys() == inspect.get_annotations(real).keys()
    else:
        assert members(stub) == members(real)
        assert is_result(real) or parameters(stub) == parameters(real)
