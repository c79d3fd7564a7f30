"""Each misuse of tensor memory and launch control, written as in `test_faults`."""

import pytest

from mmatune.verify.emulator import Schedule
from tests.verify.emulator.snippets import marked_line
from tests.verify.emulator.tcgen05_snippets import (
    AFTER,
    ALLOC,
    BASE,
    BEFORE,
    CLUSTER,
    COMMIT,
    DEALLOC,
    END,
    FINISH,
    LOADED,
    RELINQUISH,
    SETUP,
    START,
    STORED,
    SYNC,
    WAIT,
    descriptor,
    launch,
)
from tests.verify.emulator.test_faults import version
from tests.verify.sweeps import swept

HERE = " // here\n"
LD, ST = (
    "tcgen05.ld.sync.aligned.32x32b.x1.b32 {r0}, [r13];",
    "tcgen05.st.sync.aligned.32x32b.x1.b32 [r13], {t};",
)
CP = "@p2 tcgen05.cp.GROUP.128x256b [r14+32], x15;"
SCALES = "@p2 tcgen05.cp.GROUP.32x128b.warpx4 [r14+32], x15;"
OTHER = "setp.eq.u32 p2, t, 32;"
PAIR = {"group": 2}


def mma(shape=descriptor(), kind="f16", d="r14", a="x15", b="x15", keep=0):  # noqa: B008
    return f"@p2 tcgen05.mma.GROUP.kind::{kind} [{d}], {a}, {b}, {shape}, {keep};"


def scaled(shape, kind="mxf8f6f4.block_scale"):
    return mma(shape, kind, keep="[r14+32], [r14+32], 0")


MMA, WIDE, FROM_TMEM = mma(), mma(descriptor(256, 32)), mma(a="[r14+32]")
MX = descriptor(d=0, more=1 << 23)
ASK = (
    "@first mbarrier.arrive.expect_tx.shared.b64 _, [bar], 16;"
    "@p2 clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128 [smem], [bar];"
)
ASK_ALL = ASK.replace(".b128", ".multicast::cluster::all.b128")
READ = ".reg .b128 answer; ld.shared.b128 answer, [smem]; fence.proxy.async;"
QUERY = "clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 p1, answer;"
INDEX = "clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 r0, answer;"
WAIT_AGAIN = WAIT.replace("[bar], 0", "[bar], 1")
TMA = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"

# These run between START and END.
INSIDE = {
    "a load with no commit": ("race", f"{MMA} <<{FINISH}|||{SYNC}>> {LD}{HERE}{LOADED}", {}),
    "a commit by another thread": ("race", f"{MMA} {SYNC} <<|||{OTHER}>> {FINISH} {LD}{HERE}{LOADED}", {}),
    "a commit before the mma": ("race", f"<<{MMA} {COMMIT}|||{COMMIT} {MMA}>> {WAIT} {AFTER} {LD}{HERE}{LOADED}", {}),
    "a stage reused too soon": (
        "race", f"{MMA} {COMMIT} <<{WAIT}|||{SYNC}>> st.shared.u32 [slot], 1;{HERE}{WAIT}", {}),
    "a copy's source reused": ("race", f"{CP} {COMMIT} <<{WAIT}|||{SYNC}>> st.shared.u32 [slot], 1;{HERE}{WAIT}", {}),
    "A overwritten under an mma": (
        "race", f"{CP} {FROM_TMEM} <<{FINISH}|||{SYNC}>> {ST.replace('r13', 'r13+32')}{HERE}{STORED}", {}),
    "a load after a store": ("race", f"{ST} <<{STORED}>> {LD}{HERE}{LOADED} {STORED}", {}),
    "an mma after a store": ("race", f"{ST} <<{STORED}>> {SYNC} {MMA}{HERE}{FINISH}", {}),
    "an accumulator released too soon": ("race", f"{LD} <<{LOADED}>> {SYNC} {MMA}{HERE}{LOADED} {FINISH}", {}),
    "a wait for the wrong kind": ("race", f"{LD} <<{LOADED}|||{STORED}>> {SYNC} {MMA}{HERE}{FINISH}", {}),
    "mmas of two shapes": ("race", f"{MMA}\n<<{MMA}|||{mma(descriptor(n=32))}>>{HERE}{FINISH}", {}),
    "an mma that takes the last one's D for A": (
        "race", f"{mma(d='r14+<<16|||32>>')}\n{FROM_TMEM}{HERE}{FINISH}", {}),
    "a copy over an accumulator": ("race", f"{mma(d='r14+<<0|||32>>')}\n{CP}{HERE}{FINISH}", {}),
    "another thread's copy, with no first fence": (
        "tcgen05-fence", f"{CP} <<{BEFORE}>> bar.sync 0; {AFTER} {OTHER} {FROM_TMEM}{HERE}{FINISH}", {}),
    "another thread's copy, with no barrier": (
        "race", f"{CP} <<{SYNC}|||{BEFORE} {AFTER}>> {OTHER} {FROM_TMEM}{HERE}{FINISH}", {}),
    "no fence after a wait": ("tcgen05-fence", f"{MMA} {COMMIT} {AFTER} {WAIT} <<{AFTER}>> {LD}{HERE}{LOADED}", {}),
    "no fence before a barrier": (
        "tcgen05-fence", f"{LD} {LOADED} <<{BEFORE}>> bar.sync 0; {AFTER} {MMA}{HERE}{FINISH}", {}),
    "no fence after a barrier": (
        "tcgen05-fence", f"{ST} {STORED} {BEFORE} {AFTER} bar.sync 0; <<{AFTER}>> {MMA}{HERE}{FINISH}", {}),
    "no proxy fence": (
        "proxy-fence", f"st.shared.u32 [slot], 1; <<fence.proxy.async;>> bar.sync 0; {MMA}{HERE}{FINISH}", {}),
    "an mbarrier invalidated under a commit": (
        "race",
        f"{MMA} {COMMIT.replace('bar]', 'bar+8]')} <<{FINISH}>> @first mbarrier.inval.shared.b64 [bar+8];{HERE}",
        {}),
    "another warp's lanes": ("tensor-memory", f"{LD.replace('r13', '<<r13|||r14>>')}{HERE}{LOADED}", {}),
    "addresses that differ": ("divergence", f"<<|||and.b32 r1, t, 1; add.u32 r13, r13, r1;>> {LD}{HERE}{LOADED}", {}),
    "a base of 0": ("tensor-memory", f"{mma(d='<<r14|||0>>')}{HERE}{FINISH}", {}),
    "columns past the end": ("tensor-memory", f"{mma(d='r14+<<48|||56>>')}{HERE}{FINISH}", {}),
    "D at another lane": ("tensor-memory", f"{mma(d='r14+<<0|||0x100000>>')}{HERE}{FINISH}", {}),
    "sums that were never written": (
        "uninitialised", f"{mma(keep='<<0|||1>>')} {FINISH} {LD} st.global.u32 [mine], r0;{HERE}{LOADED}", {}),
    "scales in one quarter's order": (
        "tensor-memory",
        f"<<{SCALES}|||{ST.replace('r13', 'r13+32')} {STORED} {SYNC}>> {scaled(MX)}{HERE}{FINISH}", {}),
    "a collector with another A": (
        "descriptor",
        f"{mma(kind='f16<<.collector::a::fill>>')}\n{mma(kind='f16.collector::a::use')}{HERE}{FINISH}", {}),
    "the peer's stage reused too soon": (
        "race", f"{WIDE} {COMMIT} setp.eq.u32 p1, rank, 0; <<|||@!p1 bra on;>> {WAIT} on: {CLUSTER.split(';')[0]}"
        f".relaxed; st.shared.u32 [slot], 1;{HERE}barrier.cluster.wait; {WAIT}", PAIR),
    "a commit to one CTA of a pair": (
        "deadlock", f"{WIDE} {COMMIT.replace('EVERYONE', '<<3|||1>>')} {WAIT}{HERE}", PAIR),
    "a commit past the cluster": ("out-of-bounds", f"{COMMIT.replace('EVERYONE', '<<3|||7>>')}{HERE}{WAIT}", PAIR),
    "a copy that signals the peer": (
        "mbarrier", f"@p2 mbarrier.arrive.expect_tx.shared.b64 _, [bar], 2048; mov.u32 r1, bar;"
        f"and.b32 r1, r1, 0xFEFFFFFF;"
        f"@first {TMA}<<.cta_group::2>> [smem+8192], [map, {{0, 0}}], [r1];{HERE} @!p2 bra on; {WAIT} on:", PAIR),
}  # fmt: skip
WHOLE = {
    "an address read with no barrier": ("race", f"{SETUP} {ALLOC} <<{SYNC}>> {BASE}{HERE}{END}", {}),
    "a leak": ("tensor-memory", f"{START} <<{DEALLOC}>> ret;{HERE}", {}),
    "half freed": ("tensor-memory", f"{START} {DEALLOC.replace('64', '<<64|||32>>')}{HERE}", {}),
    "freed twice": ("tensor-memory", f"{START} {DEALLOC}\n<<|||{DEALLOC}>>{HERE}", {}),
    "freed under a load": ("race", f"{START} {LD} <<{LOADED}>> {END}{HERE}", {}),
    "freed under an mma": ("race", f"{START} {MMA} <<{FINISH}>> {END}{HERE}", {}),
    "used after it is freed": ("tensor-memory", f"{START} <<|||{END} {SYNC}>> {LD}{HERE}{LOADED} {END}", {}),
    "a larger allocation": (
        "tensor-memory", f"{START} {END} {ALLOC.replace('64', '<<64|||128>>')}{HERE}{SYNC} {BASE} {END}", {}),
    "an allocation with no permit": (
        "tensor-memory", f"{SETUP} <<|||{RELINQUISH}>> {ALLOC}{HERE}{RELINQUISH} {SYNC} {BASE} {END}", {}),
    "more than there is": (
        "tensor-memory",
        f"{START} <<{DEALLOC}>> {SYNC} {ALLOC}{HERE}{SYNC} {BASE} {END}".replace(", 64;", ", 512;"), {}),
    "a pair's allocation before the peer starts": (
        "race", f"{SETUP} <<{CLUSTER}>> {ALLOC}{HERE}{SYNC} {BASE} {END}", PAIR),
    "a pair's allocation by one CTA": (
        "tensor-memory", f"{SETUP} {CLUSTER} <<|||setp.eq.and.u32 p3, rank, 0, p3;>> {ALLOC}{HERE}{SYNC} {BASE} {END}",
        PAIR),
    "an allocation of 48": (
        "tensor-memory", f"{SETUP} mov.u32 r1, <<64|||48>>; {ALLOC.replace('64', 'r1')}{HERE}{SYNC} {BASE} {END}", {}),
    "a pair in which one CTA frees": (
        "tensor-memory", f"{START} {CLUSTER} <<|||setp.eq.and.u32 p3, rank, 0, p3;>> {DEALLOC}{HERE}{CLUSTER}", PAIR),
    "an answer read too soon": ("race", f"{SETUP} {CLUSTER} {ASK} <<{WAIT}|||bar.sync 0;>> {READ}{HERE}{WAIT}", {}),
    "an answer replaced too soon": (
        "race",
        f"{SETUP} {CLUSTER} {ASK} {WAIT} <<|||bar.sync 0;>> {READ} <<bar.sync 0;>> {ASK}{HERE}{WAIT_AGAIN}", {}),
    "an answer replaced with no proxy fence": (
        "weak-ordering", f"{SETUP} {CLUSTER} {ASK} {WAIT} bar.sync 0; @!first ret;"
        f"<<{READ}|||{READ.split('fence')[0]}>> {ASK}{HERE}{WAIT_AGAIN}", {}),
    "a request after a refusal": (
        "launch-control", f"{SETUP} {CLUSTER} {ASK} {WAIT} {READ} {QUERY} bar.sync 0; <<@!p1 ret;>> {ASK}{HERE}", {}),
    "the index of a refusal": (
        "uninitialised",
        f"{SETUP} {CLUSTER} {ASK} {WAIT} {READ} {QUERY} {INDEX} <<@p1>> st.global.u32 [mine], r0;{HERE}",
        {}),
}  # fmt: skip
CASES = WHOLE | {
    name: (kind, f"{START} {body} {END}", options) for name, (kind, body, options) in INSIDE.items()
}
# Which of two instructions is blamed, and for what, depends on which runs first.
UNORDERED = {
    "a store that no barrier passes on": (f"{START} {ST} {STORED} <<{SYNC}>> {MMA} {FINISH} {END}", {}),
    "the peer's loads": (
        f"{START} {LD} {LOADED} {BEFORE} <<{CLUSTER}|||bar.sync 0;>> {AFTER} {WIDE} {FINISH} {END}", PAIR),
    "a pair freed under the peer's load": (f"{START} {LD} {LOADED} <<{CLUSTER}|||bar.sync 0;>> {DEALLOC}", PAIR),
    "the peer's operands": (
        f"{START} st.shared.u32 [slot], 1; fence.proxy.async; bar.sync 0;"
        f"<<{CLUSTER}>> {WIDE} {FINISH} {END}", PAIR),
    "an answer for a CTA that has left": (f"{SETUP} {CLUSTER} {ASK_ALL} <<|||@!p2 ret;>> {WAIT}", PAIR),
}  # fmt: skip
ORDERS = pytest.mark.parametrize("schedule", swept([Schedule.FORWARD, Schedule.REVERSE], Schedule.FORWARD))


def faults(body, right, **options):
    return launch(version(body, right), **options)[0].faults


@ORDERS
@pytest.mark.parametrize("case", CASES)
def test_the_fault_is_reported_at_its_line_and_its_repair_passes(case, schedule):
    kind, body, options = CASES[case]
    assert faults(body, True, schedule=schedule, **options) == []
    found = faults(body, False, schedule=schedule, **options)
    assert [(fault.kind, fault.line) for fault in found] == [(kind, marked_line(body))]


@ORDERS
@pytest.mark.parametrize("case", UNORDERED)
def test_the_fault_shows_whichever_side_runs_first(case, schedule):
    body, options = UNORDERED[case]
    assert faults(body, True, schedule=schedule, **options) == []
    [fault] = faults(body, False, schedule=schedule, **options)
    assert fault.kind in ("race", "early-exit", "tensor-memory")


STORE = "@first cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [map, {0, ROW}], [smem];"
STORE += "cp.async.bulk.commit_group;"
INIT = "@first mbarrier.init.shared.b64 [bar+16], 129;"


@pytest.mark.parametrize(
    ("warning", "fault", "body", "options"),
    [
        ("unfinished-load", "race", f"{START} {MMA} {FINISH} {LD} <<{LOADED}>> {LD} {END}", {}),
        ("unfinished-store", "early-exit",
         f"{START} {STORE.replace('ROW', '64')} {STORE.replace('ROW', '72')}"
         f"<<cp.async.bulk.wait_group.read 1;>> {END}",
         {}),
        ("weak-ordering", "race",
         f"{SETUP}"
         f"<<fence.mbarrier_init.release.cluster;>> {INIT} barrier.cluster.arrive.relaxed; barrier.cluster.wait;"
         f"mbarrier.arrive.shared.b64 _, [bar+16]; {RELINQUISH}", PAIR),
    ],
    ids=["load", "store", "mbarrier"],
)  # fmt: skip
def test_cutlasss_liberties_are_warnings_and_go_no_further(warning, fault, body, options):
    findings, _ = launch(version(body, True), strict=False, **options)
    assert findings.ok and [each.kind for each in findings.warnings] == [warning]
    assert [each.kind for each in faults(body, False, strict=False, **options)] == [fault]


