"""The reports of `verify` and `emulate`."""

from rich.console import Console

from mmatune.isa.families import FAMILIES
from mmatune.records import EmulationReport, Verdict
from mmatune.report.console import error_figure, fields
from mmatune.report.results import resources


def print_verdict(out: Console, verdict: Verdict) -> None:
    if verdict.legal and verdict.config:
        family = FAMILIES[verdict.config.family]
        serialised = f" and no serialised {family.name}" if family.asynchronous else ""
        out.print(f"legal: {verdict.config}", style="green")
        out.print(
            f"{verdict.threads} threads, {resources(verdict.config, verdict.registers, verdict.shared_bytes)}; "
            f"ptxas reports no spills{serialised}. "
            f"Its relative error is {error_figure(verdict.rel_error or 0)}."
        )
        for reason in verdict.detours:
            out.print(f"Off the fast path: {reason}.")
        return
    out.print(f"illegal: {verdict.config}" if verdict.config else "illegal", style="red")
    out.print(fields({rejection.rule: rejection.detail for rejection in verdict.broken}))
    if verdict.nearest:
        out.print(f"nearest legal: {verdict.nearest}")


def print_emulation(out: Console, report: EmulationReport) -> None:
    for kind, style, findings in (("warning", "yellow", report.warnings), ("fault", "red", report.faults)):
        for finding in findings:
            out.print(f"{kind}: line {finding.line}: {finding.kind}: {finding.message}", style=style)
    verdict = "ok" if report.ok else "FAILED"
    error = "" if report.rel_error is None else f" (relative error {report.rel_error:.1e})"
    out.print(
        f"{verdict}: {report.problem}: {report.detail}{error}",
        style="green" if report.ok else "red",
    )
