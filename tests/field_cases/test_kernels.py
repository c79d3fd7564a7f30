"""Kinds of fault that other generators' kernels have had, in each of our families."""

import numpy as np
import pytest
from msgspec.structs import replace

from mmatune.codegen import generate
from mmatune.verify.emulator import emulate
from mmatune.verify.probes import ON_A_PROBE
from mmatune.verify.rules import check
from tests.field_cases.kernels import BF16, E4M3, TINY_M, exact_on_small_integers, passes, promotion_error
from tests.kernels import plan_for, random_inputs
from tests.runtime.sweeps import first_is_quick

each_family = pytest.mark.parametrize("settings", first_is_quick(BF16.values()), ids=BF16)
ROW_BY_ROW = "group=1 raster=m"
LONG = 2**26 + 64  # times a K of 64 is past 2^32 elements


@each_family
@pytest.mark.parametrize(
    ("shape", "options"),
    first_is_quick(
        [
            ("65600x32768x64", {"beta": 1}),
            (f"{LONG}x16x64", {}),
            (f"16x{LONG}x64", {"bias": True}),
            ("16x16x64", {"a_layout": "col", "b_layout": "row", "lda": LONG * 2, "ldb": LONG * 2}),
            ("512x512x512", {"batch": 2**14 + 1, "beta": 1}),
        ]
    ),
    ids=["output and addend", "rows of A", "columns of B", "K", "batch"],
)
def test_the_last_tile_is_right_past_32_bits(settings, shape, options):
    plan = plan_for(f"{settings} {ROW_BY_ROW}", shape, **options)
    assert check(plan) == [] and not plan.repacked
    # The last band of tiles may run either way.
    ends = [(plan.units - 1, 0, 0), (plan.units - plan.tiles[1], 0, 0)]
    run = emulate(generate(plan), plan.launch(plan.units), strict=True, ctas=ends)
    assert run.ok, (run.faults, run.comparison)
    assert run.output[..., -1, -1].flat[-1] != 0


@each_family
def test_no_workspace_comes_near_32_bits(settings):
    split, streamed = (
        plan_for(f"{settings} {knob}", "65600x32768x128") for knob in ("split_k=2", "stream_k=yes")
    )
    assert "workspace_size" in [rejection.rule for rejection in check(split)]
    assert 0 < streamed.launch().workspace_bytes < 2**28


@pytest.mark.parametrize(
    ("kernel", "dtype", "gpu", "acc"),
    first_is_quick(
        [
            ("instr=64x8x32 tile=64x8x{} warps=4x1", "e4m3", "h100", "f32"),
            ("family=mma instr=16x8x32 tile=16x8x{} warps=1x1", "e4m3", "l40s", "f32"),
            ("family=mma instr=16x8x16 tile=16x8x{} warps=1x1", "f16", "a100", "f16"),
        ]
    ),
)
def test_a_promotion_inside_a_step_or_across_steps_is_honoured(kernel, dtype, gpu, acc):
    inside, across, never = (
        promotion_error(f"{kernel.format(k)} stages=2 promote_k={promote_k}", "8x8x1024", dtype, gpu, acc)
        for k, promote_k in ((256, 128), (128, 384), (128, "never"))
    )
    assert inside < across < never


@pytest.mark.parametrize(
    ("settings", "dtype"),
    first_is_quick(
        [(each, dtype) for dtype, kernels in (("bf16", BF16), ("e4m3", E4M3)) for each in kernels.values()]
    ),
)
def test_tiny_m_in_every_family(settings, dtype):
    for m in TINY_M:
        assert passes(plan_for(settings, f"{m}x32x64", dtype, ldd=40)).written == m * 32


@pytest.mark.parametrize(
    "settings",
    first_is_quick(
        [
            "instr=64x16x16 tile=64x16x64 warps=4x1 stages=2 schedule=pingpong",
            "instr=64x16x16 tile=128x16x64 warps=8x1 stages=2 cluster=1x2",
            BF16["mma"],
            BF16["wmma"],
        ]
    ),
)
def test_a_short_ring_has_no_race_in_any_schedule(settings):
    plan = plan_for(settings, "72x32x200", "f16")
    exact_on_small_integers(plan, grid=1)


@pytest.mark.parametrize(
    "settings", first_is_quick([BF16["wgmma"], f"{BF16['wgmma']} reduce=cluster", BF16["mma"], BF16["wmma"]])
)
def test_a_split_kernel_is_right_in_its_second_launch(settings):
    passes(plan_for(f"{settings} split_k=4", "32x64x256"), launches=2)


@pytest.mark.sweep
@pytest.mark.parametrize(("dtype", "acc", "instr_k"), [("e4m3", "f32", 32), ("f16", "f16", 16)])
def test_a_lost_step_fails_on_inputs_of_one_sign(dtype, acc, instr_k):
    settings = f"family=mma instr=16x8x{instr_k} tile=16x8x128 warps=1x1 stages=2 promote_k=128"
    plan = plan_for(settings, "16x8x4096", dtype, "l40s", acc=acc)
    inputs, launch = random_inputs(plan.problem, 0, "uniform"), plan.launch()
    passes(plan, inputs=inputs)
    params = tuple(replace(p, u32=4096 - 64) if p.u32 == 4096 else p for p in launch.params)
    short = emulate(generate(plan), replace(launch, params=params), inputs=inputs)
    assert not short.ok and short.comparison.detail.startswith(ON_A_PROBE)
    assert np.all(short.output.astype(np.float64) > 900)  # what was asked for, and not the second opinion


@each_family
@pytest.mark.parametrize(
    ("shape", "options"), first_is_quick([("257x64x64", {"a_layout": "col"}), ("64x64x65", {})])
)
def test_unaligned_strides_take_a_slower_path(settings, shape, options):
    plan = plan_for(settings, shape, **options)
    assert plan.repacked and plan.slow_paths
    passes(plan)
