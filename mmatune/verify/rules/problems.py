"""Rules that a problem breaks whatever the config."""

from mmatune.arithmetic import ceil_div
from mmatune.isa.families import FAMILIES, Mma, Shape
from mmatune.isa.gpus import GPUS
from mmatune.isa.instructions import ARCHS, arch_version, instructions, overlaps_launches, shapes
from mmatune.isa.types import FP8
from mmatune.plan import Plan
from mmatune.problem import Problem
from mmatune.problem.checks import MAX_STRIDE_BYTES
from mmatune.problem.microscales import ATOM_SCALES
from mmatune.verify.rules.rule import Level, rule, rules_in

INPUT_TYPES = ("f16", "bf16", "tf32", "e4m3", "e5m2", "e2m1", "s8", "u8", "s4", "u4", "f64")
OUTPUT_TYPES = ("f16", "bf16", "f32")
_PACKED_K = 64


def shapes_for(problem: Problem, arch: str, family: str) -> tuple[Shape, ...]:
    """Those of the family's instructions that a kernel can use. It packs e2m1, so that takes the 4-bit kinds."""
    if problem.weights and not FAMILIES[family].unpacks_weights:
        return ()
    found = shapes(
        arch, family, problem.a, problem.b, problem.acc, problem.scales if problem.scale_format else "none"
    )
    if problem.scale_format and FAMILIES[family].pipeline != "TMA":
        return ()
    return (
        tuple(shape for shape in found if shape[2] == _PACKED_K)
        if "e2m1" in (problem.a, problem.b)
        else found
    )


def usable_instructions(arch: str) -> list[Mma]:
    """No kernel takes 6-bit inputs, or e2m1 that is not packed."""
    return [
        i
        for i in instructions(arch)
        if i.a in INPUT_TYPES and i.b in INPUT_TYPES and ("e2m1" not in (i.a, i.b) or i.k == _PACKED_K)
    ]


def cards_with(problem: Problem, family: str | None = None) -> str:
    """For people: those that multiply the problem's types, in one family or in any."""
    able = ((gpu.name, able_families(problem, gpu.arch)) for gpu in GPUS.values())
    return ", ".join(name for name, families in able if (family in families if family else families))


def able_families(problem: Problem, arch: str) -> tuple[str, ...]:
    """Those that multiply the problem's types on this architecture."""
    return tuple(name for name in FAMILIES if shapes_for(problem, arch, name))


def output_types(acc: str) -> tuple[str, ...]:
    """Those that every card writes, with any epilogue."""
    return {"s32": ("s32", *OUTPUT_TYPES), "f64": ("f64", "f32")}.get(acc, OUTPUT_TYPES)


@rule(Plan, level=Level.PROBLEM)
def architecture(plan: Plan) -> str | None:
    """sm_80 or later, and Hopper or Blackwell for `--pdl`."""
    name, arch = plan.gpu.name, plan.gpu.arch
    if arch_version(arch) < 80:
        return f"{name} is {arch}; kernels are generated for sm_80 and later"
    if plan.pdl and not overlaps_launches(arch):
        return f"{name} is {arch}; kernels for programmatic dependent launch are generated for Hopper and Blackwell"
    return None


@rule(Plan, level=Level.PROBLEM)
def types(plan: Plan) -> str | None:
    """Input, accumulator and output types that a kernel takes on this card."""
    p, arch = plan.problem, plan.gpu.arch
    if p.a not in INPUT_TYPES or p.b not in INPUT_TYPES:
        hint = "; f32 data is multiplied as tf32, so name that type" if "f32" in (p.a, p.b) else ""
        return f"no kernel takes {p.a} x {p.b}; inputs are {', '.join(INPUT_TYPES)}{hint}"
    if not any(able_families(p, each) for each in ARCHS):
        if "e2m1" in (p.a, p.b):
            return "kernels take e2m1 only as both inputs, with mx or nv scales; give --dtype mxfp4 or nvfp4"
        sums = sorted({i.acc for i in instructions("sm_90a") if (i.a, i.b) == (p.a, p.b)})
        if not sums:
            return (
                f"no instruction multiplies {p.a} by {p.b}; only e4m3 and e5m2, s8 and u8, or s4 and u4 mix"
            )
        return f"no instruction accumulates {p.a} in {p.acc}; the accumulator is {' or '.join(sums)}"
    if p.scale_format and not able_families(p, arch):
        lack = "has no" if arch_version(arch) < 100 else "no kernel for that takes"
        return f"{plan.gpu.name} is {arch}, and {lack} {p.a} with {p.scales} scales; these cards do: {cards_with(p)}"
    if not able_families(p, arch) and instructions(arch):
        return f"{plan.gpu.name} is {arch}, and {p.a} needs sm_89 or later: {cards_with(p)}"
    if (
        p.scale_format
        and p.scale_layout == "row"
        and (each := ceil_div(p.k, p.scale_format.size)) % ATOM_SCALES
    ):
        return (
            f"a row has {each} {p.scales} scales, and untiled ones are copied {ATOM_SCALES} at a time; pad K"
        )
    if p.out not in (outputs := output_types(p.acc) + (() if p.acc == "f64" else FP8)):
        return f"no kernel writes {p.out} from sums in {p.acc}; outputs are {', '.join(outputs)}"
    if p.out in FP8 and arch_version(arch) < 89:
        return f"{plan.gpu.name} is {arch}, and an {p.out} output needs sm_89 or later"
    return None


@rule(Plan, level=Level.PROBLEM)
def stride_size(plan: Plan) -> str | None:
    """Rows at most 2 GiB apart."""
    strides = {"A": plan.source("a").stride_bytes, "B": plan.source("b").stride_bytes}
    for tensor, name in zip("abc", ("A", "B", "the output"), strict=True):
        if (stride := max(plan.problem.tensor(tensor).stride_bytes, strides.get(name, 0))) > MAX_STRIDE_BYTES:
            return f"the rows of {name} are {stride} B apart; the limit is {MAX_STRIDE_BYTES} B"
    return None


@rule(Plan, level=Level.PROBLEM)
def device_memory(plan: Plan) -> str | None:
    """Room on the card for the matrices and their packed copies."""
    packed = sum(source.nbytes for source in plan.repacked)
    needed = plan.problem.total_bytes + packed
    if needed <= plan.gpu.memory_bytes:
        return None
    copies = " with their packed copies" if packed else ""
    return f"the matrices take {needed} B{copies}; {plan.gpu.name} has {plan.gpu.memory_bytes} B"


RULES = rules_in(globals())
