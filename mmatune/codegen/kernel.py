"""A plan's PTX module: its header, the kernel's entry, and the repacking entry if it needs one."""

from msgspec import UNSET

from mmatune.codegen.families.wgmma.kernel import WgmmaKernel
from mmatune.codegen.repack.entry import repack_entry
from mmatune.codegen.skeleton import SHARED, WarpKernel
from mmatune.isa.instructions import known_arch
from mmatune.isa.smem import SWIZZLE_ALIGNMENT
from mmatune.isa.types import FP8
from mmatune.launch import Param
from mmatune.plan import ENTRY, Plan, WarpPlan, WgmmaPlan


def generate(plan: Plan) -> str:
    """The PTX of a legal plan. It depends on the problem's types, layouts and alignment, never on its sizes."""
    problem = plan.problem
    assert isinstance(plan, WarpPlan | WgmmaPlan)
    kernel = WarpKernel(plan) if isinstance(plan, WarpPlan) else WgmmaKernel(plan)
    return "\n".join(
        [
            f"// mmatune: {problem.a} ({problem.a_layout}) x {problem.b} ({problem.b_layout}) -> {problem.out}",
            f"// {plan.config}",
            f".version {_version(plan)}",
            f".target {known_arch(plan.gpu.arch)}",
            ".address_size 64",
            "",
            f".extern .shared .align {SWIZZLE_ALIGNMENT} .b8 {SHARED}[];",
            "",
            f".visible .entry {ENTRY}(",
            ",\n".join(f"  .param {_declaration(name, param)}" for name, param in plan.params.items()),
            ")",
            f".reqntid {plan.threads}, 1, 1",
            f".minnctapersm {plan.config.ctas_per_sm}",  # without it ptxas drops setmaxnreg from a small kernel
            *([f".reqnctapercluster {plan.cluster_size}, 1, 1"] if plan.cluster_size > 1 else []),
            kernel.body(),
            *(["", repack_entry(plan)] if plan.repacked else []),
            "",
        ]
    )


def _version(plan: Plan) -> str:
    """The oldest that has the instruction, for the sake of those who assemble an export themselves."""
    problem, config = plan.problem, plan.config
    if config.family == "mma" and problem.a in FP8:
        return "8.7" if problem.acc == "f16" or config.instr[2] == 16 else "8.4"
    return "8.4" if config.family == "wgmma" and {problem.a, problem.b} == {"s8", "u8"} else "8.0"


def _declaration(name: str, param: Param) -> str:
    if param.tensor_map:
        return f".align 64 .b8 param_{name}[128]"
    kind = next(field for field in param.__struct_fields__ if getattr(param, field) is not UNSET)
    return f".{'u64' if kind == 'pointer' else kind} param_{name}"
