"""How a consumer reaches its rows of a stage: by descriptor, or by loading fragments."""

from mmatune.codegen.loads.ring import Slot
from mmatune.codegen.ptx.builder import Address, Builder, Reg
from mmatune.codegen.ptx.hopper import swizzled
from mmatune.codegen.threads import Consumer
from mmatune.isa.smem import DESCRIPTOR_ADDRESS_MASK, DESCRIPTOR_SHIFT, OperandTile


class Descriptors:
    """`address` is that of the warpgroup's first row in slot 0. Only a descriptor's low word ever changes."""

    def __init__(self, ptx: Builder, operand: OperandTile, address: Reg) -> None:
        self._ptx, self._operand = ptx, operand
        self._high, low = divmod(operand.descriptor, 2**32)
        self._low = (address & DESCRIPTOR_ADDRESS_MASK) >> DESCRIPTOR_SHIFT | low

    def at(self, slot: Slot, rows: list[int], ks: range) -> dict[tuple[int, int], Reg]:
        low = self._low + slot.offset
        return {
            (row, k): self._ptx.compute(
                "b64", "mov.b64", [low + (self._operand.offset(row, k) >> DESCRIPTOR_SHIFT), self._high]
            )
            for row in rows
            for k in ks
        }


class Fragments:
    """A K-major A in registers. One ldmatrix.x4 takes a warp's 16 rows by 32 bytes, in wgmma's own order."""

    def __init__(self, ptx: Builder, operand: OperandTile, address: Reg, thread: Consumer) -> None:
        self._ptx, self._operand = ptx, operand
        row, half = thread.warp * 16 + thread.lane % 16, thread.lane // 16
        start = row * operand.width + half * operand.offset(0, 16 // operand.size)
        self._address = address + swizzled(start, operand.swizzle)

    def at(self, slot: Slot, rows: list[int], ks: range) -> dict[tuple[int, int], list[Reg]]:
        stage = self._address + slot.byte_offset
        loaded = {(row, k): [self._ptx.reg("b32") for _ in range(4)] for k in ks for row in rows}
        for (row, k), registers in loaded.items():
            offset = self._operand.offset(row, k)
            within = offset % self._operand.width  # bits that the swizzle flips, so they are not added
            self._ptx.emit(
                "ldmatrix.sync.aligned.m8n8.x4.shared.b16",
                registers,
                Address(stage ^ within, offset - within),
            )
        return loaded
