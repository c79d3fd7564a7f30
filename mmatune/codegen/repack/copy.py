"""The repacking job that copies rows of any alignment into aligned ones.

A thread makes one packed chunk from the two aligned chunks of the input that it straddles. The second is the
next lane's first, so it comes from L1.
"""

from dataclasses import dataclass
from itertools import pairwise

from mmatune.codegen.ptx.builder import Address, Reg, Value
from mmatune.codegen.repack.job import JobFrame, aligned_below, funnel, plus, stepped
from mmatune.plan.repack import CHUNK_BITS, PIECE_CHUNKS, TAIL_CHUNKS, THREADS, Copy
from mmatune.plan.sources import CHUNK


@dataclass(frozen=True)
class _Place:
    """A packed chunk: the addresses of its row in both buffers, and its number in the row."""

    frame: JobFrame
    given_row: Reg
    packed_row: Reg
    chunk: Reg

    def __add__(self, chunks: Value) -> "_Place":
        frame = self.frame
        rows, chunk = frame.divmod(self.chunk + chunks, "chunks")
        given_row = stepped(self.given_row, rows, frame.u32("given_stride"))
        return _Place(frame, given_row, stepped(self.packed_row, rows, frame.u32("packed_stride")), chunk)

    def move_to(self, other: "_Place") -> None:
        self.given_row.set(other.given_row)
        self.packed_row.set(other.packed_row)
        self.chunk.set(other.chunk)

    def given(self) -> Reg:
        return plus(self.given_row, self.chunk * CHUNK)

    def packed(self) -> Reg:
        return plus(self.packed_row, self.chunk * CHUNK)

    def ends_row(self) -> Reg:
        return self.chunk.equals(self.frame.u32("chunks") - 1)


def copy(frame: JobFrame, job: Copy) -> None:
    ptx, pieces = frame.ptx, frame.u32("wide_pieces")
    with ptx.when(frame.cta < pieces, "copied"):
        start = _Place(frame, frame.u64("given"), frame.u64("packed"), frame.cta * PIECE_CHUNKS) + 0
        with ptx.loop("piece", frame.cta, pieces, frame.ctas) as piece:
            count = piece.equals(pieces - 1).select(frame.u32("last_piece_chunks"), PIECE_CHUNKS)
            _copy_piece(start, count, job.given.bits)
            start.move_to(start + frame.ctas * PIECE_CHUNKS)
    with ptx.when(frame.cta.equals(pieces.at_most(frame.ctas - 1)), "no_tail"):
        _copy_tail(frame)


def _copy_piece(start: _Place, count: Reg, bits: int) -> None:
    frame, ptx = start.frame, start.frame.ptx
    loaded = []
    for first in range(0, PIECE_CHUNKS, THREADS):
        # A thread past the end loads the last chunk again: ptxas would hold registers for a guarded load.
        index = frame.thread + first
        place = start + index.at_most(count - 1)
        address = place.given()
        aligned = aligned_below(address)
        words = [ptx.reg("b32") for _ in range(8)]
        ptx.emit("ld.global.v4.b32", words[:4], aligned)
        ptx.emit("ld.global.v4.b32", words[4:], aligned + CHUNK)
        loaded.append((place, index, address.narrowed(), words))
    for place, index, address, words in loaded:
        chunk, ends_row = _realigned(words, address, bits), place.ends_row()
        for position, word in enumerate(chunk):
            ptx.emit("and.b32", word, word, frame.u32(f"last_mask{position}"), when=ends_row)
        ptx.emit("st.global.v4.b32", Address(place.packed()), chunk, when=index < count)


def _realigned(words: list[Reg], address: Reg, bits: int) -> list[Reg]:
    """The four words at `address`, from the eight that start at the aligned address below it."""
    for skip in (2, 1) if bits < 64 else (2,):
        skipped = (address & 4 * skip) > 0
        words = [skipped.select(later, word) for word, later in zip(words, words[skip:], strict=False)]
    if bits >= 32:
        return words[:4]
    shift = address << 3
    return [funnel(low, high, shift) for low, high in pairwise(words)]


def _copy_tail(frame: JobFrame) -> None:
    ptx = frame.ptx
    given_row, packed_row, end = (
        ptx.compute("b64", "add.u64", frame.u64(buffer), frame.u64(f"{buffer}_{offset}"))
        for buffer, offset in (("given", "tail_row"), ("packed", "tail_row"), ("packed", "bytes"))
    )
    tail = _Place(frame, given_row, packed_row, frame.u32("tail_chunk"))
    byte, loaded = frame.thread % CHUNK, []
    for ahead in range(0, TAIL_CHUNKS, THREADS // CHUNK):
        place = tail + (frame.thread // CHUNK + ahead)
        inside = ptx.compute("pred", "setp.lt.u64", place.packed(), end)
        bits = place.ends_row().select(frame.u32("last_bits"), CHUNK_BITS)
        value = ptx.variable(0)
        ptx.emit(
            f"ld.{ptx.read_only}.u8",
            value,
            Address(plus(place.given(), byte)),
            when=inside & (bits > byte * 8),
        )
        loaded.append((place, inside, bits.equals(byte * 8 + 4).select(0x0F, 0xFF), value))
    for place, inside, mask, value in loaded:
        ptx.emit("st.global.u8", Address(plus(place.packed(), byte)), value & mask, when=inside)
