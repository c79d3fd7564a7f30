"""Checkpoints whose weights and activations both have mx or nv scales, on cards with and without them."""

import json
from pathlib import Path

import pytest

from tests.cli import mmatune
from tests.workload import test_producers as of_quark
from tests.workload.checkpoints import (
    LLAMA,
    MOE,
    args,
    assert_refused,
    compressed,
    llama_in,
    modelopt,
    save,
    types,
    workload,
)
from tests.workload.test_inference import tensors, write
from tests.workload.test_producers import quark
from tests.workload.test_weights import MXFP4, NVFP4, OF_MODELOPT, packed

MXFP8 = args("group", group_size=32, scale_dtype="torch.uint8")
STAGES = [
    {"dtype": "fp4", "qscheme": "per_group", "group_size": 16},
    {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_scale_quant": True},
]
QUARK_MXFP8 = of_quark.MXFP4 | {"dtype": "fp8_e4m3"}
B200 = {"arch": "sm_100a"}
NATIVE = {"nvfp4": "e2m1 nv global", "mxfp4": "e2m1 mx", "mxfp8": "e4m3 mx"}
WIDENED = {"nvfp4": "bf16 x nvfp4 g16 global", "mxfp4": "bf16 x mxfp4 g32"}


def with_groups(algorithm, group):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "config_groups": {"0": group}}


@pytest.mark.parametrize(
    ("quantisation", "name"),
    [
        *((modelopt(name.upper()), name) for name in NATIVE),
        *((compressed(config_groups={name.upper(): ["Linear"]}), name) for name in NATIVE),
        (with_groups("NVFP4", OF_MODELOPT), "nvfp4"),
        (
            with_groups(
                "MXFP8", dict.fromkeys(("weights", "input_activations"), args("group", group_size=32))
            ),
            "mxfp8",
        ),
        (packed(NVFP4, NVFP4 | {"dynamic": "local"}, "nvfp4-pack-quantized"), "nvfp4"),
        (packed(MXFP4, MXFP4 | {"dynamic": True}, "mxfp4-pack-quantized"), "mxfp4"),
        (packed(MXFP8, MXFP8 | {"dynamic": True}, "mxfp8-quantized"), "mxfp8"),
        (quark(STAGES, STAGES), "nvfp4"),
        (quark(of_quark.MXFP4, of_quark.MXFP4), "mxfp4"),
        (quark(QUARK_MXFP8, QUARK_MXFP8), "mxfp8"),
    ],
)
def test_the_card_decides_the_product(quantisation, name):
    save(quantisation)
    for arch in "sm_100a", "sm_120a":
        assert types(arch=arch) == llama_in(NATIVE[name])
    assert not workload(**B200).notes
    if name in WIDENED:
        assert types() == llama_in(WIDENED[name])
    else:
        assert_refused("MXFP8", "b200")


@pytest.mark.parametrize(
    ("quantisation", "name"),
    [
        (modelopt("W4A16_NVFP4"), "nvfp4"),
        (packed(MXFP4, form="mxfp4-pack-quantized"), "mxfp4"),
        (packed(NVFP4, MXFP4, "nvfp4-pack-quantized"), "nvfp4"),
        (quark(STAGES), "nvfp4"),
        (quark(of_quark.MXFP4, of_quark.MXFP4 | {"group_size": 64}), "mxfp4"),
    ],
)
def test_other_activations_are_16_bit_on_any_card(quantisation, name):
    save(quantisation)
    assert types(**B200) == llama_in(WIDENED[name])


@pytest.mark.parametrize(
    ("quantisation", "options", "named"),
    [
        (modelopt("MXFP8", group_size=64), {}, "group_size is 64"),
        (packed(MXFP8, MXFP8 | {"group_size": 128}, "mxfp8-quantized"), {}, "group_size is 128"),
        (packed(MXFP8, form="mxfp8-quantized"), {}, "scale_dtype"),
        (quark(STAGES[::-1], STAGES), {}, "only as NVFP4"),
        (quark(STAGES, of_quark.FP8), {}, "input_tensors"),
        (modelopt("NVFP4"), {"scales": "row"}, "--scales is for fp8"),
    ],
)
def test_what_no_instruction_has_is_refused(quantisation, options, named):
    save(quantisation)
    assert_refused(named, **B200, **options)


def test_layers_may_differ_in_their_activations_alone():
    listed = {"mlp": {"quant_algo": "NVFP4"}, "self_attn": {"quant_algo": "W4A16_NVFP4"}}
    save(modelopt("MIXED_PRECISION", quantized_layers={f"*{name}*": each for name, each in listed.items()}))
    assert [types(**B200)[name] for name in ("down", "qkv")] == [
        {NATIVE["nvfp4"]: 12},
        {WIDENED["nvfp4"]: 12},
    ]


def test_only_a_grouped_product_has_its_scales_in_rows():
    save(modelopt("NVFP4"), MOE)
    found = types(**B200)
    assert (found["qkv"], found["expert_down"]) == ({"e2m1 nv global": 12}, {"e2m1 nv global in rows": 12})
    assert types(**B200, is_dense=True)["expert_down"] == {"e2m1 nv global": 12}
    assert types(**B200, dtype="mxfp8")["expert_down"] == {"e4m3 mx in rows": 12}


def test_experts_whose_rows_of_scales_no_kernel_copies_keep_16_bit_activations():
    save(modelopt("MXFP4"), MOE | {"moe_intermediate_size": 192})
    found = types(**B200)
    assert (found["expert_gate_up"], found["expert_down"]) == (
        {"e2m1 mx in rows": 12},
        {WIDENED["mxfp4"]: 12},
    )
    assert any("K = 192" in note for note in workload(**B200).notes)


def test_the_stored_types_fit_either_reading():
    save(modelopt("NVFP4"), LLAMA | {"num_hidden_layers": 2})
    write(tensors(packing="nvfp4") | {"model.layers.1.mlp.down_proj.weight": ("BF16", 512, 1536)})
    assert types(**B200)["down"] == {NATIVE["nvfp4"]: 1, "bf16": 1}
    assert types()["down"] == {WIDENED["nvfp4"]: 1, "bf16": 1}


def test_a_rank_holds_whole_blocks():
    save(modelopt("MXFP4"), LLAMA | {"intermediate_size": 96})
    assert_refused("K = 48", "groups of 32", tp=2, **B200)


def test_the_command_follows_its_gpu():
    folder = Path(__file__).with_name("model_files") / "modelopt_nvfp4_moe_folder"
    listed = json.loads(mmatune("shapes", folder, "--tokens", 16, "--gpu", "rtx5090", "--json").stdout)
    assert {shape["problem"].get("scales") for shape in listed["shapes"]} == {"nv", None}
