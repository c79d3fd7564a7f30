"""The PTX of each activation that `problem/epilogue.py` declares. A value has the epilogue's work type."""

from collections.abc import Callable

from mmatune.codegen.ptx.builder import Reg
from mmatune.codegen.ptx.numbers import ZEROS


def relu(value: Reg) -> Reg:
    """A NaN stays one."""
    ptx, nought = value.ptx, ZEROS.get(value.kind, 0)
    if value.kind == "f64":
        return ptx.compute(
            "f64", "selp.f64", nought, value, ptx.compute("pred", "setp.lt.f64", value, nought)
        )
    return ptx.compute(value.kind, "max.NaN.f32" if value.kind == "f32" else "max.s32", value, nought)


EMITTERS: dict[str, Callable[[Reg], Reg]] = {"relu": relu}
