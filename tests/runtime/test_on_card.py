"""What only a real card can show about the runtime."""

import os
import subprocess
import sys

import numpy as np
import pytest

from mmatune.bench.checklist.bits import compare_sums
from mmatune.bench.checklist.rows import UNMODELLED
from mmatune.config import parse_pins
from mmatune.isa.families import FAMILIES
from mmatune.problem import parse_problem
from mmatune.runtime.baselines.peers import peers
from mmatune.runtime.card import Card
from mmatune.runtime.device import probe
from mmatune.runtime.machine import find_machine
from mmatune.runtime.values import Timing
from mmatune.search.space import Space
from mmatune.verify.operands import random_operands
from mmatune.verify.rules import able_families
from tests.kernels import kernel_for
from tests.runtime.broken import HANG, IDLE, STRAY_STORE, with_body
from tests.runtime.split_k import WAIT_FOR_THE_LAST_LAUNCH, split_k
from tests.runtime.test_cublaslt import LOAD
from tests.runtime.whole_check import PROBLEMS
from tests.stub_driver import ROOT

pytestmark = pytest.mark.gpu("sm_90a", "sm_10", "sm_120a")

SCALED = ("mxfp8", "mxfp4", "nvfp4")


@pytest.fixture(scope="module")
def card():
    with Card(probe()) as card:
        yield card


@pytest.fixture(scope="module")
def plan_for():
    """Makes a plan for this card, in its best family unless one is named. It skips if the card has none."""
    gpu = find_machine().gpu

    def make(shape, dtype="bf16", family=None, settings="", **options):
        problem = parse_problem(shape, dtype, **options)
        able = [each for each in able_families(problem, gpu.arch) if family in (None, each)]
        if not able:
            pytest.skip(f"{gpu.name} has no {dtype} in {family or 'any family'}")
        space = Space(problem, gpu, {"family": able[0]} | parse_pins(settings.split()))
        return space.plan(next(space.walk(near={"warps": (4, 1), "instr_n": 64})))

    return make


@pytest.mark.parametrize("dtype", ["bf16", *SCALED])
@pytest.mark.parametrize("family", FAMILIES)
def test_small_integers_are_exact(card, plan_for, family, dtype):
    """Whatever the arithmetic is. Scales are powers of two, so one that is misplaced shows."""
    plan, rng = plan_for("200x136x352", dtype, family, out_dtype="f32"), np.random.default_rng(0)
    problem, operands = plan.problem, random_operands(plan.problem, 0, "integers")
    a, b = (operands[name].astype(np.float64) for name in "ab")
    for name, values in (("scale_a", a), ("scale_b", b.swapaxes(1, 2))) if problem.scale_format else ():
        scales = 2.0 ** rng.integers(0, 3, operands[name].shape)
        operands[name] = problem.scale_format.dtype.encode(scales)
        values *= scales.repeat(problem.scale_format.size, 2)
    assert np.array_equal(card.run(kernel_for(plan), operands), a @ b)


@pytest.mark.parametrize("dtype", ["bf16", "e4m3", *SCALED])
@pytest.mark.parametrize("family", FAMILIES)
def test_sums_have_the_models_bits_or_with_no_recording_are_within_tolerance(card, plan_for, family, dtype):
    plan = plan_for("64x64x544", dtype, family, "split_k=1", out_dtype="f32")
    row = compare_sums(card, plan, kernel_for(plan), "normal")
    assert row["status"] in ("ok", UNMODELLED), row


PAIR = "instr=256x128x{} cluster=2x1"


@pytest.mark.parametrize(
    ("family", "dtype", "settings", "options"),
    [
        ("wgmma", "bf16", "cluster=2x1", {}),
        ("tcgen05", "bf16", PAIR.format(16), {}),
        ("tcgen05", "bf16", "accumulators=1", {"beta": 1}),
        ("tcgen05", "nvfp4", PAIR.format(64) + " scheduler=launch_control", {"global_scale": True}),
        ("tcgen05", "mxfp8", "", {"scale_layout": "row", "activation": "swiglu"}),
        ("tma_mma", "e4m3", "", {"scales": "block"}),
        ("tma_mma", "nvfp4", "split_k=2", {"global_scale": True}),
        ("tma_mma", "mxfp8", "", {"scale_layout": "row", "activation": "swiglu"}),
    ],
    ids=str,
)
def test_what_only_one_family_does_passes_a_trials_checks(card, plan_for, family, dtype, settings, options):
    timing = card.measure(kernel_for(plan_for("300x200x384", dtype, family, settings, **options)))
    assert isinstance(timing, Timing), timing


@pytest.mark.parametrize(("body", "kind"), [(IDLE, "wrong"), (STRAY_STORE, "fault"), (HANG, "timeout")])
def test_a_bad_kernel_costs_one_call(card, plan_for, monkeypatch, body, kind):
    good = kernel_for(plan_for("256x256x256", settings="cluster=1x1 split_k=1"))
    with monkeypatch.context() as patch:
        if body == HANG:
            patch.setattr(card, "time_limit_s", 2)
        assert card.measure(with_body(good, body)).kind == kind
    assert isinstance(card.measure(good), Timing)


@pytest.mark.parametrize("programmatic", [False, True])
@pytest.mark.parametrize("cluster", [1, 8])
def test_workspaces_clusters_and_programmatic_launches(card, cluster, programmatic):
    kernel = split_k(
        start=WAIT_FOR_THE_LAST_LAUNCH,
        cluster=(cluster, 1, 1),
        programmatic=programmatic,
        arch=card.device.arch,
    )
    final = card.final([kernel])
    assert isinstance(final.timings[0], Timing), final.timings[0]
    assert "room for" in final.notes["residency"]
    assert final.timings[0].overlapped == programmatic  # as the driver shows the graph's edges


