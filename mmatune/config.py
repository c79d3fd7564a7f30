"""The knobs. Each is declared once, here; `--set`, the database and the JSON follow from that."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, get_args, get_type_hints

import msgspec
from msgspec import Meta

from mmatune.errors import InputError

Extent = Annotated[int, Meta(ge=1, le=65536)]
Pins = Mapping[str, Any]


def _knob(description: str, example: str, **words: object) -> Meta:
    """`words` are what the command line calls special values."""
    return Meta(description=description, extra={"example": example, "words": words})


class Config(msgspec.Struct, frozen=True, forbid_unknown_fields=True, cache_hash=True):
    """One schedule for a matrix product."""

    family: Annotated[Literal["wgmma", "mma", "wmma"], _knob("the instruction family", "wgmma")]
    instr: Annotated[tuple[Extent, Extent, Extent], _knob("one instruction's MxNxK", "64x128x16")]
    tile: Annotated[
        tuple[Extent, Extent, Extent], _knob("the MxNxK that a CTA takes in a step", "128x256x64")
    ]
    warps: Annotated[tuple[Extent, Extent], _knob("the warps that compute, along M and N", "8x1")]
    swizzle: Annotated[
        Literal[0, 32, 64, 128],
        _knob("the shared-memory swizzle in bytes: none, 32, 64 or 128", "64", none=0),
    ]
    promote_k: Annotated[
        Extent | None,
        _knob("the elements of K between adds into a separate f32 accumulator, or never", "128", never=None),
    ]
    stages: Annotated[Extent, _knob("the slots in the shared-memory ring", "4")]

    def __str__(self) -> str:
        return format_pins(msgspec.structs.asdict(self))


class Knob(msgspec.Struct, frozen=True):
    name: str
    annotation: Any
    description: str
    example: str
    words: dict[str, Any]

    def check(self, value: object) -> Any:
        """The value in this knob's type, from the command line's spelling or from Python's."""
        try:
            return msgspec.convert(self._read(value) if isinstance(value, str) else value, self.annotation)
        except msgspec.ValidationError:
            raise InputError(
                f"bad value {value!r} for {self.name}, which is {self.description}; "
                f"write it as in {self.name}={self.example}"
            ) from None

    def _read(self, text: str) -> object:
        word = text.strip().lower()
        if re.fullmatch(r"[0-9]{1,9}(x[0-9]{1,9})*", word):
            numbers = [int(part) for part in word.split("x")]
            return numbers if len(numbers) > 1 else numbers[0]
        return self.words.get(word, word)

    def format(self, value: object) -> str:
        if isinstance(value, tuple):
            return "x".join(map(str, value))
        return next((word for word, meaning in self.words.items() if meaning == value), str(value))


def _declared(name: str, annotation: Any) -> Knob:
    meta = get_args(annotation)[-1]
    return Knob(name, annotation, meta.description, **meta.extra)


KNOBS = {name: _declared(name, hint) for name, hint in get_type_hints(Config, include_extras=True).items()}


def check_pins(pins: Pins) -> dict[str, Any]:
    """Knob values in their own types, in the order of declaration."""
    for name in pins:
        if name not in KNOBS:
            close = difflib.get_close_matches(name, KNOBS, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the knobs are {', '.join(KNOBS)}"
            raise InputError(f"unknown knob {name!r}; {hint}")
    return {name: knob.check(pins[name]) for name, knob in KNOBS.items() if name in pins}


def parse_pins(settings: Iterable[str]) -> dict[str, Any]:
    """Read `knob=value` settings. One string may hold several, parted by spaces or commas."""
    pins: dict[str, Any] = {}
    for text in settings:
        for setting in re.split(r"[\s,]+(?=[\w-]+\s*=)", text.strip()):
            name, equals, value = setting.partition("=")
            if not equals:
                raise InputError(f"bad setting {setting!r}; write knob=value, as in stages=4")
            for knob, checked in check_pins({name.strip().lower().replace("-", "_"): value}).items():
                if pins.setdefault(knob, checked) != checked:
                    raise InputError(f"{knob} is set twice, to different values")
    return check_pins(pins)


def format_pins(pins: Pins) -> str:
    return " ".join(f"{name}={KNOBS[name].format(value)}" for name, value in pins.items())
