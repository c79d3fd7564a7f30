"""What the user says of a launch, as NAME=VALUE, where the PTX does not."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, get_args, get_type_hints

import msgspec

from mmatune.errors import InputError
from mmatune.launch import Buffer, Dim3
from mmatune.options import ProblemOptions
from mmatune.verify.emulator.ptx.facts import Kind
from mmatune.verify.emulator.ptx.syntax import Function, Variable

Meaning = str | float | None  # the name of a size, a pitch, a factor or a buffer; a number; or a null pointer

SIZES = ("m", "n", "k")
PITCHES = {"lda": "a", "ldb": "b", "ldd": "c"}
# The values of those that a kernel takes. They differ from 1 and from each other, so that it must use each rightly.
# As powers of two they are exact wherever it applies them, even to an f16 A.
FACTORS = {"alpha": 2.0, "beta": -4.0}
BUFFERS: tuple[str, ...] = tuple(name for name in get_args(Buffer) if not name.startswith("packed_"))

_OPTIONS = [each.name for each in fields(ProblemOptions)]
_SHAPES = ("grid", "block", "cluster")
_NAMES = "entry, arch, grid, block, cluster, shared_bytes, workspace_bytes, paramN, boxN, swizzleN"


@dataclass
class Answers:
    words: dict[str, str] = field(default_factory=dict)
    shapes: dict[str, Dim3] = field(default_factory=dict)
    nbytes: dict[str, int] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    params: dict[int, Meaning] = field(default_factory=dict)
    boxes: dict[int, tuple[int, ...]] = field(default_factory=dict)
    swizzles: dict[int, int] = field(default_factory=dict)

    @classmethod
    def parse(cls, texts: Sequence[str]) -> "Answers":
        answers, mistakes = cls(), []
        for text in (word for each in texts for word in each.split()):
            name, _, value = text.partition("=")
            try:
                answers._take(name.replace("-", "_"), value)
            except InputError as error:
                mistakes.append(f"bad setting {text[:80]!r}: {error}")
        if mistakes:
            raise InputError("; ".join(mistakes))
        if "bias" in answers.params.values():
            answers.options.setdefault("bias", True)
        return answers

    def by_name(self) -> dict[str, object]:
        numbered: dict[str, Mapping[int, object]] = {
            "param": self.params,
            "box": self.boxes,
            "swizzle": self.swizzles,
        }
        found = {f"{name}{index}": value for name, each in numbered.items() for index, value in each.items()}
        return {**self.words, **self.shapes, **self.nbytes, **self.options, **found}

    def check(self, entry: Function, kinds: Sequence[Kind]) -> None:
        mistakes = []
        for index in sorted({*self.params, *self.boxes, *self.swizzles}):
            if index >= len(kinds):
                mistakes.append(
                    f"{entry.name} has {len(kinds)} parameters, counted from 0, so it has no param{index}"
                )
            elif kinds[index] != "map" and index in {*self.boxes, *self.swizzles}:
                mistakes.append(f"param{index} is not a tensor map that the kernel uses")
            elif index in self.params and not _suits(self.params[index], declared := entry.params[index]):
                what = f"a .{declared.type} of {declared.size} bytes"
                mistakes.append(f"param{index} is {what}, so it cannot be {self.params[index] or 'null'}")
        if mistakes:
            raise InputError("; ".join(mistakes))

    def _take(self, name: str, value: str) -> None:
        numbered = re.fullmatch(r"(param|box|swizzle)_?([0-9]{1,4})", name)
        if not value:
            raise InputError("write NAME=VALUE")
        if name in ("entry", "arch"):
            self.words[name] = value
        elif name in _SHAPES:
            x, y, z, *_ = (*_numbers(value, 3, 1), 1, 1)
            self.shapes[name] = x, y, z
        elif name in ("shared_bytes", "workspace_bytes"):
            [self.nbytes[name]] = _numbers(value, 1, 0)
        elif name in _OPTIONS:
            try:
                self.options[name] = msgspec.convert(
                    value, get_type_hints(ProblemOptions)[name], strict=False
                )
            except msgspec.ValidationError as error:
                raise InputError(str(error)) from None
        elif not numbered:
            raise InputError(f"the names are {_NAMES}, and the problem options, such as dtype and b_layout")
        elif numbered[1] == "box":
            self.boxes[int(numbered[2])] = (*_numbers(value, 2, 1), 1)[:2]
        elif numbered[1] == "param":
            self.params[int(numbered[2])] = _meaning(value)
        elif value in ("0", "32", "64", "128"):
            self.swizzles[int(numbered[2])] = int(value)
        else:
            raise InputError("a swizzle is 0, 32, 64 or 128")


def _suits(meaning: Meaning, declared: Variable) -> bool:
    if declared.size > 8:
        return meaning in ("a", "b", "c")
    if meaning in FACTORS:
        return declared.type in ("f32", "f64")
    if declared.type.startswith("f"):
        return isinstance(meaning, int | float)
    if isinstance(meaning, int):
        return bool(-(256**declared.size) // 2 <= meaning < 256**declared.size)
    return declared.size == 8 if meaning in (None, *BUFFERS) else isinstance(meaning, str)


def _numbers(text: str, most: int, least: int) -> tuple[int, ...]:
    parts = re.split("[,x]", text)
    if len(parts) > most or not all(
        re.fullmatch("[0-9]{1,10}", part) and int(part) >= least for part in parts
    ):
        raise InputError(
            f"write {'a whole number' if most == 1 else f'up to {most} positive numbers, as in 16,16'}"
        )
    return tuple(map(int, parts))


def _meaning(text: str) -> Meaning:
    names = *SIZES, *PITCHES, *FACTORS, *BUFFERS
    if text in (*names, "null"):
        return None if text == "null" else text
    try:
        if math.isfinite(number := float(text)):
            return int(text) if re.fullmatch("-?[0-9]+", text) else number
    except ValueError:
        pass
    raise InputError(f"a parameter is a number, null, or one of {', '.join(names)}")
