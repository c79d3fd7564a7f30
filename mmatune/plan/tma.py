"""The TMA pipeline: a producer fills a ring of stages under mbarriers, and TMA stores an aligned output."""

from math import gcd
from typing import Literal

from msgspec.structs import replace

from mmatune.arithmetic import ceil_div, round_up
from mmatune.isa.smem import SWIZZLE_ALIGNMENT, TMA_ALIGNMENT, OperandTile
from mmatune.launch import Mapped, Param, TensorMap
from mmatune.plan.base import Plan
from mmatune.plan.cached import cached_property
from mmatune.plan.microscales import StagedAtoms
from mmatune.plan.pieces import PIECE_ROWS, VECTOR_COLUMNS, Gathered, Pieces
from mmatune.plan.scales import StagedScales
from mmatune.plan.sources import Input
from mmatune.plan.staging import Staging, slab_bytes, stage_output
from mmatune.problem import SCALE_BLOCK
from mmatune.problem.microscales import ATOM_ROWS

BARRIER_BYTES = 8
GATHER_WARPS = 2
_WIDEST_SWIZZLE = 128


class TmaPlan(Plan):
    ring_holds_output = False
    load_space = "shared::cluster"  # the state space of a load's destination
    shares_ring = True  # whether f32 block scales, and an addend, come with the operands

    # The operands

    @property
    def instruction_ctas(self) -> int:
        """The CTAs that issue one instruction together, neighbours along the rows."""
        return 1

    @property
    def widths(self) -> tuple[int, int]:
        """The rows of A and of B that an instruction reads from one CTA."""
        return self.config.instr[0] // self.instruction_ctas, self.config.instr[1] // self.instruction_ctas

    @property
    def partners(self) -> int:
        """A CTA exchanges data with those in its row and those in its column, itself included."""
        return sum(self.config.cluster) - 1

    @property
    def stage_readers(self) -> int:
        """The arrivals that hand a stage back."""
        return self.team_warps * self.partners

    def _reads(self, tensor: Input) -> tuple[bool, int]:
        return self.input_bits == 16, TMA_ALIGNMENT

    def _operand(self, tensor: Input, rows: int, senders: int) -> OperandTile:
        """Quantised weights are rows of bytes, under the widest swizzle that those allow. So is e2m1."""
        if self.problem.tensor(tensor).packed:
            return OperandTile(rows, self.code_bytes, 1, gcd(self.code_bytes, _WIDEST_SWIZZLE), True, senders)
        k_major, depth = self.source(tensor).k_major, self.config.tile[2] * min(self.input_bits, 8) // 8
        return OperandTile(rows, depth, self.input_size, self.config.swizzle, k_major, senders)

    @cached_property
    def a(self) -> OperandTile:
        return self._operand(
            self.tensors[0], self.config.a_rows or self.config.tile[0], self.config.cluster[1]
        )

    @cached_property
    def b(self) -> OperandTile:
        ctas = self.instruction_ctas
        return self._operand(
            self.tensors[1], self.config.tile[1] // ctas, ceil_div(self.config.cluster[0], ctas)
        )

    @cached_property
    def microscales(self) -> tuple[StagedAtoms, ...]:
        """Those of the instruction's A and B, which follow the operands in a stage."""
        if not (scale_format := self.problem.scale_format):
            return ()
        atoms, offset = (
            ceil_div(self.config.tile[2], scale_format.atom_k),
            self.a.nbytes + self.b.nbytes,
        )
        names: tuple[Mapped, Mapped] = ("scale_b", "scale_a") if self.config.swap else ("scale_a", "scale_b")
        down, across = self.config.tile[:2]
        is_tiled = self.problem.scale_layout == "tiled"
        by_tma = [
            is_tiled and side % ATOM_ROWS == 0 and not (name == "scale_b" and self.interleaves_halves)
            for name, side in zip(names, self.config.tile, strict=False)
        ]
        first = StagedAtoms(names[0], down, atoms, offset, by_tma[0])
        return first, StagedAtoms(names[1], across, atoms, offset + first.nbytes, by_tma[1])

    @property
    def copies_scales(self) -> bool:
        """Whether a warp of the producer's brings scales of any kind by cp.async."""
        return bool(self.scales or self.weight_scales) or not all(each.by_tma for each in self.microscales)

    @property
    def slow_paths(self) -> list[str]:
        copied = [
            f"a warp copies {each.name} four at a time: a tile's do not lie in whole atoms"
            for each in self.microscales
            if not each.by_tma
        ]
        return copied + super().slow_paths

    @property
    def mapped(self) -> dict[Input, OperandTile]:
        """The operands that TMA loads. A gathered A is copied by cp.async."""
        both = zip(self.tensors, (self.a, self.b), strict=True)
        return {tensor: operand for tensor, operand in both if tensor == "b" or not self.problem.gather}

    @property
    def copying_warps(self) -> int:
        """Those of the producer's that fill a stage by cp.async: with scales, and with gathered rows."""
        return self.copies_scales + (GATHER_WARPS if self.problem.gather else 0)

    # Shared memory: the consumers' output buffers, the ring, any maxima, the stages' headers, then the other barriers

    @property
    def loaded_bytes(self) -> int:
        """What arrives in a stage by TMA, from this CTA and from its peers."""
        return sum(each.nbytes for each in self.mapped.values()) + sum(
            each.nbytes for each in self.microscales if each.by_tma
        )

    @cached_property
    def stage_bytes(self) -> int:
        """The instruction reads all its rows even of a shrunken A. The junk past it must be in the same stage."""
        if self.microscales:
            return round_up(self.microscales[1].offset + self.microscales[1].nbytes, SWIZZLE_ALIGNMENT)
        overrun = (self.band_rows[0] - self.config.a_rows) * self.a.width if self.config.a_rows else 0
        return self.a.nbytes + max(self.b.nbytes, overrun)

    @cached_property
    def scales(self) -> StagedScales | None:
        if self.problem.scales != "block" or not self.shares_ring:
            return None
        tile, (along_m, along_n) = self.config.tile, (1, 0) if self.config.swap else (0, 1)
        depth, run = gcd(tile[2], SCALE_BLOCK), self.scale_run
        runs = self.part[along_n] // run * self.scales_in_run
        return StagedScales(
            tile[2] // depth, depth, tile[along_m], self.members[along_n], runs, run, self.scales_in_run
        )

    @cached_property
    def pieces(self) -> Pieces:
        rows = self.config.a_rows or self.config.tile[0]
        if self.maxima:
            return Gathered(self.part[1], rows // PIECE_ROWS, self.members[1], self.cluster_splits)
        least = VECTOR_COLUMNS * self.sums_per_output[1]
        return Pieces.of(rows, self.config.tile[1], self.part[1], self.cluster_splits, self.team_warps, least)

    @property
    def partials_bytes(self) -> int:
        """The splits of a cluster send their sums into each other's drained rings."""
        return self.pieces.nbytes if self.cluster_splits > 1 else 0

    @property
    def pingpong_barriers(self) -> int:
        return self.teams if self.teams > 1 else 0

    @property
    def _other_barriers(self) -> int:
        """Beside the ring's. A reduction in a cluster has two for each team, and one for the producer."""
        return self.pingpong_barriers + (2 * self.teams + 1 if self.cluster_splits > 1 else 0)

    @property
    def stores_from_registers(self) -> bool:
        """So do the pieces of a cluster's reduction, and a transposed output that is gated, fp8 or not for TMA."""
        config = self.config
        if config.store_from == "registers" or self.cluster_splits > 1:
            return True
        return config.swap and (
            not self._tma_can_store or self.output_size == 1 or self.sums_per_output[0] > 1
        )

    @property
    def _tma_can_store(self) -> bool:
        """It stops at the end of a matrix, but not at that of a group."""
        return self.output_aligned and not self.problem.groups

    @property
    def stores_by_tma(self) -> bool:
        return self._tma_can_store and not self.stores_from_registers

    @property
    def _slab_bytes(self) -> int:
        columns = self.output_part[1]
        return slab_bytes(
            self.band_rows[0], min(columns, self.config.epilogue_n or columns), self.output_size
        )

    @cached_property
    def _least_staging_bytes(self) -> int:
        if self.stores_by_tma:
            return round_up(self.consumers * self._slab_bytes, SWIZZLE_ALIGNMENT)
        strips = 0 if self.stores_from_registers else self.consumers * self.family.member_warps
        return round_up(strips * self.strip.nbytes, SWIZZLE_ALIGNMENT)

    @property
    def header_bytes(self) -> int:
        """A stage's two barriers and its scales."""
        scales = self.scales or self.weight_scales
        return 2 * BARRIER_BYTES + (scales.nbytes if scales else 0)

    def _ring_bytes(self, stages: int) -> int:
        return max(stages * self.stage_bytes, self.partials_bytes)

    @property
    def _maxima_bytes(self) -> int:
        return self.teams * self.team_warps * self._warp_maxima_bytes

    @property
    def _fixed_bytes(self) -> int:
        barriers = self._other_barriers * BARRIER_BYTES
        return self._least_staging_bytes + self._maxima_bytes + barriers + self.table_bytes

    def least_shared_bytes(self, stages: int) -> int:
        """With only one slab of output for each consumer."""
        return self._fixed_bytes + self._ring_bytes(stages) + stages * self.header_bytes

    @cached_property
    def most_stages(self) -> int:
        room, beside = self.shared_limit - self._fixed_bytes, self.header_bytes
        return min(room // (self.stage_bytes + beside), (room - self.partials_bytes) // beside)

    @cached_property
    def staging(self) -> Staging:
        """An output that TMA stores takes what the rest leaves."""
        spare = max(self.shared_limit - self.least_shared_bytes(self.config.stages), 0)
        room = 1 + spare // max(self._least_staging_bytes, 1)
        part = self.part[0], self.output_part[1]
        return stage_output(
            part, self.band_rows[0], self.output_size, self.config.swap, room, self.config.epilogue_n
        )

    @property
    def addend_slabs(self) -> int:
        """Those of each member that one stage holds."""
        return self.stage_bytes // (self.team * self._slab_bytes)

    @property
    def stages_at_end(self) -> int:
        """That a consumer still holds when it has issued a tile's last product."""
        raise NotImplementedError

    @cached_property
    def addend_stages(self) -> int:
        """They follow the tile's last step of K, so they are loaded under its main loop."""
        is_wanted = self.problem.beta and self.shares_ring
        if not (is_wanted and self.output_aligned and self.cluster_splits == 1 and self.addend_slabs):
            return 0
        needed = ceil_div(len(self.staging.slabs), self.addend_slabs)
        fits = needed + self.stages_at_end <= self.config.stages and self.stage_bytes % SWIZZLE_ALIGNMENT == 0
        return needed if fits else 0

    @property
    def ring_offset(self) -> int:
        if not self.stores_by_tma:
            return self._least_staging_bytes
        return round_up(self.consumers * self.staging.nbytes, SWIZZLE_ALIGNMENT)

    @property
    def maxima_place(self) -> tuple[int, int]:
        return self.ring_offset + self._ring_bytes(self.config.stages), self._warp_maxima_bytes

    @property
    def headers_offset(self) -> int:
        return self.maxima_place[0] + self._maxima_bytes

    @property
    def table_offset(self) -> int:
        return (
            self.headers_offset
            + self.config.stages * self.header_bytes
            + self._other_barriers * BARRIER_BYTES
        )

    # The launch

    def _matrix_params(self) -> dict[str, Param]:
        params: dict[str, Param] = {}
        if self.problem.gather:
            held = self.source("a")
            params = {"a": Param(pointer=held.buffer), "a_stride": Param(u32=held.stride_bytes)}
        for tensor, operand in sorted(self.mapped.items()):
            held = self.source(tensor)
            shape = held.outer, held.inner * held.bits // (8 * operand.size)
            spec = self._map(held.buffer, shape, held.stride_bytes, operand.box, operand.swizzle)
            if tensor == "b" and self.interleaves_halves:
                spec = _in_halves(spec)
            params[tensor] = Param(tensor_map=replace(spec, l2_promotion=self.config.l2_promotion))
        params |= {
            each.name: Param(tensor_map=each.map(self.problem.tensor(each.name)))
            for each in self.microscales
            if each.by_tma
        }
        params |= self.slab_maps("c") if self.stores_by_tma else {"c": Param(pointer="c")}
        return params | (self.slab_maps("addend") if self.addend_stages else {})

    def slab_maps(self, tensor: Literal["c", "addend"]) -> dict[str, Param]:
        layout = self.problem.tensor("c").stored_shape, self.problem.tensor("c").stride_bytes
        return {
            slab.map(tensor): Param(tensor_map=self._map(tensor, *layout, slab.box, slab.swizzle))
            for slab in self.staging.slabs
        }

    def _map(
        self, tensor: Mapped, shape: tuple[int, int], stride: int, box: tuple[int, int], swizzle: int
    ) -> TensorMap:
        """A batch, or B's groups, are a third dimension, so that a ragged tile meets zeros and not the next matrix."""
        groups = self.problem.groups if tensor.removeprefix("packed_") == "b" else None
        (outer, inner), rank = shape, 3 if groups or self.problem.batch > 1 else 2
        dims, strides = (inner, outer, groups or self.problem.batch), (stride, outer * stride)
        layout = dims[:rank], strides[: rank - 1], (*box, 1)[:rank]
        return TensorMap(tensor, *layout, swizzle)  # type: ignore[arg-type]


def _in_halves(spec: TensorMap) -> TensorMap:
    """With a dimension for the half, inside that of the rows: a box then takes a row from each half in turn."""
    (inner, rows, *batch), (width, height, *one), stride = spec.dims, spec.box, spec.stride_bytes[0]
    return replace(
        spec,
        dims=(inner, 2, rows // 2, *batch),
        stride_bytes=(rows // 2 * stride, *spec.stride_bytes),
        box=(width, 2, height // 2, *one),
    )
