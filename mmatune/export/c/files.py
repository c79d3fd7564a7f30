"""A cubin, with a C header that loads and launches it through the driver API."""

import re
from math import prod
from textwrap import fill

from msgspec import UNSET

from mmatune.errors import InputError
from mmatune.export.c.names import DEFAULT_NAME, check_name
from mmatune.export.files import Export
from mmatune.isa.gpus import MAX_CLUSTER
from mmatune.isa.instructions import arch_version
from mmatune.isa.targets import parse_arch
from mmatune.launch import Kernel, Launch, Param, Repack, TensorMap
from mmatune.problem import Problem
from mmatune.records import Result

# Any other type is of a byte or less. tf32 travels as f32, since the TFLOAT32 code would round it on the way.
_MAP_TYPES = {
    "f16": "FLOAT16", "bf16": "BFLOAT16", "tf32": "FLOAT32", "f32": "FLOAT32", "f64": "FLOAT64", "s32": "INT32",
}  # fmt: skip
_FNV_START, _FNV_PRIME = 2166136261, 16777619
_OLDEST_CUDA = 13000  # a driver loads no cubin from a later major version's ptxas


def file_names(name: str) -> tuple[str, str]:
    return f"{name}_kernel.h", f"{name}_kernel.cubin"


def c_files(result: Result, kernel: Kernel, name: str = DEFAULT_NAME) -> Export:
    """Every name in the header starts with `name`, so that one program can hold several."""
    launch, stem = kernel.launch, f"{check_name(name)}_kernel"
    banner = [
        f"Launches {stem}.cubin, which mmatune made for {launch.problem} on {parse_arch(launch.arch)}.",
        str(result.config),
    ]
    parts = [
        "\n".join(fill(line, 110, initial_indent="// ", subsequent_indent="// ") for line in banner),
        f"#ifndef {stem}_h\n#define {stem}_h",
        "#include <cuda.h>\n#include <stddef.h>\n#include <stdint.h>\n#include <string.h>",
        _buffers(name, launch),
        _loading(name, kernel),
        *[_zeroing(name)] * bool(launch.workspace_bytes),
        *(_starter(name, field, each, launch.problem) for field, each in _entries(launch).items()),
        _launching(name, launch),
        "#endif\n",
    ]
    notes = [
        "The cubin needs a driver for CUDA 13 (release 580) or later; link with -lcuda. "
        f"{name}_load takes {stem}.cubin's bytes."
    ]
    if launch.workspace_bytes:
        notes.append(f"Call {name}_zero_workspace once before the first {name}_launch.")
    header, cubin = file_names(name)
    return Export({header: "\n\n".join(parts).encode(), cubin: kernel.cubin}, (), tuple(notes))


def _entries(launch: Launch) -> dict[str, Launch | Repack]:
    """In the order in which they run."""
    return {"repack": launch.repack, "product": launch} if launch.repack else {"product": launch}


def _sizes(launch: Launch) -> dict[str, int]:
    problem = launch.problem
    return {tensor: problem.tensor(tensor).nbytes for tensor in problem.tensors} | launch.scratch


def _describe(problem: Problem, buffer: str) -> str:
    if buffer == "workspace":
        return "zeroed once; launches that may overlap need one each"
    if buffer.startswith("packed_"):
        return "scratch, with any contents; launches that may overlap need one each"
    rows, columns = problem.tensor(buffer).stored_shape
    return (
        "the output: " * (buffer == "c")
        + f"{problem.tensor(buffer).copies} x " * (problem.tensor(buffer).copies > 1)
        + f"{rows} x {columns} {problem.tensor(buffer).dtype.name}"
        + f", rows {problem.tensor(buffer).stride_bytes} B apart" * (rows > 1)
    )


def _buffers(name: str, launch: Launch) -> str:
    sizes = _sizes(launch)
    return "\n".join(
        [
            "// Device memory, each on 16 bytes. The last extent is the contiguous one.",
            "typedef struct {",
            *(f"    CUdeviceptr {buffer}; // {_describe(launch.problem, buffer)}" for buffer in sizes),
            f"}} {name}_buffers;\n",
            *(f"static const size_t {name}_{buffer}_bytes = {nbytes}u;" for buffer, nbytes in sizes.items()),
        ]
    )


def _fnv1a(data: bytes) -> int:
    digest = _FNV_START
    for byte in data:
        digest = (digest ^ byte) * _FNV_PRIME & 0xFFFFFFFF
    return digest


