"""An earlier search's winner never stands in for a later search that is unfinished."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

import mmatune as package
from mmatune.config import DEFAULTS, format_pins
from mmatune.errors import NoAnswerError
from mmatune.report.console import command
from mmatune.store import Store
from mmatune.tuning import compiler_pool as compilers
from mmatune.tuning.evaluators import NoCard
from mmatune.tuning.finals import Finals
from mmatune.tuning.request import SearchRequest
from mmatune.tuning.tuner import Tuner
from tests.cli import mmatune, words
from tests.field_cases.mishaps import die_at_call, in_child
from tests.store.test_database import execute

DB = Path("results/mmatune.db")
PINS = f"family=mma instr=16x8x16 tile=16x16x16 warps=1x1 {format_pins(DEFAULTS)}"
HEAVY, LIGHT = "16x32x32", "16x16x32"
LOOSE, STRICT = ("--max-error", "0.01"), ("--max-error", "0.001")


def search(*arguments, status=0):
    arguments = ["search", "--predict", "--set", PINS, "--trials", "2", *map(str, arguments)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["/bin/mmatune", *arguments])
        return mmatune(*arguments, status=status)


def workload(*arguments, **options):
    Path("my $shapes.csv").write_text("m,n,k,count\n16,32,32,2\n16,16,32,1\n")
    return search("--shapes", "my $shapes.csv", *arguments, **options)


def killed(*arguments):
    def doomed():
        evaluate, step = NoCard.evaluate, die_at_call(2)
        NoCard.evaluate = lambda *given: step() and evaluate(*given)
        search(*arguments)

    assert in_child(doomed) == signal.SIGKILL


def raising(owner, method, error, when=lambda *_: True):
    original, patch = getattr(owner, method), pytest.MonkeyPatch()

    def failing(*arguments, **options):
        if when(*arguments):
            raise error
        return original(*arguments, **options)

    patch.setattr(owner, method, failing)
    return patch


def interrupted(*arguments):
    patch = raising(Finals, "run", KeyboardInterrupt)
    try:
        search(*arguments, status=130)
    finally:
        patch.undo()


def failed(*arguments):
    """Its --pdl keeps it from reusing another search's trials."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compilers, "generate", lambda plan: "not PTX")
        search(*arguments, "--pdl", status=1)


def workload_stopped_at(shape, *arguments, error=KeyboardInterrupt, status=130):
    patch = raising(Tuner, "on_this_card", error, lambda _, request, *rest: request.problem.shape == shape)
    try:
        workload(*arguments, status=status)
    finally:
        patch.undo()


def offered(text):
    return [shlex.split(line)[1:] for line in text.splitlines() if line.startswith("  mmatune ")]


def withheld(*arguments, status=2):
    """The commands that `export` offers in place of its files."""
    done = mmatune("export", *arguments, "--out", "out", status=status)
    assert not Path("out").exists() and "unfinished" in done.stderr
    return offered(done.stderr)


def budget_of(*arguments):
    mmatune("export", *arguments, "--out", "taken")
    return budget_in("taken")


def budget_in(folder):
    return json.loads(Path(folder, "best.json").read_text())["results"][0]["max_error"]


@pytest.mark.parametrize(
    "stop", [killed, *(pytest.param(each, marks=pytest.mark.sweep) for each in (interrupted, failed))]
)
def test_export_offers_the_command_that_resumes_and_the_id_of_the_other(stop):
    search(LIGHT, *LOOSE)
    stop(LIGHT, *STRICT, "--trials", 6)
    for filters in ([LIGHT], ["--dtype", "bf16"], ["--gpu", "h100"], ["--search", 2], ["--format", "c"], []):
        resume, other = withheld(*filters)
        assert other[-2:] == ["--search", "1"]
    mmatune(*other)
    assert budget_in("out") == 0.01
    assert ("--retry-failed" in resume, resume.count("--db")) == (stop is failed, 1)
    mmatune(*resume)
    assert (budget_of(), execute(DB, "select count(*) from searches")) == (0.001, [(2,)])


