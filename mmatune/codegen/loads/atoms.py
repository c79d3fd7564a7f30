"""Atoms of mx or nv scales that a warp puts together in the stage, where TMA cannot load them as they lie.

A word of an atom is four scales of one row, and is contiguous in either layout. So cp.async can bring any row's.
"""

from math import gcd

from mmatune.codegen.groups import gathered, rows_of_a
from mmatune.codegen.loads.ring import Cursor, Ring
from mmatune.codegen.matrices import column_of_b, row_address
from mmatune.codegen.ptx.builder import Address, Builder, Reg
from mmatune.codegen.scheduler import Tile
from mmatune.isa.instructions import WARP
from mmatune.plan.microscales import StagedAtoms
from mmatune.problem.microscales import ATOM_BYTES, ATOM_ROWS, ATOM_SCALES, word_in_atom


class AtomLoader:
    """A whole warp runs this. Past a matrix's rows, or past K, the scales are zeros, as the values are."""

    def __init__(self, ptx: Builder, ring: Ring, lane: Reg) -> None:
        assert ring.plan.problem.scale_format
        self._ptx, self._plan, self._ring, self._lane = ptx, ring.plan, ring, lane
        self._cursor = Cursor(ring, producer=True)
        self._atom_k = ring.plan.problem.scale_format.atom_k
        self._atoms = ptx.parameter("k").ceil_div(self._atom_k)
        self._is_tiled = ring.plan.problem.scale_layout == "tiled"

    def load(self, tile: Tile) -> None:
        ptx, plan = self._ptx, self._plan
        with ptx.loop("atoms", 0, tile.passes * plan.config.unroll) as step:
            ptx.emit(".pragma", '"nounroll"')
            slot, atom = self._cursor.acquire(), (step * plan.config.tile[2] + tile.k) // self._atom_k
            for staged, first in zip(plan.microscales, (tile.row, tile.column), strict=True):
                if not staged.by_tma:
                    self._copy(staged, self._ring.data + slot.byte_offset, tile, first, atom)
            slot.arrive_after_copies()

    def finish(self) -> None:
        self._ptx.emit("cp.async.wait_all")

    def _copy(self, staged: StagedAtoms, stage: Reg, tile: Tile, first: Reg, atom: Reg) -> None:
        """Neighbouring lanes take words that are neighbours in global memory."""
        across = 1 if self._is_tiled else gcd(staged.atoms, ATOM_SCALES)
        row, along = self._lane // across, self._lane % across
        to, atom = stage + word_in_atom(row) + along * ATOM_BYTES, atom + along
        for done in range(0, staged.rows, WARP // across):
            origin, is_inside = self._first_word(staged.name, tile, first + row + done)
            for index in range(0, staged.atoms, across):
                own = origin.advanced(atom + index, ATOM_BYTES if self._is_tiled else ATOM_SCALES)
                is_zero = ~(is_inside & (atom + index < self._atoms))
                place = Address(to, staged.word_offset(done, index))
                self._ptx.emit("cp.async.ca.shared.global", place, Address(own), ATOM_SCALES, is_zero)

    def _first_word(self, name: str, tile: Tile, index: Reg) -> tuple[Reg, Reg]:
        """The address of the scales for a row or column of the product, and whether it has any."""
        ptx, plan = self._ptx, self._plan
        if name == "scale_b":
            copy, rows, row = tile.matrix, ptx.parameter("n"), column_of_b(plan, index)
            is_inside = index < rows
        elif plan.problem.gather:
            copy, rows, row = None, rows_of_a(ptx, plan), gathered(index, tile.rows_end)
            is_inside = row < rows
        else:
            copy, rows, row, is_inside = tile.batch, ptx.parameter("m"), index, index < tile.rows_end
        if not self._is_tiled:
            return row_address(ptx, name, copy, rows, row, self._atoms * ATOM_SCALES), is_inside
        band = row_address(
            ptx, name, copy, rows.ceil_div(ATOM_ROWS), row // ATOM_ROWS, self._atoms * ATOM_BYTES
        )
        return band.advanced(word_in_atom(row), 1), is_inside
