"""The dense tensor-core instructions that the PTX ISA allows. Rules, search and listing read this table."""

from collections.abc import Sequence
from functools import cache

from mmatune.isa.families import FAMILIES, Mma, Shape

ARCHS = ("sm_80", "sm_89", "sm_90a")
WARP = 32
_FEW = 8  # shapes, which can be listed one by one


def arch_version(arch: str) -> int:
    return int("".join(filter(str.isdigit, arch)))


def known_arch(arch: str) -> str:
    """The architecture in the table whose PTX a card runs. Any card after Ada can run Ada's."""
    if arch in ARCHS:
        return arch
    return "sm_80" if arch_version(arch) < 89 else "sm_89"


@cache
def instructions(arch: str) -> tuple[Mma, ...]:
    if arch_version(arch) < 80:
        return ()
    return tuple(
        mma for family in reversed(FAMILIES.values()) for mma in family.instructions(known_arch(arch))
    )


@cache
def shapes(arch: str, family: str, a: str, b: str, acc: str) -> tuple[Shape, ...]:
    """The shapes in which `family` multiplies these types."""
    return tuple(i.shape for i in instructions(arch) if (i.family, i.a, i.b, i.acc) == (family, a, b, acc))


@cache
def is_emulated(arch: str, family: str, shape: Shape, a: str) -> bool:
    return any(i.emulated for i in instructions(arch) if (i.family, i.shape, i.a) == (family, shape, a))


def listed(group: Sequence[Mma]) -> str:
    """The shapes of one family and set of types, for people. A star marks one that is emulated."""
    if len(group) <= _FEW:
        return " ".join(f"{i.m}x{i.n}x{i.k}{'*' if i.emulated else ''}" for i in group)
    first, widths = group[0], [mma.n for mma in group]
    step = widths[-1] - widths[-2]
    start = next(i for i in range(len(widths)) if widths[i:] == list(range(widths[i], widths[-1] + 1, step)))
    return f"{first.m}xNx{first.k}, N = {', '.join(map(str, widths[: start + 2]))}, ..., {widths[-1]}"
