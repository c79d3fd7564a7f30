"""The constants against public figures for the H100, and each technique's gain and cost."""

import random
import re
from itertools import product

import numpy as np
import pytest
from msgspec.structs import replace

from mmatune.plan import Plan
from mmatune.problem import parse_problem
from mmatune.search.model import constants_for, describe, predict
from mmatune.search.model.constants import CEILINGS, UNFITTED
from mmatune.search.model.formula import evaluate
from mmatune.search.model.work import stack
from mmatune.verify.rules import check
from tests.kernels import plan_for

CUBE = "4096x4096x4096"
BIG = "instr=64x256x16 tile=128x256x64 warps=8x1"
SQUARE = "instr=64x128x16 tile=128x128x64"
SMALL = "instr=64x64x16 tile=64x64x64 warps=4x1"
NARROW = "instr=64x32x16 tile=64x32x64 warps=4x1"
FOUR_ACROSS = "instr=64x32x16 tile=128x128x64 warps=8x1"
FP8 = "instr=64x128x32 tile=128x128x128 warps=8x1 cluster=2x1"
LONE_FP8 = "instr=64x128x32 tile=64x128x128 warps=4x1"

_CHOICES = {
    "cluster": [(2, 1), (1, 2), (2, 2)],
    "schedule": ["pingpong"],
    "ctas_per_sm": [2],
    "swap": [True],
    "a_rows": [16],
    "split_k": [2, 4, 7],
    "reduce": ["cluster"],
    "stream_k": [True],
    "raster": ["n"],
    "group": [1, 32],
    "l2_hint": ["a", "b", "c"],
    "prefetch": [False],
    "promote_k": [32, 256],
    "unroll": [2, 3],
    "commit_k": [16],
    "in_flight": [0, 2],
    "release": ["late"],
    "overlap": ["halves", "double"],
    "a_from": ["registers", "registers_ahead"],
}


def filled(plan):
    return Plan(plan.problem, replace(plan.config, stages=min(plan.most_stages, 16)), plan.gpu)


def legal(settings, shape=CUBE):
    """With as many stages as fit, unless the settings say."""
    dtype = "e4m3" if re.search(r"instr=64x\d+x32", settings) else "bf16"
    given = "stages" in settings
    plan = plan_for(settings if given else f"{settings} stages=2", shape, dtype)
    plan = plan if given else filled(plan)
    assert check(plan) == []
    return plan


def time_of(settings, shape=CUBE):
    return predict(legal(settings, shape)).time_us


def varied_plans(shape, count, seed=0):
    """Legal plans with seeded random mixtures of the techniques."""
    rng, plans = random.Random(seed), []
    while len(plans) < count:
        width, warps, bands = rng.choice([8, 32, 64, 128, 208, 256]), rng.choice([4, 8]), rng.choice([1, 2])
        plain = plan_for(f"instr=64x{width}x16 tile={16 * warps * bands}x{width}x64 warps={warps}x1 stages=2")
        knobs = {knob: rng.choice(values) for knob, values in _CHOICES.items() if rng.random() < 0.2}
        plan = Plan(parse_problem(shape), replace(plain.config, **knobs), plain.gpu)
        if not check(plan := filled(plan)):
            plans.append(plan)
    return plans


@pytest.mark.parametrize("shape", [CUBE, "16x4096x4096", "256x256x16384", "8192x8192x256", "1x8x8"])
def test_no_prediction_beats_the_roofline(shape):
    plans = varied_plans(shape, 150)
    problem, gpu = plans[0].problem, plans[0].gpu
    floor_s = max(problem.flops / gpu.peak_for("bf16", "f32"), problem.total_bytes / gpu.dram_bytes_per_s)
    # Not even with the most hopeful constants that a fit could reach.
    rates = {name: 1e6 for name in UNFITTED._fields if name.endswith("_rate")}
    delays = {name: 1e-6 for name in UNFITTED._fields if name.endswith(("_us", "_clocks", "_latency"))}
    hopeful = UNFITTED._replace(**CEILINGS, **rates, **delays, sharpness=30, dram_sharpness=30)
    for constants in (constants_for(gpu), hopeful):
        times_us = evaluate(stack([describe(plan) for plan in plans]), constants).time_us
        assert times_us.min() >= floor_s * 1e6


