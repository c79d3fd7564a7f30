"""Atomics, reductions and fences."""

from collections.abc import Callable

import numpy as np

from mmatune.verify.emulator import floats
from mmatune.verify.emulator.findings import Schedule
from mmatune.verify.emulator.lanes import Lanes
from mmatune.verify.emulator.machine import Warpgroup
from mmatune.verify.emulator.ops.bits import BITS
from mmatune.verify.emulator.ops.floating import FLOATS
from mmatune.verify.emulator.ops.load_store import look_at_flags, polled, test_of_flags, vector_type
from mmatune.verify.emulator.ptx.decoder import SCOPES, Decoder, handles
from mmatune.verify.emulator.ptx.operands import numpy_type, read_bytes, write_bytes
from mmatune.verify.emulator.ptx.program import Effect, Flow, PendingTest, Poll, Step
from mmatune.verify.emulator.storage import spaces
from mmatune.verify.emulator.storage.memory import Array
from mmatune.verify.emulator.storage.regions import Loaded
from mmatune.verify.emulator.sync import ordering
from mmatune.verify.emulator.sync.clocks import STRONG, Plane
from mmatune.verify.emulator.sync.flags import Write
from mmatune.verify.emulator.sync.ordering import Order, Places
from mmatune.verify.emulator.sync.shadow import Access

Reducer = Callable[..., Array]

ATOMIC_TYPES = (*BITS, "u32", "u64", "s32", "s64", *FLOATS)
_OPERATIONS: dict[str, Reducer] = {
    "add": np.add, "min": np.fmin, "max": np.fmax,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    "inc": lambda old, b: np.where(old >= b, 0, old + 1),
    "dec": lambda old, b: np.where((old == 0) | (old > b), b, old - 1),
    "exch": lambda old, b: b,
    "cas": lambda old, b, c: np.asarray(np.where(old == b, c, old)),
}  # fmt: skip


def reducer(d: Decoder, dtype: str, *, flush: bool = False) -> tuple[str, Reducer]:
    """Take the operation's modifier. The function maps rows of bytes, the old ones first, to new ones."""
    names = ("add", "min", "max") if dtype in FLOATS else tuple(_OPERATIONS)
    name, element = d.choice(*names[: None if d.name == "atom" else 8]), dtype.removesuffix("x2")
    if element in ("f16", "bf16"):
        d.flag("noftz")

    def combine(*rows: Array) -> Array:
        if dtype not in FLOATS:
            return _OPERATIONS[name](*(row.view(numpy_type(dtype)) for row in rows)).view(np.uint8)
        result = _OPERATIONS[name](*(floats.decode(row, element, ftz=flush) for row in rows))
        return floats.encode(floats.flush(result, element) if flush else result, element).view(np.uint8)

    return name, combine


def modify(
    warpgroup: Warpgroup,
    access: Access,
    space: str,
    addresses: Array,
    combine: Reducer,
    operands: list[Array],
    junk: Array | None,
    *,
    overwrites: bool = False,
) -> Loaded:
    """Apply `combine` at each address, those that repeat in turn, and return the old bytes."""
    access.events = access.events | STRONG
    old, old_junk = np.zeros((2, *operands[0].shape), np.uint8)
    waiting = np.arange(len(addresses))[:: warpgroup.device.way]
    while len(waiting):
        first = np.unique(addresses[waiting], return_index=True)[1]
        turn, waiting = waiting[first], np.delete(waiting, first)
        part = access.only(turn)
        old[turn], was = spaces.load(warpgroup, part, space, addresses[turn], old.shape[1])
        old_junk[turn] = 0 if was is None else was
        spoilt = old_junk[turn].any(axis=1) & (not overwrites)
        spoilt |= junk is not None and junk[turn].any(axis=1)
        new = combine(old[turn], *(operand[turn] for operand in operands))
        new_junk = np.broadcast_to(-spoilt.astype(np.uint8)[:, None], new.shape) if spoilt.any() else None
        spaces.store(warpgroup, part, space, addresses[turn], new, new_junk)
    return old, old_junk


