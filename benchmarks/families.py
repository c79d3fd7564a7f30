"""Every family, type, layout and architecture on ragged shapes: assembled, emulated, and read as SASS.

    python -m benchmarks.families [SEED]

It takes every row of the table for mma and wmma, and for the others one width of each M and set of types. On
Blackwell it takes only the cards' own families. The opcodes are compared with
../shared/legality/assembles.csv if it is there.
"""

import csv
import random
import sys
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache
from itertools import islice, product
from math import prod
from typing import Any

from mmatune.isa.families import Mma
from mmatune.isa.gpus import GPUS, Gpu
from mmatune.isa.instructions import arch_version
from mmatune.isa.types import FP8
from mmatune.plan import FragmentPlan, Plan
from mmatune.problem import Problem, parse_problem
from mmatune.search.space import Space
from mmatune.toolchain.tools import disassemble
from mmatune.tuning.compiler_pool import build
from mmatune.verify.emulator_check import check_in_emulator
from mmatune.verify.rules.problems import output_types, usable_instructions
from tests.shared_data import SHARED

CARDS, _BLACKWELL = ("a100", "l40s", "h100"), ("b200", "rtx5090")
LAYOUTS = tuple(product(("row", "col"), repeat=2))

_QUICK = {"split_k": [1, 2], "promote_k": [32, 64, 128, None], "unroll": [1, 2], "cluster": [(1, 1), (2, 1)]}
_MOST_INSTRUCTIONS, _MOST_PRODUCTS = 128, 2**19  # in a CTA's pass: the emulator's time goes by them
_WARP_FAMILIES = ("mma", "wmma")
_TRIES = 4
_SPARE_REGISTERS = (
    72  # beside the sums and fragments. Configs that fill the file are the search's to find out
)


@dataclass(frozen=True)
class Case:
    gpu: Gpu
    row: Mma
    layouts: tuple[str, str]
    seed: int

    def __str__(self) -> str:
        row = self.row
        shape = f"m{row.m}n{row.n}k{row.k}"
        return "-".join((self.gpu.arch, row.family, shape, row.a, row.b, row.acc, row.scales, *self.layouts))


def _is_wanted(row: Mma, gpu: Gpu, layouts: tuple[str, str]) -> bool:
    if arch_version(gpu.arch) >= 100 and row.family in _WARP_FAMILIES:
        return False
    return row.a != "e2m1" or layouts == ("row", "col")


def cases(seed: int = 0, cards: tuple[str, ...] = CARDS + _BLACKWELL) -> list[Case]:
    rng, found = random.Random(seed), []
    for gpu, layouts in product(map(GPUS.get, cards), LAYOUTS):
        rows = [row for row in usable_instructions(gpu.arch) if _is_wanted(row, gpu, layouts)]
        kinds = {
            (r.family, r.a, r.b, r.acc, r.scales, r.m, r.family in _WARP_FAMILIES and r.shape): r
            for r in rng.sample(rows, len(rows))
            if r.n <= 128 and (r.family != "tcgen05" or r.n == 128)
        }
        found += [Case(gpu, row, layouts, rng.getrandbits(32)) for row in kinds.values()]
    return found


def _problem(case: Case, rng: random.Random) -> Problem:
    """Half have aligned rows, and two in three do more than a plain product."""
    row, unit = case.row, rng.choice((1, 32))
    unit = max(unit, 2) if row.a == "e2m1" else unit
    shape = "x".join(str(rng.randrange(300, 1000) // unit * unit) for _ in "mnk")
    options: dict[str, Any] = {
        "b_dtype": row.b,
        "acc": row.acc,
        "scales": row.scales,
        "out_dtype": rng.choice(output_types(row.acc)),
        "a_layout": case.layouts[0],
        "b_layout": case.layouts[1],
    }
    if rng.random() < 2 / 3:
        choices = {
            "alpha": (1, -2),
            "beta": (0, 3),
            "bias": (False, True),
            "relu": (False, True),
            "batch": (1, 1, 3),
        }
        choices |= dict.fromkeys(("lda", "ldb", "ldd"), (None, None, 1024, 1026))
        choices |= {"scales": ("tensor", "row", "block")} if row.a in FP8 and row.scales == "none" else {}
        options |= {name: rng.choice(values) for name, values in choices.items()}
    return parse_problem(shape, row.a, **options)


def _is_modest(plan: Plan) -> bool:
    held = plan.accumulator_registers + (plan.fragment_registers if isinstance(plan, FragmentPlan) else 0)
    is_tcgen05 = plan.config.family == "tcgen05"
    held += plan.part_registers * (plan.problem.acc == "f16" and not is_tcgen05)  # the epilogue widens them
    issued = plan.team * prod(plan.repeats) * plan.body_k // plan.config.instr[2]
    most = _MOST_PRODUCTS * (8 if is_tcgen05 else 1)  # whose least tiles are that large
    small = issued <= _MOST_INSTRUCTIONS and prod(plan.config.tile[:2]) * plan.body_k <= most
    return small and held + _SPARE_REGISTERS <= plan.registers.consumer


def plans_of(case: Case) -> Iterator[Plan]:
    rng = random.Random(case.seed)
    problem, pins = _problem(case, rng), {"family": case.row.family, "instr": case.row.shape}
    space = Space(problem, case.gpu, pins | {"stages": rng.choice((2, 3, 4))}, _QUICK)
    return (plan for _ in range(10_000) if _is_modest(plan := space.plan(space.sample(rng))))


def plan_of(case: Case) -> Plan:
    """A search drops a config that spills and tries another. Here it has a few tries."""
    for plan in islice(plans_of(case), _TRIES):
        rejection = build(plan).report.rejection
        if rejection is None or rejection.rule != "spills":
            break
    return plan


@cache
def _opcodes() -> dict[tuple[str, ...], str]:
    table = SHARED / "legality" / "assembles.csv"
    if not table.exists():
        return {}
    with table.open() as file:
        return {tuple(row[:8]): row[9].partition("*")[0] for row in csv.reader(file)}


def flaw(case: Case) -> str | None:
    plan, row = plan_of(case), case.row
    built, where = build(plan), f"{case}: {plan.problem} {plan.config}"
    if built.report.rejection:
        return f"{where}: {built.report.rejection}"
    types = [plan.problem.tensor(name).dtype.name for name in plan.tensors]  # in the instruction's order
    opcode = _opcodes().get((case.gpu.arch, row.family, *map(str, row.shape), *types, row.acc))
    if opcode and not row.emulated and opcode not in disassemble(built.kernel.cubin):
        return f"{where}: the SASS has no {opcode}"
    emulated = check_in_emulator(plan, built.kernel.ptx)
    return None if emulated.ok else f"{where}: {emulated.detail}"


def main(seed: int = 0) -> int:
    every, passed = cases(seed), Counter[str]()
    with ProcessPoolExecutor() as pool:
        for case, found in zip(every, pool.map(flaw, every), strict=True):
            passed[f"{case.gpu.arch} {case.row.family}"] += found is None
            if found:
                print(f"FAILED {found}", flush=True)
    redrawn = sum(plan_of(case) != next(plans_of(case)) for case in every)
    print(f"the first config drawn spilled, and another was drawn, in {redrawn}")
    print(", ".join(f"{name} {count}" for name, count in sorted(passed.items())))
    opcodes = "hold any opcode that the table gives" if _opcodes() else "were not compared with any opcode"
    print(f"{passed.total()} of {len(every)} assemble with no spill, match float64, and {opcodes}")
    return int(passed.total() < len(every))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
