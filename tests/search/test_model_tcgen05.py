"""The model's choices on a B200, beside what published kernels do."""

import pytest

from benchmarks.library_times import CUBLAS, as_collected, sgl_work
from benchmarks.shortlist import shortlist
from mmatune.isa.gpus import GPUS
from mmatune.problem import parse_problem
from mmatune.search.model import constants_for, describe, predict, predicted_us
from mmatune.search.space import Space
from tests.kernels import plan_for

B200 = GPUS["b200"]
PAIR = "instr=256x256x16 cluster=2x1 stages=6"


def winner(shape, dtype="bf16"):
    space = Space(parse_problem(shape, dtype), B200, {})
    return space.plan(next(iter(shortlist(space, constants_for(B200)))))


def time_us(settings=PAIR, shape="8192x8192x8192"):
    return predicted_us(plan_for(f"family=tcgen05 tile=128x256x64 warps=4x2 {settings}", shape, gpu="b200"))


@pytest.mark.parametrize("dtype", ["bf16", "e4m3", "nvfp4"])
def test_a_large_square_takes_a_pair_and_a_deep_ring(dtype):
    plan = winner("8192x8192x8192", dtype)
    config = plan.config
    assert (config.family, config.instr[0], config.split_k, config.promote_k) == ("tcgen05", 256, 1, None)
    assert config.instr[1] >= 192 and config.stages >= 4
    assert 0.5 < plan.problem.flops / predicted_us(plan) * 1e6 / plan.problem.peak_on(B200) < 0.8


@pytest.mark.parametrize("m", [1, 64])
def test_decoding_spreads_the_weights_over_the_card(m):
    plan = winner(f"{m}x7168x7168")
    assert predict(plan).bound == "DRAM"
    assert plan.clusters * plan.cluster_size >= 96


def test_a_pair_beats_one_cta_and_a_second_accumulator_helps_a_short_k():
    assert time_us() < 0.97 * time_us("instr=128x256x16 cluster=1x1 stages=4")
    assert time_us(PAIR, "8192x8192x1024") < 0.97 * time_us(f"{PAIR} accumulators=1", "8192x8192x1024")


@pytest.mark.parametrize("promote_k", [128, 256, 1024])
def test_promotion_costs_time(promote_k):
    assert time_us(f"{PAIR} promote_k={promote_k}") > 1.002 * time_us()


def test_promotion_does_not_hide_the_last_epilogue_under_dram():
    def decoding_us(settings):
        narrow = f"family=tcgen05 instr=128x16x16 tile=128x16x64 warps=4x1 swap=yes stages=10 {settings}"
        return predicted_us(plan_for(narrow, "16x16384x2048", gpu="b200"))

    assert decoding_us("promote_k=64") >= decoding_us("")


def test_a_ctas_only_tile_needs_no_second_accumulator():
    assert time_us(f"{PAIR} accumulators=1", "2048x2048x1024") == time_us(PAIR, "2048x2048x1024")


def test_a_b200s_collector_keeps_small_inputs_in_l2_but_no_output():
    plan = plan_for(f"family=tcgen05 tile=128x256x64 warps=4x2 {PAIR}", "2048x2048x64", gpu="b200")
    work = as_collected(describe(plan), plan.problem, B200, CUBLAS)
    assert (work.warm_inputs, work.warm_output) == pytest.approx((1, 0), abs=0.01)


@pytest.mark.parametrize(("m", "ctas"), [(16, 8), (64, 8), (256, 16), (512, 16)])
def test_sgl_kernel_leaves_sms_idle_rather_than_split_k(m, ctas):
    work = sgl_work(parse_problem(f"{m}x512x16384", "e4m3", scales="row"), B200)
    assert (work.busy_sms, work.tiles) == (ctas, 1)
