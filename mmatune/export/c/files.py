"""A cubin, with a C header that loads and launches it through the driver API."""

import hashlib
import re
from itertools import count
from math import prod

from msgspec import UNSET

from mmatune.errors import InputError
from mmatune.export.files import Export
from mmatune.export.templates import render
from mmatune.isa.gpus import MAX_CLUSTER, parse_arch
from mmatune.isa.instructions import arch_version
from mmatune.launch import Kernel, Launch, Param, Repack
from mmatune.problem import TensorSpec
from mmatune.records import Result

FILES = "{name}_kernel.h", "{name}_kernel.cubin"
# Any other type is of a byte or less. tf32 travels as f32, since the TFLOAT32 code would round it on the way.
_MAP_TYPES = {
    "f16": "FLOAT16", "bf16": "BFLOAT16", "tf32": "FLOAT32", "f32": "FLOAT32", "f64": "FLOAT64", "s32": "INT32",
}  # fmt: skip


def c_files(result: Result, kernel: Kernel, name: str) -> Export:
    """Every name in the header starts with `name`, so that one program can hold several."""
    header, cubin = (each.format(name=name) for each in FILES)
    launch = kernel.launch
    in_order = {"repack": launch.repack, "product": launch}
    text = render(
        "c/kernel.h",
        name=name,
        config=result.config,
        launch=launch,
        arch=parse_arch(launch.arch),
        version=arch_version(launch.arch),
        entries=[_Entry(field, each) for field, each in in_order.items() if each],
        sizes={tensor.name: tensor.nbytes for tensor in launch.problem.tensors.values()} | launch.scratch,
        describe=_describe,
        map_types=_MAP_TYPES,
        cubin_bytes=len(kernel.cubin),
        fnv=_fnv1a(kernel.cubin),
        sha256=hashlib.sha256(kernel.cubin).hexdigest(),
    )
    notes = [
        "The cubin needs a driver for CUDA 13 (release 580) or later; link with -lcuda. "
        f"{name}_load takes {cubin}'s bytes."
    ]
    if launch.workspace_bytes:
        notes.append(f"Call {name}_zero_workspace once before the first {name}_launch.")
    return Export({header: text.encode(), cubin: kernel.cubin}, (), tuple(notes))


class _Entry:
    """One of a cubin's functions, as the driver has to be told of it."""

    def __init__(self, field: str, launch: Launch | Repack) -> None:
        if not re.fullmatch(r"[A-Za-z_$%][A-Za-z0-9_$]*", launch.entry):
            raise InputError(f"the kernel's entry, {launch.entry!r}, is no PTX identifier")
        self.field, self.launch = field, launch
        params, maps = list(enumerate(launch.params)), count()
        self.scalars = {n: _scalar(param) for n, param in params if not param.tensor_map}
        self.addresses = [f"&maps[{next(maps)}]" if param.tensor_map else f"&p{n}" for n, param in params]

        self.function_attributes: dict[str, int] = {}
        self.launch_attributes: dict[str, dict[str, int]] = {}
        if launch.shared_bytes:  # left to itself, the driver need only make room for one CTA
            self.function_attributes["MAX_DYNAMIC_SHARED_SIZE_BYTES"] = launch.shared_bytes
            self.function_attributes["PREFERRED_SHARED_MEMORY_CARVEOUT"] = 100
        if isinstance(launch, Repack):  # it must not start while the last product still reads its buffers
            return
        if prod(launch.cluster) > MAX_CLUSTER:
            self.function_attributes["NON_PORTABLE_CLUSTER_SIZE_ALLOWED"] = 1
        if launch.cluster != (1, 1, 1):
            sides = zip("xyz", launch.cluster, strict=True)
            self.launch_attributes["CLUSTER_DIMENSION"] = {f"clusterDim.{axis}": n for axis, n in sides}
        if launch.programmatic:
            allowed = {"programmaticStreamSerializationAllowed": 1}
            self.launch_attributes["PROGRAMMATIC_STREAM_SERIALIZATION"] = allowed


def _describe(tensor: TensorSpec) -> str:
    extents = (tensor.copies, *tensor.stored_shape) if tensor.copies > 1 else tensor.stored_shape
    text = f"{' x '.join(map(str, extents))} {tensor.dtype.name}"
    if tensor.outer.size > 1:
        text += f", rows {tensor.stride_bytes} B apart"
    return f"the output: {text}" if tensor.role == "output" else text


def _fnv1a(data: bytes) -> dict[str, int]:
    """With its constants, for the header to work it out again."""
    digest = start = 2166136261
    prime = 16777619
    for byte in data:
        digest = (digest ^ byte) * prime & 0xFFFFFFFF
    return {"start": start, "prime": prime, "digest": digest}


def _scalar(param: Param) -> tuple[str, str]:
    """Its C type and value."""
    if param.pointer is not UNSET:
        return "CUdeviceptr", f"buffers->{param.pointer}" if param.pointer else "0"
    if param.u32 is not UNSET:
        return "uint32_t", f"{param.u32}u"
    if param.u64 is not UNSET:
        return "uint64_t", f"{param.u64}u"
    if param.s32 is not UNSET:
        return "int32_t", str(param.s32)
    return ("double", repr(param.f64)) if param.f32 is UNSET else ("float", f"(float){param.f32!r}")
