"""The cost model, corrected by this search's own results.

What the model gets wrong, as the logarithm of time over prediction, is taken to be a Gaussian process over
the knobs. Most of it is a sum of each knob's own effect, so one trial that moves several knobs tells of all.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from math import log, log2
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmatune.config import KNOBS, Config
from mmatune.isa.types import Floats
from mmatune.search.guesses import Cost
from mmatune.search.space import Space

# Standard deviations, as shares of the time, before any result
_LEVEL = 0.5  # of the error that all configs have in common
_SLOPE = 0.15  # of the error in a difference that the model predicts, as a share of that
_EFFECT = 0.015  # of one knob's value
_REST = 0.03  # of what no sum of effects explains
_NOISE = 0.01

_REACH = 5.0  # knobs in which two configs may differ before they have little of that rest in common
_MAJOR = 2**0.5  # the effect of the tile's M and N, the warps and the family, against another knob's
_OCTAVES, _TREND = (
    np.arange(0, 11, 0.5),
    0.7,
)  # a size has an effect near each of these, and one for each doubling
_SCALES = 2.0 ** np.arange(-4, 9)  # by which the results may multiply the variances
_FAR = 0.1  # of a result's distance from the best counts as noise: its causes are not those that part the leaders
_CLIFF = 2.0  # standard deviations above what the other results suggest, beyond which one has little say
_ROUNDS = 3


class Surrogate:
    """A config is a row: the logarithm of its prediction, its sizes, and then its other knobs.

    Rows add up: that of two changes to a config is nearly the sum of the changes to its row.
    """

    def __init__(self, space: Space, cost: Cost) -> None:
        self._cost = cost
        self._choices = {a.name: a.values for a in space.axes if a.name in KNOBS and len(a.values) > 1}
        self._rows: dict[Config, Floats] = {}
        self._choice = cache(self._one_hot)

    def rows(self, configs: Sequence[Config]) -> Floats:
        for config in configs:
            if config not in self._rows:
                choices = (self._choice(knob, getattr(config, knob)) for knob in self._choices)
                self._rows[config] = np.concatenate([[log(self._cost(config))], _sizes(config), *choices])
        return np.array([self._rows[config] for config in configs])

    def _one_hot(self, knob: str, value: Any) -> Floats:
        weight = _MAJOR if knob in ("family", "warps") else 1.0
        return np.array([weight if each == value else 0.0 for each in self._choices[knob]])

    def fit(self, times: Mapping[Config, float], pending: Sequence[Config]) -> "Posterior":
        rows = self.rows([*times, *pending])
        is_choice = np.arange(rows.shape[1]) > len(_sizes(next(iter(times))))
        return Posterior(rows, np.log(list(times.values())), is_choice)


def _sizes(config: Config) -> Floats:
    m, n, k = map(_size, config.tile)
    return np.concatenate([_MAJOR * m, _MAJOR * n, k, _size(config.instr[1]), _size(config.stages)])


@cache
def _size(number: int) -> Floats:
    """Close numbers get close vectors."""
    bumps = np.exp(-(((log2(number) - _OCTAVES) / 0.5) ** 2))
    return np.append(bumps / max(np.linalg.norm(bumps), 1e-9), _TREND * log2(number))


class Posterior:
    """`rows` are those of the `log_times`, and then of trials under way, which will lessen the doubt around them.

    The results also decide how wrong the model is about sizes and about choices, which knobs matter, and which
    trials fell off a cliff.
    """

    def __init__(self, rows: Floats, log_times: Floats, is_choice: NDArray[np.bool_]) -> None:
        count, self._centre = len(log_times), rows[np.argmin(log_times)]
        errors = log_times - rows[:count, 0]
        self._level, self._asked = float(np.median(errors)), rows - self._centre
        self._effects, self._rest = np.append(_SLOPE**2, np.full(rows.shape[1] - 1, _EFFECT**2)), _REST**2

        known, errors = self._asked[:count], errors - self._level
        noise = _NOISE**2 + (_FAR * (log_times - log_times.min())) ** 2
        self._scale(known, errors, noise, is_choice)
        noise = self._single_out(known, errors, noise)
        covariance = self._covariance(self._asked, self._asked)
        covariance += np.diag(np.append(noise, np.full(len(rows) - count, _NOISE**2)))
        self._weights = np.linalg.solve(covariance[:count, :count], errors)
        self._whitening = np.linalg.inv(np.linalg.cholesky(covariance)).T

    def _scale(self, known: Floats, errors: Floats, noise: Floats, is_choice: NDArray[np.bool_]) -> None:
        choices = known @ (known * self._effects * is_choice).T
        sizes = self._covariance(known, known) - _LEVEL**2 - choices
        fixed = _LEVEL**2 + np.diag(noise)
        of_sizes = _likeliest_scale(sizes, fixed + choices, errors)
        of_choices = _likeliest_scale(choices, fixed + of_sizes * sizes, errors)
        self._effects *= np.where(is_choice, of_choices, of_sizes)
        self._rest *= of_sizes

    def _single_out(self, known: Floats, errors: Floats, noise: Floats) -> Floats:
        """Gives large effects a large variance, as Student's t would. Returns the noise, with more for outliers."""
        usual, extra = self._effects, np.zeros(len(known))
        for _ in range(_ROUNDS):
            inverse = np.linalg.inv(self._covariance(known, known) + np.diag(noise + extra))
            weights = inverse @ errors
            evidence = (weights @ known) ** 2 - np.einsum("if,if->f", known, inverse @ known)
            self._effects = (usual + self._effects + self._effects**2 * evidence) / 2
            surprise, variance = weights / inverse.diagonal(), 1 / inverse.diagonal() - extra
            extra = np.maximum((np.maximum(surprise, 0) / _CLIFF) ** 2 - variance, 0)
        return np.asarray(noise + extra)

    def _covariance(self, p: Floats, q: Floats) -> Floats:
        apart = (_squares(p[:, 1:])[:, None] + _squares(q[:, 1:])) / 2 - p[:, 1:] @ q[:, 1:].T
        return np.asarray(_LEVEL**2 + p @ (q * self._effects).T + self._rest * np.exp(-apart / _REACH))

    def bound(self, rows: Floats, daring: float = 0.0) -> Floats:
        """The logarithm of the time that is expected, less so many standard deviations.

        It is rounded, so that the last bits of another machine's BLAS change no order.
        """
        moved = rows - self._centre
        covariance = self._covariance(moved, self._asked)
        mean = rows[:, 0] + self._level + covariance[:, : len(self._weights)] @ self._weights
        prior = _LEVEL**2 + moved**2 @ self._effects + self._rest
        doubt = np.sqrt(np.maximum(prior - _squares(covariance @ self._whitening), 0))
        return np.asarray(np.round(mean - daring * doubt, 5))


def _likeliest_scale(scaled: Floats, fixed: Floats, errors: Floats) -> float:
    """Of one part of the errors' covariance. A few results move it only a little from one."""
    whitening = np.linalg.inv(np.linalg.cholesky(fixed))
    sizes, directions = np.linalg.eigh(whitening @ scaled @ whitening.T)
    variances = 1 + np.outer(_SCALES, np.maximum(sizes, 0))
    misfit = ((directions.T @ (whitening @ errors)) ** 2 / variances + np.log(variances)).sum(axis=1)
    return float(_SCALES[np.argmin(misfit + np.log(_SCALES) ** 2)])


def _squares(rows: Floats) -> Floats:
    return np.asarray(np.einsum("ij,ij->i", rows, rows))