def test_a_missing_fence_is_only_a_warning_unless_strict():
    findings, _ = launch(version(CASES["no fence after a wait"][1], False), strict=False)
    assert findings.ok and [warning.kind for warning in findings.warnings] == ["tcgen05-fence"]


@pytest.mark.parametrize("cluster", [1, 3])
def test_pairs_need_an_even_cluster(cluster):
    [fault] = faults(f"{START} {END}", True, group=2, cluster=cluster)
    assert fault.kind == "tensor-memory" and "pairs" in fault.message


@pytest.mark.parametrize(
    ("instruction", "words"),
    [
        (mma(0), "M = 0"),
        (mma(descriptor(m=96)), "M = 96"),
        (mma(descriptor(m=256)), "M = 256"),
        (mma(descriptor(n=0)), "N = 0"),
        (mma(descriptor(n=264)), "N = 264"),
        (mma(descriptor(more=4)), "sparsity"),
        (mma(descriptor(more=8)), "bit 3"),
        (mma(descriptor(more=1 << 23)), "bit 23"),
        (mma(descriptor(a=2)), "type 2 for A"),
        (mma(descriptor(b=1)), "mixes"),
        (mma(descriptor(a=1, b=1, d=0)), "bf16 in f16"),
        (mma(descriptor(), "tf32"), "type 0 for A"),
        (mma(descriptor(), "i8"), "type 1 for D"),
        (mma(descriptor(n=40, d=2), "i8"), "N = 40"),
        (mma(descriptor(d=2, more=1 << 13), "i8"), "bit 13"),
        (mma(descriptor(n=8, more=1 << 16), "f8f6f4"), "multiple of 16"),
        (mma(descriptor(a=2, b=2, more=1 << 16), "tf32"), "MN-major tf32"),
        (mma(descriptor(more=1 << 15), a="[r14+32]"), "cannot be MN-major"),
        (scaled(descriptor(d=0)), "ue4m3"),
        (scaled(descriptor(m=64, d=0, more=1 << 23)), "bit 26"),
        (scaled(descriptor(a=5, b=5, d=0, more=1 << 23), "mxf4.block_scale"), "bit 12"),
        (scaled(MX | 0x480 | 1 << 15, "mxf4.block_scale"), "bit 15"),
        (scaled(MX | 0x480 | 1 << 29, "mxf4.block_scale"), "A at byte 1"),
        (scaled(MX | 0x480 | 2 << 4, "mxf4nvf4.block_scale.block16"), "B at byte 2"),
        (scaled(MX | 0x480 | 1 << 31, "mxf4.block_scale"), "K = 96"),
        (mma(b="tile"), "bits 46-48"),
        ("or.b64 x1, x15, 0xE000000000000000;" + mma(b="x1"), "code 7"),
        ("or.b64 x1, x15, 0x2000000000000000;" + mma(b="x1"), "code 1"),
        ("or.b64 x1, x15, 0x20000000000000;" + mma(a="x1"), "reserved"),
        ("or.b64 x1, x15, 0x10000000000000;" + mma(a="x1"), "address for its LBO"),
        (CP.replace("x15", "tile"), "bits 46-48"),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_an_illegal_descriptor_is_named(instruction, words):
    [fault] = faults(f"{START} {instruction}", True)
    assert fault.kind == "descriptor" and words in fault.message


@pytest.mark.parametrize(("schedule", "taken"), [(Schedule.FORWARD, [2, 4]), (Schedule.REFUSED, [])])
def test_each_cluster_starts_or_is_cancelled_and_never_both(schedule, taken):
    body = (
        f"{SETUP} mov.u32 r0, %clusterid.x; mul.lo.u32 r0, r0, 2; mov.u32 r2, 0;"
        "next: add.u32 r1, r0, rank; mad.wide.u32 x1, r1, 4, data; mov.u32 r3, %ctaid.x; add.u32 r3, r3, 1;"
        f"@first st.global.u32 [x1], r3; {CLUSTER} {ASK_ALL} {WAIT.replace('[bar], 0', '[bar], r2')}"
        f"xor.b32 r2, r2, 1; {READ} {QUERY} @p1 {INDEX} @p1 bra next; {CLUSTER}"
    )
    findings, raw = launch(body, group=2, ctas=3, schedule=schedule)
    assert findings.ok and (Schedule.REFUSED in findings.suspects) == bool(taken)
    assert raw.view("u4")[:6].tolist() == [
        1 + (cta % 2 if cta - cta % 2 in taken else cta) for cta in range(6)
    ]
