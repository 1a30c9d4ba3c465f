"""The manual's Python runs as written, and its links lead somewhere."""

import re
import runpy

import pytest
from paths import ROOT

from fd_attention.core import layout
from fd_attention.core.operator import forget_checks

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXTRAS = {"paddleformers": "paddleformers", "disaggregation": "nixl"}


def take_the_gpu_s_dtypes(monkeypatch):
    """In every module that has imported the rule, and with no earlier verdict remembered."""
    monkeypatch.setattr(layout.model_dtypes, "__code__", (lambda _: ("float16", "bfloat16")).__code__)
    forget_checks()


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", list(filter(snippets, PAGES)), ids=lambda page: page.stem)
def test_a_pages_snippets_run_in_order(page, tmp_path, monkeypatch):
    pytest.importorskip(EXTRAS.get(page.stem, "paddle"))
    monkeypatch.chdir(tmp_path)
    if page.stem != "paddleformers":  # which chooses by device, as Paddle's CPU runs no 16-bit model
        take_the_gpu_s_dtypes(monkeypatch)
    script = tmp_path / "page.py"  # a file, since to_static reads its functions' source
    script.write_text("\n".join(snippets(page)))
    assert "fda" in runpy.run_path(str(script))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_links_lead_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings], name
