"""What the SASS must be free of: divisions, fences, and loads that the ring should have made."""

import pytest

from benchmarks.anatomy import anatomy
from mmatune.toolchain.tools import disassemble
from mmatune.verify.listing import Listing
from tests.kernels import SMALL, kernel_for, plan_for


def sass(settings, **problem):
    return disassemble(kernel_for(plan_for(settings, **problem)).cubin)


@pytest.mark.parametrize(
    ("settings", "device_fences"),
    [("group=3 schedule=pingpong", 0), ("split_k=3 reduce=cluster cluster=2x1", 0), ("stream_k=yes", 1)],
)
def test_one_fence_and_no_division_and_only_a_workspace_takes_a_device_wide_fence(settings, device_fences):
    parts = anatomy(sass(f"instr=64x48x16 tile=64x48x64 warps=4x1 stages=3 {settings}", batch=3))
    assert (parts.divisions, parts.prologue_fences, parts.device_fences) == (0, 1, device_fences)


def test_consumers_load_neither_scales_nor_the_addend_from_global_memory():
    fp8 = "instr=64x32x32 tile=64x32x128 warps=4x1 stages=2 promote_k=128"
    assert not Listing(sass(fp8, dtype="e4m3", scales="block", beta=1)).find("LDG")
    unaligned = Listing(sass(SMALL, beta=1, ldd=257))
    assert unaligned.find("LDG") and unaligned.find("CCTL.E.PF2")


def test_the_shortest_path_takes_a_branch_only_where_it_is_shorter():
    lines = ["@P0 BRA `(.L_x_0)", "NOP", "NOP", ".L_x_0:", "@P1 EXIT", "MOV R0, R1", "EXIT", "NOP"]
    listing = Listing("\n".join(line if line.endswith(":") else f"/*0000*/ {line} ;" for line in lines))
    assert listing.shortest_path(0, listing.find("MOV")) == [0, 3, 4]
    assert listing.shortest_path(0, [2]) == [0, 1, 2]
    assert listing.shortest_path(0, [6]) == []
