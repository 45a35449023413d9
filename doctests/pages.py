"""The manual's pages, parsed as GitHub parses them."""

from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def name_of(path):
    return path.relative_to(ROOT).as_posix()


def parse(text):
    return MarkdownIt("commonmark").enable("table").parse(text)


def tokens_of(page):
    return parse(page.read_text(encoding="utf-8"))
