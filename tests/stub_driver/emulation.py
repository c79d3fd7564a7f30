"""Hands one launch to the PTX emulator."""

import functools

from mmatune.errors import InputError
from mmatune.verify import emulator
from tests.stub_driver.memory import SWIZZLE_BYTES, Map
from tests.stub_driver.status import Code, Hang, Refusal

# By CUtensorMapDataType.
_TYPES = ["u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f64", "bf16", "f32_ftz", "tf32", "tf32_ftz"]

_parse = functools.cache(emulator.parse)


def emulate(call, allocations, arch):
    """The bytes of each allocation after the launch. Any fault that the emulator finds is an error."""
    memory = emulator.GlobalMemory()
    copies = [memory.allocate(allocation.data.size) for allocation in allocations]
    for allocation, copy in zip(allocations, copies, strict=True):
        memory.write(copy, allocation.data)

    def moved(address):
        for allocation, copy in zip(allocations, copies, strict=True):
            if 0 <= address - allocation.address < allocation.data.size:
                return copy + address - allocation.address
        return address

    def translated(raw):
        if found := Map.decode(raw):
            shape = found.dims, found.strides, found.box, SWIZZLE_BYTES[found.swizzle]
            return emulator.encode_tensor_map(moved(found.address), _TYPES[found.dtype], *shape)
        return moved(int.from_bytes(raw, "little")).to_bytes(8, "little") if len(raw) == 8 else raw

    try:
        findings = emulator.run(
            _parse(call.function.module.ptx),
            call.function.name,
            grid=call.grid,
            block=call.block,
            cluster=call.cluster,
            shared_bytes=call.shared_bytes,
            params=[translated(raw) for raw in call.params],
            memory=memory,
            arch=arch,
            programmatic=call.programmatic,
        )
    except InputError as error:
        raise Refusal(Code.LAUNCH_FAILED, str(error)) from None
    why = "; ".join(map(str, findings.faults))
    if any(fault.kind in ("deadlock", "endless-loop") for fault in findings.faults):
        raise Hang(why)
    if not findings.ok:
        raise Refusal(Code.ILLEGAL_ADDRESS, why)
    return [
        memory.read(copy, allocation.data.size) for allocation, copy in zip(allocations, copies, strict=True)
    ]