def test_a_report_shows_the_unfinished_search_and_not_the_earlier_winner():
    search(LIGHT, *LOOSE)
    interrupted(LIGHT, *STRICT)
    for filters in ([], [LIGHT]):
        done = mmatune("report", *filters)
        assert "Winner" not in done.stdout and "--search 1" in words(done)
        assert "0.001" in offered(done.stdout)[0]
        document = json.loads(mmatune("report", *filters, "--json", "--html", "page.html").stdout)
        assert (document["results"], [each["state"] for each in document["unfinished"]]) == (
            [],
            ["interrupted"],
        )
        assert re.search(r"--search 1 .*<code>mmatune search .*0\.001", Path("page.html").read_text())
    assert "Winner" in mmatune("report", "--search", 1).stdout


@pytest.mark.sweep
def test_the_last_search_is_the_one_that_was_run_last():
    search(LIGHT, *LOOSE)
    interrupted(LIGHT, *STRICT)
    search(LIGHT, *LOOSE)
    assert budget_of() == 0.01
    search(LIGHT, *STRICT)
    assert budget_of() == 0.001
    search(LIGHT, *LOOSE)
    assert budget_of() == 0.01


def test_an_unfinished_search_of_another_shape_is_no_obstacle():
    search(HEAVY, *LOOSE)
    interrupted(LIGHT, *STRICT)
    assert budget_of(HEAVY) == 0.01
    assert withheld()[1][-2:] == ["--search", "1"]


@pytest.mark.sweep
def test_a_finished_search_that_was_taken_further_gives_its_old_winner_only_by_its_id():
    search(LIGHT, *LOOSE)
    interrupted(LIGHT, *LOOSE, "--trials", 4)
    resume, other = withheld()
    assert other[-2:] == ["--search", "1"] and budget_of("--search", 1) == 0.01
    reports = (json.loads(mmatune("report", *given, "--json").stdout) for given in ([], ["--search", 1]))
    assert [len(each["results"]) for each in reports] == [0, 1]
    mmatune(*resume)
    assert budget_of() == 0.01


def test_a_winner_that_has_failed_a_check_since_is_not_given_even_by_its_id():
    search(LIGHT, *LOOSE)
    interrupted(LIGHT, *LOOSE, "--trials", 4)
    with Store(DB, create=True) as store:
        (won,) = (trial for trial in store.trials(1) if trial.config == store.search(1).result.config)
        store.record(1, False, replace(won, status="failed", reason="wrong", time_us=None))
    assert len(withheld("--search", 1)) == 1
    assert json.loads(mmatune("report", "--search", 1, "--json").stdout)["results"] == []


@pytest.mark.sweep
def test_a_shape_that_a_stricter_workload_never_began():
    workload(*LOOSE)
    workload_stopped_at(LIGHT, *STRICT)
    assert budget_of(HEAVY) == 0.001
    for filters in ([], [LIGHT]):
        assert withheld(*filters)[1][-2:] == ["--search", "2"]
        document = json.loads(mmatune("report", *filters, "--json").stdout)
        assert 0.01 not in [result["max_error"] for result in document["results"]]
        assert [(each["problem"]["n"], each["state"]) for each in document["unfinished"]] == [(16, "waiting")]
        assert "--search 2" in words(mmatune("report", *filters))

    resume, partial = withheld("--all", status=1)
    mmatune(*partial, status=1)
    assert [path.parent.name for path in Path("out").glob("*/best.json")] == [f"{HEAVY}-bf16"]
    assert Path("out/left-out.txt").read_text().startswith(f"{LIGHT}-bf16")
    mmatune(*resume)
    mmatune("export", "--all", "--out", "out")
    assert [budget_in(folder) for folder in Path("out").glob("*-bf16")] == [0.001, 0.001]


@pytest.mark.sweep
def test_a_shape_that_a_stricter_command_of_several_never_began():
    search(HEAVY, LIGHT, *LOOSE)
    killed(HEAVY, LIGHT, *STRICT, "--trials", 6)
    assert [withheld(*filters)[1][-1] for filters in ([], [LIGHT])] == ["1", "2"]
    assert "Winner" not in mmatune("report", LIGHT).stdout
    search(*withheld(LIGHT)[0][1:])
    assert budget_of(LIGHT) == budget_of() == 0.001
    search(HEAVY, *STRICT, "--db", LIGHT)
    search(HEAVY, *STRICT)
    assert budget_of() == budget_of("--db", LIGHT) == 0.001


