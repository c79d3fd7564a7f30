from dataclasses import replace

import pytest

from mmatune.errors import ToolError
from mmatune.plan.base import ENTRY
from mmatune.search.model import predict
from mmatune.search.model.families.warp import step_instructions
from mmatune.search.model.families.wgmma_loop import step_counts
from mmatune.toolchain.listings import listings
from mmatune.toolchain.tools import disassemble
from mmatune.verify.sass import MainLoop, main_loop
from tests.kernels import kernel_for, plan_for
from tests.search.test_warp_model import legal

BF16 = "instr=64x128x16 tile=128x128x64 warps=8x1 stages=4"
FP8 = "instr=64x128x32 tile=128x128x128 warps=8x1 stages=4"

# A loop over tiles, round an unrolled loop and its tail. The barrier's spin lies after the exit.
NESTED = """
.tile:
    MOV R0, RZ
.body:
    SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR4], R2
    @!P0 BRA `(.spin)
.arrived:
    LDSM.16.M88.4 R4, [R3]
    HGMMA.64x8x16.F32.BF16 R24, R4, gdesc[UR8], R24, gsb0
    WARPGROUP.DEPBAR.LE gsb0, 0x1
    HGMMA.64x8x16.F32.BF16 R24, gdesc[UR8], R24, gsb0
    WARPGROUP.DEPBAR.LE gsb0, 0x0
    FADD R8, R8, R24
    STL [R1], R8
    @P1 BRA `(.body)
.tail:
    HGMMA.64x8x16.F32.BF16 R24, gdesc[UR8], R24, gsb0
    @P2 BRA `(.tail)
    @P3 BRA `(.tile)
    EXIT
.spin:
    SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR4], R2
    @!P0 BRA `(.spin)
    BRA `(.arrived)
"""


def listing(text):
    lines = enumerate(text.strip().splitlines())
    return "\n".join(line if line.endswith(":") else f"  /*{16 * i:04x}*/ {line} ;" for i, line in lines)


def test_the_unrolled_body_is_counted_without_its_spin():
    assert main_loop(listing(NESTED)) == MainLoop(
        instructions=10,
        wgmmas=2,
        waits=2,
        drains=1,
        stalled=5,
        barriers=1,
        float_adds=1,
        shared_loads=1,
        spills=1,
    )


@pytest.mark.parametrize(
    "text",
    ["", listing(NESTED.replace("HGMMA", "FFMA")), listing(NESTED.replace("@P", "NOP P"))],
    ids=["empty", "no product", "only the spin's way back"],
)
def test_without_a_loop_of_wgmmas_there_is_an_error(text):
    with pytest.raises(ToolError, match=r"wgmma.*SASS"):
        main_loop(text)


@pytest.mark.parametrize(
    ("settings", "wgmmas", "drains", "float_adds", "shared_loads"),
    [
        (BF16, 4, 0, 0, 0),
        pytest.param(f"{BF16} unroll=2 in_flight=0 cluster=2x1", 8, 2, 0, 0, marks=pytest.mark.sweep),
        pytest.param(f"{BF16} a_from=registers stream_k=yes", 4, 1, 0, 4, marks=pytest.mark.sweep),
        pytest.param(f"{FP8} promote_k=128", 4, 1, 64, 0, marks=pytest.mark.sweep),
        pytest.param(f"{FP8} promote_k=512", 4, 0, 0, 0, marks=pytest.mark.sweep),
        pytest.param(f"{FP8} promote_k=128 unroll=2 overlap=double", 8, 1, 128, 0, marks=pytest.mark.sweep),
    ],
)
def test_real_kernels_and_the_models_estimate_of_them(settings, wgmmas, drains, float_adds, shared_loads):
    plan = plan_for(settings, "4096x4096x4096", "e4m3" if FP8 in settings else "bf16")
    loop = main_loop(disassemble(kernel_for(plan).cubin))
    assert (loop.wgmmas, loop.drains, loop.float_adds) == (wgmmas, drains, float_adds)
    assert (loop.shared_loads, loop.barriers, loop.spills) == (shared_loads, plan.config.unroll, 0)
    assert step_counts(plan) == pytest.approx(step_counts(plan, loop), rel=0.3)


@pytest.mark.parametrize(
    ("gpu", "dtype", "settings", "products"),
    [
        ("a100", "f16", "tile=64x64x64", 32),
        pytest.param(
            "a100",
            "f16",
            "family=wmma instr=16x16x16 swizzle=none tile=64x64x64 unroll=2",
            64,
            marks=pytest.mark.sweep,
        ),
        pytest.param("a100", "s8", "instr=16x8x32 tile=64x64x128", 32, marks=pytest.mark.sweep),
        pytest.param("a100", "f64", "instr=8x8x4 tile=32x32x16", 16, marks=pytest.mark.sweep),
        pytest.param(
            "l40s", "e4m3", "instr=16x8x32 tile=64x64x128 promote_k=128", 32, marks=pytest.mark.sweep
        ),
        pytest.param("h100", "e4m3", "instr=16x8x32 tile=64x64x128", 64, marks=pytest.mark.sweep),
    ],
)
def test_loops_of_mma_and_the_models_estimate_of_them(gpu, dtype, settings, products):
    plan = legal(settings, dtype=dtype, gpu=gpu)
    loop = main_loop(disassemble(kernel_for(plan).cubin))
    assert (loop.wgmmas, loop.barriers, loop.drains, loop.spills) == (products, plan.config.unroll, 0, 0)
    assert step_instructions(plan) == pytest.approx(loop.instructions / loop.barriers, rel=0.3)
    assert predict(plan, sass=replace(loop, instructions=10_000)).bound == "issue"


@pytest.mark.parametrize(
    "gpu",
    ["h100", pytest.param("a100", marks=pytest.mark.sweep), pytest.param("rtx5090", marks=pytest.mark.sweep)],
)
def test_one_run_of_nvdisasm_finds_the_same_loops_as_one_for_each_kernel(gpu):
    plans = [legal(f"tile=64x64x64 {more}", gpu=gpu) for more in ("unroll=2", "split_k=2")]
    if gpu == "h100":
        plans.append(plan_for(BF16, "4096x4096x4100"))  # with a kernel that repacks
    cubins = [kernel_for(plan).cubin for plan in plans]
    loops = [main_loop(sass) for sass in listings(cubins, ENTRY, plans[0].gpu.arch)]
    assert loops == [main_loop(disassemble(cubin)) for cubin in cubins]
    assert len(set(loops)) == len(plans)


@pytest.mark.sweep
def test_an_instruction_that_ptxas_makes_a_subroutine_has_no_loop():
    plan = legal("instr=16x8x64 tile=32x16x256", dtype="s4", gpu="h100")
    with pytest.raises(ToolError, match=r"wgmma.*SASS"):
        main_loop(disassemble(kernel_for(plan).cubin))


@pytest.mark.sweep
def test_a_prediction_follows_the_sass():
    plan = plan_for(BF16, "4096x4096x4096")
    loop = main_loop(disassemble(kernel_for(plan).cubin))
    usual = predict(plan, sass=loop).time_us
    assert predict(plan, sass=replace(loop, drains=4, stalled=20)).time_us > 1.02 * usual
    assert predict(plan, sass=replace(loop, spills=100)).time_us > 1.02 * usual
    assert predict(plan, sass=replace(loop, instructions=1000)).bound == "issue"
