"""What every producer's spelling is read into."""

from dataclasses import dataclass
from typing import Literal

from mmatune.problem import SCALE_BLOCK

Syntax = Literal["transformers", "compressed-tensors", "modelopt"]

SCALE_BLOCKS = (SCALE_BLOCK, SCALE_BLOCK)
METHODS_READ = "only fp8 weights with fp8 activations are read"


@dataclass(frozen=True)
class Scheme:
    """How some layers are quantised. `block` is the N by K weights that share a scale, with 1 for no grouping.

    `refusal` says why no problem expresses it. If it has a `dtype` too, only its scales are at fault.
    """

    dtype: str | None = None
    scales: str | None = None
    block: tuple[int, int] = (1, 1)
    refusal: str = ""


def fp8(scales: str, dtype: str = "e4m3") -> Scheme:
    return Scheme(dtype, scales, SCALE_BLOCKS if scales == "block" else (1, 1))


def fp8_blocks(block: tuple[int, int], stated: str, dtype: str = "e4m3") -> Scheme:
    if block == SCALE_BLOCKS:
        return fp8("block", dtype)
    return Scheme(dtype, None, block, f"{stated}, and kernels take blocks of {SCALE_BLOCK}x{SCALE_BLOCK}")


@dataclass(frozen=True)
class ModuleList:
    """Names and patterns of modules. `key` says where the list is."""

    key: str
    entries: tuple[str, ...]
    syntax: Syntax


@dataclass(frozen=True)
class Group:
    """With no `targets` it is for every linear layer that no other group names."""

    scheme: Scheme
    targets: ModuleList | None = None


@dataclass(frozen=True)
class Quantisation:
    """A router is never quantised, and the head only with `covers_head`."""

    groups: tuple[Group, ...]
    exempt: tuple[ModuleList, ...] = ()
    covers_head: bool = False
