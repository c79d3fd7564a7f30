"""The TMA pipeline: a producer fills a ring of stages under mbarriers, and TMA stores an aligned output."""

from functools import cached_property

from mmatune.arithmetic import round_up
from mmatune.isa.smem import SWIZZLE_ALIGNMENT, TMA_ALIGNMENT, OperandTile
from mmatune.launch import Packed, Param, Tensor, TensorMap
from mmatune.plan.base import Plan
from mmatune.plan.sources import Input
from mmatune.plan.staging import Staging, slab_bytes, stage_output

BARRIER_BYTES = 8


class TmaPlan(Plan):
    ring_holds_output = False

    # The operands

    def _reads(self, tensor: Input) -> tuple[bool, int]:
        return self.input_bits == 16, TMA_ALIGNMENT

    def _operand(self, tensor: Input, rows: int, senders: int) -> OperandTile:
        k_major = self.source(tensor).k_major
        return OperandTile(rows, self.config.tile[2], self.input_size, self.config.swizzle, k_major, senders)

    @cached_property
    def a(self) -> OperandTile:
        return self._operand(
            self.tensors[0], self.config.a_rows or self.config.tile[0], self.config.cluster[1]
        )

    @cached_property
    def b(self) -> OperandTile:
        return self._operand(self.tensors[1], self.config.tile[1], self.config.cluster[0])

    # Shared memory: the consumers' output buffers, the ring, a cluster's partial sums, then the barriers

    @property
    def loaded_bytes(self) -> int:
        """What arrives in a stage, from this CTA and from its peers."""
        return self.a.nbytes + self.b.nbytes

    @cached_property
    def stage_bytes(self) -> int:
        """The instruction reads all its rows even of a shrunken A. The junk past it must be in the same stage."""
        overrun = (self.band_rows[0] - self.config.a_rows) * self.a.width if self.config.a_rows else 0
        return self.a.nbytes + max(self.b.nbytes, overrun)

    @property
    def partials_bytes(self) -> int:
        return self.consumers * self.part_bytes if self.cluster_splits > 1 else 0

    @property
    def pingpong_barriers(self) -> int:
        return self.teams if self.teams > 1 else 0

    @property
    def _other_barriers(self) -> int:
        """Beside the ring's. A consumer that reduces in a cluster has two."""
        return self.pingpong_barriers + (2 * self.consumers if self.cluster_splits > 1 else 0)

    @property
    def _least_staging_bytes(self) -> int:
        if self.output_aligned:
            return self.consumers * slab_bytes(self.part[1], self.output_size)
        # A transposed output goes out from the registers, and any other through a strip for each warp.
        strips = 0 if self.config.swap else self.consumers * self.family.member_warps
        return round_up(strips * self.strip.nbytes, SWIZZLE_ALIGNMENT)

    def least_shared_bytes(self, stages: int) -> int:
        """With only one slab of output for each consumer."""
        barriers = (2 * stages + self._other_barriers) * BARRIER_BYTES
        return self._least_staging_bytes + stages * self.stage_bytes + self.partials_bytes + barriers

    @cached_property
    def most_stages(self) -> int:
        return (self.shared_limit - self.least_shared_bytes(0)) // (self.stage_bytes + 2 * BARRIER_BYTES)

    @cached_property
    def staging(self) -> Staging:
        """An output that TMA stores takes what the rest leaves."""
        spare = max(self.shared_limit - self.least_shared_bytes(self.config.stages), 0)
        room = 1 + spare // max(self._least_staging_bytes, 1)
        return stage_output(self.part, self.output_size, self.config.swap, room)

    @property
    def ring_offset(self) -> int:
        return self.consumers * self.staging.nbytes if self.output_aligned else self._least_staging_bytes

    @property
    def partials_offset(self) -> int:
        return self.ring_offset + self.config.stages * self.stage_bytes

    @property
    def barriers_offset(self) -> int:
        return self.partials_offset + self.partials_bytes

    @property
    def shared_bytes(self) -> int:
        return self.barriers_offset + (2 * self.config.stages + self._other_barriers) * BARRIER_BYTES

    # The launch

    def _matrix_params(self) -> dict[str, Param]:
        params: dict[str, Param] = {}
        for tensor, operand in sorted(zip(self.tensors, (self.a, self.b), strict=True)):
            held = self.source(tensor)
            shape = held.outer, held.inner
            params[tensor] = self._map(held.buffer, shape, held.stride_bytes, operand.box, operand.swizzle)
        if not self.output_aligned:
            return params | {"c": Param(pointer="c")}
        output = self.problem.tensor("c").stored_shape, self.problem.tensor("c").stride_bytes
        return params | {
            slab.map: self._map("c", *output, slab.box, slab.swizzle) for slab in self.staging.slabs
        }

    def _map(
        self, tensor: Tensor | Packed, shape: tuple[int, int], stride: int, box: tuple[int, int], swizzle: int
    ) -> Param:
        """A batch is a third dimension, so that a ragged tile meets zeros and not the next product."""
        (outer, inner), rank = shape, 2 + (self.problem.batch > 1)
        dims, strides = (inner, outer, self.problem.batch), (stride, outer * stride)
        layout = dims[:rank], strides[: rank - 1], (*box, 1)[:rank]
        return Param(tensor_map=TensorMap(tensor, *layout, swizzle))  # type: ignore[arg-type]
