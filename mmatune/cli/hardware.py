"""bench and run, which need a GPU."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, echo

from mmatune.cli import options as o
from mmatune.cli.problems import USUAL, ProblemOptions, takes_problem
from mmatune.errors import InputError, NoAnswerError, printable
from mmatune.options import parse_sampler, with_its_folder

if TYPE_CHECKING:
    from mmatune.problem import Problem
    from mmatune.tuning.job import Budget

Shapes = Annotated[list[str] | None, Argument(metavar="[MxNxK...]", help="Shapes in place of the suite.")]


@takes_problem(without=("dtype",))
def bench(
    shapes: Shapes = None,
    quick: Annotated[bool, Option("--quick", help="Take a dozen shapes of the suite.")] = False,
    serving: Annotated[
        bool, Option("--serving", help="Take an 8B model's ranges: plain, fused and batch-invariant.")
    ] = False,
    quantised: Annotated[
        bool, Option("--quantised", help="Take a 70B model's layers with int4 and other quantised weights.")
    ] = False,
    grouped: Annotated[
        bool, Option("--grouped", help="Take experts' products in bf16, and DeepGEMM's shapes in fp8.")
    ] = False,
    batch_invariant: o.BatchInvariant = False,
    only_list: Annotated[bool, Option("--list", help="Show the shapes and stop. Needs no GPU.")] = False,
    dtype: Annotated[
        str | None, Option(metavar="TYPE", help="Input type. [default: bf16; bf16 and e4m3 for the suite]")
    ] = None,
    given: ProblemOptions = USUAL,
    trials: Annotated[
        int | None, Option(metavar="N", help="Trials for each shape, resumed ones included.")
    ] = None,
    seconds: Annotated[
        float | None,
        Option(
            "--time",
            metavar="SECONDS",
            help="Time for each shape's trials. "
            "[default: what fits a search of 30 s, or 120 s for a range, without --trials]",
        ),
    ] = None,
    seed: o.Seed = 0,
    sampler: o.Sampler = o.DEFAULT_SAMPLER,
    db: o.Db = o.DEFAULT_DB,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="For the raw figures. [default: under results/]")
    ] = None,
    as_json: o.AsJson = False,
    force: o.Force = False,
) -> None:
    """Search each shape, then time its winner beside cuBLAS, cuBLASLt and Triton in one run.

    Quantised weights are set against cuBLAS on 16-bit copies of them, and groups against PyTorch or DeepGEMM.

    Example: mmatune bench --quick
    """
    from mmatune.bench import suite
    from mmatune.problem.parsing import problem_from
    from mmatune.report.bench import print_bench, print_suite

    sampler = parse_sampler(sampler)
    if shapes and quick:
        raise InputError("--quick chooses among the suite's shapes; give it or shapes, not both")
    offered = {
        "--serving": (serving, suite.serving),
        "--quantised": (quantised, suite.quantised),
        "--grouped": (grouped, suite.grouped),
    }
    suites = {flag: cases_of for flag, (is_asked, cases_of) in offered.items() if is_asked}
    if suites and (shapes or quick or dtype or batch_invariant or given != USUAL):
        raise InputError(
            f"{next(iter(suites))} has its own cases, so give no shapes, --quick or problem options"
        )
    cases = [(shape, "bf16" if dtype is None else dtype) for shape in shapes or ()]
    problems = [
        problem_from(shape, replace(given, dtype=input_type))
        for shape, input_type in cases or suite.cases(quick=quick, dtype=dtype)
    ]
    if not (shapes or quick) and dtype is None and given == USUAL:
        problems += suite.variety() + suite.microscaled()
    chosen = (
        [case for cases_of in suites.values() for case in cases_of()]
        if suites
        else [suite.Case(each, batch_invariant) for each in dict.fromkeys(problems)]
    )
    problems = list(dict.fromkeys(case.problem for case in chosen))
    if only_list:
        o.show(problems, partial(print_suite, purposes=suite.purposes()), as_json)
        return

    from mmatune.bench import scorecard
    from mmatune.files import Kind, Output
    from mmatune.records import to_json
    from mmatune.report.progress import SearchBar
    from mmatune.runtime.machine import find_machine
    from mmatune.tuning.events import fan_out, print_notices
    from mmatune.tuning.request import SearchRequest
    from mmatune.tuning.tuner import open_tuner

    asked = None if trials is None and seconds is None else o.budget(trials, seconds)

    def budget(problem: "Problem") -> "Budget":
        return asked or o.budget(None, scorecard.RANGE_TRIALS_S if problem.m_min else scorecard.TRIALS_S)

    machine = find_machine()
    machine.require_device("bench")
    if not shapes and dtype is None:
        problems = suite.within_reach(problems, machine.gpu) or problems
    # Bad input is refused now. The suite's shapes are sound, so one of each type tries the options.
    for problem in problems if shapes else {problem.a: problem for problem in problems}.values():
        SearchRequest(problem, machine.gpu).feasible()
    out = out or scorecard.default_output(machine)
    out.parent.mkdir(parents=True, exist_ok=True)
    record = Output(out, Kind.json("a record of `mmatune bench`", "results", "standings"), force)

    with (
        SearchBar() as bar,
        open_tuner(
            [machine], with_its_folder(db), fan_out(print_notices, bar), seed=seed, sampler=sampler
        ) as tuner,
    ):
        for card in scorecard.bench_each(
            tuner, [case for case in chosen if case.problem in problems], budget
        ):
            record.write(to_json(card))
            echo(
                f"{len(card.results) + len(card.failures)} of {card.shapes} done, in {printable(out)}",
                err=True,
            )
    o.show(card, print_bench, as_json)
    if not as_json:
        echo(f"The raw figures are in {printable(out)}.")
    raise Exit(1 if card.failures else 0)


def run(
    ptx: o.PtxFile,
    launch: o.LaunchFile,
    once: Annotated[
        bool,
        Option(
            "--once", help="Only check it, in one launch unless K is very long: for ncu or compute-sanitizer."
        ),
    ] = False,
    seed: o.Seed = 0,
    kernel_limit: o.KernelLimit = 10,
) -> None:
    """Check any GEMM's PTX on the GPU, and time it.

    Example: mmatune run gemm/kernel.ptx gemm/launch.json
    """
    from mmatune.analysis.kernel_files import run_files
    from mmatune.report.console import microseconds
    from mmatune.runtime.values import Failure, Timing

    outcome = run_files(ptx, launch, once=once, seed=seed, limit_s=kernel_limit)
    if isinstance(outcome, Failure):
        raise NoAnswerError(f"{outcome.kind}: {outcome.detail}")
    if isinstance(outcome, Timing):
        echo(f"ok: {microseconds(outcome.time_us, outcome.spread_us)} µs, measured")
    elif outcome.ok:
        echo(f"ok: {outcome.detail}")
    else:
        raise NoAnswerError(f"wrong: {outcome.detail}")
