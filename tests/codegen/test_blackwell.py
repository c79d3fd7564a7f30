"""The tcgen05 and tma_mma kernels: each knob alone, the scales' ways in, and their opcodes."""

import re

import numpy as np
import pytest

from mmatune.codegen import generate
from mmatune.config import format_pins, parse_pins
from mmatune.toolchain.tools import disassemble
from mmatune.tuning.compiler_pool import build
from mmatune.verify.emulator import emulate
from mmatune.verify.emulator_check import check_in_emulator
from mmatune.verify.rules import check
from tests.kernels import assert_assembles_and_is_right, plan_for

_SMALL = {
    "b200": "family=tcgen05 instr=128x32x16 tile=128x32x64 warps=4x1 stages=2",
    "rtx5090": "family=tma_mma instr=16x8x16 tile=32x32x64 warps=2x1 stages=2",
}
PAIR = "instr=256x32x16 cluster=2x1"


def blackwell(card, changes="", dtype="bf16", shape="1000x1000x4096", **problem):
    pins = parse_pins([_SMALL[card]]) | (parse_pins([changes]) if changes else {})
    return plan_for(format_pins(pins), shape, dtype, card, **problem)


def scaled(card, dtype, changes="", **problem):
    k, tile_k = (32, 128) if dtype == "mxfp8" else (64, 256)
    own = f"instr=128x128x{k}" if card == "b200" else f"instr=16x8x{k} warps=2x2"
    return blackwell(card, f"{own} tile=128x128x{tile_k} {changes}".strip(), dtype, **problem)


_SHARED_KNOBS = (
    "swizzle=none",
    "swizzle=32",
    "promote_k=32",
    "promote_k=128",
    "swap=yes",
    "split_k=2",
    "stream_k=yes",
)
_TCGEN05_KNOBS = (
    *("instr=64x32x16 tile=64x32x64", PAIR, "warps=4x2", "warps=4x4", "cluster=1x2", "cluster=2x1"),
    *("accumulators=1", "accumulators=4", "scheduler=launch_control", f"{PAIR} scheduler=launch_control"),
)


@pytest.mark.parametrize(
    ("card", "knob"),
    [
        *((card, knob) for card in _SMALL for knob in _SHARED_KNOBS),
        *(("b200", each) for each in _TCGEN05_KNOBS),
    ],
)
@pytest.mark.sample(every=8)
def test_a_knob_alone(card, knob):
    plan = blackwell(card, knob)
    assert check(plan) == []
    assert_assembles_and_is_right(plan)


@pytest.mark.parametrize(
    ("card", "changes", "out"),
    [("b200", "swap=yes", "f32"), ("rtx5090", "tile=16x8x64 warps=1x1", "bf16")],
    ids=["transposed words under a swizzle", "buffers that would leave the ring unaligned"],
)
def test_a_warps_own_slabs(card, changes, out):
    assert_assembles_and_is_right(blackwell(card, changes, out_dtype=out))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("card", "dtype", "changes", "problem"),
    [
        ("b200", "mxfp8", "", {"activation": "swiglu"}),
        ("b200", "nvfp4", "swap=yes", {"groups": 8, "gather": 2, "scale_layout": "row"}),
        ("rtx5090", "nvfp4", "", {"groups": 8, "scale_layout": "row", "global_scale": True}),
        ("rtx5090", "mxfp4", "swap=yes", {"batch": 2}),
    ],
)
def test_each_way_in_for_block_scales(card, dtype, changes, problem):
    plan = scaled(card, dtype, changes, **problem)
    assert check(plan) == []
    assert_assembles_and_is_right(plan)


@pytest.mark.parametrize(
    ("plan", "opcodes"),
    [
        (blackwell("b200", PAIR), ["UTCHMMA.2CTA", "UTMALDG", "LDTM", "UTMASTG"]),
        (scaled("b200", "nvfp4"), ["UTCOMMA", "UTCCP"]),
        (scaled("rtx5090", "mxfp4"), ["OMMA.SF.16864", "UTMALDG", "LDSM"]),
        (blackwell("rtx5090", "instr=16x8x32 tile=32x32x128", "e4m3"), ["QMMA.SF.16832"]),
        (
            plan_for(
                "family=tma_mma instr=16x8x32 tile=32x32x128 warps=2x1 stages=2",
                dtype="e4m3",
                gpu="rtxpro6000",
            ),
            ["QMMA.16832"],
        ),
    ],
    ids=["pair", "nvfp4", "mxfp4", "fp8 at a GeForce's full rate", "fp8"],
)
def test_the_sass_has_the_cards_own_instructions_and_calls_nothing(plan, opcodes):
    built = build(plan)
    sass = disassemble(built.kernel.cubin)
    assert ([each for each in opcodes if each not in sass], built.report.rejection) == ([], None)
    assert "CALL.ABS" not in sass


@pytest.mark.parametrize("lost", [r"tcgen05\.wait::ld", r"tcgen05\.dealloc", r"tcgen05\.commit"])
def test_the_emulator_check_sees_a_lost_instruction(lost):
    plan = blackwell("b200")
    text, count = re.subn(rf"(?m)^.*{lost}.*$", "", generate(plan), count=1)
    assert count == 1
    assert not check_in_emulator(plan, text).ok


@pytest.mark.parametrize(("width", "ctas"), [(256, 1), (128, 2), (64, 4)])
def test_an_sm_has_no_room_for_a_cta_whose_tensor_memory_would_not_fit(width, ctas):
    plan = blackwell("b200", f"instr=128x{width}x16 tile=128x{width}x16 swizzle=32 store_from=registers")
    assert 228 * 1024 // (plan.launch().shared_bytes + 1024) == ctas


@pytest.mark.parametrize(
    ("settings", "shape", "dtype", "options"),
    [
        ("instr=128x16x64 tile=128x16x256", "80000001x16x1024", "nvfp4", {"scale_layout": "row"}),
        ("instr=128x16x64 tile=128x16x256 swap=yes", "16x80000008x1024", "nvfp4", {}),
        ("instr=128x16x64 tile=128x16x256 swap=yes", "80000001x128x1024", "nvfp4", {}),
        ("instr=128x16x32 tile=128x16x128 promote_k=128", "200000001x16x384", "e4m3", {"scales": "block"}),
    ],
)
def test_the_last_tile_of_inputs_and_scales_of_gigabytes(settings, shape, dtype, options):
    plan = plan_for(f"family=tcgen05 warps=4x1 stages=2 {settings}", shape, dtype, "b200", **options)
    result = emulate(generate(plan), plan.launch(plan.units), strict=True, ctas=[(plan.units - 1, 0, 0)])
    assert result.ok, (result.faults, result.comparison)
    assert np.isfinite(float(result.output[-1, -1])) and result.output[-1, -1] != 0


@pytest.mark.parametrize(
    ("changes", "dtype", "problem"),
    [
        ("tile=128x256x64 warps=2x4", "bf16", {}),
        (
            "instr=16x8x32 tile=128x128x128 warps=4x2 promote_k=128",
            "e4m3",
            {"scales": "block", "groups": 4, "gather": 2},
        ),
    ],
)
@pytest.mark.sweep
def test_consumers_take_registers_from_the_producer(changes, dtype, problem):
    plan = blackwell("rtx5090", f"{changes} store_from=registers", dtype, **problem)
    assert check(plan) == [] and "setmaxnreg.inc" in generate(plan)
    assert_assembles_and_is_right(plan)
