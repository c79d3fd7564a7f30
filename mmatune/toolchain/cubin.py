"""The sections of a cubin, which is a 64-bit ELF file."""

import struct

_FILE = struct.Struct("<18xH12x2Q6x5H")
_SECTION = struct.Struct("<2I16x2Q24x")
_MAGIC, _CUDA_MACHINE, _NO_BYTES = b"\x7fELF\x02", 190, 8


def sections(cubin: bytes) -> dict[bytes, bytes]:
    """By name. Raises ValueError if any part lies past the end: the driver is given no length, and would read on."""

    def part(start: int, size: int) -> bytes:
        if start + size > len(cubin):
            raise ValueError("it is cut short")
        return cubin[start : start + size]

    if not cubin.startswith(_MAGIC):
        raise ValueError("it is not a cubin")
    header = part(0, _FILE.size)
    machine, programs, table, program_size, program_count, size, count, names = _FILE.unpack(header)
    if machine != _CUDA_MACHINE or size != _SECTION.size or names >= count:
        raise ValueError("it is not a cubin")
    part(programs, program_size * program_count)
    found = [
        (name, b"" if kind == _NO_BYTES else part(start, length))
        for name, kind, start, length in _SECTION.iter_unpack(part(table, size * count))
    ]
    return {found[names][1][name:].partition(b"\0")[0]: data for name, data in found}
