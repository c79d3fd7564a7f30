"""Kernels that start while their predecessor runs: under `pdl`, or behind their own repacking launch."""

import re
from dataclasses import replace

import pytest

from mmatune.codegen import generate
from mmatune.toolchain.tools import disassemble
from mmatune.tuning.compiler_pool import build
from mmatune.verify.emulator import emulate
from mmatune.verify.emulator_check import small_launch
from mmatune.verify.rules import check
from tests.kernels import plan_for

WGMMA = "instr=64x16x16 tile=64x16x32 warps=4x1 swizzle=64 stages=2"
WGMMA_8 = "instr=64x16x32 tile=64x16x128 warps=4x1 stages=2 promote_k=128"
MMA = "family=mma instr=16x8x16 tile=32x32x32 warps=2x1 swizzle=64 stages=2"
MMA_8 = "family=mma instr=16x8x32 tile=32x32x128 warps=2x1 stages=2 promote_k=128"
WMMA = "family=wmma instr=16x16x16 tile=32x32x32 warps=2x1 swizzle=none stages=2"
FUSED = {"alpha": 2, "beta": -1, "bias": True}
UNALIGNED = {"shape": "67x53x35"}


def fp8(scales, **problem):
    return {"dtype": "e4m3", "scales": scales, **problem}


KERNELS = {
    "bias and beta": (WGMMA, FUSED),
    "swapped, unaligned": (f"{WGMMA} swap=yes", FUSED | UNALIGNED),
    "repacked, split-K": (f"{WGMMA} split_k=2", FUSED | UNALIGNED),
    "stream-K, ping-pong": (f"{WGMMA} stream_k=yes schedule=pingpong", FUSED),
    "multicast, split-K in a cluster": (f"{WGMMA} cluster=2x1 split_k=2 reduce=cluster", FUSED),
    "tensor scales": (WGMMA_8, fp8("tensor", batch=2)),
    "row scales": (WGMMA_8, fp8("row", bias=True)),
    "block scales, transposed": (WGMMA_8, fp8("block", b_layout="row")),
    "mma, repacked, stream-K": (f"{MMA} stream_k=yes", FUSED | UNALIGNED),
    "mma, block scales, split-K": (f"{MMA_8} split_k=2", fp8("block")),
    "wmma, split-K": (f"{WMMA} split_k=2", FUSED),
}


def plan_of(name, pdl):
    settings, problem = KERNELS[name]
    plan = replace(plan_for(settings, **problem), pdl=pdl)
    assert check(plan) == []
    return plan


def assert_sass_waits_first(cubin):
    """ptxas may make a plain load non-coherent by itself, or move one, so the PTX does not settle this."""
    sections = disassemble(cubin).split(".section")
    [sass] = [section for section in sections if "ACQBULK" in section]
    opcodes = re.findall(r"\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)", sass)
    touches = [
        at
        for at, opcode in enumerate(opcodes)
        if re.match(r"(LD|ST|ATOM|RED)G|UTMA(LD|ST)G|(LD|ST)\.", opcode)
    ]
    assert opcodes.index("ACQBULK") < touches[0]
    assert any(opcodes[at].startswith(("LDG.", "LDGSTS.")) for at in touches)
    assert [opcodes[at] for at in touches if "CONSTANT" in opcodes[at]] == []


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.sample(every=6)
def test_a_dependent_launch_is_right_twice_and_touches_no_memory_before_its_wait(name):
    plan = plan_of(name, pdl=True)
    built, launch = build(plan), small_launch(plan)
    assert built.report.rejection is None and launch.programmatic
    run = emulate(built.kernel.ptx, launch, strict=True, launches=2)
    assert run.ok, (run.faults, run.comparison)
    assert ".nc" not in built.kernel.ptx
    assert_sass_waits_first(built.kernel.cubin)


@pytest.mark.parametrize("name", ["repacked, split-K", "block scales, transposed", "mma, repacked, stream-K"])
@pytest.mark.sample(every=3)
def test_a_kernel_behind_its_own_repacking_is_as_careful(name):
    plan = plan_of(name, pdl=False)
    built, launch = build(plan), small_launch(plan)
    assert launch.programmatic and launch.repack and ".nc" not in built.kernel.ptx
    assert_sass_waits_first(built.kernel.cubin)
    [fault] = emulate(built.kernel.ptx.replace("griddepcontrol.wait;", ""), launch).faults
    assert fault.kind == "grid-dependency"


@pytest.mark.parametrize(
    "name", ["bias and beta", "tensor scales", "row scales", "mma, block scales, split-K"]
)
def test_an_ordinary_launch_keeps_its_non_coherent_loads_and_would_fail_as_a_dependent_one(name):
    plain, dependent = plan_of(name, pdl=False), plan_of(name, pdl=True)
    text = generate(plain)
    assert not plain.launch().programmatic and "griddepcontrol" not in text
    waiting = re.sub(r"shfl\.sync\.idx[^;]*;", r"\g<0> griddepcontrol.wait;", text, count=1)
    [fault] = emulate(waiting, small_launch(dependent)).faults
    assert fault.kind == "non-coherent" and "ld.global.nc" in text.splitlines()[fault.line - 1]
