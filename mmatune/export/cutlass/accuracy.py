"""How CUTLASS's kernel sums K, and the nearest one that keeps the error budget."""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from mmatune.arithmetic import ceil_div
from mmatune.export.accuracy import INTERVALS, ErrorBudget
from mmatune.export.cutlass.draft import Draft
from mmatune.export.cutlass.nearest import adapted, nearest
from mmatune.isa.types import FP8
from mmatune.verify.accuracy import Summation

_SPLITS = (2, 4, 8, 16)


def summation(budget: ErrorBudget, draft: Draft) -> Summation:
    """Padding adds only zeros. CUTLASS adds splits in the accumulator's type, so f16 sums gain nothing sure."""
    config, problem = draft.config, replace(budget.result.problem, acc=draft.problem.acc)
    steps = ceil_div(problem.k, config.tile[2] * config.split_k)
    split_length = steps * config.tile[2] if config.split_k > 1 and problem.acc != "f16" else None
    return Summation.by(problem, budget.gpu, config.family, config.instr[2], config.promote_k, split_length)


def within(budget: ErrorBudget, arch: str, shared_limit: int) -> Draft:
    """Raises NoAnswerError if there is none."""
    result = budget.result
    closest = nearest(result.problem, result.config, arch, shared_limit)
    if budget.keeps(plain := summation(budget, closest)):
        return closest
    why = f"CUTLASS's nearest kernel would have {budget.excess(plain)}"
    tried = [plain]
    for draft in _more_accurate(lambda: Draft(result.problem, result.config, arch, shared_limit), why):
        tried.append(summation(budget, adapted(draft)))
        if budget.keeps(tried[-1]):
            return draft
    lacks = (
        f"its {closest.config.family} kernel promotes only after whole steps"
        if result.problem.a in FP8
        else f"it does not promote sums of {result.problem.a}"
    )
    raise budget.refusal("CUTLASS", min(tried, key=budget.error), lacks)


def _more_accurate(tuned: Callable[[], Draft], why: str) -> Iterator[Draft]:
    """The least costly first: f32 sums, then more promotions for fp8, or more splits for any other type."""

    def widened() -> Draft:
        if (draft := tuned()).problem.acc == "f16":
            draft.restate(f"the accumulator becomes f32: {why}", acc="f32")
        return draft

    yield widened()
    if (winner := tuned()).problem.a in FP8:
        for interval in INTERVALS:
            (draft := widened()).set(why, promote_k=interval)
            draft.set_tile(why, k=min(draft.config.tile[2], interval))
            yield draft
    else:
        for splits in (each for each in _SPLITS if each > winner.config.split_k):
            (draft := widened()).set(why, split_k=splits, stream_k=False)
            yield draft
