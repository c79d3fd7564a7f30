"""cuBLASLt's log, in which every launch is a line at the level Trace. Other lines are passed over.

A descriptor names only what differs from its default: column-major, no transpose, one product, no epilogue.
cuBLAS's own calls are logged under such names as cublasLtHSHMatmul.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from types import MappingProxyType
from typing import Any

from mmatune.errors import InputError
from mmatune.isa.types import FP8
from mmatune.problem import SCALE_FORMATS
from mmatune.records import Use
from mmatune.workload import cells
from mmatune.workload.products import TF32_NOTE, Matrix, check_addend, in_our_terms
from mmatune.workload.rows import Parser, Reading, Record, Row, line_of, quoted

Fields = Mapping[str, str]
Call = tuple[bytes, ...]  # the descriptors of A, B, C and D and of the operation, and beta

_ANY_LINE = re.compile(rb"\[cublasLt\]\[\w+\]\[\w+\]\[cublasLt")
_LAUNCH = re.compile(
    rb"\[Trace\]\[cublasLt[A-Z]*Matmul\](?:"
    + b"".join(rb"\s++%c=\w++\s++%cdesc=\[([^]]*+)\]" % (letter, letter) for letter in b"ABCD")
    + rb"\s++computeDesc=\[([^]]*+(?:\][^]]*+)??)\]"  # which may hold one descriptor of its own
    + rb"(?:\s++algo=\[[^]]*+\])?(?:\s++workSpace\w*+=\w++)*+\s++beta=([^\s\[]++)\s)?"
)
_MATRIX = re.compile(r"(type=\S+)\s+rows=#\s+cols=#\s+ld=#(\s.*|)".replace("#", "([0-9]{1,15})"), re.DOTALL)
_FIELD = re.compile(r"\b(\w++)=(\[[^]]*+\]|\S++)")
_ADDRESS = re.compile(rb"=0[xX]0*[1-9a-fA-F][0-9a-fA-F]*")

_TYPES = {
    "R_16F": "f16", "R_16BF": "bf16", "R_32F": "f32", "R_64F": "f64", "R_8F_E4M3": "e4m3", "R_8F_E5M2": "e5m2",
    "R_8I": "s8", "R_8U": "u8", "R_4I": "s4", "R_4U": "u4", "R_32I": "s32", "R_4F_E2M1": "e2m1",
}  # fmt: skip
_TYPE_NUMBERS = {"0": "f32", "1": "f64", "2": "f16", "10": "s32", "14": "bf16"}  # of cudaDataType
_ACCUMULATORS = {"16F": "f16", "32F": "f32", "64F": "f64", "32I": "s32"}
_ORDERS = {"ORDER_COL": False, "ORDER_ROW": True}
_TRANSPOSES = {"OP_N": False, "OP_T": True, "OP_C": True}
# Whether there is a bias, and the activation. cuBLASLt's GELU is the tanh form.
_EPILOGUES = {
    "EPILOGUE_DEFAULT": (False, None),
    "EPILOGUE_BIAS": (True, None),
    "EPILOGUE_RELU": (False, "relu"),
    "EPILOGUE_RELU_BIAS": (True, "relu"),
    "EPILOGUE_GELU": (False, "gelu_tanh"),
    "EPILOGUE_GELU_BIAS": (True, "gelu_tanh"),
}
_SCALAR, _VECTOR = "SCALAR_32F", "OUTER_VEC_32F"
_SCALES = {  # by the modes of our A and our B
    (_SCALAR, _SCALAR): "tensor",
    ("PER_BATCH_SCALAR_32F", "PER_BATCH_SCALAR_32F"): "tensor",
    **dict.fromkeys(((_VECTOR, _VECTOR), (_VECTOR, _SCALAR), (_SCALAR, _VECTOR)), "row"),
    ("VEC128_32F", "BLK128x128_32F"): "block",
    ("VEC32_UE8M0", "VEC32_UE8M0"): "mx",
    ("VEC16_UE4M3", "VEC16_UE4M3"): "nv",
}
_OF_A_MATRIX = frozenset(("type", "order", "batchCount", "batchMode", "stridedBatchOffset"))
# Those that are read, and those that only choose among kernels or go with an epilogue that is refused.
_OF_THE_OPERATION = re.compile(
    r"(compute|scale)Type|pointerMode|trans[ab]|epilogue\w*|bias(Pointer|DataType)|amaxDPointer|"
    r"([abcd]|dOut)Scale(Pointer|Mode)|smCountTarget|fastAccum\w*|emulationDesc"
)


def is_cublaslt(head: bytes) -> bool:
    return _ANY_LINE.search(head) is not None


def scan_cublaslt(source: str, blocks: Iterable[bytes], reading: Reading) -> Parser:
    cut: list[int] = []
    calls = reading.tally(source, _launches(blocks, cut), apart=0)
    if not calls:
        cause = f"its first, on line {cut[0]}, is cut short" if cut else "record it with CUBLASLT_LOG_LEVEL=2"
        raise InputError(f"{source} is a log of cuBLASLt with no whole Trace line of a matmul; {cause}")
    reading.note("cuBLASLt logs neither alpha nor the calls that a CUDA graph replays")
    if cut:
        others = f", and so are {len(cut) - 1:,} more" if len(cut) > 1 else ""
        reading.note(f"{line_of(source, cut[0])} is cut short and left out{others}")
    return partial(_read_calls, source, calls, reading)


def _launches(blocks: Iterable[bytes], cut: list[int]) -> Iterator[tuple[int, Call]]:
    """A kill, or another process that writes to the same file, leaves lines that end early. Those go to `cut`."""
    number = 1
    for block in blocks:
        counted = 0
        for launch in _LAUNCH.finditer(block):
            number += block.count(b"\n", counted, start := launch.start())
            counted = start
            a, b, c, d, operation, beta = launch.groups()
            if beta is None:
                cut.append(number)
            else:
                yield number, (a, b, c, d, _without_addresses(operation), beta)
        number += block.count(b"\n", counted)


@lru_cache(maxsize=4096)
def _without_addresses(operation: bytes) -> bytes:
    return _ADDRESS.sub(b"=given", operation)


def _read_calls(source: str, calls: Sequence[Record[Call]], reading: Reading) -> None:
    for number, call, repeats in calls:
        with reading.at(where := line_of(source, number)):
            reading.rows.append(Row(Use("", repeats, None, where), *_product(call, reading)))


def _product(call: Call, reading: Reading) -> tuple[str, dict[str, Any]]:
    (a, of_a), (b, of_b), (d, of_d) = map(_matrix, (call[0], call[1], call[3]))
    transposes, stated, notes = _operation(call[4], a.dtype, d.dtype, d.is_row_major)
    beta = _beta(call[5], reading)
    if beta:
        check_addend(_matrix(call[2])[0], d, beta, reading)
    batch = cells.whole("batchCount", of_d["batchCount"], ",") if "batchCount" in of_d else 1
    if batch > 1 and not all(map(_is_back_to_back, (a, b, d), (of_a, of_b, of_d))):
        reading.note(
            "a batch whose matrices are shared, interleaved or apart is tuned as if they lay in a row"
        )
    for note in notes:
        reading.note(note)
    if a.dtype == b.dtype == "f32":  # which `_operation` has noted, unless the call asks for it
        a, b = a._replace(dtype="tf32"), b._replace(dtype="tf32")
    a, b = a.transposed if transposes[0] else a, b.transposed if transposes[1] else b
    shape, options = in_our_terms(a, b, d, reading)
    return shape, {**options, **stated, "beta": beta, "batch": batch}


def _beta(logged: bytes, reading: Reading) -> float:
    if logged != b"?":
        return cells.real("beta", logged.decode(errors="replace"), ",")
    reading.note("a beta that is logged as ? is read as 0")
    return 0.0


def _fields(descriptor: str) -> dict[str, str]:
    return dict(_FIELD.findall(descriptor))


def _choice(fields: Fields, key: str, choices: Mapping[str, Any], default: str = "") -> Any:
    if (name := fields.get(key, default)) not in choices:
        raise InputError(f"{key} is {quoted(name)}, which no kernel has")
    return choices[name]


def _matrix(descriptor: bytes) -> tuple[Matrix, Fields]:
    if not (found := _MATRIX.fullmatch(text := descriptor.decode(errors="replace"))):
        raise InputError(f"{quoted(text)} is not of the form type=R_16F rows=512 cols=24 ld=512")
    dtype, is_row_major, fields = _storage(found[1] + found[5])
    return Matrix(dtype, int(found[2]), int(found[3]), is_row_major, int(found[4])), fields


@lru_cache(maxsize=4096)
def _storage(descriptor: str) -> tuple[str, bool, Fields]:
    """A matrix's type, whether it is row-major, and its fields other than its sizes."""
    fields = _fields(descriptor)
    if fields.get("batchMode") == "GROUPED":
        raise InputError(
            "a grouped call keeps its sizes on the device; list it in a CSV file with its groups"
        )
    if key := min(fields.keys() - _OF_A_MATRIX, default=None):
        raise InputError(f"a matrix has {quoted(f'{key}={fields[key]}')}, which no kernel has")
    return _choice(fields, "type", _TYPES), _choice(fields, "order", _ORDERS, "ORDER_COL"), fields


