"""compressed-tensors' spelling: groups of targets, each with the formats of its weights and activations."""

from collections.abc import Sequence
from dataclasses import replace

from mmatune.errors import InputError
from mmatune.problem import SCALE_BLOCK
from mmatune.workload.quantisation.schemes import (
    METHODS_READ,
    Group,
    Quantisation,
    Scheme,
    both_narrow,
    fp8_blocks,
    mxfp8,
    weight_only,
)
from mmatune.workload.quantisation.section import Section

_MOST_GROUPS = 1000
_PRESETS = {
    "FP8": both_narrow("tensor"),
    "FP8_DYNAMIC": both_narrow("row"),
    "FP8_BLOCK": both_narrow("block"),
    **dict.fromkeys(("W8A8", "INT8"), both_narrow("row", "s8")),
    "W4A16": weight_only("int4", 128),
    "W4A16_ASYM": weight_only("int4", 128, zero_points=True),
    "W8A16": weight_only("s8", 128),
    "NVFP4A16": weight_only("nvfp4"),
    "MXFP4A16": weight_only("mxfp4"),
    "NVFP4": weight_only("nvfp4").in_both_operands(),
    "MXFP4": weight_only("mxfp4").in_both_operands(),
    "MXFP8": both_narrow("mx"),
}
_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "mxfp8-quantized", "mixed-precision")
_WEIGHT_FORMATS = (
    *_FORMATS,
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
)
_WEIGHTS: dict[tuple[str, int | None], str] = {
    ("int", 4): "int4",
    ("int", 8): "s8",
    ("float", 8): "e4m3",
    ("float", 4): "mxfp4",
}
_SCALE_TYPES = {"nvfp4": ("torch.float8_e4m3fn", "float8_e4m3fn"), "mxfp4": ("torch.uint8", "uint8")}
_ARGS = (
    *("num_bits", "type", "symmetric", "dynamic", "strategy", "group_size", "block_structure"),
    *("actorder", "scale_dtype", "zp_dtype", "observer", "observer_kwargs"),
)
_IN_ORDER = (False, "weight", "static")  # these two order only the calibration
_SCATTERED = (True, "group", "dynamic")
_NARROW: dict[tuple[str, int | None], str] = {("float", 8): "e4m3", ("int", 8): "s8"}
_FLOATS = [f"{prefix}{name}" for prefix in ("torch.", "") for name in ("float32", "bfloat16", "float16")]
# By the strategies of weights and activations. Row scales express one scale for a matrix by repeating it.
_SCALES = {
    ("tensor", "tensor"): "tensor",
    ("channel", "token"): "row",
    ("channel", "tensor"): "row",
    ("tensor", "token"): "row",
}


def read_compressed_tensors(section: Section) -> Quantisation:
    groups = read_groups(section)
    has_weights = any(group.scheme.weights_alone for group in groups)
    if has_weights or any(group.scheme.dtype for group in groups):
        section.require("format", *(_WEIGHT_FORMATS if has_weights else _FORMATS))
        section.require("quantization_status", "compressed", "frozen")
    if not (groups or section.has("kv_cache_scheme") or section.has("sparsity_config")):
        raise InputError(f"{section.stated('config_groups')}, so what is quantised is unknown")
    sparsity = section.section("sparsity_config")
    sparsity.require("sparsity_structure", "unstructured", "0:0")
    sparsity.require("format", "dense")
    section.require_only(
        *("quant_method", "config_groups", "ignore", "format", "quantization_status"),
        *("sparsity_config", "global_compression_ratio"),
    )
    return Quantisation(groups, (section.modules("ignore", "compressed-tensors"),), covers_head=True)


def read_groups(section: Section, implies_activations: bool = False) -> tuple[Group, ...]:
    """With `implies_activations`, blocks of fp8 weights meet fp8 activations though the group names none."""
    listed = section.section("config_groups")
    if len(listed.values) > _MOST_GROUPS:
        raise InputError(f"{listed} has {len(listed.values)} groups, and the limit is {_MOST_GROUPS}")
    groups = []
    for name, value in listed.values.items():
        if isinstance(value, list):
            targets = listed.modules(name, "compressed-tensors")
            scheme = _PRESETS.get(name.upper(), Scheme(refusal=f"{listed.stated(name)}, and {METHODS_READ}"))
        else:
            group = listed.section(name)
            targets = group.modules("targets", "compressed-tensors")
            scheme = _scheme(group, implies_activations)
        if not targets.entries and implies_activations:  # early ModelOpt files name none
            targets = replace(targets, entries=("Linear",))
        if not targets.entries:
            raise InputError(f"{targets.key} names no modules")
        if "Linear" in targets.entries:
            groups.append(Group(scheme))
        if named := tuple(entry for entry in targets.entries if entry != "Linear"):
            groups.append(Group(scheme, replace(targets, entries=named)))
    return tuple(groups)


def _scheme(group: Section, implies_activations: bool) -> Scheme:
    """A group is refused only once it is known to hold one of our layers: it may be a vision tower's."""
    weights = group.section("weights")
    block = weights.block("block_structure") or (1, max(1, weights.number("group_size") or 1))
    try:
        is_implied = implies_activations and weights.has("block_structure")
        if weights.values and not group.has("input_activations") and not is_implied:
            return _weight_only(group, block)
        if _kind(weights) == _kind(group.section("input_activations")) == ("float", 4):
            return _both_fp4(group, block)
        if _is_mxfp8(weights, implies_activations):
            return _both_mxfp8(group)
        return _both_narrow(group, block, implies_activations)
    except InputError as error:
        return Scheme(block=block, refusal=str(error))


