"""PyTorch's TunableOp files, untuned or tuned.

BLAS is column-major, so PyTorch asks it for the transposed product. In our terms the sizes of
`tn_1280_16_1024_ld_1024_1024_1280` are N, M and K, and its letters and leading dimensions are B's, A's and D's.
The types of a scaled product are not swapped: they are A's, B's and D's.
"""

import io
import re
from typing import Any

from mmatune.arithmetic import joined
from mmatune.errors import InputError
from mmatune.records import Use
from mmatune.workload.rows import FNUZ_NOTE, Reading, Row, line_of, quoted

_OPERATION = re.compile(r"(Gemm|GemmAndBias|GemmStridedBatched|ScaledGemm)TunableOp_(.+)_([TN]{2})")
_PARAMETERS = re.compile(
    r"(?P<letters>[tn]{2})_(?P<n>#)_(?P<m>#)_(?P<k>#)(_B_(?P<batch>#))?(_ld_(?P<ldb>#)_(?P<lda>#)_(?P<ldd>#))?"
    r"(_rw_(?P<rowwise>[01]))?(_bias_(?P<bias>\w+))?".replace("#", "[0-9]{1,15}")
)
_START = re.compile(r'^[ \t"]*(\w+TunableOp_|Validator"?[,;\t])', re.MULTILINE)
_TYPES = {
    "Half": "f16", "BFloat16": "bf16", "tf32": "tf32", "float": "f32", "Float": "f32", "double": "f64",
    "Float8_e4m3fn": "e4m3", "Float8_e5m2": "e5m2", "Float8_e4m3fnuz": "e4m3", "Float8_e5m2fnuz": "e5m2",
}  # fmt: skip
_LAYOUTS = {"t": "col", "n": "row"}


def is_tunableop(text: str) -> bool:
    return _START.search(text.replace("\r", "\n")) is not None


def read_tunableop(source: str, text: str, reading: Reading) -> None:
    reading.note("TunableOp does not record how often a product runs, so each line counts once")
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        operation, parameters, *_ = (cell.strip().strip('"') for cell in re.split("[,;\t]", f"{line},"))
        if not (operation or parameters) or operation == "Validator" or operation.startswith(("#", "```")):
            continue
        where = line_of(source, number)
        with reading.at(where):
            reading.rows.append(_row(where, operation, parameters, reading))


def _row(where: str, operation: str, parameters: str, reading: Reading) -> Row:
    if not (named := _OPERATION.fullmatch(operation)):
        raise InputError(f"{quoted(operation)} is not one of TunableOp's matrix products")
    if not (given := _PARAMETERS.fullmatch(parameters)):
        raise InputError(f"{quoted(parameters)} is not of the form tn_1280_16_1024_ld_1024_1024_1280")
    kind, types, letters = named.groups()
    has_bias = given["bias"] not in (None, "None")
    if letters.lower() != given["letters"]:
        raise InputError(f"the operation is {letters} and its parameters are {given['letters']}")
    if (kind == "GemmStridedBatched") != bool(given["batch"]):
        raise InputError("a batched product, and no other, gives its batch as _B_8")
    if kind != "ScaledGemm" and (given["rowwise"] == "1" or has_bias):
        raise InputError(f"{quoted(parameters)} has _rw_ or _bias_, which only a scaled product gives")
    m, n, k = (int(given[letter]) for letter in "mnk")
    b_layout, a_layout = (_LAYOUTS[letter] for letter in given["letters"])
    # A matrix that is stored as one row has no use for its leading dimension.
    stored = {"lda": m if a_layout == "row" else k, "ldb": k if b_layout == "row" else n, "ldd": m}
    leading = {name: int(given[name]) if given[name] and rows > 1 else None for name, rows in stored.items()}
    options = {
        "a_layout": a_layout,
        "b_layout": b_layout,
        "batch": int(given["batch"] or 1),
        "bias": kind == "GemmAndBias" or has_bias,
        "scales": "none" if kind != "ScaledGemm" else "row" if given["rowwise"] == "1" else "tensor",
        **leading,
        **_types(types, kind == "ScaledGemm", reading),
    }
    if has_bias and _TYPES.get(given["bias"]) != options["out_dtype"]:
        raise InputError(
            f"the bias is {quoted(given['bias'])}, and kernels take one of the output's type, {options['out_dtype']}"
        )
    return Row(Use(kind, 1, None, where), joined((m, n, k)), options)


def _types(text: str, scaled: bool, reading: Reading) -> dict[str, Any]:
    names = re.findall("(?:Float8_)?[^_]+", text)
    if unknown := [name for name in names if name not in _TYPES]:
        raise InputError(f"no kernel takes the type {quoted(unknown[0])}")
    if len(names) != (3 if scaled else 1):
        raise InputError(f"{quoted(text)} should name {'three types' if scaled else 'one type'}")
    if "fnuz" in text:
        reading.note(FNUZ_NOTE)
    a, b, out = (_TYPES[name] for name in (names if scaled else names * 3))
    if a == "f32":
        reading.note("float products are read as tf32, which is how tensor cores multiply them")
        a = b = "tf32"
    return {"dtype": a, "b_dtype": b, "out_dtype": "f32" if out == "tf32" else out}
