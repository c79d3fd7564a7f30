"""ldmatrix, stmatrix and movmatrix."""

import numpy as np

from mmatune.verify.emulator.lanes import WARP, WIDTH, Lanes, lanes_of
from mmatune.verify.emulator.machine import Warpgroup
from mmatune.verify.emulator.ptx.decoder import Decoder, full_warps, handles
from mmatune.verify.emulator.ptx.operands import elementwise, moves_bits, read_bytes, unsigned, write_bytes
from mmatune.verify.emulator.ptx.program import Step
from mmatune.verify.emulator.storage import spaces
from mmatune.verify.emulator.storage.memory import Array
from mmatune.verify.emulator.sync.clocks import Plane


def _form(d: Decoder) -> tuple[int, bool, str]:
    d.aligned(full_warps)
    d.choice("m8n8")
    d.choice("b16")
    return int(d.choice("x1", "x2", "x4")[1]), d.flag("trans"), d.space("shared")


def _addressers(lanes: Lanes, count: int) -> Lanes:
    """Lane 8i + r of each warp gives the address of row r of matrix i."""
    return lanes_of(lanes.bits & sum((2 ** (8 * count) - 1) << first for first in range(0, WIDTH, WARP)))


def _rows_to_lanes(rows: Array, count: int, transposed: bool) -> Array:
    matrices = rows.view(np.uint16).reshape(-1, count, 8, 8)
    pairs = (matrices.swapaxes(2, 3) if transposed else matrices).reshape(-1, count, WARP, 2)
    return pairs.swapaxes(1, 2).reshape(-1, 2 * count).view(np.uint8)


def _lanes_to_rows(registers: Array, count: int, transposed: bool) -> Array:
    matrices = registers.view(np.uint16).reshape(-1, WARP, count, 2).swapaxes(1, 2).reshape(-1, 8, 8)
    rows = np.ascontiguousarray(matrices.swapaxes(1, 2) if transposed else matrices)
    return rows.reshape(-1, 8).view(np.uint8)


@handles("ldmatrix")
def load_matrices(d: Decoder) -> Step:
    count, transposed, space = _form(d)
    destinations, address = d.destination_vector("b32", count), d.address(space)

    def step(warpgroup: Warpgroup, lanes: Lanes) -> None:
        givers = _addressers(lanes, count)
        warpgroup.clocks.sync_warps(lanes)
        access = warpgroup.access(givers.index, Plane.EXECUTED, "ldmatrix")
        data, junk = spaces.load(warpgroup, access, space, address.of(warpgroup, givers), 16)
        warpgroup.clocks.sync_warps(lanes)
        junk = None if junk is None else _rows_to_lanes(junk, count, transposed)
        registers = _rows_to_lanes(data, count, transposed)
        write_bytes(warpgroup, lanes, destinations, unsigned(32), registers, junk)

    return step


@handles("stmatrix")
def store_matrices(d: Decoder) -> Step:
    d.needs("sm_90")
    count, transposed, space = _form(d)
    address, sources = d.address(space), d.source_vector("b32", count)

    def step(warpgroup: Warpgroup, lanes: Lanes) -> None:
        givers, (data, junk) = _addressers(lanes, count), read_bytes(warpgroup, sources, lanes.index)
        junk = None if junk is None else _lanes_to_rows(junk, count, transposed)
        rows = _lanes_to_rows(data, count, transposed)
        warpgroup.clocks.sync_warps(lanes)
        access = warpgroup.access(givers.index, Plane.STORED, "stmatrix")
        spaces.store(warpgroup, access, space, address.of(warpgroup, givers), rows, junk)
        warpgroup.clocks.sync_warps(lanes)

    return step


@handles("movmatrix")
def transpose_matrix(d: Decoder) -> Step:
    d.aligned(full_warps)
    for word in ("m8n8", "trans", "b16"):
        d.choice(word)

    def compute(a: Array) -> Array:
        return a.view(np.uint16).reshape(-1, 8, 8).swapaxes(1, 2).reshape(-1).view(np.uint32)

    return elementwise(d.destination("b32"), d.sources("b32"), compute, moves_bits(compute, 1))
