"""Libraries' measured GEMM times, and the problems that a calibration takes from them.

The times are NVIDIA's, from ai-dynamo/aiconfigurator (Apache-2.0), and DeepSeek's, from DeepGEMM's README (MIT).
They are read from ../shared/library-times.
"""

import csv
import gzip
import random
import zlib
from collections import defaultdict
from functools import cache
from math import inf
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmatune.config import parse_pins
from mmatune.isa.gpus import Gpu, parse_gpu
from mmatune.isa.types import Floats
from mmatune.problem import Problem, parse_problem
from mmatune.search.model import describe
from mmatune.search.model.work import Work
from mmatune.search.space import Space

FOLDER = Path(__file__).resolve().parents[2] / "shared" / "library-times"
CARDS = ("h100", "h200", "a100", "l40s", "b200")
BANDS = ((1, 113), (128, 257), (512, 2049), (2560, 32768))  # of M
CUBLAS = "torch_linear"

# The collectors never flush L2. Their graphs go through this many inputs and weights, which is six unless listed.
_OPERAND_SETS = {"trtllm_linear": (1, 5)}
_OUTPUTS = 2  # PyTorch's allocator uses an output's memory again at once
_EDGE_SHARPNESS = 6
# What sgl_kernel's fp8_scaled_mm runs on sm_100, up to each M. Its third is a pair of 128 rows, which we lack, so
# two CTAs with its tile stand for it.
_SGL_KERNELS = {
    16: "instr=64x64x32 tile=64x64x128 cluster=1x4",
    64: "instr=64x64x32 tile=64x64x128 cluster=1x1",
    256: "instr=64x128x32 tile=64x128x128 cluster=2x1",
    inf: "instr=256x128x32 tile=128x128x64 cluster=2x2",
}


class Shape(NamedTuple):
    m: int
    n: int
    k: int

    @property
    def held_out(self) -> bool:
        """86 of the 395 (n, k). Most m come in pairs, so a split by m would leak."""
        return zlib.crc32(f"{self.n}x{self.k}".encode()) % 3 == 0

    def problem(self, dtype: str = "bf16", **options: object) -> Problem:
        return parse_problem(f"{self.m}x{self.n}x{self.k}", dtype, **options)


Times = dict[Shape, dict[str, float]]  # microseconds, by library


@cache
def _table() -> dict[tuple[str, str], Times]:
    table: dict[tuple[str, str], Times] = defaultdict(dict)
    with gzip.open(FOLDER / "library_gemm.csv.gz", "rt", newline="") as file:
        for row in csv.DictReader(file):
            shape = Shape(int(row["m"]), int(row["n"]), int(row["k"]))
            table[row["gpu"], row["dtype"]].setdefault(shape, {})[row["library"]] = float(row["time_us"])
    return {(parse_gpu(gpu).name, dtype): times for (gpu, dtype), times in table.items()}


def read_times(card: str, dtype: str = "bf16") -> Times:
    """Empty for a type that the card was not timed in."""
    return _table().get((card, dtype), {})


def read_deepgemm() -> dict[Shape, float]:
    """The latest time of each dense product on an H800: block-scaled fp8, the kernel alone."""
    with (FOLDER / "deepgemm_h800.csv").open(newline="") as file:
        rows = sorted(csv.DictReader(file), key=lambda row: row["date"])
    return {
        Shape(int(row["m"]), int(row["n"]), int(row["k"])): float(row["time_us"])
        for row in rows
        if row["layout"] == "dense"
    }


def read_deepgemm_groups() -> dict[tuple[int, Shape], float]:
    """The same for each grouped product, by its number of groups and the shape of one."""
    with (FOLDER / "deepgemm_h800.csv").open(newline="") as file:
        rows = sorted(csv.DictReader(file), key=lambda row: row["date"])
    return {
        (int(row["groups"]), Shape(int(row["m"]), int(row["n"]), int(row["k"]))): float(row["time_us"])
        for row in rows
        if row["layout"] != "dense"
    }


class ExpertLayer(NamedTuple):
    hidden: int
    inter: int
    experts: int
    topk: int
    tokens: int


def read_expert_layers(card: str, dtype: str) -> dict[ExpertLayer, float]:
    """vLLM's whole layer, from the router's logits to the weighted sum, on one card under a balanced routing."""
    with gzip.open(FOLDER / "library_moe.csv.gz", "rt", newline="") as file:
        return {
            ExpertLayer(*(int(row[name]) for name in ExpertLayer._fields)): float(row["time_us"])
            for row in csv.DictReader(file)
            if (row["dtype"], row["tp"], row["routing"]) == (dtype, "1", "balanced")
            and parse_gpu(row["gpu"]).name == card
        }


def sample(times: Times, *, held_out: bool, draws: int) -> list[Shape]:
    """For every (n, k) on one side of the split, `draws` values of m, from each band in turn. No time is read."""
    rows: dict[tuple[int, int], list[Shape]] = defaultdict(list)
    for shape in sorted(times):
        if shape.held_out == held_out:
            rows[shape.n, shape.k].append(shape)
    drawn = []
    for index, ((n, k), shapes) in enumerate(sorted(rows.items())):
        rng = random.Random(f"{n}x{k}")
        for draw in range(draws):
            low, high = BANDS[(index + draw) % len(BANDS)]
            drawn.append(rng.choice([shape for shape in shapes if low <= shape.m <= high]))
    return list(dict.fromkeys(drawn))


def reference_us(times: Times, shape: Shape, library: str) -> float:
    """The library's least time at this m or any larger one, since a larger product holds the smaller."""
    return min(
        collected.get(library, inf)
        for other, collected in times.items()
        if other.n == shape.n and other.k == shape.k and other.m >= shape.m
    )


def pair_ratios(times: Times) -> Floats:
    """cuBLAS's held-out times at each m over those at m + 1, where one more row needs no more tiles of 64."""
    return np.array(
        [
            collected[CUBLAS] / times[pair][CUBLAS]
            for shape, collected in times.items()
            if shape.held_out
            and shape.m > 32
            and shape.m % 64
            and (pair := shape._replace(m=shape.m + 1)) in times
        ]
    )


def sgl_work(problem: Problem, gpu: Gpu) -> Work:
    """On a B200 that library chooses among four kernels by M alone, and none of them splits K."""
    kernel = next(each for most, each in _SGL_KERNELS.items() if problem.m <= most)
    space = Space(problem, gpu, parse_pins([kernel, "family=tcgen05 swap=no split_k=1"]))
    return describe(space.plan(next(space.walk())))


def as_collected(work: Work, problem: Problem, gpu: Gpu, library: str) -> Work:
    """With what the library's collector leaves in L2 from one launch to the next."""
    a, b, c = (problem.tensor(name).nbytes for name in "abc")
    inputs, weights = _OPERAND_SETS.get(library, (6, 6))
    room = gpu.l2_bytes if gpu.arch == "sm_89" else gpu.l2_bytes / 2  # the others' L2 is two mirrored halves

    def kept(between_uses: float) -> float:
        return 1 / (1 + (between_uses / room) ** _EDGE_SHARPNESS)

    warm_a = kept(inputs * (a + b) + _OUTPUTS * c)
    warm_b = kept(inputs * a + weights * b + _OUTPUTS * c)
    # A B200 writes an output at DRAM's speed whether or not L2 could hold it: its times have no step at L2's size.
    warm_c = 0.0 if gpu.arch == "sm_100a" else kept(_OUTPUTS * (a + b + c))
    return work._replace(warm_inputs=(warm_a * a + warm_b * b) / (a + b), warm_output=warm_c)
