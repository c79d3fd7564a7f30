"""The shapes on which mmatune is compared with its peers."""

from mmatune.problem import Problem, parse_problem

TYPES = ("bf16", "e4m3")

_TOKENS = (1, 16, 128, 1024, 4096)
# The hidden width, the feed-forward width, and that of the keys and values together.
_MODELS = {"8B": (4096, 14336, 2048), "70B": (8192, 28672, 2048)}

_QUICK = (
    ("4096x4096x4096", "bf16"),
    ("4096x4096x7168", "e4m3"),
    ("16x4096x4096", "bf16"),
    ("1024x1024x1024", "bf16"),
    ("128x28672x4096", "bf16"),
    ("2304x2304x4096", "bf16"),
    ("8192x8192x256", "bf16"),
    ("256x256x16384", "bf16"),
    ("1x8192x28672", "bf16"),
    ("128x10240x8192", "e4m3"),
    ("1024x4096x14336", "e4m3"),
    ("8192x8192x8192", "bf16"),
)


def purposes() -> dict[str, str]:
    """Every shape of the standard suite, with what it stands for."""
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
    pairs = _QUICK if quick else [(shape, each) for each in TYPES for shape in purposes()]
    return list(dict.fromkeys((shape, own if dtype is None else dtype) for shape, own in pairs))


def quick_suite() -> list[Problem]:
    """A dozen shapes: squares, skinny layers, a badly filled wave, a short K and a long one."""
    return [parse_problem(shape, dtype) for shape, dtype in _QUICK]
