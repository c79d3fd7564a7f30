"""What a kernel requires of each array: its type, shape, strides and address."""

from math import prod
from typing import Any

from msgspec.structs import replace

from mmatune.arithmetic import ceil_div
from mmatune.errors import InputError
from mmatune.problem import TensorSpec
from mmatune.problem.microscales import ATOM_ROWS, ATOM_SCALES
from mmatune.problem.weights import PACKED_BYTES
from mmatune.serve.dlpack import (
    BFLOAT,
    E2M1,
    E4M3FN,
    E5M2,
    E8M0,
    FLOAT,
    INT,
    UINT,
    Element,
    Form,
    View,
    element_name,
)

ALIGNMENT = 16

_ELEMENTS: dict[str, Element] = {
    "f16": (FLOAT, 16, 1), "bf16": (BFLOAT, 16, 1), "tf32": (FLOAT, 32, 1), "f32": (FLOAT, 32, 1),
    "f64": (FLOAT, 64, 1), "e4m3": (E4M3FN, 8, 1), "e5m2": (E5M2, 8, 1), "s32": (INT, 32, 1),
    "s8": (INT, 8, 1), "u8": (UINT, 8, 1), "s4": (INT, 4, 1), "u4": (UINT, 4, 1),
    "e2m1": (E2M1, 4, 1), "ue8m0": (E8M0, 8, 1), "ue4m3": (E4M3FN, 8, 1),
}  # fmt: skip
# Neither PyTorch nor CuPy exports 4-bit integers, so pairs of them may come as bytes.
_PAIRS = {
    "s4": ((UINT, 8, 1), (INT, 8, 1), (INT, 4, 2)),
    "u4": ((UINT, 8, 1), (UINT, 4, 2)),
    "e2m1": ((E2M1, 4, 2), (UINT, 8, 1)),
}
_AXES = "MKN"  # the order in which a caller's matrix has its two
_IF_A_WEIGHT = (
    "if it is stored N x K, as a linear layer's weight is, pass its transposed view, .mT; "
    "only if it is K x N, "
)
_IF_AN_INDEX = "; cumsum and argsort give int64, so convert it"


class LayoutError(InputError):
    """The right elements, with the wrong strides or alignment. A copy would do: in `form`, or else as it is."""

    def __init__(self, message: str, name: str = "", form: Form | None = None) -> None:
        super().__init__(message)
        self.name, self.form = name, form


def with_rows(spec: TensorSpec, m: Any) -> TensorSpec:
    """At an M that no problem can have: 0, or a symbol of PyTorch's."""
    outer, inner = (
        replace(side, extent=m) if side.letter == "M" else side for side in (spec.outer, spec.inner)
    )
    return replace(spec, outer=outer, inner=inner)


