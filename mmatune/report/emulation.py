"""The reports of `emulate` and `draft`."""

from pathlib import Path

from rich.console import Console

from mmatune.analysis.emulation_report import lines_of
from mmatune.emulation_records import UNREAD, Draft, EmulationReport
from mmatune.report.console import command, table

_STYLES = {"warning": "yellow", "fault": "red", "ok": "green"}


def print_emulation(out: Console, report: EmulationReport) -> None:
    """A note is not wrapped, so that an editor can follow its path."""
    for kind, text in lines_of(report):
        out.print(text, style=_STYLES.get(kind), soft_wrap=kind == "note")


def print_draft(out: Console, draft: Draft, *, ptx: Path, path: Path) -> None:
    if draft.fields:
        rows = table("name", "value", "from", left=("name", "value", "from"))
        unread = [each.name for each in draft.fields if each.basis == UNREAD]
        for each in draft.fields:
            if each.name not in unread:
                basis, style = (f"assumed: {each.basis}", "yellow") if each.assumed else (each.basis, None)
                rows.add_row(each.name, each.value, basis, style=style)
        out.print(rows)
        if unread:
            out.print(f"Never read, so left at 0: {', '.join(unread)}.")
    if draft.missing:
        out.print("Nothing was written. Still needed:", style="red")
        for question in draft.missing:
            out.print(f"  {question}", soft_wrap=True)
        return
    if draft.trial:
        out.print("A trial on the first tile:")
        print_emulation(out, draft.trial)
    if draft.trial and not draft.trial.ok:
        out.print(
            "Either the kernel or this draft is wrong. --force --set NAME=VALUE corrects a row, or adds an epilogue."
        )
    out.print(
        f"Wrote {path}. Check the whole kernel with:\n  {command(('emulate', ptx, path))}", soft_wrap=True
    )
