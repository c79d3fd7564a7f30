"""The stub cuBLASLt's entry points. They check what cublasLt.h requires, and multiply in column-major."""

import ctypes
import traceback
from ctypes import c_float, c_int, c_int64, c_size_t, c_uint64
from enum import IntEnum
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from tests.stub_driver.api import POINTER, create, destroy, get, gpu, host, put
from tests.stub_driver.gpu import LibraryCall
from tests.stub_driver.status import Code, Refusal, require


class Status(IntEnum):
    INVALID_VALUE = 7
    INTERNAL_ERROR = 14
    NOT_SUPPORTED = 15


_TYPES = {
    0: np.float32, 2: np.float16, 14: ml_dtypes.bfloat16,
    28: ml_dtypes.float8_e4m3fn, 29: ml_dtypes.float8_e5m2,
}  # fmt: skip
_RESULT = np.dtype([("algo", "<u8", 8), ("workspace", "<u8"), ("state", "<i4"), ("rest", "<i4", 5)])
_MAGIC = 0xA160
_entries = {}


def address_of(symbol):
    return ctypes.cast(_entries[symbol], ctypes.c_void_p).value


def entry(*types):
    def export(function):
        def call(*arguments):
            name = function.__name__
            try:
                gpu.log(name, **function(*arguments) or {})
                return 0
            except Refusal as refusal:
                status = refusal.code if isinstance(refusal.code, Status) else Status.INVALID_VALUE
                gpu.log(name, error=status.name, why=str(refusal))
                return status
            except Exception:
                gpu.log(name, error="BUG_IN_THE_STUB", why=traceback.format_exc())
                return Status.INTERNAL_ERROR

        _entries[function.__name__] = ctypes.CFUNCTYPE(c_int, *types)(call)
        return function

    return export


def set_attribute(holder, known, attribute, address, nbytes):
    require(attribute in known, f"the stub lacks attribute {attribute}")
    name, size = known[attribute]
    require(nbytes == size, f"{name} has {size} bytes, not {nbytes}")
    setattr(holder, name, int.from_bytes(host(address, nbytes), "little"))


@entry(POINTER)
def cublasLtCreate(handle):
    create(handle, "library", None)


@entry(POINTER)
def cublasLtDestroy(handle):
    destroy("library", handle)


@entry(POINTER, c_int, c_int)
def cublasLtMatmulDescCreate(handle, compute, scale):
    require((compute, scale) == (68, 0), "the stub computes and scales only in f32")
    create(handle, "operation", SimpleNamespace(transa=0, transb=0, fast_accum=0))


@entry(POINTER)
def cublasLtMatmulDescDestroy(handle):
    destroy("operation", handle)


@entry(POINTER, c_int, POINTER, c_size_t)
def cublasLtMatmulDescSetAttribute(handle, *arguments):
    known = {3: ("transa", 4), 4: ("transb", 4), 25: ("fast_accum", 1)}
    set_attribute(get("operation", handle), known, *arguments)


@entry(POINTER, c_int, c_uint64, c_uint64, c_int64)
def cublasLtMatrixLayoutCreate(handle, dtype, rows, columns, ld):
    require(dtype in _TYPES, f"the stub lacks type {dtype}")
    require(ld >= rows, f"a column of {rows} does not fit a leading dimension of {ld}")
    create(handle, "layout", SimpleNamespace(dtype=np.dtype(_TYPES[dtype]), shape=(rows, columns), ld=ld))


@entry(POINTER)
def cublasLtMatrixLayoutDestroy(handle):
    destroy("layout", handle)


@entry(POINTER)
def cublasLtMatmulPreferenceCreate(handle):
    create(handle, "preference", SimpleNamespace(workspace=0, reductions=7))


@entry(POINTER)
def cublasLtMatmulPreferenceDestroy(handle):
    destroy("preference", handle)


@entry(POINTER, c_int, POINTER, c_size_t)
def cublasLtMatmulPreferenceSetAttribute(handle, *arguments):
    set_attribute(get("preference", handle), {1: ("workspace", 8), 3: ("reductions", 4)}, *arguments)


