"""What atomic and volatile reads share: each may be a test of a flag, in a loop that waits for it."""

from collections.abc import Callable, Sequence

from mmatune.verify.emulator.lanes import Lanes
from mmatune.verify.emulator.machine import Warpgroup
from mmatune.verify.emulator.ptx.operands import Address, Destination, Source, numpy_type, write_bytes
from mmatune.verify.emulator.ptx.program import Ages, Look, PendingTest, Poll
from mmatune.verify.emulator.ptx.syntax import TYPE_BITS
from mmatune.verify.emulator.storage.memory import Array
from mmatune.verify.emulator.sync.flags import Write
from mmatune.verify.emulator.sync.ordering import Places


def polled(lanes: Lanes, addresses: Array, data: Array) -> Poll:
    value = int.from_bytes(data[0].tobytes(), "little")
    return Poll(lanes.bits, lambda: f"a change to the value {value} at {int(addresses[0]):#x}")


def look_at_flags(
    address: Address, destinations: Sequence[Destination], dtype: str, operands: Sequence[Source] = ()
) -> Look:
    def subject(warpgroup: Warpgroup, lanes: Lanes) -> bytes:
        parts = address.of(warpgroup, lanes), *(each.value(warpgroup)[lanes.index] for each in operands)
        return b"".join(part.tobytes() for part in parts) + bytes([TYPE_BITS[dtype] // 8 * len(destinations)])

    return Look(
        subject, lambda w, lanes, data: write_bytes(w, lanes, destinations, numpy_type(dtype), data, None)
    )


def test_of_flags(
    places: Places, missable: Sequence[Sequence[Write]], finish: Callable[[list[Write | None]], Poll]
) -> PendingTest:
    """`finish` takes, for each flag, the earliest write that the lanes have missed, if any."""

    def missed(ages: Ages) -> list[Write | None]:
        return [writes[age - 1] if age else None for writes, age in zip(missable, ages, strict=True)]

    oldest = tuple(map(len, missable))
    return PendingTest(oldest, lambda ages: places.outcome(missed(ages)), lambda ages: finish(missed(ages)))