@pytest.mark.sweep
@pytest.mark.parametrize("command", [lambda *more: search(HEAVY, *more), workload], ids=["shape", "workload"])
def test_a_stricter_search_that_is_killed_while_it_sets_up(command):
    def doomed():
        SearchRequest.feasible = SearchRequest.error = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        command(*STRICT)

    command(*LOOSE)
    assert in_child(doomed) == signal.SIGKILL
    if command is workload:
        withheld("--all", status=1)
    search(*withheld()[0][1:])
    assert budget_of(HEAVY) == 0.001
    search(HEAVY, "--max-error", 0, status=1)  # a refusal leaves no mark
    assert budget_of(HEAVY) == 0.001


def test_a_workload_that_was_stopped_before_its_first_search():
    workload_stopped_at(HEAVY)
    assert [
        len(withheld(*given, status=status)) for given, status in (([], 2), (["--all", "--partial"], 1))
    ] == [1, 1]
    assert "my $shapes.csv" in offered(mmatune("report").stdout)[0]
    mmatune("report", "--html", "page.html")


@pytest.mark.sweep
def test_a_later_search_of_that_shape_is_exported():
    workload_stopped_at(LIGHT, *STRICT)
    search(LIGHT, *LOOSE)
    assert budget_of() == budget_of(LIGHT) == 0.01
    withheld("--all", status=1)


@pytest.mark.sweep
@pytest.mark.parametrize("more", [("--trials", 5), ("--time", 0.01)])
def test_a_workload_with_a_new_budget_has_yet_to_replace_its_winners(more):
    workload(*LOOSE)
    workload_stopped_at(LIGHT, *LOOSE)
    mmatune("export", "--all", "--out", "same")
    workload_stopped_at(LIGHT, *LOOSE, *more)
    assert withheld(LIGHT)[1][-2:] == ["--search", "2"]
    mmatune(*withheld("--all", status=1)[0])
    mmatune("export", "--all", "--out", "out")


@pytest.mark.sweep
def test_a_shape_of_a_workload_that_ended_with_no_answer():
    workload(*LOOSE)
    workload_stopped_at(HEAVY, *STRICT, error=NoAnswerError("no config passed"), status=1)
    assert budget_of() == 0.001
    assert withheld(HEAVY)[1][-2:] == ["--search", "1"]
    assert "--retry-failed" in withheld("--all", status=1)[0]


def test_a_search_from_python_is_resumed_by_its_settings():
    options = {"out_dtype": "f32", "alpha": -0.1, "bias": True, "ldd": 24, "batch": 2, "b_layout": "row"}
    patch = raising(Finals, "run", KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        package.tune(
            LIGHT,
            "f16",
            gpu="a100",
            pins=PINS,
            trials=1,
            max_error=1 / 300,
            inputs="normal",
            seed=7,
            **options,
        )
    patch.undo()
    mmatune(*withheld()[0], "--trials", 1)
    assert (budget_of(), execute(DB, "select count(*) from searches")) == (1 / 300, [(1,)])


@pytest.mark.sweep
def test_the_command_runs_from_another_folder_on_the_database_that_was_read(monkeypatch):
    interrupted(LIGHT, *STRICT, "--db=first.db")
    Path("it's\x1b[2J  here").mkdir()
    monkeypatch.chdir("it's\x1b[2J  here")
    shutil.move("../first.db", "moved.db")
    said = mmatune("export", "--db", "moved.db", "--out", "out", status=2).stderr
    (line,) = (line for line in said.splitlines() if line.startswith("  cd "))
    assert line.isprintable()
    script = f'mmatune() {{ {shlex.quote(sys.executable)} -m mmatune "$@"; }}; {line}'
    subprocess.run(["bash", "-c", script], check=True, capture_output=True)
    assert budget_of("--db", "moved.db") == 0.001 and not Path("../first.db").exists()
    assert "--db" in execute("moved.db", "select command from searches")[0][0]


@pytest.mark.parametrize("word", ["a b", "$(touch x)", "'", "a\nb", "é\x1b", os.fsdecode(b"\xff"), ""])
def test_any_text_stays_one_word_of_a_command(word):
    script = f'mmatune() {{ printf "%s|" "$@"; }}; {command([word])}'
    assert subprocess.run(["bash", "-c", script], capture_output=True).stdout == os.fsencode(word) + b"|"