def _is_back_to_back(matrix: Matrix, fields: Fields) -> bool:
    outer, inner = matrix.stored
    return fields.get("stridedBatchOffset") == str(outer * (matrix.padded_to or inner))


@lru_cache(maxsize=4096)
def _operation(
    descriptor: bytes, dtype: str, out: str, is_row_major: bool
) -> tuple[tuple[bool, bool], Mapping[str, Any], tuple[str, ...]]:
    """Whether A and B are transposed, the options, and what was assumed. `is_row_major` is said of D."""
    stated = _fields(descriptor.decode(errors="replace"))
    fields = {key: value for key, value in stated.items() if value.lower() != "0x0"}
    has_bias, activation = _choice(fields, "epilogue", _EPILOGUES, "EPILOGUE_DEFAULT")
    for key, value in fields.items():
        if not _OF_THE_OPERATION.fullmatch(key):
            raise InputError(f"the call has {quoted(f'{key}={value}')}, which no kernel has")
    if has_bias:
        _check_bias(fields, out, is_row_major)
    compute = fields.get("computeType", "")
    if not (acc := _ACCUMULATORS.get(compute.removeprefix("COMPUTE_")[:3])):
        raise InputError(f"computeType is {quoted(compute)}, which no kernel has")
    options = {
        "acc": "s32" if dtype in ("s8", "u8") else acc,
        "bias": has_bias,
        "relu": activation == "relu",
        "activation": activation,
        **_scaling(fields, is_row_major),
        "out_scales": _out_scales(fields, out),
    }
    assumed = {
        TF32_NOTE: dtype == "f32" and not compute.endswith("FAST_TF32"),
        "the largest magnitude of D, which some calls ask for, is left out": "amaxDPointer" in fields,
    }
    transposes = (
        _choice(fields, "transa", _TRANSPOSES, "OP_N"),
        _choice(fields, "transb", _TRANSPOSES, "OP_N"),
    )
    return transposes, MappingProxyType(options), tuple(note for note, holds in assumed.items() if holds)


