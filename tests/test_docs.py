"""The manual is current, its links work, and it stays short enough to find things in."""

import re
from pathlib import Path

import pytest

from mmatune.problem import Problem
from scripts import reference
from tests.cli import mmatune

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
PAGES = sorted(DOCS.glob("*.md"))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_generated_reference_and_schemas_are_current():
    stale = [path.name for path, text in reference.current().items() if path.read_text() != text]
    assert not stale, "run: python scripts/reference.py"


def test_every_generated_part_is_on_one_page():
    marked = [part[2] for page in PAGES for part in reference.MARKED.finditer(page.read_text())]
    assert sorted(marked) == sorted(reference.PARTS)


def test_every_field_of_a_problem_is_described():
    formats = (DOCS / "formats.md").read_text()
    assert [name for name in Problem.__struct_fields__ if f"`{name}`" not in formats] == []


def test_the_example_of_fragments_shows_what_its_command_prints():
    ((command, shown),) = re.findall(r"\$ mmatune (.*)\n((?: {4}.*\n)+)", (DOCS / "kernels.md").read_text())
    assert " ".join(shown.split()) in " ".join(mmatune(*command.split(), status=1).stdout.split())


@pytest.mark.parametrize("page", [ROOT / "README.md", ROOT / "CHANGELOG.md", *PAGES], ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for link in links(page):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    assert {f"docs/{page.name}" for page in PAGES} <= set(links(ROOT / "README.md"))


def test_the_manual_is_within_its_limits():
    assert len(PAGES) <= 18
    assert sum(len(page.read_text().split()) for page in PAGES) <= 24_000
