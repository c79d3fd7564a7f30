"""A complete sub-grid of the space. A search can be replayed only where every point has a time."""

from collections.abc import Sequence
from typing import Any

from mmatune.isa.gpus import Gpu
from mmatune.isa.types import FP8
from mmatune.plan import Plan
from mmatune.problem import Problem
from mmatune.search.axes import all_axes, kinds
from mmatune.search.families import SEARCHES
from mmatune.search.space import Space
from mmatune.verify.rules import able_families

_SKINNY = 128


def sub_space(problem: Problem, gpu: Gpu) -> Space:
    """A few values of the axes that matter most for the shape, and the usual one of the others.

    The family is the best that the card has for the types, with its deepest instruction.
    """
    small = min(problem.m, problem.n) <= _SKINNY or problem.m * problem.n <= gpu.sm_count * 64 * 64
    kind = kinds(problem, gpu.arch, able_families(problem, gpu.arch)[0])[0]
    axes = {axis.name: axis for axis in all_axes(problem, {}, gpu, kind)}
    values: dict[str, Sequence[Any]] = {name: [axis.usual] for name, axis in axes.items()}
    values |= SEARCHES[kind.family](problem, gpu, kind).landscape(small=small)
    if problem.a in FP8 and problem.scales != "block":
        values["promote_k"] = [128, 512]
    if small:
        values["split_k"] = [splits for splits in (1, 2, 8) if splits in axes["split_k"].values]
    else:
        values["stream_k"] = [False, True]
    return Space(problem, gpu, {}, values)


def sub_grid(problem: Problem, gpu: Gpu) -> list[Plan]:
    """Every legal config of the sub-space: a few hundred."""
    space = sub_space(problem, gpu)
    return [space.plan(config) for config in dict.fromkeys(space.walk([axis.name for axis in space.axes]))]
