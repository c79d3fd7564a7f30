"""What the code of either repacking job starts from: its parameters, and its place in the grid."""

from collections.abc import Callable
from dataclasses import dataclass

from mmatune.codegen.ptx.builder import Address, Builder, Reg, Value
from mmatune.plan.sources import CHUNK


@dataclass(frozen=True)
class JobFrame:
    """`cta` is this CTA's first piece of the job, and `ctas` the step to its next."""

    ptx: Builder
    tensor: str
    thread: Reg
    cta: Reg
    ctas: Reg

    def u32(self, name: str) -> Reg:
        return self.ptx.compute("b32", "ld.param.u32", f"[repack_{self.tensor}_{name}]")

    def u64(self, name: str) -> Reg:
        return self.ptx.compute("b64", "ld.param.u64", f"[repack_{self.tensor}_{name}]")

    def divmod(self, value: Reg, divisor: str) -> tuple[Reg, Reg]:
        quotient = value.over(divisor, self.u32)
        return quotient, value - quotient * self.u32(divisor)


def either(condition: Reg, if_true: Callable[[], None], if_false: Callable[[], None]) -> None:
    ptx, end = condition.ptx, condition.ptx.label("joined")
    with ptx.when(condition, "otherwise"):
        if_true()
        ptx.emit("bra", end)
    if_false()
    ptx.place(end)


def stepped(address: Reg, count: Reg, stride: Value) -> Reg:
    return address.ptx.compute("b64", "mad.wide.u32", count, stride, address)


def plus(address: Reg, offset: Reg) -> Reg:
    return address.ptx.compute("b64", "add.u64", address, offset.widened())


def aligned_below(address: Reg) -> Address:
    return Address(address.ptx.compute("b64", "and.b64", address, -CHUNK))


def funnel(low: Reg, high: Reg, bits: Reg) -> Reg:
    """The word that starts `bits` modulo 32 into a pair."""
    return low.ptx.compute("b32", "shf.r.wrap.b32", low, high, bits)
