"""The host's time for a problem's data on a card, against that of a search.

    python -m benchmarks.data

This is all that the host does with the data: a trial adds only a few launches and small copies. It needs no GPU.
"""

import os
import sys
import time

from mmatune.bench.scorecard import TRIALS_S
from mmatune.bench.suite import cases, variety
from mmatune.problem import parse_problem
from mmatune.runtime.child import ONE_THREAD
from mmatune.runtime.problem_data import datasets

GOAL = 0.1  # of a search's time


def seconds_for(problem):
    start = time.perf_counter()
    datasets(problem, 0, None, None)
    return time.perf_counter() - start


def main():
    if not os.environ.items() >= ONE_THREAD.items():  # as in the worker
        os.execve(sys.executable, sys.orig_argv, os.environ | ONE_THREAD)
    problems = [*(parse_problem(*case) for case in cases()), *variety()]
    times = sorted((seconds_for(problem), str(problem)) for problem in problems)
    for name, (seconds, problem) in ("median", times[len(times) // 2]), ("longest", times[-1]):
        print(f"{name}: {seconds:.2f} s, {seconds / TRIALS_S:.1%} of a search's {TRIALS_S} s, for {problem}")
    sys.exit(times[-1][0] > GOAL * TRIALS_S)


if __name__ == "__main__":
    main()
