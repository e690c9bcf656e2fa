"""The Python examples in the README and the docs run, and the links between the pages resolve."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def read_page(page):
    return page.read_text(encoding="utf-8")


def extract_script(page):
    """The page with all but its Python blocks blanked, so that a traceback gives the page's line numbers."""
    text, script = read_page(page), ""
    for block in BLOCK.finditer(text):
        script += "\n" * (text.count("\n", 0, block.start(1)) - script.count("\n")) + block[1]
    return script


@pytest.mark.parametrize("page", [page for page in PAGES if extract_script(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    # With -c there is no main module for spawned workers to import, which would run the page again.
    monkeypatch.setenv("MPLBACKEND", "agg")
    command = [sys.executable, "-c", extract_script(page)]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_files(page):
    targets = re.findall(r"\]\((?!\w+:|#)([^)#]+)", BLOCK.sub("", read_page(page)))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in read_page(PAGES[0])] == []
