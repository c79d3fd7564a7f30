"""What follows from a config: registers, shared memory, the division of work, and the launch.

It is worked out here once, so the verifier checks the very numbers that the generator uses. Rows,
columns, `a` and `b` are wgmma's own, which are the problem's unless the config swaps the operands.
"""

from dataclasses import dataclass, replace
from functools import cached_property

from mmatune.config import Config
from mmatune.isa.gpus import MAX_REGISTERS, REGISTERS_PER_SM, SMEM_RESERVED, Gpu
from mmatune.isa.instructions import WARPGROUP, WARPGROUP_WARPS, WGMMA_M
from mmatune.isa.smem import OperandTile
from mmatune.isa.types import TYPES
from mmatune.launch import Launch, Param, Tensor, TensorMap
from mmatune.plan.order import Loop, LoopKnobs, order
from mmatune.plan.staging import Staging, slab_bytes, stage_output
from mmatune.problem import Problem

ENTRY = "mmatune_gemm"
BARRIER_BYTES = 8
PARTIAL_SIZE = 4  # splits are added in f32
SLOT_HEADER_BYTES = 128  # in the workspace, ahead of each warpgroup's partial sums; it holds a counter
PRODUCER_REGISTERS = 24  # the least that setmaxnreg takes
_ROOMY_PRODUCER_REGISTERS = 40  # one that issues many boxes spills with fewer
_ROOM = 40  # registers beside its accumulators with which a consumer can spare the producer that many
_LEAST_STREAM_STEPS = 4  # a shorter share of K would cost more to add than to compute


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
class Plan:
    """`pdl` makes a kernel for programmatic dependent launch. It is the caller's choice, not a knob."""

    problem: Problem
    config: Config
    gpu: Gpu
    pdl: bool = False

    def resized(self, m: int, n: int, k: int) -> "Plan":
        """The same kernel on another problem. Sizes are parameters, so the PTX does not change."""
        return replace(self, problem=self.problem.resized(m, n, k))

    # The operands

    @property
    def input_size(self) -> int:
        return TYPES[self.problem.a].size

    @property
    def tensors(self) -> tuple[Tensor, Tensor]:
        """The matrices that serve as wgmma's A and B."""
        return ("b", "a") if self.config.swap else ("a", "b")

    @property
    def extents(self) -> tuple[int, int]:
        """The output's rows and columns."""
        return (self.problem.n, self.problem.m) if self.config.swap else (self.problem.m, self.problem.n)

    def _operand(self, tensor: Tensor, rows: int, senders: int) -> OperandTile:
        k_major = self.problem.a_layout == "row" if tensor == "a" else self.problem.b_layout == "col"
        return OperandTile(rows, self.config.tile[2], self.input_size, self.config.swizzle, k_major, senders)

    @cached_property
    def a(self) -> OperandTile:
        return self._operand(
            self.tensors[0], self.config.a_rows or self.config.tile[0], self.config.cluster[1]
        )

    @cached_property
    def b(self) -> OperandTile:
        return self._operand(self.tensors[1], self.config.tile[1], self.config.cluster[0])

    # Warps and registers

    @property
    def warpgroups(self) -> tuple[int, int]:
        """The warpgroups that compute one tile, along its rows and columns."""
        return ceil_div(self.config.warps[0], WARPGROUP_WARPS), self.config.warps[1]

    @property
    def team(self) -> int:
        """The warpgroups that compute one tile."""
        return self.warpgroups[0] * self.warpgroups[1]

    @property
    def teams(self) -> int:
        return 2 if self.config.schedule == "pingpong" else 1

    @cached_property
    def consumers(self) -> int:
        return self.teams * self.team

    @property
    def threads(self) -> int:
        return (self.consumers + 1) * WARPGROUP

    @cached_property
    def part(self) -> tuple[int, int]:
        """The rows and columns of the tile that one warpgroup computes."""
        return self.config.tile[0] // self.warpgroups[0], self.config.tile[1] // self.warpgroups[1]

    @property
    def repeats(self) -> tuple[int, int]:
        """Instructions that cover a warpgroup's part, along its rows and columns."""
        return self.part[0] // self.config.instr[0], self.part[1] // self.config.instr[1]

    @property
    def part_registers(self) -> int:
        return self.part[0] * self.part[1] // WARPGROUP

    @property
    def accumulator_registers(self) -> int:
        """Those that wgmma writes, and promotion's totals."""
        return self.part_registers * (
            1 + (self.config.overlap == "double") + (self.config.promote_k is not None)
        )

    @cached_property
    def registers(self) -> Registers:
        entry = REGISTERS_PER_SM // (self.threads * self.config.ctas_per_sm) // 8 * 8
        if entry > MAX_REGISTERS:
            return Registers(MAX_REGISTERS, MAX_REGISTERS, MAX_REGISTERS)
        # The pool is what the CTA enters with, not the whole register file: 504 for three warpgroups.
        pool = entry * (self.consumers + 1)
        consumer = (pool - _ROOMY_PRODUCER_REGISTERS) // self.consumers // 8 * 8
        if consumer < max(self.accumulator_registers + _ROOM, entry + 8) or self.config.a_from != "shared":
            consumer = (pool - PRODUCER_REGISTERS) // self.consumers // 8 * 8
        return Registers(entry, min(pool - consumer * self.consumers, _ROOMY_PRODUCER_REGISTERS), consumer)

    # The main loop

    @property
    def body_k(self) -> int:
        """The elements of K in one pass through the loop's body. K is padded with zeros to whole passes."""
        return self.config.tile[2] * self.config.unroll

    @cached_property
    def loop(self) -> Loop:
        c = self.config
        inside = c.promote_k if c.promote_k is not None and c.promote_k <= self.body_k else None
        sizes = c.tile[2], c.instr[2], self.repeats, inside
        return order(LoopKnobs(*sizes, c.unroll, c.commit_k, c.in_flight, c.release, c.overlap, c.a_from))

    # Shared memory: the consumers' output buffers, the ring, a cluster's partial sums, then the barriers

    @property
    def shared_limit(self) -> int:
        return (self.gpu.smem_per_block + SMEM_RESERVED) // self.config.ctas_per_sm - SMEM_RESERVED

    @property
    def loaded_bytes(self) -> int:
        """What arrives in a stage, from this CTA and from its peers."""
        return self.a.nbytes + self.b.nbytes

    @cached_property
    def stage_bytes(self) -> int:
        """wgmma reads 64 rows even of a shrunken A. What lies past it is junk, but must be in the same stage."""
        overrun = (WGMMA_M - self.config.a_rows) * self.a.width if self.config.a_rows else 0
        return self.a.nbytes + max(self.b.nbytes, overrun)

    @property
    def part_bytes(self) -> int:
        """One warpgroup's partial sums."""
        return self.part[0] * self.part[1] * PARTIAL_SIZE

    @property
    def partials_bytes(self) -> int:
        return self.consumers * self.part_bytes if self.cluster_splits > 1 else 0

    @property
    def turn_barriers(self) -> int:
        return self.teams if self.teams > 1 else 0

    @property
    def _other_barriers(self) -> int:
        """Beside the ring's. A warpgroup that reduces in a cluster has two."""
        return self.turn_barriers + (2 * self.consumers if self.cluster_splits > 1 else 0)

    @property
    def _least_staging_bytes(self) -> int:
        return self.consumers * slab_bytes(self.part[1], TYPES[self.problem.out].size)

    def least_shared_bytes(self, stages: int) -> int:
        """With only one slab of output for each consumer."""
        barriers = (2 * stages + self._other_barriers) * BARRIER_BYTES
        return self._least_staging_bytes + stages * self.stage_bytes + self.partials_bytes + barriers

    @cached_property
    def most_stages(self) -> int:
        return (self.shared_limit - self.least_shared_bytes(0)) // (self.stage_bytes + 2 * BARRIER_BYTES)

    @cached_property
    def staging(self) -> Staging:
        """The output takes what the rest leaves."""
        spare = max(self.shared_limit - self.least_shared_bytes(self.config.stages), 0)
        room = 1 + spare // self._least_staging_bytes
        return stage_output(self.part, TYPES[self.problem.out].size, self.config.swap, room)

    @property
    def ring_offset(self) -> int:
        return self.consumers * self.staging.nbytes

    @property
    def partials_offset(self) -> int:
        return self.ring_offset + self.config.stages * self.stage_bytes

    @property
    def barriers_offset(self) -> int:
        return self.partials_offset + self.partials_bytes

    @property
    def shared_bytes(self) -> int:
        return self.barriers_offset + (2 * self.config.stages + self._other_barriers) * BARRIER_BYTES

    # The division of work. A unit is what one cluster takes at a time: a block of tiles, or a split of one.

    @property
    def multicast(self) -> int:
        """The CTAs of a cluster that work on the same K."""
        return self.config.cluster[0] * self.config.cluster[1]

    @property
    def cluster_splits(self) -> int:
        return self.config.split_k if self.config.reduce == "cluster" else 1

    @property
    def workspace_splits(self) -> int:
        return self.config.split_k // self.cluster_splits

    @property
    def cluster_size(self) -> int:
        return self.multicast * self.cluster_splits

    @cached_property
    def tiles(self) -> tuple[int, int]:
        return ceil_div(self.extents[0], self.config.tile[0]), ceil_div(self.extents[1], self.config.tile[1])

    @cached_property
    def units(self) -> int:
        (rows, columns), (down, across) = self.tiles, self.config.cluster
        return ceil_div(rows, down) * ceil_div(columns, across) * self.workspace_splits

    @property
    def passes(self) -> int:
        """Through the loop's body, for one unit. Every split takes as many."""
        return ceil_div(self.problem.k, self.body_k * self.config.split_k)

    @property
    def k_steps(self) -> int:
        return self.passes * self.config.unroll

    @cached_property
    def resident_clusters(self) -> int:
        return self.gpu.usable_sms(self.cluster_size) * self.config.ctas_per_sm // self.cluster_size

    @property
    def waves(self) -> int:
        return ceil_div(self.units, self.resident_clusters)

    @property
    def least_stream_passes(self) -> int:
        return ceil_div(_LEAST_STREAM_STEPS, self.config.unroll)

    @property
    def clusters(self) -> int:
        """The fewest that need no further wave: idle SMs leave power and L2 to the rest. Stream-K uses all."""
        if self.config.stream_k:
            return min(self.resident_clusters, self.units * ceil_div(self.passes, self.least_stream_passes))
        return ceil_div(self.units, self.waves)

    @property
    def ctas(self) -> int:
        return self.clusters * self.cluster_size

    @property
    def uses_workspace(self) -> bool:
        return self.config.stream_k or self.workspace_splits > 1

    @property
    def slot_bytes(self) -> int:
        """One warpgroup's place in the workspace."""
        return SLOT_HEADER_BYTES + self.part_bytes

    def workspace_bytes(self, clusters: int) -> int:
        """Under stream-K a cluster has a share in at most two units."""
        slots = 2 * clusters if self.config.stream_k else self.units
        return slots * self.multicast * self.team * self.slot_bytes if self.uses_workspace else 0

    # The launch

    @cached_property
    def params(self) -> dict[str, Param]:
        """The kernel's parameters by name, in order."""
        inputs = dict(zip(self.tensors, (self.a, self.b), strict=True))
        return {
            **{
                name: self._tensor_map(name, inputs[name].box, inputs[name].swizzle)
                for name in sorted(inputs)
            },
            **{slab.map: self._tensor_map("c", slab.box, slab.swizzle) for slab in self.staging.slabs},
            **({"workspace": Param(pointer="workspace")} if self.uses_workspace else {}),
            "m": Param(u32=self.problem.m),
            "n": Param(u32=self.problem.n),
            "k": Param(u32=self.problem.k),
        }

    def _tensor_map(self, tensor: Tensor, box: tuple[int, int], swizzle: int) -> Param:
        outer, inner = self.problem.stored_shape(tensor)
        stride = inner * TYPES[self.problem.dtype(tensor)].size
        return Param(tensor_map=TensorMap(tensor, (inner, outer), (stride,), box, swizzle))  # type: ignore[arg-type]

    def launch(self, clusters: int | None = None) -> Launch:
        """The kernel strides by its grid, and no cluster waits for another, so any number will do."""
        clusters = clusters or self.clusters
        return Launch(
            entry=ENTRY,
            arch=self.gpu.arch,
            grid=(clusters * self.cluster_size, 1, 1),
            block=(self.threads, 1, 1),
            cluster=(self.cluster_size, 1, 1),
            shared_bytes=self.shared_bytes,
            problem=self.problem,
            params=tuple(self.params.values()),
            workspace_bytes=self.workspace_bytes(clusters),
            programmatic=self.pdl,
        )
