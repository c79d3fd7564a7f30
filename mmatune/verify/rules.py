"""Legality rules, checked before any code is made.

A rule says what cannot work, with the numbers; guesses about what is slow belong to the cost model.
Its name is stable, so that results can be grouped by it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from mmatune.isa.gpus import MAX_THREADS
from mmatune.isa.instructions import WARPGROUP, WARPGROUP_WARPS, shapes
from mmatune.isa.smem import TMA_ALIGNMENT
from mmatune.isa.types import TYPES
from mmatune.plan import Plan
from mmatune.records import Rejection

INPUT_TYPES = ("f16", "bf16", "e4m3", "e5m2")
OUTPUT_TYPES = ("f16", "bf16", "f32")
MAX_STAGES = 32
MAX_PROMOTE_K = 8192  # the emulator's check has to span two promotions

# ptxas keeps wgmma's accumulators out of R0 to R23, and reserves two more registers.
_BESIDE_WGMMA = 26
# A promotion's totals may use the low registers, all but those for addresses and counters.
_BESIDE_TOTALS = 16


@dataclass(frozen=True)
class Rule:
    """`reads` names the knobs that the verdict depends on, with the tile as `tile_mn` and `tile_k`.

    The search uses it to drop a config that is only partly chosen.
    """

    name: str
    reads: frozenset[str]
    broken: Callable[[Plan], str | None]


RULES: list[Rule] = []


def check(plan: Plan, rules: Iterable[Rule] = RULES) -> list[Rejection]:
    return [Rejection(rule.name, detail) for rule in rules if (detail := rule.broken(plan))]


def _rule(*reads: str) -> Callable[[Callable[[Plan], str | None]], Rule]:
    def register(broken: Callable[[Plan], str | None]) -> Rule:
        RULES.append(Rule(broken.__name__, frozenset(reads), broken))
        return RULES[-1]

    return register


def _joined(extents: Iterable[int]) -> str:
    return "x".join(map(str, extents))


@_rule()
def architecture(plan: Plan) -> str | None:
    if plan.gpu.arch == "sm_90a":
        return None
    return f"{plan.gpu.name} is {plan.gpu.arch}; kernels are generated only for sm_90a (h100, h200)"


@_rule()
def types(plan: Plan) -> str | None:
    p = plan.problem
    if p.a not in INPUT_TYPES or p.b not in INPUT_TYPES:
        return f"no kernel takes {p.a} x {p.b}; inputs are {', '.join(INPUT_TYPES)}"
    if not shapes("sm_90a", "wgmma", p.a, p.b, "f32"):
        return f"no instruction multiplies {p.a} by {p.b}; only e4m3 and e5m2 mix"
    if p.acc != "f32":
        return f"no kernel accumulates in {p.acc}; the accumulator is f32"
    if p.out not in OUTPUT_TYPES:
        return f"no kernel writes {p.out}; outputs are {', '.join(OUTPUT_TYPES)}"
    return None


@_rule()
def operand_layout(plan: Plan) -> str | None:
    p = plan.problem
    if plan.input_size == 2 or (p.a_layout, p.b_layout) == ("row", "col"):
        return None
    return f"wgmma transposes only 16-bit types; {p.a} needs K contiguous, with A row and B col"


@_rule()
def tma_stride(plan: Plan) -> str | None:
    p = plan.problem
    contiguous = {
        "a": "K" if p.a_layout == "row" else "M",
        "b": "N" if p.b_layout == "row" else "K",
        "c": "N",
    }
    for tensor, name in contiguous.items():
        extent, size = p.stored_shape(tensor)[1], TYPES[p.dtype(tensor)].size
        if extent * size % TMA_ALIGNMENT:
            unit = TMA_ALIGNMENT // size
            return (
                f"{name} = {extent} gives {tensor.upper()} a stride of {extent * size} B, and TMA needs a "
                f"multiple of {TMA_ALIGNMENT} B; pad {name} to {extent + -extent % unit}"
            )
    return None


@_rule()
def device_memory(plan: Plan) -> str | None:
    needed = sum(plan.problem.nbytes(tensor) for tensor in "abc")
    if needed <= plan.gpu.memory_bytes:
        return None
    return f"A, B and C take {needed} B; {plan.gpu.name} has {plan.gpu.memory_bytes} B"


@_rule("family")
def family(plan: Plan) -> str | None:
    if plan.config.family == "wgmma":
        return None
    return f"no kernel is generated for {plan.config.family}; the family is wgmma"


@_rule("instr")
def instruction(plan: Plan) -> str | None:
    p = plan.problem
    legal = shapes("sm_90a", "wgmma", p.a, p.b, p.acc)
    if plan.config.instr in legal or not legal:  # with none, it is the types that are at fault
        return None
    m, _, k = legal[0]
    return (
        f"wgmma has no {_joined(plan.config.instr)} for {p.a}; M is {m}, K is {k}, "
        f"and N runs from {legal[0][1]} to {legal[-1][1]} in steps of 8"
    )


@_rule("warps")
def warpgroups(plan: Plan) -> str | None:
    along_m = plan.config.warps[0]
    if along_m % WARPGROUP_WARPS == 0:
        return None
    return f"a wgmma takes {WARPGROUP_WARPS} warps along M, and {along_m} is no multiple of that"


@_rule("warps")
def threads(plan: Plan) -> str | None:
    if plan.threads <= MAX_THREADS:
        return None
    return f"these warps and the producer's make {plan.threads} threads; a CTA holds {MAX_THREADS}"


@_rule("instr", "warps", "tile_mn")
def tile_divisibility(plan: Plan) -> str | None:
    for name, tile, instr, groups in zip(
        "MN", plan.config.tile, plan.config.instr, plan.warpgroups, strict=False
    ):
        if tile % (instr * groups):
            return (
                f"tile {name} = {tile} is no multiple of {instr * groups}: "
                f"the instruction's {instr} times {groups} warpgroup(s) along {name}"
            )
    return None


@_rule("instr", "tile_k")
def tile_depth(plan: Plan) -> str | None:
    tile_k, instr_k = plan.config.tile[2], plan.config.instr[2]
    return f"tile K = {tile_k} is no multiple of the instruction's {instr_k}" if tile_k % instr_k else None


@_rule("instr", "tile_k", "promote_k")
def promotion(plan: Plan) -> str | None:
    promote_k, tile_k, instr_k = plan.config.promote_k, plan.config.tile[2], plan.config.instr[2]
    if promote_k is None:
        return None
    if promote_k % instr_k:
        return f"promote_k = {promote_k} is no multiple of the instruction's K, {instr_k}"
    if promote_k % tile_k and tile_k % promote_k:
        return f"promote_k = {promote_k} neither divides tile K = {tile_k} nor is a multiple of it"
    return (
        f"promote_k = {promote_k} is over the limit of {MAX_PROMOTE_K}" if promote_k > MAX_PROMOTE_K else None
    )


@_rule("instr", "tile_k", "swizzle")
def swizzle_width(plan: Plan) -> str | None:
    for name, operand, instr in (("A", plan.a, plan.config.instr[0]), ("B", plan.b, plan.config.instr[1])):
        what, extent = ("tile K", operand.depth) if operand.k_major else ("the instruction's width", instr)
        if extent * operand.size % operand.width:
            return (
                f"{name}'s contiguous extent, {what} = {extent}, is {extent * operand.size} B: "
                f"no multiple of the {operand.width} B that this swizzle spans"
            )
    return None


@_rule("instr", "warps")
def entry_registers(plan: Plan) -> str | None:
    needed = plan.config.instr[1] // 2 + _BESIDE_WGMMA
    if needed <= plan.registers.entry or plan.threads > MAX_THREADS:
        return None
    return (
        f"one n{plan.config.instr[1]} wgmma needs {needed} registers, and ptxas holds it to the "
        f"{plan.registers.entry} that each of {plan.threads} threads has before setmaxnreg"
    )


@_rule("warps", "tile_mn", "promote_k")
def register_budget(plan: Plan) -> str | None:
    registers, held = plan.registers, plan.accumulator_registers
    needed = max(plan.part[0] * plan.part[1] // WARPGROUP + _BESIDE_WGMMA, held + _BESIDE_TOTALS)
    if needed <= registers.consumer or plan.threads > MAX_THREADS:
        return None
    doubled = "" if plan.config.promote_k is None else ", promotion's included"
    limit = f"a thread has at most {registers.consumer}"
    if registers.moved:
        limit = (
            f"setmaxnreg's pool of {registers.entry * (plan.consumers + 1)} leaves {registers.consumer} for "
            f"each of {plan.consumers} consumers, and asking for more would hang"
        )
    return f"a thread needs {needed} registers ({held} accumulators{doubled}); {limit}"


@_rule("stages")
def ring_depth(plan: Plan) -> str | None:
    if 2 <= plan.config.stages <= MAX_STAGES:
        return None
    return (
        f"stages = {plan.config.stages}; it runs from 2 (a consumer holds one stage while it waits "
        f"for the next) to {MAX_STAGES}"
    )


@_rule("warps", "tile_mn", "tile_k", "stages")
def shared_memory(plan: Plan) -> str | None:
    if plan.config.stages <= plan.most_stages:
        return None
    return (
        f"{plan.config.stages} stages of {plan.stage_bytes} B, their barriers and the output buffers need "
        f"{plan.ring_bytes + plan.least_staging_bytes} B; {plan.gpu.name} allows {plan.gpu.smem_per_block} B"
    )
