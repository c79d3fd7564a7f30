"""`pack_weights` on what the formats' own projects pack, against what they read back."""

import pytest
import torch
from auto_round.export.export_to_awq.utils import dequantize_gemm
from compressed_tensors.entrypoints.convert.converters.fp8block_dequantizer import FP8BlockDequantizer
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from mmatune import InputError, pack_weights
from tests.serve.packed import tuned, weights_of
from tests.serve.torch_calls import checkpoints
from tests.serve.torch_calls.checkpoints import GROUP, random_weight

N, K = 160, 256


def assert_reads(kernel, tensors, checkpoint, expected, rtol=0):
    """`expected` is N x K. Where they round in another order, `rtol` is still far less than a step of the codes."""
    packed = pack_weights(kernel, tensors, checkpoint)
    raw = {name: each.view(torch.uint8).numpy() for name, each in packed.items()}
    got = torch.from_numpy(weights_of(kernel, raw)).mT.squeeze(0)
    torch.testing.assert_close(got, expected.double(), rtol=rtol, atol=0)


def test_awq():
    tensors = checkpoints.awq(random_weight(N, K)).state_dict()
    expected = dequantize_gemm(**tensors, bits=4, group_size=GROUP).T
    assert_reads(tuned(N, K, group_size=GROUP, zero_points=True), tensors, "awq", expected)


@pytest.mark.parametrize("version", ["gptq_v1", "gptq_v2"])
def test_gptq(version):
    tensors, expected = checkpoints.gptq(random_weight(N, K), version)
    assert_reads(tuned(N, K, group_size=GROUP, zero_points=True), tensors, version, expected)


@pytest.mark.parametrize(
    ("preset", "format_", "weights", "options"),
    [
        ("W4A16", "pack-quantized", "int4", {"group_size": 128}),
        ("W4A16_ASYM", "pack-quantized", "int4", {"group_size": 32, "zero_points": True}),
        ("W8A16", "pack-quantized", "s8", {"group_size": 128}),
        ("W8A8", "int-quantized", "s8", {}),
        ("FP8", "float-quantized", "e4m3", {}),
        ("FP8_DYNAMIC", "float-quantized", "e4m3", {}),
        ("FP8_BLOCK", "float-quantized", "e4m3", {"group_size": 128}),
        ("MXFP4A16", "mxfp4-pack-quantized", "mxfp4", {}),
        ("NVFP4A16", "nvfp4-pack-quantized", "nvfp4", {"global_scale": True}),
    ],
)
def test_compressed_tensors(preset, format_, weights, options):
    tensors, expected = checkpoints.compressed_tensors(random_weight(N, K), preset, format_)
    rtol = 2**-8 * (weights == "nvfp4")
    assert_reads(tuned(N, K, weights, "bf16", **options), tensors, "compressed-tensors", expected, rtol)


@pytest.mark.parametrize(
    ("preset", "format_"),
    [("NVFP4", "nvfp4-pack-quantized"), ("MXFP4", "mxfp4-pack-quantized"), ("MXFP8", "mxfp8-quantized")],
)
def test_compressed_tensors_under_activations_of_their_own_format(preset, format_):
    tensors, expected = checkpoints.compressed_tensors(random_weight(N, K), preset, format_)
    is_nv = preset == "NVFP4"
    tensors |= {"input_global_scale": torch.ones(1)} if is_nv else {}
    kernel = tuned(N, K, None, preset, global_scale=is_nv)
    packed = pack_weights(kernel, tensors, "compressed-tensors")
    raw = {name: each.view(torch.uint8).numpy() for name, each in packed.items()}
    got = torch.from_numpy(weights_of(kernel, raw))[0].T
    torch.testing.assert_close(got, expected.double(), rtol=2**-8 * is_nv, atol=0)


def test_deepseeks_blocks():
    weight, scales = torch.randn(N, K).to(torch.float8_e4m3fn), torch.rand(2, 2).bfloat16().float()
    tensors = {"up.weight": weight, "up.weight_scale_inv": scales}
    expected = FP8BlockDequantizer(targets=["up"]).process(dict(tensors))["up.weight"]
    assert_reads(tuned(N, K, "e4m3", "bf16", group_size=128), tensors, "fp8", expected)


