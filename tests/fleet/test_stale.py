"""What may be reused, and what must be timed again."""

import dataclasses
import importlib.metadata
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from mmatune.isa.gpus import GPUS
from mmatune.records import Baseline, Counts, Result, Target, Trial
from mmatune.runtime import machine
from mmatune.runtime.machine import Machine
from mmatune.runtime.values import Timing
from mmatune.tune import settled
from mmatune.tune.request import SearchRequest
from mmatune.tune.trials import Trials
from tests.cli import spawn
from tests.fleet import SEARCH, SHAPES, query, results_of
from tests.kernels import plan_for


def test_a_spoiled_final_is_run_again_and_another_drivers_times_are_not_reused(stub):
    def search(**options):
        stub.configure(**options)
        before = len(stub.log("cuModuleLoadData"))
        done = spawn(stub.env, *SEARCH, SHAPES[0], "--trials", 1)
        return *results_of(done), len(stub.log("cuModuleLoadData")) - before, done.stderr

    result, _, said = search(strangers=2)
    assert said.count("GPU 0: 2 other processes were on the card, so times may be off") == 1
    assert result["notes"]["disturbed"] == (
        "the final's times may be off: 2 other processes were on the card; "
        "for 1 of the trials, 2 other processes were on the card"
    )

    result, loads, said = search(clock_reasons=0x4, clocks_mhz=[1410])
    assert (result["trials"]["new"], loads) == (0, 1)
    assert result["notes"]["disturbed"].endswith(
        "1410 of 1980 MHz, as is usual under a large GEMM; for 1 of the trials, 2 other processes were on the card"
    )
    assert "may be off" not in said + result["notes"]["disturbed"]
    assert search()[1] == 0

    result, loads, _ = search(driver_release="580.0.1")
    assert (result["target"]["driver"], result["trials"]["new"], loads) == ("580.0.1 (CUDA 13.0)", 1, 2)


def test_a_time_outlives_any_edit_that_leaves_its_kernel_and_the_method_alone(stub):
    package = shutil.copytree(
        machine._PACKAGE, "edited/mmatune", ignore=shutil.ignore_patterns("__pycache__")
    )
    env = stub.env | {"PYTHONPATH": f"{Path('edited').resolve()}:{stub.env['PYTHONPATH']}"}

    def after(name, old, new):
        path = Path(package, name)
        text = path.read_text()
        assert old in text
        path.write_text(text.replace(old, new, 1))
        (result,) = results_of(spawn(env, *SEARCH, SHAPES[0], "--trials", 3))
        return result["trials"]["new"], result["trials"]["reused"]

    assert after("codegen/kernel.py", "", "") == (3, 0)
    assert after("codegen/kernel.py", "\ndef ", "\n# A comment.\ndef ") == (0, 3)
    assert after("runtime/timer.py", "\ndef ", "\n# A comment.\ndef ") == (0, 3)
    assert after("codegen/kernel.py", "// mmatune:", "// Another comment:") == (0, 3)  # in the PTX
    one_launch = "shared_bytes=self.shared_bytes + 16 * (self.config.stages == {}),"
    ((stages,),) = query("select stages from trials where status = 'ok' limit 1")
    assert after("plan/base.py", "shared_bytes=self.shared_bytes,", one_launch.format(stages)) == (1, 2)
    assert after("runtime/values.py", "TIMING_METHOD = ", "TIMING_METHOD = 1 + ") == (3, 0)
    assert query("select count(*) from trials where status = 'ok' and not reused") == [(7,)]


def test_with_no_release_to_be_had_the_driver_is_known_by_its_bytes(stub):
    stub.configure(nvml=False)
    assert stub.probe().driver.startswith("build ")


def test_cards_of_one_name_and_other_limits_share_nothing():
    whole = GPUS["h100"]
    assert Machine(dataclasses.replace(whole, sm_count=114)).generator != Machine(whole).generator
    assert Machine(dataclasses.replace(whole, memory_bytes=1)).generator == Machine(whole).generator


@pytest.mark.parametrize("change", ["trial", "code", "library", "baseline"])
def test_a_result_stands_only_on_the_grounds_that_it_was_settled_on(monkeypatch, change):
    plan = plan_for()
    trials, baselines = [Trial(plan.config, "failed")], ["cublas"]
    result = Result(
        plan.problem, Target("h100", "sm_90a", "13"), plan.config, True, 1, 0, "gpu", Counts(1, 0, 0, 1),
        baselines=(Baseline("cublas", 2.0),),
    )  # fmt: skip
    result = settled.stamped(result, trials)
    assert settled.still_stands(result, trials, baselines)
    if change == "trial":  # retried, by a run that was killed before its final
        trials = [replace(trials[0], status="ok", time_us=0.5)]
    elif change == "code":
        monkeypatch.setattr(settled, "code_digest", lambda *_: "another")
    elif change == "library":
        monkeypatch.setattr(importlib.metadata, "version", lambda _: "another")
    else:
        baselines.append("cublas-fast-accum")
    assert not settled.still_stands(result, trials, baselines)


@pytest.mark.parametrize(("resumed", "status"), [("duplicate", "ok"), ("ok", "duplicate")])
def test_a_duplicate_does_not_stand_for_its_binary(monkeypatch, resumed, status):
    plan = plan_for()
    card = SimpleNamespace(measure=lambda *_, **__: Timing(1.0, 0.0, 1, 1))
    trials = Trials(SearchRequest(plan.problem, plan.gpu), None, card)
    monkeypatch.setattr(trials, "assemble", lambda trial: (replace(trial, binary="same"), None))
    trials.note(Trial(replace(plan.config, stages=plan.config.stages + 1), resumed, binary="same"))
    assert trials.evaluate(plan.config).status == status


@pytest.mark.parametrize(("reason", "status"), [("spills", "ok"), ("emulator", "ok"), ("wrong", "failed")])
def test_only_what_the_card_found_is_kept_for_a_binary(monkeypatch, reason, status):
    plan, card = plan_for(), SimpleNamespace(measure=lambda *_, **__: Timing(1.0, 0.0, 1, 1))
    known = [Trial(plan.config, "failed", reason, binary="same")]
    trials = Trials(SearchRequest(plan.problem, plan.gpu), None, card, known=known)
    monkeypatch.setattr(trials, "assemble", lambda trial: (replace(trial, binary="same"), None))
    assert trials.evaluate(plan.config).status == status


@pytest.mark.parametrize("name", ["search/model/triton.json", "api/consumers/triton.py"])
def test_predictions_go_stale_with_a_consumers_model(monkeypatch, name):
    shutil.copytree(machine._PACKAGE, "copy", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(machine, "_PACKAGE", Path("copy"))
    digest = machine.generator_digest.__wrapped__
    before = digest(measured=False), digest(measured=True)
    Path("copy", name).write_text("changed")
    assert digest(measured=False) != before[0]
    assert digest(measured=True) == before[1]