def _set_up(field: str, entry: Launch | Repack) -> list[str]:
    if not re.fullmatch(r"[A-Za-z_$%][A-Za-z0-9_$]*", entry.entry):
        raise InputError(f"the kernel's entry, {entry.entry!r}, is no PTX identifier")
    attributes = {}
    if entry.shared_bytes:  # left to itself, the driver need only make room for one CTA
        attributes = {
            "MAX_DYNAMIC_SHARED_SIZE_BYTES": entry.shared_bytes,
            "PREFERRED_SHARED_MEMORY_CARVEOUT": 100,
        }
    if isinstance(entry, Launch) and prod(entry.cluster) > MAX_CLUSTER:
        attributes["NON_PORTABLE_CLUSTER_SIZE_ALLOWED"] = 1
    return [
        f'cuModuleGetFunction(&kernel->{field}, kernel->module, "{entry.entry}")',
        *(
            f"cuFuncSetAttribute(kernel->{field}, CU_FUNC_ATTRIBUTE_{key}, {n})"
            for key, n in attributes.items()
        ),
    ]


def _loading(name: str, kernel: Kernel) -> str:
    entries, (major, minor) = _entries(kernel.launch), divmod(arch_version(kernel.launch.arch), 10)
    unlike = "!=" if kernel.launch.arch.endswith("a") else "<"  # other cubins run on later minor versions
    calls = [call for field, entry in entries.items() for call in _set_up(field, entry)]
    set_up = "\n".join(f"    if (!status) status = {call};" for call in calls)
    return f"""\
static const size_t {name}_cubin_bytes = {len(kernel.cubin)}u;

typedef struct {{
    CUmodule module;
    CUfunction {", ".join(entries)};
}} {name}_kernel;

static inline CUresult {name}_unload({name}_kernel *kernel) {{
    CUresult status = kernel->module ? cuModuleUnload(kernel->module) : CUDA_SUCCESS;
    memset(kernel, 0, sizeof *kernel);
    return status;
}}

// Loads the cubin into the current context. Keep its bytes until the kernel is unloaded.
static inline CUresult {name}_load({name}_kernel *kernel, const void *cubin, size_t nbytes) {{
    memset(kernel, 0, sizeof *kernel);
    // Every export's entry has the same name, so the driver would launch another's cubin without complaint.
    if (!cubin || nbytes != {name}_cubin_bytes) return CUDA_ERROR_INVALID_IMAGE;
    uint32_t digest = {_FNV_START}u;
    for (size_t i = 0; i < nbytes; i++) digest = (digest ^ ((const unsigned char *)cubin)[i]) * {_FNV_PRIME}u;
    if (digest != {_fnv1a(kernel.cubin)}u) return CUDA_ERROR_INVALID_IMAGE;

    CUdevice device = 0;
    int version = 0, major = 0, minor = 0;
    CUresult status = cuDriverGetVersion(&version);
    if (!status && version < {_OLDEST_CUDA}) status = CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER;
    if (!status) status = cuCtxGetDevice(&device);
    if (!status) status = cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
    if (!status) status = cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
    if (!status && (major != {major} || minor {unlike} {minor})) status = CUDA_ERROR_NO_BINARY_FOR_GPU;
    if (!status) status = cuModuleLoadData(&kernel->module, cubin);
{set_up}
    if (status) {name}_unload(kernel);
    return status;
}}"""


def _zeroing(name: str) -> str:
    return f"""\
// Once, ahead of the first launch. Each launch leaves the workspace ready for the next.
static inline CUresult {name}_zero_workspace(const {name}_buffers *buffers, CUstream stream) {{
    return cuMemsetD8Async(buffers->workspace, 0, {name}_workspace_bytes, stream);
}}"""


def _braced(numbers: tuple[int, ...]) -> str:
    return f"{{{', '.join(map(str, numbers or (0,)))}}}"


def _encoding(index: int, layout: TensorMap, dtype: str) -> str:
    swizzle = f"{layout.swizzle}B" if layout.swizzle else "NONE"
    return f"""\
    {{
        const cuuint64_t dims[] = {_braced(layout.dims)}, strides[] = {_braced(layout.stride_bytes)};
        const cuuint32_t box[] = {_braced(layout.box)}, steps[] = {_braced((1,) * len(layout.dims))};
        CUresult status = cuTensorMapEncodeTiled(
            &maps[{index}], CU_TENSOR_MAP_DATA_TYPE_{_MAP_TYPES.get(dtype, "UINT8")}, {len(layout.dims)}, \
(void *)(uintptr_t)buffers->{layout.tensor},
            dims, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_{swizzle},
            CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
        if (status) return status;
    }}"""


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


