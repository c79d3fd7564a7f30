"""Tensor-core instructions on fragments that are dealt by the formulas of the PTX ISA, 9.7.14.5 and 9.7.15.5."""

import numpy as np
import pytest

from mmatune.isa.instructions import instructions
from mmatune.isa.types import TYPES
from tests.verify.emulator.snippets import execute, words
from tests.verify.emulator.test_layouts import pack

# Where element i of a lane is, given its group g = lane / 4 and t = lane % 4. By bits and K: A's row and k,
# then B's k. B's column is always g.
PLACES = {
    (4, 32): (lambda g, t, i: (g + np.where(i >= 8, 8, 0), 8 * t + (i & 7)), lambda t, i: 8 * t + (i & 7)),
    (4, 64): (
        lambda g, t, i: (g + np.where(i % 16 >= 8, 8, 0), 8 * t + (i & 7) + np.where(i >= 16, 32, 0)),
        lambda t, i: 8 * t + (i & 7) + np.where(i >= 8, 32, 0),
    ),
    (8, 16): (lambda g, t, i: (g + np.where(i >= 4, 8, 0), 4 * t + (i & 3)), lambda t, i: 4 * t + i),
    (8, 32): (
        lambda g, t, i: (g + np.where(i % 8 >= 4, 8, 0), 4 * t + (i & 3) + np.where(i >= 8, 16, 0)),
        lambda t, i: 4 * t + (i & 3) + np.where(i >= 4, 16, 0),
    ),
    (16, 8): (lambda g, t, i: (g + np.where(i >= 2, 8, 0), 2 * t + (i & 1)), lambda t, i: 2 * t + i),
    (16, 16): (
        lambda g, t, i: (g + np.where(i % 4 >= 2, 8, 0), 2 * t + (i & 1) + np.where(i >= 4, 8, 0)),
        lambda t, i: 2 * t + (i & 1) + np.where(i >= 2, 8, 0),
    ),
    (32, 4): (lambda g, t, i: (g + 8 * i, t), lambda t, i: t + 0 * i),
    (32, 8): (lambda g, t, i: (g + 8 * (i % 2), t + np.where(i >= 2, 4, 0)), lambda t, i: t + 4 * i),
    (32, 16): (lambda g, t, i: (g + 8 * (i % 2), 2 * (i - i % 2) + t), lambda t, i: t + 4 * i),
}
WARP_WIDE = [row for row in instructions("sm_90a") if row.family == "mma" and (row.a, row.k) != ("f16", 4)]
WARPGROUP_WIDE = [row for row in instructions("sm_90a") if row.family == "wgmma" and row.n == 16]


def name(row):
    return f"m{row.m}n{row.n}k{row.k}.{row.acc}.{row.a}.{row.b}"


def matrices(row):
    rng = np.random.default_rng(0)
    shapes = {"a": (row.m, row.k), "b": (row.n, row.k), "acc": (row.m, row.n)}
    return [rng.integers(0 if getattr(row, t)[0] == "u" else -3, 4, shape) for t, shape in shapes.items()]


