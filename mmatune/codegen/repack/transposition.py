"""The repacking job that makes K contiguous.

cp.async brings a tile's rows into shared memory as aligned chunks, so each row lies there as far off as it does
in the input. Row j of every cell goes to plane j, in which cells lie row by row, `pitch` bytes apart. A thread
then reads one word of columns from every plane, transposes the words in registers, and has a packed chunk for
each column. Rows that are a cell's side apart are equally misaligned, so all lanes shift alike and keep their
own banks.
"""

from mmatune.codegen.ptx.builder import Address, Reg
from mmatune.codegen.repack.job import JobFrame, aligned_below, either, funnel, plus, stepped
from mmatune.plan.repack import THREADS, Transposition
from mmatune.plan.sources import CHUNK

SHARED = "repack_tile"
_WORDS = CHUNK // 4
_FETCH = "cp.async.cg.shared.global"
_PERMUTATIONS = {16: (0x5410, 0x7632), 8: (0x6240, 0x7351)}
_BY_MASK = 0xE4  # lop3's table for: the first where the third is set, or else the second


def shared_bytes(job: Transposition) -> int:
    return job.side * _plane_bytes(job)


def _plane_bytes(job: Transposition) -> int:
    """The narrowest tile has a gap after every two cells. One chunk more staggers the planes' banks."""
    return (job.cells * 3 // 2 + 1) * CHUNK


def transpose(frame: JobFrame, job: Transposition) -> None:
    ptx, pieces = frame.ptx, frame.u32("pieces")
    with ptx.when(frame.cta < pieces, "transposed"), ptx.loop("tile", frame.cta, pieces, frame.ctas) as piece:
        tile = _Tile(frame, job, piece)
        tile.load_cells()
        tile.load_overhang()
        ptx.emit("cp.async.wait_all")
        ptx.emit("bar.sync", 0)
        for first in range(0, job.cells * _WORDS, THREADS):
            tile.store(frame.thread + first)
        ptx.emit("bar.sync", 0)


class _Tile:
    def __init__(self, frame: JobFrame, job: Transposition, piece: Reg) -> None:
        self._frame, self._job, self._ptx = frame, job, frame.ptx
        self._plane = _plane_bytes(job)
        self._shared = frame.ptx.special(SHARED)
        rest, across = frame.divmod(piece, "tiles_across")
        product, down = frame.divmod(rest, "tiles_down")
        self._top = down << frame.u32("log_down")  # in cells
        self._left = across << frame.u32("log_across")
        self._given, self._packed = (self._matrix(name, product) for name in ("given", "packed"))

    def _matrix(self, buffer: str, product: Reg) -> Reg:
        frame, index = self._frame, product.widened()
        return self._ptx.compute("b64", "mad.lo.u64", index, frame.u64(f"{buffer}_batch"), frame.u64(buffer))

    def _slot(self, plane: Reg, down: Reg, across: Reg) -> Reg:
        return self._shared + plane * self._plane + down * self._frame.u32("pitch") + across * CHUNK

    def load_cells(self) -> None:
        frame, job, ptx = self._frame, self._job, self._ptx
        down, across = _split(frame.thread % job.cells, frame.u32("log_across"))
        plane, offset = frame.thread // job.cells, (self._left + across) * CHUNK
        slot, row = self._slot(plane, down, across), (self._top + down) * job.side + plane
        steps = range(0, job.side, THREADS // job.cells)

        def inside() -> None:
            stride = frame.u32("given_stride")
            first = stepped(plus(self._given, offset), row, stride)
            for ahead in steps:
                origin = aligned_below(stepped(first, stride, ahead))
                ptx.emit(_FETCH, Address(slot, ahead * self._plane), origin, CHUNK)

        def at_an_edge() -> None:
            for ahead in steps:
                self._fetch_clipped(Address(slot, ahead * self._plane), row + ahead, offset)

        either(
            (row + steps[-1] < frame.u32("rows")) & (offset + (CHUNK - 1) < frame.u32("row_bytes")),
            inside,
            at_an_edge,
        )

    def load_overhang(self) -> None:
        """An unaligned row of the tile ends in one more chunk."""
        frame, ptx, log_down = self._frame, self._ptx, self._frame.u32("log_down")
        rows = (frame.u32("given_stride") % CHUNK > 0).select(self._job.side << log_down, 0)
        with (
            ptx.when(frame.thread < rows, "no_overhang"),
            ptx.loop("overhang", frame.thread, rows, THREADS) as index,
        ):
            (plane, down), across = _split(index, log_down), 1 << frame.u32("log_across")
            row, offset = (self._top + down) * self._job.side + plane, (self._left + across) * CHUNK
            self._fetch_clipped(Address(self._slot(plane, down, across)), row, offset)

    def _fetch_clipped(self, target: Address, row: Reg, offset: Reg) -> None:
        """Rows past K, and bytes past a row's end, are not read and arrive as zeros."""
        frame, ptx = self._frame, self._ptx
        address = stepped(plus(self._given, offset), row, frame.u32("given_stride"))
        end = frame.u32("row_bytes") + address.narrowed() % CHUNK
        size = (row < frame.u32("rows")).select((end.at_least(offset) - offset).at_most(CHUNK), 0)
        ptx.emit(_FETCH, target, aligned_below(address), CHUNK, size)

    def store(self, unit: Reg) -> None:
        """A unit is a word's width of one cell. Neighbouring lanes go down, along the packed rows."""
        frame, job, ptx = self._frame, self._job, self._ptx
        log_lanes, per_word = frame.u32("log_lanes_down"), job.side // _WORDS
        rest, lane = _split(unit, log_lanes)
        band, word = _split(rest, frame.u32("log_across") + 2)
        down = (band << log_lanes) + lane
        chunk, column = self._top + down, self._left * job.side + word * per_word
        wanted = (chunk * job.side < frame.u32("rows")) & (column < frame.u32("columns"))
        if job.cells * _WORDS < THREADS:
            wanted &= unit < job.cells * _WORDS
        with ptx.when(wanted, "outside"):
            words = self._read(self._shared + down * frame.u32("pitch") + word * 4)
            squares = [_transposed(words[at : at + per_word]) for at in range(0, job.side, per_word)]
            start = plus(self._packed, chunk * CHUNK)
            for index, values in enumerate(zip(*squares, strict=True)):
                row = column + index
                address = Address(stepped(start, row, frame.u32("packed_stride")))
                ptx.emit(
                    "st.global.v4.b32", address, values, when=row < frame.u32("columns") if index else None
                )

    def _read(self, slot: Reg) -> list[Reg]:
        """The same columns of each of a cell's rows."""
        ptx, stride = self._ptx, self._frame.u32("given_stride")
        words = [ptx.reg("b32") for _ in range(self._job.side)]

        def aligned() -> None:
            for plane, word in enumerate(words):
                ptx.emit("ld.shared.b32", word, Address(slot, plane * self._plane))

        def unaligned() -> None:
            for plane, word in enumerate(words):
                start = self._given.narrowed() + stride * plane
                address = Address(slot + (start & CHUNK - 4), plane * self._plane)
                ptx.emit("ld.shared.b32", word, address)
                if self._job.given.bits < 32:
                    word.set(funnel(word, ptx.compute("b32", "ld.shared.b32", address + 4), start << 3))

        if self._job.given.bits < 32:
            either((stride % CHUNK).equals(0), aligned, unaligned)
        else:
            unaligned()
        return words


def _split(value: Reg, bits: Reg) -> tuple[Reg, Reg]:
    """What lies above the low `bits`, and those."""
    high = value >> bits
    return high, value - (high << bits)


def _transposed(rows: list[Reg]) -> list[Reg]:
    """Of a square with a word for each row. Each round exchanges the off-diagonal quarters of smaller blocks."""
    rows, distance, bits = list(rows), len(rows) // 2, 16
    while distance:
        for upper in range(len(rows)):
            if not upper & distance:
                rows[upper], rows[upper + distance] = _exchanged(rows[upper], rows[upper + distance], bits)
        distance, bits = distance // 2, bits // 2
    return rows


def _exchanged(upper: Reg, lower: Reg, bits: int) -> list[Reg]:
    """The odd fields of one word change places with the even fields of the other."""
    ptx = upper.ptx
    if bits in _PERMUTATIONS:
        return [ptx.compute("b32", "prmt.b32", upper, lower, selector) for selector in _PERMUTATIONS[bits]]
    pairs = (upper, lower << bits), (upper >> bits, lower)
    return [ptx.compute("b32", "lop3.b32", even, odd, 0x0F0F0F0F, _BY_MASK) for even, odd in pairs]
