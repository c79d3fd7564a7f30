"""The report as one page that needs no other file, no script and no network."""

from collections.abc import Iterator, Sequence
from importlib.resources import files
from math import log
from xml.etree.ElementTree import Element, tostring

from mmatune import __version__
from mmatune.analysis.comparison import Comparison
from mmatune.analysis.insight import Insight
from mmatune.records import Workload
from mmatune.report.comparison import comparison, ratio_of, shown_pairs
from mmatune.report.listing import searches, short_problem
from mmatune.report.page.markup import section, tag
from mmatune.report.page.plots import Bar, bars
from mmatune.report.page.search import search_part
from mmatune.report.page.workload import workload_part
from mmatune.report.sections import Section
from mmatune.report.unfinished import unfinished_lines
from mmatune.store.queries import Run
from mmatune.store.unfinished import Outstanding

__all__ = ["DETAILED", "page"]

DETAILED = 12  # the most searches that a page shows in full
_LISTED, _RATIOS = 500, 20
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def page(
    name: str,
    runs: Sequence[Run],
    insights: Sequence[Insight],
    workload: Workload | None = None,
    compared: Comparison | None = None,
    outstanding: Sequence[Outstanding] = (),
) -> bytes:
    """`runs` are listed, if there are several, and `insights` shown in full."""
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"mmatune: {name}"),
        tag("link", rel="icon", href="data:,"),
        tag("style", files(__name__).joinpath("page.css").read_text("utf-8")),
    )
    body = tag("body", tag("h1", name), tag("p", f"A report by mmatune {__version__}"))
    if outstanding:
        lines = unfinished_lines(outstanding)
        said = (
            tag("p", tag("code", text)) if is_command else tag("p", text, class_="warn")
            for text, is_command in lines
        )
        body.append(tag("section", tag("h2", "Unfinished"), *said))
    if workload:
        body.append(workload_part(workload))
    if compared:
        body.append(section(comparison(compared), *_ratios(compared), level=2))
    if len(runs) > 1:
        title = "Searches" if len(runs) <= _LISTED else f"The last {_LISTED} of {len(runs):,} searches"
        listed = searches(title, runs[-_LISTED:])
        rest = f"{len(insights)} follow in full; `mmatune report --search ID` shows any."
        body.append(
            section(Section(title, [*listed.parts, rest if len(insights) < len(runs) else ""]), level=2)
        )
    for insight in insights:
        run = insight.run
        title = f"Search {run.id}: {run.problem} on {run.target.device or run.target.gpu} ({run.target.arch})"
        if len(insights) > 2:
            body.append(tag("details", tag("summary", title), *search_part(insight)))
        else:
            body.append(tag("article", tag("h2", title), *search_part(insight)))
    html = tostring(tag("html", head, body, lang="en"), encoding="unicode", method="html")
    return f"<!doctype html>\n{html}\n".encode(errors="replace")


def _ratios(compared: Comparison) -> Iterator[Element]:
    pairs = [(log(pair.ratio), pair) for pair in shown_pairs(compared) if pair.ratio]
    if len(compared.pairs) == len(pairs) == 1:
        pair = pairs[0][1]
        rows = [
            Bar(name, f"{run.time_us:.2f} µs", run.time_us or 0, run.spread_us or 0)
            for name, run in (("this run", pair.this), ("the other", pair.other))
        ]
        yield bars("comparison", rows, f"Both times are {pair.this.kind}.")
    elif pairs:
        rows = [
            Bar(
                f"{short_problem(pair.this)}, {pair.this.kind}",
                ratio_of(pair),
                gain,
                0,
                "win" if gain > 0 else "loss",
            )
            for gain, pair in sorted(pairs, key=lambda each: -abs(each[0]))[:_RATIOS]
        ]
        caption = "The ratios furthest from 1. Green, to the right, is where this run is faster."
        yield bars("comparison", sorted(rows, key=lambda row: -row.value), caption)
