"""An array library in miniature, over the driver's memory, which exports through DLPack as real ones do."""

import ctypes
from ctypes import c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p

import numpy as np
from cuda.bindings import driver as cu

from mmatune.isa.types import FOUR_BIT, TYPES
from mmatune.runtime import driver
from mmatune.verify.operands import from_memory, to_memory

# DLDataTypeCode, by the header of DLPack 1.3.
CODES = {"s": 0, "u": 1, "f": 2, "tf": 2, "bf": 4, "e4m3": 10, "e5m2": 12}
LEGACY = 1
READ_ONLY, COPIED, PADDED = 1, 2, 4


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p), ("device_type", c_int32), ("device_id", c_int32), ("ndim", c_int32),
        ("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16),
        ("shape", ctypes.POINTER(c_int64)), ("strides", ctypes.POINTER(c_int64)), ("byte_offset", c_uint64),
    )  # fmt: skip


Deleter = ctypes.CFUNCTYPE(None, c_void_p)


class Legacy(ctypes.Structure):
    _fields_ = (("tensor", DLTensor), ("manager", c_void_p), ("deleter", Deleter))


class Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32), ("minor", c_uint32), ("manager", c_void_p), ("deleter", Deleter),
        ("flags", c_uint64), ("tensor", DLTensor),
    )  # fmt: skip


def _python(name, result, *types):
    return ctypes.PYFUNCTYPE(result, *types)((name, ctypes.pythonapi))


_new_capsule = _python("PyCapsule_New", ctypes.py_object, c_void_p, ctypes.c_char_p, Deleter)
_capsule_name = _python("PyCapsule_GetName", ctypes.c_char_p, c_void_p)
capsule_pointer = _python("PyCapsule_GetPointer", c_void_p, c_void_p, ctypes.c_char_p)
_NAMES = {Legacy: b"dltensor", Versioned: b"dltensor_versioned"}

exported = {}  # every description whose deleter has not been called


@Deleter
def _delete(address):
    del exported[address]


@Deleter
def _destroy(capsule):
    if (name := _capsule_name(capsule)) in _NAMES.values():
        _delete(capsule_pointer(capsule, name))


def call(function, *arguments):
    status, *results = getattr(cu, function)(*arguments)
    assert not int(status), (function, status)
    return results[0] if results else None


def new_stream():
    return int(call("cuStreamCreate", 1))


def element(dtype):
    return CODES.get(dtype) or CODES[dtype.rstrip("0123456789")], TYPES[dtype].bits, 1


class Array:
    """`pending` is a stream with work on the array, for which a consumer's stream is made to wait."""

    place, major, flags, byte_offset, pending = (2, 0), 1, 0, 0, None

    def __init__(self, data, element, shape, strides, **others):
        vars(self).update(data=data, element=element, shape=shape, strides=strides, **others)
        self.streams = []

    def but(self, **changes):
        return type(self)(
            **{name: value for name, value in (vars(self) | changes).items() if name != "streams"}
        )

    def __dlpack_device__(self):
        return self.place

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        assert stream != 0, "DLPack forbids 0 on CUDA"
        self.streams.append(stream)
        if self.pending and stream not in (-1, self.pending):
            event = call("cuEventCreate", 0)
            call("cuEventRecord", event, self.pending)
            call("cuStreamWaitEvent", stream, event, 0)
        shape, strides = (
            (each and (c_int64 * len(each))(*each)) or None for each in (self.shape, self.strides)
        )
        tensor = DLTensor(
            self.data, *self.place, len(self.shape), *self.element, shape, strides, self.byte_offset
        )
        versioned = max_version and max_version[0] >= 1
        managed = (
            Versioned(self.major, 3, None, _delete, self.flags, tensor)
            if versioned
            else Legacy(tensor, None, _delete)
        )
        exported[ctypes.addressof(managed)] = managed
        return _new_capsule(ctypes.addressof(managed), _NAMES[type(managed)], _destroy)


class OldArray(Array):
    """From before DLPack 1.0."""

    def __dlpack__(self, stream=None):
        return super().__dlpack__(stream=stream)


def write(address, raw, stream=LEGACY, wait=True):
    call("cuMemcpyHtoDAsync", address, raw.ctypes.data, raw.nbytes, stream)
    if wait:
        call("cuStreamSynchronize", stream)


def read(address, nbytes, stream=LEGACY):
    raw = np.empty(nbytes, np.uint8)
    call("cuMemcpyDtoHAsync", raw.ctypes.data, address, nbytes, stream)
    call("cuStreamSynchronize", stream)
    return raw


def _reach(problem, tensor):
    """An allocation ends with the last element, as that of a slice may, so that reading the padding faults."""
    return (
        problem.tensor(tensor).nbytes - problem.tensor(tensor).stride_bytes + problem.tensor(tensor).row_bytes
    )


def fill(array, problem, tensor, values, stream=LEGACY, wait=True):
    write(array.data, to_memory(problem, tensor, values)[: _reach(problem, tensor)], stream, wait)


def put(problem, tensor, values=None, kind=Array):
    """Logical values as a user's view of them. With none, the memory holds 0xFF."""
    rows, columns = problem.tensor(tensor).stored_shape
    shape, strides = [rows, columns], [problem.tensor(tensor).leading, 1]
    if problem.tensor(tensor).transposed or (tensor.startswith("scale") and problem.scales == "block"):
        shape, strides = shape[::-1], strides[::-1]
    if problem.tensor(tensor).copies > 1:
        shape, strides = [problem.batch, *shape], [rows * problem.tensor(tensor).leading, *strides]
    nbytes = _reach(problem, tensor)
    array = kind(
        driver.allocate(nbytes), element(problem.tensor(tensor).dtype.name), tuple(shape), tuple(strides)
    )
    if values is None:
        write(array.data, np.full(nbytes, 0xFF, np.uint8))
    else:
        fill(array, problem, tensor, values)
    return array


def in_bytes(array):
    """4-bit elements in pairs, as PyTorch holds them."""
    assert array.element[1] == TYPES[FOUR_BIT[0]].bits
    axes = [
        ((n + 1) // 2, 1) if step == 1 else (n, step // 2)
        for n, step in zip(array.shape, array.strides, strict=True)
    ]
    shape, strides = zip(*axes, strict=True)
    return array.but(element=element("u8"), shape=shape, strides=strides)


def output(problem, array, stream=LEGACY):
    raw = read(array.data + array.byte_offset, _reach(problem, "c"), stream)
    return from_memory(problem, "c", np.pad(raw, (0, problem.tensor("c").nbytes - raw.size)))
