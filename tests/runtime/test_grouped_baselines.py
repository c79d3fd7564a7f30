"""The baselines of grouped products and of quantised weights, as far as they run without a card."""

import pickle
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from mmatune.problem import parse_problem
from mmatune.runtime.baselines import cublas
from mmatune.runtime.baselines.grouped import Grouped
from mmatune.runtime.baselines.peers import BASELINES, counterparts, peers, refusal
from mmatune.runtime.buffers import Slot, poison_byte
from mmatune.runtime.dataset import misplaced
from mmatune.runtime.dequantised import dequantised, dequantised_operands
from mmatune.runtime.runnable import UnavailableError
from mmatune.runtime.values import Timing
from mmatune.verify.compare import Reference
from mmatune.verify.operands import from_memory, random_operands, to_memory
from tests.kernels import kernel_for, plan_for
from tests.runtime.cpu_torch import TorchOnTheCpu
from tests.runtime.test_routed import MMA


def problem(dtype="bf16", shape="256x64x64", **options):
    return parse_problem(shape, dtype, **options)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (problem(weights="int4", activation="swiglu"), "cublas-dequantised"),
        (problem(weights="nvfp4", beta=1), "cublaslt-dequantised"),
        (problem(groups=3, gather=2, bias=True, relu=True, routing_weights=True), "grouped-mm"),
        (problem("e4m3", groups=3, scales="row"), "grouped-mm"),
        (problem("e4m3", groups=2, scales="block"), "deepgemm"),
        (problem(groups=3, weights="mxfp4"), "grouped-mm-dequantised"),
    ],
    ids=str,
)
def test_a_baseline_that_does_other_work_has_another_name(case, expected):
    assert peers(case) == (expected,) and refusal(expected, case) is None
    able = {name for name in BASELINES if not refusal(name, case)}
    assert able == {name for name in counterparts(("cublas", "cublaslt", "triton"), case) if name in able}
    assert not able & {"cublas", "cublaslt", "triton"}
    assert refusal(expected, problem())


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (problem("s8", groups=2), "s8 by s8"),
        (problem(groups=2, out_scales="block"), "only as bf16"),
        (problem(groups=2, alpha=2), "no alpha"),
        (problem(shape="8x8x12", groups=2), "16 B"),
        (problem("e4m3", groups=2, b_layout="row"), "column-major B"),
        (problem("e4m3", groups=2, scales="tensor"), "not tensor scales"),
        (problem("e4m3", groups=4, scales="block"), "DeepGEMM .* 128 rows"),
        (problem(weights="int4", out_scales="block"), "writes fp8"),
    ],
    ids=str,
)
def test_what_no_library_has_is_refused_with_the_reason(case, reason):
    assert re.search(reason, refusal(*peers(case), case))


@pytest.mark.parametrize("weights", ["int4", "s8", "e4m3", "mxfp4", "nvfp4"])
def test_the_dequantised_problem_has_our_own_reference(weights):
    ours = problem("f16", "5x7x96", weights=weights, zero_points=weights == "int4", groups=2, bias=True)
    operands = random_operands(ours, 0)
    theirs = Reference.of(dequantised(ours), dequantised_operands(ours, operands))
    assert np.array_equal(theirs.exact, Reference.of(ours, operands).exact)


def test_a_global_scale_is_folded_into_the_weights():
    ours = problem("f16", "5x7x96", weights="nvfp4", global_scale=True)
    operands = random_operands(ours, 0)
    theirs = Reference.of(dequantised(ours), dequantised_operands(ours, operands))
    assert Reference.of(ours, operands).compare(theirs.exact).rel_error < 2**-11


