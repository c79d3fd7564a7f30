"""The operand rules of MLIR's `nvgpu.mma.sync`, set beside what PTX allows.

MLIR sees an instruction as a grid of tiles, each 8 x 8 x 128 bits (8 x 8 x 4 for f64). An operand is one
thread's share: a vector with a row for each tile that the matrix has. An f16 m16n8k16 has 2 x 1 x 2 tiles,
so A has 4 rows, B has 2 and C has 2; a row holds 32 bits of A or B, or two elements of C.
"""

from collections.abc import Iterator, Sequence
from math import prod

import msgspec

from mmatune.arithmetic import joined
from mmatune.errors import InputError
from mmatune.isa.gpus import parse_arch
from mmatune.isa.instructions import ARCHS, WARP, is_emulated, shapes
from mmatune.isa.types import TYPES
from mmatune.problem import Problem, parse_problem
from mmatune.records import Rejection

__all__ = ["FragmentVerdict", "check_fragments"]

Extents = tuple[int, ...]

_TILE = 8
_TILE_BITS = 128
_F64_TILE_K = 4
_MAX_EXTENT = 65536
_ELEMENTS = {
    "f16": "f16", "bf16": "bf16", "tf32": "f32", "f32": "f32", "f64": "f64",
    "e4m3": "f8E4M3FN", "e5m2": "f8E5M2", "s8": "i8", "u8": "ui8", "s4": "i4", "u4": "ui4", "s32": "i32",
    "e2m1": "f4E2M1FN",
}  # fmt: skip
_NOT_INPUTS = ("e4m3", "e5m2", "s32", "e2m1")


class FragmentVerdict(msgspec.Struct, frozen=True):
    """What MLIR and PTX say of one `mma.sync`. It is `legal` if neither refuses.

    `a`, `b` and `c` are each thread's vector shapes, as given or filled in; null if no vector fits.
    `mlir_broken` starts with the rule that MLIR would report. `disagreement` is about the instruction and
    its types, whatever the vectors.
    """

    legal: bool
    instr: Extents
    arch: str
    a: Extents | None
    b: Extents | None
    c: Extents | None
    mlir: str | None
    mlir_broken: tuple[Rejection, ...]
    ptx_broken: tuple[Rejection, ...]
    disagreement: str | None
    emulated: bool = False


def check_fragments(
    instr: Sequence[int],
    dtype: str,
    *,
    a: Sequence[int] | None = None,
    b: Sequence[int] | None = None,
    c: Sequence[int] | None = None,
    b_dtype: str | None = None,
    acc: str | None = None,
    scales: str = "none",
    arch: str = "sm_90a",
) -> FragmentVerdict:
    """Judge an instruction of shape (M, N, K). Operands that are left out take the shapes that MLIR wants."""
    shape, arch = _extents(instr, "the instruction"), parse_arch(arch)
    if len(shape) != 3:
        raise InputError(f"the instruction is {joined(shape)}; it must be MxNxK")
    op = parse_problem(joined(shape), dtype, b_dtype=b_dtype, acc=acc, scales=scales)
    given = {name: _extents(v, name) for name, v in zip("ABC", (a, b, c), strict=True) if v is not None}
    wanted = _wanted(op)
    vectors = wanted | given

    by_mlir, by_ptx = tuple(_instruction_faults(op)), tuple(_ptx_faults(op, arch))
    mlir_broken = by_mlir or tuple(_operand_faults(op, vectors, wanted))
    return FragmentVerdict(
        legal=not (mlir_broken or by_ptx),
        instr=shape,
        arch=arch,
        a=vectors.get("A"),
        b=vectors.get("B"),
        c=vectors.get("C"),
        mlir=_text(op, vectors) if len(vectors) == 3 else None,
        mlir_broken=mlir_broken,
        ptx_broken=by_ptx,
        disagreement=_disagreement(op, arch, by_mlir, by_ptx),
        emulated=not by_ptx and is_emulated(arch, "mma", (op.m, op.n, op.k), op.a),
    )


def _extents(values: Sequence[int], name: str) -> Extents:
    if not values or not all(isinstance(value, int) and 1 <= value <= _MAX_EXTENT for value in values):
        raise InputError(
            f"bad shape {values!r} for {name}; extents are whole numbers from 1 to {_MAX_EXTENT}"
        )
    return tuple(values)


