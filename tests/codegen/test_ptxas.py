from unittest.mock import Mock

import pytest

from mmatune.codegen import generate
from mmatune.errors import ToolError
from mmatune.toolchain import ptxas
from mmatune.toolchain import tools as toolchain
from mmatune.toolchain.cache import cache_folder
from mmatune.toolchain.ptxas import assemble
from tests.kernels import plan_for


@pytest.fixture
def ptx(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return generate(plan_for())


@pytest.fixture
def runs(monkeypatch):
    spy = Mock(wraps=ptxas.run_ptxas)
    monkeypatch.setattr(ptxas, "run_ptxas", spy)
    return spy


def test_a_cubin_is_assembled_once(ptx, runs):
    first, second = assemble(ptx, "sm_90a"), assemble(ptx, "sm_90a")
    assert runs.call_count == 1
    assert (first.cubin, first.log) == (second.cubin, second.log)


@pytest.mark.parametrize("suffix", ["cubin", "json"])
def test_a_damaged_entry_is_made_again(ptx, suffix, runs):
    good = assemble(ptx, "sm_90a")
    (path,) = cache_folder().glob(f"*.{suffix}")
    path.write_bytes(path.read_bytes()[:40])
    again = assemble(ptx, "sm_90a")
    assert (runs.call_count, again.cubin) == (2, good.cubin)
    assert assemble(ptx, "sm_90a") == again and runs.call_count == 2


def test_a_cache_that_cannot_be_written_costs_only_time(ptx):
    cache_folder().write_text("a file in the way")
    assert assemble(ptx, "sm_90a").cubin.startswith(b"\x7fELF")


def test_a_missing_tool_says_what_to_install(monkeypatch):
    monkeypatch.setattr(toolchain, "find_nvidia_binary_utility", lambda _: None)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(ToolError, match="pip install nvidia-cuda-nvcc"):
        toolchain.find_tool.__wrapped__("ptxas")
