"""The front of time against error: what more accuracy would cost, and what a looser budget would buy."""

from collections.abc import Container, Iterable, Sequence
from math import inf

from mmatune.config import Config
from mmatune.records import OVERFLOW, FrontPoint, Result, Trial
from mmatune.search.families import SEARCHES
from mmatune.search.space import Space
from mmatune.tuning.compiler_pool import CompilerPool
from mmatune.tuning.cost_model import CostModel
from mmatune.tuning.error_sweep import FALLBACKS, LESS_ERROR, ErrorSweep

_LESS_TIME = 1.005  # a smaller gain is not worth a point of its own


def find_front(
    model: CostModel, compilers: CompilerPool, result: Result, trials: Sequence[Trial]
) -> tuple[FrontPoint, ...]:
    """The search's trials, and the cost model's choice for each error at which it tried nothing as fast.

    Every point has been assembled. Predictions are scaled so that the winner's would be its time.
    """
    request, measured = model.request, result.measured
    scale = result.time_us / model.cost(result.config)
    times = {t.config: t.time_us * (1 if measured else scale) for t in trials if t.time_us}
    times |= {leader.config: leader.time_us for leader in result.leaders}
    refused = {trial.config for trial in trials if trial.status == "failed"}
    assembled = set(times) if measured else {leader.config for leader in result.leaders}
    errors = {trial.config: trial.rel_error for trial in trials}

    def point(config: Config) -> FrontPoint:
        time_us = times.get(config) or scale * model.cost(config)
        error = min(errors.get(config) or request.error(config), OVERFLOW)
        return FrontPoint(config, round(time_us, 3), error, measured and config in times)

    winner = FrontPoint(result.config, result.time_us, result.rel_error, measured)
    if request.problem.acc == "s32":  # every order of summation gives the same bits
        return (winner,)
    tried = [point(config) for config in times if config != result.config]
    choices = list(ErrorSweep(model, result.config, times).choices())

    for _ in range(FALLBACKS + 1):
        firsts = (next((config for config in ranked if config not in refused), None) for ranked in choices)
        untried = [point(config) for config in firsts if config and config not in times]
        candidates = [p for p in (*tried, *untried) if p.config not in refused]
        front = pareto(winner, candidates, request.error_budget)
        unknown = [p.config for p in front if p.config not in assembled]
        compilers.order(*map(request.space.plan, unknown))
        for config in unknown:
            rejection = compilers.collect(request.space.plan(config)).report.rejection
            (refused if rejection else assembled).add(config)
            if rejection and rejection.rule == "spills":
                refused.update(_bound_to_spill(request.space, config, choices, assembled))
        if refused.isdisjoint(unknown):
            break
    return tuple(p for p in front if p.config in assembled)


def _bound_to_spill(
    space: Space, spilled: Config, choices: Iterable[Sequence[Config]], assembled: Container[Config]
) -> list[Config]:
    """Its fallbacks that hold as many sums, where those tend to spill together. ptxas is slowest on such kernels."""
    if not SEARCHES[spilled.family].spills_by_accumulators:
        return []
    held = space.plan(spilled).accumulator_registers
    fallbacks = (config for ranked in choices if spilled in ranked for config in ranked)
    return [c for c in fallbacks if c not in assembled and space.plan(c).accumulator_registers == held]


def pareto(winner: FrontPoint, others: Iterable[FrontPoint], max_error: float = inf) -> list[FrontPoint]:
    """The winner and the points worth showing beside it, the most accurate first.

    The winner stands for every config within the budget that has much the same error. A prediction never
    displaces a measurement, and is left out where one has much the same error.
    """
    useful = [
        p
        for p in others
        if p.rel_error < OVERFLOW
        and (p.rel_error > max_error or not _alike(p, winner))
        and (p.rel_error * LESS_ERROR < winner.rel_error or p.time_us * _LESS_TIME < winner.time_us)
    ]
    timed = _undominated(p for p in useful if p.measured)
    predicted = [p for p in _undominated(useful) if not (p.measured or any(_alike(p, t) for t in timed))]
    return sorted([winner, *timed, *predicted], key=lambda p: (p.rel_error, -p.time_us))


def _undominated(points: Iterable[FrontPoint]) -> list[FrontPoint]:
    """Each has clearly less error than any that is faster, and is clearly faster than any with less error."""
    distinct: list[FrontPoint] = []
    for point in sorted(points, key=lambda p: (p.time_us, p.rel_error, str(p.config))):
        if not distinct or point.rel_error * LESS_ERROR < distinct[-1].rel_error:
            distinct.append(point)
    kept = distinct[-1:]
    for point in reversed(distinct):
        if point.time_us * _LESS_TIME < kept[-1].time_us:
            kept.append(point)
    return kept


def _alike(p: FrontPoint, q: FrontPoint) -> bool:
    return max(p.rel_error, q.rel_error) <= LESS_ERROR * min(p.rel_error, q.rel_error)
