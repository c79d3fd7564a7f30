"""Decoded operands: how a step reads and writes registers.

Registers hold unsigned integers of their declared width, or booleans. Beside each is its junk: the
bits that were never initialised, in the same type, or None if there are none.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmatune.verify.emulator.findings import KernelFaultError
from mmatune.verify.emulator.lanes import WIDTH, Lanes, bits_of, lanes_of
from mmatune.verify.emulator.machine import Warpgroup
from mmatune.verify.emulator.ptx.program import Operation, Step
from mmatune.verify.emulator.ptx.syntax import TYPE_BITS
from mmatune.verify.emulator.storage.memory import Array
from mmatune.verify.emulator.storage.regions import Loaded, or_none

Dtype = np.dtype[Any]
JunkRule = Callable[[list[Array], list[Array]], Array]


def unsigned(bits: int) -> Dtype:
    return np.dtype(np.bool_ if bits == 1 else f"u{bits // 8}")


def numpy_type(name: str) -> Dtype:
    """How a step sees a PTX type. Floats narrower than f32, and packed types, stay as bits."""
    bits = TYPE_BITS[name]
    if name in ("f32", "f64") or (name[0] == "s" and "x" not in name):
        return np.dtype(f"{name[0].replace('s', 'i')}{bits // 8}")
    return unsigned(bits)


def all_junk(where: Array, dtype: Dtype) -> Array:
    """Every bit set, in the lanes of `where`."""
    return where if dtype == np.bool_ else -where.astype(dtype)


class Source:
    """A register or constant, read as one type. The low part of a wider register will do."""

    __slots__ = ("_cast", "bits", "name", "slot")

    def __init__(self, slot: int, name: str, stored: Dtype, wanted: Dtype, negated: bool = False) -> None:
        self.slot, self.name = slot, name
        self.bits = bits = wanted if wanted == np.bool_ else unsigned(wanted.itemsize * 8)
        self._cast: Callable[[Array], Array] | None = None
        if negated:
            self._cast = np.logical_not
        elif stored != bits:
            self._cast = lambda raw: raw.astype(bits).view(wanted)
        elif stored != wanted:
            self._cast = lambda raw: raw.view(wanted)

    def value(self, warpgroup: Warpgroup) -> Array:
        raw = warpgroup.values[self.slot]
        return raw if self._cast is None else self._cast(raw)

    def junk(self, warpgroup: Warpgroup) -> Array:
        junk = warpgroup.junk[self.slot]
        return np.zeros(WIDTH, self.bits) if junk is None else junk.astype(self.bits, copy=False)

    def of(self, warpgroup: Warpgroup, lanes: Lanes, role: str = "operand") -> Array:
        """The values in `lanes`, for a use that junk must not reach."""
        if warpgroup.junk[self.slot] is not None and self.junk(warpgroup)[lanes.index].any():
            raise KernelFaultError("uninitialised", f"the {role} {self.name} is uninitialised")
        return np.asarray(self.value(warpgroup)[lanes.index])


@dataclass(frozen=True, slots=True)
class Destination:
    """A register. A narrower result is extended as its sign says."""

    slot: int
    stored: Dtype

    def write(self, warpgroup: Warpgroup, lanes: Lanes, value: Array, junk: Array | None = None) -> None:
        """`value` and `junk` have an entry for every lane of the warpgroup."""
        stored, slot = self.stored, self.slot
        if value.dtype != stored:
            if value.itemsize == stored.itemsize:
                value = value.view(stored)
            else:
                kind = f"{'i' if value.dtype.kind == 'i' else 'u'}{value.itemsize}"
                value = value.view(kind).astype(stored)
                junk = None if junk is None else junk.view(kind).astype(stored)
        if lanes.bits != warpgroup.live:
            value = np.where(lanes.mask, value, warpgroup.values[slot])
            old, clean = warpgroup.junk[slot], stored.type(0)
            if old is not None or junk is not None:
                junk = np.where(lanes.mask, clean if junk is None else junk, clean if old is None else old)
        warpgroup.values[slot] = value
        warpgroup.junk[slot] = None if junk is None else or_none(junk)


def guarded(warpgroup: Warpgroup, operation: Operation, lanes: Lanes) -> Lanes:
    """Those of `lanes` that pass the operation's guard."""
    if operation.guard is None:
        return lanes
    junk = warpgroup.junk[operation.guard]
    if junk is not None and bits_of(junk) & lanes.bits:
        name = warpgroup.device.program.names[operation.guard]
        raise KernelFaultError("uninitialised", f"the guard {name} of {operation.opcode} is uninitialised")
    passing = bits_of(warpgroup.values[operation.guard])
    return lanes_of(lanes.bits & (~passing if operation.guard_negated else passing))


