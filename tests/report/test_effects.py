"""The statistics of a report, on times whose causes are known."""

import itertools
import math
import statistics

import pytest
from msgspec.structs import asdict, replace

from mmatune.analysis.effects import Effects, knob_effects
from mmatune.analysis.insight import convergence_of
from mmatune.records import Trial
from mmatune.report.why import notable
from tests.report.invented import START, climb, history_of, planted_us


def effects_of(trials):
    return knob_effects(history_of(trials))


def timed(configs, cost=planted_us):
    return [Trial(config, "ok", time_us=cost(config)) for config in configs]


def test_without_noise_planted_effects_are_exact_and_the_rest_are_nothing():
    found = {effect.knob: effect for effect in effects_of(climb(400)).found}
    assert {knob for knob, effect in found.items() if effect.largest} == {"tile", "stages", "swizzle"}
    swizzle = found["swizzle"]
    assert (swizzle.mean, swizzle.largest) == pytest.approx((0.06, 0.06))
    assert (swizzle.slower, swizzle.faster) == (64, 128)


@pytest.mark.parametrize("seed", range(8))
def test_under_noise_the_planted_knobs_stand_out_and_no_other_does(seed):
    effects = effects_of(climb(300, noise=0.01, seed=seed))
    solid = [effect.knob for effect in notable(effects)]
    assert (set(solid[:2]), solid[2:]) == ({"tile", "stages"}, ["swizzle"])
    assert effects.noise == pytest.approx(0.027)


def test_a_knob_that_rides_along_with_a_good_one_gets_no_credit():
    slow = [replace(START, stages=2, raster="m", group=group) for group in range(1, 40)]
    fast = [replace(config, stages=5, raster="n") for config in slow]
    trials = timed([*slow, *fast, replace(fast[0], raster="m")])
    means = [statistics.mean(t.time_us for t in trials if t.config.raster == way) for way in "mn"]
    assert means[0] > 1.3 * means[1]
    found = {effect.knob: effect.mean for effect in effects_of(trials).found}
    assert found == pytest.approx({"stages": 0.36, "raster": 0, "group": 0})


def test_knobs_that_only_moved_together_are_called_unknown():
    effects = effects_of(timed([START, replace(START, stages=5, raster="n")]))
    assert (effects.found, effects.confounded) == ((), ("stages", "raster"))
    assert "tile" in effects.constant


def test_a_knob_that_matters_only_beside_another_is_found():
    def cost(config):
        return 100 + (50 if (config.raster == "n") != (config.release == "late") else 0)

    found = {effect.knob: effect.mean for effect in effects_of(climb(200, cost=cost)).found if effect.mean}
    assert found == pytest.approx({"raster": 0.5, "release": 0.5})


def test_the_figures_are_those_of_listing_every_pair():
    trials, gaps = climb(120, noise=0.02), {}
    for a, b in itertools.combinations(trials, 2):
        differing = {k for k, value in asdict(a.config).items() if value != getattr(b.config, k)} - {"instr"}
        if len(differing) == 1:
            gaps.setdefault(differing.pop(), []).append(abs(math.log(a.time_us / b.time_us)))
    found = effects_of(trials).found
    assert {effect.knob: effect.pairs for effect in found} == {knob: len(each) for knob, each in gaps.items()}
    for effect in found:
        expected = math.expm1(statistics.mean(gaps[effect.knob])), math.expm1(max(gaps[effect.knob]))
        assert (effect.mean, effect.largest) == pytest.approx(expected)


def test_too_few_trials_say_nothing():
    assert effects_of([]) == effects_of(timed([START])) == Effects()
    assert convergence_of(history_of([])) is None


def test_progress_is_the_trials_that_beat_all_before_them():
    convergence = convergence_of(
        history_of([Trial(START, "ok", time_us=t) for t in (200, 300, 100.5, 100.5, 100, 120)])
    )
    assert [(step.trial, step.time_us) for step in convergence.steps] == [(1, 200), (3, 100.5), (5, 100)]
    assert (convergence.total, convergence.close_at) == (6, 3)


def test_endless_small_gains_are_thinned_and_a_large_one_is_kept():
    times = [(9000 - i) * (1 if i < 4321 else 0.5) for i in range(5000)]
    convergence = convergence_of(history_of([Trial(START, "ok", time_us=time_us) for time_us in times]))
    assert (len(convergence.steps), len(convergence.sample) <= 300) == (100, True)
    assert {1, 4322, 5000} < {step.trial for step in convergence.steps}
