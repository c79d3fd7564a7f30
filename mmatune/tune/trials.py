"""Evaluating one config: on the card, or else by the cost model."""

import math
from collections.abc import Sequence
from typing import get_args

from msgspec.structs import replace

from mmatune.config import Config
from mmatune.export.triton import limits as triton
from mmatune.launch import Kernel
from mmatune.records import Rejection, Trial
from mmatune.runtime.card import Card
from mmatune.runtime.values import Failure, FailureKind
from mmatune.search.guesses import best_guesses
from mmatune.search.model import DEFAULT, Constants, Estimate, predict, predicted_us
from mmatune.tune.compiler_pool import CompilerPool
from mmatune.tune.request import SearchRequest
from mmatune.verify.sass import MainLoop

_OF_THE_CARD = (None, *get_args(FailureKind))  # any other reason is a verdict of code that may have changed


def failed(trial: Trial, reason: str, detail: str) -> Trial:
    timeless = replace(trial, time_us=None, spread_us=None, reused=False)
    return replace(timeless, status="failed", reason=reason, detail=detail)


class Trials:
    """Evaluates the configs of one search. With no card, nothing is assembled until it is a leader."""

    def __init__(
        self,
        request: SearchRequest,
        compilers: CompilerPool,
        card: Card | None,
        constants: Constants = DEFAULT,
        known: Sequence[Trial] = (),
    ) -> None:
        """`known` holds other searches' results, which need not be had again.

        A prediction holds for its config, and a measurement for the cubin and launch that ran.
        """
        self.request, self.compilers, self.card, self.constants = request, compilers, card, constants
        self._known = {trial.config: trial for trial in known if trial.counts and card is None}
        self._timed = {
            trial.binary: trial for trial in known if trial.counts and trial.reason in _OF_THE_CARD
        }
        self._costs: dict[Config, float] = {}
        self._binaries: dict[str, Config] = {}
        self._best_us = math.inf

    @property
    def predicts_triton(self) -> bool:
        """With a card the times are our kernel's, and so the model has to be too."""
        return self.request.consumer == "triton" and self.card is None

    def cost(self, config: Config) -> float:
        if config not in self._costs:
            plan = self.request.space.plan(config)
            self._costs[config] = (
                triton.predict(plan).time_us if self.predicts_triton else predicted_us(plan, self.constants)
            )
        return self._costs[config]

    def estimate(self, config: Config, sass: MainLoop | None) -> Estimate:
        """`sass` is our kernel's, which says nothing of Triton's."""
        plan = self.request.space.plan(config)
        return triton.predict(plan) if self.predicts_triton else predict(plan, self.constants, sass)

    def guesses(self) -> list[Config]:
        return best_guesses(self.request.space, self.cost)

    def note(self, trial: Trial) -> Trial:
        """Let a result set the pace at which a later one is a clear loser, and stand for its binary."""
        self._best_us = min(self._best_us, trial.time_us or math.inf)
        if trial.binary and trial.status != "duplicate":  # its original may have been cut short
            self._binaries.setdefault(trial.binary, trial.config)
        return trial

    def prepare(self, config: Config) -> None:
        if self.card:
            self.compilers.order(self.request.space.plan(config))

    def reject(self, config: Config, rejection: Rejection) -> Trial:
        # An illegal config has no kernel, and so no splits: its error is that of its promotion alone.
        error = self.request.error(replace(config, split_k=1))
        return Trial(config, "illegal", rejection.rule, rejection.detail, rel_error=error)

    def evaluate(self, config: Config) -> Trial:
        error = self.request.error(config)
        if (
            error > self.request.error_budget
        ):  # the space was narrowed by examples, and splits differ from them
            detail = f"{error:.3e} is over the budget of {self.request.error_budget:g}"
            return Trial(config, "illegal", "max_error", detail, rel_error=error)
        if known := self._known.get(config):
            return self.note(replace(known, rel_error=error, reused=True))
        trial = Trial(config, "ok", predicted_us=self.cost(config), rel_error=error)
        if self.card is None:
            return replace(trial, time_us=trial.predicted_us)

        trial, kernel = self.assemble(trial)
        if trial.status != "ok":
            return trial
        twin = self._binaries.get(str(trial.binary), config)
        if twin != config:
            return replace(trial, status="duplicate", reason="same_binary", detail=f"the same as {twin}")
        if known := self._timed.get(str(trial.binary)):
            return self.note(
                replace(known, config=config, predicted_us=trial.predicted_us, rel_error=error, reused=True)
            )
        outcome = self.card.measure(kernel, best_us=self._best_us if self._best_us < math.inf else None)
        if isinstance(outcome, Failure):
            return self.note(failed(trial, outcome.kind, outcome.detail))
        return self.note(
            replace(trial, time_us=outcome.time_us, spread_us=outcome.spread_us, detail=outcome.spoiled_by)
        )

    def assemble(self, trial: Trial) -> tuple[Trial, Kernel]:
        """The trial with ptxas's figures and verdict, and its kernel."""
        built = self.compilers.collect(self.request.space.plan(trial.config))
        report = built.report
        trial = replace(
            trial, registers=report.registers, spill_bytes=report.spill_bytes, binary=built.binary
        )
        if report.rejection:
            trial = failed(trial, report.rejection.rule, report.rejection.detail)
        return trial, built.kernel
