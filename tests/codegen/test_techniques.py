"""Each technique, alone and with those that it touches, assembled and launched twice in the emulator."""

import numpy as np
import pytest
from msgspec.structs import asdict, replace

from mmatune.codegen import generate
from mmatune.config import DEFAULTS, KNOBS, format_pins, parse_pins
from mmatune.toolchain.tools import disassemble
from mmatune.tuning.compiler_pool import build
from mmatune.verify.accuracy import Summation
from mmatune.verify.emulator import emulate
from mmatune.verify.emulator_check import small_launch
from mmatune.verify.rules import check
from tests.kernels import plan_for, random_inputs

BASE = "instr=64x32x16 tile=64x32x64 warps=4x1 stages=3"
TRANSPOSED = {"a_layout": "col", "b_layout": "row"}
BLOCK = {"dtype": "e4m3", "scales": "block"}
FP8 = "instr=64x32x32 tile=64x32x128 promote_k=128"
TURNS = "instr=64x128x32 warps=8x1 promote_k=128"

TECHNIQUES = [
    ("cluster=2x1", {}),
    ("cluster=1x2", {}),
    ("cluster=2x2 warps=8x1 tile=128x32x64", {}),
    ("cluster=4x1 swizzle=none", {}),
    ("cluster=2x2 swizzle=64", TRANSPOSED),
    ("schedule=pingpong", {}),
    ("schedule=pingpong warps=4x2 tile=64x64x64 cluster=2x1", {}),
    ("ctas_per_sm=2", {}),
    ("swap=yes", {}),
    ("swap=yes instr=64x88x16 tile=128x88x64", {}),
    ("swap=yes instr=64x40x16 tile=64x40x64", {"out_dtype": "f32"}),
    ("swap=yes swizzle=64", TRANSPOSED),
    ("swap=yes instr=64x32x32", {"dtype": "e4m3", "b_dtype": "e5m2", "swizzle": 64}),
    ("a_rows=16", {}),
    ("a_rows=32 swizzle=32 cluster=1x2", {}),
    ("a_rows=16 split_k=2", {}),
    ("split_k=3", {}),
    ("split_k=2 warps=8x1 tile=256x32x64 cluster=2x1", {}),
    ("split_k=2 reduce=cluster", {}),
    ("split_k=3 reduce=cluster instr=64x136x16 tile=128x136x64 stages=2", {}),
    ("split_k=2 reduce=cluster cluster=2x1 schedule=pingpong swap=yes", {}),
    ("stream_k=yes", {}),
    ("stream_k=yes schedule=pingpong unroll=2 promote_k=256", {}),
    ("raster=n group=1", {}),
    ("l2_hint=a prefetch=no", {}),
    ("l2_hint=b cluster=2x1", {}),
    ("l2_hint=c", {}),
    ("unroll=3", {}),
    ("commit_k=16 in_flight=2", {}),
    ("in_flight=0", {}),
    ("in_flight=0 release=late", {}),
    ("unroll=2 in_flight=2 release=late stages=4", {}),
    ("unroll=3 promote_k=96", {}),
    ("unroll=2 promote_k=64 overlap=halves tile=64x64x64", {}),
    ("unroll=4 promote_k=64 overlap=double", {}),
    ("a_from=registers commit_k=16", {}),
    ("a_from=registers_ahead commit_k=32 unroll=2 tile=128x32x64 swizzle=none", {}),
    ("a_from=registers instr=64x32x32 promote_k=32", {"dtype": "e4m3", "swizzle": 32}),
    ("store_from=registers", {}),
    ("store_from=registers swap=yes split_k=2", {"out_dtype": "f32", "beta": 2}),
    ("store_from=registers schedule=pingpong", {"shape": "16x17x64", "bias": True}),
    ("epilogue_n=16 l2_promotion=256", {}),
    ("epilogue_n=32 instr=64x88x16 tile=128x88x64 swap=yes", {"beta": 2}),
    ("epilogue_n=64 instr=64x136x16 tile=64x136x64", {"out_dtype": "f32"}),
    ("epilogue_n=32 instr=64x216x16 tile=128x216x64 warps=8x1 stages=5", {}),
    # Sums through a cluster: uneven counts of pieces, members along N, few rows, and any output
    ("split_k=8 reduce=cluster instr=64x8x16 tile=64x8x64 swap=yes", {}),
    ("split_k=6 reduce=cluster a_rows=16", {"beta": 2, "bias": True}),
    ("split_k=3 reduce=cluster warps=4x2 instr=64x24x16 tile=64x48x64", {"shape": "16x17x64", "batch": 2}),
    ("split_k=2 reduce=cluster warps=8x1 instr=64x256x16 tile=128x256x32 stages=2", {"swizzle": 64}),
    ("split_k=2 reduce=cluster", {"dtype": "f16", "acc": "f16"}),
    ("split_k=4 reduce=cluster cluster=1x2 instr=64x32x32", {"dtype": "s8", "swizzle": 64}),
    # Scales in the stage
    (FP8, BLOCK),
    (f"{FP8} instr=64x88x32 tile=64x176x128 warps=4x2 cluster=2x1", BLOCK),
    (f"{FP8} swap=yes instr=64x24x32 tile=192x24x128", BLOCK | {"batch": 2}),
    (f"{FP8} tile=64x32x32 schedule=pingpong", BLOCK | {"swizzle": 32, "beta": 2}),
    (f"{FP8} tile=64x32x256 promote_k=64 stream_k=yes", BLOCK | {"beta": 2}),
    (f"{FP8} tile=64x32x96 promote_k=32 a_rows=16 split_k=3 reduce=cluster", BLOCK | {"swizzle": 32}),
    # Turns with one partial accumulator
    (f"{TURNS} tile=256x128x128", BLOCK),
    (f"{TURNS} tile=256x128x64 unroll=2", BLOCK | {"swizzle": 64}),
    (f"{TURNS} tile=128x256x128 unroll=2 promote_k=256", {"dtype": "e4m3"}),
    (f"{TURNS} instr=64x64x32 tile=256x128x128 overlap=halves", {"dtype": "e4m3"}),
    (f"{TURNS} instr=64x64x32 tile=256x128x128 unroll=2 overlap=double", BLOCK),
    # The addend in the ring
    ("stages=2", {"beta": 2}),
    ("store_from=registers instr=64x136x16 tile=128x136x64", {"beta": 2, "out_dtype": "f32"}),
    ("cluster=2x2 warps=8x1 tile=128x32x64", {"beta": 2}),
    ("schedule=pingpong instr=64x136x16 tile=64x136x64 cluster=1x2", {"beta": 2, "batch": 2}),
    ("swap=yes warps=4x2 instr=64x40x16 tile=64x80x64 stages=4", {"beta": 2, "out_dtype": "f32"}),
    ("swap=yes split_k=2 in_flight=2 stages=4", {"beta": 2}),
]


