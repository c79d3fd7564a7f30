"""The stub is only worth something if it refuses what the driver refuses."""

import json
import pickle

from tests.kernels import kernel_for, plan_for

MISUSE = """
import json, pickle, sys
import numpy as np
from msgspec.structs import replace
from mmatune.launch import TensorMap
from mmatune.runtime import driver
from mmatune.runtime.buffers import Slot
from mmatune.runtime.runnable import LoadedKernel

seen = {}
def attempt(name, call, *arguments):
    try:
        call(*arguments)
        seen[name] = "ok"
    except driver.CudaError as error:
        seen[name] = error.name.removeprefix("CUDA_ERROR_")

attempt("before cuInit", driver.device_count)
driver.initialise()
attempt("no context", driver.allocate, 16)
driver.enter_context(0)
stream = driver.Stream()
buffer = driver.allocate(4096)
attempt("copy to the end", stream.upload, buffer + 4000, np.zeros(96, np.uint8))
attempt("copy past the end", stream.upload, buffer + 4000, np.zeros(97, np.uint8))

good = TensorMap("a", (64, 8), (128,), (64, 8), 128)
attempt("map", driver.encode_tensor_map, good, "f16", buffer)
attempt("map address", driver.encode_tensor_map, good, "f16", buffer + 2)
attempt("map stride", driver.encode_tensor_map, replace(good, stride_bytes=(130,)), "f16", buffer)
attempt("map box", driver.encode_tensor_map, replace(good, box=(64, 257)), "f16", buffer)
attempt("map box width", driver.encode_tensor_map, replace(good, box=(4, 8)), "f16", buffer)
attempt("map swizzle", driver.encode_tensor_map, replace(good, swizzle=64), "f16", buffer)
aligned = driver.aligned_bytes
driver.aligned_bytes = lambda nbytes: aligned(nbytes + 16)[16:]
attempt("map on the host", driver.encode_tensor_map, good, "f16", buffer)
driver.aligned_bytes = aligned
driver.free(buffer)
attempt("use after free", stream.fill, buffer, 0, 1)
attempt("double free", driver.free, buffer)

start, stop = driver.Event(), driver.Event()
stream.record(start)
attempt("event never recorded", stop.microseconds_since, start)
stream.record(stop)
attempt("event not awaited", stop.microseconds_since, start)
stream.wait()
attempt("event awaited", stop.microseconds_since, start)
attempt("wait under capture", stream.capture, stream.wait)
attempt("capture after a failed one", stream.capture, lambda: None)

kernel = pickle.load(open(sys.argv[1], "rb"))
slot = Slot({name: driver.allocate(2**17) for name in "abc"})
allow, driver.Function._allow = driver.Function._allow, lambda *_: None
attempt("no opt-in", LoadedKernel(kernel, stream).enqueue, slot)
driver.Function._allow = allow
loaded = LoadedKernel(kernel, stream)
graph = stream.capture(lambda: loaded.enqueue(slot))
driver.free(slot["b"])
stream.replay(graph)
attempt("graph on freed memory", stream.wait)
attempt("anything after a fault", driver.allocate, 16)
print(json.dumps(seen))
"""


def test_misuse_gets_the_documented_error(stub, tmp_path):
    kernel = kernel_for(plan_for("instr=64x32x16 tile=64x32x64 warps=4x1 stages=5"))
    assert kernel.launch.shared_bytes > 48 * 1024
    (tmp_path / "kernel").write_bytes(pickle.dumps(kernel))
    done = stub.python(MISUSE, tmp_path / "kernel")
    assert done.returncode == 0, done.stderr
    invalid = ["copy past the end", "use after free", "double free", "no opt-in"]
    invalid += [f"map {part}" for part in ("address", "stride", "box", "box width", "swizzle", "on the host")]
    assert json.loads(done.stdout) == {
        **dict.fromkeys(["copy to the end", "map", "event awaited", "capture after a failed one"], "ok"),
        **dict.fromkeys(invalid, "INVALID_VALUE"),
        "before cuInit": "NOT_INITIALIZED",
        "no context": "INVALID_CONTEXT",
        "event never recorded": "INVALID_HANDLE",
        "event not awaited": "NOT_READY",
        "wait under capture": "STREAM_CAPTURE_UNSUPPORTED",
        "graph on freed memory": "ILLEGAL_ADDRESS",
        "anything after a fault": "ILLEGAL_ADDRESS",
    }
