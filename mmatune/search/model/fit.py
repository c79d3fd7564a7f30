"""Fitting constants to measured times: robust least squares on the logarithms of both."""

import numpy as np
from numpy.typing import NDArray

from mmatune.isa.types import Floats
from mmatune.search.model.constants import CEILINGS, FLOORS, Constants
from mmatune.search.model.formula import evaluate
from mmatune.search.model.work import Work

_NOISE = 0.05  # of a log time; an error well beyond it is an outlier, and pulls less the larger it is
_SHARED_ERROR = 0.7  # of a problem's mean error is forgiven: it changes no ranking
_REWEIGHTINGS = 3  # of that mean, so that outliers spare it
_NUDGE = 1e-4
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
    from scipy.optimize import least_squares  # slow to import, and a search with no card never fits

    origin, target = np.log(np.array(prior, dtype=np.float64)), np.log(measured_us)
    lowest = np.maximum(np.log([FLOORS.get(name, 1e-9) for name in prior._fields]), origin - _REACH)
    highest = np.minimum(np.log([CEILINGS.get(name, np.inf) for name in prior._fields]), origin + _REACH)
    best = np.full(problems.max() + 1, np.inf)
    np.minimum.at(best, problems, measured_us)
    weights = best[problems] / measured_us  # a search cares about the order of the fast ones
    chunks = [Work(*(field[i : i + _CHUNK] for field in work)) for i in range(0, len(target), _CHUNK)]

    def forgiven(raw: Floats) -> Floats:
        error = raw
        for _ in range(_REWEIGHTINGS):
            pulls = weights / (_NOISE**2 + error**2)
            means = np.bincount(problems, raw * pulls) / np.bincount(problems, pulls)
            error = raw - _SHARED_ERROR * means[problems]
        return error

    def residuals(points: Floats) -> Floats:
        """For each row of log constants: every kernel's error, then every constant's distance from its prior."""
        constants = Constants(*np.exp(points).T[:, :, None])
        raw = np.log(np.hstack([evaluate(chunk, constants).time_us for chunk in chunks])) - target
        return np.hstack([np.array([forgiven(row) for row in raw]) / _NOISE, points - origin])

    def jacobian(point: Floats) -> Floats:
        """The formula takes all the nudged points in one call, where scipy would make one for each."""
        rows = residuals(np.vstack([point, point + _NUDGE * np.eye(len(point))]))
        return np.asarray((rows[1:] - rows[0]).T / _NUDGE)

    def loss(squares: Floats) -> Floats:
        """Cauchy's for the errors, and plain for the prior. Leaving out its curvature keeps each step convex."""
        errors, shifts = np.split(squares, [len(target)])
        values = np.append(weights * np.log1p(errors), hold * shifts)
        slopes = np.append(weights / (1 + errors), np.full(len(shifts), hold))
        return np.array([values, slopes, np.zeros_like(values)])

    found = least_squares(
        lambda point: residuals(point[None])[0],
        origin,
        jacobian,
        bounds=(lowest, highest),
        loss=loss,
        max_nfev=iterations + 1,
    )
    return Constants(*map(float, np.exp(found.x)))
