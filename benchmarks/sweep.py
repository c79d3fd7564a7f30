"""Assemble seeded random legal configs and run each in the emulator.

python -m benchmarks.sweep [COUNT] [SEED]
"""

import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from itertools import islice

from mmatune.bench.cases import random_plans
from mmatune.config import KNOBS
from mmatune.isa.gpus import GPUS
from mmatune.plan import Plan
from mmatune.records import Rejection
from mmatune.tuning.compiler_pool import build
from mmatune.verify.emulator_check import check_in_emulator


def examine(plan: Plan) -> tuple[Rejection | None, str | None]:
    """ptxas's verdict, and what is wrong. A kernel that spills is slow, but must still be right."""
    built = build(plan)
    verdict = built.report.rejection
    if not built.kernel.cubin:
        return verdict, str(verdict)
    emulated = check_in_emulator(plan, built.kernel.ptx, launches=2)
    return verdict, None if emulated.ok else emulated.detail


def main(count: int = 200, seed: int = 0) -> int:
    failures, verdicts = 0, Counter[str]()
    plans = list(islice(random_plans(GPUS["h100"], seed), count))
    with ProcessPoolExecutor() as pool:
        for plan, (verdict, fault) in zip(plans, pool.map(examine, plans), strict=True):
            if verdict:
                verdicts[verdict.rule] += 1
                print(f"{verdict.rule}: {plan.config}", flush=True)
            if fault:
                failures += 1
                print(f"FAILED {plan.problem} {plan.config}: {fault}", flush=True)
    covered = (f"{knob} {len({getattr(plan.config, knob) for plan in plans})}" for knob in KNOBS)
    print(f"values covered: {', '.join(covered)}")
    print(f"ptxas's verdicts: {dict(verdicts) or 'none'}")
    print(f"{count - failures} of {count} assemble and match float64, launched twice")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