@pytest.fixture
def grouped(monkeypatch):
    """Runs a problem's peer, requires its result to be right, and gives its notes."""
    pytest.importorskip("torch")
    monkeypatch.setattr(cublas, "import_torch", TorchOnTheCpu)

    def run(case):
        operands, output = random_operands(case, 0), case.tensor("c")
        memory = {name: to_memory(case, name, array) for name, array in operands.items()}
        memory["c"] = np.full(output.nbytes, poison_byte(output), np.uint8)
        slot = Slot({name: raw.ctypes.data for name, raw in memory.items()})
        assert refusal(*peers(case), case) is None
        library = Grouped(*peers(case), case, [slot], 0, 0)
        assert (memory["c"] == poison_byte(output)).all()  # no copy is timed
        library.deliver(slot)
        (c,) = from_memory(case, "c", memory["c"])
        assert misplaced(output, memory["c"].view(c.dtype).reshape(-1, output.leading), case.rows) is None
        comparison = Reference.of(case, operands, by_a_library=True).compare(c)
        assert comparison.ok, comparison.detail
        return library.notes["baseline"]

    return run


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("dtype", "options", "said"),
    [
        ("bf16", {}, r"torch\._grouped_mm$"),
        ("f16", {"b_layout": "row", "lda": 72, "ldd": 70, "relu": True}, "1 for relu$"),
        ("bf16", {"bias": True}, "2 for the bias$"),
        ("bf16", {"routing_weights": True}, "1 for the routing weights$"),
        ("bf16", {"gather": 4, "activation": "swiglu"}, "1 for the gather, 2 for swiglu$"),
        ("bf16", {"bias": True, "activation": "swiglu_oai", "routing_weights": True}, "4 for swiglu_oai, 1 "),
        ("e4m3", {}, r"torch\._scaled_grouped_mm$"),
        ("e4m3", {"scales": "row", "gather": 2, "activation": "gelu"}, "2 for the gather, 1 for gelu$"),
    ],
)
def test_pytorchs_grouped_product_does_the_whole_problem(grouped, dtype, options, said):
    assert re.search(said, grouped(problem(dtype, "90x64x64", groups=4, routing="3,0,66,17", **options)))


@pytest.mark.heavy
def test_a_product_that_waits_for_the_host_is_refused(grouped, monkeypatch):
    def waits(*_, **__):
        raise RuntimeError("called a synchronizing CUDA operation")

    monkeypatch.setattr(TorchOnTheCpu, "_grouped_mm", waits, raising=False)
    with pytest.raises(UnavailableError, match="reads the offsets on the host"):
        grouped(problem("f16", groups=2))


