"""Legality rules, checked before any code is made.

A rule says what cannot work, with the numbers; guesses about what is slow belong to the cost model.
Its name is stable, so that results can be grouped by it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from mmatune.isa.gpus import MAX_CLUSTER, MAX_THREADS
from mmatune.isa.instructions import WARPGROUP_WARPS, WGMMA_M, shapes
from mmatune.isa.smem import ATOM_ROWS, TMA_ALIGNMENT
from mmatune.isa.types import TYPES
from mmatune.plan import Plan
from mmatune.plan.order import FRAGMENT_REGISTERS
from mmatune.records import Rejection

INPUT_TYPES = ("f16", "bf16", "e4m3", "e5m2")
OUTPUT_TYPES = ("f16", "bf16", "f32")
MAX_STAGES = 32
MAX_SPLIT_K = 64
MAX_WORKSPACE_BYTES = 2**28
MAX_PROMOTE_K = 8192  # the emulator's check has to span two promotions
_MAX_SLICES = 64  # instructions along a tile's K

# ptxas keeps wgmma's accumulators out of R0 to R23, and reserves two more registers.
_BESIDE_WGMMA = 26
# A promotion's totals may use the low registers, all but those for addresses and counters.
_BESIDE_TOTALS = 16


@dataclass(frozen=True)
class Rule:
    """`reads` names the knobs that must be chosen before the rule can speak, the tile as `tile_mn` and `tile_k`.

    The search uses it to drop a config that is only partly chosen. A knob with a default need not be
    named: the rules are asked again when it leaves it. `search.nearest.with_implied` knows the few that help.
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


def _has_loop(plan: Plan) -> bool:
    """Whether the knobs are sound enough to order a main loop from. If not, other rules say why."""
    c = plan.config
    depths = (c.tile[2], c.promote_k or 0, c.commit_k or 0)
    small = 0 < plan.repeats[0] * plan.repeats[1] <= 64 and c.tile[2] // c.instr[2] <= _MAX_SLICES
    return small and not any(depth % c.instr[2] for depth in depths)


def least_stages(plan: Plan) -> int:
    config = plan.config
    if config.in_flight < 2 and config.release == "early" and config.a_from == "shared":
        return 2  # the usual case, which the search meets too often to order a loop for
    return max(plan.loop.stages_held, 2) if _has_loop(plan) else 2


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
    if tile_k % instr_k:
        return f"tile K = {tile_k} is no multiple of the instruction's {instr_k}"
    deepest = _MAX_SLICES * instr_k
    return f"tile K = {tile_k} is over the limit of {deepest}" if tile_k > deepest else None


@_rule("instr", "tile_k", "promote_k", "unroll")
def promotion(plan: Plan) -> str | None:
    promote_k, body_k, instr_k = plan.config.promote_k, plan.body_k, plan.config.instr[2]
    if promote_k is None:
        return None
    if promote_k % instr_k:
        return f"promote_k = {promote_k} is no multiple of the instruction's K, {instr_k}"
    if promote_k % body_k and body_k % promote_k:
        return f"promote_k = {promote_k} neither divides nor is a multiple of {body_k}, tile K times unroll"
    return (
        f"promote_k = {promote_k} is over the limit of {MAX_PROMOTE_K}" if promote_k > MAX_PROMOTE_K else None
    )


@_rule("instr", "tile_k", "swizzle", "swap")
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
    needed = plan.config.instr[1] // 2 + _BESIDE_WGMMA + FRAGMENT_REGISTERS * (plan.config.a_from != "shared")
    if needed <= plan.registers.entry or plan.threads > MAX_THREADS:
        return None
    return (
        f"one n{plan.config.instr[1]} wgmma needs {needed} registers, and ptxas holds it to the "
        f"{plan.registers.entry} that each of {plan.threads} threads has before setmaxnreg"
    )


@_rule("instr", "warps", "tile_mn")
def register_budget(plan: Plan) -> str | None:
    registers, held = plan.registers, plan.accumulator_registers
    totals = 0 if plan.config.promote_k is None else plan.part_registers
    fragments = plan.loop.fragment_registers if plan.config.a_from != "shared" and _has_loop(plan) else 0
    needed = fragments + max(held - totals + _BESIDE_WGMMA, held + _BESIDE_TOTALS)
    if needed <= registers.consumer or plan.threads > MAX_THREADS:
        return None
    doubled = ", promotion's included" * bool(totals) + f", and {fragments} for A" * bool(fragments)
    limit = f"a thread has at most {registers.consumer}"
    if registers.moved:
        limit = (
            f"setmaxnreg's pool of {registers.entry * (plan.consumers + 1)} leaves {registers.consumer} for "
            f"each of {plan.consumers} consumers, and asking for more would hang"
        )
    return f"a thread needs {needed} registers ({held} accumulators{doubled}); {limit}"


