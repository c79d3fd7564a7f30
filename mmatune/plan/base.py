"""The part of a plan that every instruction family has.

Rows, columns, `a` and `b` are the instruction's own, which are the problem's unless the config swaps the
operands. A member is the threads that issue one instruction together: a warp, or for wgmma a warpgroup.

Under a gated activation the sums along N take turns, a gate's and then its up's, wherever B has those columns.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from math import gcd
from typing import ClassVar, Literal, cast

from mmatune.arithmetic import ceil_div
from mmatune.config import Config
from mmatune.isa.families import FAMILIES, Family, Shape, declared_in
from mmatune.isa.gpus import MAX_REGISTERS, REGISTERS_PER_SM, SMEM_RESERVED, Gpu
from mmatune.isa.instructions import WARP, is_emulated, overlaps_launches
from mmatune.isa.types import TYPES
from mmatune.launch import Buffer, Launch, Param
from mmatune.plan.by_m import launch_over
from mmatune.plan.cached import cached_property
from mmatune.plan.grid import Grid
from mmatune.plan.maxima import Maxima
from mmatune.plan.repack import repack_launch
from mmatune.plan.sources import CHUNK, Input, Source, source
from mmatune.plan.staging import Strip
from mmatune.plan.weights import WeightScales
from mmatune.problem import SCALE_BLOCK, Problem
from mmatune.problem.microscales import ATOM_ROWS as SCALE_ROWS
from mmatune.problem.weights import PACKING

ENTRY = "mmatune_gemm"
# Every workspace starts with the same room for counters, a u32 for each slot, so that kernels can share one.
MAX_SLOTS = 2**16
COUNTER_BYTES = 4 * MAX_SLOTS
COUNTERS_FIRST = "the workspace has its counters first"  # as such a kernel's text says
MAX_SLICES = 64  # instructions along a tile's K
_PARTITIONS = 4


@cache
def plan_types() -> Mapping[str, type["Plan"]]:
    return declared_in("mmatune.plan.families", "PLAN")


@dataclass(frozen=True)
class Registers:
    """Registers per thread: at entry, and for each role after `setmaxnreg`."""

    entry: int
    producer: int
    consumer: int

    @classmethod
    def of_warps(cls, warps: int) -> "Registers":
        """The same for all of an SM's warps, each of which lives in one quarter of its registers."""
        each = REGISTERS_PER_SM // (_PARTITIONS * ceil_div(warps, _PARTITIONS) * WARP) // 8 * 8
        return cls(*[min(each, MAX_REGISTERS)] * 3)

    @staticmethod
    def left_for_each(consumers: int, entry: int, producer: int) -> int:
        """Of warpgroups. The pool is what the CTA enters with, not the whole register file: 504 for three."""
        return (entry * (consumers + 1) - producer) // consumers // 8 * 8

    @property
    def moved(self) -> bool:
        return self.consumer != self.entry


