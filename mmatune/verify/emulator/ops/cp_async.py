"""cp.async, and the per-thread groups through which it and bulk stores complete."""

import numpy as np

from mmatune.verify.emulator.findings import KernelFaultError
from mmatune.verify.emulator.lanes import Lanes
from mmatune.verify.emulator.machine import MAX_GROUPS, Warpgroup
from mmatune.verify.emulator.ops.load_store import PREFETCH_SIZES
from mmatune.verify.emulator.ptx.decoder import Decoder, handles
from mmatune.verify.emulator.ptx.program import Step
from mmatune.verify.emulator.storage import spaces
from mmatune.verify.emulator.sync.clocks import Plane


@handles("cp.async")
def copy(d: Decoder) -> Step:
    level = d.choice("ca", "cg")
    d.choice("shared", "shared::cta")
    d.option(*PREFETCH_SIZES)
    target, origin = d.address("shared"), d.address(d.choice("global"))
    width, limit, ignores = d.immediate((16,) if level == "cg" else (4, 8, 16)), None, False
    if len(d.operands) > ("L2::cache_hint" in d.modifiers):
        ignores = d.register_bits(d.operands[0]) == 1
        limit = d.source("pred" if ignores else "u32")
    d.cache_policy()

    def step(warpgroup: Warpgroup, lanes: Lanes) -> None:
        sizes = limit.of(warpgroup, lanes, "source size") if limit else np.full(len(lanes.index), width)
        sizes = np.where(sizes, 0, width) if ignores else sizes
        if sizes.max() > width:
            raise KernelFaultError(
                "out-of-bounds", f"the source size {sizes.max()} is past the copy's {width}"
            )
        data, junk = np.zeros((2, len(sizes), width), np.uint8)
        for size, part in lanes.by_value(sizes):
            if size == 0:  # nothing is read, so the address may be anything
                continue
            addresses, unit = origin.of(warpgroup, part), size & -size
            if (addresses % width).any():
                raise KernelFaultError(
                    "misaligned", f"the source of this cp.async needs {width}-byte alignment"
                )
            pieces = addresses[:, None] + np.arange(0, size, unit)
            access = warpgroup.access(np.repeat(part.index, size // unit), Plane.COPIED, "cp.async")
            access.past_l1 = level == "cg"
            got, spoilt = spaces.load(warpgroup, access, "global", pieces.reshape(-1), unit)
            data[sizes == size, :size] = got.reshape(-1, size)
            junk[sizes == size, :size] = 0 if spoilt is None else spoilt.reshape(-1, size)
        access = warpgroup.access(lanes.index, Plane.COPIED, "cp.async")
        spaces.store(warpgroup, access, "shared", target.of(warpgroup, lanes), data, junk)

    return step


def _commit(warpgroup: Warpgroup, lanes: Lanes, plane: Plane) -> None:
    ticks = warpgroup.commits[plane]
    ticks[1:, lanes.index] = ticks[:-1, lanes.index]
    ticks[0, lanes.index] = warpgroup.device.timeline.now


@handles("cp.async.commit_group", "cp.async.bulk.commit_group")
def commit_group(d: Decoder) -> Step:
    plane = Plane.BULK_READ if "bulk" in d.name else Plane.COPIED
    return lambda warpgroup, lanes: _commit(warpgroup, lanes, plane)


@handles("cp.async.wait_group", "cp.async.wait_all", "cp.async.bulk.wait_group")
def wait_group(d: Decoder) -> Step:
    planes, commits = [Plane.COPIED], d.name.endswith("all")
    if "bulk" in d.name:
        planes = [Plane.BULK_READ] if d.flag("read") else [Plane.BULK_READ, Plane.BULK_WRITTEN]
    pending = 0 if commits else d.immediate(range(MAX_GROUPS + 1))

    def step(warpgroup: Warpgroup, lanes: Lanes) -> None:
        if commits:
            _commit(warpgroup, lanes, planes[0])
        own, complete = warpgroup.clocks.own, warpgroup.commits[planes[0]][pending, lanes.index]
        for plane in planes:
            own[lanes.index, plane] = np.maximum(own[lanes.index, plane], complete)

    return step
