"""How a wgmma operand lies in shared memory, and the descriptor that says so.

A tile is a run of slabs. A slab is `width` bytes of the contiguous dimension (the swizzle width, or
16 with no swizzle) by the whole of the other one, which is what a TMA box writes. A K-major
128x64 bf16 tile under a 64-byte swizzle is two slabs of 128 rows of 64 bytes; row 64 at k = 48
starts at 1 * 8192 + 64 * 64 + 32. TMA and wgmma both swizzle the final address, so offsets here are
plain sums. See "Shared Memory Matrix Layout" under wgmma in the PTX ISA.
"""

from dataclasses import dataclass

MAX_BOX = 256  # elements along one side of a TMA box
TMA_ALIGNMENT = 16  # bytes, of global addresses, strides and box widths
SWIZZLE_ALIGNMENT = 1024  # where the widest swizzle's pattern repeats
ATOM_ROWS = 8

_DESCRIPTOR_SWIZZLE = {0: 0, 128: 1, 64: 2, 32: 3}  # the tensor map's enum runs the other way
DESCRIPTOR_ADDRESS_MASK = 0x3FFFF
DESCRIPTOR_SHIFT = 4  # addresses and strides are stored in units of 16 bytes


@dataclass(frozen=True)
class OperandTile:
    """`rows` (of M for A, of N for B) by `depth` (of K) elements of `size` bytes.

    `senders` CTAs each load an equal share of every slab, and multicast it to the others.
    """

    rows: int
    depth: int
    size: int
    swizzle: int
    k_major: bool
    senders: int = 1

    @property
    def width(self) -> int:
        return self.swizzle or TMA_ALIGNMENT

    @property
    def nbytes(self) -> int:
        return self.rows * self.depth * self.size

    @property
    def _extents(self) -> tuple[int, int]:
        """Contiguous, then strided."""
        return (self.depth, self.rows) if self.k_major else (self.rows, self.depth)

    @property
    def strided(self) -> int:
        """The extent that is not contiguous: a slab's height."""
        return self._extents[1]

    @property
    def share(self) -> int:
        """The rows of a slab that one sender loads."""
        return self.strided // self.senders

    @property
    def box(self) -> tuple[int, int]:
        """The TMA box in elements, innermost first. A share too tall for one takes several."""
        heights = range(min(self.share, MAX_BOX), 0, -ATOM_ROWS)
        return self.width // self.size, next(height for height in heights if self.share % height == 0)

    @property
    def slabs(self) -> int:
        return self.nbytes // self.slab_bytes

    @property
    def slab_bytes(self) -> int:
        return self.strided * self.width

    @property
    def copies(self) -> int:
        """The TMA boxes that one sender loads."""
        return self.slabs * (self.share // self.box[1])

    def offset(self, row: int, k: int) -> int:
        """Bytes from the tile's start to an element, before the swizzle."""
        inner, outer = (k, row) if self.k_major else (row, k)
        slab, within = divmod(inner * self.size, self.width)
        return (slab * self.strided + outer) * self.width + within

    @property
    def descriptor(self) -> int:
        """The matrix descriptor with a start address of zero."""
        slab_bytes, atom_bytes = self.slab_bytes, ATOM_ROWS * self.width
        if self.k_major:
            leading, stride = (16 if self.swizzle else slab_bytes), atom_bytes
        else:
            leading, stride = (slab_bytes, atom_bytes) if self.swizzle else (atom_bytes, slab_bytes)
        return (
            (leading >> DESCRIPTOR_SHIFT) << 16
            | (stride >> DESCRIPTOR_SHIFT) << 32
            | _DESCRIPTOR_SWIZZLE[self.swizzle] << 62
        )
