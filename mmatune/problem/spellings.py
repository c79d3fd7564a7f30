"""The names that numpy, PyTorch, Triton and checkpoints have for our types. Every option and file takes them."""

import re
from functools import lru_cache

from mmatune.errors import InputError
from mmatune.isa.types import TYPES
from mmatune.problem.weights import WEIGHTS

_LIBRARY = re.compile(r"^(torch|numpy|np|jnp|ml_dtypes|tl)\.")
_SPELLINGS = {
    "f16": "float16 fp16 half",
    "bf16": "bfloat16",
    "e4m3": "fp8 float8 e4m3fn float8_e4m3fn float8_e4m3 fp8_e4m3 f8_e4m3 float8e4nv fp8e4nv",
    "e5m2": "bf8 float8_e5m2 fp8_e5m2 f8_e5m2 float8e5 fp8e5",
    "e2m1": "fp4 float4 e2m1fn float4_e2m1fn float4_e2m1fn_x2 fp4_e2m1 f4_e2m1",
    "tf32": "tfloat32",
    "f32": "float32 fp32 float",
    "f64": "float64 fp64 double",
    "s8": "int8 i8",
    "u8": "uint8",
    "s4": "int4 i4",
    "u4": "uint4",
    "s32": "int32 i32",
}
_ALIASES = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_WITH_SCALES = {"mxfp8": ("e4m3", "mx"), "mxfp4": ("e2m1", "mx"), "nvfp4": ("e2m1", "nv")}


def _ours(text: str) -> str:
    name = _LIBRARY.sub("", text.strip().lower())
    return _ALIASES.get(name, name)


@lru_cache(maxsize=256)
def parse_type(text: str) -> str:
    """The PTX name of a type."""
    if (name := _ours(text)) not in TYPES:
        scaled = ", ".join(_WITH_SCALES)
        raise InputError(f"unknown type {text!r}; the types are {', '.join(TYPES)}, and for inputs {scaled}")
    return name


def parse_input_type(text: str) -> tuple[str, str | None]:
    """An input's type, and the scales that a name such as nvfp4 brings with it."""
    return _WITH_SCALES.get(_ours(text)) or (parse_type(text), None)


@lru_cache(maxsize=256)
def parse_weights(text: str) -> str | None:
    """The name of a format of weights. int4 is signed or not, as its zero is 8 or given."""
    name = "int4" if _ours(text) in ("s4", "u4") else _ours(text)
    if name not in (*WEIGHTS, "none"):
        raise InputError(f"unknown weights {text!r}; the formats are {', '.join(WEIGHTS)}")
    return None if name == "none" else name
