"""What to compute: C[M,N] = A[M,K] x B[K,N], with C row-major."""

import re
from typing import Literal

import msgspec

from mmatune.errors import InputError
from mmatune.isa.types import TYPES

Layout = Literal["row", "col"]

# TMA coordinates are signed 32-bit numbers, and the last tile reaches past the matrix.
MAX_EXTENT = 2**30

_ALIASES = {
    "float16": "f16", "fp16": "f16", "half": "f16",
    "bfloat16": "bf16",
    "fp8": "e4m3", "float8": "e4m3", "float8_e4m3fn": "e4m3", "float8_e4m3": "e4m3", "fp8_e4m3": "e4m3",
    "float8_e5m2": "e5m2", "fp8_e5m2": "e5m2", "bf8": "e5m2",
    "float32": "f32", "fp32": "f32", "float": "f32",
    "float64": "f64", "fp64": "f64", "double": "f64",
    "int8": "s8", "i8": "s8", "uint8": "u8", "int32": "s32", "i32": "s32",
}  # fmt: skip
_DEFAULT_ACC = {"f64": "f64", "s8": "s32", "u8": "s32"}
_DEFAULT_OUT = {"e4m3": "bf16", "e5m2": "bf16", "tf32": "f32", "s8": "s32", "u8": "s32"}


class Problem(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A dense matrix product. Types have their PTX names."""

    m: int
    n: int
    k: int
    a: str
    b: str
    acc: str
    out: str
    a_layout: Layout
    b_layout: Layout

    def __post_init__(self) -> None:
        for name, extent in zip("MNK", (self.m, self.n, self.k), strict=True):
            if not 1 <= extent <= MAX_EXTENT:
                raise InputError(f"{name} is {extent}; it must be from 1 to {MAX_EXTENT}")
        for dtype in (self.a, self.b, self.acc, self.out):
            if dtype not in TYPES:
                raise InputError(f"unknown type {dtype!r}; the types are {', '.join(TYPES)}")

    @property
    def shape(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    def dtype(self, tensor: str) -> str:
        """The element type of tensor "a", "b" or "c"."""
        return {"a": self.a, "b": self.b, "c": self.out}[tensor]

    def stored_shape(self, tensor: str) -> tuple[int, int]:
        """The tensor's extents in memory: outer, then contiguous."""
        rows, columns, layout = {
            "a": (self.m, self.k, self.a_layout),
            "b": (self.k, self.n, self.b_layout),
            "c": (self.m, self.n, "row"),
        }[tensor]
        return (rows, columns) if layout == "row" else (columns, rows)

    def nbytes(self, tensor: str) -> int:
        outer, inner = self.stored_shape(tensor)
        return outer * inner * TYPES[self.dtype(tensor)].size

    def resized(self, m: int, n: int, k: int) -> "Problem":
        return Problem(m, n, k, *msgspec.structs.astuple(self)[3:])

    def __str__(self) -> str:
        inputs = self.a if self.a == self.b else f"{self.a} x {self.b}"
        usual = (self.a_layout, self.b_layout) == ("row", "col")
        layouts = "" if usual else f" (A {self.a_layout}, B {self.b_layout})"
        return f"{self.shape} {inputs} -> {self.out}{layouts}"


def parse_type(text: str) -> str:
    """The PTX name of a type, given that or a name from numpy or PyTorch."""
    name = text.strip().lower().removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name not in TYPES:
        raise InputError(f"unknown type {text!r}; the types are {', '.join(TYPES)}")
    return name


def parse_shape(text: str) -> tuple[int, int, int]:
    match = re.fullmatch(r"([0-9]{1,20})x([0-9]{1,20})x([0-9]{1,20})", text.strip().lower())
    if not match:
        raise InputError(f"bad shape {text!r}; write MxNxK in whole numbers, as in 4096x4096x4096")
    return int(match[1]), int(match[2]), int(match[3])


def _parse_layout(text: str) -> Layout:
    layouts: dict[str, Layout] = {"row": "row", "col": "col", "column": "col"}
    if text.lower() not in layouts:
        raise InputError(f"unknown layout {text!r}; use row or col")
    return layouts[text.lower()]


def parse_problem(
    shape: str,
    dtype: str = "bf16",
    *,
    b_dtype: str | None = None,
    acc: str | None = None,
    out_dtype: str | None = None,
    a_layout: str = "row",
    b_layout: str = "col",
) -> Problem:
    """A problem from the words of the command line. The default layouts are a linear layer's."""
    a = parse_type(dtype)
    return Problem(
        *parse_shape(shape),
        a=a,
        b=a if b_dtype is None else parse_type(b_dtype),
        acc=_DEFAULT_ACC.get(a, "f32") if acc is None else parse_type(acc),
        out=_DEFAULT_OUT.get(a, a) if out_dtype is None else parse_type(out_dtype),
        a_layout=_parse_layout(a_layout),
        b_layout=_parse_layout(b_layout),
    )
