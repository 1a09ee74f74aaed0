"""The code in the README, the docs and the examples runs, and their links lead somewhere."""

import re
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def named(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.name)


def code_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


@named([page for page in PAGES if code_blocks(page)])
def test_the_code_of_a_page_runs(path, tmp_path, monkeypatch, request):
    if "import cupy" in "".join(code_blocks(path)):
        request.getfixturevalue("cuda")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    names = {"__name__": "__docs__"}
    for block in code_blocks(path):
        exec(compile(block, path.name, "exec"), names)


@named(PAGES)
def test_links_within_the_project(path):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", path.read_text())
    assert [link for link in links if not (path.parent / link).exists()] == []


@named(sorted(ROOT.glob("examples/*.py")))
def test_an_example_runs(path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    monkeypatch.setattr(sys, "argv", [str(path)])
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out
