"""The cubin cache and the temporary folder."""

import errno
import io
import os
import subprocess
import tempfile
from contextlib import redirect_stderr
from pathlib import Path

import pytest

from mmatune.codegen import generate
from mmatune.errors import InputError, StorageError, ToolError
from mmatune.toolchain import cache, ptxas
from mmatune.toolchain.cache import cache_folder
from mmatune.toolchain.ptxas import assemble, run_ptxas
from mmatune.toolchain.tools import disassemble
from tests.field_cases.mishaps import fill, in_child, obey_permissions, small_disk
from tests.kernels import plan_for

KEYS = [cache.key_for(str(number)) for number in range(40)]


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.mark.parametrize(
    ("suffix", "spoil"),
    [
        ("cubin", lambda data: b""),
        ("cubin", lambda data: data.upper()),
        ("json", lambda data: data[:-3]),
        ("json", lambda data: data.replace(b"8 bytes", b"0 bytes")),
        ("json", lambda data: data.replace(b"8 bytes", b"\xff")),
    ],
)
def test_a_damaged_entry_gets_one_line(capsys, suffix, spoil):
    cache.keep(KEYS[0], "text", b"code", "8 bytes spill stores")
    assert cache.fetch(KEYS[0]) == (b"code", "8 bytes spill stores")
    assert (cache.fetch(KEYS[1]), capsys.readouterr().err) == (None, "")
    (path,) = cache_folder().glob(f"*.{suffix}")
    path.write_bytes(spoil(path.read_bytes()))
    assert cache.fetch(KEYS[0]) is None
    (line,) = capsys.readouterr().err.splitlines()
    assert KEYS[0] in line and "damaged" in line


def test_the_cache_keeps_to_its_limit_and_to_what_is_in_use(monkeypatch):
    monkeypatch.setattr(cache, "LIMIT_BYTES", 10_000)
    cache_folder().mkdir(parents=True)
    (theirs := cache_folder() / "notes.json").write_text("")
    (litter := cache_folder() / f".{KEYS[-1]}.cubin.{KEYS[1]}").write_bytes(bytes(500))
    for age, key in enumerate(KEYS[:-1]):
        cache.keep(key, "text", bytes(1000), "log")
        for path in cache_folder().glob(f"{key}.*"):
            os.utime(path, (age + 1, age + 1))
        if not age:
            os.utime(litter, (0, 0))
        assert cache.fetch(KEYS[0])
        assert sum(path.stat().st_size for path in cache_folder().iterdir()) <= 10_000
    assert [key for key in KEYS if cache.fetch(key)] == [KEYS[0], *KEYS[-9:-1]]
    assert theirs.exists() and not litter.exists()


def full():
    fill(small_disk("cache", 2**16), leaving=4096)


def read_only():
    cache_folder().mkdir(0o555, parents=True)
    obey_permissions()


@pytest.mark.parametrize(
    ("mishap", "said"), [(full, "No space left"), (read_only, os.strerror(errno.EACCES))]
)
def test_a_cache_that_takes_nothing_gets_one_line_and_no_litter(mishap, said):
    def scenario():
        mishap()
        with redirect_stderr(io.StringIO()) as stderr:
            for key in KEYS[:3]:
                cache.keep(key, "text", b"code", "log")
        assert list(cache_folder().iterdir()) == []
        return stderr.getvalue()

    (line,) = in_child(scenario).splitlines()
    assert said in line


def test_a_temporary_folder_that_is_full_or_read_only_is_no_verdict():
    def scenario():
        disk = small_disk("disk", 2**16)
        tempfile.tempdir = str(disk)
        for leaving, said in (len(ptx) + 4096, "ptxas .*write"), (0, os.strerror(errno.ENOSPC)):
            fill(disk, leaving)
            with pytest.raises(StorageError, match=f"{said}.*TMPDIR"):
                assemble(ptx, "sm_90a")
            with pytest.raises(InputError, match=os.strerror(errno.ENOSPC)) as refusal:
                disassemble(bytes(2**16))
            assert not isinstance(refusal.value, ToolError)
            (disk / "ballast").unlink()
        assert list(disk.iterdir()) == [] and not Path("cache").exists()
        disk.chmod(0o555)
        obey_permissions()
        with pytest.raises(StorageError, match=os.strerror(errno.EACCES)):
            assemble(ptx, "sm_90a")

    ptx = generate(plan_for())
    assert in_child(scenario) is None


@pytest.mark.parametrize(
    ("status", "log", "said"),
    [
        (-9, "", "signal 9"),
        (255, "ptxas fatal   : Memory allocation failure", "memory"),
        (127, "", "status 127"),
    ],
)
def test_only_a_complaint_about_the_text_is_a_verdict(monkeypatch, status, log, said):
    assert "fatal" in run_ptxas("nonsense", "sm_90a").log
    monkeypatch.setattr(ptxas, "run_tool", lambda *_, **__: subprocess.CompletedProcess([], status, "", log))
    with pytest.raises(ToolError, match=said):
        run_ptxas("nonsense", "sm_90a")
