import pytest

from mmatune.export.triton.layouts import TRITON_VERSION


@pytest.fixture
def real(tmp_path, monkeypatch):
    """The module that compiles with Triton itself."""
    triton = pytest.importorskip("triton")
    if not triton.__version__.startswith(f"{TRITON_VERSION}."):
        pytest.skip(f"the derivations are those of Triton {TRITON_VERSION}, and this is {triton.__version__}")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")
    from tests.export import triton_matmul

    return triton_matmul
