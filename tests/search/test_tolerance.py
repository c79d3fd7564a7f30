"""Narrowing to an error budget: on a made-up error, and then through a request on the real model."""

import random

import pytest

from mmatune.config import parse_pins
from mmatune.errors import NoAnswerError
from mmatune.isa.gpus import GPUS
from mmatune.problem import parse_problem
from mmatune.search.tolerance import tolerate
from mmatune.tuning.request import SearchRequest
from tests.search.test_families import space_for, values


def made_up(config):
    """Least at promote_k = 256."""
    run = config.promote_k or 4096 / config.split_k
    return 1e-6 * max(run / 256, 256 / run)


def test_both_ends_of_the_run_within_the_budget_are_found():
    tolerated = tolerate(space_for().regions[0], made_up, 2e-6)
    assert tolerated.region.values("promote_k") == (128, 256, 512)
    assert {config.promote_k for config in tolerated.over} == {16, 32, 64, 1024, 2048, None}


def test_a_loose_budget_costs_one_call():
    asked = []
    region = space_for().regions[0]
    kept = tolerate(region, lambda config: asked.append(config) or made_up(config), 1e-2).region
    assert (len(asked), kept.axes) == (1, region.axes)


@pytest.mark.parametrize(("shape", "reduce"), [("256x256x4096", "workspace"), ("8192x8192x4096", "cluster")])
def test_only_splits_are_left_if_nothing_else_will_do(shape, reduce):
    region = tolerate(space_for("promote_k=never tile=128x128x64", shape).regions[0], made_up, 4e-6).region
    first = next(region.walk())
    assert (region.values("split_k")[0], first.split_k, first.reduce) == (4, 4, reduce)


def request_for(settings, max_error, gpu="h100", dtype="e4m3", **problem):
    return SearchRequest(
        parse_problem("64x64x1024", dtype, **problem), GPUS[gpu], parse_pins([settings]), max_error
    )


def test_each_family_keeps_what_is_within_the_budget():
    request, rng = request_for("split_k=1", 1e-4, "a100", "f16"), random.Random(0)
    assert request.refusals == []
    request = request_for("split_k=1", 5e-4, "a100", "f16", acc="f16")
    assert values(request.space, "family") == ("mma",)  # wmma cannot promote
    assert max(request.error(request.space.sample(rng)) for _ in range(20)) <= 5e-4
    assert "family=wmma instr=16x16x16 promote_k=never gives" in request.refusals[0].example


def test_a_split_is_found_where_promotion_is_pinned_off():
    settings = "family=wgmma promote_k=never"
    unsplit = request_for(settings, 1).error(next(request_for(settings, 1).space.walk()))
    request = request_for(settings, unsplit / 1.5)
    assert 1 not in values(request.space, "split_k")
    assert request.error(next(request.space.walk())) <= request.max_error
    with pytest.raises(NoAnswerError, match=r"promote_k=never split_k=4$"):
        request_for(settings, unsplit / 100).feasible()
