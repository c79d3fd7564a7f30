"""Rules for tcgen05 kernels alone."""

from mmatune.arithmetic import joined
from mmatune.isa.families.tcgen05 import COLUMNS, LANE_QUARTERS
from mmatune.isa.gpus import MAX_THREADS
from mmatune.plan import Tcgen05Plan
from mmatune.verify.rules.rule import Level, rule, rules_in

_BESIDE_SUMS = 24  # registers for addresses and counters
_BESIDE_TOTALS = 16  # ptxas starts one load from tensor memory before it has added the last


@rule(Tcgen05Plan, "warps", level=Level.INSTRUCTION)
def lane_quarters(plan: Tcgen05Plan) -> str | None:
    """Four warps along M, one for each quarter of tensor memory's lanes."""
    if plan.config.warps[0] == LANE_QUARTERS:
        return None
    return f"a warp reads one quarter of tensor memory, so there are 4 along M, not {plan.config.warps[0]}"


@rule(Tcgen05Plan, "instr", "warps", "tile_mn")
def one_instruction(plan: Tcgen05Plan) -> str | None:
    """A tile that is a CTA's share of one instruction, with a multiple of 8 columns for each warp."""
    config = plan.config
    if config.tile[:2] != plan.least_tile:
        return f"a CTA has {joined(plan.least_tile)} of a {joined(config.instr)}, and the tile is {joined(config.tile)}"
    if config.tile[1] % (8 * config.warps[1]):
        return f"{config.warps[1]} warps along N cannot share {config.tile[1]} columns in multiples of 8"
    return None


@rule(Tcgen05Plan, "instr", "tile_mn", "swap")
def pair_loads(plan: Tcgen05Plan) -> str | None:
    """For an instruction of M = 256, all loads by TMA."""
    if plan.instruction_ctas == 1 or not plan.copying_warps:
        return None
    what = "gathered rows" if plan.problem.gather else "these scales"
    return f"{what} arrive on their own CTA's barrier, and only the first CTA of a pair waits for a stage"


@rule(Tcgen05Plan, "instr", "cluster")
def cta_pair(plan: Tcgen05Plan) -> str | None:
    """For an instruction of M = 256, a cluster of whole pairs along M."""
    config = plan.config
    if config.cluster[0] % plan.instruction_ctas == 0:
        return None
    return f"two CTAs along M issue a {joined(config.instr)}, and the cluster is {joined(config.cluster)}"


@rule(Tcgen05Plan, "instr", "warps", "tile_mn")
def register_budget(plan: Tcgen05Plan) -> str | None:
    """A warp's part of the sums within a thread's registers."""
    held, limit = plan.accumulator_registers, plan.registers.entry
    needed = held + _BESIDE_SUMS + (_BESIDE_TOTALS if plan.total_registers else 0)
    if needed <= limit or plan.threads > MAX_THREADS:
        return None
    return (
        f"a thread needs {needed} registers, {held} of them for sums; with "
        f"{plan.threads * plan.config.ctas_per_sm} threads on an SM it has at most {limit}. Use more warps along N"
    )


@rule(Tcgen05Plan)
def launch_control(plan: Tcgen05Plan) -> str | None:
    """Under launch control, no groups and no stream-K."""
    if not plan.takes_over_work or not (plan.problem.groups or plan.config.stream_k):
        return None
    return "launch control takes a cluster for each whole tile, so it serves neither groups nor stream_k"


@rule(Tcgen05Plan, "tile_mn", "tile_k", "accumulators", level=Level.MEMORY)
def tensor_memory(plan: Tcgen05Plan) -> str | None:
    """The accumulators and any scales within tensor memory's 512 columns, for all the CTAs of an SM."""
    config = plan.config
    if plan.allocated_columns <= (most := COLUMNS // config.ctas_per_sm):
        return None
    scales = ", with their scales," if plan.microscales else ""
    return f"{config.accumulators} accumulators{scales} take {plan.used_columns} columns; a CTA has {most}"


RULES = rules_in(globals())