def plan_with(settings, shape="16x16x64", swizzle=128, **problem):
    knobs = {"swizzle": swizzle} | parse_pins([BASE])
    for setting in settings.split():
        knobs |= parse_pins([setting])
    plan = plan_for(format_pins(knobs), shape, **problem)
    assert check(plan) == []
    return plan


@pytest.mark.parametrize(("settings", "problem"), TECHNIQUES)
@pytest.mark.sample(every=7)
def test_a_technique_assembles_cleanly_and_is_right_twice(settings, problem):
    plan = plan_with(settings, **problem)
    built = build(plan)
    assert built.report.rejection is None
    run = emulate(built.kernel.ptx, small_launch(plan), strict=True, launches=2)
    assert run.ok, (run.faults, run.comparison)


def test_the_techniques_that_no_knob_names_are_among_them():
    plans = [plan_with(settings, **problem) for settings, problem in TECHNIQUES]
    assert {plan.turns for plan in plans} == {1, 2, 4}
    assert {plan.addend_stages for plan in plans if plan.problem.beta} >= {0, 1, 2}
    assert {plan.scales.sets for plan in plans if plan.scales} == {1, 2, 3}
    assert {plan.pieces.columns for plan in plans if plan.cluster_splits > 1} == {8, 16, 32}


def test_every_knob_is_among_the_techniques():
    configs = [asdict(plan_with(settings, **problem).config) for settings, problem in TECHNIQUES]
    used = {knob for config in configs for knob in DEFAULTS if config[knob] != DEFAULTS[knob]}
    assert used == {knob for knob in DEFAULTS if "wgmma" in KNOBS[knob].families}


