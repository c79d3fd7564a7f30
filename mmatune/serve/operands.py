"""What a kernel requires of each array: its type, shape, strides and address."""

from mmatune.arithmetic import ceil_div
from mmatune.errors import InputError
from mmatune.isa.types import FOUR_BIT, TYPES
from mmatune.problem import Problem
from mmatune.serve.dlpack import BFLOAT, E4M3FN, E5M2, FLOAT, INT, UINT, Element, Form, View, element_name

ALIGNMENT = 16

_ELEMENTS: dict[str, Element] = {
    "f16": (FLOAT, 16, 1), "bf16": (BFLOAT, 16, 1), "tf32": (FLOAT, 32, 1), "f32": (FLOAT, 32, 1),
    "f64": (FLOAT, 64, 1), "e4m3": (E4M3FN, 8, 1), "e5m2": (E5M2, 8, 1), "s32": (INT, 32, 1),
    "s8": (INT, 8, 1), "u8": (UINT, 8, 1), "s4": (INT, 4, 1), "u4": (UINT, 4, 1),
}  # fmt: skip
# Neither PyTorch nor CuPy exports 4-bit integers, so pairs of them may come as bytes.
_PAIRS = {"s4": ((UINT, 8, 1), (INT, 8, 1), (INT, 4, 2)), "u4": ((UINT, 8, 1), (UINT, 4, 2))}
_OPTIONS = {"a": ("a_layout", "lda"), "b": ("b_layout", "ldb"), "c": ("ldd",), "addend": ("ldd",)}
_IF_A_WEIGHT = (
    "if it is stored N x K, as a linear layer's weight is, pass its transposed view, .mT; "
    "only if it is K x N, "
)


class Operand:
    """One of a problem's tensors, as the caller passes it. `forms` are those that it may have."""

    def __init__(self, problem: Problem, tensor: str) -> None:
        self.tensor, self.name = tensor, "out" if tensor == "c" else tensor
        dtype, (rows, columns) = problem.tensor(tensor).dtype.name, problem.tensor(tensor).stored_shape
        copies, leading = problem.tensor(tensor).copies, problem.tensor(tensor).leading
        block_scales = tensor.startswith("scale") and problem.scales == "block"
        self._is_matrix = tensor in _OPTIONS or block_scales
        transposed = block_scales or {"a": problem.a_layout, "b": problem.b_layout}.get(tensor) == "col"

        def form(element: Element, share: int) -> Form:
            axes = [(rows, leading // share), (ceil_div(columns, share), 1)]
            axes = axes[::-1] if transposed else axes if self._is_matrix else axes[1:]
            shape, strides = zip(*[(copies, rows * leading // share)] * (copies > 1), *axes, strict=True)
            return Form(element, shape, strides)

        self.forms = [form(_ELEMENTS[dtype], 1)]
        if dtype in FOUR_BIT:
            self.forms += [form(element, 2) for element in _PAIRS[dtype]]
        self._accepted = self.forms[0]
        self._pitch, self._row_bytes = (
            problem.tensor(tensor).stride_bytes,
            ceil_div(columns * TYPES[dtype].bits, 8),
        )
        self._reach = (copies * rows - 1) * self._pitch + self._row_bytes

    def check(self, view: View) -> None:
        if view.form != self._accepted:
            self._check_form(view.form)
            self._accepted = view.form
        if not view.address:
            raise InputError(f"{self.name} has no memory: its address is null")
        if view.address % ALIGNMENT:
            raise InputError(
                f"{self.name} starts {view.address % ALIGNMENT} B past a multiple of {ALIGNMENT} B, and must start on "
                "one; copy it, or slice it elsewhere"
            )
        if view.read_only and self.tensor == "c":
            raise InputError("out is read-only")

    def _check_form(self, given: Form) -> None:
        wanted = next((form for form in self.forms if form.element == given.element), None)
        if wanted is None:
            types = " or ".join(element_name(form.element) for form in self.forms)
            raise InputError(f"{self.name} is {element_name(given.element)}, and the kernel takes {types}")
        if self._essential(given.shape) != self._essential(wanted.shape):
            turned = self._is_matrix and given.shape[-2:] == wanted.shape[:-3:-1] != wanted.shape[-2:]
            raise InputError(
                f"{self.name} has the shape {given.shape}, and the kernel takes {wanted.shape}"
                + "; pass its transposed view, .mT" * turned
            )
        if _steps(given) != _steps(wanted):
            options = " or ".join(_OPTIONS.get(self.tensor, ()))
            raise InputError(
                f"{self.name} has the strides {given.strides}, and the kernel takes {wanted.strides}, in elements; "
                + _IF_A_WEIGHT * self._may_be_a_weight(given, wanted)
                + "copy it into that layout"
                + f", or tune with another {options}" * bool(options)
            )

    def _may_be_a_weight(self, given: Form, wanted: Form) -> bool:
        """A square one has the right shape untransposed, and a copy of that would give x @ W for x @ W.T."""
        return (
            self.tensor in ("b", "scale_b")
            and self._is_matrix
            and given.shape[-1] == given.shape[-2] > 1
            and given.strides[-1] == wanted.strides[-2] == 1
        )

    def _essential(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """A matrix may have more axes of extent 1 in front, and a vector anywhere."""
        outer, matrix = (shape[:-2], shape[-2:]) if self._is_matrix else (shape, ())
        return *(extent for extent in outer if extent != 1), *matrix

    def overlaps(self, address: int, other: "Operand", theirs: int) -> bool:
        """Two sets of columns of one wider matrix do not. Other tensors that interleave are taken to."""
        if address + self._reach <= theirs or theirs + other._reach <= address:
            return False
        column = (theirs - address) % self._pitch
        return self._pitch != other._pitch or not self._row_bytes <= column <= self._pitch - other._row_bytes


def _steps(form: Form) -> list[int]:
    """An axis of extent 1 is never stepped along, and libraries give it any stride."""
    return [stride for extent, stride in zip(form.shape, form.strides, strict=True) if extent != 1]
