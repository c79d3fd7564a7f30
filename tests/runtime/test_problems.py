"""Repacked, batched, padded and fused problems on the card's path."""

import re
from dataclasses import replace
from itertools import islice

import msgspec
import numpy as np
import pytest

from mmatune.bench.cases import kinds_of_product, varied_plans
from mmatune.bench.checklist.bits import summation_plans
from mmatune.errors import InputError
from mmatune.isa.gpus import GPUS
from mmatune.runtime.values import Timing
from mmatune.verify.operands import random_operands
from mmatune.verify.rules import check
from tests.kernels import SMALL, kernel_for, plan_for
from tests.runtime.split_k import TRUST_A_FULL_COUNTER, split_k
from tests.stub_driver.options import CARDS

FUSED = {"alpha": -2, "beta": 3, "bias": True, "relu": True, "batch": 2}


def warp_plan(family, instr, shape, dtype, **problem):
    settings = f"family={family} instr={instr} tile=32x32x64 warps=2x2 swizzle=none stages=2"
    return replace(plan_for(settings, shape, dtype, **problem), gpu=GPUS["a100"])


@pytest.fixture(scope="module")
def repacked(cache_home):
    kernel = kernel_for(plan_for(shape="40x24x67", **FUSED))
    assert set(kernel.launch.scratch) == {"packed_a", "packed_b"}
    return kernel


def test_the_driver_gets_the_inputs_l2_promotion_and_a_map_of_the_addend(open_card, stub):
    plan = plan_for("instr=64x32x16 tile=64x32x64 warps=4x1 stages=2 l2_promotion=256", "40x24x64", beta=2)
    assert list(plan.params)[:4] == ["a", "b", "c", "addend"]
    assert open_card().measure(kernel_for(plan)).time_us > 0
    assert [entry["l2"] for entry in stub.log("cuTensorMapEncodeTiled")][:4] == [3, 3, 2, 2]


def test_a_repacking_goes_ahead_of_every_launch_and_counts_in_the_time(open_card, stub, repacked):
    card = open_card(l2_bytes=64, times_us={1: 20.0})
    final = card.final([repacked], baselines=["triton"])
    assert final.timings[0].time_us == pytest.approx(2 * 20, abs=0.1)  # each entry takes the module's time
    assert final.baselines["triton"].kind == "unavailable"
    launches = [(e["entry"], e["programmatic"]) for e in stub.log("cuLaunchKernelEx")]
    assert launches == [("mmatune_repack", False), ("mmatune_gemm", True)] * (len(launches) // 2)
    assert {entry["launches"] for entry in stub.log("cuGraphLaunch")} == {2 * final.timings[0].launches}
    assert {entry["rank"] for entry in stub.log("cuTensorMapEncodeTiled")} == {3}
    card.require_room([])  # which gives the problem's data back
    assert stub.held() == 1  # the utilities' tally
    assert not stub.errors()


@pytest.mark.sweep
def test_a_stale_packed_copy_does_not_pass(open_card, repacked):
    failure = open_card(l2_bytes=64, faults={1: "repack-once"}).measure(repacked)
    assert re.match("[^,]*later", failure.detail)


@pytest.mark.sweep
def test_a_write_outside_a_packed_copy_is_found(open_card, repacked):
    assert "before packed_a" in open_card(l2_bytes=64, faults={1: "underrun"}).measure(repacked).detail


@pytest.mark.sweep
@pytest.mark.parametrize(
    "plan",
    [
        warp_plan("mma", "16x8x64", "21x19x75", "s4", b_dtype="u4", b_layout="row", ldd=22, **FUSED),
        warp_plan("wmma", "8x8x4", "21x19x33", "f64", lda=36, ldd=22, **FUSED),
    ],
    ids=["s4", "f64"],
)
def test_narrow_inputs_and_wide_factors_reach_the_kernel(open_card, stub, plan):
    card, kernel = open_card(**CARDS["sm_80"], l2_bytes=64), kernel_for(plan)
    checked = card.check(kernel)
    assert checked.ok and " 798 " in checked.detail
    assert isinstance(card.measure(kernel), Timing)
    assert not stub.errors()


@pytest.mark.sweep
def test_a_split_kernel_with_a_bias_and_an_addend_passes_the_check_for_stale_sums(open_card, stub):
    kernel = kernel_for(plan_for(f"{SMALL} split_k=2", "40x24x256", beta=1, bias=True))
    assert isinstance(open_card(l2_bytes=64).measure(kernel), Timing)
    assert len({tuple(entry["distinct_bytes"][:2]) for entry in stub.log("emulate")}) == 2  # of A and B


@pytest.mark.sweep
def test_stale_sums_are_found_in_a_problem_with_an_addend(open_card):
    problem = split_k().launch.problem
    # The kernel ignores the addend, and this beta is too small to change its result.
    faint = msgspec.structs.replace(problem, beta=1e-60)
    card = open_card(l2_bytes=64)
    assert isinstance(card.measure(split_k(problem=faint)), Timing)
    assert "same workspace" in card.measure(split_k(start=TRUST_A_FULL_COUNTER, end="", problem=faint)).detail


def test_wrong_operands_are_refused_before_a_worker_starts(open_card, stub, repacked):
    card, operands = open_card(), random_operands(repacked.launch.problem, 0)
    with pytest.raises(InputError, match="a, b, addend, bias"):
        card.run(repacked, {name: operands[name] for name in "ab"})
    with pytest.raises(InputError, match="BIAS is float64"):
        card.run(repacked, operands | {"bias": np.zeros((1, 1, 24))})
    assert not stub.log()


def test_an_older_card_is_not_asked_for_hoppers_features(open_card, stub, repacked):
    with pytest.raises(InputError, match=r"sm_89.*tensor maps.*programmatic"):
        open_card(**CARDS["sm_89"]).measure(repacked)
    assert not stub.log()


def test_the_cards_sample_gives_every_kind_of_product_a_legal_plan_in_each_round():
    gpu = GPUS["a100"]
    kinds = kinds_of_product(gpu)
    plans = list(islice(varied_plans(gpu), 4 * len(kinds)))
    seen = {
        (plan.config.family, p.a, p.b, p.acc, p.a_layout, p.b_layout)
        for plan in plans
        for p in [plan.problem]
    }
    assert seen == {(*kind, a, b) for kind in kinds for a in ("row", "col") for b in ("row", "col")}
    assert not any(map(check, plans))
    assert (
        {bool(plan.repacked) for plan in plans}
        == {plan.problem.epilogue.is_identity for plan in plans}
        == {False, True}
    )


def test_the_bits_of_every_family_are_compared_with_and_without_promotion():
    seen = {
        (plan.config.family, plan.problem.a, plan.config.promote_k) for plan in summation_plans(GPUS["h100"])
    }
    assert seen >= {
        (family, dtype, promote_k)
        for family, dtype in [
            ("wgmma", "e4m3"),
            ("wgmma", "tf32"),
            ("mma", "f16"),
            ("mma", "e5m2"),
            ("wmma", "bf16"),
        ]
        for promote_k in (None, 128)
    }
