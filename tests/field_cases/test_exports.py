"""Sets of files under kills, other writers, full disks and permissions."""

import errno
import os
import signal
import sys
from itertools import count
from pathlib import Path

import pytest

from mmatune.analysis.kernel_files import read_kernel
from mmatune.errors import InputError
from mmatune.files import read_together, write_together
from mmatune.records import to_json
from tests.field_cases.mishaps import (
    Child,
    die_at_call,
    fill,
    in_child,
    limit_files,
    obey_permissions,
    small_disk,
)
from tests.kernels import plan_for

OUT = Path("out")


def export(version, size=10):
    return {name: f"{name} {version}".encode() * size for name in ("kernel.cubin", "more/a.h", "best.json")}


def on_disk(folder=OUT):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def doomed(number, files):
    """Dies just before this call to the file system."""
    step = die_at_call(number)
    sys.addaudithook(lambda event, _: event in ("open", "os.rename", "os.rmdir") and step())
    write_together(OUT, files)


def test_a_kill_at_any_moment_leaves_the_old_export_or_the_new():
    old, new, seen = export("old"), export("new"), []
    for number in count(1):
        write_together(OUT, old)
        assert on_disk() == old and len(list(OUT.iterdir())) == 3
        if in_child(doomed, number, new) != signal.SIGKILL:
            break
        seen.append([old, new].index(read_together(OUT, old)))
    assert seen == sorted(seen) and set(seen) == {0, 1}
    assert on_disk() == new


def test_emulate_never_pairs_one_exports_ptx_with_anothers_launch():
    old, new = (
        {"kernel.ptx": b"%d" % m, "launch.json": to_json(plan_for(shape=f"{m}x64x64").launch())}
        for m in (1, 2)
    )
    for number in count(1):
        write_together(OUT, old)
        ending = in_child(doomed, number, new)
        ptx, launch = read_kernel(OUT / "kernel.ptx", OUT / "launch.json")
        assert int(ptx) == launch.problem.m
        if ending is None:
            break


@pytest.mark.sweep
def test_a_reader_among_writers_sees_whole_exports():
    versions = [export(name) for name in "ab"]
    write_together(OUT, versions[0])
    writers = [Child(lambda f: all(write_together(OUT, f) for _ in range(20)), files) for files in versions]
    while any(writer.process.is_alive() for writer in writers):
        assert read_together(OUT, versions[0]) in versions
        writers[0].process.join(0.001)
    assert [writer.result() for writer in writers] == [True, True]
    assert on_disk() in versions


def test_a_full_disk_keeps_the_earlier_export_and_leaves_no_litter():
    def scenario():
        disk = small_disk("disk", 2**16)
        write_together(disk / OUT, export("old"))
        fill(disk, leaving=8192)
        before = sorted(disk.rglob("*"))
        for folder in disk / OUT, disk / "new/deep":
            with pytest.raises(InputError, match=os.strerror(errno.ENOSPC)):
                write_together(folder, export("new"))
        assert (on_disk(disk / OUT), sorted(disk.rglob("*"))) == (export("old"), before)

    assert in_child(scenario) is None


@pytest.mark.parametrize(
    ("mishap", "said"),
    [
        (lambda: limit_files(1000), os.strerror(errno.EFBIG)),
        (lambda: OUT.chmod(0o555), "out: .*read-only"),
        (lambda: (OUT / "more").chmod(0o555), "more: .*read-only"),
        (lambda: (OUT / "last").mkdir(), "last .*folder"),
    ],
)
def test_a_refused_export_changes_nothing(mishap, said):
    def scenario():
        obey_permissions()
        mishap()
        with pytest.raises(InputError, match=said):
            write_together(OUT, export("new") | {"last": bytes(2000)})

    write_together(OUT, export("old"))
    assert in_child(scenario) is None
    assert on_disk() == export("old") and not list(OUT.glob(".*"))
