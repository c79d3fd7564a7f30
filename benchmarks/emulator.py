"""Times the emulator. Exits 1 if a kernel fails, takes 10 s, or time grows much faster than work."""

import resource
import sys
import time

from mmatune.arithmetic import ceil_div
from mmatune.codegen import generate
from mmatune.launch import Launch, parse_launch
from mmatune.verify.emulator import emulate
from mmatune.verify.emulator_check import small_launch
from tests.kernels import plan_for, resized
from tests.shared_data import SHARED

LIMIT = 10.0  # seconds
BF16 = "instr=64x256x16 tile=128x256x64 warps=8x1 stages=4"
FP8 = "instr=64x128x32 tile=128x128x128 warps=8x1 stages=6 promote_k=128"
WARP_KERNELS = [
    ("f16", "family=mma instr=16x8x16 tile=128x128x32 warps=2x2 stages=4 swizzle=64"),
    ("bf16", "family=mma instr=16x8x16 tile=256x128x64 warps=4x2 stages=3"),
    ("f64", "family=mma instr=8x8x4 tile=128x128x16 warps=2x4 stages=3"),
    ("s4", "family=mma instr=16x8x64 tile=128x256x256 warps=2x4 stages=3"),
    ("f16", "family=wmma instr=16x16x16 tile=128x128x32 warps=2x2 stages=4 swizzle=0"),
]


def timed(label: str, ptx: str, launch: Launch, **options: object) -> float:
    wall, cpu = time.perf_counter(), time.process_time()
    run = emulate(ptx, launch, **options)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    if not run.ok:
        sys.exit(f"{label} fails: {run.faults or run.comparison}")
    print(f"{label:32} {launch.problem.shape:>16} {cpu:6.2f} s of CPU {wall:6.2f} s elapsed", flush=True)
    return cpu


def main() -> int:
    huge = plan_for(BF16, "65600x32768x64")
    tiles = ceil_div(65600, 128) * (32768 // 256)
    times = [
        timed("last CTA of a huge problem", generate(huge), huge.launch(tiles), ctas=[(tiles - 1, 0, 0)])
    ]
    print(f"peak memory so far: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024} MB")
    for path in sorted((SHARED / "foreign-ptx" / "kernels").glob("*.ptx")):
        times.append(timed(path.stem, path.read_text(), parse_launch(path.with_suffix(".json").read_text())))
    for dtype, settings in (("bf16", BF16), ("e4m3", FP8), *WARP_KERNELS):
        plan = plan_for(settings, dtype=dtype)
        label = f"check of {dtype} {plan.config.family}"
        times.append(timed(label, generate(plan), small_launch(plan), strict=True))

    plan, growth = plan_for(BF16), []
    base = timed("base", generate(plan), resized(plan, 256, 256, 512).launch())
    for label, shape in (("ten times the CTAs", (2560, 256, 512)), ("ten times K", (256, 256, 5120))):
        growth.append(timed(label, generate(plan), resized(plan, *shape).launch()) / base)
    print(f"slowest check: {max(times):.2f} s of CPU")
    print(f"ten times the work takes {growth[0]:.1f} and {growth[1]:.1f} times as long")
    return max(times) >= LIMIT or max(growth) > 15


if __name__ == "__main__":
    sys.exit(main())
