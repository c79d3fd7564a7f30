"""Assigning jobs to workers that only pretend to search, and a workload's log of what they find."""

import threading
import time
from dataclasses import replace as changed
from functools import partial
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from mmatune.cli.interrupts import Interrupts
from mmatune.cli.running import Run
from mmatune.errors import NoAnswerError, ToolError
from mmatune.problem import parse_problem
from mmatune.records import Counts, Result, SearchKey, Use, Workload, WorkloadShape
from mmatune.report.console import console
from mmatune.report.page.workload import workload_part
from mmatune.report.workload import print_workload
from mmatune.runtime.footprint import NoRoomError
from mmatune.runtime.machine import Machine, describe
from mmatune.runtime.pool import Pool
from mmatune.runtime.values import Device
from mmatune.store import Store
from mmatune.tuning import runner as runners
from mmatune.tuning.distributed import pool as workers
from mmatune.tuning.distributed.messages import LostError, Ready, Report, Setup
from mmatune.tuning.events import Failed, Notice, SearchStarted, Won
from mmatune.tuning.job import Budget, Job
from mmatune.tuning.request import SearchRequest
from mmatune.tuning.runner import Runner
from mmatune.tuning.workload_log import WorkloadLog
from mmatune.workload.stored import latest_workload
from mmatune.workload.totals import with_winner
from tests.kernels import plan_for

DB = Path("runs.db")
CARD = Device("NVIDIA H100 80GB HBM3", "sm_90a", 132, 232_448, 2**25, 2**36, 1980, 3e12, "580.0")
H100 = Machine(describe(CARD), CARD)
OTHER = Machine(H100.gpu, replace(CARD, name="NVIDIA H100 NVL"))
NO_CARD = Machine(H100.gpu, why_predicted="the card here is an A100, not h100")
PROBLEMS = [parse_problem(f"64x{n}x64", "bf16") for n in (48, 32, 16)]
REQUESTS = [SearchRequest(problem, H100.gpu) for problem in PROBLEMS]
JOBS = [Job(request, Budget(1)) for request in REQUESTS]
SETUP = Setup(None, tuple(PROBLEMS), seed=0, kernel_limit_s=1)
WORKLOAD = Workload("w.csv", tuple(WorkloadShape(p, (Use("", 1, None, "w.csv"),)) for p in PROBLEMS))


def stored(problem, machine=H100, **notes):
    measured, counts = machine.device is not None, Counts(1, 0, 0, 0)
    result = Result(problem, machine.target, plan_for().config, measured, 2.0, 0, "gpu", counts, notes=notes)
    with Store(DB, create=True) as store:
        search = store.begin(SearchKey(problem, machine.target, measured, "code", False, "", 1, None, 0))
        store.finish(search, result, [])
    return result


class Link:
    def __init__(self, search, machine=H100, late_s=0):
        self.name, self._search, self._machine, self._late_s = "a worker", search, machine, late_s

    def exchange(self, message):
        if isinstance(message, Setup):
            time.sleep(self._late_s)
            return Report(Ready(self._machine, self._machine.target))
        if isinstance(message, Job):
            self._job = message
            return Report(SearchStarted(message.request.problem, message.budget, measured=True))
        return Report(self._search(self._job))

    def kill(self):
        pass

    close = kill


def win(job):
    return Won(stored(job.request.problem), (), reused=True)


def full(_):
    return NoRoomError("no room")


def run_on(*links, jobs=JOBS):
    """The counts of jobs that won and that failed, and the notices."""
    events = []
    Runner(H100, DB)._on_workers(SETUP, [partial(Link, *link) for link in links], jobs, events.append)
    won, failed, notices = ([e for e in events if isinstance(e, kind)] for kind in (Won, Failed, Notice))
    return len(won), len(failed), [notice.text for notice in notices]


def test_a_job_that_keeps_losing_workers_outside_any_trial_is_given_up():
    def search(job):
        if job.request.problem == PROBLEMS[0]:
            raise LostError("killed")
        return win(job)

    won, failed, notices = run_on([search])
    assert (won, failed, ["killed" in text for text in notices]) == (2, 1, [True] * 5)


def test_a_worker_without_room_is_left_out_unless_it_is_the_last():
    won, failed, (notice,) = run_on([full], [win])
    assert (won, failed, "no room" in notice) == (3, 0, True)
    assert run_on([full], [full])[:2] == (0, 3)


def test_so_is_a_pools_card():
    def on_one(card):
        if card.device.ordinal == 0:
            raise NoRoomError("no room")
        return card.device.ordinal

    def on_none(_):
        raise NoRoomError("no room")

    said, cards = [], [CARD, replace(CARD, ordinal=1)]
    with Pool(cards, seed=0, time_limit_s=1, on_condition=print, tell=said.append) as pool:
        assert pool._on_any(on_one) == 1
        with pytest.raises(NoRoomError):
            pool._on_any(on_none)
        assert (pool._on_any(on_one), len(said)) == (1, 1)


