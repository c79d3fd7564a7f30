"""The scales that a block-scaled mma.sync applies: each lane loads one row's word of an atom, for 32 rows a warp.

The instruction takes row r of A from lane 4 * (r % 8) + 2 * thread + r // 8, and column j of B from lane
4 * j + thread. So `thread` picks among two blocks of A, or four of B, in one register.
"""

from mmatune.arithmetic import ceil_div
from mmatune.codegen.ptx.builder import Address, Operand, Reg
from mmatune.codegen.ptx.numbers import load_into
from mmatune.codegen.threads import Consumer
from mmatune.isa.instructions import WARP
from mmatune.plan import TmaMmaPlan
from mmatune.problem.microscales import ATOM_ROWS, ATOM_SCALES, word_in_atom

_ONES = 0x7F7F7F7F  # in ue8m0


class ScaleFragments:
    def __init__(self, plan: TmaMmaPlan, data: Reg, thread: Consumer) -> None:
        self._ptx, self._plan, self._byte = data.ptx, plan, 0
        self._words: list[list[Reg]] = []
        if plan.has_unit_scales:
            self._words = [[data.ptx.variable(_ONES)] * ceil_div(rows, WARP) for rows in plan.part]
        self._addresses = []
        for side, staged in enumerate(plan.microscales):
            row, block = thread.quad()
            own = thread.part[side] * plan.part[side] + (row + block * 8) % plan.part[side]
            band_bytes = staged.nbytes // staged.bands
            self._addresses.append(data + own // ATOM_ROWS * band_bytes + word_in_atom(own))

    def load(self, stage: Reg, k: int) -> None:
        """Call it for each slice of a step in turn."""
        if not (scale_format := self._plan.problem.scale_format):
            return
        atom, self._byte = divmod(k // scale_format.size, ATOM_SCALES)
        if self._byte:
            return
        self._words = [[self._ptx.reg("b32") for _ in range(0, rows, WARP)] for rows in self._plan.part]
        for staged, address, words in zip(self._plan.microscales, self._addresses, self._words, strict=True):
            load_into(self._ptx, "shared", Address(address + stage, staged.atom_offset(0, atom)), words)

    def operands(self, down: int, across: int) -> list[Operand]:
        """For the instruction at this place in the warp's part."""
        found: list[Operand] = []
        for words, index, rows in zip(self._words, (down, across), self._plan.block, strict=False):
            word, thread = divmod(index, WARP // rows)
            found += [words[word], [self._byte, thread]]
        return found
