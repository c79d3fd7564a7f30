"""Mutates our kernels and prints what the emulator makes of each mutant, as a Markdown table.

Exits 1 if a mutant passes with no stated reason, or is caught in spite of one.
"""

import sys
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor

from mmatune.verify.emulator import emulate
from tests.verify.emulator.mutation import KERNELS, Mutant, kernel, mutants


def main() -> int:
    everyone = []
    for name in KERNELS:
        ptx, launch = kernel(name)
        if not emulate(ptx, launch, strict=True).ok:
            sys.exit(f"the kernel {name!r} fails before any mutation")
        everyone += [(name, mutant) for mutant in mutants(ptx, launch)]
    with ProcessPoolExecutor() as pool:
        verdicts = list(pool.map(Mutant.verdict, [mutant for _, mutant in everyone]))

    caught, passed, escapes = defaultdict(Counter), defaultdict(Counter), []
    for (name, mutant), verdict in zip(everyone, verdicts, strict=True):
        key = mutant.instruction, mutant.change
        (caught if verdict else passed)[key][verdict or mutant.excuse or "NO REASON"] += 1
        if bool(verdict) == bool(mutant.excuse):
            escapes.append(
                f"{name}, line {mutant.line}: {mutant.instruction}, {mutant.change}: {verdict or 'passes'}"
            )
    print("| instruction | change | caught as | harmless because |\n| --- | --- | --- | --- |")
    for key in sorted(caught.keys() | passed.keys()):
        cells = [
            "; ".join(f"{what} ({n})" for what, n in table[key].most_common()) for table in (caught, passed)
        ]
        print(f"| `{key[0]}` | {key[1]} | {cells[0]} | {cells[1]} |")
    pairs = [(verdict, mutant.excuse) for (_, mutant), verdict in zip(everyone, verdicts, strict=True)]
    found = sum(bool(verdict) and not excuse for verdict, excuse in pairs)
    harmless = len(verdicts) - found - len(escapes)
    print(f"\n{len(verdicts)} mutants: {found} caught, {harmless} harmless, {len(escapes)} unexplained.")
    print(*escapes, sep="\n")
    return bool(escapes)


if __name__ == "__main__":
    sys.exit(main())
