"""Fitting constants to measured times: Levenberg-Marquardt on the logarithms of both."""

import numpy as np
from numpy.typing import NDArray

from mmatune.search.model.constants import CEILINGS, FLOORS, Constants
from mmatune.search.model.formula import evaluate
from mmatune.search.model.work import Work

Floats = NDArray[np.float64]

_NOISE = 0.05  # of a log time; an error well beyond it is an outlier, and pulls less the larger it is
_SHARED_ERROR = 0.7  # of a problem's mean error is forgiven: it changes no ranking
_NUDGE = 1e-4
_STRIDE = 0.5  # the most that a constant's logarithm moves in one iteration
_RETREATS = 6
_REACH = np.log(8)  # no constant moves further from its prior than this factor
_CHUNK = 512  # kernels at a time, so that the formula's arrays stay in the CPU's cache


def fit(
    work: Work,
    measured_us: Floats,
    problems: NDArray[np.intp],
    prior: Constants,
    *,
    hold: float,
    iterations: int,
) -> Constants:
    """`problems` numbers each kernel's problem from 0. `hold` is the prior's weight against the errors."""
    origin, target = np.log(np.array(prior, dtype=np.float64)), np.log(measured_us)
    lowest = np.maximum(np.log([FLOORS.get(name, 1e-9) for name in prior._fields]) - origin, -_REACH)
    highest = np.minimum(np.log([CEILINGS.get(name, np.inf) for name in prior._fields]) - origin, _REACH)
    best = np.full(problems.max() + 1, np.inf)
    np.minimum.at(best, problems, measured_us)
    weights = best[problems] / measured_us  # a search cares about the order of the fast ones
    chunks = [Work(*(field[i : i + _CHUNK] for field in work)) for i in range(0, len(target), _CHUNK)]

    def errors(shifts: Floats, pulls: Floats) -> Floats:
        """A row of errors for each row of shifts. Means are weighted by `pulls`, so outliers spare them."""
        constants = Constants(*np.exp(origin + shifts).T[:, :, None])
        raw = np.log(np.hstack([evaluate(chunk, constants).time_us for chunk in chunks])) - target
        means = np.array([np.bincount(problems, row * pulls) for row in raw]) / np.bincount(problems, pulls)
        return np.asarray(raw - _SHARED_ERROR * means[:, problems])

    def loss(shift: Floats, error: Floats) -> float:
        return float(weights @ np.log1p((error / _NOISE) ** 2) + hold * shift @ shift)

    identity = np.eye(len(origin))
    shift, damping, pulls = np.zeros(len(origin)), 1e-2, weights
    for _ in range(iterations):
        rows = errors(np.vstack([shift, shift + _NUDGE * identity]), last_pulls := pulls)
        error, slopes = rows[0], (rows[1:] - rows[0]) / _NUDGE
        pulls, before = weights / (_NOISE**2 + error**2), loss(shift, error)
        gradient = slopes @ (pulls * error) + hold * shift
        # A constant that is pressed against its limit stays out of the move, or it would bend the rest.
        free = ~((shift <= lowest) & (gradient > 0) | (shift >= highest) & (gradient < 0))
        slopes, gradient = slopes * free[:, None], gradient * free
        curvature = (slopes * pulls) @ slopes.T + hold * identity
        for _ in range(_RETREATS):
            move = np.linalg.solve(curvature + damping * np.diag(np.diag(curvature)), -gradient)
            trial = np.clip(shift + np.clip(move, -_STRIDE, _STRIDE), lowest, highest)
            if loss(trial, errors(trial[None], last_pulls)[0]) < before:
                shift, damping = trial, damping / 5
                break
            damping *= 5
        else:
            break
    return Constants(*map(float, np.exp(origin + shift)))
