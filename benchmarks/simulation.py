"""Made-up cards, on which kernels take other times than the cost model says. Nothing here is a measurement.

A card has other constants than the model, and what no constants could give: effects of single knobs and of
pairs, a smooth liking for some tiles, roughness, cliffs, kernels that fail, and noise.
"""

import heapq
import random
from collections.abc import Callable, Sequence
from functools import cache
from math import cos, exp, inf, log2, pi

from msgspec.structs import asdict

from mmatune.config import Config
from mmatune.search.guesses import best_guesses
from mmatune.search.model import Constants, constants_for, predicted_us
from mmatune.search.model.constants import CEILINGS, FLOORS
from mmatune.search.space import Space

# Standard deviations of logarithms
CONSTANTS, STRONG_KNOB, WEAK_KNOB, PAIR, TILE, ROUGHNESS, NOISE = 0.25, 0.025, 0.003, 0.015, 0.03, 0.007, 0.01
STRONG_SHARE, PAIRS, FAILING_SHARE = 0.3, 10, 0.03
CLIFFS, CLIFF_HEIGHTS = 6, (0.1, 0.4)
MILD, HARSH = 0.4, 1.0
SEVERITIES = {"mild": MILD, "harsh": HARSH}

_WAVES = 8  # that make up the liking for tiles
_FAVOURITES = 30  # of the model's guesses, under one of which a cliff is put
_GEOMETRY = ("tile_m", "tile_n", "warps", "stages")
_CHAINS, _STEPS, _HOTTEST, _DESCENTS = 10, 600, 0.02, 5


def _features(config: Config) -> dict[str, object]:
    knobs = asdict(config)
    return dict(zip(("tile_m", "tile_n", "tile_k"), knobs.pop("tile"), strict=True)) | knobs


class SimulatedCard:
    """For one space. The same seed gives the same card, whatever order it is asked in."""

    def __init__(self, space: Space, guesses: Sequence[Config], seed: int, severity: float = HARSH) -> None:
        """`severity` scales every departure from the model but the cliffs, the failures and the noise."""
        self._severity = severity
        self._space, self._seed = space, f"{space.problem} {space.gpu.name} {severity} {seed}"
        self._draw, self.time_us = cache(self._normal), cache(self._time_us)
        rng = random.Random(self._seed)
        self._constants = Constants(
            **{
                name: min(
                    max(value * rng.lognormvariate(0, severity * CONSTANTS), FLOORS.get(name, 0)),
                    CEILINGS.get(name, inf),
                )
                for name, value in constants_for(space.gpu)._asdict().items()
            }
        )
        free = {axis.knob for axis in space.axes if len(axis.values) > 1} - {"instr"}
        # The tile's M and N have an effect of their own.
        names = [name for name in _features(guesses[0]) if name in free or name == "tile_k"]
        self._sizes = {name: STRONG_KNOB if rng.random() < STRONG_SHARE else WEAK_KNOB for name in names}
        self._pairs = [rng.sample([*names, "tile_m"], 2) for _ in range(PAIRS)]
        self._waves = [(rng.gauss(0, 2), rng.gauss(0, 2), rng.uniform(0, 2 * pi)) for _ in range(_WAVES)]
        self._cliffs = []
        for count in range(CLIFFS):
            # The favourites are so alike that more than one cliff among them would all fall on the first guess.
            under = space.sample(rng) if count else rng.choice(guesses[:_FAVOURITES])
            at = _features(under)
            where = {name: at[name] for name in (rng.choice(_GEOMETRY), rng.choice(names))}
            self._cliffs.append((where, rng.uniform(*CLIFF_HEIGHTS)))

    def _normal(self, *key: object) -> float:
        return random.Random(f"{self._seed} {key}").gauss(0, 1)

    def _time_us(self, config: Config) -> float:
        """Without noise. It is infinite for a kernel that fails, as one that spills does."""
        at, draw = _features(config), self._draw
        kernel = config.tile, config.warps, config.unroll, config.promote_k
        if random.Random(f"{self._seed} {kernel}").random() < FAILING_SHARE:
            return inf
        rows, columns = log2(config.tile[0]), log2(config.tile[1])
        error = (
            sum(size * draw(name, at[name]) for name, size in self._sizes.items())
            + PAIR * sum(draw(p, at[p], q, at[q]) for p, q in self._pairs)
            + TILE * (2 / _WAVES) ** 0.5 * sum(cos(u * rows + v * columns + c) for u, v, c in self._waves)
            + ROUGHNESS * draw(config.tile, config.warps, config.stages)
        )
        cliffs = sum(height for where, height in self._cliffs if where.items() <= at.items())
        return predicted_us(self._space.plan(config), self._constants) * exp(self._severity * error + cliffs)

    def timed_us(self, config: Config) -> float:
        """What one trial would find."""
        return self.time_us(config) * exp(NOISE * self._normal("noise", config))


def reference_best(space: Space, time_us: Callable[[Config], float], effort: int = 1) -> tuple[float, int]:
    """The least time that a long search finds, and how many configs it tried. It sees true times, with no noise.

    It anneals from the best of every geometry, as judged by those times, and from random configs. Then it
    descends from the best that it met. No sampler, and no prediction, has a part in it.
    """
    rng, times = random.Random(0), {}

    def timed(config: Config) -> float:
        return times.setdefault(config, time_us(config))

    tiles = {(c.tile[:2], c.warps): c for c in reversed(best_guesses(space, timed))}
    chains = _CHAINS * effort
    starts = [*heapq.nsmallest(chains - chains // 5, tiles.values(), key=timed)]
    for config in (*starts, *(space.sample(rng) for _ in range(chains // 5))):
        for step in range(_STEPS, 0, -1):
            other = _mutant(space, config, rng)
            if timed(other) <= timed(config) * exp(_HOTTEST * step / _STEPS * rng.expovariate(1)):
                config = other
    for config in heapq.nsmallest(_DESCENTS * effort, times, key=timed):
        while (lower := min([config, *space.neighbours(config)], key=timed)) != config:
            config = lower
    return min(times.values()), len(times)


def _mutant(space: Space, config: Config, rng: random.Random) -> Config:
    """With any other values on one to three axes, or the same config if that is illegal."""
    region = space.home(config)
    axes = [axis for axis in region.axes if len(axis.values) > 1]
    changes = {axis.name: rng.choice(axis.values) for axis in rng.choices(axes, k=rng.choice((1, 1, 2, 3)))}
    return region.legal(region.point(config) | changes) or config
