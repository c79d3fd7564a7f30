"""What may be reused, and what must be timed again."""

import dataclasses
import importlib.metadata
import re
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
from mmatune.tuning import staleness
from mmatune.tuning.cost_model import CostModel
from mmatune.tuning.evaluators import Context, OneCard
from mmatune.tuning.request import SearchRequest
from tests.cli import spawn
from tests.kernels import plan_for
from tests.tuning import SEARCH, SHAPES, query, results_of


@pytest.mark.sweep
def test_a_spoiled_final_is_run_again_and_another_drivers_times_are_not_reused(stub):
    def search(**options):
        stub.configure(**options)
        before = len(stub.log("cuModuleLoadData"))
        done = spawn(stub.env, *SEARCH, SHAPES[0], "--trials", 1)
        return *results_of(done), len(stub.log("cuModuleLoadData")) - before, done.stderr

    result, _, said = search(strangers=2)
    assert len(re.findall("GPU 0: 2 .*processes", said)) == 1
    assert result["disturbed"] == "final"
    on_a_trial = "1 [^;]*trials, 2 [^;]*processes[^;]*"
    assert re.fullmatch(
        f"[^;]*final[^;]*: 2 [^;]*processes[^;]*; .*{on_a_trial}", result["notes"]["disturbed"]
    )

    result, loads, said = search(clock_reasons=0x4, clocks_mhz=[1410])
    assert (result["trials"]["new"], loads) == (0, 1)
    assert re.search(f"1410 of 1980 MHz.*; .*{on_a_trial}$", result["notes"]["disturbed"])
    assert result["disturbed"] != "final"
    assert not re.search(r"\btimes\b", said + result["notes"]["disturbed"])  # a power cap spoils none
    assert search()[1] == 0

    result, loads, _ = search(driver_release="580.0.1")
    assert (result["target"]["driver"], result["trials"]["new"], loads) == ("580.0.1 (CUDA 13.0)", 1, 2)


@pytest.mark.sweep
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
def test_a_result_is_current_only_while_nothing_that_it_rests_on_changes(monkeypatch, change):
    plan = plan_for()
    trials, baselines = [Trial(plan.config, "failed")], ["cublas"]
    result = Result(
        plan.problem, Target("h100", "sm_90a", "13"), plan.config, True, 1, 0, "gpu", Counts(1, 0, 0, 1),
        baselines=(Baseline("cublas", 2.0),),
    )  # fmt: skip
    result = staleness.stamped(result, trials)
    assert staleness.is_current(result, trials, baselines)
    if change == "trial":  # retried, by a run that was killed before its final
        trials = [replace(trials[0], status="ok", time_us=0.5)]
    elif change == "code":
        monkeypatch.setattr(staleness, "code_digest", lambda *_: "another")
    elif change == "library":
        monkeypatch.setattr(importlib.metadata, "version", lambda _: "another")
    else:
        baselines.append("cublas-fast-accum")
    assert not staleness.is_current(result, trials, baselines)


def test_every_source_that_a_digest_lists_exists():
    listed = (*staleness._JUDGING, *machine._SHAPING, *machine._PREDICTING)
    missing = [place for place in listed if not any(file.is_file() for file in machine._sources(place))]
    assert missing == []


def status_after(**earlier):
    """Of a trial on a card, where every config gives the same binary."""
    plan = plan_for()
    compilers = SimpleNamespace(assemble=lambda _, trial: (replace(trial, binary="same"), None))
    card = SimpleNamespace(measure=lambda *_, **__: Timing(1.0, 0.0, 1, 1))
    context = Context(CostModel(SearchRequest(plan.problem, plan.gpu)), **earlier)
    return OneCard(compilers, card, context).evaluate(plan.config).status


@pytest.mark.parametrize(("resumed", "status"), [("duplicate", "ok"), ("ok", "duplicate")])
def test_a_duplicate_does_not_stand_for_its_binary(resumed, status):
    config = plan_for().config
    assert (
        status_after(resumed=[Trial(replace(config, stages=config.stages + 1), resumed, binary="same")])
        == status
    )


@pytest.mark.parametrize(("reason", "status"), [("spills", "ok"), ("emulator", "ok"), ("wrong", "failed")])
def test_only_what_the_card_found_is_kept_for_a_binary(reason, status):
    assert status_after(others=[Trial(plan_for().config, "failed", reason, binary="same")]) == status


@pytest.mark.parametrize("name", ["search/model/triton.json", "export/triton/limits.py"])
def test_predictions_go_stale_with_a_consumers_model(monkeypatch, name):
    shutil.copytree(machine._PACKAGE, "copy", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(machine, "_PACKAGE", Path("copy"))
    monkeypatch.setattr(machine, "code_digest", machine.code_digest.__wrapped__)
    digest = machine.generator_digest
    before = digest(measured=False), digest(measured=True)
    Path("copy", name).write_text("changed")
    assert digest(measured=False) != before[0]
    assert digest(measured=True) == before[1]
