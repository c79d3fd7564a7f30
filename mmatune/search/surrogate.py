"""The cost model, corrected by this search's own results.

What the model gets wrong, as the logarithm of time over prediction, is taken to be a Gaussian process
over the axes: configs that differ little are mispredicted alike.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from mmatune.config import Config
from mmatune.isa.types import Floats
from mmatune.search.axes import GEOMETRY
from mmatune.search.axis import Axis
from mmatune.search.guesses import Cost
from mmatune.search.space import Space

_MODEL_ERROR = 0.08  # as a share of the time
_NOISE = 0.01
_FAMILY_WEIGHT = 2.0  # the distance between two families, whose kernels have little in common
_INSTR_N_SCALE = 12  # steps of 8 in N that count as a distance of one


class Surrogate:
    def __init__(self, space: Space, cost: Cost) -> None:
        self._space, self._cost = space, cost
        self._rows: dict[Config, Floats] = {}

    def _row(self, config: Config) -> Floats:
        """The logarithm of the prediction, then the config's coordinates."""
        if config not in self._rows:
            point = self._space.point(config)
            place = [x for axis in self._space.axes for x in _coordinates(axis, point[axis.name])]
            self._rows[config] = np.array([np.log(self._cost(config)), *place])
        return self._rows[config]

    def most_promising(self, candidates: Sequence[Config], times: Mapping[Config, float]) -> list[Config]:
        """Candidates by their corrected time less its uncertainty, so that the untried get their turn."""
        if not candidates or not times:
            return sorted(candidates, key=lambda config: self._row(config)[0])
        tried, untried = (
            np.array([self._row(config) for config in configs]) for configs in (times, candidates)
        )
        errors = np.log(list(times.values())) - tried[:, 0]
        errors -= np.median(errors)
        covariance = _likeness(tried, tried) + (_NOISE / _MODEL_ERROR) ** 2 * np.eye(len(tried))
        likeness = _likeness(untried, tried)
        weights = likeness @ np.linalg.inv(covariance)
        doubt = _MODEL_ERROR * np.sqrt(np.maximum(1 - (weights * likeness).sum(axis=1), 0))
        return [candidates[i] for i in np.argsort(untried[:, 0] + weights @ errors - doubt, kind="stable")]


def _coordinates(axis: Axis, value: object) -> list[float]:
    weight = _FAMILY_WEIGHT if axis.name == "family" else 1.0 if axis.name in GEOMETRY else 0.5
    if not axis.ordered:
        return [weight / 2**0.5 if value == each else 0.0 for each in axis.values]
    index = axis.values.index(axis.outward_from(value)[0])
    return [index / _INSTR_N_SCALE if axis.name == "instr_n" else weight * index * 0.7]


def _likeness(p: Floats, q: Floats) -> Floats:
    p, q = p[:, 1:], q[:, 1:]
    return np.asarray(np.exp(p @ q.T - ((p * p).sum(axis=1)[:, None] + (q * q).sum(axis=1)) / 2))
