"""Whole commands under kills, side by side, and on bad disks."""

import re
import signal
import tempfile
from pathlib import Path

import pytest

from mmatune.toolchain.cache import cache_folder
from mmatune.tuning import finals
from mmatune.tuning.evaluators import NoCard
from tests.cli import TINY, mmatune, result_of
from tests.cli.test_search import query
from tests.field_cases.mishaps import Child, die, die_at_call, fill, in_child, obey_permissions, small_disk

PINS = [*TINY, "--set", "swizzle=128 promote_k=never"]


def search(shape="64x16x64", *more, **options):
    return mmatune("search", shape, "--predict", *PINS, "--trials", 3, "--db", "t.db", *more, **options)


def counts(*arguments):
    return result_of(search(*arguments, "--json"))["trials"]


def killed_in_the_third_trial(*arguments):
    evaluate, step = NoCard.evaluate, die_at_call(3)
    NoCard.evaluate = lambda *given: step() and evaluate(*given)
    return counts(*arguments)


def killed_in_the_finals():
    finals.check_in_emulator = die
    return counts("64x16x64")


def rows():
    return query("select id, config, time_us from trials where status = 'ok'", "t.db")


def test_a_killed_search_is_reported_and_resumes_without_redoing_a_trial():
    Path("t.db").touch()  # as a kill leaves it before the tables are made
    assert "empty" in mmatune("report", "--db", "t.db", status=2).stderr
    assert in_child(killed_in_the_third_trial, "64x16x64") == signal.SIGKILL
    first = rows()
    assert len(first) == 2 and "64x16x64" in mmatune("report", "--db", "t.db").stdout
    assert in_child(killed_in_the_finals) == signal.SIGKILL
    assert len(all_three := rows()) == 3 and all_three[:2] == first
    assert re.search(
        "(?s)resume.*search 64x16x64", mmatune("export", "--db", "t.db", "--out", "out", status=2).stderr
    )
    resumed = counts("64x16x64")
    assert (resumed["new"], resumed["reused"], rows()) == (0, 3, all_three)


@pytest.mark.sweep
def test_four_searches_start_on_one_new_database_and_one_is_killed():
    def exporting(shape):
        done = counts(shape)
        mmatune("export", shape, "--db", "t.db", "--out", "out")
        return done["new"] + done["reused"]

    children = [Child(exporting, shape) for shape in ("64x16x64", "64x16x64", "64x16x128")]
    doomed = Child(killed_in_the_third_trial, "64x16x192")
    assert doomed.result() == signal.SIGKILL
    assert [child.result() for child in children] == [3, 3, 3]
    sql = "select k, count(*) from trials join searches s on s.id = search_id where status = 'ok' group by k"
    kept = dict(query(sql, "t.db"))
    assert (kept[64] >= 3, kept[128], kept[192]) == (True, 3, 2)
    mmatune("emulate", "out/kernel.ptx", "out/launch.json", "--strict")


@pytest.mark.sweep
def test_a_bad_disk_is_one_line_and_exit_2_and_no_verdict(tmp_path, monkeypatch):
    def line(*more):
        *_, last = search("64x16x64", *more, status=2).stderr.splitlines()
        return last

    def scenario():
        disk = small_disk("disk", 2**17)
        tempfile.tempdir = str(disk)
        ballast = fill(disk, leaving=12_288)
        assert "temporary folder" in line()
        assert re.search(r"disk/t\.db.* full", line("--db", disk / "t.db"))
        assert query("select count(*) from trials where status = 'failed'", "t.db") == [(0,)]
        ballast.unlink()
        assert counts("64x16x64") | {"rejected": 0} == {"new": 0, "reused": 3, "rejected": 0, "failed": 0}

        for path in cache_folder().glob("*.cubin"):
            path.write_bytes(b"")
        assert re.search(f"{re.escape(str(cache_folder()))}.* damaged", search("64x16x128").stderr)

        Path("t.db").chmod(0o444)
        obey_permissions()
        assert re.search(r"t\.db.* file [^;]*read-only.*--db", line())
        mmatune("export", "--db", "t.db", "--out", "out")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert in_child(scenario) is None
