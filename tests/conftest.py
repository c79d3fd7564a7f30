import functools
import shutil
import subprocess
import sys

import pytest

from tests.stub_driver import Stub, build

_FIND_HOPPER = """
from mmatune.errors import ToolError
from mmatune.runtime.device import probe
try:
    device = probe()
    print("" if device.arch == "sm_90a" else f"{device.name} is {device.arch}")
except ToolError as error:
    print(error)
"""


@functools.cache
def _why_no_hopper():
    """Asked in a subprocess, so that the tests' own process never loads a driver."""
    done = subprocess.run([sys.executable, "-c", _FIND_HOPPER], capture_output=True, text=True, check=True)
    return done.stdout.strip()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := _why_no_hopper()):
        pytest.skip(f"needs a Hopper card: {reason}")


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
