"""The Markdown pages of the manual, and their code blocks."""

from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))]


def parse_markdown(path):
    """Return the block-level tokens of the Markdown file at `path`."""
    return MarkdownIt("commonmark").enable("table").parse(path.read_text())


def read_code_blocks(page):
    """Return the fenced blocks of `page`, as tokens with `info`, `content` and `map`."""
    return [token for token in parse_markdown(ROOT / page) if token.type == "fence"]
