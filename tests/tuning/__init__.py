import contextlib
import json
import sqlite3
import subprocess
import sys
from pathlib import Path

from tests.cli import TINY

PINS = ["--set", "promote_k=never swizzle=128"]  # which leaves the stages, and next to nothing to think about
SEARCH = ["search", *TINY, *PINS, "--no-cublas", "--kernel-limit", 120, "--json", "--db", "runs.db"]
# The stub knows a kernel by its cubin, which holds no extents: only these shapes' data differ.
SHAPES = ["64x16x64", "64x32x64", "64x48x64"]


def query(sql):
    with contextlib.closing(sqlite3.connect("runs.db", timeout=60)) as db:
        return db.execute(sql).fetchall()


def results_of(done):
    return json.loads(done.stdout)["results"]


@contextlib.contextmanager
def started(env, *arguments, program=("-m", "mmatune")):
    """A command in the background, in a process group of its own, as a terminal would run it."""
    command = [sys.executable, *program, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=env, text=True, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
