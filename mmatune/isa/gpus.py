"""Cards, as their data sheets describe them. This is the one table of them."""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from mmatune.errors import InputError
from mmatune.isa.instructions import ARCHS, arch_version, card_arch
from mmatune.isa.types import E2M1, FOUR_BIT, FP8

REGISTERS_PER_SM = 65536
MAX_REGISTERS = 255
MAX_THREADS = 1024
MAX_CLUSTER = 8  # the portable limit
SMEM_RESERVED = 1024  # by the system, for each CTA
_MIB, _GIB = 2**20, 2**30

_SMEM_PER_BLOCK = {"sm_80": 166_912, "sm_90a": 232_448, "sm_100a": 232_448, "sm_103a": 232_448}
_SMALL_SMEM_PER_BLOCK = 101_376
# These cards reach their peaks only with tcgen05. What mma.sync gets of them is an estimate.
_SYNC_SHARE = {"sm_100a": 0.5, "sm_103a": 0.5}


class Peaks(NamedTuple):
    """Dense rates in 10^12 operations a second, with f32 sums for floats. tf32 has half of `half`.

    A card with no 4-bit instruction multiplies such integers as 8-bit ones. `f16_sums` is how many times
    faster f16 and fp8 are with f16 sums. Block-scaled fp8 has that rate too, and `fp4` is block-scaled.
    """

    half: float
    fp8: float
    int8: float
    int4: float
    f64: float
    f16_sums: int = 1
    fp4: float = 0


class Residency(NamedTuple):
    """The driver's answer: how many `clusters` of `size` CTAs fit at once, with `ctas_per_sm` to an SM."""

    size: int
    ctas_per_sm: int
    clusters: int


