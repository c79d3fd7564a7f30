"""The cost model's best guesses: where a search starts."""

from collections.abc import Callable, Iterator
from functools import cache

from mmatune.config import Config
from mmatune.search.axes import GEOMETRY
from mmatune.search.space import Point, Space

Cost = Callable[[Config], float]

_SHORTLIST = 300
_CLIMBS = 16


def best_guesses(space: Space, cost: Cost) -> list[Config]:
    """Legal configs, cheapest first, each the best that was found for its instruction, warps and tile.

    Every geometry is tried in its plainest form, split if it leaves SMs idle. The better ones then try
    the techniques that change which tile is best, and the best of those climb along every other axis.
    """
    cost = cache(cost)
    plain = [_best(space, config, _splits(space, config), cost) for config in space.walk(GEOMETRY | {"swap"})]
    plain.sort(key=cost)
    dressed = sorted((_dress(space, config, cost) for config in plain[:_SHORTLIST]), key=cost)
    climbed = [_climb(space, config, cost) for config in dressed[:_CLIMBS]]
    return sorted(climbed + dressed[_CLIMBS:] + plain[_SHORTLIST:], key=cost)


def _best(space: Space, config: Config, changes: list[Point], cost: Cost) -> Config:
    if not changes:
        return config
    point = space.point(config)
    return min([config, *filter(None, (space.legal(point | dict(change)) for change in changes))], key=cost)


def _splits(space: Space, config: Config) -> list[Point]:
    """The most splits that still make one wave, each way of adding them."""
    plan = space.plan(config)
    values = next((axis.values for axis in space.axes if axis.name == "split_k"), ())
    fitting = [splits for splits in values if 1 < splits <= plan.resident_clusters // plan.units]
    in_cluster = [splits for splits in fitting if splits <= 8]
    return [{"split_k": s} for s in fitting[-1:]] + [
        {"split_k": s, "reduce": "cluster"} for s in in_cluster[-1:]
    ]


def _dress(space: Space, config: Config, cost: Cost) -> Config:
    for changes in _techniques(space):
        config = _best(space, config, changes, cost)
    return config


def _techniques(space: Space) -> Iterator[list[Point]]:
    yield [{"cluster": (2, 1)}, {"cluster": (1, 2)}]
    yield [{"schedule": "pingpong"}, {"stream_k": True}]
    yield [{"a_rows": rows} for axis in space.axes if axis.name == "a_rows" for rows in axis.values[:-1][:1]]


def _climb(space: Space, config: Config, cost: Cost) -> Config:
    """One axis at a time, keeping each gain, until a whole round brings none."""
    axes = [axis.name for axis in space.axes if axis.name not in GEOMETRY | {"swap"}]
    start = None
    while config != start:
        start = config
        for axis in axes:
            config = min([config, *space.neighbours(config, [axis])], key=cost)
    return config
