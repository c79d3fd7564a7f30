"""What an export wrote, and what it could not keep."""

from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from mmatune.export.exporter import Exported
from mmatune.export.files import Export
from mmatune.export.triton.files import instruction_name
from mmatune.export.triton.shortlist import Shortlist
from mmatune.export.triton.summation import promotes
from mmatune.report.console import error_figure, print_whole_words, table
from mmatune.report.results import print_bundle
from mmatune.report.sections import many
from mmatune.report.unfinished import command, print_unfinished
from mmatune.store.unfinished import UnfinishedError


def print_exported(out: Console, done: Exported, format_: str, folder: Path, *, of_workload: bool) -> None:
    if format_ == "bundle" and not of_workload:
        print_bundle(out, done.parts[0][0], done.files)
        print_notes(out, done.export)
        return
    for result, part in done.parts:
        out.print(f"{result.problem} on {result.target.gpu} ({result.target.arch})", style="bold")
        if isinstance(part, Shortlist):
            print_shortlist(out, part)
        else:
            out.print(f"From the winner: {result.config}")
        out.print()
    print_losses(out, done.export)
    print_notes(out, done.export)
    print_written(out, folder, done.files)
    print_unfinished(out, done.outstanding)


def print_withheld(
    out: Console, error: UnfinishedError, again: Sequence[object], *, of_workload: bool
) -> None:
    """`again` is the same command, with nothing that chooses a search."""
    out.print("mmatune: nothing was exported.")
    print_unfinished(out, error.outstanding, () if of_workload else again)
    if error.finished:
        out.print(f"To export the {many(error.finished, 'shape')} with a winner:")
        out.print(f"  {command((*again, '--all', '--partial'))}", soft_wrap=True)


def print_shortlist(out: Console, shortlist: Shortlist) -> None:
    promoting = any(promotes(shortlist.problem, mapped.derived.family) for mapped in shortlist.configs)
    knobs = ["warps", "stages", "group", "promote"] if promoting else ["warps", "stages", "group"]
    rows = table("#", "block", *knobs, "error", "Triton derives", left=("Triton derives",))
    for rank, mapped in enumerate(shortlist.configs, 1):
        config, derived, _ = mapped
        values = config.warps, config.stages, config.group, config.imprecise_acc or "never"
        swizzles = "/".join(dict.fromkeys(str(operand.swizzle) for operand in (derived.a, derived.b)))
        cluster = f", cluster {derived.cluster[0]}x{derived.cluster[1]}" if config.ctas > 1 else ""
        rows.add_row(
            *map(str, (rank, f"{config.m}x{config.n}x{config.k}", *values[: len(knobs)])),
            error_figure(shortlist.budget.error(shortlist.summation(mapped))),
            f"{instruction_name(derived)}, {derived.warps[0]}x{derived.warps[1]}, swizzle {swizzles}{cluster}",
        )
    out.print(rows)


def print_losses(out: Console, export: Export) -> None:
    out.print("Dropped or changed:" if export.dropped else "Nothing was dropped or changed.")
    for line in export.dropped:
        print_whole_words(out, f"- {line}")


def print_notes(out: Console, export: Export) -> None:
    for note in export.notes:
        print_whole_words(out, note)


def print_written(out: Console, folder: Path, files: Sequence[Path]) -> None:
    names = (file.relative_to(folder).parts for file in files)
    entries = dict.fromkeys(f"{parts[0]}/" if parts[1:] else parts[0] for parts in names)
    print_whole_words(out, f"Wrote {', '.join(entries)} to {folder}")
