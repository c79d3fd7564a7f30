import subprocess
import sys

import pytest
from msgspec.structs import replace

from mmatune.errors import StorageError
from mmatune.store import Store, schema
from mmatune.store.selection import Selection
from tests.store.test_database import KEY, TRIAL, execute
from tests.store.test_released_formats import VERSION_1, VERSION_2, database


@pytest.fixture
def old(tmp_path):
    return database(VERSION_1, tmp_path)


def contents(path):
    with Store(path) as store:
        return [(s, store.trials(s.id), store.kernels(s.id)) for s in store.searches()]


def columns(path):
    sql = "select t.name, c.name, c.type from sqlite_master t, pragma_table_info(t.name) c"
    return set(execute(path, sql))


def test_reading_leaves_an_old_file_as_it_is(old):
    before = old.read_bytes()
    old.chmod(0o444)
    ((search, _),) = Selection(old).latest()
    assert Selection(old).winner().result == replace(search.result, max_error=0.01)
    assert search.problem == search.result.problem
    assert old.read_bytes() == before


def test_an_upgraded_file_keeps_everything_and_has_a_new_file_s_columns(old, tmp_path):
    before = contents(old)
    with Store(old, create=True), Store(tmp_path / "new.db", create=True):
        assert contents(old) == before
    assert columns(old) == columns(tmp_path / "new.db")
    assert execute(old, "pragma user_version") == [(schema.VERSION,)]
    assert execute(old, "select alpha, beta, bias, lda, batch, scales, copy_bytes from searches, trials") == [
        (1, 0, 0, None, 1, "none", 16)
    ]


def test_the_tables_do_not_change_without_a_new_version(tmp_path):
    released = database(VERSION_2, tmp_path)
    with Store(released, create=True), Store(tmp_path / "new.db", create=True):
        assert columns(released) == columns(tmp_path / "new.db")


def test_an_old_trial_is_replaced_and_not_doubled(old):
    ((search, (trial,), _),) = contents(old)
    with Store(old, create=True) as store:
        store.record(search.id, False, replace(trial, status="failed"))
        assert [each.status for each in store.trials(search.id)] == ["failed"]


def test_an_upgrade_that_fails_at_its_last_step_changes_nothing(old):
    execute(old, "update finalists set config = '{'")
    before = old.read_bytes()
    with pytest.raises(StorageError, match=old.name):
        Store(old, create=True)
    assert old.read_bytes() == before


@pytest.mark.sweep
def test_several_searches_upgrade_one_file_at_once(old):
    script = """
import sys
from pathlib import Path
from tests.store.test_database import *
print(flush=True)
sys.stdin.read()
with Store(Path(sys.argv[1]), create=True) as store:
    store.record(store.begin(replace(KEY, seed=int(sys.argv[2]))), False, TRIAL)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", script, old, str(seed)], **pipes) for seed in range(3)]
    for writer in writers:
        with writer.stdout:
            writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert execute(old, "select count(*), min(copy_bytes) from trials") == [(4, 16)]


def test_searches_and_measurements_carry_the_whole_problem(old):
    fused = {"alpha": 0.1, "beta": -2.0, "bias": True, "relu": True, "batch": 3, "scales": "block"}
    problem = replace(KEY.problem, a="e4m3", b="e5m2", lda=9000, ldb=9008, ldd=9016, **fused)
    request = replace(KEY, problem=problem, measured=True, target=replace(KEY.target, device="H100"))
    with Store(old, create=True) as store:
        search = store.begin(request)
        store.record(search, True, TRIAL)
        assert store.search(search).problem == problem
        assert store.measurements(search, 10) == [(problem, TRIAL)]


def test_a_field_from_a_later_release_is_not_sent_for_salvage(old):
    execute(old, "update searches set result = json_set(result, '$.later', 1)")
    with pytest.raises(StorageError, match=r"newer.*later"):
        contents(old)
