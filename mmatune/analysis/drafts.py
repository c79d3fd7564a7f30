"""Writes the launch.json of a kernel that has none."""

from collections.abc import Sequence
from pathlib import Path

from mmatune.analysis.emulation_report import report_of, with_source
from mmatune.analysis.kernel_files import read_text
from mmatune.bundle.plans import config_of
from mmatune.emulation_records import Draft
from mmatune.errors import InputError
from mmatune.files import Kind, Output
from mmatune.records import to_json
from mmatune.verify.drafting import Answers, draft

_NONE = Kind("empty", lambda path: False)  # a launch.json that is there may have been written by hand


def draft_file(ptx: Path, shape: str, settings: Sequence[str], out: Path, *, force: bool) -> Draft:
    """The file is written only if nothing is missing."""
    answers, source = Answers.parse(settings), read_text(ptx)
    if config := config_of(source):
        raise InputError(
            f"{ptx} is mmatune's own, and its parameters hold its schedule; "
            f"`mmatune emit {shape} --set '{config}'` with its problem options writes its launch"
        )
    output = Output(out, _NONE, force, (ptx,))
    try:
        drafted = draft(source, shape, answers)
    except InputError as error:
        raise InputError(f"{ptx}: {with_source(error, source)}") from None
    if launch := drafted.launch:
        output.write(to_json(launch))
    trial = report_of(drafted.trial, source, launch.problem) if drafted.trial and launch else None
    return Draft(launch, drafted.fields, drafted.missing, trial)
