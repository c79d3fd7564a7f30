"""Questions about one config, with no search and no database."""

from itertools import islice

from msgspec.structs import replace

from mmatune.config import Pins
from mmatune.errors import NoAnswerError
from mmatune.isa.gpus import Gpu
from mmatune.launch import Kernel
from mmatune.problem import Problem
from mmatune.records import Result, Verdict
from mmatune.runtime.machine import Machine
from mmatune.search.guesses import best_guesses, fallbacks
from mmatune.search.model import predicted_us
from mmatune.search.nearest import nearest_legal
from mmatune.search.space import Space
from mmatune.tuning.compiler_pool import CompilerPool, build
from mmatune.tuning.cost_model import CostModel
from mmatune.tuning.evaluators import Context, NoCard
from mmatune.tuning.finals import Finals
from mmatune.tuning.request import SearchRequest

_FALLBACKS = 8  # guesses to try, in case ptxas refuses the first


def verify(problem: Problem, gpu: Gpu, pins: Pins) -> Verdict:
    """Whether some legal config has these pins. Knobs left open take the choice that `emit` would make."""
    if unsupported := Space(problem, gpu, {}).unsupported():
        return Verdict(False, None, tuple(unsupported), None)
    request = SearchRequest(problem, gpu, pins)
    if broken := request.legal.obstacles():
        return Verdict(False, None, tuple(broken), nearest_legal(problem, gpu, pins))
    try:
        space = request.space
    except NoAnswerError:  # a large error is not illegal
        space = request.legal
    guesses, refused = best_guesses(space, lambda config: predicted_us(space.plan(config))), []
    for config in fallbacks(space, guesses)[:_FALLBACKS]:
        plan = space.plan(config)
        report = build(plan).report
        figures = plan.threads, plan.shared_bytes, report.registers, request.error(config)
        verdict = Verdict(True, config, (), None, *figures, detours=tuple(plan.slow_paths))
        if report.rejection is None:
            return verdict
        refused.append(replace(verdict, legal=False, broken=(report.rejection,)))
    return refused[0]


def emit(request: SearchRequest, machine: Machine) -> tuple[Result, Kernel]:
    """The cost model's choice within the request, assembled and emulated. Its time is a prediction."""
    model = CostModel(request)
    evaluated = map(NoCard(Context(model)).evaluate, fallbacks(request.space, model.guesses))
    trials = {t.config: t for t in islice((trial for trial in evaluated if trial.counts), _FALLBACKS)}
    with CompilerPool() as compilers:
        result, kernels = Finals(model, machine, compilers, trials).run(len(trials), size=1)
    return result, kernels[0]
