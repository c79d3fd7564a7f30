"""Dealing jobs to hands that only pretend to search, and a workload's log of what they find."""

import threading
import time
from dataclasses import replace as changed
from functools import partial
from pathlib import Path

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
from mmatune.runtime.values import SPOILED, Device
from mmatune.search.study import Budget
from mmatune.store import Store
from mmatune.tune import campaign as campaigns
from mmatune.tune.campaign import Campaign, Job, unwatched
from mmatune.tune.distributed import pool as crew
from mmatune.tune.distributed.messages import Hire, Ready, Report, Won
from mmatune.tune.request import SearchRequest
from mmatune.tune.workload_log import WorkloadLog
from mmatune.workload.stored import latest_workload
from tests.kernels import plan_for

DB = Path("runs.db")
CARD = Device("NVIDIA H100 80GB HBM3", "sm_90a", 132, 232_448, 2**25, 2**36, 1980, 3e12, "580.0")
H100 = Machine(describe(CARD), CARD)
OTHER = Machine(H100.gpu, replace(CARD, name="NVIDIA H100 NVL"))
NO_CARD = Machine(H100.gpu, why_predicted="the card here is an A100, not h100")
PROBLEMS = [parse_problem(f"64x{n}x64", "bf16") for n in (48, 32, 16)]
REQUESTS = [SearchRequest(problem, H100.gpu) for problem in PROBLEMS]
JOBS = [Job(request, Budget(1)) for request in REQUESTS]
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
        if isinstance(message, Hire):
            time.sleep(self._late_s)
            return Report((), (), Ready(self._machine, self._machine.target))
        return Report((), (), self._search(message))

    def kill(self):
        pass

    close = kill


def win(job):
    return Won(stored(job.request.problem), None)


def full(_):
    return NoRoomError("no room")


def deal(*links, jobs=JOBS):
    campaign, failed = Campaign(H100, DB), []
    connects = [partial(Link, *link) for link in links]
    winners = campaign._side_by_side(
        campaign._hire(jobs), connects, jobs, unwatched, lambda job, _: failed.append(job), lambda _: None
    )
    return len(list(winners)), len(failed)


def test_a_hand_without_room_is_left_out_unless_it_is_the_last(capsys):
    assert deal([full], [win]) == (3, 0)
    assert "a worker is left out: no room" in capsys.readouterr().err
    assert deal([full], [full]) == (0, 3)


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
    monkeypatch.setattr(crew, "_STRAGGLER_S", 0)
    connects = [partial(Link, win, NO_CARD), partial(Link, win, H100, 0.2)]
    with crew.Crew(Campaign(H100, DB)._hire(JOBS), connects, print) as hands:
        hands.muster()
        assert [hand.ready.machine for hand in hands.ready] == [H100]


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

    monkeypatch.setattr(campaigns, "choose_cards", lambda *_: [H100, H100])
    monkeypatch.setattr(campaigns, "LocalLink", lambda _: Link(search))
    campaign, run = Campaign(H100, DB, devices="all"), Run(Interrupts(), DB, as_json=False)
    run.tune(campaign, JOBS, WorkloadLog(WORKLOAD, REQUESTS, Budget(1), campaign))
    with pytest.raises(ToolError):
        run.conclude()
    assert rows[0].source == "w.csv"
    assert [shape.time_us for shape in latest_workload(DB).shapes] == [None, 2.0, None]
    assert "for the 1 of 3 shapes with a winner" in capsys.readouterr().out


def on_a_cluster(machine=NO_CARD, budget=None):
    return WorkloadLog(WORKLOAD, REQUESTS, budget or Budget(1), Campaign(machine, DB, ray="unused:1"))


@pytest.mark.parametrize("earlier", [NO_CARD, OTHER])
def test_times_of_another_kind_or_card_are_not_summed(earlier):
    on_a_cluster().won(stored(PROBLEMS[0], earlier))
    assert on_a_cluster(changed(NO_CARD, predict=True)).workload.totals[0].finished == 0
    log = on_a_cluster()
    assert (log.workload.totals[0].finished, log.workload.measured) == (1, earlier is OTHER)
    log.begin(measured=True)
    assert latest_workload(DB).totals[0].finished == (earlier is OTHER)
    log.won(stored(PROBLEMS[1]))
    assert [shape.time_us for shape in latest_workload(DB).shapes] == [None, 2.0, None]


def test_the_chosen_cards_name_the_workload(monkeypatch):
    monkeypatch.setattr(campaigns, "choose_cards", lambda *_: [OTHER])
    WorkloadLog(WORKLOAD, REQUESTS, Budget(1), Campaign(H100, DB)).won(stored(PROBLEMS[0]))
    log = WorkloadLog(WORKLOAD, REQUESTS, Budget(1), Campaign(H100, DB, devices="1"))
    assert log.workload.totals[0].finished == 0


@pytest.mark.parametrize(("earlier", "again"), [(H100, False), (OTHER, True)])
def test_a_shape_has_its_time_again_only_on_another_card(earlier, again):
    budget, given = Budget(None, 600), []
    on_a_cluster(budget=budget).won(stored(PROBLEMS[0], earlier))
    jobs = [job for job in on_a_cluster(budget=budget).jobs if job.request.problem == PROBLEMS[0]]
    deal([lambda job: given.append(job.budget.seconds) or win(job)], jobs=jobs)
    assert [seconds is not None for seconds in given] == [again]


@pytest.mark.parametrize(("error", "finished"), [(NoRoomError, 1), (NoAnswerError, 0)])
def test_a_full_card_does_not_cost_an_earlier_winner(error, finished):
    on_a_cluster().won(stored(PROBLEMS[0]))
    on_a_cluster().failed(PROBLEMS[0], error("why"))
    assert latest_workload(DB).totals[0].finished == finished


def test_spoiled_times_are_flagged_and_a_power_cap_is_not(capsys):
    log = on_a_cluster()
    notes = [SPOILED + "heat", "the power cap", "the power cap; for 2 of the trials, a stranger"]
    for problem, note in zip(PROBLEMS, notes, strict=True):
        log.won(stored(problem, disturbed=note))
    print_workload(console(), latest_workload(DB))
    for text in capsys.readouterr().out, "".join(workload_part(log.workload).itertext()):
        assert "Disturbed: the times of 2 shapes may be off (id 1, 3)" in text
