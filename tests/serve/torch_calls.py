"""Real PyTorch tensors, from a build with no CUDA, posing as the stub's. test_load.py runs these.

PyTorch writes each capsule. Only its device and its address are changed, to those of a copy on the stub.
"""

import copy
import ctypes
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import mmatune
from examples import linear
from mmatune.runtime import driver
from tests.serve import producer
from tests.serve.bundles import MMA, WGMMA
from tests.serve.calls import FP8, NIBBLES


def host_bytes(storage):
    return np.ctypeslib.as_array((ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr()))


@pytest.fixture
def posing(monkeypatch):
    state = SimpleNamespace(current=producer.new_stream(), streams=[], calls=0)
    export, run, copies = torch.Tensor.__dlpack__, mmatune.Gemm.__call__, {}

    def export_from_stub(tensor, *, stream, **options):
        state.streams.append(stream)
        capsule, storage = export(tensor, **options), tensor.untyped_storage()
        if storage.data_ptr() not in copies:
            copies[storage.data_ptr()] = storage, driver.allocate(storage.nbytes())
            producer.write(copies[storage.data_ptr()][1], host_bytes(storage))
        start = producer.capsule_pointer(id(capsule), b"dltensor_versioned")
        described = producer.Versioned.from_address(start).tensor
        described.device_type = 2
        described.data += copies[storage.data_ptr()][1] - storage.data_ptr()
        return capsule

    def run_and_copy_back(*arguments, **options):
        copies.clear()
        out = run(*arguments, **options)
        storage, address = copies[out.untyped_storage().data_ptr()]
        # Only the stream that should have had the launch is waited for.
        host_bytes(storage)[:] = producer.read(
            address, storage.nbytes(), options.get("stream", state.current)
        )
        state.calls += 1
        return out

    monkeypatch.setattr(torch.Tensor, "__dlpack__", export_from_stub)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.Tensor, "get_device", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: state.current, raising=False)
    monkeypatch.setattr(mmatune.Gemm, "__call__", run_and_copy_back)
    torch.manual_seed(0)
    return state


def small(*shape, dtype=torch.bfloat16):
    """Whole numbers, whose products and sums are exact in every type here."""
    return torch.randint(-2, 3, shape).to(dtype)


def assert_exact(got, expected):
    assert torch.equal(got.double(), expected)


@pytest.fixture(scope="module")
def plain(load):
    return load(WGMMA, "24x16x40")


def test_a_tensor_on_the_cpu_is_refused(plain):
    with pytest.raises(mmatune.InputError, match=r"^a .*CPU.*GPU 0"):
        plain(small(24, 40), small(16, 40).T)
    with pytest.raises(mmatune.InputError, match=r"^a .*not .*GPU.*meta"):
        plain(torch.empty(24, 40, device="meta"), small(16, 40).T)


def test_the_output_is_a_tensor_made_on_the_current_stream(posing, plain):
    x, weight = small(24, 40), small(16, 40)
    y = plain(x, weight.T)
    assert (type(y), y.dtype, y.is_contiguous()) == (torch.Tensor, torch.bfloat16, True)
    assert_exact(y, x.double() @ weight.double().T)
    assert_exact(plain(x, weight.T, stream=(given := producer.new_stream())), y.double())
    assert posing.streams == [-1] * 3 + [given] * 3
    assert (sys.getrefcount(x), x._use_count()) == (2, 1)


def test_slices_and_batches(posing, load):
    kernel = load(MMA, "5x9x37", "f16", lda=64, ldd=24, batch=2, b_layout="row", out_dtype="f32", beta=1)
    a, b = small(2, 5, 64, dtype=torch.half)[..., 24:61], small(2, 37, 9, dtype=torch.half)
    addend = small(2, 5, 24, dtype=torch.float)[..., 4:13]
    y = kernel(a, b, addend=addend)
    assert y.stride() == (120, 24, 1)
    assert_exact(y, a.double() @ b.double() + addend)