def _tile_k(dtype: str) -> int:
    return _F64_TILE_K if dtype == "f64" else _TILE_BITS // TYPES[dtype].bits


def _wanted(op: Problem) -> dict[str, Extents]:
    """Each thread's vectors. There are none unless the instruction is made of whole tiles."""
    depth = _tile_k(op.a)
    if op.m % _TILE or op.n % _TILE or op.k % depth:
        return {}
    m, n, k, row = op.m // _TILE, op.n // _TILE, op.k // depth, _TILE * depth // WARP
    return {"A": (m * k, row), "B": (k * n, row), "C": (m * n, _TILE * _TILE // WARP)}


def _instruction_faults(op: Problem) -> Iterator[Rejection]:
    if _ELEMENTS[op.a] != _ELEMENTS[op.b]:
        yield Rejection("same_type", f"A and B must have one element type, and have {op.a} and {op.b}")
    if op.a in _NOT_INPUTS:
        takes = "4-bit and 8-bit integers, f16, bf16, f32 and f64"
        yield Rejection("element_type", f"the op has no {op.a} inputs; it takes {takes}")
    elif not _wanted(op):
        yield Rejection("tiles", f"{op.shape} is not made of whole 8x8x{_tile_k(op.a)} tiles of {op.a}")


def _operand_faults(op: Problem, vectors: dict[str, Extents], wanted: dict[str, Extents]) -> list[Rejection]:
    """One for each wrong operand: of rank, then of count, then of shape, which is MLIR's order."""
    counts = {"A": op.m * op.k, "B": op.k * op.n, "C": op.m * op.n}
    ranks, sizes, forms = [], [], []
    for name, vector in vectors.items():
        has, needs = joined(vector), joined(wanted[name])
        if len(vector) != 2:
            ranks.append(Rejection("vector_rank", f"{name} must have two dimensions, {needs}; it is {has}"))
        elif (count := prod(vector) * WARP) != counts[name]:
            detail = (
                f"{name} must have {counts[name]} elements across the warp, as {needs}; {has} makes {count}"
            )
            sizes.append(Rejection("element_count", detail))
        elif vector != wanted[name]:
            forms.append(Rejection("vector_shape", f"{name} must be {needs}; it is {has}"))
    return [*ranks, *sizes, *forms]


def _types(op: Problem) -> str:
    return f"{op.a} x {op.b} into {op.acc}" + (f" with {op.scales} scales" if op.scale_format else "")


def _ptx_faults(op: Problem, arch: str) -> Iterator[Rejection]:
    def shapes_on(arch: str) -> Sequence[Extents]:
        family, scales = ("tma_mma", op.scales) if op.scale_format else ("mma", "none")
        return shapes(arch, family, op.a, op.b, op.acc, scales)

    shape, here = (op.m, op.n, op.k), shapes_on(arch)
    if shape in here:
        return
    if elsewhere := [each for each in ARCHS if shape in shapes_on(each)]:
        yield Rejection(
            "architecture", f"{op.shape} for {_types(op)} needs {' or '.join(elsewhere)}, not {arch}"
        )
    elif here:
        yield Rejection("instruction", f"the shapes for {_types(op)} are {', '.join(map(joined, here))}")
    else:
        yield Rejection("types", f"no mma on {arch} multiplies {_types(op)}")


def _disagreement(
    op: Problem, arch: str, by_mlir: Sequence[Rejection], by_ptx: Sequence[Rejection]
) -> str | None:
    if bool(by_mlir) == bool(by_ptx):
        return None
    name = f"mma {op.shape} for {_types(op)}"
    if by_mlir:
        return f"PTX has {name} on {arch}, but MLIR's nvgpu.mma.sync refuses it ({by_mlir[0].detail})"
    return f"MLIR's nvgpu.mma.sync accepts {name}, but PTX does not on {arch} ({by_ptx[0].detail})"


def _text(op: Problem, vectors: dict[str, Extents]) -> str:
    a, b, c = (
        f"vector<{joined(vectors[name])}x{_ELEMENTS[dtype]}>"
        for name, dtype in zip("ABC", (op.a, op.b, op.acc), strict=True)
    )
    attributes = f"mmaShape = [{op.m}, {op.n}, {op.k}]" + (", tf32Enabled" if op.a == "tf32" else "")
    return f"%d = nvgpu.mma.sync (%a, %b, %c) {{{attributes}}} : ({a}, {b}, {c}) -> {c}"
