"""The report of `mmatune report`, in the terminal."""

from collections.abc import Sequence

from rich.console import Console

from mmatune.analysis.insight import Insight
from mmatune.report.listing import searches
from mmatune.report.results import print_result
from mmatune.report.sections import print_parts, print_section
from mmatune.report.why import print_why, unfinished
from mmatune.store.queries import Run

_RECENT = 30


def print_search(out: Console, insight: Insight) -> None:
    if insight.result:
        print_result(out, insight.result)
    else:
        print_section(out, unfinished(insight.run))
    print_why(out, insight)


def print_recent(out: Console, runs: Sequence[Run]) -> None:
    title = (
        f"The last {_RECENT} of {len(runs):,} searches" if len(runs) > _RECENT else f"{len(runs)} searches"
    )
    print_section(out, searches(title, runs[-_RECENT:]))
    out.print("--search ID shows one in full and --all each; --list names every search.")


def print_list(out: Console, runs: Sequence[Run]) -> None:
    print_parts(out, searches("", runs).parts)
