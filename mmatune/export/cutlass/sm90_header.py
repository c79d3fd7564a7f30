"""The header for a wgmma kernel, through the collective builders of CUTLASS 3."""

from typing import Any

from mmatune.config import Config
from mmatune.export.cutlass import common, sm90
from mmatune.export.cutlass.draft import Draft, alignment
from mmatune.export.cutlass.sm90_epilogue import fusion_tree
from mmatune.isa.types import FP8
from mmatune.problem import SCALE_BLOCK, Problem

_USUAL_WIDTHS = (8, 16, 32, 64, 96, 128, 192, 256)  # of wgmma; CuTe has the rest only on request
_EXTENDED = "CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED"
# Our raster names the way across a band, and CUTLASS's the way along it.
_RASTER_ORDERS = {"m": "AlongN", "n": "AlongM"}


def _is_fast(problem: Problem, config: Config) -> bool:
    return problem.a in FP8 and config.promote_k is None


def _splits_k(config: Config) -> bool:
    return config.stream_k or config.split_k > 1


def settings(problem: Problem, config: Config) -> dict[str, Any]:
    """What the header is written from, and what the JSON holds."""
    schedule, blockwise = sm90.schedule(config), problem.scales == "block"
    arithmetic = "FP8Blockwise" if blockwise else "FP8FastAccum" * _is_fast(problem, config)
    by_tma = "TmaWarpSpecialized" + "Cooperative" * (schedule == "Cooperative")
    arguments: dict[str, Any] = {}
    if schedule:
        arguments |= {"raster_order": _RASTER_ORDERS[config.raster], "max_swizzle_size": config.group}
    if _splits_k(config):
        arguments |= {
            "decomposition_mode": "StreamK" if config.stream_k else "SplitK",
            "splits": config.split_k,
        }
    if config.promote_k and not blockwise:
        arguments["mma_promotion_interval"] = config.promote_k // config.instr[2]
    return {
        "interface": "3.x",
        "kernel_name": _kernel_name(problem, config),
        "swap": config.swap,
        "tile": config.tile,
        "cluster": (*config.cluster, 1),
        "instruction": config.instr,
        "stages": config.stages,
        "kernel_schedule": f"KernelTmaWarpSpecialized{schedule}{arithmetic}",
        "epilogue_schedule": by_tma if sm90.stores_by_tma(problem) else "NoSmemWarpSpecialized",
        "tile_scheduler": "StreamKScheduler" if _splits_k(config) else "PersistentScheduler",
        "types": common.operand_types(problem, config.swap),
        "alignments": common.alignments(problem, config.swap),
        "shared_bytes": sm90.shared_bytes(problem, config, config.stages),
        "defines": [] if config.instr[1] in _USUAL_WIDTHS else [_EXTENDED],
        "arguments": arguments,
    }


def _kernel_name(problem: Problem, config: Config) -> str:
    """The profiler's kernels all have an automatic count of stages, which their names give as 0."""
    first, second = "ba" if config.swap else "ab"
    inputs = [problem.tensor(first).dtype.name, problem.tensor(second).dtype.name]
    if problem.scales == "block":
        rows = (SCALE_BLOCK, 1) if config.swap else (1, SCALE_BLOCK)
        inputs = [f"{each}x{SCALE_BLOCK}f32x{dtype}" for each, dtype in zip(rows, inputs, strict=True)]
    layouts = "nt"[problem.tensor(first).k_major] + "tn"[problem.tensor(second).k_major] + "tn"[config.swap]
    words = [
        *(
            "cutlass3x_sm90_tensorop_gemm",
            *inputs,
            problem.acc,
            problem.out if problem.beta else "void",
            problem.out,
        ),
        *("x".join(map(str, shape)) for shape in (config.tile, (*config.cluster, 1))),
        *("0", layouts, f"align{alignment(problem, 'a')}", "stream_k" * _splits_k(config)),
        *("warpspecialized", sm90.schedule(config).lower(), "fp8_fastaccum" * _is_fast(problem, config)),
        "epi_tma" if sm90.stores_by_tma(problem) else "epi_nosmem",
    ]
    return "_".join(filter(None, words))


def _shape(extents: tuple[int, ...]) -> str:
    return f"cute::Shape<{', '.join(f'cute::Int<{extent}>' for extent in extents)}>"


def _block_scales(draft: Draft) -> dict[str, str]:
    """A's scales have M contiguous and B's have K. This builder takes no count of stages, only bytes to leave."""
    config, major = draft.config, "cute::GMMA::Major::"
    sides = [(1, major + "MN"), (SCALE_BLOCK, major + "K")]
    (rows, first), (columns, second) = sides[::-1] if config.swap else sides
    stage = sum(config.tile[:2]) * config.tile[2] + sum(sm90.scale_bytes(config))
    return {
        "ScaleConfig": "cutlass::detail::Sm90BlockwiseScaleConfig<\n"
        f"    {rows}, {columns}, {SCALE_BLOCK}, {first}, {second}>",
        "ScaledLayoutA": "cute::tuple<LayoutA, ScaleConfig::LayoutSFA>",
        "ScaledLayoutB": "cute::tuple<LayoutB, ScaleConfig::LayoutSFB>",
        "StageCount": "cutlass::gemm::collective::StageCountAutoCarveout<\n"
        f"    cutlass::gemm::collective::detail::sm90_smem_capacity_bytes - Stages * {stage} - {stage // 2}>",
    }


