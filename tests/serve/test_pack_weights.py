"""`pack_weights` with numpy. torch_calls/quantisers.py judges it by the formats' own projects."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from mmatune import InputError, pack_weights
from mmatune.serve.operands import Operand
from mmatune.verify.operands import random_operands
from tests.kernels import plan_for
from tests.serve.bundles import UNPACKING_MMA, range_export
from tests.serve.packed import logical, tuned, weights_of

E4M3 = ml_dtypes.float8_e4m3fn
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def words(values, order=range(8), bits=4):
    """Packs the last axis."""
    values = np.pad(values, [(0, 0), (0, -values.shape[1] % len(order))]).astype(np.uint32)
    fields = (values[:, column :: len(order)] << bits * place for place, column in enumerate(order))
    return sum(fields).view(np.int32)


class Int4:
    """One layer in each format. Its scales are powers of two, so no weight is rounded."""

    def __init__(self, n=24, k=128, group=64, zero=None, seed=0):
        rng, self.of_each, shape = np.random.default_rng(seed), np.arange(k) // group, (-(-k // group), n)
        self.codes, self.scales = rng.integers(0, 16, (k, n)), 2.0 ** rng.integers(-6, 3, shape)
        self.zeros = rng.integers(0, 16, shape) if zero is None else np.full(shape, zero)

    @property
    def values(self):
        return (self.codes - self.zeros[self.of_each]) * self.scales[self.of_each]

    def tensors(self, checkpoint):
        codes, zeros, scales = self.codes, self.zeros, self.scales.astype(np.float16)
        if checkpoint == "awq":
            order = 0, 2, 4, 6, 1, 3, 5, 7
            return {"qweight": words(codes, order), "qzeros": words(zeros, order), "scales": scales}
        if checkpoint.startswith("gptq"):
            stored = words((zeros - (checkpoint == "gptq_v1")) % 16)
            return {"qweight": words(codes.T).T, "qzeros": stored, "scales": scales, "g_idx": self.of_each}
        if checkpoint == "logical":
            return {"b": codes, "scale_b": self.scales, "zero_b": zeros}
        return {
            "weight_packed": words(codes.T),
            "weight_scale": scales.T,
            "weight_zero_point": words(zeros).T,
            "weight_shape": np.array(codes.T.shape),
        }


def fp4(n, k, group, seed=0):
    """Pairs of codes, the bits of scales near 1, and the values as K x N."""
    rng = np.random.default_rng(seed)
    codes, exponents = rng.integers(0, 16, (n, k), np.uint8), rng.integers(-3, 4, (n, k // group))
    scales = (2.0**exponents).astype(E4M3) if group == 16 else (exponents + 127).astype(np.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4, scales, (E2M1[codes] * 2.0 ** exponents.repeat(group, 1)).T


def assert_packs(kernel, tensors, checkpoint, *values):
    packed = pack_weights(kernel, tensors, checkpoint)
    np.testing.assert_array_equal(weights_of(kernel, packed), np.stack(values), strict=False)
    for name, array in packed.items():
        form = Operand(spec := kernel.result.problem.tensor(name)).forms[-spec.is_byte_coded]
        assert (array.shape, tuple(step // array.itemsize for step in array.strides)) == form[1:]
    return packed


INT4 = "awq", "gptq_v1", "gptq_v2", "compressed-tensors", "logical"


@pytest.mark.parametrize("checkpoint", INT4)
@pytest.mark.parametrize(
    ("k", "group", "ours"), [(192, 64, 64), (704, 128, 128), (192, 64, 16), (72, 72, 32)]
)
def test_int4_with_every_zero_point(checkpoint, k, group, ours):
    layer = Int4(24, k, group)
    layer.zeros[0, :16] = range(16)
    kernel = tuned(24, k, group_size=ours, zero_points=True)
    assert_packs(kernel, layer.tensors(checkpoint), checkpoint, layer.values)


@pytest.mark.parametrize("checkpoint", INT4)
def test_symmetric_weights_suit_either_kernel(checkpoint):
    layer = Int4(zero=8)
    tensors = layer.tensors(checkpoint)
    assert set(assert_packs(tuned(24, 128, group_size=64), tensors, checkpoint, layer.values)) == {
        "b",
        "scale_b",
    }
    without = {name: each for name, each in tensors.items() if name not in ("zero_b", "weight_zero_point")}
    assert_packs(tuned(24, 128, group_size=64, zero_points=True), without, checkpoint, layer.values)


@pytest.mark.parametrize(("checkpoint", "group"), [("gptq_v2", 128), ("logical", 128), ("awq", 96)])
def test_two_groups_in_192_are_as_the_format_has_them(checkpoint, group):
    layer = Int4(8, 192, group)
    tensors = layer.tensors(checkpoint) | {"g_idx": None}
    assert_packs(tuned(8, 192, group_size=32, zero_points=True), tensors, checkpoint, layer.values)


@pytest.mark.parametrize("zero", [0, 7, 8, 15])
def test_a_large_scale_is_no_overflow_where_codes_equal_their_zero(zero):
    layer, kernel = Int4(zero=zero), tuned(24, 128, group_size=64, zero_points=True)
    layer.codes[:], layer.scales[:] = zero, 5000
    assert_packs(kernel, layer.tensors("gptq_v1"), "gptq_v1", np.zeros((128, 24)))


def test_eight_bit_words():
    codes, scales = np.random.default_rng(0).integers(0, 256, (32, 8)), np.full((1, 8), 0.25, np.float16)
    packed, zeros = words(codes.T, range(4), 8), words(np.full((1, 8), 127), range(4), 8)
    gptq, kernel = {"qweight": packed.T, "qzeros": zeros, "scales": scales}, tuned(8, 32, "s8")
    assert_packs(kernel, gptq, "gptq_v1", (codes - 128) / 4)
    assert_packs(
        kernel, {"weight_packed": packed, "weight_scale": scales.T}, "compressed-tensors", (codes - 128) / 4
    )
    with pytest.raises(InputError, match="8-bit weights have zero points"):
        pack_weights(kernel, gptq, "gptq_v2")


@pytest.mark.parametrize("block", [(192, 320), (1, 320), (1, 64), (128, 128)])
def test_fp8_scales_are_expanded(block):
    rng = np.random.default_rng(0)
    weight = rng.standard_normal((192, 320)).astype(E4M3)
    scales = 2.0 ** rng.integers(-4, 4, (-(-192 // block[0]), -(-320 // block[1])))
    values = weight.astype(float) * scales.repeat(block[0], 0).repeat(block[1], 1)[:192, :320]
    for checkpoint, name in ("compressed-tensors", "weight_scale"), ("fp8", "weight_scale_inv"):
        tensors = {"weight": weight, name: scales.astype(np.float32), "input_scale": 3.0}
        assert_packs(tuned(192, 320, "e4m3", group_size=64), tensors, checkpoint, values.T)


def test_a_columns_f32_scale_is_kept_whole_by_a_kernel_with_a_global_scale():
    weight, scale = np.full((8, 32), 448, E4M3), np.float32(1e-7)
    tensors, kernel = {"weight": weight, "weight_scale": scale}, tuned(8, 32, "e4m3", global_scale=True)
    assert_packs(kernel, tensors, "modelopt", np.full((32, 8), 448 * float(scale)))


def test_fused_projections_keep_their_own_global_scales_and_biases():
    parts, seconds = [fp4(n, 48, 16, n) for n in (16, 8, 4)], (0.5, 2.0, 0.125)
    values = np.hstack([part[2] * second for part, second in zip(parts, seconds, strict=True)])
    kernel = tuned(28, 48, "nvfp4", global_scale=True, bias=True)
    for checkpoint, codes, name, power in (
        ("modelopt", "weight", "weight_scale_2", 1),
        ("compressed-tensors", "weight_packed", "weight_global_scale", -1),
    ):
        tensors = [
            {codes: pairs, "weight_scale": scales, name: np.float32(second**power)}
            for (pairs, scales, _), second in zip(parts, seconds, strict=True)
        ]
        tensors[1]["bias"] = np.arange(8.0)
        bias = assert_packs(kernel, tensors, checkpoint, values)["bias"]
        assert bias.tolist() == [0] * 16 + list(range(8)) + [0] * 4


def gpt_oss(experts, n, k, blocks="gate_up_proj_blocks", scales="gate_up_proj_scales"):
    pairs, bits, values = map(np.stack, zip(*(fp4(n, k, 32, seed) for seed in range(experts)), strict=True))
    return {blocks: pairs.reshape(experts, n, -1, 16), scales: bits}, values


@pytest.mark.parametrize("experts", [1, 3])
@pytest.mark.parametrize(
    "names",
    [
        ("down_proj_blocks", "down_proj_scales", "down_proj_bias"),
        ("block.3.mlp.mlp1_weight.blocks", "block.3.mlp.mlp1_weight.scales", "block.3.mlp.mlp1_bias"),
    ],
)
def test_gpt_oss_under_both_spellings(experts, names):
    tensors, values = gpt_oss(experts, 6, 96, *names[:2])
    tensors[names[2]] = bias = np.arange(6.0 * experts).reshape(experts, 6)
    packed = assert_packs(
        tuned(6, 96, "mxfp4", "bf16", groups=experts, bias=True), tensors, "gpt-oss", *values
    )
    assert packed["bias"].ravel().tolist() == bias.ravel().tolist()


@pytest.mark.parametrize("activation", ["swiglu", "swiglu_oai"])
def test_experts_in_a_list_or_in_stacks_with_gate_and_up_where_the_activation_has_them(activation):
    layers = [[Int4(16, seed=2 * expert + side) for side in (0, 1)] for expert in range(2)]
    listed = [[each.tensors("gptq_v2") for each in pair] for pair in layers]
    stacks = [
        {name: np.stack([pair[side][name] for pair in listed]) for name in listed[0][0]} for side in (0, 1)
    ]
    axis = 1 if activation == "swiglu" else 2
    values = [np.stack([gate.values, up.values], axis).reshape(128, 32) for gate, up in layers]
    kernel = tuned(32, 128, group_size=64, zero_points=True, groups=2, activation=activation)
    for tensors in listed, stacks:
        assert_packs(kernel, tensors, "gptq_v2", *values)


@pytest.mark.parametrize("weights", ["int4", "s8", "e4m3", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("copies", [{"groups": 3}, {"batch": 2}])
def test_logical_arrays_come_back(weights, copies):
    kernel = tuned(21, 70, weights, zero_points=weights == "int4", global_scale=True, **copies)
    problem = kernel.result.problem
    given = {name: each for name, each in random_operands(problem, 0).items() if name not in ("a", "offsets")}
    as_values = given | {"b": problem.weight_format.code_values(given["b"])}
    for tensors in given, as_values:
        got = logical(problem, pack_weights(kernel, tensors))
        assert {name: each.tobytes() for name, each in got.items()} == {
            name: each.tobytes() for name, each in given.items()
        }


def test_an_exports_folder_needs_no_card(tmp_path):
    layer, options = Int4(), {"weights": "int4", "group_size": 64, "zero_points": True}
    folder = range_export(tmp_path, [(1, 9, 0)], plan_for(UNPACKING_MMA, "8x24x128", "f16", **options))
    packed = pack_weights(str(folder), layer.tensors("awq"), checkpoint="awq")
    np.testing.assert_array_equal(weights_of(tuned(24, 128, **options), packed)[0], layer.values)


def test_memory_is_the_result_and_a_few_bytes_for_each_weight_of_one_expert():
    tensors, experts = Int4(512, 1024).tensors("awq"), 16
    kernel = tuned(512, 1024, group_size=64, zero_points=True, groups=experts)
    tracemalloc.start()
    try:
        packed = pack_weights(kernel, [tensors] * experts, "awq")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak - sum(each.nbytes for each in packed.values()) < 6 * 512 * 1024


def refusal(kernel, tensors, checkpoint):
    with pytest.raises(InputError) as caught:
        pack_weights(kernel, tensors, checkpoint)
    return str(caught.value)


def scales(value):
    return np.full((2, 24), value, np.float32)


@pytest.mark.parametrize(
    ("options", "checkpoint", "changes", "words"),
    [
        ({"zero_points": False}, "awq", {}, "tune with --zero-points"),
        ({"group_size": 128}, "awq", {}, "tune with --group-size 64"),
        ({"group_size": None}, "logical", {}, "tune with --group-size 64"),
        ({"weights": "s8", "zero_points": False}, "compressed-tensors", {}, "tune with --weights int4"),
        ({"k": 256}, "awq", {}, "K = 128, and the kernel is for 8x24x256"),
        ({"n": 32}, "awq", {}, "N = 24, and the kernel is for 8x32x128"),
        ({"groups": 2}, "awq", {}, "1 in the tensors, and 2 in the kernel"),
        ({}, "awq", {"bias": np.ones(24)}, "tune with --bias"),
        ({"bias": True}, "awq", {"bias": np.full(24, 1e5)}, "bias of 100000 overflows f16"),
        ({}, "logical", {"global_scale": 2.0}, "tune with --global-scale"),
        ({}, "awq", {"pre_quant_scale": np.ones(128)}, "pre_quant_scale is unknown"),
        ({}, "awq", {"g_idx": np.arange(128) // 64}, "g_idx is unknown"),
        ({}, "gptq_v1", {"g_idx": np.arange(128) % 2}, "activation order"),
        ({}, "gptq_v1", {"g_idx": np.zeros(128, np.int32)}, "activation order"),
        ({}, "compressed-tensors", {"weight_g_idx": np.arange(128) % 2}, "weight_g_idx"),
        ({}, "compressed-tensors", {"weight_shape": [24, 256]}, "4 or 8 bits"),
        ({}, "compressed-tensors", {"weight_shape": [48, 128]}, "weight_shape is [48, 128]"),
        ({}, "compressed-tensors", {"weight_scale": np.ones(2)}, "weight_scale has the shape (2,)"),
        ({}, "compressed-tensors", {"weight_scale": np.ones((12, 2))}, "neither columns nor blocks"),
        ({}, "awq", {"scales": scales(np.nan)}, "a scale is nan"),
        ({}, "awq", {"scales": scales(1e5)}, "overflows f16; tune with --dtype bf16"),
        ({}, "awq", {"scales": scales(5000)}, "a weight overflows f16"),
        ({}, "awq", {"scales": scales(1e-7)}, "underflows f16"),
        ({}, "awq", {"scales": scales(1).T}, "scales has the shape (24, 2)"),
        ({}, "awq", {"scales": scales(1).astype(int)}, "scales is int64"),
        ({}, "awq", {"scales": "1"}, "scales is a str"),
        ({}, "awq", {"scales": np.ones((0, 24))}, "empty"),
        ({}, "awq", {"qzeros": None}, "qzeros is missing"),
        ({}, "awq", {"qzeros": np.ones((1, 3), np.int32)}, "qzeros has (1, 24) zero points"),
        ({}, "awq", {"qweight": np.ones((128, 3), np.int64)}, "qweight is int64"),
        ({}, "awq", {"qweight": np.ones(3, np.int32)}, "2 axes"),
        ({}, "logical", {"b": np.full((128, 24), -1)}, "b holds -1"),
        ({}, "logical", {"b": np.full((128, 24), 0.5)}, "b holds 0.5"),
        ({}, "logical", {"zero_b": scales(16)}, "zero_b holds 16"),
    ],
)
def test_what_an_int4_kernel_would_get_wrong_is_refused(options, checkpoint, changes, words):
    kernel = tuned(**{"n": 24, "k": 128, "group_size": 64, "zero_points": True} | options)
    assert words in refusal(kernel, Int4().tensors(checkpoint) | changes, checkpoint)


def test_the_kind_of_checkpoint_is_never_guessed():
    kernel, layer = tuned(24, 128, group_size=64), Int4(zero=8)
    assert "checkpoint_format" in refusal(kernel, layer.tensors("gptq_v1"), "gptq")
    assert "may be gptq_v1" in refusal(kernel, layer.tensors("gptq_v1"), "gptq_v2")
    assert "may be gptq_v2" in refusal(kernel, layer.tensors("gptq_v2"), "gptq_v1")
    assert "may be awq or gptq_v1 or gptq_v2" in refusal(kernel, layer.tensors("awq"), "logical")
    assert "scales has the shape" in refusal(kernel, layer.tensors("awq"), "gptq_v1")
    assert "scales has the shape" in refusal(kernel, layer.tensors("gptq_v1"), "awq")
    assert "unknown checkpoint" in refusal(kernel, layer.tensors("awq"), "marlin")


def test_what_a_kernel_for_floats_would_get_wrong_is_refused():
    pairs, scales, _ = fp4(8, 64, 16)
    nvfp4 = {"weight": pairs, "weight_scale": scales, "weight_scale_2": 0.5}
    kernel = tuned(8, 64, "nvfp4", global_scale=True)
    assert "--global-scale" in refusal(tuned(8, 64, "nvfp4"), nvfp4, "modelopt")
    assert "weight_scale_2 is missing" in refusal(kernel, nvfp4 | {"weight_scale_2": None}, "modelopt")
    assert "no sign" in refusal(kernel, nvfp4 | {"weight_scale": -scales}, "modelopt")
    divided = {"weight_packed": pairs, "weight_scale": scales, "weight_global_scale": 0.0}
    assert "global scale is inf" in refusal(kernel, divided, "compressed-tensors")
    fp8 = {"weight": np.full((8, 64), np.nan, E4M3), "weight_scale": 1.0}
    assert "NaN" in refusal(tuned(8, 64, "e4m3"), fp8, "modelopt")

    (tensors, _), kernel = gpt_oss(2, 32, 64), tuned(32, 64, "mxfp4", groups=2)
    assert "swiglu_oai" in refusal(tuned(32, 64, "mxfp4", groups=2, activation="swiglu"), tensors, "gpt-oss")
    assert "2 in the tensors, and 3" in refusal(tuned(32, 64, "mxfp4", groups=3), tensors, "gpt-oss")
    assert "two products" in refusal(kernel, tensors | gpt_oss(2, 8, 32, "down_proj_blocks")[0], "gpt-oss")
    for bits, words in (255, "NaN"), (127 + 14, "overflows f16"), (127 - 24, "underflows f16"):
        tensors["gate_up_proj_scales"][1] = bits
        assert (said := refusal(kernel, tensors, "gpt-oss")).startswith("expert 1: ") and words in said


def test_arguments_of_the_wrong_kind_are_refused():
    kernel, tensors = tuned(32, 128, group_size=64, activation="swiglu"), Int4(zero=8).tensors("awq")
    assert "a gate and an up" in refusal(kernel, [tensors, Int4(8, zero=8).tensors("awq")], "awq")
    assert refusal(kernel, [tensors, Int4(8).tensors("awq")], "awq").startswith("projection 1: ")
    assert "--weights" in refusal(tuned(24, 128, None), tensors, "awq")
    assert "the kernel is a int" in refusal(3, tensors, "awq")
    for given in [], [[]], "qweight", [[[tensors]]], tensors["qweight"], {0: tensors}, {}:
        assert refusal(kernel, given, "awq")
    biased = [tensors | {"bias": np.full(24, value)} for value in (1.0, 2.0)]
    assert "share one bias" in refusal(tuned(24, 128, group_size=64, batch=2, bias=True), biased, "awq")


def microscaled(n, k, dtype, **options):
    return tuned(n, k, None, dtype, **options)


@pytest.mark.parametrize("layout", ["tiled", "row"])
@pytest.mark.parametrize(
    ("checkpoint", "names", "seconds"),
    [
        ("modelopt", ("weight", "weight_scale", "weight_scale_2", "input_scale"), (0.5, 8)),
        ("quark", ("weight", "weight_scale", "weight_scale_2", "input_scale_2"), (0.5, 8)),
        (
            "compressed-tensors",
            ("weight_packed", "weight_scale", "weight_global_scale", "input_global_scale"),
            (2, 0.125),
        ),
    ],
)
def test_nvfp4_products_take_the_activations_scale_too(checkpoint, names, seconds, layout):
    parts, kernel = (
        [fp4(n, 96, 16, n) for n in (130, 20)],
        microscaled(150, 96, "nvfp4", global_scale=True, scale_layout=layout),
    )
    tensors = [dict(zip(names, (*part[:2], *map(float, seconds)), strict=True)) for part in parts]
    assert_packs(kernel, tensors, checkpoint, 4 * np.hstack([part[2] for part in parts]))


def test_mx_products_and_logical_arrays():
    pairs, scales, values = fp4(40, 96, 32)
    for dtype, weight in (
        ("mxfp4", pairs),
        ("mxfp8", E2M1[np.stack([pairs & 15, pairs >> 4], -1)].reshape(40, 96).astype(E4M3)),
    ):
        kernel = microscaled(40, 96, dtype)
        assert_packs(kernel, {"weight": weight, "weight_scale": scales}, "modelopt", values)
        codes = values / 2.0 ** (scales.T - 127.0).repeat(32, 0)
        assert_packs(kernel, {"b": codes, "scale_b": 2.0 ** (scales - 127.0)}, "logical", values)


def test_weights_that_share_an_a_must_agree_on_its_scale():
    pairs, scales, values = fp4(8, 64, 16)
    one, two = (
        {"weight": pairs, "weight_scale": scales, "weight_scale_2": 1.0, "input_scale": s} for s in (1.0, 2.0)
    )
    rows = {"global_scale": True, "scale_layout": "row", "groups": 2}
    kernel = microscaled(8, 64, "nvfp4", **rows)
    assert_packs(kernel, [one, two], "modelopt", values, 2 * values)
    assert "from 1 to 2" in refusal(microscaled(8, 64, "nvfp4", **rows, gather=2), [one, two], "modelopt")
    assert "from 1 to 2" in refusal(microscaled(16, 64, "nvfp4", global_scale=True), [one, two], "modelopt")
    kernel = microscaled(8, 64, "nvfp4")
    assert "--global-scale" in refusal(kernel, two, "modelopt")
    assert "input_scale is missing" in refusal(kernel, one | {"input_scale": None}, "modelopt")
    assert "positive" in refusal(kernel, one | {"input_scale": 0.0}, "modelopt")
    assert "NaN" in refusal(kernel, one | {"weight_scale": np.full((8, 4), np.nan, E4M3)}, "modelopt")
    assert "--dtype nvfp4" in refusal(microscaled(8, 64, "mxfp4"), one, "modelopt")
