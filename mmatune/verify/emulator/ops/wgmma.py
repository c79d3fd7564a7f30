"""wgmma, and the rules for the registers of an unfinished one.

The result is computed at once. What stays pending is the claim on the registers and on shared
memory. A wgmma belongs to the whole warpgroup, so one thread's wait speaks for all four warps;
CUTLASS relies on that when it frees a stage with one arrival.
"""

from dataclasses import dataclass

import numpy as np

from mmatune.verify.emulator.findings import KernelFaultError
from mmatune.verify.emulator.lanes import LANE, WARP, Lanes
from mmatune.verify.emulator.machine import MAX_GROUPS, Warpgroup, Wgmma
from mmatune.verify.emulator.ops.layouts import CHUNK, descriptor_chunks, fragment, reserved_bits
from mmatune.verify.emulator.ops.products import ELEMENT_BITS, Matrix, Product, elements
from mmatune.verify.emulator.ops.tensor_core import Fragment, run_length, take_shape
from mmatune.verify.emulator.ptx.decoder import Decoder, full_warpgroup, handles
from mmatune.verify.emulator.ptx.operands import Source
from mmatune.verify.emulator.ptx.program import Operation, Step
from mmatune.verify.emulator.storage.memory import Array
from mmatune.verify.emulator.sync.clocks import Plane
from mmatune.verify.emulator.sync.shadow import Access

_ROWS_PER_WARP = 16


def touch_registers(warpgroup: Warpgroup, operation: Operation) -> None:
    """An ordinary instruction is about to use registers that some wgmma uses too."""
    state = warpgroup.wgmmas
    state.touched.update(dict.fromkeys(operation.touches, operation))
    if clash := operation.touches & state.busy:
        owner = next(wgmma for wgmma in state.pending() if not clash.isdisjoint(wgmma.registers))
        _warn_busy(warpgroup, operation.opcode, owner, min(clash & owner.registers))
        state.busy -= owner.registers  # ptxas would wait here, so later uses are no news


def _warn_busy(warpgroup: Warpgroup, user: str, owner: Wgmma, register: int) -> None:
    warpgroup.device.warn(
        "wgmma-registers",
        f"{user} touches {warpgroup.device.program.names[register]} before a wgmma.wait_group covers the "
        f"wgmma at line {owner.line}; ptxas repairs this by waiting",
    )


def _claim_registers(warpgroup: Warpgroup, new: Wgmma) -> None:
    state, names = warpgroup.wgmmas, warpgroup.device.program.names
    if not state.fenced:
        raise KernelFaultError("wgmma-fence", "the warpgroup's first wgmma needs a wgmma.fence before it")
    if stale := state.touched.keys() & new.registers:
        # A compiler may put its copies, or the making of A, below a fence that the source has after them.
        computed = [
            r for r in stale if r in new.accumulators and not state.touched[r].opcode.startswith("mov")
        ]
        register = min(computed or stale)
        operation = state.touched[register]
        message = f"{names[register]} was touched at line {operation.line}, and no wgmma.fence has followed"
        if computed or not state.fence_is_fresh:
            raise KernelFaultError("wgmma-fence", message)
        warpgroup.device.warn("wgmma-registers", f"{message}; ptxas repairs this by moving the fence")
    for old in {(w.shape, w.accumulators, w.registers): w for w in state.pending()}.values():
        if (old.shape, old.accumulators) != (new.shape, new.accumulators):
            written = (old.registers & {*new.accumulators}) | (new.registers & {*old.accumulators})
            if clash := written & state.busy:
                _warn_busy(warpgroup, "this wgmma", old, min(clash))
    state.groups[-1].append(new)
    state.busy |= new.registers


def _uniform(source: Source, warpgroup: Warpgroup, lanes: Lanes, role: str) -> int:
    values = source.of(warpgroup, lanes, role)
    if (values != values[0]).any():
        raise KernelFaultError("divergence", f"the {role} {source.name} differs within the warpgroup")
    return int(values[0])


@dataclass(frozen=True)
class _SharedOperand:
    descriptor: Source
    dtype: str
    rows: int
    mn_major: bool

    def read(self, warpgroup: Warpgroup, lanes: Lanes, events: Array, *, by_warp: bool) -> Matrix:
        """With `by_warp`, each warp reads its own rows. Otherwise every warp reads them all."""
        descriptor = _uniform(self.descriptor, warpgroup, lanes, "descriptor")
        if reserved_bits(descriptor):
            raise KernelFaultError("descriptor", f"the descriptor {descriptor:#018x} has reserved bits set")
        chunks, readers = descriptor_chunks(descriptor, self.rows, self.mn_major), LANE[::WARP]
        if by_warp:
            readers = np.tile(readers.repeat(2), 16) if self.mn_major else readers.repeat(2 * _ROWS_PER_WARP)
        access = Access(
            warpgroup.clocks, readers, events, "wgmma's read", async_proxy=True, jointly=not by_warp
        )
        data, junk = warpgroup.cta.shared.read(access, chunks.reshape(-1), CHUNK)
        junk = None if junk is None else junk.reshape(len(chunks), -1)
        found = elements(data.reshape(len(chunks), -1), junk, self.dtype)
        return found.rearranged(np.transpose) if self.mn_major else found


