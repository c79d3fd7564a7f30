"""A complete sub-grid of the space. A search can be replayed only where every point has a time."""

from mmatune.isa.gpus import Gpu
from mmatune.isa.types import TYPES
from mmatune.plan import Plan
from mmatune.problem import Problem
from mmatune.search.axes import all_axes
from mmatune.search.space import Space

_SKINNY = 128


def sub_space(problem: Problem, gpu: Gpu) -> Space:
    """A few values of the axes that matter most for the shape, and the usual one of the others."""
    small = min(problem.m, problem.n) <= _SKINNY or problem.m * problem.n <= gpu.sm_count * 64 * 64
    axes = {axis.name: axis for axis in all_axes(problem, {})}
    values = {name: [axis.usual] for name, axis in axes.items()} | {
        "warps": [(4, 1), (8, 1)],
        "repeats_m": [1, 2],
        "promote_k": [None] if TYPES[problem.a].size == 2 else [128, 512],
        "spare_stages": [0, 2],
    }
    if small:
        values |= {
            "swap": [False, True],
            "instr_n": [16, 32, 64, 128],
            "split_k": [splits for splits in (1, 2, 8) if splits in axes["split_k"].values],
            "reduce": ["workspace", "cluster"],
        }
    else:
        values |= {
            "instr_n": [64, 128, 176, 208, 256],
            "schedule": ["cooperative", "pingpong"],
            "cluster": [(1, 1), (2, 1), (1, 2)],
            "stream_k": [False, True],
        }
    return Space(problem, gpu, {}, values)


def sub_grid(problem: Problem, gpu: Gpu) -> list[Plan]:
    """Every legal config of the sub-space: a few hundred."""
    space = sub_space(problem, gpu)
    return [space.plan(config) for config in dict.fromkeys(space.walk([axis.name for axis in space.axes]))]
