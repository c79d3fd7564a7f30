"""What `emulate` and `draft` answer. These declarations are also their JSON."""

import msgspec

from mmatune.launch import Launch
from mmatune.problem import Problem


class SourceLine(msgspec.Struct, frozen=True):
    file: str
    line: int


class PtxLine(msgspec.Struct, frozen=True):
    """`source` is what it was compiled from, and then each place at which that was inlined."""

    line: int
    source: tuple[SourceLine, ...]


class Remark(msgspec.Struct, frozen=True):
    """A fault or a warning of the emulator. `related` are the other PTX lines that its message names."""

    kind: str
    line: int
    message: str
    source: tuple[SourceLine, ...]
    related: tuple[PtxLine, ...]


class EmulationReport(msgspec.Struct, frozen=True):
    """The answer of `mmatune emulate`. `rel_error` includes the output's cast, and is null after a fault.

    `wrong` and `unwritten` say where such elements are. Each of `causes` would alone give every wrong one.
    """

    ok: bool
    problem: Problem | None
    detail: str
    rel_error: float | None
    faults: tuple[Remark, ...]
    warnings: tuple[Remark, ...]
    wrong: str | None = None
    unwritten: str | None = None
    causes: tuple[str, ...] = ()


UNREAD = "never read"


class DraftedField(msgspec.Struct, frozen=True):
    """`name` and `value` are as `--set` takes them. One that is `assumed` is likely, but the PTX does not show it."""

    name: str
    value: str
    basis: str
    assumed: bool


class Draft(msgspec.Struct, frozen=True):
    """The answer of `mmatune draft`. `launch` is null while anything is `missing`. `trial` ran its first cluster."""

    launch: Launch | None
    fields: tuple[DraftedField, ...]
    missing: tuple[str, ...]
    trial: EmulationReport | None
