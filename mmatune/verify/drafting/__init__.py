"""Drafts a launch from a kernel's PTX and a shape.

Directives and opcodes give some of it. The rest comes from tracing where the first clusters read and write as each
parameter varies. What neither shows is marked as assumed, or asked for.
"""

import math
from dataclasses import dataclass

from mmatune.emulation_records import DraftedField
from mmatune.launch import Dim3, Launch, Param
from mmatune.problem import parse_shape
from mmatune.verify.drafting import operands, params, threads, trials
from mmatune.verify.drafting.answers import Answers
from mmatune.verify.drafting.sheet import Sheet
from mmatune.verify.drafting.survey import UntraceableError
from mmatune.verify.emulator import Emulation, parse
from mmatune.verify.emulator.findings import KernelFaultError
from mmatune.verify.emulator.launcher import find_entry

__all__ = ["Answers", "Drafted", "draft"]

_MOST_ENTRIES = 12  # that are named

Tried = tuple[Launch, Emulation | None]


@dataclass(frozen=True)
class Drafted:
    """There is a `launch` unless something is `missing`. `trial` is the run of its first tile, if that is quick."""

    fields: tuple[DraftedField, ...]
    missing: tuple[str, ...]
    launch: Launch | None = None
    trial: Emulation | None = None


def draft(ptx: str, shape: str, answers: Answers) -> Drafted:
    parse_shape(shape)
    module = parse(ptx)
    if "entry" not in answers.words and len(names := list(module.entries)) > 1:
        return Drafted(
            (), (f"--set entry={'|'.join(names[:_MOST_ENTRIES])}: the PTX has {len(names)} entries",)
        )
    entry = find_entry(module, answers.words.get("entry") or next(iter(module.entries), ""))
    sheet = Sheet(module, entry, shape, answers)
    operands.find_types(sheet)
    block, cluster = threads.stated_block(sheet), threads.find_cluster(sheet)
    try:
        tried = None if params.has_structs(sheet) else _by_tracing(sheet, ptx, block, cluster)
    except (UntraceableError, KernelFaultError) as error:
        tried = _by_answers(sheet, ptx, block, cluster, str(error))
    return Drafted(sheet.fields, tuple(sheet.questions.values()), *(tried or ()))


def _launch(
    sheet: Sheet, shapes: tuple[Dim3, Dim3, Dim3], shared: int, values: tuple[Param, ...], workspace: int
) -> Launch:
    given = sheet.answers.nbytes
    shared, workspace = given.get("shared_bytes", shared), given.get("workspace_bytes", workspace)
    return Launch(sheet.entry.name, sheet.arch, *shapes, shared, sheet.problem, values, workspace)


def _by_tracing(sheet: Sheet, ptx: str, block: Dim3 | None, cluster: Dim3) -> Tried | None:
    survey = threads.survey_of(sheet, block, cluster)
    operands.check_types(sheet, survey)
    open_layouts = operands.find_layouts(sheet, survey)
    meanings = params.traced(sheet, survey) | params.untraced(sheet)
    grid = threads.find_grid(sheet, survey)
    if sheet.questions:
        return None
    scratch = sum(survey.first.scratch.values()) * math.prod(grid) // math.prod(cluster)
    split_axes = threads.idle_axes(sheet, survey) if sheet.problem.batch == 1 else []

    def make(shared: int, maps: dict[int, Param]) -> Launch:
        shapes = grid, survey.probe.block, cluster
        return _launch(sheet, shapes, shared, params.encoded(sheet, meanings, maps), scratch)

    launches = trials.candidates(sheet, survey, open_layouts, make)
    launch, trial = trials.best_of((each, trials.trial_of(sheet, ptx, each, split_axes)) for each in launches)
    trials.note_choices(sheet, launch, trial, open_layouts)
    if trial and 0 < math.prod(survey.tiling.tile) < trial.written:
        sheet.ask("grid", "X", f"the kernel is persistent, and built for fewer CTAs than its {grid[0]} tiles")
    return None if sheet.questions else (launch, trial)


def _by_answers(sheet: Sheet, ptx: str, block: Dim3 | None, cluster: Dim3, why: str) -> Tried | None:
    """With no trace, all that is left must be given."""
    meanings = params.untraced(sheet)
    sheet.ask("grid", "X,Y,Z", "the CTAs")
    if not block:
        sheet.ask("block", "X,Y,Z", "the threads of each")
    sheet.ask("shared_bytes", "N", "the dynamic shared memory")
    for name in "ab":
        sheet.ask(f"{name}_layout", "row|col", f"{name.upper()}'s layout")
    params.ask_for_the_rest(sheet, meanings)
    if sheet.questions or not block:
        lead = f"It does not run as a GEMM on trial values ({why}). Some of these may be enough to go on:"
        sheet.questions = {"": lead} | sheet.questions
        return None
    launch = _launch(
        sheet, (sheet.answers.shapes["grid"], block, cluster), 0, params.encoded(sheet, meanings, {}), 0
    )
    return launch, trials.trial_of(sheet, ptx, launch, ())