def test_gpt_oss_whose_k_is_no_multiple_of_128():
    blocks = torch.randint(256, (2, 8, 90, 16), dtype=torch.uint8)
    scales = torch.randint(110, 135, (2, 8, 90), dtype=torch.uint8)
    kernel, expected = (
        tuned(8, 2880, "mxfp4", "bf16", groups=2),
        convert_moe_packed_tensors(blocks, scales).mT,
    )
    typed = blocks.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu)
    for codes, exponents in (blocks, scales), typed:
        assert_reads(kernel, {"down_proj_blocks": codes, "down_proj_scales": exponents}, "gpt-oss", expected)


def test_modelopts_nvfp4_with_a_second_scale_for_each_fused_projection(both_families):
    tensors, parts = [], []
    for n, size in (32, 1), (12, 10), (12, 0.1):
        codes, scales, second = NVFP4QTensor.quantize(size * random_weight(n, 64), 16)
        parts.append(codes.dequantize(scale=scales, double_scale=second, block_sizes={-1: 16}))
        tensors.append({"weight": codes._quantized_data, "weight_scale": scales, "weight_scale_2": second})
        tensors[-1] |= {"input_scale": torch.tensor(3.0), "bias": torch.randn(n).bfloat16()}
    kernel = both_families(56, 64, weights="nvfp4", global_scale=True, bias=True, out_dtype="f32")
    assert_reads(kernel, tensors, "modelopt", torch.cat(parts), 2**-22)
    packed, bias = pack_weights(kernel, tensors, "modelopt"), torch.cat([each["bias"] for each in tensors])
    for m in 3, 9:
        x = torch.randn(m, 64).bfloat16()
        expected = x.float() @ torch.cat(parts).T + bias
        torch.testing.assert_close(kernel(x, **packed), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"axis": 0}, {"block_sizes": {-1: 128, -2: 128}}])
def test_modelopts_fp8(options):
    codes, scales = FP8QTensor.quantize(random_weight(N, K).bfloat16(), **options)
    expected = codes.dequantize(scale=scales, block_sizes=options.get("block_sizes"))
    tensors = {"weight": codes._quantized_data, "weight_scale": scales}
    assert_reads(tuned(N, K, "e4m3", "bf16", group_size=128), tensors, "modelopt", expected)


def test_parameters_are_read_and_a_tensor_with_no_values_is_refused():
    kernel, codes = tuned(8, 32, "s8", "bf16"), torch.randint(-128, 128, (32, 8))
    scales = torch.nn.Parameter(torch.full((1, 8), 0.5, dtype=torch.bfloat16))
    assert_reads(kernel, {"b": codes, "scale_b": scales}, "logical", codes.T / 2)
    for unreadable in codes.to("meta"), codes.to_sparse():
        with pytest.raises(InputError, match="b cannot be read"):
            pack_weights(kernel, {"b": unreadable, "scale_b": scales})


def test_an_awq_linear_layer_through_the_operator(posing, both_families):
    """Its N of 40 leaves the rows of its zero points padded."""
    layer = checkpoints.awq(random_weight(40, 192), bias=True)
    kernel = both_families(40, 192, "f16", weights="int4", group_size=GROUP, zero_points=True, bias=True)
    packed = pack_weights(kernel, layer.state_dict(), "awq")
    assert packed["zero_b"].shape == (3, 48) and all(each.is_contiguous() for each in packed.values())
    torch.compiler.reset()
    compiled = torch.compile(lambda x: kernel(x, **packed), fullgraph=True, dynamic=True)
    for m in 5, 17:
        x = torch.randn(m, 192).half()
        with torch.compiler.set_stance("default" if m == 5 else "fail_on_recompile"):
            torch.testing.assert_close(y := compiled(x), layer(x).view(m, 40), rtol=2e-3, atol=2e-3)
    assert posing.launches == 2

    unpadded = packed["zero_b"][:, :40]
    assert torch.equal(kernel(x, **packed | {"zero_b": unpadded}), y)
    with pytest.raises(InputError, match=r"zero_b has the strides \(40, 1\)"):
        kernel(x, **packed | {"zero_b": unpadded.contiguous()})
    with pytest.raises(InputError, match="pack_weights"):
        kernel(x, **packed | {"b": layer.qweight})
    torch.library.opcheck(torch.ops.mmatune.gemm, (kernel.name, x[:2]), packed)