def _reshaped(matrix: Matrix, sign: int = 1) -> Matrix:
    """The four warps' rows as one matrix."""
    junk = None if matrix.junk is None else matrix.junk.reshape(64, -1)
    return Matrix(matrix.values.reshape(64, -1) * sign, junk)


@handles("wgmma.mma_async")
def multiply(d: Decoder) -> Step:
    d.needs("sm_90a")
    if d.flag("sp"):
        raise d.error("the emulator has no sparse instructions")
    d.aligned(full_warpgroup)
    (m, n, k), (acc, a, b) = take_shape(d), (d.choice(*ELEMENT_BITS) for _ in range(3))
    has_width = n in range(8, 257, 8) and not (acc == "s32" and n > 32 and n % 16)
    if m != 64 or k * ELEMENT_BITS[a] != 256 or not has_width:
        raise d.error(f"there is no such shape for .{a}")
    product = Product.decoded(d, "wgmma", k, a, b, acc)
    result = Fragment(acc, (_ROWS_PER_WARP, n), fragment(_ROWS_PER_WARP, n, 2))
    left = Fragment(a, (_ROWS_PER_WARP, k), fragment(_ROWS_PER_WARP, k, run_length(a)))

    d.operands[:1] *= 2  # D is both read and written
    destinations, accumulators = result.destinations(d), result.sources(d)
    a_registers = left.sources(d) if d.next_is("{") else None
    registers = frozenset(d.registers)
    a_descriptor, b_descriptor = None if a_registers else d.source("b64"), d.source("b64")
    keeps_d = d.source("pred")
    sign = 1 if acc == "s32" else d.immediate((1, -1)) * d.immediate((1, -1))
    a_mn_major = ELEMENT_BITS[a] == 16 and not a_registers and bool(d.immediate((0, 1)))
    right = _SharedOperand(b_descriptor, b, n, ELEMENT_BITS[b] == 16 and bool(d.immediate((0, 1))))
    shared_left = _SharedOperand(a_descriptor, a, m, a_mn_major) if a_descriptor else None
    slots, line = tuple(source.slot for source in accumulators), d.instruction.line
    d.program.wgmma_registers |= registers
    d.registers -= registers

    def step(warpgroup: Warpgroup, lanes: Lanes) -> None:
        clocks = warpgroup.clocks
        clocks.sync_warps(lanes)
        tick = warpgroup.device.timeline.tick()
        _claim_registers(warpgroup, Wgmma(line, tick, f"n{n}k{k}", slots, registers))
        events = clocks.agents.event(clocks.agent(Plane.WGMMA, LANE[:1]), tick)
        if shared_left:
            x = shared_left.read(warpgroup, lanes, events, by_warp=True)
        else:
            x = left.read(warpgroup, lanes, a_registers or ())
        y, old = right.read(warpgroup, lanes, events, by_warp=False), Matrix(np.zeros((m, n)), None)
        if _uniform(keeps_d, warpgroup, lanes, "scale-d"):
            old = _reshaped(result.read(warpgroup, lanes, accumulators))
        result.write(warpgroup, lanes, destinations, product(warpgroup, _reshaped(x, sign), y, old))

    return step


@handles("wgmma.fence")
def fence(d: Decoder) -> Step:
    d.needs("sm_90a")
    d.aligned(full_warpgroup)

    def step(warpgroup: Warpgroup, lanes: Lanes) -> None:
        warpgroup.wgmmas.touched.clear()
        warpgroup.wgmmas.fenced = warpgroup.wgmmas.fence_is_fresh = True

    return step


@handles("wgmma.commit_group")
def commit_group(d: Decoder) -> Step:
    d.needs("sm_90a")
    d.aligned(full_warpgroup)
    return lambda warpgroup, lanes: warpgroup.wgmmas.groups.append([])


@handles("wgmma.wait_group")
def wait_group(d: Decoder) -> Step:
    d.needs("sm_90a")
    d.aligned(full_warpgroup)
    kept = d.immediate(range(MAX_GROUPS + 1)) + 1

    def step(warpgroup: Warpgroup, lanes: Lanes) -> None:
        state, clocks = warpgroup.wgmmas, warpgroup.clocks
        finished = [wgmma.tick for group in state.groups[:-kept] for wgmma in group]
        del state.groups[:-kept]
        state.fence_is_fresh &= not finished
        state.busy &= set[int]().union(*{wgmma.registers for wgmma in state.pending()})
        clocks.sync_warps(lanes)
        if finished:
            clock = clocks.agents.blank()
            clock[clocks.agent(Plane.WGMMA, LANE[:1])] = clock[clocks.thread] = finished[-1]
            clock[clocks.agent(Plane.LOADED, LANE)] = finished[-1]
            clocks.acquire(lanes, clock)

    return step
