"""Relative links lead to files, and their anchors to headings."""

import json
import re
from collections import Counter
from itertools import pairwise
from urllib.parse import unquote, urlsplit

import pytest

from doctests.pages import NOTEBOOKS, PAGES, ROOT, name_of, parse, tokens_of


def markdown_of(path):
    if path.suffix == ".md":
        return tokens_of(path)
    cells = json.loads(path.read_bytes())["cells"]
    return parse("\n\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown"))


def links_of(path):
    """The file and the anchor of each relative link or picture."""
    for token in markdown_of(path):
        for child in token.children or ():
            if (target := child.attrGet("href") or child.attrGet("src")) and not urlsplit(target).scheme:
                file, _, anchor = unquote(target).partition("#")
                yield (path.parent / file).resolve() if file else path, anchor


def anchors_of(page):
    """By GitHub's rule, which numbers a heading that comes again."""
    tokens, seen = tokens_of(page), Counter()
    for opening, heading in pairwise(tokens):
        if opening.type == "heading_open":
            text = "".join(child.content for child in heading.children)
            anchor = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
            seen[anchor] += 1


@pytest.mark.parametrize("path", [*PAGES, ROOT / "CHANGELOG.md", *NOTEBOOKS], ids=name_of)
def test_links_resolve(path):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links_of(path)
        if not file.exists() or (anchor and anchor not in anchors_of(file))
    ]
    assert not broken


def test_the_readme_links_to_every_page_and_notebook():
    readme, *others = PAGES
    assert not {*others, *NOTEBOOKS} - {file for file, _ in links_of(readme)}
