"""AMD Quark's spelling: one config for every layer, and others for the layers that globs name."""

import re
from collections import defaultdict
from dataclasses import replace

from mmatune.errors import InputError
from mmatune.problem import SCALE_BLOCK, SCALE_FORMATS
from mmatune.workload.quantisation.schemes import (
    METHODS_READ,
    Quantisation,
    Scheme,
    both_narrow,
    fp8_blocks,
    weight_only,
    with_overrides,
)
from mmatune.workload.quantisation.section import Section

_NARROW = {"fp8_e4m3": "e4m3", "fp8_e5m2": "e5m2", "int8": "s8"}
_WEIGHTS = {"int4": "int4", "uint4": "int4", "int8": "s8", "fp8_e4m3": "e4m3", "fp4": "mxfp4"}
_UNGROUPED = ("per_tensor", "per_channel")
# These are of attention's own products, or say how the file was made.
_NO_MATTER = ("softmax_quant_spec", "quant_mode", "export", "algo_config")


def read_quark(section: Section) -> Quantisation:
    section.require_only("quant_method", "global_quant_config", "layer_quant_config", "exclude", *_NO_MATTER)
    section.section("export").require("weight_format", "real_quantized")
    if re.search("rot|spin", str(section.values.get("algo_config")), re.I):
        raise InputError(f"{section.stated('algo_config')}, and a rotation may add products of its own")
    if not (section.has("global_quant_config") or section.has("layer_quant_config")):
        raise InputError(f"{section.stated('quant_method')}, and {section.stated('global_quant_config')}")
    listed = section.section("layer_quant_config")
    named: dict[Scheme | None, list[str]] = defaultdict(list)
    for pattern in listed.values:
        named[
            _scheme(listed.section(pattern), feeds_attention=pattern.endswith(("q_proj", "k_proj", "v_proj")))
        ].append(pattern)
    lists = {scheme: listed.named(patterns, "modelopt") for scheme, patterns in named.items()}
    usual = _scheme(section.section("global_quant_config"), feeds_attention=False)
    return replace(with_overrides(usual, lists, section.modules("exclude", "modelopt")), covers_head=True)


def _scheme(config: Section, feeds_attention: bool) -> Scheme | None:
    """Outputs are quantised only for attention and its cache."""
    config.require_only(
        "weight", "input_tensors", "target_device", *(["output_tensors"] if feeds_attention else [])
    )
    if isinstance(config.values.get("weight"), list):
        return _nvfp4(config)
    weight, inputs = config.section("weight"), config.section("input_tensors")
    if not weight.values and not inputs.values:
        return None
    dtype, strategy = weight.word("dtype") or "", weight.word("qscheme")
    if not inputs.values:
        return _weight_only(weight, dtype)
    if dtype == inputs.word("dtype") == "fp4":
        scheme = _weight_only(weight, dtype).in_both_operands()
        return scheme if _is_mx(inputs) else scheme.widened()
    if dtype not in _NARROW or inputs.word("dtype") != dtype:
        return Scheme(refusal=f"{weight.stated('dtype')} and {inputs.stated('dtype')}, and {METHODS_READ}")
    for operand in (weight, inputs) if dtype == "int8" else ():
        operand.require("symmetric", True)
    if dtype != "int8" and _is_mx(weight) and _is_mx(inputs):
        return both_narrow("mx", _NARROW[dtype])
    if strategy == "per_block" and dtype != "int8" and inputs.number("group_size") == SCALE_BLOCK:
        return fp8_blocks(weight.block("block_size") or (1, 1), weight.stated("block_size"), _NARROW[dtype])
    for operand in weight, inputs:
        operand.require("qscheme", *_UNGROUPED)
    return both_narrow(
        "row" if "per_channel" in (strategy, inputs.word("qscheme")) else "tensor", _NARROW[dtype]
    )


def _is_mx(operand: Section) -> bool:
    stated = operand.word("qscheme"), operand.word("scale_format"), operand.number("group_size")
    return stated == ("per_group", "e8m0", SCALE_FORMATS["mx"].size)


def _nvfp4(config: Section) -> Scheme:
    """An operand has two stages, of which the second quantises the scales of the first."""
    scheme, has_inputs = weight_only("nvfp4"), config.has("input_tensors")
    for key in ("weight", "input_tensors")[: 1 + has_inputs]:
        match config.values[key]:
            case [
                {"dtype": "fp4", "qscheme": "per_group", "group_size": scheme.group_size},
                {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_scale_quant": True},
            ]:
                pass
            case _:
                return Scheme(refusal=f"{config.stated(key)}, and a list of stages is read only as NVFP4")
    return scheme.in_both_operands() if has_inputs else scheme


def _weight_only(weight: Section, dtype: str) -> Scheme:
    if dtype not in _WEIGHTS:
        return Scheme(refusal=f"{weight.stated('dtype')}, and {METHODS_READ}")
    weight.require("qscheme", "per_group", *([] if dtype == "fp4" else _UNGROUPED))
    weight.require("scale_format", *(["e8m0"] if dtype == "fp4" else ["float", "float32"]))
    if _WEIGHTS[dtype] != "int4":
        weight.require("symmetric", True)
    has_zeros = dtype == "uint4" or weight.values.get("symmetric") is False
    group = weight.number("group_size") if weight.word("qscheme") not in _UNGROUPED else None
    return weight_only(_WEIGHTS[dtype], group, weight.stated("group_size"), has_zeros)
