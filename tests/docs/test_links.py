"""Relative links, their anchors and the benchmark commands in the manual all resolve."""

import re
from functools import cache
from itertools import pairwise
from urllib.parse import urlsplit

import pytest

from tests.docs.pages import PAGES, ROOT, parse_markdown


@cache
def list_anchors(path):
    """Return the anchors that GitHub generates for the headings of the file at `path`."""
    anchors = []
    for opening, heading in pairwise(parse_markdown(path)):
        if opening.type == "heading_open":
            text = "".join(child.content for child in heading.children)
            anchors.append(re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-"))
    return anchors


def list_link_targets(path):
    """Return the target of every link and image in the file at `path`."""
    tokens = (child for token in parse_markdown(path) for child in token.children or ())
    return [target for token in tokens if (target := token.attrGet("href") or token.attrGet("src"))]


def is_broken_link(source_path, target):
    """Return whether `target` is a relative link to a missing file or an ambiguous heading."""
    url = urlsplit(target)
    if url.scheme:
        return False
    path = source_path.parent / url.path if url.path else source_path
    return not path.exists() or bool(url.fragment and list_anchors(path).count(url.fragment) != 1)


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_relative_links_and_anchors_resolve(page):
    path = ROOT / page
    assert [target for target in list_link_targets(path) if is_broken_link(path, target)] == []


def test_readme_links_to_every_page():
    linked_pages = {urlsplit(target).path for target in list_link_targets(ROOT / "README.md")}
    assert set(PAGES) - linked_pages == {"README.md"}


def test_benchmarks_page_names_every_benchmark_and_no_other():
    text = (ROOT / "docs/benchmarks.md").read_text()
    documented = set(re.findall(r"python -m benchmarks\.(\w+)", text))
    existing = {path.stem for path in ROOT.glob("benchmarks/bench_*.py")} | {"light_dark"}
    assert documented == existing
