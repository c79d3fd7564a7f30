"""Generated kernels, assembled by ptxas and run in the emulator."""

from dataclasses import replace
from itertools import islice
from math import prod

import numpy as np
import pytest

from mmatune.bench.cases import random_plans
from mmatune.codegen import generate
from mmatune.isa.gpus import GPUS
from mmatune.toolchain.tools import disassemble
from mmatune.tuning.compiler_pool import build
from mmatune.verify.emulator import emulate
from mmatune.verify.emulator_check import check_in_emulator, small_launch
from mmatune.verify.rules import check
from tests.kernels import plan_for, random_inputs, resized


def passes(plan, ctas=None, **options):
    assert check(plan) == []
    run = emulate(generate(plan), plan.launch(ctas), strict=True, **options)
    assert run.ok, (run.faults, run.comparison)
    return run


def is_quick(plan):
    """The emulator's time goes by the wgmmas and the copies, padding included."""
    small = replace(plan, problem=small_launch(plan).problem)
    wgmmas = prod(plan.config.tile) // prod(plan.config.instr)
    steps = small.units * small.cluster_size * small.k_steps * (1 + plan.uses_workspace)
    return steps * (wgmmas + plan.a.copies + plan.b.copies) < 2000


@pytest.mark.parametrize("index", range(16))
@pytest.mark.sample(every=8)
def test_a_random_legal_config_assembles_and_matches_float64(index):
    """The quick ones of a seeded sample. benchmarks/sweep.py takes all."""
    plan = next(islice(filter(is_quick, random_plans(GPUS["h100"], seed=1)), index, None))
    built = build(plan)
    assert built.report.rejection is None or built.report.rejection.rule == "spills"
    emulated = check_in_emulator(plan, built.kernel.ptx)
    assert emulated.ok, (str(plan.config), emulated.detail)


def test_the_random_configs_cover_the_four_knobs():
    configs = [plan.config for plan in islice(random_plans(GPUS["h100"]), 128)]
    assert {c.instr[1] for c in configs} == set(range(8, 257, 8))
    assert len({c.warps for c in configs}) == 8
    assert {c.swizzle for c in configs} == {0, 32, 64, 128}
    assert {c.promote_k for c in configs} >= {None, 32, 64, 128, 256, 512, 1024, 2048}


@pytest.mark.parametrize("swizzle", ["none", 32, 64, 128])
@pytest.mark.parametrize("layouts", [{}, {"a_layout": "col", "b_layout": "row"}])
@pytest.mark.sample(every=7)
def test_every_swizzle_in_both_majors(swizzle, layouts):
    settings = f"instr=64x128x16 tile=128x256x64 warps=4x2 stages=2 swizzle={swizzle}"
    passes(plan_for(settings, "136x264x136", "f16", **layouts), ctas=2)


@pytest.mark.parametrize(
    ("settings", "out", "rounds", "buffers"),
    [
        ("instr=64x120x16 tile=64x120x64 warps=4x1 stages=2", "bf16", 1, 1),
        ("instr=64x256x16 tile=128x256x64 warps=8x1 stages=4", "bf16", 4, 2),
        ("instr=64x152x16 tile=128x152x64 warps=8x1 stages=6", "f32", 5, 1),
        ("instr=64x256x16 tile=128x256x64 warps=8x1 stages=3 epilogue_n=64", "bf16", 4, 4),
        ("instr=64x256x16 tile=128x256x64 warps=8x1 stages=4 epilogue_n=32", "bf16", 8, 2),
    ],
)
@pytest.mark.sample(every=3)
def test_each_way_of_staging_the_output(settings, out, rounds, buffers):
    plan = plan_for(settings, "130x272x72", out_dtype=out)
    assert (len(plan.staging.rounds), plan.staging.buffers) == (rounds, buffers)
    passes(plan, ctas=1)


@pytest.mark.parametrize("m", [1, 2, 17, 63, 65])
def test_tiny_m(m):
    passes(plan_for("instr=64x128x32 tile=128x128x128 warps=8x1 stages=3", f"{m}x256x256", "e4m3"))


def test_small_integers_are_exact_with_two_consumers_and_two_stages():
    plan = plan_for("instr=64x32x16 tile=128x32x64 warps=8x1 stages=2", "130x40x1032", "f16", out_dtype="f32")
    a, b = random_inputs(plan.problem, 0, "integers")
    run = passes(plan, ctas=1, inputs=(a, b))
    np.testing.assert_array_equal(run.output, a.astype(np.float64) @ b.astype(np.float64))


def test_the_text_does_not_depend_on_the_sizes():
    plan = plan_for()
    assert generate(plan) == generate(resized(plan, 1, 8, 99992))


@pytest.mark.parametrize(
    "change",
    [
        "instr=64x32x16",
        "warps=4x2",
        "warps=4x1",
        "swizzle=64",
        "promote_k=128",
        "tile=128x128x128",
        "stages=4",
    ],
)
def test_each_knob_changes_the_code(change):
    def body(*settings):
        knobs = dict(
            s.split("=") for s in ("instr=64x64x16", "tile=128x128x64", "warps=8x1", "stages=3", *settings)
        )
        return build(plan_for(" ".join(map("=".join, knobs.items())))).kernel.cubin

    assert body() != body(change)


@pytest.mark.parametrize("stages", [2, 3, 5])
@pytest.mark.parametrize("promote_k", ["never", 32, 512])
def test_the_emulator_check_wraps_the_ring_and_spans_two_promotions(stages, promote_k):
    plan = plan_for(f"instr=64x8x16 tile=64x8x64 warps=4x1 stages={stages} promote_k={promote_k}")
    launch = small_launch(plan)
    small = resized(plan, launch.problem.m, launch.problem.n, launch.problem.k)
    assert small.tiles[0] * small.tiles[1] >= 3 * launch.grid[0]
    assert small.k_steps > stages and small.k_steps % stages
    assert small.problem.k > 2 * (plan.config.promote_k or 0) and small.problem.k % 64


def test_the_emulator_check_sees_a_promotion_that_never_fires():
    settings = "instr=64x16x32 tile=64x16x128 warps=4x1 stages=2 promote_k="
    promised, made = (plan_for(settings + promote_k, dtype="e4m3") for promote_k in ("128", "never"))
    assert check_in_emulator(promised, generate(promised)).ok
    assert "bits" in check_in_emulator(promised, generate(made)).detail


def test_the_emulator_check_can_fail():
    plan = plan_for()
    emulated = check_in_emulator(plan, generate(plan).replace("fence.proxy.async.shared::cta;", ""))
    assert not emulated.ok
    assert "line" in emulated.detail


@pytest.mark.parametrize(("dtype", "k", "opcode"), [("bf16", 16, "HGMMA"), ("e4m3", 32, "QGMMA")])
def test_the_sass_is_of_the_fast_kind(dtype, k, opcode):
    built = build(plan_for(f"instr=64x256x{k} tile=128x256x{4 * k} warps=8x1 stages=4", dtype=dtype))
    sass = disassemble(built.kernel.cubin)
    assert [name for name in (opcode, "UTMALDG", "UTMASTG", "USETMAXREG", "STSM") if name not in sass] == []
    assert "DEPBAR.LE gsb0, 0x1" in sass
    assert (built.report.rejection, built.report.registers) == (None, 168)