@handles("atom", "red")
def atomic(d: Decoder) -> Step:
    semantics = d.option("relaxed", "acquire", "release", "acq_rel")
    order = Order(semantics or "relaxed", d.option(*SCOPES) or "gpu", implicit=semantics is None)
    space = d.space("global", "shared", "shared::cluster")
    dtype, count, width = vector_type(d, *ATOMIC_TYPES)
    name, combine = reducer(d, dtype, flush=dtype == "f32" and not space.startswith("shared"))
    destinations = d.destination_vector(dtype, count) if d.name == "atom" else None
    address = d.address(space)
    sources = [source for _ in range(2 if name == "cas" else 1) for source in d.source_vector(dtype, count)]
    d.cache_policy()
    signals = dtype not in FLOATS or order.semantics != "relaxed"  # a plain sum of floats is data, not a flag
    if destinations and signals:
        d.look = look_at_flags(address, destinations, dtype, sources)
    d.program.uses_atomics = True

    def step(warpgroup: Warpgroup, lanes: Lanes) -> Flow | PendingTest:
        addresses, (data, junk) = address.of(warpgroup, lanes), read_bytes(warpgroup, sources, lanes.index)
        operands = [data[:, start : start + width] for start in range(0, data.shape[1], width)]
        access = warpgroup.access(lanes.index, Plane.STORED, "atomic", strong=True)
        warpgroup.device.suspect(Schedule.REVERSE)

        def apply(chosen: Array) -> Loaded:
            """In the lanes that `chosen` marks."""
            parts, spoilt = [each[chosen] for each in operands], None if junk is None else junk[chosen]
            return modify(
                warpgroup, access.only(chosen), space, addresses[chosen], combine, parts, spoilt,
                overwrites=name == "exch",
            )  # fmt: skip

        everyone = np.ones(len(addresses), np.bool_)
        if not signals:
            old, old_junk = apply(everyone)
            if destinations:
                write_bytes(warpgroup, lanes, destinations, numpy_type(dtype), old, old_junk)
            return polled(lanes, addresses, old) if destinations else None
        places = Places(warpgroup, lanes, space, addresses, width)
        if not destinations:
            apply(everyone)
            places.publish(order)
            return None
        if order.releases and order.acquires:  # two of these cannot each miss the write before the other
            ordering.join_total_order(warpgroup)

        def finish(missed: list[Write | None]) -> Poll:
            """Where it is early it changes nothing, so the values since stay as they are."""
            old, on_time = places.outcome(missed), places.on_time(missed)
            old_junk = np.zeros_like(old)
            old[on_time], old_junk[on_time] = apply(on_time)
            places.receive(order, old, missed)
            places.pass_along(order)
            places.publish(order, polls=True)
            write_bytes(warpgroup, lanes, destinations, numpy_type(dtype), old, old_junk)
            return polled(lanes, addresses, old)

        def leaves_alone(rows: list[int], old: Array) -> Array:
            return np.asarray((combine(old, *(each[rows] for each in operands)) == old).all(axis=1))

        return test_of_flags(places, places.missable(leaves_alone), finish)

    return step


@handles("fence", "membar", effect=Effect.ORDER)
def fence(d: Decoder) -> Step:
    only = d.option("mbarrier_init", "sync_restrict::shared::cta", "sync_restrict::shared::cluster")
    semantics = d.option("sc", "acq_rel", "acquire", "release") or ("sc" if d.name == "membar" else "acq_rel")
    scope = d.choice(*SCOPES) if d.name == "fence" else d.choice("cta", "gl", "sys").replace("gl", "gpu")
    order = Order(semantics, "cta" if only == "mbarrier_init" else scope)  # it releases no data to peers
    return lambda warpgroup, lanes: ordering.fence(warpgroup, lanes, order)


@handles("fence.proxy", "membar.proxy", effect=Effect.ORDER)
def proxy_fence(d: Decoder) -> Step:
    kind = d.choice("async", "async::generic", "alias", "tensormap::generic")
    covers_shared = kind.startswith("async") and d.space("global", "shared", "shared::cluster") != "global"
    if kind != "alias":
        d.needs("sm_90")
    if kind.endswith("::generic"):
        d.option("sync_restrict::shared::cta", "sync_restrict::shared::cluster")
        d.choice(*SCOPES)
        if d.choice("acquire", "release") == "acquire" and kind.startswith("tensormap"):
            d.address("generic")
            d.immediate((128,))

    def step(warpgroup: Warpgroup, lanes: Lanes) -> None:
        if covers_shared:
            warpgroup.clocks.advance(lanes, Plane.STORED, Plane.STORED_FENCED)
            warpgroup.clocks.advance(lanes, Plane.STORED, Plane.LOADED)
            warpgroup.clocks.advance(lanes, Plane.COPIED, Plane.COPIED_FENCED)

    return step