def lanes(threads, matrix):
    """g, t and i. A warpgroup's warps take 16 rows each."""
    thread, i = np.ogrid[:threads, : matrix.size // threads]
    return thread // 32 * 16 + thread % 32 // 4, thread % 4, i


def deal_sums(matrix, dtype, threads):
    g, t, i = lanes(threads, matrix)
    return pack(matrix[g + np.where(i % 4 >= 2, 8, 0), 2 * t + (i & 1) + i // 4 * 8], dtype)


def on_registers(held, text, size=4, shared=b""):
    """Each of `held` has a row of bytes for each thread, and fills one {} of the text. Returns the last again."""
    row = np.concatenate(held, axis=1)
    ends, kind = np.cumsum([0, *(part.shape[1] // size for part in held)]), f"b{8 * size}"
    vectors = ["{" + ", ".join(f"v{i}" for i in range(*ends[j : j + 2])) + "}" for j in range(len(held))]
    body = f".reg .{kind} v<{ends[-1]}>; mad.wide.u32 x0, t, {row.shape[1]}, data; add.u64 x0, x0, 512;"
    body += "".join(f"ld.global.{kind} v{i}, [x0+{i * size}];" for i in range(ends[-1]))
    body += text.format(*vectors)
    body += "".join(f"st.global.{kind} [x0+{i * size}], v{i};" for i in range(ends[-1]))
    got = words(body, shared.ljust(512, b"\0") + row.tobytes(), threads=len(row)).view(np.uint8)
    return got[512 : 512 + row.size].reshape(row.shape)[:, -held[-1].shape[1] :]


@pytest.mark.parametrize("row", WARP_WIDE, ids=name)
def test_mma(row):
    (a, b, c), (in_a, in_b) = matrices(row), PLACES[min(TYPES[row.a].bits, 32), row.k]
    g, t, i = lanes(32, b)
    held = [pack(a[in_a(*lanes(32, a))], row.a), pack(b[g, in_b(t, i)], row.b), deal_sums(c, row.acc, 32)]
    shape, types = name(row).split(".", 1)
    text = f"mma.sync.aligned.{shape}.row.col.{types}.{row.acc} {{2}}, {{0}}, {{1}}, {{2}};"
    got = on_registers(held, text, max(TYPES[row.a].size, 4))
    np.testing.assert_array_equal(got, deal_sums(c + a @ b.T, row.acc, 32))


@pytest.mark.parametrize("row", WARPGROUP_WIDE, ids=name)
def test_wgmma_with_a_in_registers(row):
    (a, b, c), bits = matrices(row), TYPES[row.a].bits
    held = [pack(a[PLACES[bits, row.k][0](*lanes(128, a))], row.a), deal_sums(c, row.acc, 128)]
    cores = pack(b, row.b).reshape(2, 8, 2, 16).swapaxes(1, 2)  # of 8 rows by 16 bytes, along K and then N
    rest = "" if row.acc == "s32" else ", 1, 1, 0" if bits == 16 else ", 1, 1"
    text = f"""ld.global.u32 r0, [mine]; st.shared.u32 [slot], r0; fence.proxy.async; bar.sync 0;
        wgmma.fence.sync.aligned; wgmma.mma_async.sync.aligned.{name(row)} {{1}}, {{0}}, tile, 1{rest};
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"""
    got = on_registers(held, text, shared=cores.tobytes())
    np.testing.assert_array_equal(got, deal_sums(c + a @ b.T, row.acc, 128))


ONES = "mov.b32 r0, 0x01010101; mov.b32 r1, 0; mov.b32 r2, 0; mov.b32 r3, 0; mov.b32 r4, 0; mov.b32 r5, 0;"
ADD_16 = (
    "mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {{r{0}, r{1}}}, {{r0}}, {{r0}}, {{r{2}, r{3}}};".format
)


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (ADD_16(1, 2, 5, 5) + ADD_16(3, 4, 5, 5), 16 + 16),
        (ADD_16(1, 2, 5, 5) + ADD_16(3, 4, 1, 2), 16 + 32),
        (ADD_16(1, 2, 3, 4) + ADD_16(3, 4, 3, 4), 16 + 16),
        ("bra second;" + ADD_16(1, 2, 5, 5) + "second:" + ADD_16(3, 4, 5, 5), 16),
        (ADD_16(1, 2, 5, 5) + "@!low " + ADD_16(3, 4, 5, 5), 16),
    ],
    ids=["independent", "chained", "overwritten later", "jumped into", "guarded"],
)
def test_a_run_of_products_is_as_if_done_one_by_one(run, expected):
    got = words(f"{ONES} {run} add.s32 r1, r1, r3; st.global.u32 [mine], r1;")
    assert (got[:128] == expected).all()


def test_a_strict_run_fails_a_kernel_that_converts_between_wmma_fragments():
    values = np.arange(256, dtype=np.float32)
    singles, pairs = ", ".join(f"r{i}" for i in range(8)), ", ".join(f"r{i}" for i in range(8, 12))
    body = f"wmma.load.c.sync.aligned.row.m16n16k16.global.f32 {{{singles}}}, [data];"
    body += "".join(f"cvt.rn.f16x2.f32 r{8 + i}, r{2 * i + 1}, r{2 * i};" for i in range(4))
    body += f"wmma.store.d.sync.aligned.row.m16n16k16.global.f16 [data], {{{pairs}}};"
    lenient, strict = (execute(body, values.tobytes(), threads=32, strict=s)[1] for s in (False, True))
    assert (lenient.view(np.float16)[:256] == values).all()
    assert (strict.view(np.float16)[:256] != values).all()