@pytest.mark.parametrize("raster", ["m", "n"])
@pytest.mark.parametrize("clusters", [1, 7, 50])
@pytest.mark.sample(every=4)
def test_any_order_on_any_grid_covers_every_tile(raster, clusters):
    plan = plan_with(f"instr=64x8x16 tile=64x8x16 raster={raster} group=3", "300x56x16", swizzle=32)
    assert emulate(generate(plan), plan.launch(clusters), strict=True).ok


@pytest.mark.parametrize(("clusters", "k"), [(1, 80), (2, 16), (4, 200), (5, 120), (9, 296), (30, 296)])
@pytest.mark.sample(every=3)
def test_stream_k_on_any_grid(clusters, k):
    plan = plan_with("instr=64x8x16 tile=64x8x16 stream_k=yes", f"60x40x{k}", swizzle=32)
    run = emulate(generate(plan), plan.launch(clusters), strict=True)
    assert run.ok, (run.faults, run.comparison)


@pytest.mark.parametrize("reduce", ["workspace", "cluster"])
@pytest.mark.parametrize("k", [48, 1104])
@pytest.mark.sample(every=3)
def test_splits_are_added_in_a_fixed_order_on_any_grid(reduce, k):
    settings = f"instr=64x32x32 tile=64x32x128 split_k=4 reduce={reduce} promote_k=256"
    plan = plan_with(settings, f"64x64x{k}", dtype="e4m3", out_dtype="f32")
    a, b = random_inputs(plan.problem, 0, "uniform")
    expected = Summation.of(plan).product(a.astype(np.float64), b.astype(np.float64).T)
    for clusters in (1, None):
        run = emulate(generate(plan), plan.launch(clusters), strict=True, inputs=(a, b))
        np.testing.assert_array_equal(run.output, expected)


def test_a_counter_that_is_not_reset_fails_the_second_launch():
    plan = plan_with("split_k=2")
    never_wraps = generate(plan).replace("global.inc.u32", "global.add.u32")
    assert emulate(never_wraps, small_launch(plan), launches=1).ok
    assert not emulate(never_wraps, small_launch(plan)).ok


def test_overlapped_promotion_adds_while_a_wgmma_runs():
    settings = "instr=64x96x32 tile=128x192x128 warps=8x1 promote_k=128 unroll=2 overlap=halves"
    built = build(plan_with(settings, dtype="e4m3"))
    assert built.report.rejection is None
    after_partial_wait = disassemble(built.kernel.cubin).split("DEPBAR.LE gsb0, 0x1")[1]
    assert after_partial_wait.count("FADD") == 48  # one half's, while the other half's wgmmas run


def test_stream_k_gives_the_same_bits_on_a_grid_that_its_shares_were_not_cut_for():
    plan = plan_with("instr=64x8x16 tile=64x8x16 stream_k=yes", "60x56x200", swizzle=32, out_dtype="f32")
    runs = [
        emulate(generate(plan), replace(plan.launch(5), grid=(ctas, 1, 1)), strict=True)
        for ctas in (5, 2, 13)
    ]
    assert all(run.ok and np.array_equal(run.output, runs[0].output) for run in runs)


@pytest.mark.parametrize("splits", range(2, 9))
def test_the_splits_of_a_cluster_own_even_shares(splits):
    for columns in range(8, 257, 8):
        pieces = plan_with(
            f"instr=64x{columns}x16 tile=64x{columns}x64 split_k={splits} reduce=cluster"
        ).pieces
        narrowest = 16 * 8
        assert 0 <= pieces.share * 16 * pieces.columns - 64 * columns / splits < narrowest
