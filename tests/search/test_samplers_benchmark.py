"""The samplers' benchmark, and the default sampler on one simulated card. No time here is a measurement."""

import json
import random
from math import inf

import pytest

from benchmarks import samplers
from benchmarks.simulation import MILD, SimulatedCard
from mmatune.bench.checklist.rows import append_row
from mmatune.bench.checklist.steps import Item
from mmatune.bench.landscapes import sub_grid, sub_space
from mmatune.bench.suite import quick_suite
from tests.search.test_space import GPU


def record(folder, plans):
    folder.mkdir()
    (folder / "machine.json").write_text(json.dumps({"target": {"gpu": "h100"}}))
    for plan in plans:
        row = {"status": "ok", "time_us": 10.0 + abs(plan.config.instr[1] - 64)}
        append_row(folder / "record.csv", Item(plan.problem, "first", plan, None).key | row)


def test_each_landscape_is_a_few_hundred_configs():
    assert [100 < len(sub_grid(problem, GPU)) < 600 for problem in quick_suite()[:6]] == [True] * 6


def test_every_sampler_is_replayed_on_a_complete_grid(tmp_path):
    record(tmp_path / "h100", sub_grid(quick_suite()[2], GPU))
    figures = list(samplers.figures(tmp_path, range(1)))
    after = [figure for figure in figures if "after 50 trials" in figure.what]
    assert [figure.value.startswith("median 0.0%") for figure in after] == [True] * 3
    assert [figure.met for figure in after] == [True, False, False]  # a tie is no win
    assert not any("simulated" in figure.what for figure in figures)


def test_an_incomplete_grid_is_not_replayed(tmp_path):
    record(tmp_path / "h100", sub_grid(quick_suite()[2], GPU)[:20])
    assert list(samplers.recorded(tmp_path, range(1))) == []


def test_a_simulated_card_is_not_the_model_and_does_not_depend_on_the_order_of_asking():
    space = sub_space(problem := quick_suite()[0], GPU)
    guided, configs = samplers.guided(space), [plan.config for plan in sub_grid(problem, GPU)]
    first, again, other = (SimulatedCard(space, guided.guesses, seed) for seed in (0, 0, 1))
    times = {config: first.timed_us(config) for config in configs}
    assert {c: again.timed_us(c) for c in random.Random(0).sample(configs, len(configs))} == times
    assert {config: other.timed_us(config) for config in configs} != times
    ratios = [first.time_us(c) / guided.cost(c) for c in configs if times[c] < inf]
    assert max(ratios) > 1.2 * min(ratios)


@pytest.mark.sweep
def test_the_default_sampler_beats_the_others_on_a_simulated_card():
    (landscape,) = samplers.simulated([0], MILD, samplers.SHAPES[:1])
    model, tpe, at_random = (samplers.search(landscape, name).time_us for name in ("model", "tpe", "random"))
    assert 0.99 * landscape.best_us < model < min(tpe, at_random, landscape.time_us(landscape.guesses[0]))
