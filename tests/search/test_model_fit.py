"""Fitting. The made-up card here tests the optimiser; only the public timings judge the model."""

import csv
import json
import re

import numpy as np
import pytest

from benchmarks import model as benchmark
from mmatune.isa.gpus import GPUS
from mmatune.search.model import constants_for, predict, refit, triton
from mmatune.search.model.constants import CEILINGS
from tests.search.test_model import CUBE, varied_plans
from tests.shared_data import needs_shared

H100 = constants_for(GPUS["h100"])
OTHER_CARD = H100._replace(launch_us=5, async_share=0.7, l2_rate=4000, workspace_rate=14, dram_share=0.7)
SHAPES = (CUBE, "16x4096x4096", "512x512x8192", "4096x4096x256", "256x256x256")


def times_on(constants, plans):
    return np.array([predict(plan, constants).time_us for plan in plans])


def samples_from_other_card(each):
    """With 2% noise, and one time in ten several times too long."""
    plans, rng = [plan for shape in SHAPES for plan in varied_plans(shape, each)], np.random.default_rng(0)
    noise = rng.lognormal(0, 0.02, len(plans)) * np.where(rng.random(len(plans)) < 0.1, 5, 1)
    return list(zip(plans, times_on(OTHER_CARD, plans) * noise, strict=True))


def error_on_a_new_shape(constants):
    plans = varied_plans("2048x3072x1024", 50, seed=1)
    return np.abs(np.log(times_on(constants, plans) / times_on(OTHER_CARD, plans))).mean()


def test_more_samples_bring_a_refit_closer_in_spite_of_outliers():
    none, few, many = (
        error_on_a_new_shape(refit(samples_from_other_card(each), H100)) for each in (0, 2, 60)
    )
    assert many < few < none
    assert many < 0.02 < 0.1 < none


def test_without_usable_samples_the_prior_stands():
    plan = varied_plans(CUBE, 1)[0]
    assert refit([], OTHER_CARD) == OTHER_CARD
    assert refit([(plan, 0.0), (plan, float("nan")), (plan, float("inf"))], H100) == H100


def test_one_wild_sample_moves_little():
    plan = varied_plans(CUBE, 1)[0]
    constants = refit([(plan, 100 * predict(plan).time_us)], H100)
    assert 1 < predict(plan, constants).time_us / predict(plan).time_us < 1.2


def test_times_past_the_roofline_do_not_take_the_constants_there():
    plans = varied_plans(CUBE, 100)
    constants = refit(list(zip(plans, times_on(H100, plans) * 0.6, strict=True)), H100)
    assert constants.async_share == pytest.approx(1)
    assert all(getattr(constants, name) <= ceiling + 1e-9 for name, ceiling in CEILINGS.items())


def test_scores_of_a_worked_example():
    scores = benchmark.score([(np.array([1.0, 2, 3, 4]), np.array([20.0, 16, 12.5, 10]))])
    assert scores == pytest.approx((0.5, 0.8, 0, -1))
    assert scores.meet(benchmark.Scores(0.5, 0.8, 0, -1))
    assert not scores.meet(benchmark.Scores(0.501, 0.8, 0, -1))


def test_a_record_is_read_and_each_shape_held_out(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(benchmark, "MEASURED", tmp_path / "absent")
    assert benchmark.main([], tmp_path) == 1
    assert "results/*/record.csv" in capsys.readouterr().out

    samples, folder = samples_from_other_card(8), tmp_path / "card"
    folder.mkdir()
    (folder / "machine.json").write_text(json.dumps({"target": {"gpu": "h100"}}))
    with (folder / "record.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(
            ["shape", "a", "b", "out", "a_layout", "b_layout", "config", "case", "status", "time_us"]
        )
        for plan, time_us in samples:
            key = [plan.problem.shape, "bf16", "bf16", "bf16", "row", "col", plan.config]
            writer.writerows(
                [[*key, "first", "ok", time_us], [*key, "again", "ok", 1], [*key, "first", "refused", ""]]
            )
    assert [
        each for group in benchmark.read_record(folder / "record.csv").values() for each in group
    ] == samples

    fitted_to = []
    monkeypatch.setattr(
        benchmark, "refit", lambda s, prior: fitted_to.append({p.problem.shape for p, _ in s}) or prior
    )
    benchmark.main([], tmp_path)
    assert fitted_to == [set(SHAPES) - {shape} for shape in SHAPES]
    assert re.search(r"refit.* \d\.\d{3}, ", capsys.readouterr().out)


@pytest.mark.sweep
@needs_shared
@pytest.mark.parametrize(
    ("card", "problems", "wave"), [("h100", 1270, (0.88, 0.94)), ("a100", 2757, (0.89, 0.98))]
)
def test_the_committed_constants_meet_the_goal_on_held_out_shapes(card, problems, wave):
    gpu, landscapes = GPUS[card], benchmark.read_triton(card)
    # The problems and the scoring are those of the published baseline.
    assert len(landscapes) == problems
    assert benchmark.judge(landscapes, benchmark.wave_times(landscapes, gpu))[:2] == pytest.approx(
        wave, abs=0.007
    )

    held_out = [each for each in landscapes if each.held_out]
    scores = benchmark.judge(held_out, benchmark.model_times(held_out, gpu, triton.fitted_constants(gpu)))
    assert scores.meet(benchmark.GOALS[card, "constants fitted to Triton"])
