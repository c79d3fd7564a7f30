"""The part of `verify` that asks MLIR's operand rules."""

import re
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from mmatune.cli import options as o
from mmatune.errors import InputError
from mmatune.options import ProblemOptions

if TYPE_CHECKING:
    from mmatune.config import Pins
    from mmatune.problem import Problem


def _vector(name: str) -> Any:
    return Option(f"--{name}", metavar="RxC", help=f"With --fragments, one thread's {name.upper()}.")


Asked = Annotated[
    bool,
    Option(
        "--fragments",
        help="Check one mma.sync's operands by MLIR's rules and PTX's. MxNxK, or --set instr=, is the instruction.",
    ),
]
A = Annotated[str | None, _vector("a")]
B = Annotated[str | None, _vector("b")]
C = Annotated[str | None, _vector("c")]


def judge(
    shape: str | None, given: ProblemOptions, pins: "Pins", arch: str, vectors: dict[str, str], as_json: bool
) -> bool:
    """Print the verdict, and return whether the op is legal."""
    from mmatune.problem import parse_shape
    from mmatune.report.verdicts import print_fragments
    from mmatune.verify.fragments import check_fragments

    if (family := pins.get("family", "mma")) != "mma":
        raise InputError(f"--fragments checks mma instructions, and the family is {family}")
    written = None if shape is None else parse_shape(shape)
    if (instr := pins.get("instr", written)) is None:
        raise InputError("--fragments needs an instruction, as in --fragments 16x8x16 or --set instr=16x8x16")
    a, b, c = (_extents(name, vectors[name]) if name in vectors else None for name in "abc")
    verdict = check_fragments(
        instr,
        given.dtype,
        a=a,
        b=b,
        c=c,
        b_dtype=given.b_dtype,
        acc=given.acc,
        scales=given.scales,
        arch=arch,
    )
    o.show(verdict, print_fragments, as_json)
    return verdict.legal


def disagreement(problem: "Problem", knobs: "Pins", arch: str) -> str | None:
    """How MLIR differs from PTX on the instruction that the knobs name, if it is an mma."""
    from mmatune.verify.fragments import check_fragments

    if knobs.get("family") != "mma" or "instr" not in knobs:
        return None
    return check_fragments(
        knobs["instr"], problem.a, b_dtype=problem.b, acc=problem.acc, arch=arch
    ).disagreement


def _extents(name: str, text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[0-9]{1,9}(x[0-9]{1,9})*", word := text.strip().lower()):
        raise InputError(f"bad vector shape {text!r}; write it as in --{name} 4x2")
    return tuple(map(int, word.split("x")))
