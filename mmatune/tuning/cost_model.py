"""The predicted time of each config of one search."""

from functools import cached_property

from mmatune.config import Config
from mmatune.export.triton import limits as triton
from mmatune.search.guesses import best_guesses
from mmatune.search.model import Constants, Estimate, predict, predicted_us
from mmatune.tuning.request import SearchRequest
from mmatune.verify.sass import MainLoop


class CostModel:
    def __init__(
        self, request: SearchRequest, constants: Constants | None = None, *, measured: bool = False
    ) -> None:
        self.request, self._constants = request, constants
        # With a card the times are our kernel's, and so the model has to be too.
        self.predicts_triton = request.consumer == "triton" and not measured
        self._costs: dict[Config, float] = {}

    def cost(self, config: Config) -> float:
        if config not in self._costs:
            plan = self.request.space.plan(config)
            self._costs[config] = (
                triton.predict(plan).time_us if self.predicts_triton else predicted_us(plan, self._constants)
            )
        return self._costs[config]

    def estimate(self, config: Config, sass: MainLoop | None) -> Estimate:
        """`sass` is our kernel's, which says nothing of Triton's."""
        plan = self.request.space.plan(config)
        return triton.predict(plan) if self.predicts_triton else predict(plan, self._constants, sass)

    @cached_property
    def guesses(self) -> list[Config]:
        return best_guesses(self.request.space, self.cost)
