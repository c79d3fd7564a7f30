"""What a card runs of a checkpoint whose weights and activations both have mx or nv scales.

vLLM tiles a dense layer's scales as it loads them, and quantises activations straight into that layout.
"""

from collections import Counter
from dataclasses import replace

from mmatune.problem import SCALE_FORMATS, parse_problem
from mmatune.problem.microscales import ATOM_SCALES
from mmatune.verify.rules import able_families
from mmatune.verify.rules.problems import cards_with
from mmatune.workload.models.linears import Linear, Model
from mmatune.workload.quantisation.layers import Assignment
from mmatune.workload.quantisation.schemes import Quantisation, Scheme


def on_card(quantisation: Quantisation, arch: str) -> Quantisation:
    groups = (replace(group, scheme=_on_card(group.scheme, arch)) for group in quantisation.groups)
    return replace(quantisation, groups=tuple(groups))


def _on_card(scheme: Scheme, arch: str) -> Scheme:
    if not scheme.dtype or scheme.scales not in SCALE_FORMATS:
        return scheme
    problem = parse_problem("128x128x128", scheme.dtype, scales=scheme.scales)
    if able_families(problem, arch):
        return scheme
    if scheme.dtype == "e2m1":
        return scheme.widened()
    return Scheme(block=scheme.block, refusal=f"its MXFP8 products need another --gpu: {cards_with(problem)}")


def with_grouped_experts(assignment: Assignment, model: Model) -> Assignment:
    """Their scales are in rows, which are copied an atom's width at a time."""
    fitted = dict(assignment)
    for linear in model.linears:
        if linear.part == "experts" and linear.name in assignment:
            fitted[linear.name] = Counter(
                _in_rows(each, linear) for each in assignment[linear.name].elements()
            )
    return fitted


def _in_rows(scheme: Scheme | None, linear: Linear) -> Scheme | None:
    if not scheme or not linear.k % (unit := ATOM_SCALES * scheme.block[1]):
        return scheme
    return scheme.widened(
        f"{linear.name} has K = {linear.k}, and its product in fp4 needs a multiple of {unit}: "
    )
