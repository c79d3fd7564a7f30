"""A large problem's data as a small one's, repeated along M, N and the batch.

The result then repeats too, so every element of it has a reference that costs little to make. No period
divides a power of two, so an offset that wraps lands on other values. K is never repeated.
"""

from msgspec.structs import replace

from mmatune.isa.types import FOUR_BIT
from mmatune.problem import SCALE_BLOCK, Problem

# Of rows and columns. The first exceed every tile, so that no tile holds the same row twice.
_PERIODS = ((257, 263), (131, 137), (67, 71), (37, 41), (17, 19))
_PRODUCTS, _SCALE_BLOCKS = 3, 3
_MOST_ELEMENTS = 2**23  # of A and B together


def pattern_of(problem: Problem) -> Problem:
    """Each tensor of the problem repeats the pattern's, which has no padding, along all of its stored axes."""
    batch = min(problem.batch, _PRODUCTS)
    fitting = (each for each in _PERIODS if batch * sum(each) * problem.k <= _MOST_ELEMENTS)
    m, n = next(fitting, _PERIODS[-1])
    if problem.a in FOUR_BIT:  # a period is whole bytes
        m, n = 2 * m, 2 * n
    if problem.scales == "block":
        n = _SCALE_BLOCKS * SCALE_BLOCK
    return replace(
        problem, m=min(m, problem.m), n=min(n, problem.n), batch=batch, lda=None, ldb=None, ldd=None
    )
