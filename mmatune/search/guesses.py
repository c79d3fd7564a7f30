"""The cost model's best guesses: where a search starts."""

from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile

from mmatune.config import DEFAULTS, Config
from mmatune.search.axes import GEOMETRY
from mmatune.search.space import Point, Space

Cost = Callable[[Config], float]

_SHORTLIST = 300
_CLIMBS = 16
_OPENING = 6
_WORTH_A_TRIAL = 1.3  # times the best prediction: the model knows little of what sets techniques apart

_TECHNIQUES: tuple[Callable[[Config], bool], ...] = (
    lambda c: c.split_k > 1 and c.reduce == "workspace",
    lambda c: c.split_k > 1 and c.reduce == "cluster",
    lambda c: c.stream_k,
    lambda c: c.schedule == "pingpong",
    lambda c: c.ctas_per_sm > 1,
    lambda c: c.swap,
    lambda c: c.cluster != (1, 1),
    lambda c: all(getattr(c, knob) == default for knob, default in DEFAULTS.items()),
)


def best_guesses(space: Space, predict: Cost) -> list[Config]:
    """Legal configs, cheapest first: the best found for each instruction, warps and tile, and for each technique.

    Every geometry is tried in its plainest form, split if it leaves SMs idle. The better ones then try
    the techniques that change which tile is best, and the best of those climb along every other axis.
    """
    costs: dict[Config, float] = {}

    def cost(config: Config) -> float:
        if config not in costs:
            costs[config] = predict(config)
        return costs[config]

    # On a square output, swapping only mirrors another guess.
    vary = GEOMETRY if space.problem.m == space.problem.n else GEOMETRY | {"swap"}
    plain = sorted(
        (_best(space, config, _splits(space, config), cost) for config in space.walk(vary)), key=cost
    )
    dressed = sorted((_dress(space, config, cost) for config in plain[:_SHORTLIST]), key=cost)
    climbed = [_climb(space, config, cost) for config in dressed[:_CLIMBS]]
    guesses = climbed + dressed[_CLIMBS:] + plain[_SHORTLIST:] + _champions(sorted(costs, key=cost))
    return sorted(dict.fromkeys(guesses), key=cost)


def opening(guesses: Sequence[Config], cost: Cost) -> list[Config]:
    """The guesses to try before any result is consulted: the best few, and the best of each technique."""
    close = list(takewhile(lambda config: cost(config) <= _WORTH_A_TRIAL * cost(guesses[0]), guesses))
    return list(dict.fromkeys([*guesses[:_OPENING], *_champions(close)]))


def _champions(ranked: Sequence[Config]) -> list[Config]:
    return [config for uses in _TECHNIQUES if (config := next(filter(uses, ranked), None))]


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
    for changes in _changes(space):
        config = _best(space, config, changes, cost)
    return config


def _changes(space: Space) -> Iterator[list[Point]]:
    yield [{"cluster": (2, 1)}, {"cluster": (1, 2)}]
    yield [{"schedule": "pingpong"}, {"stream_k": True}, {"ctas_per_sm": 2}]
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
