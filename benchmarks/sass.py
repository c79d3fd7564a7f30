"""Our main loop beside Triton's for the same tile, as static counts of SASS. It needs Triton, and no GPU.

python -m benchmarks.sass

Triton's kernels are those that `mmatune bench` times. One ptxas assembles both sides.
"""

import re
import sys

from mmatune.codegen import generate
from mmatune.config import Config
from mmatune.isa.families.wgmma import WGMMA_K_BYTES, WGMMA_M
from mmatune.isa.gpus import GPUS
from mmatune.isa.types import TYPES
from mmatune.plan import Plan
from mmatune.problem import parse_problem
from mmatune.runtime.baselines import triton_gemm
from mmatune.toolchain.ptxas import run_ptxas
from mmatune.toolchain.tools import disassemble, tool_version
from mmatune.verify.assembly import read_report
from mmatune.verify.sass import main_loop

GPU = GPUS["h100"]
STAGES = 3
# The type, the tile and its warps. fp8 is promoted once in each K step on both sides.
CASES = (
    ("bf16", (128, 256, 64), 8),
    ("bf16", (128, 128, 64), 8),
    ("bf16", (128, 128, 64), 4),
    ("bf16", (64, 128, 64), 4),
    ("e4m3", (128, 128, 128), 8),
    ("e4m3", (64, 128, 128), 4),
)
HEADER = (
    "| Type | Tile | Warps | Kernel | wgmmas | Instructions | For each wgmma | Adds | Drains | Registers |"
)


def plan_for(dtype: str, tile: tuple[int, int, int], warps: int) -> Plan:
    size = TYPES[dtype].size
    promote_k = triton_gemm.PROMOTE_K if size == 1 else None
    config = Config(
        "wgmma", (WGMMA_M, tile[1], WGMMA_K_BYTES // size), tile, (warps, 1), 128, promote_k, STAGES
    )
    return Plan(parse_problem("4096x4096x4096", dtype), config, GPU)


def main() -> int:
    version = triton_gemm.import_triton().__version__
    print(f"Triton {version}, ptxas {tool_version('ptxas')}, nvdisasm {tool_version('nvdisasm')}\n")
    print(HEADER, re.sub("[^|]+", " --- ", HEADER), sep="\n")
    faults = []
    for dtype, tile, warps in CASES:
        plan = plan_for(dtype, tile, warps)
        texts = {"mmatune": generate(plan)}
        for style in ("TMA", "pointers"):
            recipe = triton_gemm.Recipe(style, *tile, warps, STAGES)
            texts[f"Triton, {style}"] = triton_gemm.build(plan.problem, recipe, GPU.sm_count).ptx
        for name, ptx in texts.items():
            assembly = run_ptxas(ptx, GPU.arch)
            if name == "mmatune" and (rejection := read_report(assembly.log, plan).rejection):
                faults.append(f"{plan.config}: {rejection}")
            sass = disassemble(assembly.cubin)
            # After setmaxnreg a consumer has more than ptxas reports, so count those that the code names.
            loop, registers = main_loop(sass), 1 + max(map(int, re.findall(r"\bR(\d+)", sass)))
            cells = (
                dtype, "x".join(map(str, tile)), warps, name, loop.wgmmas, loop.instructions,
                f"{loop.instructions / loop.wgmmas:.1f}", loop.float_adds, loop.drains, registers,
            )  # fmt: skip
            print(f"| {' | '.join(map(str, cells))} |")
    for fault in faults:
        print(f"PTXAS REFUSED {fault}")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
