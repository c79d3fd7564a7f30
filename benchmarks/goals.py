"""Every count and figure by which the speed of our kernels and of the search is judged, beside its goal.

python -m benchmarks.goals
"""

import sys
from collections.abc import Iterator

from benchmarks import calibration, kernels, samplers, speed
from benchmarks.figures import Figure, show

_ON_A_CARD = {
    "over cuBLAS's default, on the suite": "1.10x",
    "over cuBLASLt's best": "1.00x",
    "over cuBLAS on the worst shape": "0.97x",
}


def figures() -> Iterator[Figure]:
    for benchmark in (kernels, speed, calibration, samplers):
        yield from benchmark.figures()
    for what, goal in _ON_A_CARD.items():
        yield Figure(f"speed {what}", f"not measured here; on a card, `mmatune bench` holds it to {goal}")


if __name__ == "__main__":
    sys.exit(show(figures()))
