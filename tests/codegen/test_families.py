"""mma, wmma, and the types that wgmma shares with them."""

import random
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.families import CARDS, LAYOUTS, cases, flaw, plans_of
from mmatune.codegen import generate
from mmatune.isa.gpus import GPUS
from mmatune.isa.instructions import instructions
from mmatune.toolchain.tools import disassemble
from mmatune.tuning.compiler_pool import build
from mmatune.verify.emulator import emulate
from mmatune.verify.emulator_check import check_in_emulator, small_launch
from mmatune.verify.rules import check
from tests.kernels import plan_for

CASES = cases(cards=CARDS)
KINDS = sorted({(case.row.family, case.row.a, case.row.acc) for case in CASES})
each_kind = pytest.mark.parametrize("kind", KINDS, ids="-".join)


def quick_case(kind):
    """The emulator's time goes by the threads and the launches."""
    like = [case for case in CASES if (case.row.family, case.row.a, case.row.acc) == kind]
    drawn = random.Random(KINDS.index(kind)).sample(like, min(len(like), 8))
    return min(
        drawn,
        key=lambda case: (p := next(plans_of(case))).threads * p.cluster_size * (1 + 3 * p.uses_workspace),
    )


def run(plan, ctas=None, **options):
    assert check(plan) == []
    result = emulate(generate(plan), plan.launch(ctas), strict=True, **options)
    assert result.ok, (result.faults, result.comparison)
    return result


@each_kind
@pytest.mark.sample(every=11)
def test_a_kernel_of_each_family_and_type_is_right_and_has_its_opcode(kind):
    """benchmarks/families.py takes every shape, layout and architecture."""
    assert flaw(quick_case(kind)) is None


def test_the_sweep_meets_every_instruction_in_every_layout():
    def kind(arch, row):
        return arch, row.family, row.a, row.b, row.acc, None if row.family == "wgmma" else row.shape

    table = {kind(GPUS[name].arch, row) for name in CARDS for row in instructions(GPUS[name].arch)}
    assert {(kind(c.gpu.arch, c.row), c.layouts) for c in CASES} == {
        (k, each) for k in table for each in LAYOUTS
    }


@pytest.mark.parametrize("term", [{"bias": True}, {"beta": 1}])
def test_ones_times_ones_plus_3_14_through_wmma_in_f64(term):
    settings = "family=wmma instr=8x8x4 tile=8x8x4 warps=1x1 swizzle=none stages=2"
    plan = plan_for(settings, "8x8x4", "f64", "a100", **term)
    added = {"bias": np.full(8, 3.14)} if "bias" in term else {"addend": np.full((8, 8), 3.14)}
    result = run(plan, inputs={"a": np.ones((8, 4)), "b": np.ones((4, 8))} | added)
    np.testing.assert_array_equal(result.output, np.full((8, 8), 4 + 3.14))
    assert "wmma.load.c" in generate(plan)


@pytest.mark.parametrize("acc", ["f16", "f32"])
def test_the_four_products_of_f16_m8n8k4(acc):
    settings = "family=mma instr=8x8x4 tile=32x64x8 warps=2x1 swizzle=none stages=2 promote_k=8"
    run(plan_for(settings, "37x70x20", "f16", "a100", acc=acc, bias=True))