def spread(lanes: Lanes, rows: Array) -> Array:
    if len(rows) == WIDTH:
        return rows
    full = np.zeros((WIDTH, *rows.shape[1:]), rows.dtype)
    full[lanes.index] = rows
    return full


@dataclass(frozen=True, slots=True)
class Address:
    space: str
    base: Source
    offset: int

    def of(self, warpgroup: Warpgroup, lanes: Lanes) -> Array:
        addresses = self.base.of(warpgroup, lanes, "address").astype(np.int64) + self.offset
        return addresses if self.space in ("global", "generic") else addresses & 0xFFFF_FFFF


def read_bytes(warpgroup: Warpgroup, sources: Sequence[Source], lanes: Array) -> Loaded:
    """Registers side by side, as a row of bytes for each of `lanes`."""
    data = np.array([s.value(warpgroup) for s in sources]).T.take(lanes, axis=0).view(np.uint8)
    if all(warpgroup.junk[s.slot] is None for s in sources):
        return data, None
    return data, np.array([s.junk(warpgroup) for s in sources]).T.take(lanes, axis=0).view(np.uint8)


def write_bytes(
    warpgroup: Warpgroup,
    lanes: Lanes,
    destinations: Sequence[Destination],
    dtype: Dtype,
    data: Array,
    junk: Array | None,
) -> None:
    """The inverse of `read_bytes`, from a row for each of `lanes`."""
    values = np.ascontiguousarray(spread(lanes, data)).view(dtype).T.copy()
    if junk is None:
        for destination, value in zip(destinations, values, strict=True):
            destination.write(warpgroup, lanes, value)
        return
    junks = np.ascontiguousarray(spread(lanes, junk)).view(unsigned(dtype.itemsize * 8)).T.copy()
    for destination, value, part in zip(destinations, values, junks, strict=True):
        destination.write(warpgroup, lanes, value, part)


def elementwise(
    destination: Destination,
    sources: Sequence[Source],
    compute: Callable[..., Array],
    junk_rule: JunkRule | None = None,
) -> Step:
    """A step in which each lane works alone. With no rule, any junk in a lane spoils its whole result."""
    slots = [source.slot for source in sources]

    def step(warpgroup: Warpgroup, lanes: Lanes) -> None:
        values = [source.value(warpgroup) for source in sources]
        result, junk = compute(*values), None
        for slot in slots:
            if warpgroup.junk[slot] is not None:
                junks = [source.junk(warpgroup) for source in sources]
                kind = result.dtype if result.dtype == np.bool_ else unsigned(result.itemsize * 8)
                junk = junk_rule(values, junks).view(kind) if junk_rule else spoiled(junks, kind)
                break
        destination.write(warpgroup, lanes, result, junk)

    return step


def spoiled(junks: Sequence[Array], dtype: Dtype) -> Array:
    return all_junk(np.logical_or.reduce([junk != 0 for junk in junks]), dtype)


def moves_bits(compute: Callable[..., Array], data: int) -> JunkRule:
    """The rule for an instruction that rearranges its first `data` operands as the rest direct."""

    def rule(values: list[Array], junks: list[Array]) -> Array:
        as_values = (junk.view(value.dtype) for value, junk in zip(values[:data], junks, strict=False))
        moved = compute(*as_values, *values[data:])
        moved = moved if moved.dtype == np.bool_ else moved.view(unsigned(moved.itemsize * 8))
        return moved | spoiled(junks[data:], moved.dtype) if junks[data:] else moved

    return rule
