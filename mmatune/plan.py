"""What follows from a config: registers, shared memory and the launch.

It is worked out here once, so the verifier checks the very numbers that the generator uses.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import log2

from mmatune.config import Config
from mmatune.isa.gpus import MAX_REGISTERS, REGISTERS_PER_SM, Gpu
from mmatune.isa.instructions import WARPGROUP, WARPGROUP_WARPS, WGMMA_M
from mmatune.isa.smem import OperandTile
from mmatune.isa.types import TYPES
from mmatune.launch import Launch, Param, Tensor, TensorMap
from mmatune.problem import Problem

ENTRY = "mmatune_gemm"
BARRIER_BYTES = 8
OUTPUT_SLAB_BYTES = 128  # of a row: the widest swizzle, and a whole cache line
PRODUCER_REGISTERS = 24  # the least that setmaxnreg takes
_ROOMY_PRODUCER_REGISTERS = 40


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True)
class Registers:
    """Registers per thread: at entry, and for each role after `setmaxnreg`."""

    entry: int
    producer: int
    consumer: int

    @property
    def moved(self) -> bool:
        return self.consumer != self.entry


@dataclass(frozen=True)
class OutputSlab:
    """64 rows of a warpgroup's result that one TMA store takes. `map` names its tensor map."""

    map: str
    row: int
    column: int
    columns: int
    row_bytes: int

    @property
    def swizzle(self) -> int:
        return self.row_bytes if self.row_bytes in (32, 64, 128) else 0


@dataclass(frozen=True)
class Staging:
    """A warpgroup's output goes out in `rounds` of slabs, through `buffers` that take turns."""

    rounds: tuple[tuple[OutputSlab, ...], ...]
    buffers: int
    slab_bytes: int

    @property
    def buffer_bytes(self) -> int:
        return len(self.rounds[0]) * self.slab_bytes

    @property
    def nbytes(self) -> int:
        return self.buffers * self.buffer_bytes


