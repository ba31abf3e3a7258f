import re
from urllib.parse import unquote

import pytest
from markdown_it import MarkdownIt

from surface import reference
from surface.source import ROOT

PATTERNS = "README.md", "docs/*.md", "plugins/*/README.md", "examples/plugins/*/README.md"
PAGES = sorted(page for pattern in PATTERNS for page in ROOT.glob(pattern))


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text("utf-8"))


def anchors(page):
    found = tokens(page)
    titles = [found[n + 1].content for n, token in enumerate(found) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    """The relative ones, each as a file and an anchor."""
    for token in tokens(page):
        for child in token.children or ():
            target = child.attrGet("href") or child.attrGet("src")
            if target and "://" not in target:
                path, _, anchor = unquote(target).partition("#")
                yield (page.parent / path).resolve() if path else page, anchor


def test_the_reference_is_current():
    if reference.PATH.read_text("utf-8") != reference.render():
        pytest.fail("docs/reference.md is out of date. Run `make surface`.", pytrace=False)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_resolve(page):
    known = {file: anchors(file) for file in dict(links(page)) if _is_page(file)}
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in known.get(file, ()))
    ]
    assert broken == []


def _is_page(file):
    return file.suffix == ".md" and file.is_file()


def test_the_readme_leads_to_every_page():
    assert set(PAGES) - {file for file, _ in links(ROOT / "README.md")} == {ROOT / "README.md"}
