"""Evaluating one config: on the card, or else by the cost model."""

import math
from collections.abc import Iterable

from msgspec.structs import replace

from mmatune.api.brief import Brief
from mmatune.api.workshop import Built, Workshop
from mmatune.config import Config
from mmatune.records import Rejection, Trial
from mmatune.runtime.card import Card
from mmatune.runtime.values import Failure
from mmatune.search.model import predict


def failed(trial: Trial, reason: str, detail: str) -> Trial:
    return replace(trial, status="failed", reason=reason, detail=detail, time_us=None, spread_us=None)


def assembled(trial: Trial, built: Built) -> Trial:
    """The trial with ptxas's figures and verdict."""
    report = built.report
    trial = replace(trial, registers=report.registers, spill_bytes=report.spill_bytes)
    return failed(trial, report.rejection.rule, report.rejection.detail) if report.rejection else trial


class Trials:
    """`known` holds results that need not be had again. With no card, nothing is assembled here."""

    def __init__(
        self, brief: Brief, workshop: Workshop, card: Card | None, known: Iterable[Trial] = ()
    ) -> None:
        self._brief, self._workshop, self._card = brief, workshop, card
        self._known = {trial.config: trial for trial in known if trial.counts}
        self._best_us = math.inf

    def note(self, trial: Trial) -> Trial:
        """Let a result set the pace at which a later candidate is a clear loser."""
        self._best_us = min(self._best_us, trial.time_us or math.inf)
        return trial

    def prepare(self, config: Config) -> None:
        if self._card and config not in self._known:
            self._workshop.order(self._brief.space.plan(config))

    def reject(self, config: Config, rejection: Rejection) -> Trial:
        return Trial(config, "illegal", rejection.rule, rejection.detail, rel_error=self._brief.error(config))

    def evaluate(self, config: Config) -> Trial:
        plan, error = self._brief.space.plan(config), self._brief.error(config)
        if known := self._known.get(config):
            return self.note(replace(known, rel_error=error, reused=True))
        trial = Trial(config, "ok", predicted_us=predict(plan).time_us, rel_error=error)
        if self._card is None:
            return replace(trial, time_us=trial.predicted_us)

        built = self._workshop.collect(plan)
        trial = assembled(trial, built)
        if trial.status != "ok":
            return trial
        outcome = self._card.measure(
            built.kernel, best_us=self._best_us if self._best_us < math.inf else None
        )
        if isinstance(outcome, Failure):
            return failed(trial, outcome.kind, outcome.detail)
        return self.note(replace(trial, time_us=outcome.time_us, spread_us=outcome.spread_us))