def test_floats_and_arrays_give_the_same_times():
    plans = varied_plans("1000x1504x3000", 100)
    together = evaluate(stack([describe(plan) for plan in plans]), constants_for(plans[0].gpu)).time_us
    np.testing.assert_allclose(together, [predict(plan).time_us for plan in plans], atol=1e-3)


@pytest.mark.parametrize(
    ("settings", "shape", "public_us"),
    [
        (f"{BIG} cluster=2x1", CUBE, 181.3),  # 758 TFLOP/s
        (f"{BIG} cluster=2x1", "8192x8192x8192", 1361),  # 808 TFLOP/s
        (SMALL, CUBE, 433.6),  # the first rung, 317 TFLOP/s
    ],
)
def test_without_the_power_limit_the_model_is_near_the_bursts_of_fast_cu(settings, shape, public_us):
    plan = legal(settings, shape)
    burst_us = predict(plan, constants_for(plan.gpu)._replace(throttle=0)).time_us
    assert burst_us == pytest.approx(public_us, rel=0.1)
    assert predict(plan).time_us > burst_us


def test_small_products_differ_as_those_of_cutlass_do():
    """Kapil Sharma's times are 5.8 and 10.6 us, and 13.8 split or streamed. His launches cost more than a graph's."""
    settings, shape = f"{SQUARE} warps=8x1", "1024x1024x1024"
    plain = time_of(settings, shape)
    assert plain - time_of(settings, "128x128x128") == pytest.approx(10.6 - 5.8, rel=0.15)
    for technique in ("split_k=2", "stream_k=yes"):
        assert 1.1 < time_of(f"{settings} {technique}", shape) / plain < 1.4


def test_the_proven_configs_rank_well_on_a_large_shape():
    shape = "8192x8192x8192"
    cooperative = [(256, 128), (256, 160), (256, 192), (256, 208), (128, 224), (128, 256)]
    pingpong = [(128, 128), (128, 160), (128, 192), (128, 208), (192, 128)]
    kinds = [(tile, "warps=8x1") for tile in cooperative]
    kinds += [(tile, "warps=4x1 schedule=pingpong") for tile in pingpong]
    proven = [
        time_of(f"instr=64x{n}x16 tile={m}x{n}x64 {rest} cluster={cluster} swap={swap}", shape)
        for ((m, n), rest), cluster, swap in product(kinds, ("2x1", "1x2"), ("no", "yes"))
    ]
    others = [predict(plan).time_us for plan in varied_plans(shape, 300)]
    assert len(proven) == 44
    assert min(proven) < 1.02 * min(others)
    assert max(proven) < min(1.25 * min(proven), np.quantile(others, 0.25))


@pytest.mark.parametrize(
    ("settings", "technique", "gains_on", "loses_on"),
    [
        (BIG, "cluster=2x1", CUBE, "256x256x256"),
        (BIG, "cluster=2x1", CUBE, "128x33792x4096"),
        (f"{SQUARE} warps=4x1", "schedule=pingpong", "8192x8192x256", "1024x1024x1024"),
        (SMALL, "ctas_per_sm=2", "8192x8192x64", "512x512x4096"),
        ("instr=64x16x16 tile=64x16x64 warps=4x1", "swap=yes", "16x8192x4096", "8192x16x4096"),
        (SMALL, "split_k=8", "256x256x16384", "2048x2048x512"),
        (SMALL, "split_k=4 reduce=cluster", "256x256x16384", "2048x2048x512"),
        (BIG, "stream_k=yes", "2304x2304x8192", CUBE),
        (BIG, "stream_k=yes", "2304x2304x8192", "16896x256x4096"),
        (BIG, "l2_hint=b", "128x131072x8192", "8192x8192x8192"),
        (f"{LONE_FP8} promote_k=128", "unroll=2 overlap=double", "512x512x16384", "512x512x128"),
    ],
)
def test_a_technique_has_a_gain_and_a_cost(settings, technique, gains_on, loses_on):
    assert time_of(f"{settings} {technique}", gains_on) < time_of(settings, gains_on)
    assert time_of(f"{settings} {technique}", loses_on) > time_of(settings, loses_on)


