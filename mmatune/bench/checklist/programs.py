"""The steps that run another program: compute-sanitizer, and pytest."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from mmatune.bench.checklist.rows import UNAVAILABLE, UNFINISHED, Row
from mmatune.launch import Kernel
from mmatune.records import to_json

# The bindings ask the driver for every function that they know, and each refusal would count as an error.
_SANITIZER = ["compute-sanitizer", "--target-processes=all", "--report-api-errors=no", "--error-exitcode=9"]
_SANITIZER_LIMIT_S = 30
# It starts and ends a worker as `run` does, and launches nothing, so only the tool can make it fail.
_CONTROL = """
from mmatune.runtime.card import Card
from mmatune.runtime.device import probe
with Card(probe()) as card:
    card.require_room([])
"""
_FINDING = re.compile(r"=+ Invalid __\w+__ .*")  # of an access
_LEAST_TESTS_S = 90


def sanitized(kernel: Kernel) -> Row:
    """In some containers the tool cannot attach, and fails whatever it runs. That says nothing of a kernel."""
    with tempfile.TemporaryDirectory(prefix="mmatune-") as folder:
        ptx, launch = Path(folder, "kernel.ptx"), Path(folder, "launch.json")
        ptx.write_text(kernel.ptx)
        launch.write_bytes(to_json(kernel.launch))
        row = _under_sanitizer("-m", "mmatune", "run", "--once", ptx, launch)
    if row["status"] == "ok" or _FINDING.match(str(row["detail"])):
        return row
    if (control := _under_sanitizer("-c", _CONTROL))["status"] != "ok":
        return {"status": UNAVAILABLE, "detail": f"compute-sanitizer does not work here: {control['detail']}"}
    return row


def _under_sanitizer(*arguments: str | Path) -> Row:
    try:
        done = subprocess.run(
            [*_SANITIZER, sys.executable, *arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=_SANITIZER_LIMIT_S,
        )
    except subprocess.TimeoutExpired as error:
        return {"status": "timeout", "detail": f"compute-sanitizer took over {error.timeout} s"}
    if finding := _FINDING.search(done.stdout):
        return {"status": "fault", "detail": finding[0]}
    return {"status": "fault" if done.returncode else "ok", "detail": " ".join(done.stdout.split())[-300:]}


def tested(tests: Path, file: Path, log: Path, seconds: float) -> Row:
    """Run the tests of one file that need a card. Their output goes to `log` as it comes."""
    options = ["-m", "gpu", "-v", "--tb=short", "--no-header", "-p", "no:cacheprovider"]
    limit_s = max(seconds, _LEAST_TESTS_S)
    with log.open("wb") as output:
        try:
            status = subprocess.run(
                [sys.executable, "-m", "pytest", *options, file.relative_to(tests.parent)],
                cwd=tests.parent,
                env=os.environ | {"PYTHONUNBUFFERED": "1"},
                stdout=output,
                stderr=subprocess.STDOUT,
                timeout=limit_s,
            ).returncode
        except subprocess.TimeoutExpired:
            return {"status": UNFINISHED, "detail": f"stopped after {limit_s:.0f} s; see {log.name}"}
    summary = log.read_text(errors="replace").strip().rpartition("\n")[2].strip("= ")
    verdict = "failed" if status else "ok" if re.search(r"\d+ passed", summary) else UNAVAILABLE
    return {"status": verdict, "detail": f"{summary}; see {log.name}"}