def _types(draft: Draft, values: dict[str, Any]) -> dict[str, str | int]:
    problem = draft.problem
    types = {
        **values["types"],
        "ElementC": "ElementD" if problem.beta else "void",
        **values["alignments"],
        "TileShape": _shape(values["tile"]),
        "ClusterShape": _shape(values["cluster"]),
        "Stages": values["stages"],
        "KernelSchedule": f"cutlass::gemm::{values['kernel_schedule']}",
        "EpilogueSchedule": f"cutlass::epilogue::{values['epilogue_schedule']}",
        "TileScheduler": f"cutlass::gemm::{values['tile_scheduler']}",
    }
    if problem.scales == "block":
        types |= _block_scales(draft)
    else:
        types["StageCount"] = "cutlass::gemm::collective::StageCount<Stages>"
    if sm90.is_fused(problem):
        return types | fusion_tree(problem, draft.config.swap)[0]
    return types | {
        "Fusion": "fusion::LinearCombination<ElementD, ElementCompute, ElementC, ElementCompute, Rounding>"
    }


def _stride(leading: str, second_contiguous: bool, batch: str) -> str:
    """CuTe's strides are of (M, K, batch), (N, K, batch) and (M, N, batch); the unit one is in the type."""
    return f"{{{leading}, {{}}, {batch}}}" if second_contiguous else f"{{{{}}, {leading}, {batch}}}"


def _statements(problem: Problem, swap: bool, arguments: dict[str, Any]) -> list[str]:
    lines = [f"args.problem_shape = {{{'x.n, x.m' if swap else 'x.m, x.n'}, x.k, x.batch}};"]
    for theirs, ours in zip("AB", "ba" if swap else "ab", strict=True):
        stride = _stride(f"x.ld{ours}", problem.tensor(ours).k_major, common.batch_stride(problem, ours))
        lines += [
            f"args.mainloop.ptr_{theirs} = static_cast<Element{theirs} const *>(x.{ours});",
            f"args.mainloop.d{theirs} = {stride};",
        ]
        if problem.scales == "block":
            lines += [
                f"args.mainloop.ptr_SF{theirs} = static_cast<float const *>(x.scale_{ours});",
                f"args.mainloop.layout_SF{theirs} = ScaleConfig::tile_atom_to_shape_SF{theirs}(args.problem_shape);",
            ]
    lines += [
        *["args.epilogue.ptr_C = static_cast<ElementC const *>(x.addend);"] * bool(problem.beta),
        "args.epilogue.ptr_D = static_cast<ElementD *>(x.d);",
        f"args.epilogue.dD = {_stride('x.ldd', not swap, common.batch_stride(problem, 'c'))};",
        "args.epilogue.dC = args.epilogue.dD;",
    ]
    if sm90.is_fused(problem):
        lines += [*fusion_tree(problem, swap)[1], "args.epilogue.thread = fusion_arguments;"]
    else:
        lines.append("args.epilogue.thread.alpha = x.alpha;")
        lines += ["args.epilogue.thread.beta = x.beta;"] * bool(problem.beta)
    for name, value in arguments.items():
        field = f"args.{'mainloop' if name == 'mma_promotion_interval' else 'scheduler'}.{name}"
        lines.append(f"{field} = {f'decltype({field})::{value}' if isinstance(value, str) else value};")
    return lines


def source(draft: Draft, namespace: str) -> str:
    problem, config = draft.problem, draft.config
    values, scaled = settings(problem, config), "Scaled" * (problem.scales == "block")
    defines = "".join(f"#ifndef {macro}\n#define {macro}\n#endif\n" for macro in values["defines"])
    advice = (
        f"define {_EXTENDED} ahead of every CUTLASS header"
        if defines
        else "CUTLASS chose another instruction"
    )
    statements = "\n  ".join(_statements(problem, config.swap, values["arguments"]))
    return f"""\
{defines}#include <cutlass/cutlass.h>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

namespace {namespace} {{

namespace fusion = cutlass::epilogue::fusion;
constexpr auto Rounding = cutlass::FloatRoundStyle::round_to_nearest;

{common.declarations(_types(draft, values))}

using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, TileShape, ClusterShape,
    cutlass::epilogue::collective::EpilogueTileAuto, ElementAccumulator, ElementCompute,
    ElementC, LayoutD, AlignmentD, ElementD, LayoutD, AlignmentD, EpilogueSchedule, Fusion>::CollectiveOp;
using Mainloop = cutlass::gemm::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp,
    ElementA, {scaled}LayoutA, AlignmentA, ElementB, {scaled}LayoutB, AlignmentB, ElementAccumulator,
    TileShape, ClusterShape, StageCount, KernelSchedule>::CollectiveOp;
using Kernel = cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue, TileScheduler>;
using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;

static_assert(cute::size<1>(Mainloop::TiledMma::AtomShape_MNK{{}}) == {config.instr[1]},
              "{advice}");
static_assert(sizeof(Kernel::SharedStorage) <= {draft.shared_limit}, "too many Stages for the card's shared memory");

{common.operands(problem)}

inline Gemm::Arguments arguments(Operands const &x) {{
  Gemm::Arguments args{{}};
  args.mode = cutlass::gemm::GemmUniversalMode::kGemm;
  {statements}
  cudaGetDevice(&args.hw_info.device_id);
  args.hw_info.sm_count = cutlass::KernelHardwareInfo::query_device_multiprocessor_count(args.hw_info.device_id);
  return args;
}}

}}  // namespace {namespace}
"""