@dataclass(frozen=True)
class Plan:
    """Shared memory holds the consumers' output buffers, then the ring's stages, then its barriers."""

    problem: Problem
    config: Config
    gpu: Gpu

    @property
    def input_size(self) -> int:
        return TYPES[self.problem.a].size

    @property
    def warpgroups(self) -> tuple[int, int]:
        """Consumer warpgroups along M and N."""
        return ceil_div(self.config.warps[0], WARPGROUP_WARPS), self.config.warps[1]

    @property
    def consumers(self) -> int:
        return self.warpgroups[0] * self.warpgroups[1]

    @property
    def threads(self) -> int:
        return (self.consumers + 1) * WARPGROUP

    @cached_property
    def part(self) -> tuple[int, int]:
        """The rows and columns of the tile that one warpgroup computes."""
        return self.config.tile[0] // self.warpgroups[0], self.config.tile[1] // self.warpgroups[1]

    @property
    def repeats(self) -> tuple[int, int]:
        """Instructions along M and N that cover a warpgroup's part."""
        return self.part[0] // self.config.instr[0], self.part[1] // self.config.instr[1]

    @property
    def accumulator_registers(self) -> int:
        return self.part[0] * self.part[1] // WARPGROUP * (1 if self.config.promote_k is None else 2)

    @cached_property
    def registers(self) -> Registers:
        entry = REGISTERS_PER_SM // self.threads // 8 * 8
        if entry > MAX_REGISTERS:
            return Registers(MAX_REGISTERS, MAX_REGISTERS, MAX_REGISTERS)
        # The pool is what the CTA enters with, not the whole register file: 504 for three warpgroups.
        pool = entry * (self.consumers + 1)
        consumer = (pool - PRODUCER_REGISTERS) // self.consumers // 8 * 8
        return Registers(entry, min(pool - consumer * self.consumers, _ROOMY_PRODUCER_REGISTERS), consumer)

    @cached_property
    def a(self) -> OperandTile:
        rows, _, depth = self.config.tile
        return OperandTile(rows, depth, self.input_size, self.config.swizzle, self.problem.a_layout == "row")

    @cached_property
    def b(self) -> OperandTile:
        _, rows, depth = self.config.tile
        return OperandTile(rows, depth, self.input_size, self.config.swizzle, self.problem.b_layout == "col")

    @property
    def stage_bytes(self) -> int:
        return self.a.nbytes + self.b.nbytes

    @property
    def _slab_bytes(self) -> int:
        return WGMMA_M * min(self.part[1] * TYPES[self.problem.out].size, OUTPUT_SLAB_BYTES)

    @property
    def ring_bytes(self) -> int:
        return self.config.stages * (self.stage_bytes + 2 * BARRIER_BYTES)

    @property
    def least_staging_bytes(self) -> int:
        return self.consumers * self._slab_bytes

    @property
    def most_stages(self) -> int:
        return (self.gpu.smem_per_block - self.least_staging_bytes) // (self.stage_bytes + 2 * BARRIER_BYTES)

    @cached_property
    def staging(self) -> Staging:
        """The output takes what the ring leaves: all of it at once if it fits, else two buffers."""
        size, (rows, columns) = TYPES[self.problem.out].size, self.part
        full = min(OUTPUT_SLAB_BYTES // size, columns)
        slabs = [
            OutputSlab("c" if width == full else "c_edge", row, column, width, width * size)
            for row in range(0, rows, WGMMA_M)
            for column in range(0, columns, full)
            for width in [min(full, columns - column)]
        ]
        room = max((self.gpu.smem_per_block - self.ring_bytes) // self.least_staging_bytes, 1)
        buffers = 2 if 1 < room < len(slabs) else 1
        each = min(room // buffers, len(slabs))
        rounds = tuple(tuple(slabs[i : i + each]) for i in range(0, len(slabs), each))
        return Staging(rounds, buffers, self._slab_bytes)

    @property
    def ring_offset(self) -> int:
        return self.consumers * self.staging.nbytes

    @property
    def shared_bytes(self) -> int:
        return self.ring_offset + self.ring_bytes

    @property
    def tiles(self) -> tuple[int, int]:
        return ceil_div(self.problem.m, self.config.tile[0]), ceil_div(self.problem.n, self.config.tile[1])

    @property
    def k_steps(self) -> int:
        return ceil_div(self.problem.k, self.config.tile[2])

    @property
    def group_rows(self) -> int:
        """Rows of tiles in a band of the tile order. A wave that is square reads the least from L2."""
        return int(2 ** round(log2(self.gpu.sm_count * self.config.tile[1] / self.config.tile[0]) / 2))

    @property
    def waves(self) -> int:
        return ceil_div(self.tiles[0] * self.tiles[1], self.gpu.sm_count)

    @property
    def ctas(self) -> int:
        """The fewest CTAs that need no further wave. Idle SMs leave power and L2 to the rest."""
        return ceil_div(self.tiles[0] * self.tiles[1], self.waves)

    @cached_property
    def params(self) -> dict[str, Param]:
        """The kernel's parameters by name, in order."""
        slabs = {slab.map: slab for slabs in self.staging.rounds for slab in slabs}
        return {
            "a": self._tensor_map("a", self.a.box, self.a.swizzle),
            "b": self._tensor_map("b", self.b.box, self.b.swizzle),
            **{name: self._tensor_map("c", (s.columns, WGMMA_M), s.swizzle) for name, s in slabs.items()},
            "m": Param(u32=self.problem.m),
            "n": Param(u32=self.problem.n),
            "k": Param(u32=self.problem.k),
        }

    def _tensor_map(self, tensor: Tensor, box: tuple[int, int], swizzle: int) -> Param:
        outer, inner = self.problem.stored_shape(tensor)
        stride = inner * TYPES[self.problem.dtype(tensor)].size
        return Param(tensor_map=TensorMap(tensor, (inner, outer), (stride,), box, swizzle))  # type: ignore[arg-type]

    def launch(self, ctas: int | None = None) -> Launch:
        """The kernel strides by its grid, so any number of `ctas` computes the same result."""
        return Launch(
            entry=ENTRY,
            arch=self.gpu.arch,
            grid=(ctas or self.ctas, 1, 1),
            block=(self.threads, 1, 1),
            cluster=(1, 1, 1),
            shared_bytes=self.shared_bytes,
            problem=self.problem,
            params=tuple(self.params.values()),
        )

    def resized(self, m: int, n: int, k: int) -> "Plan":
        """The same kernel on another problem. Sizes are parameters, so the PTX does not change."""
        return replace(self, problem=self.problem.resized(m, n, k))


def make_plan(problem: Problem, config: Config, gpu: Gpu) -> Plan:
    return Plan(problem, config, gpu)
