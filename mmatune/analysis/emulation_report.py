"""What the emulator found, at the lines of the kernel's source."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import cache

from mmatune.emulation_records import EmulationReport, PtxLine, Remark, SourceLine
from mmatune.errors import InputError, printable
from mmatune.problem import Problem
from mmatune.verify.diagnosis import Diagnosis
from mmatune.verify.emulator import Emulation, Finding
from mmatune.verify.emulator.ptx.sources import SourceMap

_MOST_FRAMES = 4  # in text: the innermost, and the outermost few, which are the author's


def report_of(
    run: Emulation, ptx: str, problem: Problem | None, remarks: Sequence[str] = ()
) -> EmulationReport:
    sources = cache(lambda: SourceMap(ptx))

    def remark(finding: Finding) -> Remark:
        related = tuple(PtxLine(line, _source(sources(), line)) for line in finding.other_lines)
        return Remark(finding.kind, finding.line, finding.message, _source(sources(), finding.line), related)

    faults, warnings = tuple(map(remark, run.faults)), tuple(map(remark, run.warnings))
    if run.comparison is None:
        return EmulationReport(False, problem, "a fault stopped the kernel", None, faults, warnings)
    detail = run.comparison.detail + (", but the kernel has a fault" if run.comparison.ok and faults else "")
    found = run.diagnosis or Diagnosis()
    error = None if math.isnan(run.comparison.rel_error) else run.comparison.rel_error
    return EmulationReport(
        run.ok, problem, "; ".join([detail, *remarks]), error, faults, warnings,
        found.wrong, found.unwritten, found.causes,
    )  # fmt: skip


def with_source(error: InputError, ptx: str) -> str:
    """The message of a refusal, which may name a line of the PTX."""
    named = re.match(r"PTX line (\d+)", str(error))
    source = _source(SourceMap(ptx), int(named[1])) if named else ()
    return f"{error} (from {_in_words(source)})" if source else str(error)


def _source(sources: SourceMap, line: int) -> tuple[SourceLine, ...]:
    return tuple(SourceLine(*place) for place in sources.at(line))


def _in_words(source: Sequence[SourceLine]) -> str:
    places = [f"{printable(place.file)}:{place.line}" for place in source]
    if len(places) > _MOST_FRAMES:
        places[1 : 1 - _MOST_FRAMES] = ["..."]
    return ", inlined at ".join(places)


def lines_of(report: EmulationReport) -> Iterator[tuple[str, str]]:
    """The report as text, for the terminal and for Python. Each line comes with its kind."""
    for kind, findings in (("warning", report.warnings), ("fault", report.faults)):
        for finding in findings:
            yield kind, f"{kind}: line {finding.line}: {finding.kind}: {finding.message}"
            for each in (PtxLine(finding.line, finding.source), *finding.related):
                if each.source:
                    yield "note", f"  line {each.line} is {_in_words(each.source)}"
    problem = f"{report.problem}: " if report.problem else ""
    error = "" if report.rel_error is None else f" (relative error {report.rel_error:.1e})"
    yield (
        "ok" if report.ok else "fault",
        f"{'ok' if report.ok else 'FAILED'}: {problem}{report.detail}{error}",
    )
    for label, place in (("never written", report.unwritten), ("wrong", report.wrong)):
        if place:
            yield "note", f"  {label}: {place}"
    for number, cause in enumerate(report.causes):
        yield "note", f"  {'or' if number else 'cause'}: {cause}"
    if report.wrong and not report.causes:
        yield "note", "  none of the usual mistakes gives this output"
