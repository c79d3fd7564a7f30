"""A problem's inputs on the card, and whether an output there is right. Every element is compared.

The host makes only a small pattern of the inputs and its float64 result. The card repeats and compares them.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmatune.isa.types import DType, Floats
from mmatune.problem import Problem, TensorSpec
from mmatune.runtime import driver
from mmatune.runtime.buffers import Slot, poison_byte
from mmatune.runtime.footprint import OUTPUT
from mmatune.runtime.utilities import WIDTHS, Repetition, Utilities
from mmatune.verify.compare import Reference
from mmatune.verify.operands import Operands, padding_byte, to_memory
from mmatune.verify.pattern import pattern_of


class Dataset:
    """`operands` are those of the problem's pattern. They and their result's bounds stay on the card."""

    def __init__(
        self, problem: Problem, operands: Operands, stream: driver.Stream, utilities: Utilities
    ) -> None:
        self._problem, self._stream, self._utilities = problem, stream, utilities
        self._pattern = pattern = pattern_of(problem)
        references = [Reference.of(pattern, operands, product) for product in range(pattern.batch)]
        self._exact = np.stack([each.exact for each in references])
        ends = np.stack([np.stack([each.low, each.high], axis=-1) for each in references])
        arrays = {tensor: to_memory(pattern, tensor, operands[tensor]) for tensor in problem.inputs}
        self._arrays = arrays | {"bounds": ordinals(ends, problem.tensor(OUTPUT).dtype)}
        self._addresses: dict[str, int] = {}

    def upload(self) -> None:
        """Before any other use, and again after a kernel whose stray writes may have hit them."""
        for name, array in self._arrays.items():
            if name not in self._addresses:
                self._addresses[name] = driver.allocate(array.nbytes)
            self._stream.upload(self._addresses[name], array)

    def write(self, slot: Slot) -> None:
        for name in self._problem.inputs:
            whole, part = self._problem.tensor(name), self._pattern.tensor(name)
            common = math.gcd(whole.row_bytes, part.row_bytes, whole.stride_bytes)
            width = next(width for width in WIDTHS if common % width == 0)
            how = _repetition(whole, part, width, padding_byte(whole.dtype))
            self._utilities.repeat(slot[name], self._addresses[name], how)

    def flaw(self, slot: Slot) -> str | None:
        """What is wrong with the slot's output, which was poisoned before the kernel ran."""
        output, address = self._problem.tensor(OUTPUT), slot[OUTPUT]
        dtype, (rows, columns) = output.dtype, output.stored_shape
        how = _repetition(output, self._pattern.tensor(OUTPUT), dtype.size, poison_byte(output))
        bounds = self._addresses["bounds"]
        count, first = self._utilities.compare(address, bounds, how, is_float=dtype.is_float)
        if not count:
            return None
        got = np.empty(1, dtype.storage)
        self._stream.download(got, address + first * dtype.size)
        row, column = divmod(first, output.leading)
        place = _place(output, row, column)
        if column >= columns:
            return f"{place} is padding, and was overwritten"
        wrong = f"{count} of {math.prod(output.logical_shape)} elements are wrong"
        if _poisoned(output, got).all():
            return f"{place} was never written; {wrong}"
        exact = self._exact[tuple(np.mod((*divmod(row, rows), column), self._exact.shape))]
        return f"{wrong}; {place} is {float(got[0]):.8g} where float64 gives {exact:.8g}"

    def free(self) -> None:
        while self._addresses:
            driver.free(self._addresses.popitem()[1])


def ordinals(values: Floats, dtype: DType) -> NDArray[np.int64]:
    """Integers in the order of the values of `dtype`. The two zeros are equal, and NaNs lie beyond the rest."""
    bits = values.astype(dtype.storage).view(f"i{dtype.size}").astype(np.int64)
    magnitude = bits & (2 ** (8 * dtype.size - 1) - 1)
    return np.where(bits < 0, -magnitude, bits) if dtype.is_float else bits


def _repetition(whole: TensorSpec, part: TensorSpec, width: int, poison: int) -> Repetition:
    extents, periods = ((each.row_bytes // width, each.outer.size, each.copies) for each in (whole, part))
    return Repetition(width, whole.stride_bytes // width, extents, periods, poison)


def _place(output: TensorSpec, row: int, column: int) -> str:
    """Rows are numbered through the whole batch."""
    product, within = divmod(row, output.outer.size)
    return f"C[{within}, {column}]" + (f" of product {product}" if output.copies > 1 else "")


def _poisoned(output: TensorSpec, values: NDArray[Any]) -> NDArray[np.bool_]:
    poison = int.from_bytes(bytes([poison_byte(output)]) * values.itemsize)
    return np.asarray(values.view(f"u{values.itemsize}") == poison)


def misplaced(output: TensorSpec, padded: NDArray[Any]) -> str | None:
    """Whether a poisoned output that was read back was written in its padding, or not written elsewhere."""
    amiss = _poisoned(output, padded) != (np.arange(output.leading) >= output.inner.size)
    if not amiss.any():
        return None
    row, column = map(int, np.unravel_index(np.argmax(amiss), amiss.shape))
    what = "was never written" if column < output.inner.size else "is padding, and was overwritten"
    return f"{_place(output, row, column)} {what}"
