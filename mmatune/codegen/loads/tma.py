"""The producer: TMA loads into the ring."""

from collections.abc import Mapping

from mmatune.codegen.epilogue.addend import load_addend
from mmatune.codegen.loads.ring import Cursor, Ring
from mmatune.codegen.ptx.builder import Address, Builder, Reg
from mmatune.codegen.ptx.hopper import Mbarrier, Tma, fence_async_proxy, in_peer
from mmatune.codegen.scheduler import Tile
from mmatune.codegen.threads import Cta
from mmatune.isa.smem import OperandTile
from mmatune.plan import TmaPlan
from mmatune.plan.sources import Input
from mmatune.problem.microscales import ATOM_ROWS

_UNROLLED_SLABS = 2  # ptxas keeps every unrolled copy's operands live, and the producer has few registers


class _Feed:
    """One operand. Its senders' ranks start at `first_rank`, `stride` apart, and this CTA is `sender` among them.

    A map `in_halves` has a coordinate for the half, and then one for the row in it.
    """

    def __init__(
        self, tma: Tma, operand: OperandTile, sender: Reg, first_rank: Reg, stride: int, in_halves: bool
    ) -> None:
        self._tma, self._operand, self._in_halves = tma, operand, in_halves
        self._shift: Reg | int = 0
        self._receivers: Reg | None = None
        if operand.senders > 1:
            self._shift = sender * operand.share
            mask = sum(1 << i * stride for i in range(operand.senders)) << first_rank
            self._receivers = tma.ptx.compute("b16", "cvt.u16.u32", mask)

    def copy(self, to: Reg, row: Reg, k: Reg, batch: list[Reg], signal: Mbarrier) -> None:
        ptx, operand = self._tma.ptx, self._operand
        to += self._shift * operand.width
        inner, outer = (k, row + self._shift) if operand.k_major else (row, k + self._shift)
        width, height = operand.box

        def copy_slab(start: Address, first: Reg) -> None:
            for down in range(0, operand.share, height):
                rows = [ptx.variable(0), (outer + down) // 2] if self._in_halves else [outer + down]
                self._tma.load(start + down * operand.width, [first, *rows, *batch], signal, self._receivers)

        if operand.slabs <= _UNROLLED_SLABS:
            for index in range(operand.slabs):
                copy_slab(Address(to, index * operand.slab_bytes), inner + index * width)
            return
        with ptx.loop("slab", 0, operand.slabs) as slab:
            ptx.emit(".pragma", '"nounroll"')
            copy_slab(Address(to + slab * operand.slab_bytes), inner + slab * width)


class Loader:
    """One thread runs this. TMA fills what lies outside a matrix with zeros, so nothing is masked.

    Each CTA of a pair holds half of B's columns, and both signal the barrier of the first, which issues for them.
    """

    def __init__(self, ptx: Builder, plan: TmaPlan, ring: Ring, cta: Cta, maps: Mapping[str, Tma]) -> None:
        self._ptx, self._plan, self._ring, self._cta, self._maps = ptx, plan, ring, cta, maps
        self._cursor = Cursor(ring, producer=True)
        self._to_first: Reg | None = None
        if plan.instruction_ctas > 1:
            self._to_first = in_peer(ptx, ring.headers, cta.tile - cta.tile % 2) - ring.headers
        self._feeds = {tensor: self._feed(tensor, operand) for tensor, operand in plan.mapped.items()}

    def _feed(self, tensor: Input, operand: OperandTile) -> _Feed:
        plan, cta, tma = self._plan, self._cta, self._maps[tensor]
        in_halves = tensor == "b" and plan.interleaves_halves
        if tensor == plan.tensors[0]:
            return _Feed(tma, operand, cta.column, cta.rank(cta.row, 0), plan.config.cluster[0], in_halves)
        if plan.instruction_ctas == 1:
            return _Feed(tma, operand, cta.row, cta.rank(0, cta.column), 1, in_halves)
        return _Feed(tma, operand, cta.row // 2, cta.rank(cta.row % 2, cta.column), 2, in_halves)

    def load(self, tile: Tile) -> None:
        plan, ring = self._plan, self._ring
        k, copies = self._ptx.variable(tile.k), {"a": tile.batch, "b": tile.matrix}
        is_first = (self._cta.row % 2).equals(0) if self._to_first else None
        column = tile.column + is_first.select(0, plan.b.rows) if is_first else tile.column
        with self._ptx.repeat("load", tile.passes * plan.config.unroll):
            slot = self._cursor.acquire()
            stage = ring.data + slot.byte_offset
            full = slot._replace(header=slot.header + (self._to_first or 0)).full
            for tensor, feed in self._feeds.items():
                to, row = (stage, tile.row) if tensor == plan.tensors[0] else (stage + plan.a.nbytes, column)
                along = k // 2 if plan.source(tensor).bits == 4 else k  # mapped as bytes
                feed.copy(to, row, along, [*filter(None, [copies[tensor]])], full)
            self._copy_microscales(stage, tile, k, full)
            # The phase cannot end without this arrival, so the copies go first.
            slot.full.arrive_expecting(plan.loaded_bytes * plan.instruction_ctas, is_first)
            k.set(k + plan.config.tile[2])
        if plan.addend_stages:
            load_addend(ring, self._cursor, self._cta, self._maps, tile)
        if ring.lent:
            self._cursor.wait_for_return()
            fence_async_proxy(self._ptx)

    def _copy_microscales(self, stage: Reg, tile: Tile, k: Reg, signal: Mbarrier) -> None:
        """Every CTA loads its own, and each of a pair those of all B's columns."""
        ptx, scale_format = self._ptx, self._plan.problem.scale_format
        for staged, row in zip(self._plan.microscales, (tile.row, tile.column), strict=False):
            if not scale_format or not staged.by_tma:
                continue
            nought, atom = ptx.variable(0), k // (scale_format.atom_k)
            at = [nought, nought, atom, row // ATOM_ROWS, *filter(None, [tile.batch])]
            self._maps[staged.name].load(Address(stage, staged.offset), at, signal, None)

    def finish(self) -> None:
        """A CTA may not leave while a peer has yet to arrive on its barriers."""
        if self._plan.multicast > 1 and not self._ring.lent:
            with self._ptx.loop("linger", 0, self._ring.stages):
                self._cursor.acquire()
