"""Runs the Python samples of each page in one namespace, and follows the links between pages."""

import re
import sys
import types
from pathlib import Path

import pytest

from ckptfast.tree import registry

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def samples(page):
    """Each block, padded so that a traceback gives its line on the page."""
    text = page.read_text()
    return [
        "\n" * text.count("\n", 0, match.start(2)) + match[2]
        for match in re.finditer(r"(<!-- not run: .+ -->\n)?```python\n((?s:.*?))```", text)
        if not match[1]
    ]


@pytest.mark.parametrize("page", list(filter(samples, PAGES)), ids=lambda page: page.name)
def test_the_samples_run(page, tmp_path, monkeypatch):
    module = types.ModuleType(f"sample_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    for table in "_by_target", "_by_name", "_by_qualified_name":
        monkeypatch.setattr(registry, table, getattr(registry, table).copy())
    for code in samples(page):
        exec(compile(code, page, "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    for name, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
