"""Check the cost model's first choice for every shape of the standard suite, with ptxas and the emulator.

python -m benchmarks.winners

With no GPU that choice is what a search settles on, unless ptxas or the emulator refuses it.
"""

import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from msgspec.structs import asdict

from mmatune.bench.suite import cases, variety
from mmatune.config import DEFAULTS, Config
from mmatune.isa.gpus import GPUS
from mmatune.problem import Problem, parse_problem
from mmatune.search.guesses import best_guesses
from mmatune.search.model import predict
from mmatune.tuning.compiler_pool import build
from mmatune.tuning.request import SearchRequest
from mmatune.verify.emulator_check import check_in_emulator

CHECK_GOAL_S = 10


def examine(problem: Problem) -> tuple[Config, str | None, float]:
    """The config, what is wrong with it, and the CPU seconds that the emulator took."""
    space = SearchRequest(problem, GPUS["h100"]).space
    config = best_guesses(space, lambda config: predict(space.plan(config)).time_us)[0]
    built = build(space.plan(config))
    if built.report.rejection:
        return config, str(built.report.rejection), 0
    started = time.process_time()
    emulated = check_in_emulator(space.plan(config), built.kernel.ptx)
    return config, None if emulated.ok else emulated.detail, time.process_time() - started


def main() -> int:
    suite = [*(parse_problem(*case) for case in cases()), *variety()]
    failures, used, checks = 0, Counter[str](), []
    with ProcessPoolExecutor() as pool:
        for problem, (config, fault, seconds) in zip(suite, pool.map(examine, suite), strict=True):
            print(f"{problem}: {config}" + (f"\n  FAILED {fault}" if fault else ""), flush=True)
            failures += fault is not None
            checks.append(seconds)
            used.update(knob for knob, value in asdict(config).items() if value != DEFAULTS.get(knob, value))
    print(f"techniques used: {', '.join(f'{knob} {count}' for knob, count in used.most_common())}")
    print(f"{len(suite) - failures} of {len(suite)} have no spill and no C75xx line, and pass the emulator")
    print(f"the emulator's check takes {statistics.median(checks):.1f} s, and at most {max(checks):.1f} s")
    return 1 if failures or max(checks) > CHECK_GOAL_S else 0


if __name__ == "__main__":
    sys.exit(main())
