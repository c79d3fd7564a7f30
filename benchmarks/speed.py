"""What a candidate and a search cost on this machine's CPU, against the goals.

python -m benchmarks.speed
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import islice

from mmatune.bench.cases import random_plans
from mmatune.codegen import generate
from mmatune.isa.gpus import GPUS
from mmatune.toolchain.ptxas import run_ptxas
from mmatune.tuning.compiler_pool import CompilerPool

SEARCHES = (
    ("4096x4096x4096", "bf16", "h100"),
    ("4096x4096x7168", "e4m3", "h100"),
    ("4096x4096x4096", "f16", "a100"),
)
SEARCH_GOAL_S, SEARCH_GOAL_MB = 30, 500


def seconds(function: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def candidates() -> bool:
    plans = list(islice(random_plans(GPUS["h100"]), 48))
    generating = [seconds(generate, plan) for plan in plans]
    assembling = [seconds(run_ptxas, generate(plan), plan.gpu.arch) for plan in plans]
    for name, times in (("generating", generating), ("assembling", assembling)):
        print(
            f"{name} a candidate: median {statistics.median(times) * 1e3:.1f} ms, most {max(times) * 1e3:.0f} ms"
        )
    with CompilerPool() as compilers:
        compilers.order(*plans)
        elapsed = seconds(lambda: [compilers.collect(plan) for plan in plans])
    print(f"both, on {os.cpu_count()} cores: {len(plans) / elapsed:.1f} candidates a second")
    return all(ours < theirs for ours, theirs in zip(generating, assembling, strict=True))


def search(shape: str, dtype: str, gpu: str, folder: str) -> bool:
    command = [sys.executable, "-m", "mmatune", "search", shape, "--dtype", dtype, "--gpu", gpu, "--predict"]
    started = time.perf_counter()
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    elapsed, megabytes = time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6
    print(
        f"search {shape} {dtype} on {gpu}, cold cache: {elapsed:.1f} s, {megabytes:.0f} MB in the largest process"
    )
    return status == 0 and elapsed < SEARCH_GOAL_S and megabytes < SEARCH_GOAL_MB


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        met = [candidates(), *(search(*case, folder) for case in SEARCHES)]
    print("every goal is met" if all(met) else "A GOAL IS MISSED")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