def as_deepgemm_has_it(a, b, d, groups):
    """The shapes and strides that it requires on Hopper, or without which it would make a copy."""
    (a, scale_a), (b, scale_b), (m, k), (experts, n, _) = a, b, a[0].shape, b[0].shape
    assert (scale_a.shape, scale_a.stride()) == ((m, k // 128), (1, m))
    assert scale_b.shape == (experts, n // 128, k // 128) and scale_b.is_contiguous()
    assert (str(groups.dtype), groups.shape, str(d.dtype)) == ("torch.int32", (m,), "torch.bfloat16")
    assert a.stride(-1) == b.stride(-1) == 1 and a.dtype == b.dtype
    x = a.float() * scale_a.repeat_interleave(128, 1)
    w = b.float() * scale_b.repeat_interleave(128, 1).repeat_interleave(128, 2)
    for start in range(0, m, 128):
        d[start : start + 128] = x[start : start + 128] @ w[max(groups[start], 0)].T


@pytest.mark.heavy
@pytest.mark.parametrize("gather", [None, 2])
def test_deepgemm_is_given_our_buffers_as_they_lie(grouped, monkeypatch, gather):
    case = problem("e4m3", "512x256x384", scales="block", groups=3, routing="128,0,256", gather=gather)
    monkeypatch.setitem(sys.modules, "deep_gemm", None)
    with pytest.raises(UnavailableError, match="DeepGEMM 2 cannot be imported"):
        grouped(case)
    monkeypatch.setitem(
        sys.modules, "deep_gemm", SimpleNamespace(m_grouped_fp8_gemm_nt_contiguous=as_deepgemm_has_it)
    )
    assert grouped(case).startswith("DeepGEMM's")


@pytest.mark.heavy
def test_cublaslt_rotates_through_dequantised_copies_of_its_own(open_card, stub):
    pytest.importorskip("nvmath")
    plan = plan_for(MMA, "2x32x64", weights="int4", group_size=32, activation="swiglu")
    card = open_card(l2_bytes=2**12)
    final = card.final([kernel_for(plan)], baselines=["cublaslt-dequantised", "cublaslt"])
    assert isinstance(final.baselines["cublaslt-dequantised"], Timing), final.baselines
    assert "no int4 weights" in final.baselines["cublaslt"].detail
    assert final.notes["baseline"] == "cuBLAS, on weights that were dequantised to bf16 beforehand"
    # A copy is 1,472 B for us and 4,416 B for the library, and twice L2 lies between two uses of one.
    assert [final.notes[key].split()[0] for key in ("rotation", "dequantised_rotation")] == ["7", "3"]
    card.require_room([])
    assert (stub.held(), stub.errors()) == (1, [])


def test_dequantised_weights_that_do_not_fit_cost_only_the_baseline(open_card):
    kernel = kernel_for(plan_for(MMA, "1x16x64", weights="int4", groups=64))
    final = open_card(l2_bytes=64, memory_bytes=2**17).final([kernel], baselines=["grouped-mm-dequantised"])
    assert isinstance(final.timings[0], Timing)
    assert "do not fit beside ours" in final.baselines["grouped-mm-dequantised"].detail


# PyTorch works on the stub's memory at once, so it can be checked there, though not timed.
WITH_PYTORCH = """
import contextlib, pickle, sys
from mmatune.runtime.baselines import cublas
from mmatune.runtime.baselines.peers import peers
from mmatune.runtime.device import probe
from mmatune.runtime.harness import Entry, Harness
from mmatune.runtime.baselines.choosing import data_of, load_baseline
from mmatune.runtime.checking import check_single_launches
from tests.runtime.cpu_torch import TorchOnTheCpu

harness = Harness(probe(), 0, lambda status: None)
from tests.stub_driver.api import gpu

def borrowed(torch, device, address, tensor):
    holder, start = gpu.memory.span(address, tensor.nbytes)
    return torch.from_numpy(holder.data[start : start + tensor.nbytes])

cublas.import_torch, cublas.borrowed = TorchOnTheCpu, borrowed
TorchOnTheCpu.cuda.stream = lambda _: contextlib.nullcontext(harness.stream.wait())
for problem in pickle.load(open(sys.argv[1], "rb")):
    entry = Entry(harness, *peers(problem))
    data = data_of(entry.who, harness.data_for(problem), harness.device.arch)
    print(load_baseline(entry, data)["baseline"])
    check_single_launches(entry, data)
"""


@pytest.mark.heavy
def test_pytorch_passes_the_cards_check_on_dequantised_weights_and_on_groups(stub, tmp_path):
    pytest.importorskip("torch")
    experts = {"groups": 5, "routing": "3,0,266,17,1", "gather": 2, "bias": True, "routing_weights": True}
    cases = [
        problem("f16", "3x300x96", weights="nvfp4", global_scale=True),
        problem(shape="3x704x64", weights="int4", zero_points=True, group_size=32, activation="swiglu"),
        problem(shape="290x24x64", weights="mxfp4", activation="swiglu_oai", **experts),
        problem(shape="290x24x64", **experts),
    ]
    (tmp_path / "cases").write_bytes(pickle.dumps(cases))
    done = stub.python(WITH_PYTORCH, tmp_path / "cases")
    assert done.returncode == 0, done.stderr
    assert ["dequantised" in line for line in done.stdout.splitlines()] == [True, True, True, False]
