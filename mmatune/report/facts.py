"""The table of instructions, folded to fit a screen."""

from collections import defaultdict
from collections.abc import Sequence

from rich.console import Console

from mmatune.isa.instructions import Mma
from mmatune.report.console import table


def print_instructions(out: Console, instructions: Sequence[Mma]) -> None:
    groups = defaultdict(list)
    for mma in instructions:
        groups[mma.family, mma.a, mma.b, mma.acc].append(mma)
    rows = table(
        "family", "A", "B", "acc", "shapes (* ptxas emulates it)", left=("shapes (* ptxas emulates it)",)
    )
    for key, group in groups.items():
        rows.add_row(*key, _shapes(group))
    out.print(rows)


def _shapes(group: list[Mma]) -> str:
    first, widths = group[0], [mma.n for mma in group]
    if first.family != "wgmma":
        return " ".join(f"{i.m}x{i.n}x{i.k}{'*' * i.emulated}" for i in group)
    step = widths[-1] - widths[-2]
    start = next(i for i in range(len(widths)) if widths[i:] == list(range(widths[i], widths[-1] + 1, step)))
    return f"{first.m}xNx{first.k}, N = {', '.join(map(str, widths[: start + 2]))}, ..., {widths[-1]}"