@dataclass(frozen=True)
class Gpu:
    """`flops_per_clock` is one SM's dense rate for 16-bit inputs and f32 sums. `peaks` are at `clock_mhz`.

    `estimated_from` names the card from which the peaks were scaled, if this one is not in the table.
    """

    name: str
    arch: str
    sm_count: int
    smem_per_block: int
    l2_bytes: int
    memory_bytes: int
    dram_bytes_per_s: float
    clock_mhz: float
    flops_per_clock: int
    peaks: Peaks
    estimated_from: str | None = None
    residency: tuple[Residency, ...] = ()

    def __hash__(self) -> int:
        """Cheap, since a card is in the key of many caches."""
        return hash((self.name, self.sm_count))

    @property
    def threads_per_sm(self) -> int:
        return 2048 if self.arch in ("sm_80", "sm_90a", "sm_100a", "sm_103a") else 1536

    def resident_clusters(self, size: int, ctas_per_sm: int = 1) -> int:
        """A cluster cannot span GPCs, whose sizes vary from chip to chip, so only the driver knows.

        Without its answer, clusters of over 2 count on ten SMs in eleven, taken to lie in GPCs of 16.
        """
        if size > 1:
            for known in self.residency:
                if (known.size, known.ctas_per_sm) == (size, ctas_per_sm):
                    return known.clusters
        if size <= 2:
            return self.sm_count * ctas_per_sm // size
        gpcs, rest = divmod(self.sm_count * 10 // 11, 16)
        return (gpcs * (16 // size) + rest // size) * ctas_per_sm

    def peak_for(self, a: str, acc: str, *, scaled: bool = False) -> float:
        """The card's dense flop/s for inputs of type `a` that are summed in `acc`, block-`scaled` or not.

        On sm_120a plain fp8 has the scaled rate too, with scales of 1.
        """
        if scaled or (self.arch == "sm_120a" and a in FP8):
            return 1e12 * (self.peaks.fp4 if a == E2M1.name else self.peaks.fp8 * self.peaks.f16_sums)
        return self._unscaled_peak(a, acc)

    def _unscaled_peak(self, a: str, acc: str) -> float:
        peaks = self.peaks
        rates = {"f16": peaks.half, "bf16": peaks.half, "tf32": peaks.half / 2, "f64": peaks.f64}
        rate = (
            peaks.fp8 if a in (*FP8, E2M1.name) else peaks.int4 if a in FOUR_BIT else rates.get(a, peaks.int8)
        )
        return 1e12 * rate * (peaks.f16_sums if acc == "f16" else 1)

    def rate_for(self, a: str, acc: str) -> float:
        """One SM's dense flops in a clock, with wgmma or an unscaled mma.sync."""
        peak = _SYNC_SHARE.get(self.arch, 1) * self._unscaled_peak(a, acc)
        return peak / (self.sm_count * self.clock_mhz * 1e6)


def _card(
    name: str, arch: str, sms: int, flops_per_clock: int, l2_mib: float, gib: int, gb_per_s: int, peaks: Peaks
) -> Gpu:
    clock_mhz = round(peaks.half * 1e6 / (sms * flops_per_clock))
    smem = _SMEM_PER_BLOCK.get(arch, _SMALL_SMEM_PER_BLOCK)
    return Gpu(
        name, arch, sms, smem, int(l2_mib * _MIB), gib * _GIB, gb_per_s * 1e9, clock_mhz, flops_per_clock, peaks
    )  # fmt: skip


_H100, _A100 = Peaks(989.4, 1979, 1979, 1979, 66.9), Peaks(311.9, 0, 624, 1248, 19.5)
# fmt: off
GPUS = {
    gpu.name: gpu
    for gpu in (
        # The SMs, one's flops in a clock, L2 in MiB, memory in GiB and its GB/s
        _card("h100",      "sm_90a", 132, 4096,    50,  80, 3350, _H100),
        _card("h100_pcie", "sm_90a", 114, 4096,    50,  80, 2039, Peaks(756, 1513, 1513, 1513, 51)),
        _card("h100_nvl",  "sm_90a", 132, 4096,    50,  93, 3900, Peaks(835.5, 1670.5, 1670.5, 1670.5, 60)),
        _card("h200",      "sm_90a", 132, 4096,    60, 140, 4800, _H100),
        _card("h800",      "sm_90a", 132, 4096,    50,  80, 3350, _H100._replace(f64=1)),
        _card("h20",       "sm_90a",  78, 1024,    60,  95, 4022, Peaks(148, 296, 296, 296, 1)),
        _card("gh200",     "sm_90a", 132, 4096,    60,  95, 4000, _H100),
        _card("a100",      "sm_80",  108, 2048,    40,  80, 2039, _A100),
        _card("a100_40gb", "sm_80",  108, 2048,    40,  40, 1555, _A100),
        _card("a100_pcie", "sm_80",  108, 2048,    40,  80, 1935, _A100),
        _card("a10",       "sm_86",   72, 1024,     6,  22,  600, Peaks(125, 0, 250, 500, 0.49)),
        _card("l4",        "sm_89",   58, 1024,    48,  22,  300, Peaks(121, 242, 242, 484, 0.47)),
        _card("l40",       "sm_89",  142,  512,    96,  48,  864, Peaks(181.05, 362, 362, 724, 1.41)),
        _card("l40s",      "sm_89",  142, 1024,    96,  48,  864, Peaks(362.05, 733, 733, 733, 1.41)),
        _card("rtx4090",   "sm_89",  128,  512,    72,  24, 1008, Peaks(165.2, 330.3, 660.6, 1321.2, 1.29, 2)),
        _card("b200",      "sm_100a", 148, 8192, 126.5, 179, 7672, Peaks(2250, 4500, 4500, 4500, 37, fp4=9000)),
        _card("b300",      "sm_103a", 148, 8192, 126.5, 268, 7672, Peaks(2250, 4500, 153.5, 153.5, 1.2, fp4=13500)),
        _card("rtx5090",   "sm_120a", 170,  512,    96,  32, 1792, Peaks(210, 419, 838, 838, 1.64, 2, fp4=1676)),
        _card("rtxpro6000", "sm_120a", 188, 1024,  128,  96, 1792, Peaks(504, 1008, 1008, 1008, 1.97, fp4=2015)),
    )
}
# fmt: on

_FORMS = ("pcie", "nvl", "server", "maxq")  # which have peaks of their own
_OTHER_CHIPS = {"laptop", "mobile", "d"}  # words that make a known name another card's
_PLAIN = re.compile(r"nvidia|geforce|sxm[0-9]?|(80|96)gb|[^a-z0-9]")  # what tells no cards of the table apart
_RELATIVES = {"sm_80": "a100", "sm_90a": "h100", "sm_100a": "b200", "sm_103a": "b300"}


def find_gpu(name: str) -> Gpu | None:
    """The card that a user means by `h100_pcie`, `H100-SXM` or `RTX 4090`."""
    plain = _PLAIN.sub("", name.lower())
    return next((gpu for gpu in GPUS.values() if gpu.name.replace("_", "") == plain), None)


def parse_gpu(name: str) -> Gpu:
    if gpu := find_gpu(name):
        return gpu
    chip = find_gpu(name.strip().lower().removeprefix("g"))  # a GB200 has B200s, at other clocks
    hint = f"the nearest is {chip.name}, and " if chip else ""
    raise InputError(f"unknown GPU {name!r}; {hint}the GPUs are {', '.join(GPUS)}")


def gpu_like(arch: str) -> Gpu:
    """Some card of an architecture, for what does not depend on which."""
    relative = GPUS["a100" if arch == "sm_87" else "l40s"]
    like = next((gpu for gpu in GPUS.values() if gpu.arch in (arch, f"{arch}a")), relative)
    return replace(like, arch=arch)


def is_kind_of(name: str, wanted: str) -> bool:
    """`h100` stands for every form of that card."""
    return wanted in (name, name.partition("_")[0])


def relative_of(driver_name: str, arch: str) -> tuple[Gpu, str]:
    """The card of the table that is most like one which a driver names, and our name for that one."""
    words = re.findall("[a-z0-9]+", driver_name.lower())
    names = (
        set()
        if _OTHER_CHIPS.intersection(words)
        else {"".join(words[at : at + count]) for at in range(len(words)) for count in (1, 2, 3)}
    )
    named = [gpu for gpu in GPUS.values() if gpu.arch == arch and names.issuperset(gpu.name.split("_"))]
    if not named:
        geforce, other = ("rtx5090", "rtxpro6000") if arch_version(arch) >= 120 else ("rtx4090", "l40s")
        return GPUS[_RELATIVES.get(arch, geforce if "geforce" in words else other)], "".join(words)
    like = next((gpu for gpu in named if "_" in gpu.name), named[0])
    form = [each for each in _FORMS if each in names and "_" not in like.name]
    return like, "_".join([like.name, *form])


def recognise(driver_name: str, arch: str, sm_count: int, top_clock_mhz: float) -> Gpu:
    """The card that a driver describes. One that is not in the table gets its nearest relative's SMs.

    That includes a part of a card, and a form such as the H200 NVL, which has a known card's name.
    """
    like, name = relative_of(driver_name, arch)
    if name == like.name and like.sm_count == sm_count:
        return like
    scale = sm_count * top_clock_mhz / (like.sm_count * like.clock_mhz)
    rates = {field: scale * rate for field, rate in like.peaks._asdict().items() if field != "f16_sums"}
    return replace(
        like,
        name=name,
        arch=arch,
        sm_count=sm_count,
        clock_mhz=top_clock_mhz,
        peaks=like.peaks._replace(**rates),
        estimated_from=like.name,
    )


def parse_arch(text: str) -> str:
    """From the user's name for it, or for a card."""
    name = text.strip().lower()
    if gpu := find_gpu(name):
        return gpu.arch
    if not re.fullmatch(r"sm_[0-9]{2,3}[af]?", name) or arch_version(name) < arch_version(ARCHS[0]):
        raise InputError(
            f"unknown architecture {text!r}; use {', '.join(ARCHS)}, another from {ARCHS[0]} on, "
            f"or a card: {', '.join(GPUS)}"
        )
    return card_arch(name.removeprefix("sm_"))
