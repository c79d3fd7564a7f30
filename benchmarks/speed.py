"""What a candidate and a search cost on this machine's CPU, against the goals.

python -m benchmarks.speed

A search's CPU time is user and system time, of its own process and of ptxas and nvdisasm, from a cold cache.
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import msgspec

from benchmarks import host
from benchmarks.figures import Figure, show
from mmatune.bench.cases import random_plans
from mmatune.codegen import generate
from mmatune.isa.gpus import GPUS
from mmatune.options import DEFAULT_TRIALS
from mmatune.plan import Plan
from mmatune.records import Results
from mmatune.toolchain.ptxas import run_ptxas
from mmatune.tuning.explorer import LOOKAHEAD
from mmatune.verify.emulator_check import check_in_emulator

SEARCHES = (
    ("4096x4096x4096", "bf16", "h100"),
    ("4096x4096x7168", "e4m3", "h100"),
    ("4096x4096x4096", "f16", "a100"),
    *(("4096x4096x4096", dtype, "b200") for dtype in ("bf16", "e4m3", "nvfp4")),
    *(("4096x4096x4096", dtype, "rtx5090") for dtype in ("bf16", "mxfp4")),
)
SEARCH_GOAL_S, SEARCH_GOAL_MB, HOST_GOAL_S = 8, 500, 10
RUNS = 3  # of a search. Other work on the machine only ever adds to its time, so the least counts
_BYTECODE = tempfile.TemporaryDirectory()
_ROOT = Path(__file__).resolve().parents[1]


def cpu_seconds(function: Callable[..., object], *arguments: object) -> float:
    def used() -> float:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.process_time() + children.ru_utime + children.ru_stime

    before = used()
    function(*arguments)
    return used() - before


def candidates() -> Figure:
    plans = list(islice(random_plans(GPUS["h100"]), 48))
    generating = [cpu_seconds(generate, plan) for plan in plans]
    assembling = [cpu_seconds(run_ptxas, generate(plan), plan.gpu.arch) for plan in plans]
    return Figure(
        "measured, median CPU time to generate and to assemble a candidate",
        " and ".join(f"{statistics.median(times) * 1e3:.1f} ms" for times in (generating, assembling)),
        "generating is faster",
        all(ours < theirs for ours, theirs in zip(generating, assembling, strict=True)),
    )


def run_cold(*arguments: str) -> tuple[str, resource.struct_rusage]:
    """What Python prints with these arguments, and what it and its children used."""
    with tempfile.TemporaryDirectory() as folder:
        path = os.pathsep.join(filter(None, (str(_ROOT), os.environ.get("PYTHONPATH"))))
        env = os.environ | {"XDG_CACHE_HOME": folder, "PYTHONPATH": path}
        # As after `pip install`, Python finds its modules compiled, from the second run on.
        env |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": _BYTECODE.name}
        command = [sys.executable, *arguments]
        with subprocess.Popen(
            command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as process:
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command, output)
    return output, usage


def search(shape: str, dtype: str, gpu: str) -> Iterator[Figure]:
    words = "search", shape, "--dtype", dtype, "--gpu", gpu, "--predict"
    outputs, usages = zip(*(run_cold("-m", "mmatune", *words, "--json") for _ in range(RUNS)), strict=True)
    times = sorted(usage.ru_utime + usage.ru_stime for usage in usages)
    megabytes = max(usage.ru_maxrss for usage in usages) * 1024 / 1e6
    what = f"a predicted search of {shape} {dtype} on {gpu}"
    value = f"{times[0]:.1f} s, and {times[-1]:.1f} s in the slowest of {RUNS}"
    yield Figure(f"measured, CPU time of {what}", value, f"{SEARCH_GOAL_S} s", times[0] <= SEARCH_GOAL_S)
    (result,) = msgspec.json.decode(outputs[0][outputs[0].index("{") :], type=Results).results
    plan = Plan(result.problem, result.config, GPUS[gpu])
    check_s = cpu_seconds(check_in_emulator, plan, generate(plan))
    yield Figure(
        "measured, its winner's check in the emulator, alone", f"{check_s:.1f} s, for {result.config}"
    )
    yield Figure(
        "measured, its largest process",
        f"{megabytes:.0f} MB",
        f"{SEARCH_GOAL_MB} MB",
        megabytes < SEARCH_GOAL_MB,
    )


def on_a_card() -> Iterator[Figure]:
    ours_s, tools_s = json.loads(run_cold("-m", host.__name__)[0].splitlines()[-1])
    what = f"measured with a simulated card, {DEFAULT_TRIALS} trials of {host.SHAPE} {host.DTYPE}"
    goal = f"{HOST_GOAL_S} s for the whole search, which only a card can show"
    yield Figure(f"{what}, CPU time of the search's process", f"{ours_s:.1f} s", goal, ours_s <= HOST_GOAL_S)
    yield Figure(f"{what}, CPU time of ptxas", f"{tools_s:.1f} s, on up to {LOOKAHEAD} other cores")


def figures() -> Iterator[Figure]:
    yield candidates()
    for case in SEARCHES:
        yield from search(*case)
    yield from on_a_card()


if __name__ == "__main__":
    sys.exit(show(figures()))
