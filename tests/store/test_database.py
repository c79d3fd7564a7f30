import sqlite3
import subprocess
import sys

import pytest
from msgspec.structs import replace

from mmatune.errors import InputError
from mmatune.records import SearchKey, Target, Trial
from mmatune.store import Store
from tests.kernels import plan_for

PLAN = plan_for()
KEY = SearchKey(PLAN.problem, Target("h100", "sm_90a", "13.0"), False, "digest", False, "", 1e-2, None, 0)
TRIAL = Trial(PLAN.config, "ok", detail="'); drop table trials; --", time_us=5.0, rel_error=1e-6)


def execute(path, sql):
    connection = sqlite3.connect(path)
    try:
        with connection:
            return connection.execute(sql).fetchall()
    finally:
        connection.close()


def test_a_trial_is_there_at_once_in_columns_that_a_person_can_query(tmp_path):
    with Store(tmp_path / "t.db", create=True) as store:
        search = store.begin(KEY)
        store.record(search, False, TRIAL)
        rows = execute(tmp_path / "t.db", "select m, tile, stages, promote_k, time_us from trials, searches")
        assert rows == [(256, "64x32x64", 2, None, 5.0)]
        assert store.trials(store.begin(KEY)) == [TRIAL]
        store.record(search, False, replace(TRIAL, status="failed"))
        assert [trial.status for trial in store.trials(search)] == ["failed"]


@pytest.mark.parametrize(
    ("change", "reused"),
    [
        ({"seed": 1}, True),
        ({"max_error": 1.0}, True),
        ({"measured": True}, False),
        ({"pdl": True}, False),
        ({"generator": "another"}, False),
        ({"target": Target("h200", "sm_90a", "13.0")}, False),
        ({"target": Target("h100", "sm_90a", "13.5")}, False),
        ({"problem": PLAN.problem.resized(8, 8, 8)}, False),
    ],
)
def test_results_carry_over_only_where_they_still_hold(tmp_path, change, reused):
    with Store(tmp_path / "t.db", create=True) as store:
        store.record(store.begin(KEY), False, TRIAL)
        other = store.begin(replace(KEY, **change))
        assert store.trials(other) == []
        assert store.trials_of_like_searches(other) == ([TRIAL] if reused else [])


def newer(path):
    with Store(path, create=True):
        execute(path, "pragma user_version = 99")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: path.write_text("shape,time\n" * 50), "not a database"),
        (lambda path: execute(path, "create table trials (x)"), "not an mmatune database"),
        (newer, "version 99"),
    ],
)
def test_a_file_that_is_not_ours_to_write_is_left_as_it_is(tmp_path, make, cause):
    path = tmp_path / "t.db"
    make(path)
    before = path.read_bytes()
    with pytest.raises(InputError, match=cause):
        Store(path, create=True)
    assert path.read_bytes() == before


@pytest.mark.sweep
def test_several_writers_share_a_new_database(tmp_path):
    script = """
import sys
from tests.store.test_database import *
from pathlib import Path
with Store(Path(sys.argv[1]), create=True) as store:
    search = store.begin(replace(KEY, seed=int(sys.argv[2])))
    for stages in range(2, 22):
        store.record(search, False, replace(TRIAL, config=replace(PLAN.config, stages=stages)))
"""
    writers = [
        subprocess.Popen([sys.executable, "-c", script, tmp_path / "t.db", str(seed)]) for seed in range(3)
    ]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert execute(tmp_path / "t.db", "select count(*) from trials") == [(60,)]


def test_a_search_succeeds_only_one_that_was_asked_the_same_and_the_latest_outcome_comes_last(tmp_path):
    plan, target = plan_for(), Target("h100", "sm_90a", "13.0", "H100", "580")
    key = SearchKey(plan.problem, target, True, "aaa", False, "", 1e-2, None, 0, "method")
    timed, faulted = Trial(plan.config, "ok", time_us=1.0), Trial(plan.config, "failed", "fault")
    with Store(tmp_path / "trials.db", create=True) as store:
        first, for_triton = store.begin(key), store.begin(replace(key, generator="aaa for triton"))
        store.record(first, True, faulted)
        store.record(for_triton, True, replace(faulted, detail="Triton's"))
        store.record(first, True, timed)
        later = store.begin(replace(key, generator="bbb", target=replace(target, ptxas="13.1")))
        assert store.trials_of_predecessor(later) == store.trials_of_like_searches(later)[-1:] == [timed]
        assert store.trials_of_predecessor(store.begin(replace(key, seed=1))) == []
        assert store.trials_of_like_searches(store.begin(replace(key, method="another"))) == []
