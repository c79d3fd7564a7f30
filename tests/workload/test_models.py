import pytest

from mmatune.errors import InputError
from mmatune.workload.serving import parse_tokens
from tests.workload import read

DENSE = {
    "hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 12, "num_key_value_heads": 4,
    "head_dim": 128, "vocab_size": 32000, "num_hidden_layers": 6,
}  # fmt: skip
LATENT = DENSE | {
    "model_type": "deepseek_v3", "q_lora_rank": 384, "kv_lora_rank": 256, "qk_nope_head_dim": 96,
    "qk_rope_head_dim": 32, "v_head_dim": 80, "n_routed_experts": 16, "num_experts_per_tok": 2,
    "moe_intermediate_size": 320, "n_shared_experts": 3, "first_k_dense_replace": 2,
}  # fmt: skip


def layers(config, tokens=16, **options):
    """By name: the problem, and its count."""
    shapes = read(config, [tokens], **options).shapes
    return {
        use.name: (str(shape.problem).replace(" bf16 -> bf16", ""), use.count)
        for shape in shapes
        for use in shape.uses
    }


def test_a_dense_model_on_two_ranks():
    assert layers(DENSE, tp=2) == {
        "qkv": ("16x1280x1024", 6),
        "attn_out": ("16x1024x768", 6),
        "gate_up": ("16x2816x1024 (SwiGLU)", 6),
        "down": ("16x1024x1408", 6),
        "lm_head": ("16x16000x1024", 1),
    }


@pytest.mark.parametrize(
    ("changes", "tp", "qkv"),
    [
        ({"num_key_value_heads": 2}, 4, "16x640x1024"),
        ({"num_key_value_heads": None, "head_dim": None, "num_attention_heads": 8}, 1, "16x3072x1024"),
        ({"model_type": "qwen2"}, 1, "16x2560x1024 (bias)"),
        ({"architectures": ["Qwen2ForCausalLM"]}, 1, "16x2560x1024 (bias)"),
        ({"attention_bias": True, "torch_dtype": "float16"}, 1, "16x2560x1024 f16 -> f16 (bias)"),
        ({"dtype": "float32", "torch_dtype": "float16"}, 1, "16x2560x1024 tf32 -> f32"),
    ],
)
def test_attention(changes, tp, qkv):
    assert layers(DENSE | changes, tp=tp)["qkv"] == (qkv, 6)


def test_latent_attention_and_shared_experts():
    assert layers(LATENT, tokens=100, tp=2) == {
        "qkv_a": ("100x672x1024", 6),
        "q_b": ("100x768x384", 6),
        "kv_b": ("100x1056x256", 6),
        "attn_out": ("100x1024x480", 6),
        "gate_up": ("100x2816x1024 (SwiGLU)", 2),
        "down": ("100x1024x1408", 2),
        "router": ("100x16x1024", 4),
        "expert_gate_up": ("200x320x1024 (16 groups, gather 2, SwiGLU)", 4),
        "expert_down": ("200x1024x160 (16 groups, routing weights)", 4),
        "shared_gate_up": ("100x960x1024 (SwiGLU)", 4),
        "shared_down": ("100x1024x480", 4),
        "lm_head": ("100x16000x1024", 1),
    }
    direct = layers(LATENT | {"q_lora_rank": None}, tokens=1)
    assert (direct["q"], direct["kv_a"]) == (("1x1536x1024", 6), ("1x288x1024", 6))
    assert direct["expert_down"] == ("2x1024x320 (16 groups, routing weights)", 4)


def test_dense_layers_among_experts():
    qwen = DENSE | {"model_type": "qwen2_moe", "num_experts": 8, "num_experts_per_tok": 2}
    qwen |= {"decoder_sparse_step": 2, "mlp_only_layers": [1], "shared_expert_intermediate_size": 640}
    found = layers(qwen)
    assert (found["down"][1], found["shared_down"]) == (4, ("16x1024x640", 2))

    text = DENSE | {"model_type": "llama4_text", "num_local_experts": 4, "num_experts_per_tok": 1}
    text |= {"interleave_moe_layer_step": 3, "intermediate_size_mlp": 4096}
    found = layers({"model_type": "llama4", "text_config": text})
    assert [found[name] for name in ("down", "expert_down", "shared_down")] == [
        ("16x1024x4096", 4),
        ("16x1024x2816 (4 groups)", 2),
        ("16x1024x2816", 2),
    ]
    assert "down" not in layers(DENSE | {"model_type": "mixtral"})