def checked(handle, operation, *layouts):
    """The operation, the layouts of its A, B and D, and its (m, n, k)."""
    get("library", handle)
    operation, (a, b, c, d) = get("operation", operation), (get("layout", layout) for layout in layouts)
    (m, k), (depth, n) = a.shape[:: -1 if operation.transa else 1], b.shape[:: -1 if operation.transb else 1]
    require(k == depth and c.shape == d.shape == (m, n), f"{m}x{k} times {depth}x{n} is not {d.shape}")
    if a.dtype.itemsize == 1:
        require((operation.transa, operation.transb) == (1, 0), "fp8 must be TN", Status.NOT_SUPPORTED)
        aligned = all(x.ld * x.dtype.itemsize % 16 == 0 for x in (a, b, d))
        require(aligned, "fp8 needs columns aligned to 16 bytes", Status.NOT_SUPPORTED)
    else:
        require(a.dtype == b.dtype and d.dtype in (a.dtype, np.float32), "mixed types", Status.NOT_SUPPORTED)
    return operation, (a, b, d), (m, n, k)


@entry(*[POINTER] * 7, c_int, POINTER, POINTER)
def cublasLtMatmulAlgoGetHeuristic(handle, operation, a, b, c, d, preference, wanted, address, count):
    operation, _, mnk = checked(handle, operation, a, b, c, d)
    preference = get("preference", preference)
    require(wanted > 0, "no results were asked for")
    results = host(address, wanted * _RESULT.itemsize).view(_RESULT)
    found = min(wanted, len(gpu.options.algorithms))
    for index in range(found):
        results[index] = (
            [_MAGIC, index, preference.workspace, 0, 0, 0, 0, _MAGIC],
            preference.workspace,
            0,
            0,
        )
    put(count, c_int, found)
    return {"mnk": mnk, "wanted": wanted, **vars(operation), **vars(preference)}


def algorithm(address):
    """Its place in the heuristic's list, and the workspace that it needs."""
    words = host(address, 64).view("<u8").tolist()
    require(words[0] == words[7] == _MAGIC, "the algorithm did not come from the heuristic")
    return words[1], words[2]


@entry(POINTER, c_int, POINTER, c_size_t, POINTER)
def cublasLtMatmulAlgoConfigGetAttribute(algo, attribute, value, nbytes, written):
    index, _ = algorithm(algo)
    values = {0: 100 + index, 1: 23, 2: 1 + index}  # ID, TILE_ID (128x256), SPLITK_NUM
    require(attribute in values and nbytes == 4, f"attribute {attribute} of {nbytes} bytes")
    put(value, c_int, values[attribute])
    put(written, c_size_t, nbytes)


def matrix(address, layout):
    """The allocation that holds a matrix, and a view of it."""
    require(address % 256 == 0, "the heuristic took the matrices to be aligned to 256 bytes")
    (rows, columns), size = layout.shape, layout.dtype.itemsize
    holder, start = gpu.memory.span(address, layout.ld * columns * size)
    raw = holder.data[start : start + layout.ld * columns * size]
    return holder, raw.view(layout.dtype).reshape(columns, layout.ld).T[:rows]


@entry(*[POINTER] * 14, c_size_t, POINTER)
def cublasLtMatmul(
    handle, operation, alpha, a, la, b, lb, beta, c, lc, d, ld, algo, workspace, nbytes, stream
):
    operation, layouts, _ = checked(handle, operation, la, lb, lc, ld)
    scales = c_float.from_address(alpha).value, c_float.from_address(beta).value
    require(scales == (1, 0) and c == d, "the stub computes only D = A x B, in place")
    index, needed = algorithm(algo)
    require(nbytes >= needed and workspace % 256 == 0, "the workspace is too small or misaligned")
    gpu.memory.span(workspace, nbytes)
    behaviour = gpu.options.algorithms[index]
    require(behaviour != "unsupported", "told to refuse it", Status.NOT_SUPPORTED)
    holders, (x, y, z) = zip(*map(matrix, (a, b, d), layouts), strict=True)

    def work():
        require(behaviour != "fault", "the algorithm was told to fault", Code.ILLEGAL_ADDRESS)
        left, right = (x.T if operation.transa else x), (y.T if operation.transb else y)
        product = left.astype(np.float32) @ right.astype(np.float32)
        z[:] = -product if behaviour == "wrong" else product
        holders[2].write(0, [])  # forgets the digest

    time_us = 1.0 if isinstance(behaviour, str) else behaviour
    get("stream", stream).launch(LibraryCall(work, f"algorithm {index}", list(holders), time_us))
