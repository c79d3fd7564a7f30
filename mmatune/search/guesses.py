"""The cost model's best guesses: where a search starts."""

from collections.abc import Callable
from functools import cache

from mmatune.config import Config
from mmatune.search.space import GEOMETRY, Space

_CLIMBS = 24


def best_guesses(space: Space, cost: Callable[[Config], float]) -> list[Config]:
    """Legal configs, cheapest first, each the best that was found for its instruction, warps and tile.

    Every geometry is tried with the usual values of the other knobs. The best then climb, so that a
    tile is not passed over for wanting another depth or promotion interval.
    """
    cost = cache(cost)
    ranked = sorted(space.walk(GEOMETRY), key=cost)
    climbed = [_climb(space, config, cost) for config in ranked[:_CLIMBS]]
    return sorted(climbed + ranked[_CLIMBS:], key=cost)


def _climb(space: Space, config: Config, cost: Callable[[Config], float]) -> Config:
    axes = [axis.name for axis in space.axes if axis.name not in GEOMETRY]
    while cost(best := min(space.neighbours(config, axes), key=cost, default=config)) < cost(config):
        config = best
    return config
