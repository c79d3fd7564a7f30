"""Keeps any sampler to legal configs: each choice is narrowed to the values that the earlier ones leave."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from optuna import Study, Trial
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState

from mmatune.config import Config
from mmatune.errors import InputError, MmatuneError
from mmatune.search.parameters import Parameters, Params
from mmatune.search.region import Point, Region

_Choose = Callable[[Sequence[Any]], Any]


class Narrowing(BaseSampler):
    """Stands between a study and its sampler, as Optuna's `PartialFixedSampler` does.

    A draw that no legal config could follow gives way to the nearest value that one can, or to a random such
    value if they have no order. The study records that value, so its parameters are always those that ran.
    """

    def __init__(self, sampler: BaseSampler, parameters: Parameters, rng: random.Random) -> None:
        self._sampler, self._parameters, self._rng = sampler, parameters, rng
        self._joint: Params | None = None  # what the sampler drew at once for this trial
        self._choose: _Choose = lambda values: values[0]
        self._dead_ends: set[tuple[object, ...]] = set()

    def suggest(self, trial: Trial) -> Config:
        """The space, defined by running: a region, and then each of its axes in turn."""
        self._joint, regions = None, self._parameters.space.regions
        for name in ("family", "instr_k"):
            values = [self._parameters.region_point(region)[name] for region in regions]
            chosen = self._suggest(trial, name, values, lambda wishes: wishes[0])
            regions = tuple(region for region, value in zip(regions, values, strict=True) if value == chosen)
        draft = _Draft(regions[0], self._joint_point(), self._dead_ends)
        for axis in regions[0].axes:
            self._suggest(trial, axis.name, axis.values, draft.choose, is_settled=axis.name == "family")
        return regions[0].config(draft.point)

    def _suggest(
        self, trial: Trial, name: str, values: Sequence[Any], choose: _Choose, is_settled: bool = False
    ) -> Any:
        """`choose` is given `values`, those closest to the sampler's draw first."""
        if is_settled or name not in self._parameters.by_name:
            return choose(values)
        self._choose = lambda wishes: choose([wish for wish in wishes if wish in values])
        return self._parameters.by_name[name].suggest(trial)

    def _joint_point(self) -> Point:
        return {name: self._parameters.by_name[name].value(p) for name, p in (self._joint or {}).items()}

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return {}  # or Optuna would take the joint draw as it is

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return {}

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        parameter = self._parameters.by_name[param_name]
        with self._blamed():
            if self._joint is None:
                self._joint = self._draw_jointly(study, trial)
            if (param := self._joint.get(param_name)) is None:
                param = self._sampler.sample_independent(study, trial, param_name, param_distribution)
            drawn, axis = parameter.value(param), parameter.axis
        others = axis.outward_from(drawn) if axis.ordered else self._rng.sample(axis.values, len(axis.values))
        return parameter.params[self._choose(list(dict.fromkeys([drawn, *others])))]

    def _draw_jointly(self, study: Study, trial: FrozenTrial) -> Params:
        """A sampler that has served another search may remember that one's distributions."""
        ours = self._parameters.by_name
        inferred = self._sampler.infer_relative_search_space(study, trial)
        wanted = {
            name: each for name, each in inferred.items() if name in ours and ours[name].distribution == each
        }
        drawn = self._sampler.sample_relative(study, trial, wanted)
        return {name: ours[name].params[ours[name].value(drawn[name])] for name in drawn if name in wanted}

    def before_trial(self, study: Study, trial: FrozenTrial) -> None:
        with self._blamed():
            self._sampler.before_trial(study, trial)

    def after_trial(
        self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        with self._blamed():
            self._sampler.after_trial(study, trial, state, values)

    def reseed_rng(self) -> None:
        self._sampler.reseed_rng()

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except MmatuneError:
            raise
        except Exception as error:
            name = type(self._sampler).__name__
            raise InputError(f"the sampler {name} failed: {type(error).__name__}: {error}") from error


class _Draft:
    """A point that is partly chosen, and a legal config that shows that it can be finished."""

    def __init__(self, region: Region, hint: Point, dead_ends: set[tuple[object, ...]]) -> None:
        """A `hint` that is whole and legal spares every later check."""
        self._region, self._dead_ends = region, dead_ends
        self.point: dict[str, Any] = {}
        hinted = all(axis.name in hint or len(axis.values) == 1 for axis in region.axes) and region.legal(
            {axis.name: hint.get(axis.name, axis.usual) for axis in region.axes}
        )
        self._witness: Point = region.point(hinted or next(region.walk()))

    def choose(self, wishes: Sequence[Any]) -> Any:
        """For the next axis: the first that can be finished, and if possible one that the config then has."""
        name, moot = self._region.axes[len(self.point)].name, []
        for value in wishes:
            if witness := self._finished({**self.point, name: value}, name):
                if witness[name] == value:
                    break
                moot.append((value, witness))
        else:
            # Nothing in `moot` means that only the witness's own later knobs make this start legal.
            value, witness = moot[0] if moot else (wishes[0], self._witness)
        self.point[name], self._witness = value, witness
        return value

    def _finished(self, start: Point, last: str) -> Point | None:
        if self._witness[last] == start[last]:
            return self._witness
        if (key := (self._region, *start.values())) in self._dead_ends:
            return None
        near = {**self._witness, **start}
        if config := self._region.legal(near) or self._region.finished(start, near):
            return self._region.point(config)
        self._dead_ends.add(key)
        return None