def test_every_element_is_written_and_checked_by_the_card():
    command = [sys.executable, "-m", "tests.runtime.whole_check", *PROBLEMS]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_driver_says_how_many_clusters_of_each_size_fit(card):
    alone = {each.size: each.clusters for each in card.residency() if each.ctas_per_sm == 1}
    assert all(card.device.sm_count / 2 < size * alone[size] <= card.device.sm_count for size in (2, 4, 8))


def test_two_ctas_share_an_sm(card):
    kernel = split_k(arch=card.device.arch, shared_bytes=card.device.smem_per_block // 2 - 4096)
    residency = card.final([kernel]).notes["residency"]
    assert residency.endswith(f"room for {2 * card.device.sm_count}")


@pytest.mark.parametrize(
    ("name", "package", "dtype"),
    [
        *(("cublaslt", "nvmath", dtype) for dtype in ("bf16", "e4m3", "mxfp8", "nvfp4")),
        *(("triton", "triton", dtype) for dtype in ("bf16", "e4m3")),
    ],
)
def test_a_library_has_a_winner_and_no_wrong_candidate_beat_it(card, plan_for, name, package, dtype):
    pytest.importorskip(package)
    plan = plan_for("256x1024x2048", dtype)
    final = card.final([kernel_for(plan)], baselines=[name])
    assert isinstance(final.baselines[name], Timing), final.baselines[name]
    assert "wrong" not in final.notes[f"{name}_choice"]


@pytest.mark.parametrize(
    ("dtype", "out"),
    [("bf16", "bf16"), ("f16", "f32"), ("e4m3", "bf16"), ("mxfp8", "bf16"), ("nvfp4", "bf16")],
)
def test_cublas_is_timed_beside_us_and_neither_beats_dram(card, plan_for, dtype, out):
    pytest.importorskip("torch")
    plan = plan_for("16x4096x4096", dtype, out_dtype=out)
    final = card.final([kernel_for(plan)], baselines=peers(plan.problem))
    for timing in (*final.timings, *final.baselines.values()):
        assert isinstance(timing, Timing), timing
        assert timing.overlapped is not None  # the driver showed its graph's edges
        assert timing.time_us >= 1e6 * plan.problem.tensor("b").nbytes / card.device.dram_bytes_per_s


@pytest.mark.parametrize(
    ("package", "options"),
    [
        ("torch", {"weights": "int4", "group_size": 128, "zero_points": True}),
        ("nvmath", {"weights": "nvfp4", "global_scale": True, "beta": 1}),
        ("torch", {"groups": 6, "routing": "skewed"}),
        ("torch", {"groups": 4, "routing": "3,0,66,17", "gather": 2, "bias": True, "activation": "swiglu"}),
        ("torch", {"groups": 4, "weights": "mxfp4", "routing_weights": True}),
        ("torch", {"groups": 4, "dtype": "e4m3", "scales": "row", "gather": 2}),
        ("deep_gemm", {"groups": 4, "dtype": "e4m3", "scales": "block"}),
    ],
    ids=str,
)
def test_a_grouped_or_quantised_kernel_is_timed_beside_its_peer(card, plan_for, package, options):
    plan = plan_for("512x64x128", **options)  # the stub emulates these
    final = card.final([kernel_for(plan)], baselines=peers(plan.problem))
    assert isinstance(final.timings[0], Timing), final.timings[0]
    pytest.importorskip(package)
    (theirs,) = final.baselines.values()
    if plan.problem.groups and card.device.arch != "sm_90a" and getattr(theirs, "kind", "") == "unavailable":
        pytest.skip(theirs.detail)  # libraries have few grouped kernels for other cards
    assert isinstance(theirs, Timing), theirs


READ_BACK = """
import contextlib
import numpy as np
from nvmath.bindings import cublasLt as lt
from mmatune.problem import parse_problem
from mmatune.runtime.baselines.cublaslt import describe

with contextlib.ExitStack() as cleanup:
    problem = parse_problem("24x32x512", "e4m3", scales="block", bias=True, relu=True)
    operation, _, _ = describe(lt, problem, cleanup)
    for dtype in "tf32", "f64", "s8":
        describe(lt, parse_problem("24x32x80", dtype, batch=2, ldd=48), cleanup)
    for dtype in "mxfp8", "nvfp4":
        describe(lt, parse_problem("24x32x128", dtype), cleanup)
    for name in "TRANSA", "TRANSB", "FAST_ACCUM", "EPILOGUE", "A_SCALE_MODE", "B_SCALE_MODE":
        attribute = lt.MatmulDescAttribute[name]
        value, size = np.full(1, 9, lt.get_matmul_desc_attribute_dtype(attribute)), np.zeros(1, np.uint64)
        lt.matmul_desc_get_attribute(operation, attribute, value.ctypes.data, value.nbytes, size.ctypes.data)
        print(value[0])
"""


def test_the_real_cublaslt_accepts_our_descriptors():
    pytest.importorskip("nvmath")
    env = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}  # that may be the stub

    def python(code):
        return subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)

    if python(LOAD).returncode:
        pytest.skip("cuBLASLt is not installed")
    done = python(READ_BACK)
    assert done.stdout.split() == ["1", "0", "0", "6", "5", "4"], done.stderr