class Operand:
    """One of a problem's tensors, as the caller passes it. `forms` are those that it may have."""

    def __init__(self, spec: TensorSpec, *, needs_row_major_a: bool = False) -> None:
        is_fixed = spec.is_byte_coded or (spec.name == "a" and needs_row_major_a)
        self._may_turn = spec.role == "factor" and not is_fixed
        self.spec, self.name = spec, "out" if spec.name == "c" else spec.name
        self.forms = [self._packed_form() if spec.packed else self._form(_ELEMENTS[spec.dtype.name], 1)]
        if not spec.packed:
            self.forms += [self._form(element, 2) for element in _PAIRS.get(spec.dtype.name, ())]
        if spec.role == "microscale":
            self.forms.append(self._form(_ELEMENTS["u8"], 1))
        if spec.role == "quantiser" and spec.leading != spec.inner.size:
            # With its padding it is contiguous, so it keeps its strides when it is saved or moved.
            narrow = self.forms[0]
            self.forms.insert(0, narrow._replace(shape=(*narrow.shape[:-1], spec.leading)))
        self._pitch, self._row_bytes = spec.stride_bytes, spec.row_bytes
        self.reach = spec.nbytes - self._pitch + self._row_bytes

    def _packed_form(self) -> Form:
        """Words, four to a load. No checkpoint has this form, so its codes cannot pass for packed ones."""
        spec, words = self.spec, PACKED_BYTES // 4
        shape = (spec.copies, spec.outer.size, spec.stride_bytes // PACKED_BYTES, words)[spec.copies == 1 :]
        return _dense((INT, 32, 1), shape)

    def _form(self, element: Element, share: int) -> Form:
        """With `share` of the tensor's elements in each of the array's."""
        spec = self.spec
        if spec.tiled:
            return Form(element, (spec.nbytes,), (1,))
        (rows, columns), leading = spec.stored_shape, spec.leading // share
        axes = [(ceil_div(columns, share), 1)]
        if spec.is_matrix:
            is_outer_first = _AXES.index(spec.outer.letter) < _AXES.index(spec.inner.letter)
            axes.insert(0 if is_outer_first or spec.role == "microscale" else 1, (rows, leading))
        if spec.copies > 1:
            axes.insert(0, (spec.copies, rows * leading))
        shape, strides = zip(*axes, strict=True)
        return Form(element, shape, strides)

    def check(self, view: View) -> None:
        if view.form != self.forms[0]:
            self._check_form(view.form)
        if view.read_only and self.spec.role == "output":
            raise InputError(f"{self.name} is read-only")

    def check_address(self, address: int) -> None:
        if not address:
            raise InputError(f"{self.name} has no memory: its address is null")
        if address % ALIGNMENT:
            raise LayoutError(
                f"{self.name} starts {address % ALIGNMENT} B past a multiple of {ALIGNMENT} B, and must start on "
                "one; copy it, or slice it elsewhere",
                self.name,
            )

    def _check_form(self, given: Form) -> None:
        typed = [form for form in self.forms if form.element == given.element]
        wanted = min(typed, key=lambda form: form.shape[-1:] != given.shape[-1:], default=None)
        if self.spec.packed and not (
            wanted and self._essential(given.shape) == self._essential(wanted.shape)
        ):
            raise InputError(
                f"{self.name} is {element_name(given.element)} of the shape {given.shape}, and the kernel takes "
                f"what pack_weights gives: int32 of the shape {self.forms[0].shape}"
            )
        if wanted is None:
            types = " or ".join(dict.fromkeys(element_name(form.element) for form in self.forms))
            advice = _IF_AN_INDEX if self.spec.role == "index" and given.element == (INT, 64, 1) else ""
            raise InputError(
                f"{self.name} is {element_name(given.element)}, and the kernel takes {types}{advice}"
            )
        if self.spec.tiled:
            wanted = self._tiled_like(given)
        if self._essential(given.shape) != self._essential(wanted.shape):
            turned = self.spec.is_matrix and given.shape[-2:] == wanted.shape[:-3:-1] != wanted.shape[-2:]
            advice = "; pass its transposed view, .mT" if turned else ""
            if self.spec.role == "quantiser":
                advice = ", as pack_weights gives it"
            elif self.name == "offsets":
                advice = ": the end of each group, with no 0 in front"
            elif self.name == "a" and (uses := self.spec.outer.block) > 1:
                advice += f"; it has a row for every {uses} of gather"
            raise InputError(
                f"{self.name} has the shape {given.shape}, and the kernel takes {wanted.shape}{advice}"
            )
        if 0 not in given.shape and _steps(given) != _steps(wanted):
            advice = "copy it into that layout"
            if self.spec.role not in ("quantiser", "microscale") and self._may_be_a_weight(given, wanted):
                advice = _IF_A_WEIGHT + advice
            if self.spec.leading_field:
                advice += self._other_way(given)
            raise LayoutError(
                f"{self.name} has the strides {given.strides}, and the kernel takes {wanted.strides}, "
                f"in elements; {advice}",
                self.name,
                wanted,
            )

    def _tiled_like(self, given: Form) -> Form:
        """Libraries give tiled scales many shapes. The untiled one is refused in any order, or such scales would pass.

        So is a view that is not contiguous, since a copy of it would have lost the tiling.
        """
        spec, shape, dense = self.spec, given.shape, _dense(given.element, given.shape)
        untiled = spec.logical_shape[1:]
        is_untiled = any(
            sorted(each[-2:]) == sorted(untiled) for each in (shape, [n for n in shape if n != 1])
        )
        if prod(shape) != spec.nbytes or (spec.nbytes and (is_untiled or _steps(given) != _steps(dense))):
            advice = "; if these are tiled already, flatten them as they lie in memory" * (
                prod(shape) == spec.nbytes
            )
            raise InputError(
                f"{self.name} has the shape {shape}, and the kernel takes {spec.nbytes} scales, tiled as for cuBLAS "
                f"in atoms of {ATOM_ROWS} x {ATOM_SCALES}{advice}"
            )
        return dense

    def _other_way(self, given: Form) -> str:
        """The options with which a kernel would take these strides, if any would."""
        spec, axes = self.spec, list(zip(given.shape, given.strides, strict=True))
        share = 1 if given.element == self.forms[0].element else 2
        copies = [stride for extent, stride in axes[:-2] if extent != 1]
        own, other = ("col", "row") if spec.transposed else ("row", "col")
        for layout in (own, other) if self._may_turn else (own,):
            (rows, leading), (columns, step) = axes[-2:] if layout == "row" else axes[:-3:-1]
            if rows == 1:
                leading = copies[0] if copies else columns
            if leading < columns or (step != 1 and columns > 1):
                continue
            if copies and copies[0] != rows * leading:
                return ", since a batch's matrices must lie one after another"
            options = [] if layout == own else [f"{self.name}_layout={layout!r}"]
            if layout == own or leading != columns:
                options.append(f"{spec.leading_field}={leading * share}")
            return f", or tune with {' and '.join(options)}"
        return ""

    def _may_be_a_weight(self, given: Form, wanted: Form) -> bool:
        """A square one has the right shape untransposed, and a copy of that would give x @ W for x @ W.T."""
        return (
            {side.letter for side in self.spec.dimensions} == {"K", "N"}
            and given.shape[-1] == given.shape[-2] > 1
            and given.strides[-1] == wanted.strides[-2] == 1
        )

    def _essential(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """A matrix may have more axes of extent 1 in front, and a vector anywhere."""
        outer, matrix = (shape[:-2], shape[-2:]) if self.spec.is_matrix else (shape, ())
        return *(extent for extent in outer if extent != 1), *matrix

    def overlaps(self, address: int, other: "Operand", theirs: int) -> bool:
        """Two sets of columns of one wider matrix do not. Other tensors that interleave are taken to."""
        if address + self.reach <= theirs or theirs + other.reach <= address:
            return False
        column = (theirs - address) % self._pitch
        return self._pitch != other._pitch or not self._row_bytes <= column <= self._pitch - other._row_bytes


def _dense(element: Element, shape: tuple[int, ...]) -> Form:
    return Form(element, shape, tuple(prod(shape[axis + 1 :]) for axis in range(len(shape))))


def _steps(form: Form) -> list[int]:
    """An axis of extent 1 is never stepped along, and libraries give it any stride."""
    return [stride for extent, stride in zip(form.shape, form.strides, strict=True) if extent != 1]
