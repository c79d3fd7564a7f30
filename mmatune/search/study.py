"""The search loop: propose, check, evaluate, until the budget or the space is spent."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from mmatune.config import Config
from mmatune.records import Rejection, Trial
from mmatune.search.proposer import Proposer
from mmatune.search.space import Space
from mmatune.verify.rules import check

_MOST_GUESSES = 32
_LOOKAHEAD = 8  # proposals in preparation; fixed, so that a seed gives the same search on any machine


@dataclass(frozen=True)
class Budget:
    """`trials` is the total, resumed ones included; `seconds` is for this run. Either ends the search."""

    trials: int | None = None
    seconds: float | None = None


class Evaluator(Protocol):
    def prepare(self, config: Config) -> None:
        """Start whatever can be done ahead of `evaluate`."""

    def evaluate(self, config: Config) -> Trial: ...

    def reject(self, config: Config, rejection: Rejection) -> Trial: ...


def explore(
    space: Space,
    guesses: Sequence[Config],
    evaluator: Evaluator,
    history: Sequence[Trial],
    budget: Budget,
    seed: int,
) -> Iterator[Trial]:
    """Yield each trial as it ends. Illegal proposals are yielded too, but use none of the budget."""
    deadline = None if budget.seconds is None else time.monotonic() + budget.seconds
    spent = sum(trial.counts for trial in history)
    if budget.trials is not None and spent >= budget.trials:
        return
    have_time = any(trial.time_us is not None for trial in history)
    share = _MOST_GUESSES if budget.trials is None else min(_MOST_GUESSES, (budget.trials + 1) // 2)
    proposer = Proposer(space, guesses[:share], seed + len(history))
    for trial in history:
        proposer.tell(trial.config, trial.time_us)

    ahead: deque[Config] = deque()
    while not (have_time and deadline is not None and time.monotonic() > deadline):
        wanted = len(ahead) < _LOOKAHEAD and (budget.trials is None or spent + len(ahead) < budget.trials)
        config = proposer.ask() if wanted else None
        if config is not None:
            if not (broken := check(space.plan(config))):
                evaluator.prepare(config)
                ahead.append(config)
                continue
            trial = evaluator.reject(config, broken[0])
        elif ahead:
            trial = evaluator.evaluate(ahead.popleft())
            spent += 1
            have_time |= trial.time_us is not None
        else:
            return
        proposer.tell(trial.config, trial.time_us)
        yield trial