@_rule("instr", "tile_k")
def commit_depth(plan: Plan) -> str | None:
    commit_k, tile_k, instr_k = plan.config.commit_k, plan.config.tile[2], plan.config.instr[2]
    if commit_k is None or not (commit_k % instr_k or tile_k % commit_k):
        return None
    return f"commit_k = {commit_k} must be a multiple of the instruction's K, {instr_k}, and divide {tile_k}"


@_rule("instr", "warps", "tile_mn")
def overlap_halves(plan: Plan) -> str | None:
    if plan.config.overlap != "halves" or plan.repeats != (1, 1):
        return None
    return f"overlap = halves needs two instructions across a warpgroup's {_joined(plan.part)}, and one covers it"


@_rule("tile_k", "promote_k", "unroll")
def overlap_depth(plan: Plan) -> str | None:
    overlap, promote_k = plan.config.overlap, plan.config.promote_k
    least = 2 if overlap == "double" else 1
    if overlap == "none" or (promote_k is not None and least * promote_k <= plan.body_k):
        return None
    return f"overlap = {overlap} needs {least} promotion(s) in the loop's body, whose K is {plan.body_k}"


@_rule("swap")
def register_operand(plan: Plan) -> str | None:
    if plan.config.a_from == "shared" or plan.a.k_major:
        return None
    return f"fragments are loaded only from an operand whose K is contiguous, and {plan.tensors[0].upper()}'s is not"


@_rule("tile_mn", "swap")
def shrunken_box(plan: Plan) -> str | None:
    rows, tile_m = plan.config.a_rows, plan.config.tile[0]
    if rows is None or (plan.extents[0] <= rows and tile_m == WGMMA_M and plan.a.k_major):
        return None
    return (
        f"a_rows = {rows} needs an output of at most that many rows (it has {plan.extents[0]}), "
        f"a tile M of {WGMMA_M} (it is {tile_m}), and K contiguous"
    )


@_rule()
def cluster_size(plan: Plan) -> str | None:
    if plan.cluster_size <= MAX_CLUSTER:
        return None
    splits = f" times {plan.cluster_splits} splits" * (plan.cluster_splits > 1)
    return f"{_joined(plan.config.cluster)}{splits} is a cluster of {plan.cluster_size}; the limit is {MAX_CLUSTER}"


@_rule("tile_mn", "tile_k", "swap")
def multicast_share(plan: Plan) -> str | None:
    for name, operand in (("A", plan.a), ("B", plan.b)):
        if operand.senders > 1 and operand.strided % (operand.senders * ATOM_ROWS):
            return (
                f"{operand.senders} CTAs cannot share out the {operand.strided} rows of {name}'s box "
                f"in whole swizzle atoms of {ATOM_ROWS}"
            )
    return None


@_rule()
def splitting(plan: Plan) -> str | None:
    splits = plan.config.split_k
    if plan.config.stream_k and splits > 1:
        return f"stream_k divides K itself, so split_k must be 1, not {splits}"
    return f"split_k = {splits} is over the limit of {MAX_SPLIT_K}" if splits > MAX_SPLIT_K else None


@_rule("warps", "tile_mn", "swap")
def workspace_size(plan: Plan) -> str | None:
    if not plan.uses_workspace or plan.cluster_size > MAX_CLUSTER:
        return None
    needed = plan.workspace_bytes(plan.resident_clusters)
    if needed <= MAX_WORKSPACE_BYTES:
        return None
    return f"the partial sums take a workspace of {needed} B; the limit is {MAX_WORKSPACE_BYTES} B"


@_rule("stages")
def ring_depth(plan: Plan) -> str | None:
    stages, least = plan.config.stages, least_stages(plan)
    if least <= stages <= MAX_STAGES:
        return None
    return f"stages = {stages}; it runs from {least}, which a consumer may hold at once, to {MAX_STAGES}"


@_rule("warps", "tile_mn", "tile_k")
def shared_memory(plan: Plan) -> str | None:
    stages = plan.config.stages
    if stages <= plan.most_stages:
        return None
    partials = f", {plan.partials_bytes} B of partial sums" * bool(plan.partials_bytes)
    each = " for each of two CTAs" * (plan.config.ctas_per_sm > 1)
    return (
        f"{stages} stages of {plan.stage_bytes} B, their barriers{partials} and the output buffers need "
        f"{plan.least_shared_bytes(stages)} B; {plan.gpu.name} allows {plan.shared_limit} B{each}"
    )
