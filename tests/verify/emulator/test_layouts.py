"""The emulator's layouts against the `tensor-layouts` package, whose atoms follow CuTe."""

import re
from dataclasses import replace

import numpy as np
import pytest
from tensor_layouts import Swizzle, atoms_nv

from mmatune.isa.types import TYPES
from mmatune.verify.emulator.ops.layouts import fragment, swizzle
from tests.verify.emulator.snippets import words

WARP_ATOMS = [n for n in dir(atoms_nv) if re.fullmatch(r"SM(70|8.|90)_(8|16)x8x\d+_[FS]\w+_[TN][TN]\w*", n)]


def table(layout, threads, total):
    return np.array(
        [[layout(thread, value) for value in range(total // threads)] for thread in range(threads)]
    )


def pack(values, dtype):
    """A row of values for each lane, as bytes."""
    if dtype in TYPES and TYPES[dtype].bits >= 8:
        return TYPES[dtype].encode(values).view(np.uint8)
    bits = int(dtype[1:])
    fields = (values % 2**bits).reshape(len(values), -1, 8 // bits) << np.arange(0, 8, bits)
    return fields.sum(axis=2).astype(np.uint8)


@pytest.mark.parametrize("name", WARP_ATOMS)
@pytest.mark.sweep
def test_mma_on_fragments_dealt_by_the_atom(name):
    atom, rng = getattr(atoms_nv, name), np.random.default_rng(0)
    if (
        name == "SM80_16x8x32_S32S4S4S32_TN"
    ):  # its B gives two lanes one element; the ISA's is that of m8n8k32
        atom = replace(atom, b_layout=atoms_nv.SM80_8x8x32_S32S4S4S32_TN.b_layout)
    (m, n, k), threads = atom.shape_mnk, 8 if name.startswith("SM70") else 32
    dtypes = re.findall(r"\.(b?f\d+|tf32|[sub]\d+|e\dm\d)\b", atom.ptx)[1:]
    low, high = (0, 2) if dtypes[0] == "b1" else (-2, 3)
    a, b, c = (rng.integers(low, high, shape) for shape in ((m, k), (n, k), (m, n)))
    expected = c + ((a[:, None] != b).sum(axis=2) if "xor" in atom.ptx else a @ b.T)
    lanes = np.arange(32) % 4 + np.arange(32) // 16 * 4 if threads == 8 else np.arange(32)

    def deal(matrix, layout, dtype):
        return pack(matrix.ravel("F")[table(layout, threads, matrix.size)][lanes], dtype)

    held = [
        deal(*one)
        for one in zip((a, b, c), (atom.a_layout, atom.b_layout, atom.c_layout), dtypes, strict=True)
    ]
    size, row = 8 if dtypes[0] == "f64" else 4, np.concatenate(held, axis=1)
    count, ends = row.shape[1] // size, np.cumsum([0, *(part.shape[1] // size for part in held)])
    x, y, z = ("{" + ", ".join(f"v{i}" for i in range(*ends[j : j + 2])) + "}" for j in range(3))
    body = f".reg .b{8 * size} v<{count}>; mad.wide.u32 x0, t, {row.shape[1]}, data;"
    body += "".join(f"ld.global.b{8 * size} v{i}, [x0+{i * size}];" for i in range(count))
    body += f"{atom.ptx} {z}, {x}, {y}, {z};"
    body += "".join(f"st.global.b{8 * size} [x0+{i * size}], v{i};" for i in range(count))
    got = words(body, row.tobytes(), threads=32).view(np.uint8)[: row.size].reshape(32, -1)
    assert (got[:, -held[2].shape[1] :] == deal(expected, atom.c_layout, dtypes[2])).all()


@pytest.mark.parametrize("n", [8, 40, 256])
def test_wgmma_accumulators(n):
    column, row = np.divmod(table(atoms_nv.gmma_c_layout(n), 128, 64 * n), 64)
    ours = np.concatenate([fragment(16, n, 2) + 16 * n * warp for warp in range(4)])
    assert (ours == row * n + column).all()


@pytest.mark.parametrize(("width", "bits"), [(0, 0), (32, 1), (64, 2), (128, 3)])
def test_swizzles(width, bits):
    addresses = np.arange(0, 4096, 16)
    assert swizzle(addresses, width).tolist() == [Swizzle(bits, 4, 3)(a) for a in addresses.tolist()]
