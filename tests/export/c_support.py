"""Results and headers for the tests of the exports to C and C++."""

import re
import sys
from pathlib import Path

import pytest

from mmatune.records import Counts, Result, Target
from mmatune.verify.rules import check

DOCS = Path(__file__).resolve().parents[2] / "docs"


def winner(plan):
    assert not check(plan)
    target = Target(plan.gpu.name, plan.gpu.arch, "13.0")
    return Result(plan.problem, target, plan.config, False, 12.5, 1e-4, "emulator", Counts(1, 0, 0, 0))


def include(wheel, folder):
    found = next((Path(root, folder) for root in sys.path if Path(root, folder).is_dir()), None)
    return f"-I{found}" if found else pytest.skip(f"needs the headers of the {wheel} wheel")


def example(language):
    """The manual has one in C, and one in C++."""
    manual = "".join(page.read_text() for page in DOCS.rglob("*.md"))
    (code,) = re.findall(rf"```{language}\n(.*?)```", manual, re.DOTALL)
    return code
