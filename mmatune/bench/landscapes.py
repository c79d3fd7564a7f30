"""A complete sub-grid of the space. A search can be replayed only where every point has a time."""

from typing import Any

from mmatune.isa.gpus import Gpu
from mmatune.isa.types import FP8
from mmatune.plan import Plan
from mmatune.problem import Problem
from mmatune.search.axes import all_axes, kinds
from mmatune.search.space import Space
from mmatune.verify.rules import families

_SKINNY = 128


def sub_space(problem: Problem, gpu: Gpu) -> Space:
    """A few values of the axes that matter most for the shape, and the usual one of the others.

    The family is the best that the card has for the types, with its deepest instruction.
    """
    small = min(problem.m, problem.n) <= _SKINNY or problem.m * problem.n <= gpu.sm_count * 64 * 64
    family = families(problem, gpu.arch)[0]
    axes = {axis.name: axis for axis in all_axes(problem, {}, gpu, kinds(problem, gpu.arch, family)[0])}
    values = {name: [axis.usual] for name, axis in axes.items()}
    values |= (_wgmma_values if family == "wgmma" else _warp_values)(small)
    if problem.a in FP8 and problem.scales != "block":
        values["promote_k"] = [128, 512]
    if small:
        values["split_k"] = [splits for splits in (1, 2, 8) if splits in axes["split_k"].values]
    else:
        values["stream_k"] = [False, True]
    return Space(problem, gpu, {}, values)


def _wgmma_values(small: bool) -> dict[str, list[Any]]:
    values: dict[str, list[Any]] = {"warps": [(4, 1), (8, 1)], "repeats_m": [1, 2], "spare_stages": [0, 2]}
    if small:
        return values | {
            "swap": [False, True],
            "instr_n": [16, 32, 64, 128],
            "reduce": ["workspace", "cluster"],
        }
    return values | {
        "instr_n": [64, 128, 176, 208, 256],
        "schedule": ["cooperative", "pingpong"],
        "cluster": [(1, 1), (2, 1), (1, 2)],
    }


def _warp_values(small: bool) -> dict[str, list[Any]]:
    return {
        "warps": [(1, 4), (2, 2), (1, 8)] if small else [(2, 2), (2, 4), (4, 2)],
        "repeats_m": [1, 2, 4] if small else [2, 3, 4],
        "repeats_n": [2, 4] if small else [4, 6, 8],
        "ctas_per_sm": [1, 2],
        "spare_stages": [0, 1, 2],
    }


def sub_grid(problem: Problem, gpu: Gpu) -> list[Plan]:
    """Every legal config of the sub-space: a few hundred."""
    space = sub_space(problem, gpu)
    return [space.plan(config) for config in dict.fromkeys(space.walk([axis.name for axis in space.axes]))]
