"""The default error budget, and which of a final's configs wins."""

from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace

from mmatune.config import parse_pins
from mmatune.errors import NoAnswerError
from mmatune.isa.gpus import GPUS
from mmatune.problem import parse_problem
from mmatune.records import Trial
from mmatune.runtime.values import Timing
from mmatune.tuning.cost_model import CostModel
from mmatune.tuning.error_sweep import more_accurate_configs
from mmatune.tuning.ranking import Finalist, ranked
from mmatune.tuning.request import SearchRequest
from mmatune.verify.accuracy import Summation, relative_error
from tests.cli import mmatune, result_of, words
from tests.kernels import plan_for

H100 = GPUS["h100"]


def request_for(shape, dtype, pins="", inputs=None, gpu=H100, **options):
    return SearchRequest(
        parse_problem(shape, dtype, **options), gpu, parse_pins([pins] if pins else []), inputs=inputs
    )


@pytest.mark.parametrize(
    ("dtype", "options", "gpu", "family", "promote_k"),
    [
        ("e4m3", {}, "h100", "wgmma", 128),
        ("e5m2", {"acc": "f16"}, "l40s", "mma", 128),
        ("bf16", {}, "h100", "wgmma", None),
        ("f16", {"acc": "f16"}, "a100", "mma", None),
        ("s8", {}, "h100", "wgmma", None),
    ],
)
def test_the_default_budget_is_cublas_own_error(dtype, options, gpu, family, promote_k):
    request = request_for("64x64x1024", dtype, gpu=GPUS[gpu], **options)
    theirs = relative_error(Summation.by(request.problem, request.gpu, family, 32, promote_k), 1024)
    assert theirs <= request.error_budget <= 1.16 * theirs
    assert (request.space.regions[0].values("promote_k") or [None])[-1] == promote_k


@pytest.mark.sweep
def test_the_default_is_never_above_a_hundredth():
    request = request_for("64x64x131072", "f16", acc="f16", gpu=GPUS["a100"])
    assert request.error_budget == 1e-2
    assert None not in request.space.regions[0].values("promote_k")


def test_on_a_users_tensors_fp8_is_still_promoted(tmp_path):
    np.save(path := tmp_path / "x.npy", np.random.default_rng(0).standard_normal((40, 2048)))
    request = request_for("64x64x2048", "e4m3", "family=wgmma", f"{path},{path}")
    assert request.space.regions[0].values("promote_k")[-1] == 128


def test_pins_that_choose_an_accuracy_are_honoured_and_others_do_not_give_it_away():
    assert request_for("64x64x1024", "e4m3", "promote_k=512").feasible().error_budget == 1e-2
    assert None in request_for("64x64x1024", "bf16", "instr=16x8x8").space.regions[0].values("promote_k")
    no_room = "instr=64x256x32 tile=128x256x128 warps=8x1 split_k=1"
    with pytest.raises(NoAnswerError, match="--max-error"):
        request_for("256x256x1024", "e4m3", no_room).feasible()


@pytest.mark.parametrize(
    ("times_and_errors", "spread_us", "winner"),
    [
        ([(100, 5e-4), (100.9, 1e-7)], None, 1),
        ([(100, 5e-4), (101.2, 1e-7)], None, 0),
        ([(100, 5e-4), (100.1, 4e-4)], None, 0),  # not clearly more accurate
        ([(100, 5e-4), (100.3, 1.2e-7), (100.6, 1e-7), (103, 1e-9)], None, 1),
        ([(100, 5e-4), (102, 1e-7)], 6.0, 1),  # within the noise
        ([(100, 0), (100.5, 0)], None, 0),
    ],
)
def test_among_the_fastest_a_clearly_more_accurate_config_wins(times_and_errors, spread_us, winner):
    config = plan_for().config
    finalists = [
        Finalist(
            Trial(replace(config, stages=2 + index), "ok", predicted_us=time_us),
            None,
            SimpleNamespace(time_us=time_us),
            error,
            spread_us and Timing(time_us, spread_us, 31, 8),
        )
        for index, (time_us, error) in enumerate(times_and_errors)
    ]
    assert ranked(finalists)[0] is finalists[winner]


def test_a_search_looks_for_accuracy_that_its_fastest_trial_could_have_for_nothing():
    settings = "instr=64x16x16 tile=64x16x64 warps=4x1 stages=8 split_k=1 swap=no"
    model = CostModel(request_for("16x8192x2048", "bf16", settings))
    plain = plan_for(settings).config
    found = more_accurate_configs(model, {plain: Trial(plain, "ok", time_us=model.cost(plain))})
    assert found
    assert all(2 * model.request.error(each) <= model.request.error(plain) for each in found)
    assert all(model.cost(each) <= 1.025 * model.cost(plain) for each in found)


@pytest.mark.heavy
def test_a_long_fp8_sum_is_promoted_as_often_as_in_cublas_and_the_report_prices_less(tmp_path):
    db = ["--db", tmp_path / "trials.db"]
    result = result_of(mmatune("search", "4096x4096x7168", "--dtype", "e4m3", "--trials", 30, "--json", *db))
    assert (result["config"]["promote_k"], result["rel_error"] < result["max_error"] < 6e-4) == (128, True)
    assert "--max-error 0.0017 would save" in words(mmatune("report", *db))


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", ["e4m3", "bf16"])
def test_a_decode_shape_takes_the_accuracy_that_costs_it_nothing(tmp_path, dtype):
    arguments = ["16x4096x4096", "--dtype", dtype, "--trials", 20, "--json", "--db", tmp_path / "trials.db"]
    result = result_of(mmatune("search", *arguments))
    assert (result["rel_error"] < 1e-6, result["trials"]["new"]) == (True, 20)
    assert result["time_us"] <= 1.01 * min(leader["time_us"] for leader in result["leaders"])