def _check_bias(fields: Fields, out: str, is_row_major: bool) -> None:
    if is_row_major:
        raise InputError("the bias of a row-major D runs along M, and kernels take one along N")
    stated = fields.get("biasDataType", out)
    dtype, allowed = (_TYPES | _TYPE_NUMBERS).get(stated, stated), ("bf16", "f16") if out in FP8 else ()
    if dtype not in (out, *allowed):
        raise InputError(f"the bias is {quoted(dtype)}, and kernels take one of the output's type, {out}")


def _scaling(fields: Fields, is_row_major: bool) -> dict[str, Any]:
    has_alphas = "VECTOR" in fields.get("pointerMode", "")  # one for each of D's rows
    if (scales := _scales(fields, is_row_major)) not in SCALE_FORMATS:
        return {"scales": "row" if has_alphas else scales}
    if has_alphas and is_row_major:
        raise InputError(
            f"the alphas of a row-major D run along M, and beside {scales} scales ours run along N"
        )
    return {"scales": scales, "scale_layout": "tiled", **({"global_scale": True} if has_alphas else {})}


def _scales(fields: Fields, is_row_major: bool) -> str:
    if not fields.keys() & {"aScalePointer", "bScalePointer", "aScaleMode", "bScaleMode"}:
        return "none"
    of_a, of_b = fields.get("aScaleMode", _SCALAR), fields.get("bScaleMode", _SCALAR)
    if not (scales := _SCALES.get((of_a, of_b) if is_row_major else (of_b, of_a))):
        raise InputError(f"no kernel has the scale modes {quoted(of_a)} for A and {quoted(of_b)} for B")
    return scales


def _out_scales(fields: Fields, out: str) -> str:
    if "dOutScaleMode" in fields:
        return str(_choice(fields, "dOutScaleMode", {"VEC128_32F": "block"}))
    return "tensor" if "dScalePointer" in fields and out in FP8 else "none"
