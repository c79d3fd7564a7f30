"""A complete sub-grid of the space. A search can be replayed only where every point has a time."""

from mmatune.isa.gpus import Gpu
from mmatune.isa.types import TYPES
from mmatune.plan import Plan
from mmatune.problem import Problem
from mmatune.search.space import Space


def sub_grid(problem: Problem, gpu: Gpu) -> list[Plan]:
    """Every legal config on a few values of each axis: a few hundred."""
    size = TYPES[problem.a].size
    space = Space(
        problem,
        gpu,
        {},
        {
            "warps": [(4, 1), (8, 1), (4, 2)],
            "instr_n": [32, 64, 96, 128, 176, 208, 256],
            "repeats_m": [1, 2],
            "repeats_n": [1],
            "promote_k": [None] if size == 2 else [128, 512],
            "tile_k": [64 // size, 128 // size, 256 // size],
            "swizzle": [64, 128],
            "spare_stages": [0, 2],
        },
    )
    return [space.plan(config) for config in space.walk([axis.name for axis in space.axes])]
