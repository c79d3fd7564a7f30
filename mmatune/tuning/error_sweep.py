"""Fast configs for other errors than a search's best has."""

from collections.abc import Iterator, Mapping, Sequence
from math import inf

from mmatune.config import Config
from mmatune.records import Trial
from mmatune.search.region import Region
from mmatune.tuning.cost_model import CostModel
from mmatune.tuning.ranking import NEARLY_AS_FAST, is_clearly_less
from mmatune.verify.accuracy import Summation

LESS_ERROR = 1.25  # a smaller gain is not worth a config of its own
FALLBACKS = 3  # in case ptxas refuses a config
_SEEDS = 4  # of the search's best tiles, from which to look for configs of another error
_STEPS = 3  # of a climb
_SPLITS = (2, 4, 8, 16)


def more_accurate_configs(model: CostModel, trials: Mapping[Config, Trial]) -> list[Config]:
    """Untried configs with clearly less error than the fastest trial, that the model finds nearly as fast.

    The most accurate comes first. A search that only chased time would never meet them.
    """
    request = model.request
    times = {config: trial.time_us for config, trial in trials.items() if trial.time_us}
    fastest = min(times, key=times.__getitem__, default=None)
    if fastest is None or not (error := request.error(fastest)):
        return []
    longest = NEARLY_AS_FAST * model.cost(fastest)
    firsts = (ranked[0] for ranked in ErrorSweep(model, fastest, times).choices())
    close = [config for config in firsts if config not in trials and model.cost(config) <= longest]
    accurate = (config for config in close if is_clearly_less(request.error(config), error))
    return sorted(accurate, key=request.error)


class ErrorSweep:
    """Looks, by the cost model alone, for a fast config for each way of summing that the pins allow."""

    def __init__(self, model: CostModel, first: Config, times: Mapping[Config, float]) -> None:
        """It starts from `first`, and from the best tiles among the `times` of a search."""
        slowest_first = sorted(times, key=times.__getitem__, reverse=True)
        best_of_tile = {config.tile[:2]: config for config in slowest_first}
        seeds = [first, *sorted(best_of_tile.values(), key=times.__getitem__)[:_SEEDS]]
        self._request, self._cost = model.request, model.cost
        self._seeds = list(dict.fromkeys(seeds))

    def choices(self) -> Iterator[list[Config]]:
        """For each, a few configs with the fastest first."""
        request, family = self._request, self._seeds[0].family
        deepest = {region.kind.family: region for region in reversed(request.legal.regions)}
        seen: set[Summation] = set()
        for whole in sorted(deepest.values(), key=lambda region: region.kind.family != family):
            least = inf
            for promote_k in sorted(whole.values("promote_k") or [None], key=lambda value: -(value or inf)):
                region = whole.narrowed({"promote_k": [promote_k]})
                plain = next(region.walk(), None)
                if plain is None or (summation := Summation.of(region.plan(plain))) in seen:
                    continue
                seen.add(summation)
                if (
                    error := request.error(plain)
                ) > LESS_ERROR * least:  # the totals' rounding has taken over
                    break
                if error * LESS_ERROR >= least:  # promoting more often costs time
                    continue
                ranked = self._ranked(region, plain, from_plain=least == inf)
                yield ranked
                if least == inf and whole.kind.family == family:
                    yield from self._split(region, ranked[0])
                least = error

    def _ranked(self, region: Region, plain: Config, from_plain: bool) -> list[Config]:
        """`from_plain` also climbs from the plainest config, since with no second accumulator larger tiles fit."""
        seeds = (seed for seed in self._seeds if seed.family == region.kind.family)
        near = [plain, *(next(region.walk(near=region.point(seed)), plain) for seed in seeds)]
        found = self._climbed(region, near) + (self._climbed(region, [plain]) if from_plain else [])
        best_of_tile = {config.tile[:2]: config for config in sorted(found, key=self._cost)[::-1]}
        ranked = sorted(best_of_tile.values(), key=self._cost)[:FALLBACKS]
        self._seeds = list(dict.fromkeys([*self._seeds, ranked[0]]))
        return ranked

    def _climbed(self, region: Region, starts: Sequence[Config]) -> list[Config]:
        found = list(starts)
        for _ in range(_STEPS):
            best = min(found, key=self._cost)
            found += region.neighbours(best)
            if min(found, key=self._cost) == best:
                break
        return found

    def _split(self, region: Region, config: Config) -> Iterator[list[Config]]:
        """Splitting K shortens each chain as promotion does, and needs no second accumulator."""
        point = region.point(config) | {"stream_k": False}
        ways: list[dict[str, object]] = [{"reduce": "workspace"}, {"reduce": "cluster", "cluster": (1, 1)}]
        for splits in (s for s in _SPLITS if s in region.values("split_k")):
            if found := list(filter(None, (region.legal(point | way | {"split_k": splits}) for way in ways))):
                yield sorted(found, key=self._cost)
