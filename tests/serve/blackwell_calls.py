"""Kernels for a B200: grids that follow M under launch control, and a checkpoint's tensors."""

import numpy as np
import pytest

import mmatune
from mmatune.runtime import driver
from mmatune.verify.compare import Reference
from mmatune.verify.operands import random_operands, to_memory
from tests.kernels import plan_for
from tests.serve.bundles import range_export
from tests.serve.calls import named, watching
from tests.serve.producer import Array, element, output, put, write
from tests.serve.test_pack_weights import fp4

PAIR = "family=tcgen05 instr=256x128x64 tile=128x128x128 warps=4x1 swizzle=64 stages=2 cluster=2x1"


def as_bytes(problem, name, values):
    """fp4 in pairs, and tiled scales flat, as PyTorch's users hold them."""
    spec, raw = problem.tensor(name), to_memory(problem, name, values).view(np.uint8)
    write(address := driver.allocate(raw.nbytes), raw)
    shape, strides = (
        ((raw.size,), (1,)) if spec.tiled else ((spec.outer.size, spec.row_bytes), (spec.row_bytes, 1))
    )
    order = slice(None, None, -1 if spec.transposed else 1)
    return Array(address, element("u8"), shape[order], strides[order])


@pytest.mark.parametrize(("m", "ctas"), [(3, 2), (260, 4)])
def test_nvfp4_under_launch_control_has_a_pair_for_each_tile(tmp_path, m, ctas):
    plan = plan_for(f"{PAIR} scheduler=launch_control", "8x32x128", "e2m1", "b200", scales="nv")
    kernel = mmatune.load(range_export(tmp_path, [(1, 600, 0)], plan))
    problem = kernel.problem.at(m)
    values, out = random_operands(problem, m), put(problem, "c")
    with watching() as entries:
        kernel(**{name: as_bytes(problem, name, each) for name, each in values.items()}, out=out)
    assert [entry["grid"] for entry in named(entries, "cuLaunchKernelEx")] == [[ctas, 1, 1]]
    comparison = Reference.of(problem, values, 0).compare(output(problem, out)[0])
    assert comparison.ok, comparison.detail


def on_the_card(array):
    write(address := driver.allocate(array.nbytes), array.ravel("K").view(np.uint8))
    strides = [step // array.itemsize for step in array.strides]
    return Array(address, element({"uint8": "u8", "float32": "f32"}[array.dtype.name]), array.shape, strides)


def test_an_nvfp4_checkpoints_layer(tmp_path):
    plan = plan_for(PAIR, "8x160x128", "nvfp4", "b200", global_scale=True, out_dtype="f32")
    kernel = mmatune.load(range_export(tmp_path, [(1, 600, 0)], plan))
    (a, scale_a, x), (weight, weight_scale, w) = fp4(5, 128, 16, 1), fp4(160, 128, 16)
    stored = {"weight": weight, "weight_scale": weight_scale, "weight_scale_2": 0.5, "input_scale": 0.25}
    problem = kernel.problem.at(5)
    arrays = mmatune.pack_weights(kernel, stored, "modelopt")
    arrays |= {"a": a, "scale_a": to_memory(problem, "scale_a", scale_a)}
    kernel(**{name: on_the_card(each) for name, each in arrays.items()}, out=(out := put(problem, "c")))
    np.testing.assert_allclose(output(problem, out)[0], x.T @ w / 8, atol=1e-3)
