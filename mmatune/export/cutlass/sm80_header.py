"""The header for an mma kernel, through the device GEMM of CUTLASS's 2.x interface."""

from typing import Any

from mmatune.config import Config
from mmatune.export.cutlass import common, sm80
from mmatune.export.cutlass.draft import Draft
from mmatune.isa.types import FOUR_BIT, FP8
from mmatune.problem import Problem

_ACCUMULATOR_LETTERS = {"f16": "h", "f32": "s", "f64": "d", "s32": "i"}


def _is_fast(problem: Problem, config: Config) -> bool:
    return problem.a in FP8 and config.promote_k is None


def settings(problem: Problem, config: Config) -> dict[str, Any]:
    """What the header is written from, and what the JSON holds."""
    (rows, columns, depth), (down, across) = config.tile, config.warps
    operator = "Saturate" if problem.acc == "s32" else "FastAccum" * _is_fast(problem, config)
    streamed = sm80.uses_stream_k(config)
    return {
        "interface": "2.x",
        "kernel_name": _kernel_name(problem, config),
        "arch_tag": "Sm89" if problem.a in FP8 else "Sm90" if config.instr == (16, 8, 4) else "Sm80",
        "tile": config.tile,
        "warp_tile": (rows // down, columns // across, depth),
        "instruction": config.instr,
        "stages": config.stages,
        "operator": f"OpMultiplyAdd{operator}",
        "swizzle": "ThreadblockSwizzleStreamK"
        if streamed
        else f"GemmIdentityThreadblockSwizzle<{config.group}>",
        "types": common.operand_types(problem, swap=False),
        "alignments": _alignments(problem),
        "arguments": {"splits": config.split_k} if streamed else {},
    }


def _alignments(problem: Problem) -> dict[str, int]:
    """These kernels move f64 one element at a time."""
    widest = common.alignments(problem, swap=False)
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
        problem.out * (problem.out != problem.acc),
        f"{core}{'fastaccum' * _is_fast(problem, config)}gemm",
        problem.b * (problem.b != problem.acc),
        problem.a * (problem.a != problem.b),
        "{}x{}_{}x{}".format(*config.tile, config.stages),
        "nt"[problem.tensor("b").k_major] + "tn"[problem.tensor("a").k_major],
        f"align{max(_alignments(problem)[name] for name in ('AlignmentA', 'AlignmentB'))}",
    ]
    return "_".join(filter(None, words))


def _shape(extents: tuple[int, ...]) -> str:
    return f"cutlass::gemm::GemmShape<{', '.join(map(str, extents))}>"


def source(draft: Draft, namespace: str) -> str:
    problem, values = draft.problem, settings(draft.problem, draft.config)
    types = {
        **values["types"],
        **values["alignments"],
        "ThreadblockShape": _shape(values["tile"]),
        "WarpShape": _shape(values["warp_tile"]),
        "InstructionShape": _shape(values["instruction"]),
        "Stages": values["stages"],
        "Operator": f"cutlass::arch::{values['operator']}",
        "Swizzle": f"cutlass::gemm::threadblock::{values['swizzle']}",
        "Epilogue": f"cutlass::epilogue::thread::LinearCombination{'Relu' * problem.relu}<\n"
        "    ElementD, AlignmentD, ElementAccumulator, ElementCompute>",
    }
    a_step, b_step, d_step = (common.batch_stride(problem, tensor) for tensor in "abc")
    if problem.a in FOUR_BIT:  # CUTLASS adds these to pointers to a type that takes a whole byte
        a_step, b_step = f"{a_step} / 2", f"{b_step} / 2"
    if problem.bias:  # it stands for C, as a matrix whose rows are all in one place
        beta, addend, c_step, ldc = "ElementCompute(1)", "x.bias", "0", "int64_t(0)"
    elif problem.beta:
        beta, addend, c_step, ldc = "x.beta", "x.addend", d_step, "x.ldd"
    else:
        beta, addend, c_step, ldc = "ElementCompute(0)", "x.d", d_step, "x.ldd"
    return f"""\
#include <cutlass/cutlass.h>
#include <cutlass/epilogue/thread/linear_combination_relu.h>
#include <cutlass/gemm/device/gemm_universal.h>

namespace {namespace} {{

{common.declarations(types)}

using Gemm = cutlass::gemm::device::GemmUniversal<
    ElementA, LayoutA, ElementB, LayoutB, ElementD, LayoutD, ElementAccumulator,
    cutlass::arch::OpClassTensorOp, cutlass::arch::{values["arch_tag"]}, ThreadblockShape, WarpShape, InstructionShape,
    Epilogue, Swizzle, Stages, AlignmentA, AlignmentB, Operator>;
using Kernel = Gemm::GemmKernel;

static_assert(sizeof(Kernel::SharedStorage) <= {draft.shared_limit}, "too many Stages for the card's shared memory");

{common.operands(problem)}

inline Gemm::Arguments arguments(Operands const &x) {{
  using Mode = cutlass::gemm::GemmUniversalMode;
  int const splits = {draft.config.split_k};  // of K; a batch has none
  return Gemm::Arguments(
      x.batch > 1 ? Mode::kBatched : Mode::kGemm, {{x.m, x.n, x.k}}, x.batch > 1 ? x.batch : splits,
      Epilogue::Params(x.alpha, {beta}),
      x.a, x.b, {addend}, x.d,
      {a_step}, {b_step}, {c_step}, {d_step},
      x.lda, x.ldb, {ldc}, x.ldd);
}}

}}  // namespace {namespace}
"""
