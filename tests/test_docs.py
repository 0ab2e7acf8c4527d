"""Runs each page's code in a directory of its own, as a reader would from the checkout."""

import re
import shlex
import shutil
import sys
import tomllib
from pathlib import Path

import api_reference
import pytest

from rl_torch.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
RUN_BY_CI_ITSELF = ("pip", "pytest")


def find_blocks(page):
    return BLOCK.findall(page.read_text(encoding="utf-8"))


def read_prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def run_command(line):
    program, *arguments = shlex.split(line, comments=True) or [None]
    if program == "rl-torch":
        main(arguments)  # in this process, which has already paid for importing torch
    else:
        assert program in (None, *RUN_BY_CI_ITSELF)


@pytest.mark.parametrize("page", [page for page in PAGES if find_blocks(page)], ids=lambda page: page.name)
def test_code_runs(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    namespace = {"__name__": "reader"}
    for language, code in find_blocks(page):
        assert language in ("python", "sh", "toml", "text")
        if named := re.match(r"# (\w+)\.(py|toml)\n", code):
            with open(".".join(named.groups()), "a", encoding="utf-8") as file:
                file.write(code)
            monkeypatch.delitem(sys.modules, named[1], raising=False)
        elif language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        elif language == "toml":
            assert tomllib.loads(code)
        elif language == "sh":
            for line in re.split(r"\n|&&", code.replace("\\\n", " ")):
                run_command(line)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_have_targets(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)$", read_prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    readme = read_prose(ROOT / "README.md")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_api_reference_is_current():
    assert api_reference.PAGE.read_text("utf-8") == api_reference.generate_page(), (
        "Run tests/api_reference.py"
    )
