"""Runs each page's Python snippets in order, as one program on each rank of a 2-rank job."""

import os
import re
from pathlib import Path

import pytest

from tests.plugin.ranks import run

ROOT = Path(__file__).parent.parent
SNIPPET = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def execute(page, folder):
    os.chdir(folder)
    exec(
        compile("\n".join(SNIPPET.findall(page.read_text())), page.name, "exec"),
        {"__name__": "page"},
    )


@pytest.mark.parametrize(
    "page", [page for page in PAGES if SNIPPET.search(page.read_text())], ids=lambda page: page.name
)
def test_snippets(page, tmp_path):
    ranks = 2 if "dist.get_rank" in page.read_text() else 1
    run(ranks, execute, page, tmp_path, PRESHAPE_STRICT=1)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
