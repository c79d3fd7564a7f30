"""shapes, and the reading of files that `search --shapes` shares with it."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context

from mmatune.cli import options as o
from mmatune.cli.problems import USUAL, ProblemOptions, takes_problem

if TYPE_CHECKING:
    from mmatune.isa.gpus import Gpu
    from mmatune.records import Workload
    from mmatune.workload.rows import Reading


@takes_problem()
def shapes(
    context: Context,
    files: Annotated[list[Path], Argument(metavar="FILE...", help=o.SHAPE_FILES)],
    tokens: o.Tokens = None,
    tp: o.TensorParallel = None,
    ep: o.ExpertParallel = None,
    top: o.Top = None,
    fold: o.Fold = False,
    partial: o.Partial = False,
    given: ProblemOptions = USUAL,
    gpu: o.GpuName = None,
    as_json: o.AsJson = False,
) -> None:
    """List the shapes that `search --shapes` would tune, or name the rows that it cannot.

    Problem options are the defaults for what a file leaves out.

    Example: mmatune shapes config.json --tokens 1,16,4096 --tp 2

    Example: mmatune shapes cublaslt.log --fold --top 20
    """
    from mmatune.report.shapes import print_shapes
    from mmatune.runtime.machine import find_machine

    card = find_machine(gpu, predict=True).gpu
    workload, reading = read(files, (), given, tokens, tp, ep, context, card)
    workload = narrowed(workload, reading, card, top=top, fold=fold, partial=partial)
    del reading  # whose rows take as much memory as the JSON
    o.show(workload, print_shapes, as_json)


def narrowed(
    workload: "Workload", reading: "Reading", gpu: "Gpu", *, top: int | None, fold: bool, partial: bool
) -> "Workload":
    """The shapes that were asked for, each of which has a kernel on this card."""
    from mmatune.tuning.request import SearchRequest
    from mmatune.tuning.validation import validate_rows
    from mmatune.workload.selection import selected, without_faults

    validate_rows(workload, reading, gpu, lambda problem: SearchRequest(problem, gpu), to_the_end=partial)
    if partial:
        workload = without_faults(workload, reading)
    reading.require_sound(o.TRY_PARTIAL)
    return selected(workload, gpu, fold=fold, top=top)


def read(
    files: Sequence[Path],
    arguments: Sequence[str],
    given: ProblemOptions,
    tokens: str | None,
    tp: int | None,
    ep: int | None,
    context: Context,
    gpu: "Gpu",
    *,
    is_dense: bool = False,
) -> tuple["Workload", "Reading"]:
    from mmatune.workload.reading import read_workload
    from mmatune.workload.serving import Serving, parse_tokens

    source = context.get_parameter_source("dtype")
    names_type = source is not None and source.name != "DEFAULT"
    serving = Serving(() if tokens is None else parse_tokens(tokens), tp, names_type, ep, is_dense, gpu.arch)
    return read_workload(files, arguments, asdict(given), serving)
