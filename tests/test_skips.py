"""Under CI=true, a heavy test that lacks its package or program fails."""

import os
import re
import subprocess
import sys

import pytest

from tests.stub_driver import ROOT

CASES = """
import pytest

@pytest.mark.heavy
def test_lacks_a_package():
    pytest.importorskip("no_such_package")

@pytest.fixture
def program():
    pytest.skip("no such program")

@pytest.mark.heavy
def test_lacks_a_program(program): ...

@pytest.mark.heavy
def test_does_not_apply():
    pytest.skip("../shared is absent")

def test_light():
    pytest.importorskip("no_such_package")
"""


@pytest.mark.parametrize("ci", ["true", pytest.param("", marks=pytest.mark.sweep)])
def test_a_heavy_test_may_skip_only_outside_ci(tmp_path, ci):
    (tmp_path / "test_cases.py").write_text(CASES)
    env = os.environ | {"CI": ci, "PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-v", "-p", "tests.conftest"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert dict(re.findall(r"::test_(\w+) ([A-Z]+)\b", done.stdout)) == {
        "lacks_a_package": "FAILED" if ci else "SKIPPED",
        "lacks_a_program": "ERROR" if ci else "SKIPPED",
        "does_not_apply": "SKIPPED",
        "light": "SKIPPED",
    }
    assert done.returncode == (1 if ci else 0)
