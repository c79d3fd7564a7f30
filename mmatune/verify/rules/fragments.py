"""Rules for the kernels whose warps hold fragments, whatever their pipeline."""

from mmatune.isa.gpus import MAX_THREADS
from mmatune.plan import FragmentPlan
from mmatune.verify.rules.rule import rule, rules_in

_MOST_INSTRUCTIONS = 2048  # in the loop's body; ptxas takes many seconds over more


@rule(FragmentPlan, "instr", "warps", "tile_mn")
def register_budget(plan: FragmentPlan) -> str | None:
    """Accumulators and fragments that fit a thread's registers."""
    held, fragments, limit = plan.accumulator_registers, plan.fragment_registers, plan.registers.consumer
    needed = plan.registers_needed
    if needed <= limit or plan.threads > MAX_THREADS:
        return None
    totals = ", promotion's included" if plan.total_registers else ""
    return (
        f"a thread needs {needed} registers ({held} accumulators{totals}, and {fragments} for two slices of "
        f"A and B); with {plan.threads * plan.config.ctas_per_sm} threads on an SM it has at most {limit}"
    )


@rule(FragmentPlan, "instr", "warps", "tile_mn", "tile_k")
def body_size(plan: FragmentPlan) -> str | None:
    """At most 2048 instructions in the loop's body."""
    count = plan.repeats[0] * plan.repeats[1] * plan.slices * plan.config.unroll
    if count <= _MOST_INSTRUCTIONS:
        return None
    return f"the loop's body would hold {count} {plan.config.family} instructions; the limit is {_MOST_INSTRUCTIONS}"


RULES = rules_in(globals())
