"""Stored winners in the format that is asked for."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from mmatune import bundle
from mmatune.errors import InputError, NoAnswerError
from mmatune.export import cutlass
from mmatune.export.accuracy import ErrorBudget
from mmatune.export.bundle import bundle_files
from mmatune.export.c import files as c_header
from mmatune.export.c.names import DEFAULT_NAME, LONGEST_NAME, check_name
from mmatune.export.files import Export, check_folder, write_export
from mmatune.export.mlir import files as mlir
from mmatune.export.triton import files as triton
from mmatune.export.triton.shortlist import shortlist
from mmatune.problem import Problem
from mmatune.store.selection import Winner
from mmatune.store.unfinished import Outstanding, UnfinishedError
from mmatune.verify.accuracy import check_budget
from mmatune.workload.stored import workload_winners

FORMATS = ("bundle", "triton", "cutlass", "mlir", "c")
LEFT_OUT_FILE = "left-out.txt"
_STALE = "Any folder of that name is from an earlier export, and is left as it was."


@dataclass(frozen=True)
class Exported:
    """`budgets` hold the results that were written. `left_out` has a line for each shape that was not."""

    export: Export
    files: Sequence[Path]
    budgets: Sequence[ErrorBudget]
    left_out: Sequence[str] = ()
    outstanding: Sequence[Outstanding] = ()


class Exporter:
    """`naming` is for triton, and `name` for cutlass and c. `max_error` replaces the searches' error budgets.

    They are checked before anything is read.
    """

    def __init__(
        self,
        format_: str,
        folder: Path,
        *,
        naming: str | None = None,
        name: str | None = None,
        max_error: float | None = None,
        force: bool = False,
    ) -> None:
        self.format = format_.strip().lower()
        if self.format not in FORMATS:
            raise InputError(f"unknown format {format_!r}; the formats are {', '.join(FORMATS)}")
        for option, value, formats in (
            ("--naming", naming, ["triton"]),
            ("--name", name, ["cutlass", "c"]),
            ("--max-error", max_error, ["triton", "cutlass", "mlir"]),
        ):
            if value is not None and self.format not in formats:
                raise InputError(f"{option} is for --format {' or '.join(formats)}, not {self.format}")
        check_budget(max_error)
        self._naming = triton.parse_naming("vllm" if naming is None else naming)
        self._name = check_name(DEFAULT_NAME if name is None else name)
        self._folder, self._max_error, self._force = folder, max_error, force

    def one(self, winner: Winner) -> Exported:
        check_folder(self._folder, self._names(), force=self._force)
        export = self._export(winner, budget := self._budget(winner))
        return Exported(export, self._written(export), [budget])

    def workload(self, db: Path, *, partial: bool = False) -> Exported:
        """Of the last one. Unless it is `partial`, every shape must have its winner."""
        outcomes = workload_winners(db)
        labelled = dict(zip(_labels(outcomes), outcomes.values(), strict=True))
        winners = {label: each for label, each in labelled.items() if isinstance(each, Winner)}
        unfinished = {label: each for label, each in labelled.items() if isinstance(each, Outstanding)}
        if unfinished and not (partial and winners):
            raise UnfinishedError(list(unfinished.values()), finished=len(winners))
        self._require_room(winners)

        left_out = [f"{label} is left out: {each}" for label, each in unfinished.items()]
        budgets: list[ErrorBudget] = []
        parts: dict[str, Export] = {}
        for label, winner in winners.items():
            budget = self._budget(winner)
            try:
                if self.format == "triton":
                    shortlist(budget)
                else:
                    parts[label] = self._export(winner, budget, _suffix(label))
            except (InputError, NoAnswerError) as refusal:
                left_out.append(f"{label} is left out: {refusal}")
            else:
                budgets.append(budget)
        if not budgets:
            raise NoAnswerError(f"no shape of the last workload can be exported; {left_out[-1]}")
        if self.format == "triton":
            export = triton.triton_files(budgets, self._naming, left_out)
        else:
            export = _in_folders(parts, left_out)
        return Exported(export, self._written(export), budgets, left_out, list(unfinished.values()))

    def _require_room(self, labels: Iterable[str]) -> None:
        longest = max(map(_suffix, labels), key=len)
        if self.format in ("cutlass", "c") and len(self._name + longest) > LONGEST_NAME:
            raise InputError(
                f"--name has {len(self._name)} characters, and may have {LONGEST_NAME - len(longest)} here: "
                f"--all adds endings such as {longest}, and the limit with them is {LONGEST_NAME}"
            )
        in_folders = (f"{label}/{name}" for label in labels for name in self._names(_suffix(label)))
        names = self._names() if self.format == "triton" else (*in_folders, LEFT_OUT_FILE)
        check_folder(self._folder, names, force=self._force)

    def _names(self, suffix: str = "") -> Sequence[str]:
        return {
            "bundle": bundle.FILES,
            "triton": triton.FILES,
            "cutlass": cutlass.file_names(self._name + suffix),
            "mlir": mlir.FILES,
            "c": c_header.file_names(self._name + suffix),
        }[self.format]

    def _budget(self, winner: Winner) -> ErrorBudget:
        result, asked = winner.result, self._max_error
        if asked is not None:
            result = msgspec.structs.replace(result, max_error=asked if math.isfinite(asked) else None)
        return ErrorBudget(result, winner.inputs)

    def _export(self, winner: Winner, budget: ErrorBudget, suffix: str = "") -> Export:
        """`suffix` ends the C names, so that one program can hold several exports."""
        result, name = winner.result, self._name + suffix
        writers: dict[str, Callable[[], Export]] = {
            "bundle": lambda: Export(bundle_files(result, winner.kernel)),
            "triton": lambda: triton.triton_files([budget], self._naming),
            "cutlass": lambda: cutlass.cutlass_files(budget, name),
            "mlir": lambda: mlir.mlir_files(budget),
            "c": lambda: c_header.c_files(result, winner.kernel, name),
        }
        export = writers[self.format]()
        if self.format not in ("bundle", "c"):
            return export
        notes = list(export.notes)
        if "consumer" in result.notes:
            notes.append(f"This is mmatune's own kernel. The search {result.notes['consumer']}.")
        if remark := bundle.why_outdated(winner.kernel):
            notes.append(f"{remark.capitalize()}.")
        return replace(export, notes=tuple(notes))

    def _written(self, export: Export) -> list[Path]:
        return write_export(self._folder, export, force=self._force)


def _suffix(label: str) -> str:
    return f"_{label.replace('-', '_')}"


def _labels(problems: Iterable[Problem]) -> Iterable[str]:
    """Their folders' names, which come from numbers and types, never from the user's names for layers."""
    seen = Counter[str]()
    for problem in problems:
        seen[stem := f"{problem.shape}-{problem.a}"] += 1
        yield stem if seen[stem] == 1 else f"{stem}-{seen[stem]}"


def _in_folders(parts: dict[str, Export], left_out: Sequence[str]) -> Export:
    """The list of what is left out is written even if it is empty, so that an earlier one does not stay."""
    files = {f"{label}/{name}": data for label, part in parts.items() for name, data in part.files.items()}
    lines = [f"{line.rstrip('.')}. {_STALE}" for line in left_out]
    counts = Counter(note for part in parts.values() for note in part.notes)
    notes = (
        note if counts[note] == len(parts) else f"{label}: {note}"
        for label, part in parts.items()
        for note in part.notes
    )
    return Export(
        files | {LEFT_OUT_FILE: "".join(f"{line}\n" for line in lines).encode()},
        (*lines, *(f"{label}: {line}" for label, part in parts.items() for line in part.dropped)),
        tuple(dict.fromkeys(notes)),
    )
