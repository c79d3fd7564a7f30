"""The settings of an mma kernel, for the device GEMM of CUTLASS's 2.x interface."""

from typing import Any

from mmatune.config import Config
from mmatune.export.cutlass import spelling
from mmatune.export.cutlass.draft import is_fast_accum
from mmatune.isa.types import FP8
from mmatune.problem import Problem

TEMPLATE = "cutlass/sm80.hpp"
_ACCUMULATOR_LETTERS = {"f16": "h", "f32": "s", "f64": "d", "s32": "i"}


def settings(problem: Problem, config: Config) -> dict[str, Any]:
    """What the header is written from, and what the JSON holds."""
    (rows, columns, depth), (down, across) = config.tile, config.warps
    operator = "Saturate" if problem.acc == "s32" else "FastAccum" if is_fast_accum(problem, config) else ""
    streamed = config.splits_k  # the plain kernel would add its splits in the output's type
    swizzle = "ThreadblockSwizzleStreamK" if streamed else f"GemmIdentityThreadblockSwizzle<{config.group}>"
    return {
        "interface": "2.x",
        "kernel_name": _kernel_name(problem, config),
        "arch_tag": "Sm89" if problem.a in FP8 else "Sm90" if config.instr == (16, 8, 4) else "Sm80",
        "tile": config.tile,
        "warp_tile": (rows // down, columns // across, depth),
        "instruction": config.instr,
        "stages": config.stages,
        "operator": f"OpMultiplyAdd{operator}",
        "swizzle": swizzle,
        "types": spelling.operand_types(problem, swap=False),
        "alignments": _alignments(problem),
        "arguments": {"splits": config.split_k} if streamed else {},
    }


def _alignments(problem: Problem) -> dict[str, int]:
    """These kernels move f64 one element at a time."""
    widest = spelling.alignments(problem, swap=False)
    return dict.fromkeys(widest, 1) if problem.a == "f64" else widest


def _kernel_name(problem: Problem, config: Config) -> str | None:
    """The profiler's output is column-major, so its A and B are the transposes of our B and A.

    On Hopper it names f64 kernels in another way.
    """
    if config.instr == (16, 8, 4):
        return None
    core = _ACCUMULATOR_LETTERS[problem.acc] + "".join(map(str, config.instr))
    words = [
        "cutlass_tensorop",
        problem.out if problem.out != problem.acc else None,
        f"{core}fastaccumgemm" if is_fast_accum(problem, config) else f"{core}gemm",
        problem.b if problem.b != problem.acc else None,
        problem.a if problem.a != problem.b else None,
        "{}x{}_{}x{}".format(*config.tile, config.stages),
        ("t" if problem.tensor("b").k_major else "n") + ("n" if problem.tensor("a").k_major else "t"),
        f"align{max(_alignments(problem)[name] for name in ('AlignmentA', 'AlignmentB'))}",
    ]
    return "_".join(filter(None, words))


def template_values(problem: Problem, config: Config) -> dict[str, Any]:
    """What the header needs beside the settings."""
    functors = spelling.functors(problem)
    return {"combination": functors.combination if functors else "LinearCombination"}
