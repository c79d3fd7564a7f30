"""Tensor maps. A card's 128 bytes are opaque, so the encoding here is our own."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

from mmatune.errors import InputError

MAP_BYTES = 128

# In the order of CUtensorMapDataType, with their sizes.
ELEMENT_TYPES = {
    "u8": 1, "u16": 2, "u32": 4, "s32": 4, "u64": 8, "s64": 8, "f16": 2, "f32": 4, "f64": 8, "bf16": 2,
    "f32_ftz": 4, "tf32": 4, "tf32_ftz": 4,
}  # fmt: skip
SWIZZLES = (0, 32, 64, 128)

# The address; rank - 1, type, swizzle and fill; the strides, extents - 1, box and element strides.
_LAYOUT = struct.Struct("<Q4B4x4Q5I5I5I20x")


@dataclass(frozen=True)
class TensorMap:
    """A tiled map. Dimensions are innermost first, and `stride_bytes` omits the innermost."""

    address: int
    dtype: str
    dims: tuple[int, ...]
    stride_bytes: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int
    element_strides: tuple[int, ...]
    nan_fill: bool

    def __post_init__(self) -> None:
        if self.dtype not in ELEMENT_TYPES:
            raise InputError(f"a tensor map has no type {self.dtype!r}; it has {', '.join(ELEMENT_TYPES)}")
        rank = len(self.dims)
        counts = (len(self.box), len(self.stride_bytes) + 1, len(self.element_strides))
        if not 1 <= rank <= 5 or counts != (rank,) * 3:
            raise InputError("a tensor map has 1 to 5 dims, as many box extents, and one stride fewer")
        width = self.box[0] * self.element_size
        rules = {
            f"address {self.address:#x} must be a multiple of 16, and not 0": (
                0 < self.address < 2**64 and self.address % 16 == 0
            ),
            f"dims {self.dims} must be from 1 to 2^32": all(1 <= d <= 2**32 for d in self.dims),
            f"strides {self.stride_bytes} must be multiples of 16 below 2^40": all(
                0 <= s < 2**40 and s % 16 == 0 for s in self.stride_bytes
            ),
            f"box {self.box} must have extents from 1 to 256": all(1 <= b <= 256 for b in self.box),
            "element strides must be from 1 to 8": all(1 <= s <= 8 for s in self.element_strides),
            f"swizzle {self.swizzle} must be one of {SWIZZLES}": self.swizzle in SWIZZLES,
            f"box is {width} bytes wide, which must be a multiple of 16": width % 16 == 0,
            f"box is {width} bytes wide, more than its swizzle": not self.swizzle or width <= self.swizzle,
            "NaN fill needs a floating-point type": not self.nan_fill or "f" in self.dtype,
        }
        for rule, holds in rules.items():
            if not holds:
                raise InputError(f"a tensor map's {rule}")

    @property
    def element_size(self) -> int:
        return ELEMENT_TYPES[self.dtype]


def encode_tensor_map(
    address: int,
    dtype: str,
    dims: Sequence[int],
    stride_bytes: Sequence[int],
    box: Sequence[int],
    swizzle: int = 0,
    *,
    element_strides: Sequence[int] | None = None,
    nan_fill: bool = False,
) -> bytes:
    """What `cuTensorMapEncodeTiled` makes, under its rules. `swizzle` is in bytes: 0, 32, 64 or 128."""
    steps = tuple(element_strides or [1] * len(dims))
    TensorMap(address, dtype, tuple(dims), tuple(stride_bytes), tuple(box), swizzle, steps, nan_fill)
    unused = [0] * (5 - len(dims))
    return _LAYOUT.pack(
        address,
        *(len(dims) - 1, list(ELEMENT_TYPES).index(dtype), SWIZZLES.index(swizzle), nan_fill),
        *(*stride_bytes, *unused),
        *(*(d - 1 for d in dims), *unused),
        *(*box, *unused),
        *(*steps, *unused),
    )


def decode_tensor_map(raw: bytes) -> TensorMap:
    address, last, dtype, swizzle, nan_fill, *rest = _LAYOUT.unpack(raw)
    if last >= 5 or dtype >= len(ELEMENT_TYPES) or swizzle >= len(SWIZZLES):
        raise InputError("these bytes are not a tensor map")
    dims, box, steps = (tuple(rest[start : start + last + 1]) for start in (4, 9, 14))
    return TensorMap(
        address,
        list(ELEMENT_TYPES)[dtype],
        tuple(d + 1 for d in dims),
        tuple(rest[:last]),
        box,
        SWIZZLES[swizzle],
        steps,
        bool(nan_fill),
    )
