"""Writing a report as a page."""

from collections.abc import Sequence
from pathlib import Path

from mmatune.analysis.comparison import Comparison
from mmatune.analysis.insight import Insight, insights
from mmatune.analysis.reports import heaviest_first
from mmatune.errors import InputError
from mmatune.files import Kind, Output
from mmatune.records import Workload
from mmatune.report.page import DETAILED, page
from mmatune.store.selection import Found, Selection
from mmatune.store.unfinished import Outstanding

_PAGE = Kind.matching("a page of mmatune's", rb"<!doctype html>\s*<html.{0,500}?<title>mmatune: ")


def page_output(path: Path, db: Path, *, force: bool) -> Output:
    output = Output(path, _PAGE, force)
    if path.exists() and db.exists() and path.samefile(db):
        raise InputError(f"--html {path} is the database that is being read; name a page, as in report.html")
    return output


def write_page(
    output: Output,
    db: Path,
    found: Found,
    outstanding: Sequence[Outstanding],
    workload: Workload | None,
    compared: Comparison | None,
) -> None:
    if compared:
        detailed = _both(compared) if len(compared.pairs) == 1 else []
    else:
        chosen = heaviest_first(workload, found) if workload else ()
        detailed = list(insights(db, chosen[:DETAILED] or found[-DETAILED:]))
    output.write(page(db.name, [run for _, run in found], detailed, workload, compared, outstanding))


def _both(compared: Comparison) -> list[Insight]:
    (pair,) = compared.pairs
    sides = (Path(compared.this_db), pair.this.id), (Path(compared.other_db), pair.other.id)
    return [each for db, search in sides for each in insights(db, Selection(db, search_id=search).every())]
