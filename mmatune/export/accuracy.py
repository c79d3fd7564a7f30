"""The error of another compiler's kernel, against the budget that the winner was held to."""

from functools import cached_property
from math import inf, isfinite

from mmatune.bundle.plans import plan_on
from mmatune.config import Config
from mmatune.errors import NoAnswerError
from mmatune.isa.types import FP8
from mmatune.records import OVERFLOW, FrontPoint, Leader, Result
from mmatune.verify.accuracy import INPUTS, Summation, relative_error

INTERVALS = (512, 256, 128, 64, 32)  # of promotion, to try for a budget: the least costly first
_SCATTER = 1.5  # of a ratio of errors, from one kind of data to another


class ErrorBudget:
    """`inputs` is as the search has it: a distribution, None for the worse of both, or digests of the user's files.

    Those files are not kept. On them, an error that the search did not work out is estimated: it is the winner's,
    times the ratio of the two summations' errors on the standard distributions.
    """

    def __init__(self, result: Result, inputs: str | None = None) -> None:
        self.result, self.limit = result, inf if result.max_error is None else result.max_error
        self._inputs, self._has_files = inputs, inputs not in (None, *INPUTS)
        self.gpu = plan_on(result.target.arch, result.problem, result.config).gpu
        self.tuned = self._of(result.config)

    def _of(self, config: Config) -> Summation:
        return Summation.of(plan_on(self.result.target.arch, self.result.problem, config))

    @cached_property
    def _known(self) -> dict[Summation, float]:
        result = self.result
        others: list[Leader | FrontPoint] = [*result.leaders, *result.front] if self._has_files else []
        known = {self._of(each.config): each.rel_error for each in others}
        return known | {self.tuned: result.rel_error}

    def error(self, summation: Summation) -> float:
        """For JSON, which has no infinity. An estimate is the higher of the two."""
        return min(max(self._errors(summation)), OVERFLOW)

    def keeps(self, summation: Summation) -> bool:
        """The plain sum of a wide type sets the default budget, so an estimate rules it out only by a margin."""
        errors = self._errors(summation)
        is_wide = summation.a not in FP8 and summation.acc != "f16"
        if self._is_estimated(summation) and is_wide and not (summation.promote_k or summation.split_length):
            return min(errors) <= self.limit * _SCATTER
        return max(errors) <= self.limit

    def _is_estimated(self, summation: Summation) -> bool:
        return self._has_files and summation not in self._known

    def _errors(self, summation: Summation) -> list[float]:
        k, reported = self.result.problem.k, self.result.rel_error
        if summation in self._known:
            return [self._known[summation]]
        if not self._has_files:
            return [relative_error(summation, k, self._inputs)]
        pairs = [(relative_error(summation, k, each), relative_error(self.tuned, k, each)) for each in INPUTS]
        scaled = [reported * theirs / ours for theirs, ours in pairs if reported and ours and isfinite(ours)]
        return scaled or [theirs for theirs, _ in pairs]

    def figure(self, summation: Summation) -> str:
        error = self.error(summation)
        text = "an overflow" if error >= OVERFLOW else f"{error:.1e}" if error else "0"
        return f"an estimated {text}" if self._is_estimated(summation) and error < OVERFLOW else text

    def statement(self, whose: str, summation: Summation) -> str:
        """For an export's notes."""
        said = f"The error of {whose} is {self.figure(summation)}, where the winner's is {self.figure(self.tuned)}"
        if self.limit == inf:
            return f"{said}; there is no budget.{self._basis(summation)}"
        doubt = ", which it may exceed" if self.error(summation) > self.limit else ""
        return f"{said}; the budget is {self.limit:.1e}{doubt}.{self._basis(summation)}"

    def _basis(self, summation: Summation) -> str:
        if not self._is_estimated(summation):
            return ""
        return (
            " Your tensors are not stored, so the estimate scales the winner's error by the ratio of the two on "
            "normal or uniform inputs, whichever is higher."
        )

    def excess(self, summation: Summation) -> str:
        return f"{self.figure(summation)}, over the error budget of {self.limit:.1e}"

    def refusal(self, title: str, best: Summation, why: str) -> NoAnswerError:
        return NoAnswerError(
            f"{title} cannot keep the error budget of {self.result.problem}: {why}, and the least error that it "
            f"can have is {self.excess(best)}; `export --max-error` accepts a larger one"
        )