def _parameters(params: tuple[Param, ...], problem: Problem) -> list[str]:
    encodings: list[str] = []
    scalars, addresses = [], []
    for number, param in enumerate(params):
        if layout := param.tensor_map:
            addresses.append(f"&maps[{len(encodings)}]")
            encodings.append(_encoding(len(encodings), layout, layout.dtype(problem)))
        else:
            addresses.append(f"&p{number}")
            scalars.append("    {} p{number} = {};".format(*_scalar(param), number=number))
    room = [
        "    // The driver wants its tensor maps aligned, which C99 cannot declare.",
        f"    unsigned char room[{len(encodings)} * sizeof(CUtensorMap) + 127];",
        "    CUtensorMap *maps = (CUtensorMap *)(((uintptr_t)room + 127) & ~(uintptr_t)127);",
    ]
    return [
        *room * bool(encodings),
        *encodings,
        *scalars,
        f"    void *params[] = {{{', '.join(addresses)}}};",
    ]


def _attributes(entry: Launch | Repack) -> list[str]:
    """A repacking is an ordinary launch: it must not start while the last product still reads its buffers."""
    wanted: dict[str, dict[str, int]] = {}
    if isinstance(entry, Launch) and entry.cluster != (1, 1, 1):
        wanted["CLUSTER_DIMENSION"] = {
            f"clusterDim.{a}": n for a, n in zip("xyz", entry.cluster, strict=True)
        }
    if isinstance(entry, Launch) and entry.programmatic:
        wanted["PROGRAMMATIC_STREAM_SERIALIZATION"] = {"programmaticStreamSerializationAllowed": 1}
    if not wanted:
        return []
    lines = [f"CUlaunchAttribute attributes[{len(wanted)}];", "memset(attributes, 0, sizeof attributes);"]
    for index, (attribute, fields) in enumerate(wanted.items()):
        lines.append(f"attributes[{index}].id = CU_LAUNCH_ATTRIBUTE_{attribute};")
        lines += [f"attributes[{index}].value.{field} = {value};" for field, value in fields.items()]
    return [
        f"    {line}" for line in (*lines, "config.attrs = attributes;", f"config.numAttrs = {len(wanted)};")
    ]


def _starter(name: str, field: str, entry: Launch | Repack, problem: Problem) -> str:
    return "\n".join(
        [
            f"static inline CUresult {name}_start_{field}(CUfunction function, const {name}_buffers *buffers, "
            "CUstream stream) {",
            *_parameters(entry.params, problem),
            "    CUlaunchConfig config;",
            "    memset(&config, 0, sizeof config);",
            *(
                "    "
                + " ".join(f"config.{what}Dim{axis} = {n};" for axis, n in zip("XYZ", extents, strict=True))
                for what, extents in (("grid", entry.grid), ("block", entry.block))
            ),
            f"    config.sharedMemBytes = {entry.shared_bytes};",
            "    config.hStream = stream;",
            *_attributes(entry),
            "    return cuLaunchKernelEx(&config, function, params, NULL);",
            "}",
        ]
    )


def _launching(name: str, launch: Launch) -> str:
    starts = [f"{name}_start_{field}(kernel->{field}, buffers, stream)" for field in _entries(launch)]
    body = f"return {starts[0]};"
    if launch.repack:
        body = f"CUresult status = {starts[0]};\n    return status ? status : {starts[1]};"
    return f"""\
// Queues one product on the stream. It neither allocates nor waits, so a graph can capture it.
static inline CUresult {name}_launch(const {name}_kernel *kernel, const {name}_buffers *buffers, CUstream stream) {{
    if (!kernel->module) return CUDA_ERROR_INVALID_HANDLE;
    const CUdeviceptr all[] = {{{", ".join(f"buffers->{buffer}" for buffer in _sizes(launch))}}};
    for (size_t i = 0; i < sizeof all / sizeof all[0]; i++)
        if (!all[i] || all[i] % 16) return CUDA_ERROR_INVALID_VALUE;
    {body}
}}"""
