"""The manual covers what the program has."""

import json
import re
from pathlib import Path

import pytest

from mmatune.cli import app
from mmatune.config import KNOBS
from mmatune.export.schema import SCHEMAS, json_schema
from mmatune.verify.rules import RULES

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"


def first_cells(page):
    return set(re.findall(r"^\| `(\w+)", (DOCS / page).read_text(), re.MULTILINE))


def test_every_command_knob_and_rule_has_a_row():
    assert {command.callback.__name__ for command in app.registered_commands} <= first_cells("commands.md")
    assert {*KNOBS, *(rule.name for rule in RULES)} <= first_cells("kernel.md")


@pytest.mark.parametrize("name", SCHEMAS)
def test_the_published_schema_is_current(name):
    published = json.loads((DOCS / f"{name}.schema.json").read_text())
    assert published == json.loads(json.dumps(json_schema(name))), f"run: mmatune schema {name}"


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *DOCS.glob("*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text())]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []
