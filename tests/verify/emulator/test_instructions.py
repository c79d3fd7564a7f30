"""Instructions against values worked out from the PTX ISA."""

from itertools import product

import numpy as np
import pytest

from mmatune.errors import InputError
from tests.verify.emulator.snippets import execute, marked_line, words
from tests.verify.emulator.test_faults import CLUSTER, DRAIN, EXPECT, INIT, LOAD, PEER, READY, wait

LOW, HIGH = "mov.b64 {r0, _}, x0;", "mov.b64 {_, r0}, x0;"
TRUTH = "selp.b32 r0, 1, 0, p0;"
SCALARS = {
    "div.s32 r0, -7, 2;": -3,
    "rem.s32 r0, -7, 2;": -1,
    "div.u32 r0, -1, 16;": 0x0FFFFFFF,
    "add.sat.s32 r0, 0x7fffffff, 5;": 0x7FFFFFFF,
    "min.s32 r0, -1, 1;": -1,
    "max.u16x2 r0, 0x00010005, 0x00020003;": 0x00020005,
    "mul.hi.s32 r0, -2, 3;": -1,
    f"mul.hi.u64 x0, -1, 16; {LOW}": 15,
    f"mul.hi.s64 x0, -1, 16; {LOW}": -1,
    f"mad.wide.s32 x0, -2, 3, 1; {HIGH}": -1,
    "mul24.lo.s32 r0, 0xffffff, 2;": -2,
    "add.cc.u32 r1, -1, 1; addc.u32 r0, 1, 1;": 3,
    "sub.cc.u32 r1, 0, 1; subc.u32 r0, 5, 1;": 3,
    "sad.u32 r0, 3, 10, 1;": 8,
    "dp4a.s32.u32 r0, 0xff010203, 0x02020202, 1;": 11,
    "shl.b32 r0, 1, 32;": 0,
    "shr.s32 r0, -8, 40;": -1,
    f"shr.s64 x0, -8, 1; {HIGH}": -1,
    "shf.r.wrap.b32 r0, 0x10, 1, 36;": 0x10000001,
    "bfe.s32 r0, 0xf0, 4, 4;": -1,
    "bfe.s32 r0, -1, 4, 0;": 0,
    "bfe.u32 r0, -1, 28, 8;": 15,
    "bfi.b32 r0, 0xff, 0x1000, 4, 4;": 0x10F0,
    "szext.wrap.s32 r0, 0x80, 8;": -128,
    "bmsk.clamp.b32 r0, 4, 3;": 0x70,
    "popc.b64 r0, -1;": 64,
    "clz.b32 r0, 0x10000;": 15,
    "bfind.u32 r0, 0;": -1,
    "bfind.shiftamt.s32 r0, -5;": 29,
    "brev.b32 r0, 6;": 0x60000000,
    "lop3.b32 r0, 0xf0, 0xcc, 0xaa, 0x1a;": 0x1A,
    "prmt.b32 r0, 0x33221180, 0x77665544, 0x8471;": 0xFF447711,
    "prmt.b32.f4e r0, 0x33221100, 0x77665544, 1;": 0x44332211,
    "fma.rn.f32 r0, 0f3F800001, 0f3F800001, 0fBF800002;": 0x28800000,
    "add.rp.f32 r0, 1.0, 1e-30;": 0x3F800001,
    "add.rz.f32 r0, 0f7F7FFFFF, 0f7F7FFFFF;": 0x7F7FFFFF,
    "mul.ftz.f32 r0, 0f00800000, 0.5;": 0,
    "sub.f32 r0, 0f7F800000, 0f7F800000;": 0x7FFFFFFF,
    f"div.rp.f64 x0, 1.0, 3.0; {LOW}": 0x55555556,
    "max.f32 r0, 0f7FC00000, -1.0;": 0xBF800000,
    "min.f32 r0, 0.0, -0.0;": 0x80000000,
    "ex2.approx.ftz.f32 r0, 3.0;": 0x41000000,
    "fma.rn.relu.f16x2 r0, 0x4000BC00, 0x40004000, 0;": 0x44000000,
    "cvt.rn.bf16x2.f32 r0, 1.0, -2.0;": 0x3F80C000,
    "cvt.rn.f16x2.f32 r0, 65520.0, 65519.0;": 0x7C007BFF,
    "cvt.rn.satfinite.e4m3x2.f32 h0, 1e9, -1.0; cvt.u32.u16 r0, h0;": 0x7EB8,
    "cvt.rn.f16x2.e4m3x2 r0, 0x38C0;": 0x3C00C000,
    "cvt.rna.tf32.f32 r0, 0f3F801000;": 0x3F802000,
    "cvt.rni.s32.f32 r0, 2.5;": 2,
    "cvt.rzi.s32.f32 r0, 1e20;": 0x7FFFFFFF,
    "cvt.rzi.u32.f32 r0, -5.0;": 0,
    "cvt.rmi.f32.f32 r0, -0.5;": 0xBF800000,
    "cvt.rn.f32.u64 r0, 0x8000008000000001;": 0x5F000001,
    "mov.b32 r1, 0x180; cvt.s32.s8 r0, r1;": -128,
    "cvt.sat.u8.s32 r0, 300;": 255,
    "cvt.pack.sat.s8.s32.b32 r0, 300, -300, 0x1234;": 0x12347F80,
    f"setp.ltu.f32 p0, 0f7FC00000, 1.0; {TRUTH}": 1,
    f"setp.ne.f32 p0, 0f7FC00000, 1.0; {TRUTH}": 0,
    f"setp.lt.and.s32 p1|p0, 2, 1, low; {TRUTH}": 1,
    "set.gt.u32.s32 r0, 1, -1;": -1,
    "slct.b32.s32 r0, 4, 5, -1;": 5,
    "st.shared.u8 [slot], 0x80; ld.shared.s8 r0, [slot];": -128,
    f"cvta.shared.u64 x0, smem; isspacep.shared p0, x0; {TRUTH}": 1,
    "mov.b32 r0, 1; { .reg .b32 r0; mov.b32 r0, 2; }": 1,
    "mov.b32 r0, (1 + 2 * 3) << 1;": 14,
    ".reg .v2 .b32 v; mov.v2.b32 v, {3, 4}; mov.b32 r0, v.y;": 4,
    ".const .b32 table[] = {5, 6}; ld.const.u32 r0, [table+4];": 6,
    "mov.b32 r0, 1; list: .branchtargets a, b; brx.idx r0, list; a: mov.b32 r0, 9; b:": 1,
}
T = np.arange(128)
LANE, BASE = T % 32, T // 32 * 32
EXCHANGES = {
    "shfl.sync.bfly.b32 r0, t, 1, 31, -1;": T ^ 1,
    "shfl.sync.up.b32 r0, t, 2, 0, -1;": np.where(LANE < 2, T, T - 2),
    "shfl.sync.idx.b32 r0, t, 3, 0x181f, -1;": T // 8 * 8 + 3,
    "vote.sync.ballot.b32 r0, !first, -1;": np.where(T < 32, 2**32 - 2, 2**32 - 1),
    "redux.sync.max.u32 r0, t, -1;": BASE + 31,
    "shr.u32 r1, t, 1; match.any.sync.b32 r0, r1, -1;": 3 << LANE // 2 * 2,
    "bar.red.popc.u32 r0, 0, !first;": T * 0 + 127,
    "mov.b32 r0, 0; again: add.u32 r0, r0, 3; setp.lt.u32 p0, r0, t; @p0 bra again;": np.maximum(
        -(-T // 3) * 3, 3
    ),
    "atom.global.add.u32 r0, [data+4096], 2;": 2 * T,
    "st.shared.u32 [slot], t; @first bra a; barrier.sync 0; bra b; a: barrier.sync 0;"
    "b: ld.shared.u32 r0, [smem+400];": T * 0 + 100,
    "st.shared.u32 [slot], t; @first bra a; bar.warp.sync -1; bra b; a: bar.warp.sync -1;"
    "b: xor.b32 r1, slot, 4; ld.shared.u32 r0, [r1];": T ^ 1,
}


@pytest.mark.parametrize(
    ("text", "expected"), [*SCALARS.items(), *EXCHANGES.items()], ids=lambda v: str(v)[:50]
)
def test_result(text, expected):
    assert (words(f"{text} st.global.u32 [mine], r0;")[:128] == expected % 2**32).all()


def test_tma_swizzles_and_fills_outside_the_tensor_with_zeros():
    tensor = np.arange(1, 6401, dtype=np.uint32).reshape(200, 32)
    body = f"{INIT} {EXPECT} {LOAD.replace('{0, 0}', '{0, -1}')} {wait(0)} ld.shared.u32 r0, [slot];"
    got = words(body + "st.global.u32 [mine], r0;", tensor.tobytes(), swizzle=128)[:128].reshape(4, 8, 4)
    box = np.pad(tensor[:3, :30], ((1, 0), (0, 2))).reshape(4, 8, 4)
    assert all((got[row, chunk ^ row] == box[row, chunk]).all() for row in range(4) for chunk in range(8))


def test_a_tma_reduction_adds_and_stops_at_the_tensors_edge():
    reduce = "@first cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group [map, {0, 0}], [smem];"
    got = words(f"{READY} {reduce} {DRAIN}", ctas=3)[:128]
    assert (got == np.where(LANE < 30, 3 * T, 0)).all()


@pytest.mark.parametrize(
    "send",
    [
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [r2+512], r4, [r3];",
        "st.shared.u32 [slot], r4; fence.proxy.async; bar.sync 0;"
        "@first cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes "
        "[r2+512], [smem], 512, [r3];",
    ],
)
def test_data_sent_to_a_peer(send):
    body = f"""{INIT} {EXPECT.replace("1024", "512")} {CLUSTER} {PEER} mov.u32 r3, bar;
        mapa.shared::cluster.u32 r3, r3, r1; mad.lo.u32 r4, rank, 128, t; {send} {wait(0)}
        ld.shared.u32 r0, [slot+512]; mad.wide.u32 x0, r4, 4, data; st.global.u32 [x0], r0; {CLUSTER}"""
    assert (words(body, cluster=2)[:256] == np.arange(256) ^ 128).all()


def test_a_multicast_reaches_every_cta_in_its_mask():
    send = (
        LOAD.replace("bytes", "bytes.multicast::cluster")
        .replace("[bar]", "[bar], 3")
        .replace("@first", "@p1")
    )
    body = f"""{INIT} {EXPECT} {CLUSTER} setp.eq.and.u32 p1, rank, 1, first; {send} {wait(0)}
        ld.shared.u32 r0, [slot]; mad.wide.u32 x0, rank, 512, mine; st.global.u32 [x0+4096], r0;"""
    got = words(body, np.arange(256, dtype=np.uint32).tobytes(), cluster=2)[1024:1280]
    assert (got == np.tile(np.where(LANE < 30, T, 0), 2)).all()


@pytest.mark.parametrize(
    ("move", "transposed"),
    [
        ("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {r0}, [r1];", False),
        ("ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {r0}, [r1];", True),
        ("stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [r1], {r0}; ld.shared.b32 r0, [slot];", True),
        ("movmatrix.sync.aligned.m8n8.trans.b16 r0, r0;", True),
    ],
)
def test_matrix_moves(move, transposed):
    matrix = np.arange(64, dtype=np.uint16).reshape(8, 8)
    body = f"""ld.global.b32 r0, [mine]; st.shared.b32 [slot], r0; bar.sync 0; mov.u32 r1, smem;
        mad.lo.u32 r1, t, 16, r1; {move} st.global.b32 [mine], r0;"""
    got = words(body, matrix.tobytes(), threads=32)[:32].view(np.uint16).reshape(8, 8)
    assert (got == (matrix.T if transposed else matrix)).all()


@pytest.mark.parametrize("layouts", list(product(("row", "col"), repeat=3)))
def test_wmma_in_every_layout(layouts):
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-9, 9, shape).astype(np.float64) for shape in ((8, 4), (4, 8), (8, 8)))
    orders = ["C" if layout == "row" else "F" for layout in layouts]
    body = """wmma.load.a.sync.aligned.{0}.m8n8k4.f64 {{x0}}, [data];
        wmma.load.b.sync.aligned.{1}.m8n8k4.f64 {{x1}}, [data+256];
        wmma.load.c.sync.aligned.{2}.m8n8k4.f64 {{x2, x3}}, [data+512], 8;
        wmma.mma.sync.aligned.{0}.{1}.m8n8k4.f64.f64.f64.f64 {{x2, x3}}, {{x0}}, {{x1}}, {{x2, x3}};
        wmma.store.d.sync.aligned.{2}.m8n8k4.f64 [data], {{x2, x3}};""".format(*layouts)
    content = b"".join(matrix.tobytes(order) for matrix, order in zip((a, b, c), orders, strict=True))
    assert words(body, content, threads=32)[:128].tobytes() == (a @ b + c).tobytes(orders[2])


def test_cp_async_fills_past_its_source_size_and_can_signal_an_mbarrier():
    body = f"""@first mbarrier.init.shared.b64 [bar], 128; bar.sync 0;
        cp.async.ca.shared.global [slot], [mine], 4, 3; cp.async.mbarrier.arrive.noinc.shared.b64 [bar];
        {wait(0)} xor.b32 r1, slot, 256; ld.shared.u32 r0, [r1]; st.global.u32 [mine+512], r0;"""
    assert (words(body, b"\xff" * 512)[128:256] == 0xFFFFFF).all()


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("ret; frobnicate.b32 r0, r1;", "instruction frobnicate.b32"),
        ("add.banana.u32 r0, t, t;", "modifier .banana"),
        ("add.u32 r0, t;", "few"),
        ("add.u32 r0, t, t, t;", "many"),
        ("add.u32 r0, t, r16;", "r16"),
        ("add.u32 r0, t, x0;", "x0 .*64.*32"),
        ("bra nowhere;", "nowhere"),
        ("add.u32 r0, t #;", "unexpected character"),
        ("add.u32 r0 t, t;", "'t'"),
        ("setmaxnreg.inc.sync.aligned.u32 100;", "24.*256.* 8"),
        ("mma.sync.aligned.m16n8k24.row.col.f32.f16.f16.f32 r0, r0, r0, r0;", "m16n8k24.*shape"),
    ],
)
def test_bad_ptx_is_refused_with_its_line(text, complaint):
    body = f"{text} // here"
    with pytest.raises(InputError, match=f"^PTX line {marked_line(body)}: .*{complaint}"):
        execute(body)


