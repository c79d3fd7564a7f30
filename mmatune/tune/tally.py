"""What a run of searches has so far, for a report that may be asked for at any moment."""

from collections.abc import Sequence
from math import inf

from msgspec.structs import replace

from mmatune.errors import MmatuneError
from mmatune.problem import Problem
from mmatune.records import Result, Trial, Unfinished


class Tally:
    def __init__(self, problems: Sequence[Problem]) -> None:
        self._states: dict[Problem, Result | Unfinished] = {
            problem: Unfinished(problem, "waiting") for problem in problems
        }
        self.errors: list[MmatuneError] = []

    def saw(self, problem: Problem, trial: Trial, measured: bool) -> None:
        if isinstance(state := self._states[problem], Unfinished):
            best = state.unchecked_best
            if (trial.time_us or inf) < ((best and best.time_us) or inf):
                best = trial
            self._states[problem] = replace(
                state,
                state="interrupted",
                trials=state.trials + trial.counts,
                unchecked_best=best,
                measured=measured,
            )

    def won(self, result: Result) -> None:
        self._states[result.problem] = result

    def failed(self, problem: Problem, error: MmatuneError) -> None:
        self.errors.append(error)
        if isinstance(state := self._states[problem], Unfinished):
            self._states[problem] = replace(state, state="failed", detail=str(error), unchecked_best=None)

    @property
    def results(self) -> tuple[Result, ...]:
        """In the order of the problems, whatever order they ended in."""
        return tuple(state for state in self._states.values() if isinstance(state, Result))

    @property
    def unfinished(self) -> tuple[Unfinished, ...]:
        return tuple(state for state in self._states.values() if isinstance(state, Unfinished))
