"""The mx or nv scales that come with a stage, as atoms."""

from dataclasses import dataclass

from mmatune.arithmetic import ceil_div
from mmatune.launch import Mapped, TensorMap
from mmatune.problem import TensorSpec
from mmatune.problem.microscales import ATOM_BYTES, ATOM_ROWS, word_in_atom

_ROW_BYTES = 256  # the widest box


@dataclass(frozen=True)
class StagedAtoms:
    """One operand's: those of `rows`, in bands of 128, each of `atoms` along K, from `offset` in a stage.

    They come `by_tma` if they are the very atoms of global memory.
    """

    name: Mapped
    rows: int
    atoms: int
    offset: int
    by_tma: bool

    @property
    def bands(self) -> int:
        return ceil_div(self.rows, ATOM_ROWS)

    @property
    def nbytes(self) -> int:
        return self.bands * self.atoms * ATOM_BYTES

    def atom_offset(self, band: int, atom: int) -> int:
        return self.offset + (band * self.atoms + atom) * ATOM_BYTES

    def word_offset(self, row: int, atom: int) -> int:
        return self.atom_offset(row // ATOM_ROWS, atom) + word_in_atom(row)

    def map(self, spec: TensorSpec) -> TensorMap:
        """Past the last atom or band TMA gives zeros, and the values that they scale are zeros too."""
        (bands, band_bytes), halves, rank = spec.stored_shape, ATOM_BYTES // _ROW_BYTES, 4 + (spec.copies > 1)
        dims = _ROW_BYTES, halves, band_bytes // ATOM_BYTES, bands, spec.copies
        strides = _ROW_BYTES, ATOM_BYTES, band_bytes, bands * band_bytes
        box = _ROW_BYTES, halves, self.atoms, self.bands, 1
        return TensorMap(self.name, dims[:rank], strides[: rank - 1], box[:rank], 0)
