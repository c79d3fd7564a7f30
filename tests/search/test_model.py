import random

import pytest

from mmatune.problem import parse_problem
from mmatune.search.model import predict
from tests.kernels import plan_for
from tests.search.test_space import GPU, space_for

BIG = "instr=64x256x16 tile=128x256x64 warps=8x1"


def time_of(settings, shape="4096x4096x4096"):
    return predict(plan_for(settings, shape)).time_us


@pytest.mark.parametrize("shape", ["4096x4096x4096", "16x4096x4096", "256x256x16384", "1x8x8"])
def test_no_prediction_beats_the_roofline(shape):
    problem = parse_problem(shape)
    space, rng = space_for(problem=problem), random.Random(0)
    floor_s = max(problem.flops / GPU.peak_flops(2), sum(map(problem.nbytes, "abc")) / GPU.dram_bytes_per_s)
    assert min(predict(space.plan(space.sample(rng))).time_us for _ in range(50)) > floor_s * 1e6


def test_known_orderings():
    assert time_of(f"{BIG} stages=4") < time_of(f"{BIG} stages=2")
    assert time_of(f"{BIG} stages=4") < time_of(f"{BIG} stages=4 swizzle=32")
    assert time_of(f"{BIG} stages=4") < time_of("instr=64x64x16 tile=64x64x64 warps=4x1 stages=4")
    half = "instr=64x128x16 tile=128x128x64 warps=8x1 stages=4"
    assert time_of(half) < time_of(f"{half} promote_k=16")


def test_one_tile_too_many_costs_a_wave():
    full, over = (time_of(f"{BIG} stages=4", f"{128 * rows}x256x4096") for rows in (132, 133))
    assert over > 1.4 * full


def test_the_bound_is_named():
    assert (
        predict(plan_for("instr=64x64x16 tile=64x64x64 warps=4x1 stages=12", "16x8192x8192")).bound == "DRAM"
    )