def test_a_barrier_across_the_grid_hands_stores_on():
    body = """mov.u32 r1, %ctaid.x; mad.wide.u32 x0, r1, 512, mine; st.global.u32 [x0+4], r1; bar.sync 0;
        @!first bra b; red.release.gpu.global.add.u32 [data], 1;
        a: ld.acquire.gpu.global.u32 r0, [data]; setp.lt.u32 p0, r0, 20; @p0 bra a;
        b: bar.sync 0; sub.u32 r2, 19, r1; mad.wide.u32 x1, r2, 512, mine;
        ld.global.u32 r0, [x1+4]; st.global.u32 [x0+16384], r0;"""
    assert (words(body, ctas=20)[4096 : 4096 + 20 * 128 : 128] == np.arange(20)[::-1]).all()
    for weakened in (body.replace("release", "relaxed"), body.replace("acquire", "relaxed")):
        assert [fault.kind for fault in execute(weakened, ctas=20)[0].faults] == ["race"]


@pytest.mark.parametrize(
    "text",
    ["{" * 3000 + "}" * 3000, "mov.b32 r0, " + "{" * 3000 + "t" + "}" * 3000 + ";"],
    ids=["blocks", "operands"],
)
def test_deep_nesting_is_refused(text):
    with pytest.raises(InputError, match="more than"):
        execute(text)
