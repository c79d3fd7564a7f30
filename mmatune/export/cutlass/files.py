"""The two files of a CUTLASS export."""

from mmatune.export.accuracy import ErrorBudget
from mmatune.export.c.names import DEFAULT_NAME, check_name
from mmatune.export.cutlass import common, sm80_header, sm90_header
from mmatune.export.cutlass.accuracy import summation, within
from mmatune.export.cutlass.draft import Draft
from mmatune.export.files import Export
from mmatune.isa.gpus import GPUS
from mmatune.isa.targets import parse_arch
from mmatune.records import to_json

CUTLASS_VERSION = "4.2"
_LIKE = {"sm_80": "a100", "sm_87": "a100", "sm_90a": "h100", "sm_100": "h100", "sm_103": "h100"}


def file_names(name: str) -> tuple[str, str]:
    return f"{name}_cutlass.hpp", f"{name}_cutlass.json"


def cutlass_files(budget: ErrorBudget, name: str = DEFAULT_NAME) -> Export:
    """A header that defines the kernel nearest to the winner in the namespace `<name>_cutlass`, and its JSON."""
    stem, arch = f"{check_name(name)}_cutlass", parse_arch(budget.result.target.arch)
    # Shared memory goes by the architecture, so a card that is not in the table has that of one that is.
    draft = within(budget, arch, GPUS[_LIKE.get(arch, "l40s")].smem_per_block)
    header = sm90_header if draft.config.family == "wgmma" else sm80_header
    dropped, notes = (*draft.changes, *draft.folded), _notes(budget, draft)
    text = f"{common.banner(draft, notes)}\n\n#pragma once\n\n{header.source(draft, stem)}"
    values = {
        "cutlass": CUTLASS_VERSION,
        "arch": arch,
        "problem": draft.problem,
        **header.settings(draft.problem, draft.config),
        "rel_error": budget.error(summation(budget, draft)),
        "max_error": budget.result.max_error,
        "dropped": dropped,
        "notes": notes,
    }
    return Export(dict(zip(file_names(name), (text.encode(), to_json(values)), strict=True)), dropped, notes)


def _notes(budget: ErrorBudget, draft: Draft) -> tuple[str, ...]:
    result, config = budget.result, draft.config
    whose = "Triton's" if result.consumer == "triton" and not result.measured else "its own"
    notes = [
        f"mmatune's {'measured' if result.measured else 'predicted'} time is for {whose} kernel and does not "
        "carry over to CUTLASS's; time that one on the card.",
        budget.statement("this kernel", summation(budget, draft)),
    ]
    if config.swap:
        notes.append(
            "CUTLASS computes the transposed product: its A, B, M and N are the problem's B, A, N and M."
        )
    if config.ctas_per_sm > 1:
        notes.append(
            f"ctas_per_sm={config.ctas_per_sm} is no setting in CUTLASS, where as many CTAs run as fit."
        )
    if config.family == "mma" and draft.problem.acc == "s32":
        notes.append("CUTLASS's integer sums saturate, where mmatune's wrap.")
    return tuple(notes)
