"""Assemble seeded random legal configs and run each in the emulator.

python -m benchmarks.sweep [COUNT] [SEED]
"""

import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice

from mmatune.api.cases import random_plans
from mmatune.api.workshop import build
from mmatune.config import KNOBS
from mmatune.isa.gpus import GPUS
from mmatune.plan import Plan
from mmatune.verify.rehearsal import rehearse


def fault(plan: Plan) -> str | None:
    built = build(plan)
    if built.report.rejection:
        return str(built.report.rejection)
    rehearsal = rehearse(plan, built.kernel.ptx)
    return None if rehearsal.ok else rehearsal.detail


def main(count: int = 200, seed: int = 0) -> int:
    started, failures = time.monotonic(), 0
    plans = list(islice(random_plans(GPUS["h100"], seed), count))
    with ProcessPoolExecutor() as pool:
        for plan, detail in zip(plans, pool.map(fault, plans), strict=True):
            if detail:
                failures += 1
                print(f"FAILED {plan.problem} {plan.config}: {detail}", flush=True)
    covered = ", ".join(f"{knob} {len({getattr(plan.config, knob) for plan in plans})}" for knob in KNOBS)
    print(f"values covered: {covered}")
    print(
        f"{count - failures} of {count} assemble cleanly and match float64, in {time.monotonic() - started:.0f} s"
    )
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
