from pathlib import Path
from types import SimpleNamespace

from mmatune.bench.checklist import STEPS
from mmatune.bench.checklist.steps import Steps
from mmatune.isa.gpus import GPUS
from mmatune.runtime.machine import Machine
from tests.stub_driver import ROOT


def test_every_step_of_the_checklist_has_work():
    tuner = SimpleNamespace(
        card=object(), machine=Machine(GPUS["a100"]), on_this_card=lambda request, _: request
    )
    steps = Steps(tuner, Path(), (), ROOT / "tests")
    assert [name for name in STEPS if not next(getattr(steps, name)(), None)] == []