def _kind(args: Section) -> tuple[str, int | None]:
    return args.word("type") or "int", args.number("num_bits") if args.has("num_bits") else 8


def _both_fp4(group: Section, block: tuple[int, int]) -> Scheme:
    """No instruction takes activations that are scaled unlike the weights."""
    scheme, inputs = _weight_only(group, block).in_both_operands(), group.section("input_activations")
    is_alike = (
        inputs.number("group_size") == scheme.group_size and inputs.values.get("symmetric") is not False
    )
    return scheme if is_alike else scheme.widened()


def _is_mxfp8(weights: Section, is_modelopt: bool) -> bool:
    """ModelOpt names no type for the scales."""
    has_exponents = weights.word("scale_dtype") in _SCALE_TYPES["mxfp4"] or is_modelopt
    return _kind(weights) == ("float", 8) and weights.word("strategy") == "group" and has_exponents


def _both_mxfp8(group: Section) -> Scheme:
    weights, inputs = group.section("weights"), group.section("input_activations")
    scheme = mxfp8(weights.number("group_size"), weights.stated("group_size"))
    for operand in "weights", "input_activations":
        _strategy(group, operand, "e4m3", _SCALE_TYPES["mxfp4"])
    weights.require("dynamic", False)
    group.require("format", *_FORMATS)
    group.require_only("targets", "weights", "input_activations", "format")
    if inputs.number("group_size") != weights.number("group_size"):
        raise InputError(f"{weights.stated('group_size')}, but {inputs.stated('group_size')}")
    return scheme


def _weight_only(group: Section, block: tuple[int, int]) -> Scheme:
    """One scale for a matrix, or for a block, is repeated for each of its columns."""
    args = group.section("weights")
    if not (name := _WEIGHTS.get(_kind(args))):
        raise InputError(f"{args.stated('type')} and {args.stated('num_bits')}, and {METHODS_READ}")
    size = "block_structure" if args.has("block_structure") else "group_size"
    if name == "mxfp4" and (args.word("strategy") or block) in ("tensor_group", (1, 16)):
        name = "nvfp4"
    elif name == "mxfp4":
        args.require("strategy", "group")
    elif block == (1, 1):
        args.require("strategy", "tensor", "channel")
    else:
        args.require("strategy", "block" if size == "block_structure" else "group")
    args.require("symmetric", *((True, False) if name == "int4" else (True,)))
    args.require("dynamic", False)
    args.require("actorder", *_IN_ORDER, *_SCATTERED)
    args.require("scale_dtype", *_SCALE_TYPES.get(name, _FLOATS))
    args.require_only(*_ARGS)
    group.require("format", *_WEIGHT_FORMATS)
    group.require_only("targets", "weights", "input_activations", "format")
    has_zeros = args.values.get("symmetric") in (False,)
    along_k = block[1] if size == "block_structure" else args.number(size)
    scheme = weight_only(name, along_k, args.stated(size), has_zeros)
    if (
        scheme.group_size
        and args.has("actorder")
        and str(args.values["actorder"]).lower() not in ("false", "weight", "static")
    ):
        scheme = scheme.in_activation_order(args.stated("actorder"))
    return replace(scheme, block=(block[0], scheme.block[1]))


def _both_narrow(group: Section, block: tuple[int, int], implies_activations: bool) -> Scheme:
    weights, inputs = group.section("weights"), group.section("input_activations")
    dtype = _NARROW.get(_kind(weights), "e4m3")
    strategy = _strategy(group, "weights", dtype)
    weights.require("dynamic", False)
    is_implied = implies_activations and strategy == "block" and not inputs.values
    of_inputs = "group" if is_implied else _strategy(group, "input_activations", dtype)
    group.require("format", *_FORMATS)
    group.require_only("targets", "weights", "input_activations", "format")
    if strategy != "block" and block == (1, 1) and (strategy, of_inputs) in _SCALES:
        return both_narrow(_SCALES[strategy, of_inputs], dtype)
    if (dtype, strategy, of_inputs) == ("e4m3", "block", "group"):
        scheme = fp8_blocks(block, weights.stated("block_structure"))
        if scheme.refusal or is_implied or inputs.number("group_size") == SCALE_BLOCK:
            return scheme
        stated = inputs.stated("group_size")
    else:
        stated = f"{weights.stated('strategy')} and {inputs.stated('strategy')}"
    return Scheme(dtype, None, block, f"{stated}, which is none of the kernels' kinds of scales")


def _strategy(group: Section, operand: str, dtype: str, scale_types: Sequence[str] = _FLOATS) -> str:
    """Of an operand that must be of that type, with nothing but scales."""
    args = group.section(operand)
    if not args.values:
        raise InputError(f"{group.stated(operand)}, and {METHODS_READ}")
    if _NARROW.get(_kind(args)) != dtype:
        raise InputError(f"{args.stated('type')} and {args.stated('num_bits')}, and {METHODS_READ}")
    args.require("symmetric", True)
    args.require("dynamic", False, True)
    args.require("actorder", *_IN_ORDER)
    args.require("scale_dtype", *scale_types)
    args.require_only(*_ARGS)
    return args.word("strategy") or {None: "tensor", -1: "channel"}.get(args.number("group_size"), "group")
