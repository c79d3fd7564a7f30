"""What a report is about: the searches that were asked for, or a workload, or a comparison."""

from collections.abc import Sequence

from mmatune.errors import InputError
from mmatune.records import Results, Workload
from mmatune.store.selection import Found, Selection
from mmatune.store.unfinished import Outstanding
from mmatune.workload.stored import latest_workload


def leading_workload(selection: Selection, found: Found, insist: bool) -> Workload | None:
    """The last workload, unless searches were picked out, or something else has been searched since."""
    if not (selection.is_everything or insist):
        return None
    workload = latest_workload(selection.db)
    if insist and not workload:
        raise InputError(f"{selection.db} has no workload; `mmatune search --shapes FILE` makes one")
    if insist or not (workload and found):  # with none found, it was stopped before its first search began
        return workload
    last = found[-1][1]
    ours = (last.target.gpu, last.measured) == (workload.gpu, workload.measured)
    return workload if ours and last.problem in {shape.problem for shape in workload.shapes} else None


def not_overtaken(found: Found, outstanding: Sequence[Outstanding]) -> Found:
    """Without the searches that a later run was to follow with its own."""
    pending = {(each.record.problem, each.gpu) for each in outstanding if each.search_id is None}
    return [(search, run) for search, run in found if (search.problem, search.gpu) not in pending]


def as_results(
    selection: Selection, found: Found, outstanding: Sequence[Outstanding], workload: Workload | None
) -> Results:
    """It has the winners that `export` would take."""
    named = {each.earlier.search_id for each in outstanding if each.earlier} & {selection.search_id}
    stopped = {each.search_id for each in outstanding} - named
    results = tuple(search.result for search, _ in found if search.result and search.id not in stopped)
    return Results(1, results, workload, tuple(each.record for each in outstanding))


def heaviest_first(workload: Workload, found: Found) -> Found:
    """Those of the searches that gave the workload its winners, by their largest share of a pass."""
    shares = {
        shape.search: max(
            shape.count(t.tokens) * shape.time_us / t.time_us for t in workload.totals if t.time_us
        )
        for shape in workload.shapes
        if shape.time_us
    }
    return sorted((each for each in found if each[1].id in shares), key=lambda each: -shares[each[1].id])
