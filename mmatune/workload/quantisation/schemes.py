"""What every producer's spelling is read into."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from mmatune.problem import SCALE_BLOCK, SCALE_FORMATS, parse_input_type
from mmatune.problem.weights import LEAST_GROUP, MOST_GROUP, WEIGHTS, is_group_size

Syntax = Literal["transformers", "compressed-tensors", "modelopt"]

SCALE_BLOCKS = (SCALE_BLOCK, SCALE_BLOCK)
METHODS_READ = (
    "only fp8, int8, MXFP8, MXFP4 or NVFP4 products, and int4, int8, fp8, MXFP4 or NVFP4 weights "
    "under 16-bit activations, are read"
)


@dataclass(frozen=True)
class Scheme:
    """How some layers are quantised. `block` is the N by K weights that share a scale, with 1 for no grouping.

    It has a `dtype` if both operands are fp8, fp4 or s8, and `weights` if only B is quantised.
    `refusal` says why no problem expresses it. If it has a `dtype` too, only its scales are at fault.
    """

    dtype: str | None = None
    scales: str | None = None
    block: tuple[int, int] = (1, 1)
    refusal: str = ""
    weights: str | None = None
    zero_points: bool = False
    global_scale: bool = False
    note: str = field(default="", compare=False)  # how the product differs from the checkpoint's

    @property
    def group_size(self) -> int | None:
        return self.block[1] if self.block[1] > 1 else None

    def refused(self, why: str) -> "Scheme":
        return replace(self, refusal=why)

    @property
    def weights_alone(self) -> str | None:
        """The weights' format under 16-bit activations, if they can run so."""
        return f"{self.scales}fp4" if self.dtype == "e2m1" else self.weights

    def in_both_operands(self) -> "Scheme":
        """From that of fp4 weights, under activations of the same format."""
        if self.refusal or not self.weights:
            return self
        dtype, scales = parse_input_type(self.weights)
        return replace(self, dtype=dtype, scales=scales, weights=None)

    def widened(self, why: str = "") -> "Scheme":
        """With no block-scaled instruction, fp4 weights meet 16-bit activations."""
        if self.dtype != "e2m1":
            return self
        weights = self.weights_alone
        note = (
            f"{why}the checkpoint's activations are {weights} too; "
            "here they stay 16-bit, and only the weights are quantised"
        )
        return replace(self, dtype=None, scales=None, weights=weights, note=note)

    def in_activation_order(self, stated: str) -> "Scheme":
        return replace(
            self,
            note=f"{stated}: activation order scatters each group along K, so these kernels need the weights and "
            "A's columns sorted by g_idx, over all ranks where --tp cuts K",
        )

    def __str__(self) -> str:
        if not self.weights:
            return f"in {self.dtype} with {self.scales} scales"
        groups = f" in groups of {self.group_size}" if self.group_size else ""
        return f"with {self.weights} weights{groups}{' and zero points' * self.zero_points}"


def weight_only(
    weights: str, group: int | None = None, stated: str = "", zero_points: bool = False
) -> Scheme:
    """A `group` of -1 or None is the format's own, or else all of K. `stated` says where it was read."""
    fixed = WEIGHTS[weights].group_size
    size = fixed or 1 if group is None or group == -1 else group
    scheme = Scheme(
        block=(1, max(1, size)), weights=weights, zero_points=zero_points, global_scale=weights == "nvfp4"
    )
    if fixed and size != fixed:
        return scheme.refused(f"{stated}, and {weights} has a scale for each {fixed}")
    if group not in (None, -1) and not is_group_size(size):
        return scheme.refused(
            f"{stated}, and kernels take a power of two from {LEAST_GROUP} to {MOST_GROUP}, or -1"
        )
    return scheme


def both_narrow(scales: str, dtype: str = "e4m3") -> Scheme:
    if scales in SCALE_FORMATS:
        return Scheme(dtype, scales, (1, SCALE_FORMATS[scales].size))
    return Scheme(dtype, scales, SCALE_BLOCKS if scales == "block" else (1, 1))


def mxfp8(group: int | None, stated: str, dtype: str = "e4m3") -> Scheme:
    scheme = both_narrow("mx", dtype)
    if group in (None, scheme.group_size):
        return scheme
    return Scheme(refusal=f"{stated}, and mxfp8 has a scale for each {scheme.group_size}")


def fp8_blocks(block: tuple[int, int], stated: str, dtype: str = "e4m3") -> Scheme:
    if block == SCALE_BLOCKS:
        return both_narrow("block", dtype)
    return Scheme(dtype, None, block, f"{stated}, and kernels take blocks of {SCALE_BLOCK}x{SCALE_BLOCK}")


@dataclass(frozen=True)
class ModuleList:
    """Names and patterns of modules. `key` says where the list is."""

    key: str
    entries: tuple[str, ...]
    syntax: Syntax


@dataclass(frozen=True)
class Group:
    """With no `targets` it is for every linear layer that no other group names, or with `only_experts`, for those."""

    scheme: Scheme
    targets: ModuleList | None = None
    only_experts: bool = False


@dataclass(frozen=True)
class Quantisation:
    """A group with no targets has the head only with `covers_head`."""

    groups: tuple[Group, ...]
    exempt: tuple[ModuleList, ...] = ()
    covers_head: bool = False


def with_overrides(
    usual: Scheme | None, named: Mapping[Scheme | None, ModuleList], *exempt: ModuleList
) -> Quantisation:
    """None stands for unquantised."""
    groups = (Group(scheme, targets) for scheme, targets in named.items() if scheme)
    return Quantisation(
        (*([Group(usual)] if usual else []), *groups), (*exempt, *([named[None]] if None in named else []))
    )
