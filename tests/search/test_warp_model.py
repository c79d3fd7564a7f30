"""The cost model on mma and wmma, on every type and card, and on problems that are not plain."""

import random

import pytest

from mmatune.config import Config, parse_pins
from mmatune.isa.gpus import GPUS
from mmatune.isa.instructions import instructions
from mmatune.isa.types import TYPES
from mmatune.plan import Plan
from mmatune.problem import parse_problem
from mmatune.search.guesses import best_guesses
from mmatune.search.model import constants_for, describe, predict, predicted_us, refit
from mmatune.search.model.constants import CEILINGS, UNFITTED
from mmatune.search.model.formula import evaluate
from mmatune.search.model.work import stack
from mmatune.search.space import Space
from mmatune.verify.rules import check
from tests.kernels import plan_for

CUBE = "4096x4096x4096"
USUAL = parse_pins(
    ["family=mma instr=16x8x16 tile=128x128x64 warps=2x2 swizzle=128 promote_k=never stages=3"]
)
WGMMA = "family=wgmma instr=64x128x16 warps=8x1 stages=5"
ONLY_SCALED = {"e2m1", "e2m3", "e3m2"}  # or not generated at all
NEWER = GPUS["rtx5090"]


def legal(settings="", shape=CUBE, dtype="f16", gpu="a100", **problem):
    config = Config(**USUAL | parse_pins([settings] if settings else []))
    plan = Plan(parse_problem(shape, dtype, **problem), config, GPUS[gpu])
    assert check(plan) == []
    return plan


def time_of(*arguments, **options):
    return predict(legal(*arguments, **options)).time_us


@pytest.mark.parametrize(
    ("gpu", "a", "acc", "quoted"),
    [
        ("h100", "tf32", "f32", 494.7), ("h100", "s8", "s32", 1979), ("h100", "f64", "f64", 66.9),
        ("a100", "s4", "s32", 1248), ("a100", "f64", "f64", 19.5), ("l40s", "e4m3", "f32", 733),
        ("rtx4090", "f16", "f32", 165.2), ("rtx4090", "f16", "f16", 330.3), ("rtx4090", "tf32", "f32", 82.6),
        ("rtx4090", "e4m3", "f32", 330.3), ("rtx4090", "s8", "s32", 660.6),
    ],
)  # fmt: skip
def test_peaks_are_the_data_sheets(gpu, a, acc, quoted):
    assert GPUS[gpu].peak_for(a, acc) / 1e12 == pytest.approx(quoted, rel=0.015)


@pytest.mark.parametrize(
    "gpu", [GPUS["h100"], GPUS["a100"], GPUS["rtx4090"], NEWER], ids=lambda gpu: gpu.name
)
def test_no_prediction_of_any_family_or_type_beats_the_roofline(gpu):
    rates = {name: 1e6 for name in UNFITTED._fields if name.endswith("_rate")}
    delays = {name: 1e-6 for name in UNFITTED._fields if name.endswith(("_us", "_clocks", "_latency"))}
    hopeful = UNFITTED._replace(**CEILINGS, **rates, **delays, sharpness=30, dram_sharpness=30)
    rng = random.Random(0)
    for a, acc in dict.fromkeys((i.a, i.acc) for i in instructions(gpu.arch) if i.a not in ONLY_SCALED):
        for shape, options in [(CUBE, {}), ("3x1001x1001", {"batch": 9, "beta": 1, "b_layout": "row"})]:
            space = Space(problem := parse_problem(shape, a, acc=acc, **options), gpu, {})
            elements = problem.batch * (problem.m + problem.n) * problem.k
            nbytes = elements * TYPES[a].bits / 8 + problem.tensor("c").nbytes * (1 + problem.beta)
            floor_s = max(problem.flops / gpu.peak_for(a, acc), nbytes / gpu.dram_bytes_per_s)
            work = stack([describe(space.plan(space.sample(rng))) for _ in range(6)])
            assert (
                min(evaluate(work, c).time_us.min() for c in (constants_for(gpu), hopeful)) >= floor_s * 1e6
            )


