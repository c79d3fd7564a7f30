"""Rules for the kernels that TMA feeds, whatever their family."""

from mmatune.arithmetic import joined
from mmatune.isa.gpus import MAX_CLUSTER, MAX_THREADS
from mmatune.isa.smem import ATOM_ROWS
from mmatune.plan import TmaPlan
from mmatune.verify.rules.rule import Level, rule, rules_in


@rule(TmaPlan, "warps", level=Level.INSTRUCTION)
def threads(plan: TmaPlan) -> str | None:
    """At most 1024 threads, the producer's included."""
    if plan.threads <= MAX_THREADS:
        return None
    return f"these warps and the producer's make {plan.threads} threads; a CTA holds {MAX_THREADS}"


@rule(TmaPlan, "instr", "tile_k", "swizzle", "swap")
def swizzle_width(plan: TmaPlan) -> str | None:
    """Each input's contiguous extent in whole swizzle widths."""
    for name, operand, width in zip("AB", (plan.a, plan.b), plan.widths, strict=True):
        what, extent = ("tile K", operand.depth) if operand.k_major else ("the instruction's width", width)
        if extent * operand.size % operand.width:
            return (
                f"{name}'s contiguous extent, {what} = {extent}, is {extent * operand.size} B: "
                f"no multiple of the {operand.width} B that this swizzle spans"
            )
    return None


@rule(TmaPlan, "swap")
def gathered_operand(plan: TmaPlan) -> str | None:
    """With a gather, no cluster along the problem's N."""
    if not plan.problem.gather or plan.config.cluster[plan.n_axis] == 1:
        return None
    return f"the CTAs of a {joined(plan.config.cluster)} cluster would share A, and gathered rows cannot be multicast"


@rule(TmaPlan)
def cluster_size(plan: TmaPlan) -> str | None:
    """At most 8 CTAs in a cluster, splits included."""
    if plan.cluster_size <= MAX_CLUSTER:
        return None
    splits = f" times {plan.cluster_splits} splits" if plan.cluster_splits > 1 else ""
    return f"{joined(plan.config.cluster)}{splits} is a cluster of {plan.cluster_size}; the limit is {MAX_CLUSTER}"


@rule(TmaPlan, "tile_mn", "tile_k", "swap")
def multicast_share(plan: TmaPlan) -> str | None:
    """Each CTA's part of a multicast box in whole 8-row swizzle atoms."""
    for name, operand in (("A", plan.a), ("B", plan.b)):
        if operand.senders > 1 and operand.strided % (operand.senders * ATOM_ROWS):
            return (
                f"{operand.senders} CTAs cannot share out the {operand.strided} rows of {name}'s box "
                f"in whole swizzle atoms of {ATOM_ROWS}"
            )
    return None


@rule(TmaPlan, "warps", "tile_mn", "tile_k", level=Level.MEMORY)
def shared_memory(plan: TmaPlan) -> str | None:
    """Room for the ring with its scales, or for a cluster's partial sums if they take more, and for one output
    buffer for each consumer.
    """
    stages = plan.config.stages
    if stages <= plan.most_stages:
        return None
    beside = " and scales" if plan.scales else ""
    beside += f", {plan.partials_bytes} B of partial sums in their place," if plan.partials_bytes else ""
    each = " for each of two CTAs" if plan.config.ctas_per_sm > 1 else ""
    return (
        f"{stages} stages of {plan.stage_bytes} B, their barriers{beside} and the output buffers need "
        f"{plan.least_shared_bytes(stages)} B; {plan.gpu.name} allows {plan.shared_limit} B{each}"
    )


@rule(TmaPlan, "tile_k")
def scale_atoms(plan: TmaPlan) -> str | None:
    """With mx or nv scales, a tile K of whole atoms, which have four scales."""
    scale_format, tile_k = plan.problem.scale_format, plan.config.tile[2]
    if not scale_format or tile_k % (depth := scale_format.atom_k) == 0:
        return None
    return (
        f"an atom of {scale_format.name} scales covers {depth} of K, which does not divide tile K = {tile_k}"
    )


RULES = rules_in(globals())
