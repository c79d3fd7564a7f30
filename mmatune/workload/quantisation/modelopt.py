"""NVIDIA ModelOpt's spelling, in hf_quant_config.json or in a config.json."""

from collections import defaultdict

from mmatune.errors import InputError
from mmatune.problem import SCALE_BLOCK
from mmatune.workload.quantisation.compressed_tensors import read_groups
from mmatune.workload.quantisation.schemes import (
    METHODS_READ,
    Group,
    ModuleList,
    Quantisation,
    Scheme,
    both_narrow,
    fp8_blocks,
    mxfp8,
    weight_only,
    with_overrides,
)
from mmatune.workload.quantisation.section import Section

_EXEMPT = ("exclude_modules", "ignore")
_SETTINGS = ("quant_algo", "group_size", "has_zero_point", "pre_quant_scale")
_LABELS = ("quant_method", "quant_library")
_SCALES = {
    "fp8": "tensor",
    "fp8_per_channel_per_token": "row",
    "fp8_pb_wo": "block",  # "weight only" is what is stored; vLLM quantises the activations as it runs
    "fp8_block_scales": "block",
    "mxfp8": "mx",
}
_WEIGHTS = {
    "nvfp4": "nvfp4",
    "w4a16_nvfp4": "nvfp4",
    "mxfp4": "mxfp4",
    "w4a16_mxfp4": "mxfp4",
    "w8a16": "s8",
    "w8a16_fp8": "e4m3",
}
_USUAL_GROUPS = {"nvfp4": 16, "mxfp": 32, "awq": 128}


def read_modelopt(outer: Section) -> Quantisation:
    section = outer.section("quantization") if outer.has("quantization") else outer
    algorithm = section.word("quant_algo")
    exempt = tuple(section.modules(key, "modelopt") for key in _EXEMPT)
    # Older files list nothing and keep a 16-bit head. A list that leaves the head out has quantised it.
    covers_head = any(each.entries for each in exempt)
    if algorithm == "mixed_precision":
        return _mixed(section, exempt)
    if algorithm and algorithm not in _SCALES | _WEIGHTS:
        return Quantisation((Group(_refused(section, algorithm)),), exempt, covers_head)
    if "quant_algo" not in section.values and not any("kv_cache" in key for key in section.values):
        raise InputError(f"{section.stated('quant_algo')}, so the method is unknown")

    if section is not outer:
        outer.require_only("quantization", *_LABELS)
    known = (*_SETTINGS, *_EXEMPT, *_LABELS)
    if not algorithm:
        section.require_only(*known)
        return Quantisation(())
    section.require_only(*known, "config_groups")
    scheme = _scheme(section, algorithm)
    for group in read_groups(section, implies_activations=True):
        is_alike = not group.targets and group.scheme.widened() == scheme.widened()
        if not (is_alike or scheme.refusal):
            mismatch = f"{section.stated('quant_algo')}, but {section.stated('config_groups')}"
            raise InputError(group.scheme.refusal or mismatch)
    return Quantisation((Group(scheme),), exempt, covers_head)


def _mixed(section: Section, exempt: tuple[ModuleList, ...]) -> Quantisation:
    """Each quantised module is listed with its algorithm. `config_groups` says the same again."""
    section.require_only("quantized_layers", "config_groups", *_SETTINGS, *_EXEMPT, *_LABELS)
    if not (listed := section.section("quantized_layers")).values:
        raise InputError(f"{section.stated('quant_algo')}, and {section.stated('quantized_layers')}")
    named: dict[Scheme | None, list[str]] = defaultdict(list)
    refused: dict[str, Scheme] = {}
    for name in listed.values:
        own = listed.section(name)
        if (algorithm := own.word("quant_algo") or "") in _SCALES | _WEIGHTS:
            own.require_only(*_SETTINGS)
            named[_scheme(own, algorithm)].append(name)
        else:
            named[refused.setdefault(algorithm, _refused(own, algorithm))].append(name)
    return with_overrides(
        None, {scheme: listed.named(names, "modelopt") for scheme, names in named.items()}, *exempt
    )


def _scheme(section: Section, algorithm: str) -> Scheme:
    section.require("has_zero_point", False)
    section.require("pre_quant_scale", False)
    if algorithm in _WEIGHTS:
        scheme = weight_only(
            _WEIGHTS[algorithm], section.number("group_size") or None, section.stated("group_size")
        )
        return scheme if "a16" in algorithm else scheme.in_both_operands()
    if _SCALES[algorithm] == "mx":
        return mxfp8(section.number("group_size") or None, section.stated("group_size"))
    if _SCALES[algorithm] != "block":
        return both_narrow(_SCALES[algorithm])
    side = section.number("group_size") or SCALE_BLOCK
    return fp8_blocks((side, side), section.stated("group_size"))


def _refused(section: Section, algorithm: str) -> Scheme:
    usual = next((size for word, size in _USUAL_GROUPS.items() if word in algorithm), None)
    size = (section.number("group_size") or usual) if usual or "_pb_" in algorithm else None
    return Scheme(block=(1, max(1, size or 1)), refusal=f"{section.stated('quant_algo')}, and {METHODS_READ}")
