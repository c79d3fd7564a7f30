"""mma.sync."""

from mmatune.verify.emulator.ops.layouts import fragment, quad_pair_fragment
from mmatune.verify.emulator.ops.tensor_core import (
    ELEMENT_BITS,
    Fragment,
    Multiplication,
    Product,
    run_length,
    take_shape,
)
from mmatune.verify.emulator.ptx.decoder import Decoder, full_warps, handles
from mmatune.verify.emulator.ptx.program import Step

# M and K for each width of operand. N is always 8.
_SHAPES = {
    1: ((8, 128), (16, 128), (16, 256)),
    4: ((8, 32), (16, 32), (16, 64)),
    8: ((8, 16), (16, 16), (16, 32)),
    16: ((8, 4), (16, 8), (16, 16)),
    32: ((16, 4), (16, 8)),
    64: ((8, 4), (16, 4), (16, 8), (16, 16)),
}


@handles("mma")
def multiply(d: Decoder) -> Step:
    if d.option("sp", "sp::ordered_metadata"):
        raise d.error("the emulator has no sparse instructions")
    d.aligned(full_warps)
    (m, n, k), a_layout, b_layout = take_shape(d), d.choice("row", "col"), d.choice("row", "col")
    out, a, b, acc = (d.choice(*ELEMENT_BITS) for _ in range(4))
    quad_pairs = (m, k, a) == (8, 4, "f16")
    if n != 8 or (m, k) not in _SHAPES[ELEMENT_BITS[a]] or (m == 8 and a in ("bf16", "e4m3", "e5m2")):
        raise d.error(f"there is no such shape for .{a}")
    if not quad_pairs and (a_layout, b_layout) != ("row", "col"):
        raise d.error("this shape needs .row.col")
    if out != acc and {out, acc} != {"f16", "f32"}:
        raise d.error(f"C cannot be .{acc} where D is .{out}")
    product = Product(d, "mma", k, a, b, out if out == acc else "f32")
    if quad_pairs:
        kinds = (out, "k" if a_layout == "row" else "mn", "k" if b_layout == "col" else "mn", acc)
        layouts = [quad_pair_fragment(kind) for kind in kinds]
    else:
        sums = fragment(m, n, 2)
        layouts = [sums, fragment(m, k, run_length(a)), fragment(n, k, run_length(b)), sums]
    shapes = ((m, n), (m, k), (n, k), (m, n))
    return Multiplication.decoded(d, product, *map(Fragment, (out, a, b, acc), shapes, layouts))
