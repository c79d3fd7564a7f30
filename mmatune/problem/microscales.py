"""Scales that the instruction itself applies, one for each short run of K: their formats, and their tiled layout.

A tiled tensor is made of atoms, each with four scales of 128 rows, as cuBLAS and CUTLASS have it. Scale s of row r is
byte 16 * (r % 32) + 4 * (r // 32) + s of its atom. The atoms along K make a band, and the bands follow one another.
"""

from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from mmatune.isa.types import E2M1, FP8, UE4M3, UE8M0, DType

ScaleLayout = Literal["tiled", "row"]
_Rows = TypeVar("_Rows", bound=Any)

ATOM_ROWS, ATOM_SCALES = 128, 4
ATOM_BYTES = ATOM_ROWS * ATOM_SCALES


@dataclass(frozen=True)
class ScaleFormat:
    """Each row of A and column of B has one `dtype` for every `size` values. Those have one of `element_types`."""

    name: str
    dtype: DType
    size: int
    element_types: tuple[str, ...]

    @property
    def atom_k(self) -> int:
        return ATOM_SCALES * self.size


SCALE_FORMATS = {
    each.name: each
    for each in (ScaleFormat("mx", UE8M0, 32, (*FP8, E2M1.name)), ScaleFormat("nv", UE4M3, 16, (E2M1.name,)))
}


def word_in_atom(row: _Rows) -> _Rows:
    """The byte at which a row's four scales start. `row` is a number, an array or a register."""
    start: _Rows = row % 32 * 16 + row % ATOM_ROWS // 32 * 4
    return start


def place_in_band(rows: NDArray[Any], scales: NDArray[Any]) -> NDArray[Any]:
    """The byte that holds each of these scales, from the start of its row's band."""
    return np.asarray(scales // ATOM_SCALES * ATOM_BYTES + word_in_atom(rows) + scales % ATOM_SCALES)


def held_in_band(places: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The row of the band, and the scale of that row, that each of these bytes holds."""
    atoms, within = np.divmod(places, ATOM_BYTES)
    return within // 16 + 32 * (within % 16 // 4), atoms * ATOM_SCALES + within % ATOM_SCALES


def in_bands(matrices: NDArray[Any]) -> NDArray[Any]:
    """(copies, rows, scales) as (copies, bands, bytes), with zeros in what is left of the last atoms."""
    copies, rows, scales = matrices.shape
    padded = np.pad(matrices.view(np.uint8), ((0, 0), (0, -rows % ATOM_ROWS), (0, -scales % ATOM_SCALES)))
    bands = padded.reshape(copies, -1, ATOM_ROWS, padded.shape[2])
    return np.ascontiguousarray(bands[:, :, *held_in_band(np.arange(bands[0, 0].size))])
