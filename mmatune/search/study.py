"""The search loop: propose, check, evaluate, until the budget or the space is spent."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from mmatune.config import Config
from mmatune.records import Rejection, Trial
from mmatune.search.proposer import Proposer
from mmatune.search.space import Space

_HOPELESS, _HOPELESS_HANGS = 20, 3  # trials; each hang takes the whole of the kernel's time limit
_LOOKAHEAD = 6  # proposals in preparation; fixed, so that a seed gives the same search on any machine


@dataclass(frozen=True)
class Budget:
    """`trials` is the total, resumed ones included; `seconds` is for this run. Either ends the search."""

    trials: int | None = None
    seconds: float | None = None
    deadline: float | None = None

    def started(self) -> "Budget":
        """The same budget with its clock running."""
        if self.seconds is None or self.deadline is not None:
            return self
        return replace(self, deadline=time.monotonic() + self.seconds)


class Evaluator(Protocol):
    def cost(self, config: Config) -> float:
        """The predicted time."""

    def prepare(self, config: Config) -> None:
        """Start whatever can be done ahead of `evaluate`."""

    def evaluate(self, config: Config) -> Trial: ...

    def reject(self, config: Config, rejection: Rejection) -> Trial: ...


def explore(
    space: Space,
    guesses: Callable[[], Sequence[Config]],
    evaluator: Evaluator,
    history: Sequence[Trial],
    budget: Budget,
    seed: int,
    first: Sequence[Config] = (),
) -> Iterator[Trial]:
    """Yield each trial as it ends. Illegal and duplicate ones are yielded too, but use none of the budget."""
    deadline = budget.started().deadline
    spent = sum(trial.counts for trial in history)
    if budget.trials is not None and spent >= budget.trials:
        return
    hangs = sum(trial.reason == "timeout" for trial in history)
    have_time = any(trial.time_us is not None for trial in history)
    proposer = Proposer(space, evaluator.cost, guesses(), seed + len(history), first)
    for trial in history:
        proposer.tell(trial.config, trial.time_us)

    ahead: deque[Config] = deque()
    # A search that is out of time goes on until it has one result, unless nothing seems to work at all.
    while deadline is None or time.monotonic() < deadline or not (have_time or _is_hopeless(spent, hangs)):
        wanted = len(ahead) < _LOOKAHEAD and (budget.trials is None or spent + len(ahead) < budget.trials)
        config = proposer.ask() if wanted else None
        if config is not None:
            if not (broken := space.broken(config)):
                evaluator.prepare(config)
                ahead.append(config)
                continue
            trial = evaluator.reject(config, broken[0])
        elif ahead:
            trial = evaluator.evaluate(ahead.popleft())
            spent += trial.counts
            have_time |= trial.time_us is not None
            hangs += trial.reason == "timeout"
        else:
            return
        proposer.tell(trial.config, trial.time_us)
        yield trial


def _is_hopeless(spent: int, hangs: int) -> bool:
    return spent >= _HOPELESS or hangs >= _HOPELESS_HANGS
