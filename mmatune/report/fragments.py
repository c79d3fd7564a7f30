"""The report of `verify --fragments`."""

from rich.console import Console

from mmatune.verify.fragments import FragmentVerdict


def print_fragments(out: Console, verdict: FragmentVerdict) -> None:
    vectors = zip("ABC", (verdict.a, verdict.b, verdict.c), strict=True)
    held = ", ".join(f"{name} {'x'.join(map(str, vector))}" for name, vector in vectors if vector)
    out.print(
        ("legal" if verdict.legal else "illegal") + (f": a thread holds {held}" if held else ""),
        style="green" if verdict.legal else "red",
    )
    for judge, broken in (("MLIR", verdict.mlir_broken), (f"PTX for {verdict.arch}", verdict.ptx_broken)):
        for rejection in broken:
            out.print(f"{judge} refuses: {rejection}")
        if not broken:
            out.print(f"{judge} {'accepts the op' if judge == 'MLIR' else 'has the instruction'}.")
    if verdict.emulated:
        out.print(f"{verdict.arch} only emulates it: ptxas builds it from other instructions.")
    print_disagreement(out, verdict.disagreement)
    if verdict.mlir:
        out.print(verdict.mlir)


def print_disagreement(out: Console, disagreement: str | None) -> None:
    if disagreement:
        out.print(f"MLIR and PTX disagree: {disagreement}. The search follows PTX.", style="yellow")
