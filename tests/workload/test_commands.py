"""shapes, and search with --shapes."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import jsonschema
import pytest

from mmatune.cli.interrupts import Interrupts
from mmatune.config import DEFAULTS, format_pins
from mmatune.errors import NoAnswerError, ToolError
from mmatune.records import to_json
from mmatune.report.console import microseconds
from mmatune.tuning import runner
from mmatune.tuning.search import run_search
from mmatune.tuning.tuner import Tuner
from mmatune.verify import accuracy
from mmatune.workload.stored import latest_workload
from tests.cli import mmatune, words
from tests.cli.test_search import query
from tests.store.test_released_formats import VERSION_1, VERSION_2, database
from tests.workload.test_models import DENSE

DB = Path("results/mmatune.db")
SMALL = ["--predict", "--set", f"family=mma instr=16x8x16 tile=16x16x16 warps=1x1 {format_pins(DEFAULTS)}"]


@pytest.fixture(autouse=True)
def two_shapes(in_a_folder_of_its_own):
    Path("s.csv").write_text(
        "name,m,n,k,count\nlight,16,16,32,1\n[red]heavy\x1b,16,32,32,20\nagain,16,32,32,9\n"
    )


def search(*arguments, **options):
    return mmatune("search", "--shapes", "s.csv", *SMALL, *arguments, **options)


def fail_at(monkeypatch, shape, error):
    def failing(_, request, baselines):
        if request.problem.shape == shape:
            raise error
        return request

    monkeypatch.setattr(Tuner, "on_this_card", failing)


def test_a_workload_is_tuned_summed_up_stored_and_resumed():
    first = json.loads(search("16x16x32", "--trials", 2, "--json").stdout)
    jsonschema.validate(first, json.loads(mmatune("schema", "best").stdout))
    light, heavy = first["results"]
    assert (light["trials"]["new"], heavy["trials"]["new"]) == (1, 3)
    (total,) = first["workload"]["totals"]
    assert total["time_us"] == pytest.approx(2 * light["time_us"] + 29 * heavy["time_us"])
    assert json.loads(to_json(latest_workload(DB))) == first["workload"]

    before = query("select * from trials")
    again = search("16x16x32", "--trials", 2)
    assert query("select * from trials") == before
    assert query("select count(*) from workloads") == [(1,)]
    assert re.search(r"\[red]heavy\\x1b, 29 .* again .* 16x32x32", words(again))
    assert f"Total: {microseconds(total['time_us'])} µs predicted" in words(again)
    assert "Winner" not in again.stdout
    mmatune(*shlex.split(again.stdout.splitlines()[-1].removeprefix("Next: mmatune")))
    assert len(list(Path("kernels").glob("*/kernel.ptx"))) == 2


def test_a_workload_for_triton_says_whose_times_it_has():
    Path("s.csv").write_text("m,n,k\n64,64,64\n")
    pins = ["--gpu", "a100", "--predict", "--set", "tile=64x64x32 warps=2x2"]
    done = mmatune("search", "--shapes", "s.csv", *pins, "--for", "triton", "--trials", 1)
    assert "Triton's kernel" in words(done)
    assert done.stdout.endswith("export --all --out kernels --format triton\n")
    assert latest_workload(DB).consumer == "triton"


def test_the_workloads_of_released_databases(tmp_path):
    assert latest_workload(database(VERSION_1, tmp_path)) is None
    stored = latest_workload(database(VERSION_2, tmp_path))
    (shape,), (total,) = stored.shapes, stored.totals
    assert (shape.name, total.time_us) == ("qkv", pytest.approx(3 * shape.time_us))


def test_shapes_lists_a_model_from_its_folder():
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(DENSE | {"torch_dtype": "float16"}))
    listed = words(mmatune("shapes", "model", "--tokens", "1,16", "--tp", 2, "--gpu", "h100"))
    assert "16 tokens" in listed
    assert "qkv 16x1280x1024 6 f16 -> f16" in listed
    as_json = json.loads(mmatune("shapes", "model", "--tokens", 1, "--dtype", "bf16", "--json").stdout)
    assert {shape["problem"]["a"] for shape in as_json["shapes"]} == {"bf16"}


def test_bad_rows_are_all_named_before_any_slow_work(monkeypatch):
    monkeypatch.setattr(accuracy, "_error", None)
    rows = [
        "8,8,8,",
        "8,8,8,f32",
        "8,x,8,",
        "8,8,8,e4m3",
        "999999,999992,999992,",
        "8,8,2097152,",
        "8,8,8,f32",
    ]
    Path("s.csv").write_text("m,n,k,dtype\n" + "\n".join(rows))
    done = mmatune("search", "--shapes", "s.csv", "--gpu", "a100", "--json", status=2)
    *lines, last = done.stderr.splitlines()
    causes = ["tf32", "'x'", "sm_89", "memory", "1048576", "tf32"]
    for number, (line, cause) in enumerate(zip(lines, causes, strict=True), 3):
        assert line.startswith(f"mmatune: s.csv line {number}: ")
        assert cause in line
    assert ("6 of 7" in last, done.stdout, DB.exists()) == (True, "", False)


def test_a_row_beyond_the_error_budget_is_the_answer_no():
    Path("s.csv").write_text("m,n,k,dtype\n8,8,64,s8\n8,8,64,bf16\n")
    done = mmatune(
        "search", "--shapes", "s.csv", "--predict", "--set", "family=mma", "--max-error", 0, status=1
    )
    assert done.stderr.startswith("mmatune: s.csv line 3: ") and "error budget" in done.stderr
    assert not DB.exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "MxNxK"),
        (["8x8x8", "--tp", 2], "--tp"),
        (["--shapes", "none.csv"], "none.csv"),
        (["--shapes", "."], ". has no config.json"),
        (["--shapes", "s.csv", "8x8"], "argument 8x8: "),
        (["--shapes", "s.csv", "--dtype", "f17"], "other row"),
    ],
)
def test_bad_usage(arguments, cause):
    (line,) = mmatune("search", *arguments, status=2).stderr.splitlines()
    assert cause in line


def test_a_shape_with_no_answer_costs_only_itself(monkeypatch):
    fail_at(monkeypatch, "16x32x32", NoAnswerError("nothing passed"))
    printed = json.loads(search("--trials", 1, "--json", status=1).stdout)
    assert [result["problem"]["n"] for result in printed["results"]] == [16]
    assert [(each["state"], each["detail"]) for each in printed["unfinished"]] == [
        ("failed", "nothing passed")
    ]
    assert "s.csv line 3: nothing passed" in words(mmatune("report"))
    assert "Winner" in mmatune("search", "16x32x32", "16x16x32", *SMALL, "--trials", 1, status=1).stdout


def test_a_broken_machine_still_shows_what_was_finished(monkeypatch):
    fail_at(monkeypatch, "16x16x32", ToolError("the GPU has gone"))
    done = search("--trials", 1, status=2)
    assert "1 of 2" in words(done)
    assert done.stderr.endswith("mmatune: the GPU has gone\n")


def test_a_stopped_run_does_not_spend_its_time_twice(monkeypatch):
    with monkeypatch.context() as patch:
        fail_at(patch, "16x16x32", KeyboardInterrupt)
        assert "1 of 2" in search("--time", 1e-6, status=130).stderr
    budgets = []
    monkeypatch.setattr(
        runner, "run_search", lambda tuner, job: budgets.append(job.budget.seconds) or run_search(tuner, job)
    )
    results = json.loads(search("--time", 1e-6, "--json").stdout)["results"]
    assert [result["trials"]["new"] for result in results] == [1, 0]
    assert [seconds is None for seconds in budgets] == [True, False]


def test_ctrl_c_from_a_terminal():
    command = [sys.executable, "-m", "mmatune", "search", "16x16x32", "--predict", "--time", "600", "--json"]
    run = subprocess.Popen(
        [*command, "--set", "family=mma tile=16x16x32"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        while run.poll() is None and not has_trials():
            time.sleep(0.02)
        os.killpg(run.pid, signal.SIGINT)
        os.killpg(run.pid, signal.SIGINT)
        out, errors = run.communicate(timeout=120)
    finally:
        run.kill()
    assert (run.returncode, "Traceback" in errors) == (130, False)
    assert "unchecked" in errors
    assert "resume" in errors
    (unfinished,) = json.loads(out)["unfinished"]
    assert (unfinished["state"], unfinished["measured"]) == ("interrupted", False)
    assert unfinished["unchecked_best"]["time_us"] > 0
    with pytest.raises(ProcessLookupError):
        os.killpg(run.pid, 0)


def has_trials():
    with suppress(Exception):
        return DB.exists() and query("select count(*) from trials where status = 'ok'")[0][0] >= 2


@pytest.fixture
def interrupts():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with Interrupts() as inside:
        yield inside
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_before_the_work_stops_it_from_starting(interrupts):
    signal.raise_signal(signal.SIGINT)
    interrupts.stoppably(lambda: pytest.fail("the work began"))
    assert interrupts.asked


def test_ctrl_c_lets_a_held_step_and_the_cleaning_up_finish(interrupts):
    steps = []

    def work():
        try:
            with interrupts.held():
                signal.raise_signal(signal.SIGINT)
                steps.append("held")
            steps.append("next")
        finally:
            signal.raise_signal(signal.SIGINT)
            steps.append("cleaned")
            raise ToolError("ptxas was killed")

    interrupts.stoppably(work)
    assert steps == ["held", "cleaned"]