@pytest.mark.parametrize(
    ("better", "worse", "shape"),
    [
        (f"{BIG} stages=4", f"{BIG} stages=2", CUBE),
        (BIG, f"{BIG} swizzle=64", CUBE),
        (f"{BIG} swizzle=64", f"{BIG} swizzle=32", CUBE),
        (BIG, f"{BIG} group=1", "8192x8192x8192"),
        (f"{BIG} group=64 raster=m", f"{BIG} group=64 raster=n", "1024x32768x8192"),
        (BIG, f"{BIG} prefetch=no", CUBE),
        (f"{NARROW} a_rows=16", NARROW, "16x4096x4096"),
        (f"{SMALL} split_k=4 reduce=cluster", f"{SMALL} split_k=4", "256x256x16384"),
        (f"{SQUARE} warps=4x1", f"{SQUARE} warps=4x1 in_flight=0", CUBE),
        (f"{BIG} unroll=2", f"{BIG} unroll=2 in_flight=2", CUBE),
        (f"{BIG} unroll=2", f"{BIG} unroll=2 release=late", CUBE),
        (f"{FP8} promote_k=512", f"{FP8} promote_k=128", CUBE),
        (f"{FP8} promote_k=128", f"{FP8} promote_k=32", CUBE),
        (f"{FOUR_ACROSS} a_from=registers", FOUR_ACROSS, CUBE),
    ],
)  # fmt: skip
def test_known_orderings(better, worse, shape):
    assert time_of(better, shape) < time_of(worse, shape)


@pytest.mark.parametrize(
    "setting",
    [
        "swap=yes", "raster=n", "group=4", "l2_hint=a", "l2_hint=c", "unroll=2", "unroll=8", "commit_k=32",
        "in_flight=0", "in_flight=2", "release=late", "a_from=registers", "a_from=registers_ahead",
    ],
)  # fmt: skip
@pytest.mark.parametrize("shape", ["2048x2048x2048", CUBE])
def test_the_default_wins_or_ties_where_nothing_is_known_to_gain(setting, shape):
    usual = f"{BIG} cluster=2x1"
    assert time_of(usual, shape) <= time_of(f"{usual} {setting}", shape)


def test_one_tile_too_many_costs_a_wave():
    full, over = (time_of(BIG, f"{128 * rows}x256x4096") for rows in (132, 133))
    assert over > 1.3 * full


@pytest.mark.parametrize(
    ("settings", "shape", "bound", "number"),
    [
        (f"{BIG} cluster=2x1", CUBE, "tensor cores", "256 K steps"),
        ("instr=64x16x16 tile=128x128x64 warps=8x1", CUBE, "shared memory", "160 KiB"),
        (f"{BIG} swizzle=32", "512x512x8192", "loads", "1536 rows"),
        (SMALL, CUBE, "L2", "16 KiB"),
        (f"{SMALL} stages=2", "512x512x8192", "latency", r"\d+ clocks\D* 1 \D*:"),
        (f"{LONE_FP8} promote_k=32", "512x512x8192", "waits", r"wgmma\D* \d+ clocks\D* \d+:"),
        (BIG, "512x4096x64", "launch", "launch.*loads.*stores"),
        (
            "instr=64x16x16 tile=64x16x64 warps=4x1",
            "8192x8192x64",
            "epilogue",
            r"tile\D* \d+ clocks\D*loop\D* \d+:",
        ),
        (f"{NARROW} a_rows=16", "16x4096x4096", "DRAM", r"33\.8 MB"),
        (f"{BIG} split_k=32", "128x256x8192", "reduction", "4224 KiB"),
    ],
)
def test_the_bound_is_named_and_explained(settings, shape, bound, number):
    estimate = predict(legal(settings, shape))
    assert estimate.bound == bound
    assert re.search(number, estimate.explanation)
    assert estimate.explanation.endswith(f" {estimate.time_us:.1f} us.")


def test_blocks_that_take_turns_across_a_band_each_read_their_fragments():
    def read_bytes(settings):
        plan = plan_for(f"instr=64x128x32 tile=128x256x128 warps=8x1 stages=3 {settings}", dtype="e4m3")
        return describe(plan).read_bytes

    assert (
        read_bytes("a_from=registers")
        < read_bytes("a_from=registers promote_k=128")
        == read_bytes("a_from=shared")
    )
