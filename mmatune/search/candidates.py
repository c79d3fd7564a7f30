"""The configs that the default sampler chooses among: the model's guesses, and steps from the best results."""

from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mmatune.config import Config
from mmatune.search.axes import GEOMETRY
from mmatune.search.space import Space
from mmatune.search.surrogate import Posterior, Surrogate

_POOL = 600  # candidates kept, the most promising first
_MOST_MOVES, _TRIES = 8, 4  # of a climb, and at finding each a legal one
_HOSTS = 30
# What makes a guess the kernel that it is. Its other knobs can be another's.
_SHAPING = GEOMETRY | {"swap", "tile_k", "swizzle", "split_k", "reduce", "schedule", "ctas_per_sm"}


class Candidates:
    """`daring` is the standard deviations by which the untried get the benefit of the doubt."""

    def __init__(
        self, space: Space, surrogate: Surrogate, guesses: Sequence[Config], seen: Container[Config]
    ) -> None:
        self._space, self._rows, self._seen = space, surrogate.rows, seen
        self._guesses, self._pool = guesses[:_POOL], list(guesses[:_POOL])
        self._neighbours: dict[Config, list[Config]] = {}
        self._moves: dict[Config, list[tuple[Config, dict[str, Any]]]] = {}
        self._donors: set[Config] = set()

    def neighbours(self, config: Config) -> list[Config]:
        """They join the pool."""
        if config not in self._neighbours:
            self._neighbours[config] = list(self._space.neighbours(config))
            self._pool += self._neighbours[config]
        return self._neighbours[config]

    def ranked(self, score: Callable[[Sequence[Config]], ArrayLike]) -> list[Config]:
        """Those not yet seen, the least score first."""
        unseen = [config for config in dict.fromkeys(self._pool) if config not in self._seen]
        self._pool = ordered(unseen, score)[:_POOL]
        return self._pool

    def transplant(self, donor: Config, posterior: Posterior, daring: float) -> None:
        """Add the likeliest guesses, with the minor knobs that `donor` has off their usual values."""
        if donor in self._donors:
            return
        self._donors.add(donor)
        region = self._space.home(donor)
        at = region.point(donor)
        changes = {
            a.name: at[a.name] for a in region.axes if a.name not in _SHAPING and at[a.name] != a.usual
        }
        hosts = [
            c for c in self._guesses if (c.family, c.instr[2]) == (region.kind.family, region.kind.depth)
        ]
        likeliest = ordered(hosts, lambda configs: posterior.bound(self._rows(configs), daring))[:_HOSTS]
        self._pool += filter(None, (region.legal(region.point(host) | changes) for host in likeliest))

    def climb(self, start: Config, posterior: Posterior, daring: float) -> None:
        """Add what comes of taking one of `start`'s steps on top of another, for as long as that adds promise."""
        region = self._space.home(start)
        origin, row = region.point(start), self._rows([start])
        if start not in self._moves:
            self._moves[start] = [
                (step, {axis: value for axis, value in region.point(step).items() if value != origin[axis]})
                for step in self.neighbours(start)
                if self._space.home(step) is region
            ]
        if not self._moves[start]:
            return
        steps, moves = zip(*self._moves[start], strict=True)
        shifts, moved, level = self._rows(steps) - row, dict[str, Any](), np.inf
        for _ in range(_MOST_MOVES):
            bounds = posterior.bound(row + shifts, daring)
            order = np.argsort(bounds, kind="stable")
            for i in [i for i in order if bounds[i] < level and moved.keys().isdisjoint(moves[i])][:_TRIES]:
                config = region.legal(origin | moved | moves[i])
                if config and (bound := posterior.bound(self._rows([config]), daring)[0]) < level:
                    moved, row, level = moved | moves[i], self._rows([config]), bound
                    self._pool.append(config)
                    break
            else:
                return


def ordered(configs: Sequence[Config], score: Callable[[Sequence[Config]], ArrayLike]) -> list[Config]:
    return [configs[i] for i in np.argsort(score(configs), kind="stable")] if configs else []
