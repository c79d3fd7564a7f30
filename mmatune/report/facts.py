"""The tables of instructions and of support, folded to fit a screen."""

from collections import defaultdict
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from mmatune.isa.families import Mma
from mmatune.isa.instructions import listed
from mmatune.report.console import table
from mmatune.verify.support import Support


def print_instructions(out: Console, instructions: Sequence[Mma]) -> None:
    groups = defaultdict(list)
    for mma in instructions:
        groups[mma.family, mma.a, mma.b, mma.acc].append(mma)
    shapes = "shapes (* ptxas emulates it)"
    rows = table("family", "A", "B", "acc", shapes, left=(shapes,))
    for key, group in groups.items():
        rows.add_row(*key, listed(group))
    out.print(rows)


def print_support(out: Console, rows: Sequence[Support]) -> None:
    """As Markdown. Types that mix share a line, and what no architecture has is left out."""
    groups = defaultdict(list)
    for row in rows:
        if set(row.archs.values()) != {"none"}:
            groups[row.a, row.acc, row.family, *row.archs.values(), ", ".join(row.repacked)].append(row.b)
    lines = Table("inputs", "acc", "family", *rows[0].archs, "repacked", box=box.MARKDOWN)
    for line in dict.fromkeys(("/".join(mixed), *key[1:]) for key, mixed in groups.items()):
        lines.add_row(*line)
    out.print(lines)
    out.print("Types joined by / mix in any pair. What has no line has no instruction.")
