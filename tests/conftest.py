import functools
import os
import re
import shutil
import subprocess
import sys
from collections import Counter

import pytest

from tests.stub_driver import Stub, build

_DOES_NOT_APPLY = re.compile(r"\.\./shared is absent| is installed|this PyTorch has CUDA")
_FIND_CARD = """
from mmatune.runtime.machine import find_machine
machine = find_machine()
print(machine.gpu.arch if machine.device else machine.why_predicted)
"""


@functools.cache
def _card():
    """Its architecture, or why there is none. A subprocess asks, so that this one never loads a driver."""
    done = subprocess.run([sys.executable, "-c", _FIND_CARD], capture_output=True, text=True, check=True)
    return done.stdout.strip()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`sample(every=4)` keeps every fourth case of a test in the quick run. The rest are sweeps.

    With `in_ci=10`, those past the tenth are long too.
    """
    seen = Counter()
    for item in items:
        if marker := item.get_closest_marker("sample"):
            is_long = seen[item.function] >= marker.kwargs.get("in_ci", len(items))
            if is_long:
                item.add_marker("long")
            if is_long or seen[item.function] % marker.kwargs["every"]:
                item.add_marker("sweep")
            seen[item.function] += 1


def pytest_runtest_setup(item):
    """`gpu` needs any card that mmatune can use, and `gpu("sm_90a")` one whose architecture starts so."""
    if (marker := item.get_closest_marker("gpu")) and not _card().startswith(marker.args or "sm_"):
        pytest.skip(f"needs {' or '.join(marker.args) or 'a GPU'}: {_card()}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI installs all that a heavy test needs but a card and ../shared, so there any other skip is a failure."""
    report = yield
    must_run = item.get_closest_marker("heavy") and not item.get_closest_marker("gpu")
    if os.environ.get("CI") == "true" and must_run and report.skipped:
        reason = report.longrepr[-1]
        if not _DOES_NOT_APPLY.search(reason):
            report.outcome, report.longrepr = "failed", f"with CI=true a heavy test may not skip. {reason}"
    return report


@pytest.fixture(scope="session", autouse=True)
def cache_home(tmp_path_factory):
    """Keeps the tests' cubins out of the user's cache."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder))
        yield folder


@pytest.fixture(scope="session")
def stub_library(tmp_path_factory):
    compiler = shutil.which("cc") or shutil.which("gcc") or shutil.which("clang")
    if not compiler:
        pytest.skip("the stub driver needs a C compiler")
    return build(compiler, tmp_path_factory.mktemp("libcuda"))


@pytest.fixture
def stub(stub_library, tmp_path_factory):
    """A fresh pretend card: see tests/stub_driver."""
    card = Stub(stub_library, tmp_path_factory.mktemp("stub"))
    yield card
    assert not [entry["why"] for entry in card.errors() if entry["error"] == "BUG_IN_THE_STUB"]


@pytest.fixture
def stub_env(stub):
    """The environment in which `python -m mmatune ...` finds the `stub` fixture's card."""
    return stub.env


@pytest.fixture
def mlir_opt():
    for tool in filter(None, map(shutil.which, ("mlir-opt-22", "mlir-opt"))):
        about = subprocess.run([tool, "--version"], capture_output=True, text=True).stdout
        if int(re.search(r"version (\d+)", about)[1]) >= 22:
            return tool
    pytest.skip("mlir-opt 22 or later is absent")