def test_a_text_config_takes_its_class_s_sizes_and_its_parent_s_type():
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240}
    found = layers({"model_type": "gemma3", "torch_dtype": "float16", "text_config": text})
    assert found["qkv"] == ("16x4096x2560 f16 -> f16", 26)


def test_gpt2_is_ungated_with_weights_stored_k_by_n():
    gpt2 = {
        "model_type": "gpt2",
        "n_embd": 96,
        "n_head": 4,
        "n_layer": 3,
        "n_inner": None,
        "vocab_size": 1001,
    }
    found = layers(gpt2)
    assert (found["up"], found["lm_head"]) == (
        ("16x384x96 (A row, B row, bias, tanh GELU)", 3),
        ("16x1024x96", 1),
    )


def test_fp8_spares_the_router_and_the_head_and_dtype_replaces_it():
    config = LATENT | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    found = layers(config)
    assert found["down"][0] == "16x1024x2816 e4m3 -> bf16 (block scales)"
    assert (found["router"][0], found["lm_head"][0]) == ("16x16x1024", "16x32000x1024")
    assert layers(config, own_type=True, dtype="f16")["down"][0] == "16x1024x2816 f16 -> f16"


def test_options_replace_an_fp8_files_scales_and_output():
    fp8 = {"quant_method": "fp8", "fmt": "e5m2", "weight_block_size": [128, 128]}
    config = DENSE | {"quantization_config": fp8}
    found = layers(config, scales="row")
    assert (found["down"][0], found["lm_head"][0]) == (
        "16x1024x2816 e5m2 -> bf16 (row scales)",
        "16x32000x1024",
    )
    found = layers(config | {"torch_dtype": "float16"}, out_dtype="f32")
    assert found["down"][0] == "16x1024x2816 e5m2 -> f32 (block scales)"


@pytest.mark.parametrize(
    ("changes", "tp", "cause"),
    [
        ({"quantization_config": {"quant_method": "fp8", "fmt": ["e3m4"]}}, 1, "fmt.*e3m4"),
        ({"model_type": "novel"}, 1, "'novel' is unknown"),
        ({"architectures": ["NovelForCausalLM"]}, 1, "'NovelForCausalLM' is unknown"),
        ({"model_type": "newvl", "text_config": DENSE}, 1, "'newvl' is unknown"),
        ({"model_type": ["llama"]}, 1, "is unknown"),
        ({}, 5, "--tp 5 .*heads.* 12"),
        ({}, 3, "(?=.*--tp 3)(?=.* 4)"),
        ({"intermediate_size": 2817}, 2, "--tp 2 .*MLP.*2817"),
        ({"head_dim": None}, 1, "head_dim"),
        ({"vocab_size": None}, 1, "vocab_size"),
        ({"intermediate_size": [8, 16]}, 1, r"intermediate_size.*\[8, 16\]"),
        ({"hidden_size": True}, 1, "hidden_size.*True"),
        ({"num_hidden_layers": 10**9}, 1, "up to 100000"),
        ({"quantization_config": {"weight_block_size": [64, 64]}}, 1, "blocks of 128x128"),
    ],
)
def test_what_is_not_known_is_refused(changes, tp, cause):
    with pytest.raises(InputError, match=f"^f: .*{cause}"):
        read(DENSE | changes, [16], tp)


def test_tokens():
    assert parse_tokens("1, 16,1") == [range(1, 2), range(16, 17)]
    assert parse_tokens(" 1 .. 8192") == [range(1, 8193)]
    for text in ("8..1", "0..8", "1..2..3", "1..8,16", "..8", "1..200000"):
        with pytest.raises(InputError, match="--tokens is"):
            parse_tokens(text)
    for text in ("", "0", "4,096", "1;2", "9999999999"):
        with pytest.raises(InputError, match="--tokens is"):
            parse_tokens(text)
    with pytest.raises(InputError, match="give --tokens"):
        read(DENSE)
    with pytest.raises(InputError, match=r"--tokens.*config\.json"):
        read("1x2x3", [16])
