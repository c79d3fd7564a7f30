"""The shapes on which mmatune is compared with its peers."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from mmatune.bench.published import deepgemm_times_us
from mmatune.isa.gpus import Gpu
from mmatune.problem import Problem, parse_problem
from mmatune.verify.rules import able_families

TYPES = ("bf16", "e4m3")

_TOKENS = (1, 16, 128, 192, 256, 512, 1024, 4096)
# The hidden width, the feed-forward width, and that of the keys and values together.
_MODELS = {"8B": (4096, 14336, 2048), "70B": (8192, 28672, 2048)}

_QUICK = (
    ("4096x4096x4096", "bf16"),
    ("4096x4096x7168", "e4m3"),
    ("16x4096x4096", "bf16"),
    ("1024x1024x1024", "bf16"),
    ("256x6144x4096", "bf16"),
    ("2304x2304x4096", "bf16"),
    ("8192x8192x256", "bf16"),
    ("256x256x16384", "bf16"),
    ("1x8192x28672", "bf16"),
    ("128x10240x8192", "e4m3"),
    ("1024x4096x14336", "e4m3"),
    ("8192x8192x8192", "bf16"),
)


# Decode sizes, and prefill sizes that are not all whole tiles, as a server's are not.
_SAMPLE = (1, 16, 56, 128, 264, 500, 1024, 1900, 4096, 7000)


class Case(NamedTuple):
    problem: Problem
    batch_invariant: bool = False


def sample_of(problem: Problem) -> list[int]:
    """The M at which it is timed."""
    return sorted({problem.ms[0], *(m for m in _SAMPLE if m in problem.ms), problem.m})


def serving() -> list[Case]:
    """An 8B model's layers over a range: as they are, with gate and up fused, and batch-invariant."""
    hidden, wide, keys_and_values = _MODELS["8B"]
    sides = (hidden + keys_and_values, hidden), (hidden, hidden), (hidden, wide)
    layers = [parse_problem(f"1..8192x{n}x{k}") for n, k in sides]
    gate_up = parse_problem(f"1..4096x{2 * wide}x{hidden}", activation="swiglu")
    return [*map(Case, layers), Case(gate_up), *(Case(layer, True) for layer in layers)]


_INT4: dict[str, Any] = {"weights": "int4", "group_size": 128}
_OTHER_WEIGHTS: tuple[dict[str, Any], ...] = (
    {"dtype": "f16", "zero_points": True, **_INT4},
    {"weights": "s8"},
    {"weights": "e4m3"},
    {"weights": "mxfp4"},
    {"weights": "nvfp4", "global_scale": True},
)


def quantised() -> list[Case]:
    """A 70B model's layers in int4, at decode sizes and in prefill, and its down projection in the other formats."""
    hidden, wide, keys_and_values = _MODELS["70B"]
    sides = (hidden, wide), (hidden + keys_and_values, hidden), (hidden, hidden), (2 * wide, hidden)
    int4 = [parse_problem(f"{m}x{n}x{k}", **_INT4) for n, k in sides for m in (1, 16, 32, 4096)]
    others = [parse_problem(f"{m}x{hidden}x{wide}", **each) for each in _OTHER_WEIGHTS for m in (16, 4096)]
    return list(map(Case, int4 + others))


# The experts on one card, how many of them a token meets, the hidden width and an expert's.
_MIXTURES = {"Qwen3-30B-A3B": (128, 8, 2048, 768), "Mixtral-8x7B": (8, 2, 4096, 14336)}


def grouped() -> list[Case]:
    """Experts' products in bf16, DeepGEMM's published shapes, and then expert layers with all that they fuse."""
    plain = [
        parse_problem(f"{tokens * top_k}x{n}x{k}", groups=groups, routing=routing)
        for groups, top_k, hidden, wide in _MIXTURES.values()
        for n, k in ((2 * wide, hidden), (hidden, wide))
        for tokens, routing in ((32, "balanced"), (4096, "balanced"), (4096, "skewed"))
    ]
    qwen: dict[str, Any] = {"groups": 128, "routing": "skewed"}
    gpt_oss: dict[str, Any] = {"groups": 32, "routing": "skewed", "weights": "mxfp4", "bias": True}
    layers = [
        parse_problem("4096x1536x2048", **qwen, gather=8, activation="swiglu"),
        parse_problem("4096x2048x768", **qwen, routing_weights=True),
        parse_problem("4096x1536x2048", "e4m3", **qwen, scales="row"),
        parse_problem("128x5760x2880", **gpt_oss, gather=4, activation="swiglu_oai"),
        parse_problem("128x2880x2880", **gpt_oss, routing_weights=True),
    ]
    return list(map(Case, [*plain, *deepgemm_times_us(), *layers]))


_UNALIGNED = {"4096x4096x1001": "unaligned K", "4096x50257x768": "unaligned N"}


def purposes() -> dict[str, str]:
    """Every shape of the standard suite, with what it stands for."""
    return _plain_shapes() | _UNALIGNED


def _plain_shapes() -> dict[str, str]:
    shapes = {f"{side}x{side}x{side}": "square" for side in (512, 1024, 2048, 4096, 8192)}
    for model, (hidden, wide, keys_and_values) in _MODELS.items():
        layers = {
            "QKV projection": (hidden + keys_and_values, hidden),
            "attention output": (hidden, hidden),
            "gate and up": (2 * wide, hidden),
            "down": (hidden, wide),
        }
        for layer, (n, k) in layers.items():
            for m in _TOKENS:
                shapes.setdefault(f"{m}x{n}x{k}", f"{model} model, {layer}")
    # 162, 144 and 544 tiles of 128x256: each a little over a whole number of waves on 132 SMs.
    shapes |= dict.fromkeys(("2304x2304x4096", "1536x3072x4096", "4352x4096x4096"), "badly filled wave")
    return shapes | {
        "8192x8192x256": "short K",
        "4096x4096x7168": "long K",
        "256x256x16384": "long K, small output",
    }


def cases(*, quick: bool = False, dtype: str | None = None) -> list[tuple[str, str]]:
    """Pairs of shape and type. `dtype` replaces the suite's own types."""
    pairs = _QUICK if quick else [(shape, each) for each in TYPES for shape in _plain_shapes()]
    return list(dict.fromkeys((shape, own if dtype is None else dtype) for shape, own in pairs))


def variety() -> list[Problem]:
    """The cases that have types, layouts or options of their own. They follow the others in the whole suite."""
    square = "4096x4096x4096"
    return [
        *map(parse_problem, _UNALIGNED),
        parse_problem(square, "e4m3", b_layout="row"),
        parse_problem("4096x4096x7168", "e4m3", scales="block"),
        *(parse_problem(square, dtype) for dtype in ("s8", "tf32", "f64")),
        parse_problem("512x512x128", batch=64),
        parse_problem(square, bias=True, relu=True),
    ]


def microscaled() -> list[Problem]:
    """The block-scaled types that cuBLAS has, in a square and in decoding. They end the whole suite."""
    shapes = "4096x4096x4096", "16x8192x28672"
    return [parse_problem(shape, dtype) for shape in shapes for dtype in ("nvfp4", "mxfp8")]


def within_reach(problems: Iterable[Problem], gpu: Gpu) -> list[Problem]:
    """Those whose types the card has. Ampere has no fp8, and only Blackwell has mx and nv scales."""
    return [problem for problem in problems if able_families(problem, gpu.arch)]


def quick_suite() -> list[Problem]:
    """A dozen shapes: squares, layers with few tokens, a badly filled wave, a short K and a long one."""
    return [parse_problem(shape, dtype) for shape, dtype in _QUICK]
