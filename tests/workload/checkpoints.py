"""Small checkpoints in each producer's spelling, and what is read from them."""

import json
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path

import pytest

from mmatune.cli.problems import ProblemOptions
from mmatune.errors import InputError
from mmatune.workload.reading import read_workload
from mmatune.workload.serving import Serving

LLAMA = {
    "model_type": "llama", "torch_dtype": "bfloat16", "hidden_size": 512, "intermediate_size": 1536,
    "num_hidden_layers": 12, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128, "vocab_size": 4096,
}  # fmt: skip
MOE = LLAMA | {
    "model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 1, "moe_intermediate_size": 256,
}  # fmt: skip
DEEPSEEK = LLAMA | {
    "model_type": "deepseek_v3", "q_lora_rank": 384, "kv_lora_rank": 256, "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64, "v_head_dim": 128, "n_routed_experts": 4, "num_experts_per_tok": 1,
    "moe_intermediate_size": 256, "first_k_dense_replace": 2,
}  # fmt: skip

BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
GPTQ = {
    "quant_method": "gptq",
    "bits": 4,
    "group_size": 128,
    "desc_act": False,
    "sym": True,
    "damp_percent": 0.01,
}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}


def args(strategy, **changes):
    usual = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": strategy == "token"}
    return usual | {"strategy": strategy, "group_size": None, "observer": "minmax"} | changes


def group(weights="channel", inputs="token", targets=("Linear",), **changes):
    weights, inputs = (args(each) if isinstance(each, str) else each for each in (weights, inputs))
    operands = {"weights": weights, "input_activations": inputs, "output_activations": None}
    return operands | {"targets": list(targets)} | changes


def block_group(side=128, of_inputs=128, **changes):
    inputs = args("group", group_size=of_inputs, dynamic=True)
    return group(args("block", block_structure=[side, side]), inputs, **changes)


def int4_group(**changes):
    return group(args("group", num_bits=4, type="int", group_size=128), None, **changes)


def compressed(*groups, **changes):
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {f"group_{i}": each for i, each in enumerate(groups or [group()])},
        "ignore": ["lm_head"],
    } | changes


def modelopt(algorithm="FP8", **changes):
    settings = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    return {"producer": {"name": "modelopt", "version": "0.1"}, "quantization": settings | changes}


def save(quantisation=None, model=LLAMA, **beside):
    """The folder `model`, with a file for each of `beside`."""
    Path("model").mkdir(exist_ok=True)
    config = model | ({} if quantisation is None else {"quantization_config": quantisation})
    for name, content in {"config": config, **beside}.items():
        Path(f"model/{name}.json").write_text(content if isinstance(content, str) else json.dumps(content))


def workload(path="model", tp=None, ep=None, arch="sm_90a", is_dense=False, **options):
    serving = Serving([range(1, 2)], tp, "dtype" in options, ep, is_dense, arch)
    found, reading = read_workload([Path(path)], (), asdict(ProblemOptions(**options)), serving)
    reading.require_sound()
    return found


def types(*arguments, **options):
    """By name: how often it runs in each type, as in {"e4m3 row": 10, "bf16": 2}."""
    found = defaultdict(dict)
    for shape in workload(*arguments, **options).shapes:
        for use in shape.uses:
            found[use.name][_type(shape.problem)] = use.count
    return found


def _type(p):
    if not p.weights:
        marks = " global" * p.global_scale + " in rows" * (p.scale_layout == "row")
        return f"{p.a} {p.scales}{marks}".removesuffix(" none")
    marks = p.group_size and f"g{p.group_size}", p.zero_points and "zeros", p.global_scale and "global"
    return " ".join(filter(None, (f"{p.a} x {p.weights}", *marks)))


def unquantised(**options):
    """How often each runs in bf16, but for the router and the head."""
    found = types(**options)
    return {
        name: its["bf16"]
        for name, its in found.items()
        if "bf16" in its and name not in ("router", "lm_head")
    }


def llama_in(kind):
    return {**{name: {kind: 12} for name in ("qkv", "attn_out", "gate_up", "down")}, "lm_head": {"bf16": 1}}


def assert_refused(*named, **options):
    with pytest.raises(InputError) as caught:
        workload(**options)
    message = str(caught.value)
    assert [each for each in ("model/config.json", *named) if each not in message] == [], message
    assert len(message) < 1000
    return message