def test_a_worker_that_cannot_measure_does_not_start_the_wait_for_stragglers(monkeypatch):
    monkeypatch.setattr(workers, "_STRAGGLER_S", 0)
    connects = [partial(Link, win, NO_CARD), partial(Link, win, H100, 0.2)]
    with workers.WorkerPool(SETUP, print) as pool:
        pool.start(connects)
        assert [ready.machine for ready in pool.ready.values()] == [H100]


def test_a_winner_is_kept_though_an_earlier_shape_never_ends(monkeypatch, capsys):
    stopped, rows = threading.Event(), []

    def search(job):
        if job.request.problem == PROBLEMS[1]:
            return win(job)
        if job.request.problem == PROBLEMS[0]:
            rows.append(latest_workload(DB))
            stopped.wait(60)
        stopped.set()
        return ToolError("the card has gone")

    monkeypatch.setattr(runners, "choose_cards", lambda *_: [H100, H100])
    monkeypatch.setattr(runners, "LocalLink", lambda _: Link(search))
    runner, run = Runner(H100, DB, devices="all"), Run(Interrupts(), DB, as_json=False)
    run.tune(runner, JOBS, WorkloadLog(WORKLOAD, JOBS, runner))
    with pytest.raises(ToolError):
        run.conclude()
    assert rows[0].source == "w.csv"
    assert [shape.time_us for shape in latest_workload(DB).shapes] == [None, 2.0, None]
    assert "1 of 3" in capsys.readouterr().out


def on_a_cluster(machine=NO_CARD, budget=None):
    jobs = [changed(job, budget=budget or job.budget) for job in JOBS]
    return WorkloadLog(WORKLOAD, jobs, Runner(machine, DB, ray="unused:1"))


@pytest.mark.parametrize("earlier", [NO_CARD, OTHER])
def test_times_of_another_kind_or_card_are_not_summed(earlier):
    on_a_cluster()(Won(stored(PROBLEMS[0], earlier), ()))
    assert on_a_cluster(changed(NO_CARD, predict=True)).workload.totals[0].finished == 0
    log = on_a_cluster()
    assert (log.workload.totals[0].finished, log.workload.measured) == (1, earlier is OTHER)
    log(SearchStarted(PROBLEMS[1], Budget(1), measured=True))
    assert latest_workload(DB).totals[0].finished == (earlier is OTHER)
    log(Won(stored(PROBLEMS[1]), ()))
    assert [shape.time_us for shape in latest_workload(DB).shapes] == [None, 2.0, None]


def test_the_chosen_cards_name_the_workload(monkeypatch):
    monkeypatch.setattr(runners, "choose_cards", lambda *_: [OTHER])
    WorkloadLog(WORKLOAD, JOBS, Runner(H100, DB))(Won(stored(PROBLEMS[0]), ()))
    log = WorkloadLog(WORKLOAD, JOBS, Runner(H100, DB, devices="1"))
    assert log.workload.totals[0].finished == 0


@pytest.mark.parametrize(("earlier", "again"), [(H100, False), (OTHER, True)])
def test_a_shape_has_its_time_again_only_on_another_card(earlier, again):
    budget, given = Budget(None, 600), []
    on_a_cluster(budget=budget)(Won(stored(PROBLEMS[0], earlier), ()))
    jobs = [job for job in on_a_cluster(budget=budget).jobs if job.request.problem == PROBLEMS[0]]
    run_on([lambda job: given.append(job.budget.seconds) or win(job)], jobs=jobs)
    assert [seconds is not None for seconds in given] == [again]


@pytest.mark.parametrize(("error", "finished"), [(NoRoomError, 1), (NoAnswerError, 0)])
def test_a_full_card_does_not_cost_an_earlier_winner(error, finished):
    on_a_cluster()(Won(stored(PROBLEMS[0]), ()))
    on_a_cluster()(Failed(PROBLEMS[0], error("why")))
    assert latest_workload(DB).totals[0].finished == finished


def test_an_earlier_releases_spoiled_times_are_flagged_and_a_power_cap_is_not(capsys):
    log = on_a_cluster()
    # What earlier releases stored, so these words are a format.
    notes = [
        "the final's times may be off: heat",
        "the power cap",
        "the power cap; for 2 of the trials, a stranger",
    ]
    for problem, note in zip(PROBLEMS, notes, strict=True):
        log(Won(stored(problem, disturbed=note), ()))
    print_workload(console(), latest_workload(DB))
    for text in capsys.readouterr().out, "".join(workload_part(log.workload).itertext()):
        assert "2 shapes" in text and "id 1, 3" in text


@pytest.mark.parametrize("stage", [None, "trials", "final"])
def test_a_shape_is_flagged_by_its_results_field(stage):
    on_a_cluster()
    result = msgspec.structs.replace(
        stored(PROBLEMS[0], disturbed="why"), depends_on="digest", disturbed=stage
    )
    assert with_winner(WorkloadShape(PROBLEMS[0], ()), 1, result).disturbed == (stage and "why")
