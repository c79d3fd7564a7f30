from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import pytest

from mmatune.bench.cases import routed_plans, scaled_plans
from mmatune.bench.checklist import STEPS
from mmatune.bench.checklist.steps import Steps
from mmatune.isa.gpus import GPUS
from mmatune.problem import WEIGHTS
from mmatune.runtime.machine import Machine
from mmatune.verify.rules import check
from tests.stub_driver import ROOT


def test_every_step_of_the_checklist_has_work():
    tuner = SimpleNamespace(
        card=object(), machine=Machine(GPUS["a100"]), on_this_card=lambda request, _: request
    )
    steps = Steps(tuner, Path(), (), ROOT / "tests")
    assert [name for name in STEPS if not next(getattr(steps, name)(), None)] == []


@pytest.mark.parametrize("gpu", ["b200", "rtx5090"])
def test_the_scaled_kernels_have_each_format(gpu):
    plans = list(scaled_plans(GPUS[gpu]))
    assert not any(map(check, plans))
    assert {(p.problem.a, p.problem.scales) for p in plans} >= {
        ("e4m3", "mx"),
        ("e2m1", "mx"),
        ("e2m1", "nv"),
    }


@pytest.mark.sweep
@pytest.mark.parametrize("gpu", ["b200", "rtx5090"])
def test_blackwells_combinations_have_each_block_scaled_format_in_groups(gpu):
    plans = [plan for plan in islice(routed_plans(GPUS[gpu]), 36) if plan.problem.scale_format]
    assert not any(map(check, plans))
    assert len({(p.problem.a, p.problem.scales) for p in plans if p.problem.groups}) == 3


def test_the_combinations_have_every_format_alone_and_in_groups():
    plans = list(islice(routed_plans(GPUS["h100"]), 72))
    assert not any(map(check, plans))
    seen = {(p.config.family, p.problem.weights, bool(p.problem.groups), p.problem.scales) for p in plans}
    for family in "wgmma", "mma":
        assert seen >= {
            (family, name, is_grouped, "none") for name in WEIGHTS for is_grouped in (False, True)
        }
        assert seen >= {(family, None, True, scales) for scales in ("none", "tensor", "row", "block")}
    assert any(0 in p.counts and p.rows < p.m and p.gather for p in (plan.problem for plan in plans))