def test_one_row_of_a_wider_tensor(posing, load):
    x, weight = small(3, 64, dtype=torch.half)[1:2, 8:24], small(16, 16, dtype=torch.half)
    assert_exact(load(WGMMA, "1x16x16", "f16")(x, weight.T), x.double() @ weight.double().T)


def test_fp8_with_row_scales_shaped_as_for_scaled_mm(posing, load):
    a, b = small(5, 32, dtype=torch.float8_e4m3fn), small(8, 32, dtype=torch.float8_e5m2).T
    scale_a, scale_b = 2.0 ** small(5, 1, dtype=torch.float), 2.0 ** small(1, 8, dtype=torch.float)
    y = load(FP8, "5x8x32", "e4m3", b_dtype="e5m2", scales="row")(a, b, scale_a=scale_a, scale_b=scale_b)
    assert_exact(y, (a.double() @ b.double()) * scale_a * scale_b)


def test_four_bit_pairs_in_bytes(posing, load):
    a, weight = small(5, 32, dtype=torch.int8), small(8, 32, dtype=torch.int8)
    packed_a, packed_weight = (each[:, ::2] & 15 | each[:, 1::2] << 4 for each in (a, weight))
    y = load(NIBBLES, "5x8x32", "s4")(packed_a, packed_weight.view(torch.uint8).T)
    assert y.dtype == torch.int32
    assert_exact(y, a.double() @ weight.double().T)


@pytest.mark.parametrize(
    ("a", "message"),
    [
        (lambda: small(24 * 40 + 1)[1:].view(24, 40), "^a .* 2 B.* 16 B"),
        (lambda: small(24, 48)[:, :40], r"^a .*strides \(48, 1\)"),
        (lambda: small(40, 24).T, r"^a .*strides \(1, 24\)"),
        (lambda: small(1, 40).expand(24, 40), r"^a .*strides \(0, 1\)"),
        (lambda: small(24, 40).half(), "^a .* float16.* bfloat16"),
        (lambda: small(24, 40, dtype=torch.float8_e4m3fnuz), "^a .*float8_e4m3fnuz.* bfloat16"),
        (lambda: small(24, 40).to_sparse(), "^a .*DLPack.*(?i:strided|sparse)"),
        (lambda: small(24, 40).requires_grad_(), "^a .*gradient.*(detach|no_grad|inference_mode)"),
    ],
)
def test_refusals(posing, plain, a, message):
    with pytest.raises(mmatune.InputError, match=message):
        plain(a(), small(16, 40).T)


@pytest.fixture(scope="module")
def biased(load):
    return load(WGMMA, "8x16x40", bias=True)


def test_the_example_swaps_the_kernel_in(posing, biased, capsys):
    with torch.inference_mode():
        linear.compare(biased, "cpu")
    other, tuned = capsys.readouterr().out.splitlines()
    assert re.match("9 .*PyTorch", other) and re.match("8 .*tuned", tuned)
    assert posing.calls == 1


def test_the_examples_layer_falls_back_and_keeps_its_parameters(posing, biased, plain):
    original = torch.nn.Linear(40, 16, dtype=torch.bfloat16)
    layer = copy.deepcopy(linear.TunedLinear(original, biased))
    assert layer.state_dict().keys() == original.state_dict().keys()
    layer(small(8, 40)).sum().backward()
    assert layer.weight.grad is not None
    with torch.no_grad():
        for x in (small(40, 8).T, small(8 * 40 + 1)[1:].view(8, 40), small(0, 40)):
            assert torch.equal(layer(x), original(x))
        assert posing.calls == 0
        torch.testing.assert_close(layer(x := small(2, 4, 40)), original(x))
    assert posing.calls == 1
    with pytest.raises(mmatune.InputError, match=r"24x16x40 .*Linear.*bfloat16"):
        linear.TunedLinear(original, plain)


def test_the_example_says_what_it_needs(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["linear.py"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="GPU"):
        linear.main()
