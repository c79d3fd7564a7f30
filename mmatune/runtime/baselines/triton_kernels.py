"""The Triton baseline's two kernels. Importing this module needs Triton.

`A_ROW` and `B_ROW` give the layouts. `PROMOTE_K` is how much of K the tensor cores may sum on their own
for fp8, and None for other types.
"""

# Triton is optional, and these bodies are its language rather than Python.
# mypy: ignore-errors

import triton
import triton.language as tl


@triton.jit
def _corner(tile: tl.tensor, m: tl.tensor, n: tl.tensor, BM: tl.constexpr, BN: tl.constexpr) -> tl.tuple:
    """Tiles go down bands of 8 rows of tiles, so that a wave's operands stay in L2."""
    across = tl.cdiv(n, BN)
    top = tile // (8 * across) * 8
    height = tl.minimum(tl.cdiv(m, BM) - top, 8)
    place = tile - top * across
    return (top + place % height) * BM, place // height * BN


@triton.jit
def with_pointers(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, m: tl.tensor, n: tl.tensor, k: tl.tensor,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    A_ROW: tl.constexpr, B_ROW: tl.constexpr, PROMOTE_K: tl.constexpr,
) -> None:  # fmt: skip
    """One tile a CTA, with masked loads."""
    top, left = _corner(tl.program_id(0), m, n, BM, BN)
    rows, columns = top + tl.arange(0, BM)[:, None], left + tl.arange(0, BN)[None, :]
    ka, kb = tl.arange(0, BK)[None, :], tl.arange(0, BK)[:, None]
    a += rows * k + ka if A_ROW else ka * m + rows
    b += kb * n + columns if B_ROW else columns * k + kb
    total = tl.zeros((BM, BN), tl.float32)
    for step in range(tl.cdiv(k, BK)):
        x = tl.load(a, (rows < m) & (ka < k - step * BK), other=0.0)
        y = tl.load(b, (columns < n) & (kb < k - step * BK), other=0.0)
        total = tl.dot(x, y, total, max_num_imprecise_acc=PROMOTE_K)
        a += BK if A_ROW else BK * m
        b += BK * n if B_ROW else BK
    tl.store(c + rows * n + columns, total.to(c.dtype.element_ty), (rows < m) & (columns < n))


@triton.jit
def with_tma(
    a: tl.tensor_descriptor, b: tl.tensor_descriptor, c: tl.tensor_descriptor,
    m: tl.tensor, n: tl.tensor, k: tl.tensor,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    A_ROW: tl.constexpr, B_ROW: tl.constexpr, PROMOTE_K: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Flattening pipelines the loads from one tile into the next."""
    tiles = tl.cdiv(m, BM) * tl.cdiv(n, BN)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=PERSISTENT):
        top, left = _corner(tile, m, n, BM, BN)
        total = tl.zeros((BM, BN), tl.float32)
        for step in range(tl.cdiv(k, BK)):
            x = a.load([top, step * BK]) if A_ROW else a.load([step * BK, top]).T
            y = b.load([step * BK, left]) if B_ROW else b.load([left, step * BK]).T
            total = tl.dot(x, y, total, max_num_imprecise_acc=PROMOTE_K)
        c.store([top, left], total.to(c.dtype))
