"""As much of the PyTorch baseline as runs without a card."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest

from mmatune.isa.types import TYPES
from mmatune.problem import parse_problem
from mmatune.runtime import cublas
from mmatune.runtime.buffers import Slot
from mmatune.runtime.contenders import UnavailableError
from mmatune.verify.compare import compare, random_inputs, stored


@pytest.mark.parametrize(
    ("problem", "reason"),
    [
        (parse_problem("1x64x64", "e4m3", b_dtype="e5m2", out_dtype="f32"), None),
        (parse_problem("7x9x11", "f16", out_dtype="f32", a_layout="col"), None),
        (parse_problem("64x64x64", "e5m2"), "e5m2 by e5m2"),
        (parse_problem("64x72x64", "e4m3"), "multiples of 16"),
        (parse_problem("64x64x64", "e4m3", b_layout="row"), "column-major B"),
        (parse_problem("64x64x64", "bf16", out_dtype="f16"), "does not write bf16 products as f16"),
        (parse_problem("64x64x64", "f16", acc="f16"), "accumulates in f32"),
        (parse_problem("64x64x64", "f16", b_dtype="bf16"), "no cuBLAS baseline for f16 x bf16"),
    ],
    ids=str,
)
def test_unequal_work_is_refused(problem, reason):
    refusal = cublas.refusal(problem, fast_accum=False)
    assert reason in refusal if reason else refusal is None


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def on_the_cpu(torch, monkeypatch):
    """The real PyTorch, with host memory and no streams in place of a card's."""

    def as_tensor(holder, device):
        return torch.from_numpy(
            np.asarray(SimpleNamespace(__array_interface__=holder.__cuda_array_interface__))
        )

    class OnTheCpu:
        cuda = SimpleNamespace(
            set_device=lambda device: None,
            ExternalStream=lambda stream, device: stream,
            stream=contextlib.nullcontext,
        )

        def __getattr__(self, name):
            stand_ins = {"as_tensor": as_tensor, "device": lambda *_: torch.device("cpu")}
            return stand_ins.get(name) or getattr(torch, name)

    monkeypatch.setattr(cublas, "import_torch", OnTheCpu)

    def multiply(problem, fast_accum=False):
        a, b = random_inputs(problem, 0)
        c = np.full((problem.m, problem.n), np.nan, TYPES[problem.out].storage)
        arrays = stored(problem, "a", a), stored(problem, "b", b), c
        library = cublas.Cublas(
            problem, [Slot(*(x.ctypes.data for x in arrays))], 0, 0, fast_accum=fast_accum
        )
        assert library.notes["torch"].startswith(torch.__version__)
        return compare(c, a, b, problem)

    return multiply


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize("a_layout", ["row", "col"])
@pytest.mark.parametrize("b_layout", ["row", "col"])
def test_16_bit_products_land_in_our_buffer(on_the_cpu, torch, dtype, a_layout, b_layout):
    assert on_the_cpu(parse_problem("40x24x80", dtype, a_layout=a_layout, b_layout=b_layout)).ok
    assert not torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction


@pytest.mark.heavy
@pytest.mark.parametrize("fast_accum", [False, True])
@pytest.mark.parametrize(("b_dtype", "out"), [("e4m3", "bf16"), ("e5m2", "f32"), ("e4m3", "f16")])
def test_fp8_products_land_in_our_buffer(on_the_cpu, b_dtype, out, fast_accum):
    assert on_the_cpu(parse_problem("17x32x80", "e4m3", b_dtype=b_dtype, out_dtype=out), fast_accum).ok


@pytest.mark.heavy
def test_a_wider_output_reaches_the_right_operator(on_the_cpu):
    """Only CUDA has it, so here PyTorch's refusal shows both the operator and how a refusal is reported."""
    with pytest.raises(UnavailableError, match=r"PyTorch refused: .*aten::mm\.dtype_out"):
        on_the_cpu(parse_problem("40x24x80", "bf16", out_dtype="f32"))


@pytest.mark.heavy
def test_a_cpu_build_is_named_as_the_reason(torch, open_card, kernels):
    if torch.version.cuda:
        pytest.skip("this PyTorch has CUDA")
    final = open_card().final(kernels[:1], baselines=["cublas"])
    assert final.baselines["cublas"].detail == f"PyTorch {torch.__version__} was built without CUDA"
