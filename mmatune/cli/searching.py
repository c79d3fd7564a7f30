"""search."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from mmatune.cli import options as o
from mmatune.cli.interrupts import Interrupts
from mmatune.cli.problems import USUAL, ProblemOptions, takes_problem
from mmatune.cli.shapes import narrowed, read
from mmatune.errors import InputError, notice
from mmatune.options import parse_sampler, with_its_folder

if TYPE_CHECKING:
    from mmatune.config import Pins
    from mmatune.problem import Problem
    from mmatune.records import Workload
    from mmatune.runtime.machine import Machine
    from mmatune.workload.rows import Reading

_MANY = 1000  # shapes, at some seconds each


@takes_problem()
def search(
    context: Context,
    shapes: Annotated[list[str] | None, Argument(metavar="[MxNxK]...", help=o.SHAPE)] = None,
    given: ProblemOptions = USUAL,
    gpu: o.GpuName = None,
    settings: o.Settings = None,
    max_error: o.MaxError = None,
    inputs: o.Inputs = None,
    trials: o.Trials = None,
    seconds: o.Seconds = None,
    seed: o.Seed = 0,
    sampler: o.Sampler = o.DEFAULT_SAMPLER,
    db: o.Db = o.DEFAULT_DB,
    predict: Annotated[bool, Option("--predict", help="Use the cost model even if there is a GPU.")] = False,
    cublas: Annotated[bool, Option(help="Time cuBLAS beside the leaders, if PyTorch is there.")] = True,
    pdl: o.Pdl = None,
    batch_invariant: o.BatchInvariant = False,
    kernel_limit: o.KernelLimit = 10,
    retry_failed: Annotated[
        bool, Option("--retry-failed", help="Try the trials that failed before again.")
    ] = False,
    as_json: o.AsJson = False,
    consumer: o.Consumer = None,
    devices: o.Devices = None,
    ray: o.RayAddress = None,
    files: o.ShapeFiles = None,
    tokens: o.Tokens = None,
    tp: o.TensorParallel = None,
    ep: o.ExpertParallel = None,
    top: o.Top = None,
    fold: o.Fold = False,
    partial: o.Partial = False,
) -> None:
    """Tune shapes. Running the same command again resumes.

    With no GPU, times are predicted and the winner is checked in the emulator.

    Example: mmatune search 4096x4096x7168 --dtype e4m3 --max-error 1e-3

    Example: mmatune search --shapes config.json --tokens 1..8192 --tp 2
    """
    if not shapes and not files:
        raise InputError("give a shape as MxNxK, or a file of them with --shapes")
    if not files and (tokens, tp, ep) != (None, None, None):
        raise InputError("--tokens, --tp and --ep are for a model's config.json, and --shapes names none")
    if not files and (top or fold or partial):
        raise InputError("--top, --fold and --partial are for a file of shapes, and --shapes names none")
    sampler = parse_sampler(sampler)
    with Interrupts() as interrupts, ExitStack() as intent:
        from mmatune.config import parse_pins
        from mmatune.problem.parsing import problem_from
        from mmatune.runtime.machine import find_machine
        from mmatune.tuning.intents import intending

        def declare() -> "tuple[tuple[Workload, Reading] | None, list[Problem], Pins, Machine]":
            """This comes ahead of the slow imports, so that even an early kill leaves its mark."""
            machine = find_machine(gpu, predict=predict)
            listed = (
                read(
                    files, shapes or (), given, tokens, tp, ep, context, machine.gpu, is_dense=bool(consumer)
                )
                if files
                else None
            )
            if listed and (top or fold or partial):
                listed = narrowed(*listed, machine.gpu, top=top, fold=fold, partial=partial), listed[1]
            if listed:
                named = [each.problem for each in listed[0].shapes]
            else:
                named = [problem_from(shape, given) for shape in shapes or ()]
            problems, pins = list(dict.fromkeys(named)), parse_pins(settings or ())
            with interrupts.held():
                intent.enter_context(intending(db, problems, machine.gpu.name))
            return listed, problems, pins, machine

        declared = interrupts.stoppably(declare)

        from mmatune.cli.running import Run
        from mmatune.tuning.job import Job
        from mmatune.tuning.request import SearchRequest
        from mmatune.tuning.runner import Runner
        from mmatune.tuning.validation import validate_error_budgets, validate_rows
        from mmatune.tuning.workload_log import WorkloadLog

        run = Run(interrupts, db, as_json)

        def work() -> None:
            assert declared
            listed, problems, pins, machine = declared
            budget = o.budget(trials, seconds, problems)
            o.positive(kernel_limit, "--kernel-limit")

            def request_for(problem: "Problem") -> SearchRequest:
                return SearchRequest(
                    problem, machine.gpu, pins, max_error, inputs, pdl, consumer, batch_invariant
                )

            if listed:
                alike = validate_rows(*listed, machine.gpu, request_for)
                listed[1].require_sound("" if pins or consumer or inputs else o.TRY_PARTIAL)
                requests = [like.for_like(problem) for like, problem in zip(alike, problems, strict=True)]
                validate_error_budgets(*listed, requests)
                listed[1].require_sound()
                if len(requests) > _MANY:
                    notice(f"{len(requests):,} shapes take hours to tune; --top and --fold leave fewer")
            else:
                requests = [request_for(problem).feasible() for problem in problems]

            runner = Runner(machine, with_its_folder(db), seed, kernel_limit, devices, ray, sampler)
            jobs = [Job(request, budget, cublas, retry_failed) for request in requests]
            log = WorkloadLog(listed[0], jobs, runner) if listed else None
            run.tune(runner, log.jobs if log else jobs, log)

        interrupts.stoppably(work)
        run.conclude()
