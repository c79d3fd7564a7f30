"""The C++ that both kinds of header have."""

from textwrap import fill

from mmatune.export.cutlass.draft import Draft, alignment
from mmatune.problem import Problem

ELEMENTS = {
    "f16": "cutlass::half_t", "bf16": "cutlass::bfloat16_t", "tf32": "cutlass::tfloat32_t",
    "e4m3": "cutlass::float_e4m3_t", "e5m2": "cutlass::float_e5m2_t", "f32": "float", "f64": "double",
    "s8": "int8_t", "u8": "uint8_t", "s4": "cutlass::int4b_t", "u4": "cutlass::uint4b_t", "s32": "int32_t",
}  # fmt: skip
LAYOUTS = {"row": "cutlass::layout::RowMajor", "col": "cutlass::layout::ColumnMajor"}
TRANSPOSED = {"row": "col", "col": "row"}


def banner(draft: Draft, notes: tuple[str, ...]) -> str:
    changes = (*draft.changes, *draft.folded)
    paragraphs = [f"A CUTLASS kernel for {draft.problem} on {draft.arch}, written by mmatune.", *notes]
    lines = [fill(text, 110, initial_indent="// ", subsequent_indent="//   ") for text in paragraphs]
    if changes:
        lines += ["//", "// Changed from what was tuned:"]
        lines += [fill(text, 110, initial_indent="// - ", subsequent_indent="//   ") for text in changes]
    return "\n".join(lines)


def operand_types(problem: Problem, swap: bool) -> dict[str, str]:
    """The types of CUTLASS's own A, B and D. With `swap` they are the transposes of the problem's B, A and D."""
    layouts = {"a": problem.a_layout, "b": problem.b_layout, "c": "row"}
    types = {}
    for theirs, ours in zip("ABD", "bac" if swap else "abc", strict=True):
        types[f"Element{theirs}"] = ELEMENTS[problem.tensor(ours).dtype.name]
        types[f"Layout{theirs}"] = LAYOUTS[TRANSPOSED[layouts[ours]] if swap else layouts[ours]]
    return types | {
        "ElementAccumulator": ELEMENTS[problem.acc],
        "ElementCompute": ELEMENTS[problem.epilogue.work_type],
    }


def alignments(problem: Problem, swap: bool) -> dict[str, int]:
    pairs = zip("ABD", "bac" if swap else "abc", strict=True)
    return {f"Alignment{theirs}": alignment(problem, ours) for theirs, ours in pairs}


def declarations(values: dict[str, str | int]) -> str:
    """A text is a type, and a number a constant."""
    return "\n".join(
        f"using {name} = {value};" if isinstance(value, str) else f"constexpr int {name} = {value};"
        for name, value in values.items()
    )


def operands(problem: Problem) -> str:
    """The struct that a caller fills in."""
    factors = {"alpha": problem.alpha} | ({"beta": problem.beta} if problem.beta else {})
    spell = int if problem.epilogue.work_type == "s32" else float
    return f"""\
// The problem as it was tuned, whichever way round CUTLASS takes it. Leading dimensions count elements.
struct Operands {{
  void const {", ".join(f"*{tensor} = nullptr" for tensor in problem.inputs)};
  void *d = nullptr;
  int m = {problem.m}, n = {problem.n}, k = {problem.k}, batch = {problem.batch};
  int64_t lda = {problem.tensor("a").leading}, ldb = {problem.tensor("b").leading}, ldd = {problem.tensor("c").leading};
  ElementCompute {", ".join(f"{name} = ElementCompute({spell(value)!r})" for name, value in factors.items())};
}};"""


def batch_stride(problem: Problem, tensor: str) -> str:
    """The expression for the elements from one product's matrix to the next."""
    if tensor == "c":
        return "x.m * x.ldd"
    outer = "k" if not problem.tensor(tensor).k_major else "m" if tensor == "a" else "n"
    return f"x.{outer} * x.ld{tensor}"
