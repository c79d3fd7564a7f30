"""The part of a plan in which each warp loads fragments of A and B into its registers, and multiplies them."""

from mmatune.isa.instructions import WARP
from mmatune.isa.warp_tile import WarpTile
from mmatune.plan.base import Plan, Registers
from mmatune.plan.cached import cached_property

_BESIDE_FRAGMENTS = 24  # registers for addresses and counters
_WMMA_F16_REGISTERS = 8  # whatever the shape


class FragmentPlan(Plan):
    @property
    def warp_tiles(self) -> tuple[WarpTile, WarpTile]:
        """A and B in a stage, as a warp reads them."""
        raise NotImplementedError

    @property
    def has_unit_scales(self) -> bool:
        """Whether unscaled inputs go through a block-scaled instruction, with scales of 1."""
        return False

    @property
    def is_wmma(self) -> bool:
        return self.config.family == "wmma"

    @property
    def quad_pairs(self) -> bool:
        """In f16 m8n8k4, each eight threads of a warp do a product of their own."""
        return self.problem.a == "f16" and self.config.instr == (8, 8, 4) and not self.is_wmma

    @property
    def block(self) -> tuple[int, int]:
        if self.quad_pairs:  # the four products are placed so that their sums lie as any other mma's do
            return (8, 32) if self.problem.acc == "f16" else (16, 16)
        return self.config.instr[:2]

    @property
    def band_rows(self) -> tuple[int, int]:
        return self.block[0], self.block[0]

    @property
    def slices(self) -> int:
        """Instructions along a tile's K."""
        return self.config.tile[2] // self.config.instr[2]

    def operand_registers(self, rows: int) -> int:
        """Of one instruction's operand that has this many rows. An f64 counts as one."""
        if self.quad_pairs:
            return 2
        if self.is_wmma and self.problem.a == "f16":
            return _WMMA_F16_REGISTERS
        return rows * self.config.instr[2] * min(self.input_bits, 32) // (32 * WARP)

    @cached_property
    def fragment_registers(self) -> int:
        """Of A and B for two slices of K. ptxas drops the copies in wmma's f16 fragments."""
        if self.quad_pairs:
            return 2 * 2 * sum(self.repeats)
        factors = self.repeats[1] * self.weight_scales.factors if self.weight_scales else 0
        return 2 * sum(self.part) * self.config.instr[2] * self.input_bits // (32 * WARP) + factors

    @property
    def registers_needed(self) -> int:
        return self.accumulator_registers + self.fragment_registers + _BESIDE_FRAGMENTS

    @cached_property
    def registers(self) -> Registers:
        return Registers.of_warps(self.threads // WARP * self.config.ctas_per_sm)
