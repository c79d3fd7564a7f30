"""Chooses what to try next.

The first guesses go as they are. After them, three proposals in four are the most promising, by the
corrected cost model, of the other guesses and the neighbours of the best so far (or, with none of
those left, are random). The fourth is TPE's, which owes nothing to the model and so can find what the model rules out.
"""

import heapq
import math
import random
from collections.abc import Iterator, Sequence
from itertools import chain, islice

from mmatune.config import Config
from mmatune.search.guesses import Cost, opening
from mmatune.search.space import Space
from mmatune.search.surrogate import Surrogate
from mmatune.search.tpe import Tpe

_POOL = 1000  # candidates kept, the most promising first
_EXPANDED = 3  # of the best configs, whose neighbours are candidates
_REMEMBERED = 200  # results, the fastest, that correct the model
_ROUND = 4


class Proposer:
    """`ask` never gives a config twice, nor one that `tell` has been given. It may give an illegal one."""

    def __init__(
        self, space: Space, cost: Cost, guesses: Sequence[Config], seed: int, first: Sequence[Config] = ()
    ) -> None:
        """`first` go ahead of the guesses, all of them."""
        self._space, self._rng = space, (rng := random.Random(seed))
        self._opening, self._pool = chain(first, opening(guesses, cost)), list(guesses[:_POOL])
        self._surrogate, self._tpe, self._rest = Surrogate(space, cost), Tpe(space, rng), space.shuffled(rng)
        self._seen: set[Config] = set()
        self._times: dict[Config, float] = {}
        self._expanded: set[Config] = set()
        self._round: Iterator[Config] = iter(())

    def ask(self) -> Config | None:
        """None means that the space is used up."""
        for config in self._offers():
            if config not in self._seen:
                self._seen.add(config)
                return config
        return None

    def _offers(self) -> Iterator[Config]:
        # `chain` has no `close`, so the lasting iterators outlive this one.
        yield from chain(self._opening, self._round)
        self._round = self._next_round()
        yield from chain(self._round, self._rest)

    def tell(self, config: Config, time_us: float | None) -> None:
        """None is for a config that gave no time: illegal, failed, or another's duplicate."""
        self._seen.add(config)
        self._tpe.tell(config, math.inf if time_us is None else time_us)
        if time_us is not None:
            self._times[config] = time_us

    def _next_round(self) -> Iterator[Config]:
        fastest = heapq.nsmallest(_REMEMBERED, self._times, key=self._times.__getitem__)
        for config in fastest[:_EXPANDED]:
            if config not in self._expanded:
                self._expanded.add(config)
                self._pool = [*self._pool, *self._space.neighbours(config)]
        candidates = [config for config in dict.fromkeys(self._pool) if config not in self._seen]
        self._pool = self._surrogate.most_promising(candidates, {c: self._times[c] for c in fastest})[:_POOL]
        samples = filter(None, (self._space.sample(self._rng) for _ in range(_ROUND - 1)))
        return chain(islice(chain(self._pool, samples), _ROUND - 1), [self._tpe.ask()])