@dataclass(frozen=True)
class Plan(Grid):
    """`pdl` makes a kernel for programmatic dependent launch. It is the caller's choice, not a knob."""

    pdl: bool = False

    ring_holds_output: ClassVar[bool]  # whether the epilogue's buffers take over the drained ring

    def __new__(cls, problem: Problem, config: Config, gpu: Gpu, pdl: bool = False) -> "Plan":
        plan = object.__new__(plan_types()[config.family])
        if not isinstance(plan, cls):  # `replace` changed the family, and Python will not call this
            Plan.__init__(plan, problem, config, gpu, pdl)
        return plan

    def __getnewargs__(self) -> tuple[Problem, Config, Gpu]:
        return self.problem, self.config, self.gpu

    @property
    def family(self) -> Family:
        return FAMILIES[self.config.family]

    # What each pipeline or family says for itself

    @property
    def threads(self) -> int:
        raise NotImplementedError

    @property
    def registers(self) -> Registers:
        raise NotImplementedError

    @property
    def stage_bytes(self) -> int:
        raise NotImplementedError

    @property
    def least_stages(self) -> int:
        """As many as a consumer holds at once. With a ring of fewer it would wait for itself."""
        return 2

    @property
    def most_stages(self) -> int:
        raise NotImplementedError

    @property
    def table_offset(self) -> int:
        """The end of the pipeline's shared memory, where the groups' table lies."""
        raise NotImplementedError

    @property
    def band_rows(self) -> tuple[int, int]:
        """The rows of one band of accumulators: that a member holds, and that each of its warps holds."""
        raise NotImplementedError

    @property
    def maxima_place(self) -> tuple[int, int]:
        """Where the first warp's `maxima` lie in shared memory, and how far on the next one's do."""
        raise NotImplementedError

    def _reads(self, tensor: Input) -> tuple[bool, int]:
        """Whether the loads can take an input whose K is strided, and the alignment that they need."""
        raise NotImplementedError

    def _matrix_params(self) -> dict[str, Param]:
        """The parameters through which A and B are read and the output is written, and any map of the addend."""
        raise NotImplementedError

    # The operands

    @property
    def input_size(self) -> int:
        """Bytes of an element, rounded up."""
        return TYPES[self.problem.a].size

    @property
    def input_bits(self) -> int:
        return TYPES[self.problem.a].bits

    @property
    def output_size(self) -> int:
        return TYPES[self.problem.out].size

    @property
    def tensors(self) -> tuple[Input, Input]:
        """The matrices that serve as the instruction's A and B."""
        return ("b", "a") if self.config.swap else ("a", "b")

    def source(self, tensor: Input) -> Source:
        return source(self.problem, tensor, self.family.pipeline, *self._reads(tensor))

    @cached_property
    def repacked(self) -> tuple[Source, ...]:
        """The inputs that a launch ahead of the kernel copies."""
        return tuple(each for each in (self.source("a"), self.source("b")) if each.why_repacked)

    @cached_property
    def output_aligned(self) -> bool:
        """Whether every row of the output is whole 16-byte chunks. TMA stores only such an output."""
        output = self.problem.tensor("c")
        return not (output.stride_bytes % CHUNK or output.row_bytes % CHUNK)

    @property
    def interleaves_halves(self) -> bool:
        """Whether the loads take B's columns from its two halves in turn."""
        return self.problem.epilogue.gating == "halves"

    @cached_property
    def weight_scales(self) -> WeightScales | None:
        if not self.problem.weights:
            return None
        return WeightScales.of(self.problem, self.config.tile[self.n_axis], self.config.tile[2])

    @property
    def code_bytes(self) -> int:
        """Of one column of B in a stage."""
        return self.config.tile[2] * self.problem.tensor("b").dtype.bits // 8

    @cached_property
    def sums_per_output(self) -> tuple[int, int]:
        """Down the rows and across the columns."""
        if not self.problem.epilogue.gating:
            return 1, 1
        return (2, 1) if self.config.swap else (1, 2)

    @property
    def stores_pairs(self) -> bool:
        """Whether neighbours in a thread's registers are an aligned pair in the output."""
        return self.output_aligned and not self.config.swap

    @property
    def addend_stages(self) -> int:
        """The stages of the ring through which a tile's addend comes. With none, the epilogue loads it."""
        return 0

    @property
    def slow_paths(self) -> list[str]:
        """Each way in which this kernel is off the fastest path, with the reason."""
        found = [f"{each.tensor.upper()} is repacked first: {each.why_repacked}" for each in self.repacked]
        if is_emulated(self.gpu.arch, self.config.family, self.config.instr, self.problem.a):
            found.append(f"{self.gpu.arch} only emulates this instruction: ptxas builds it from others")
        if not self.output_aligned:
            output = self.problem.tensor("c")
            found.append(
                f"the output is stored in pieces: its rows are {output.row_bytes} B long and "
                f"{output.stride_bytes} B apart, which are not both multiples of {CHUNK} B"
            )
        if self.scales_each_column:
            found.append(
                f"each column has its own copy of B's scale: up starts at {self.problem.out_n}, inside a block"
            )
        return found

    # Warps and registers

    @cached_property
    def members(self) -> tuple[int, int]:
        """Those that compute one tile, along its rows and columns."""
        return self.family.members(self.config.warps)

    @property
    def member_threads(self) -> int:
        return self.family.member_warps * WARP

    @property
    def team(self) -> int:
        """The members that compute one tile."""
        return self.members[0] * self.members[1]

    @property
    def team_warps(self) -> int:
        return self.team * self.family.member_warps

    @property
    def teams(self) -> int:
        return 2 if self.config.schedule == "pingpong" else 1

    @cached_property
    def consumers(self) -> int:
        return self.teams * self.team

    @cached_property
    def part(self) -> tuple[int, int]:
        """The rows and columns of the tile that one member computes."""
        return self.config.tile[0] // self.members[0], self.config.tile[1] // self.members[1]

    @cached_property
    def output_part(self) -> tuple[int, int]:
        """The rows and columns of the output that they give."""
        return self.part[0] // self.sums_per_output[0], self.part[1] // self.sums_per_output[1]

    @cached_property
    def maxima(self) -> Maxima | None:
        """For an output with block scales."""
        if self.problem.out_scales != "block":
            return None
        (rows, columns), warps = self.output_part, self.family.member_warps
        along_n = max(self.output_part[self.n_axis], 1)
        members, blocks = ceil_div(SCALE_BLOCK, along_n), ceil_div(along_n, SCALE_BLOCK)
        if self.config.swap:
            return Maxima(columns // 4 * blocks, 4, members * warps, 1, members)
        return Maxima(rows // (8 * warps) * blocks, 8, members, self.members[0] * warps, members)

    @property
    def _warp_maxima_bytes(self) -> int:
        return self.maxima.warp_bytes if self.maxima else 0

    @property
    def finishes_as_team(self) -> bool:
        """Whether a member needs the others of its team to finish its part of the output."""
        return bool(self.maxima and self.maxima.members > 1)

    @property
    def block(self) -> tuple[int, int]:
        """The rows and columns that one instruction covers."""
        return self.config.instr[:2]

    @property
    def least_tile(self) -> tuple[int, int]:
        """The rows and columns of a tile in which each member's instruction is issued once."""
        return self.block[0] * self.members[0], self.block[1] * self.members[1]

    @property
    def repeats(self) -> tuple[int, int]:
        """Instructions that cover a member's part, along its rows and columns."""
        return self.part[0] // self.block[0], self.part[1] // self.block[1]

    @property
    def sum_type(self) -> str:
        """The type of promotion's totals and of a split's sums."""
        return "f32" if self.problem.acc == "f16" else self.problem.acc

    def _registers_for(self, dtype: str) -> int:
        return self.part[0] * self.part[1] * TYPES[dtype].size // (4 * self.member_threads)

    @cached_property
    def part_registers(self) -> int:
        """Those that one thread needs for all of its part, in the instruction's type."""
        return self._registers_for(self.problem.acc)

    @property
    def turns(self) -> int:
        """The pieces of a part that take turns with one partial accumulator."""
        return 1

    @property
    def partial_registers(self) -> int:
        """Those of one thread that the instructions write."""
        return self.part_registers * self.partials // self.turns

    @cached_property
    def total_registers(self) -> int:
        """Those of one thread that hold promotion's totals."""
        return 0 if self.config.promote_k is None else self._registers_for(self.sum_type)

    @cached_property
    def accumulator_registers(self) -> int:
        """The most that hold sums at one time. Packed f16 sums are widened before splits are added."""
        in_loop = self.partial_registers + self.total_registers
        return max(in_loop, self._registers_for(self.sum_type)) if self.config.splits_k else in_loop

    @property
    def partials(self) -> int:
        """The accumulators that the instructions write in turn."""
        return 2 if self.config.overlap == "double" else 1

    @property
    def scales_each_column(self) -> bool:
        """Whether up starts inside a block of B's scales, so that any run of its columns may straddle two."""
        problem = self.problem
        return problem.scales == "block" and self.interleaves_halves and problem.out_n % SCALE_BLOCK > 0

    @property
    def scales_in_run(self) -> int:
        """Of B's: a run of sums has the gate's and up's in turn, if they come from B's halves."""
        return 2 if self.interleaves_halves else 1

    @property
    def scale_run(self) -> int:
        """A member's part starts at a multiple of this along N, so no such run straddles two blocks of scales."""
        longest = 1 if self.scales_each_column else SCALE_BLOCK
        return gcd(self.part[self.n_axis], longest * self.scales_in_run)

    # Shared memory

    @property
    def shared_limit(self) -> int:
        return (self.gpu.smem_per_block + SMEM_RESERVED) // self.config.ctas_per_sm - SMEM_RESERVED

    @property
    def shared_bytes(self) -> int:
        return self.table_offset + self.table_bytes

    @property
    def part_bytes(self) -> int:
        """One member's partial sums."""
        return self.part[0] * self.part[1] * TYPES[self.sum_type].size

    @cached_property
    def strip(self) -> Strip:
        """What a warp stores at a time, where TMA does not store the output."""
        # What the epilogue loads for a strip takes registers in proportion to its width.
        # So does gating, which with groups comes here even from the widest wgmma.
        epilogue = self.problem.epilogue
        narrow = epilogue.loads_vectors or bool(epilogue.gating and self.problem.groups)
        return Strip.across(self.output_part[1], self.output_size, narrow=narrow)

    # The workspace

    def slots(self, clusters: int) -> int:
        """A slot holds one member's partial sums. Under stream-K a cluster has a share in at most two units."""
        shares = 2 * clusters if self.config.stream_k else self.most_units
        return shares * self.multicast * self.team if self.uses_workspace else 0

    @property
    def counter_bytes(self) -> int:
        return COUNTER_BYTES if self.uses_workspace else 0

    def workspace_bytes(self, clusters: int) -> int:
        return self.counter_bytes + self.slots(clusters) * self.part_bytes

    # The launch

    @property
    def programmatic(self) -> bool:
        """From Hopper on the kernel sets up while its own repacking launch ends."""
        return self.pdl or (bool(self.repacked) and overlaps_launches(self.gpu.arch))

    @cached_property
    def params(self) -> dict[str, Param]:
        return self.params_on(self.clusters)

    def params_on(self, clusters: int) -> dict[str, Param]:
        """The kernel's parameters by name, in order. Strides are in bytes."""
        problem = self.problem
        params = self._matrix_params()
        if self.uses_workspace:
            params["workspace"] = Param(pointer="workspace")
        params |= {"m": Param(u32=problem.m), "n": Param(u32=problem.n), "k": Param(u32=problem.k)}
        if problem.batch > 1:
            params["batch"] = Param(u32=problem.batch)
        vectors = {name: Param(pointer=cast(Buffer, name)) for name in problem.tensors if name not in params}
        if params["c"].pointer or "addend" in vectors:
            params["c_stride"] = Param(u32=problem.tensor("c").stride_bytes)
        if problem.alpha != 1:
            params["alpha"] = self._factor(problem.alpha)
        if problem.beta:
            params["beta"] = self._factor(problem.beta)
        return params | vectors | {name: Param(u32=value) for name, value in self.schedule(clusters).items()}

    def _factor(self, value: float) -> Param:
        match self.problem.epilogue.work_type:
            case "s32":
                return Param(s32=int(value))
            case "f64":
                return Param(f64=value)
        return Param(f32=value)

    def at(self, m: int) -> "Plan":
        return replace(self, problem=self.problem.at(m))

    @property
    def launch_step(self) -> int:
        """The M after which a launch's counts may change."""
        if self.source("a").why_repacked:
            return 1
        return gcd(self.block_m, SCALE_ROWS) if self.problem.scale_format else self.block_m

    def launch(self, clusters: int | None = None) -> Launch:
        """The kernel strides by its grid, and no cluster waits for another, so any number will do.

        Under launch control there must be one for each unit.
        """
        if self.problem.m_min:
            return launch_over(self.problem, self.launch_step, lambda m: self.at(m).launch(clusters))
        clusters = clusters if clusters and not self.takes_over_work else self.launched_clusters
        return Launch(
            entry=ENTRY,
            arch=self.gpu.arch,
            grid=(clusters * self.cluster_size, 1, 1),
            block=(self.threads, 1, 1),
            cluster=(self.cluster_size, 1, 1),
            shared_bytes=self.shared_bytes,
            problem=self.problem,
            params=tuple(self.params_on(clusters).values()),
            workspace_bytes=self.workspace_bytes(clusters),
            programmatic=self.programmatic,
            repack=repack_launch(self.problem, self.repacked, self.gpu) if self.repacked else None,
            counter_bytes=self.counter_bytes,
            packing=PACKING if self.problem.weights else None,
        )


def bare_plan(
    problem: Problem, gpu: Gpu, family: str, instr: Shape, copy_bytes: Literal[16, 8, 4] = 16
) -> Plan:
    """For what follows from the instruction and the loads alone."""
    return Plan(problem, Config(family, instr, instr, (1, 1), 0, None, 2, copy_bytes=copy_bytes), gpu)