@pytest.mark.parametrize(
    ("dtype", "instr", "tile_k", "swizzle", "layouts", "out"),
    [
        ("f16", "16x8x16", 64, 128, ("row", "col"), "f16"),
        ("f16", "16x8x8", 16, 32, ("row", "col"), "f32"),
        ("bf16", "16x8x16", 32, 64, ("col", "row"), "bf16"),
        ("bf16", "16x8x16", 64, 128, ("row", "row"), "bf16"),
        ("tf32", "16x8x8", 32, 128, ("col", "col"), "f32"),
        ("tf32", "16x8x4", 16, 64, ("row", "row"), "f32"),
        ("e4m3", "16x8x32", 128, 128, ("row", "col"), "bf16"),
        ("s8", "8x8x16", 64, 64, ("row", "col"), "s32"),
        ("s4", "16x8x64", 256, 128, ("row", "col"), "s32"),
        ("f64", "8x8x4", 16, 128, ("row", "col"), "f64"),
        ("f64", "8x8x4", 8, 64, ("col", "row"), "f64"),
    ],
)
def test_mma_has_no_bank_conflict(dtype, instr, tile_k, swizzle, layouts, out):
    settings = f"family=mma instr={instr} tile=64x64x{tile_k} warps=2x2 swizzle={swizzle} stages=3"
    options = {"a_layout": layouts[0], "b_layout": layouts[1], "out_dtype": out}
    plan = plan_for(settings, f"64x64x{2 * tile_k}", dtype, "l40s", **options)
    assert run(plan, count_bank_conflicts=True).bank_conflicts == {}


def test_padding_spares_wmma_its_conflicts_and_a_lost_swizzle_shows_them():
    plan = plan_for(
        "family=wmma instr=16x16x16 tile=64x64x64 warps=2x2 swizzle=none stages=2", "64x64x64", gpu="a100"
    )
    assert run(plan, count_bank_conflicts=True).bank_conflicts == {}
    plain = plan_for(
        "family=mma instr=8x8x4 tile=32x32x16 warps=1x1 swizzle=none stages=2", "32x32x16", "f64", "a100"
    )
    assert run(plain, count_bank_conflicts=True).bank_conflicts


def test_the_sass_of_mma_is_of_the_fast_kind():
    plan = plan_for("family=mma instr=16x8x16 tile=128x256x64 warps=2x4 stages=3", dtype="f16", gpu="a100")
    built = build(plan)
    sass = disassemble(built.kernel.cubin)
    wanted = ("HMMA.16816.F32", "LDGSTS.E.BYPASS", "LDSM.16.M88.4", "DEPBAR.LE SB0, 0x1", "STG.E.128")
    assert ([name for name in wanted if name not in sass], built.report.rejection) == ([], None)


def test_a_card_that_we_do_not_know_runs_mma():
    plan = plan_for(
        "family=mma instr=16x8x32 tile=32x32x64 warps=2x1 swizzle=64 stages=2", dtype="e4m3", gpu="l40s"
    )
    newer = replace(plan, gpu=replace(plan.gpu, name="newer", arch="sm_120"))
    built = build(newer)
    assert (check(newer), built.report.rejection, built.kernel.launch.arch) == ([], None, "sm_120")
    assert check_in_emulator(newer, built.kernel.ptx).ok


def test_the_emulator_check_sees_an_mma_promotion_that_never_fires():
    settings = "family=mma instr=16x8x16 tile=32x16x32 warps=2x1 swizzle=64 stages=2 promote_k="
    promised, made = (
        plan_for(settings + each, dtype="f16", gpu="a100", acc="f16") for each in ("64", "never")
    )
    assert check_in_emulator(promised, generate(promised)).ok
    assert "bits" in check_in_emulator(promised, generate(made)).detail


@each_kind
@pytest.mark.sample(every=4)
def test_the_emulated_text_is_the_one_for_the_real_problem(kind):
    plan = next(plans_of(quick_case(kind)))
    assert generate(replace(plan, problem=small_launch(plan).problem)) == generate(plan)


@pytest.mark.parametrize("stages", [2, 3, 5])
def test_the_emulator_check_sees_a_ring_that_is_not_drained_before_the_epilogue(stages):
    plan = plan_for(
        f"family=mma instr=16x8x16 tile=32x16x32 warps=2x1 swizzle=64 stages={stages}", gpu="a100"
    )
    before, _, after = generate(plan).rpartition("bar.sync 0;")
    assert not check_in_emulator(plan, before + after).ok
