"""Cluster launch control. Every request is granted while a cluster has yet to start, or under one schedule none."""

import numpy as np

from mmatune.verify.emulator.findings import KernelFaultError, Schedule
from mmatune.verify.emulator.lanes import Lanes
from mmatune.verify.emulator.machine import Device, Warpgroup
from mmatune.verify.emulator.ops.bulk import deliver, each_thread
from mmatune.verify.emulator.ptx.decoder import Decoder, computes, handles
from mmatune.verify.emulator.ptx.operands import all_junk, read_bytes, spread, unsigned, write_bytes
from mmatune.verify.emulator.ptx.program import Step
from mmatune.verify.emulator.storage.memory import Array
from mmatune.verify.emulator.storage.spaces import find_shared
from mmatune.verify.emulator.targets import BLACKWELL

# An answer is opaque, so its four words, x, y, z and whether it is a grant, are disguised.
_DISGUISE = np.uint32(0x5A3C_96E1)
_AXES = ("get_first_ctaid::x", "get_first_ctaid::y", "get_first_ctaid::z")


def _answer(device: Device) -> Array:
    words = [0, 0, 0, 0]
    if device.unstarted and device.schedule is not Schedule.REFUSED:
        device.suspect(Schedule.REFUSED)
        _, position = device.unstarted.pop() if device.way < 0 else device.unstarted.popleft()
        words = [*np.multiply(position, device.cluster), 1]
    return np.asarray(np.array([words], np.uint32) ^ _DISGUISE).view(np.uint8)


@handles("clusterlaunchcontrol.try_cancel")
def try_cancel(d: Decoder) -> Step:
    d.needs("sm_100")
    for word in ("async", "mbarrier::complete_tx::bytes", "b128"):
        d.choice(word)
    if to_all := d.flag("multicast::cluster::all"):
        d.needs(*BLACKWELL)
    space = d.space("shared")
    addresses = d.address(space), d.address(space)

    def run(warpgroup: Warpgroup, lane: Lanes) -> None:
        own = warpgroup.cta
        if own.refused_at:
            raise KernelFaultError(
                "launch-control", f"the CTA asks again after it has seen a refusal at line {own.refused_at}"
            )
        (cta, start), (owner, offset) = (
            find_shared(warpgroup, space, int(address.of(warpgroup, lane)[0])) for address in addresses
        )
        if cta is not own or owner is not own:
            raise KernelFaultError(
                "out-of-bounds", "the answer and its mbarrier must be in the thread's own CTA"
            )
        answer, slot = _answer(warpgroup.device), np.array([start])
        for receiver in warpgroup.cluster.ctas if to_all else [own]:
            deliver(warpgroup, lane, receiver, receiver, offset, slot, lambda _: (answer, None))

    return each_thread(run)


@computes("clusterlaunchcontrol.query_cancel")
def query(d: Decoder) -> Step:
    d.needs("sm_100")
    d.choice("b128")
    question = d.choice("is_canceled", "get_first_ctaid", *_AXES)
    count = int(d.choice("v4")[1]) if question == "get_first_ctaid" else 1
    destinations = d.destination_vector(d.choice("pred" if question == "is_canceled" else "b32"), count)
    halves, first = d.source_vector("b64", 2), _AXES.index(question) if question in _AXES else 0

    def step(warpgroup: Warpgroup, lanes: Lanes) -> None:
        raw, junk = read_bytes(warpgroup, halves, lanes.index)
        words = raw.view(np.uint32) ^ _DISGUISE
        if junk is not None and junk.any():
            raise KernelFaultError("uninitialised", "the answer that this queries is uninitialised")
        if (words[:, 3] > 1).any():
            raise KernelFaultError("launch-control", "these bytes are no answer of a try_cancel")
        granted = words[:, 3] == 1
        if question == "is_canceled":
            destinations[0].write(warpgroup, lanes, spread(lanes, granted))
            if not granted.all() and not warpgroup.speculative:
                warpgroup.cta.refused_at = warpgroup.device.timeline.line
            return
        unknown = all_junk(~granted[:, None] | (np.arange(4) == 3), unsigned(32))
        data, spoilt = (each[:, first : first + count].copy().view(np.uint8) for each in (words, unknown))
        write_bytes(warpgroup, lanes, destinations, unsigned(32), data, spoilt)

    return step