@pytest.mark.parametrize(
    ("better", "worse", "options"),
    [
        ("", "swizzle=32", {}),
        ("swizzle=32", "swizzle=none", {}),
        ("", "instr=16x8x8", {}),
        ("", "stages=2", {}),
        ("", "warps=1x2 tile=64x128x64", {}),
        ("warps=2x4", "warps=2x4 promote_k=16", {}),
        ("", "family=wmma instr=16x16x16 swizzle=none", {}),
        ("instr=16x8x32 tile=128x128x128", "instr=8x8x16 tile=128x128x128", {"dtype": "s8"}),
        ("instr=16x8x8 tile=64x64x16", "instr=8x8x4 tile=64x64x16", {"dtype": "f64", "gpu": "h100"}),
        ("tile=64x64x64 split_k=6", "tile=64x64x64", {"shape": "256x256x16384"}),
        ("copy_bytes=4", "", {"shape": "128x16384x1002"}),
        ("", "copy_bytes=4", {"shape": "8192x8192x1002"}),
    ],
)
def test_known_orderings(better, worse, options):
    assert time_of(better, **options) < time_of(worse, **options)


def test_mma_reaches_most_of_amperes_peak_and_under_two_thirds_of_hoppers():
    def share(gpu):
        plan = legal("tile=128x256x64 warps=2x4", "8192x8192x8192", gpu=gpu)
        return plan.problem.flops / predicted_us(plan) * 1e6 / plan.gpu.peak_for("f16", "f32")

    assert 0.4 < share("h100") < 0.65 < 0.75 < share("a100") < 0.85


def test_emulated_instructions_are_slow():
    assert time_of("instr=8x8x4 tile=64x64x64") > 5 * time_of("tile=64x64x64")
    four_bit = "instr=16x8x64 tile=64x64x256"
    assert time_of(four_bit, dtype="s4", gpu="h100") > 5 * time_of(four_bit, dtype="s4")
    fp8 = {"dtype": "e4m3", "gpu": "h100"}
    assert time_of("instr=16x8x32 tile=128x128x128", **fp8) > 2 * time_of(
        "family=wgmma instr=64x128x32 tile=128x128x128 warps=8x1", **fp8
    )


@pytest.mark.parametrize(("settings", "gpu"), [("", "a100"), (WGMMA, "h100")])
@pytest.mark.parametrize(
    "extra", [{"beta": 1}, {"bias": True}, {"relu": True}, {"batch": 2}, {"ldd": 4097}, {"lda": 257}]
)
def test_whatever_a_problem_adds_costs_time(settings, gpu, extra):
    shape = "4096x4096x256"
    assert time_of(settings, shape, gpu=gpu, **extra) > time_of(settings, shape, gpu=gpu)


def test_a_batch_costs_about_what_one_tall_product_does():
    assert time_of("", "512x1024x1024", batch=32) == pytest.approx(time_of("", "16384x1024x1024"), rel=0.1)


def test_block_scales_cost_more_than_their_promotion():
    settings, fp8 = "instr=16x8x32 tile=128x128x128 warps=2x4 promote_k=128", {"dtype": "e4m3", "gpu": "l40s"}
    assert time_of(settings, scales="block", **fp8) > time_of(settings, **fp8)


def test_repacking_is_a_bound_of_its_own():
    estimate = predict(legal("tile=32x64x64 stages=8", "16x8192x4097"))
    assert estimate.bound == "repacking"
    assert "67.3 MB" in estimate.explanation


def test_a_refit_learns_how_fast_mma_is():
    space, rng = Space(parse_problem(CUBE), GPUS["a100"], {"tile": (128, 128, 64)}), random.Random(0)
    plans, prior = [space.plan(space.sample(rng)) for _ in range(40)], constants_for(space.gpu)
    slower = prior._replace(native_share=0.6)
    constants = refit([(plan, predicted_us(plan, slower)) for plan in plans], prior)
    assert constants.native_share == pytest.approx(0.6, rel=0.1)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (
            "8192x8192x8192",
            lambda c: sorted(c.tile[:2]) == [128, 256] and c.stages >= 3 and c.instr == (16, 8, 16),
        ),
        ("16x4096x4096", lambda c: c.tile[0] == 16),
        ("128x128x32768", lambda c: c.split_k > 1 or c.stream_k),
    ],
)
def test_first_choices_on_the_a100_are_the_well_known_ones(shape, expected):
    space = Space(parse_problem(shape, "f16"), GPUS["a100"], {"family": "mma"})
    assert expected(best_guesses(space, lambda config: predicted_us(space.plan(config)))[0])


def test_on_sm_120_a_third_warp_on_a_scheduler_gains_nothing():
    def time_us(warps):
        settings = f"family=tma_mma instr=16x8x16 tile=64x128x64 stages=3 warps={warps}"
        return predict(plan_for(settings, "4096x4096x4096", gpu="rtx5090")).time_us

    assert time_us("2x4") < min(time_us("4x4"), time_us("2x2"))
