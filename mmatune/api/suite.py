"""The shapes on which mmatune is compared with its peers."""

from mmatune.problem import Problem, parse_problem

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


def quick_suite() -> list[Problem]:
    """A dozen shapes: squares, skinny layers, a badly filled wave, a short K and a long one."""
    return [parse_problem(shape, dtype) for shape, dtype in _QUICK]
