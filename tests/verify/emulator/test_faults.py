"""Each fault, in a kernel that is right with the text between << and >> and wrong without it.

`<<right|||wrong>>` replaces the text instead.
"""

import re

import pytest

from tests.verify.emulator.snippets import execute, marked_line

INIT = "@first mbarrier.init.shared.b64 [bar], 1; @first mbarrier.init.shared.b64 [bar+8], 1; bar.sync 0;"
EXPECT = "@first mbarrier.arrive.expect_tx.shared.b64 _, [bar], 1024;"
COPY = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
LOAD = f"@first {COPY} [smem], [map, {{0, 0}}], [bar];"
STORE = "@first cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [map, {0, 0}], [smem];"
DRAIN = "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;"
WRITE = "st.shared.u32 [slot], t; st.shared.u32 [slot+512], t;"
FILL = WRITE + "st.shared.u32 [slot+1024], 0; st.shared.u32 [slot+1536], 0;"
READY = f"{FILL} fence.proxy.async; bar.sync 0;"
FENCE, COMMIT = "wgmma.fence.sync.aligned;", "wgmma.commit_group.sync.aligned;"
WGMMA = "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {r0, r1, r2, r3}, tile, tile, 0, 1, 1, 0, 0;"
FINISH = "wgmma.wait_group.sync.aligned 0;"
CLUSTER = "barrier.cluster.arrive; barrier.cluster.wait;"
PEER = "xor.b32 r1, rank, 1; mapa.shared::cluster.u32 r2, slot, r1;"
TELL_PEER = (
    f"{INIT} {CLUSTER} {PEER} mov.u32 r3, bar; mapa.shared::cluster.u32 r3, r3, r1; {WRITE} bar.sync 0;"
    "@first mbarrier.arrive.ORDER.shared::cluster.b64 _, [r3];"
)
ASK_PEER = f"\n ld.shared::cluster.u32 r0, [r2]; // here\n {CLUSTER}"
TWO, PAIR, PDL = {"threads": 256}, {"cluster": 2}, {"programmatic": True}
DEPEND = "griddepcontrol.wait;"


def wait(parity, order=""):
    return f"{{ again: mbarrier.try_wait.parity{order}.shared.b64 p0, [bar], {parity}; @!p0 bra again; }}"


CASES = {
    "a stage read before its copy is complete": (
        "race", f"{INIT} {EXPECT} {LOAD} <<{wait(0)}>> bar.sync 0;\n ld.shared.u32 r0, [slot]; // here", {}),
    "a stage refilled after an arrival, with no fence after its loads": (
        "weak-ordering",
        "@first mbarrier.init.shared.b64 [bar], 1; @first mbarrier.init.shared.b64 [bar+8], 128; bar.sync 0;"
        "ld.shared.u32 r0, [slot]; <<fence.proxy.async;>> mbarrier.arrive.shared.b64 _, [bar+8];"
        f"{wait(0).replace('[bar]', '[bar+8]')} {EXPECT}\n {LOAD} // here\n {wait(0)}", {}),
    "a wait on the wrong parity": (
        "deadlock", f"{INIT} {EXPECT} {LOAD} bar.sync 0;\n {wait('<<0|||1>>')} // here", {}),
    "too many bytes expected": (
        "deadlock", f"{INIT} {EXPECT.replace('1024', '<<1024|||1040>>')} {LOAD}\n {wait(0)} // here", {}),
    "too few bytes expected": (
        "mbarrier",
        f"{INIT} {EXPECT.replace('1024', '<<2048|||1024>>')} {LOAD}\n"
        f"{LOAD.replace('smem', 'smem+1024')} // here\n {wait(0)}", {}),
    "a parity that an earlier phase also has": (
        "mbarrier",
        f"{INIT} @!low bra late; setp.lt.u32 p1, t, 1; @p1 mbarrier.arrive.shared.b64 _, [bar]; {wait(0)}"
        "<<bar.sync 1, 256;>> bar.sync 2, 128; @p1 mbarrier.arrive.shared.b64 _, [bar]; ret;"
        f"late: <<bar.sync 1, 256;|||ld.volatile.global.u32 r0, [data];>>\n {wait(1)} // here", TWO),
    "a wait that a later phase could overtake": (
        "mbarrier",
        f"{INIT} @low bra signal;\n {wait(0)} // here\n <<bar.arrive 1, 256;>> ret;"
        f"signal: @first mbarrier.arrive.shared.b64 _, [bar]; {wait(0)}"
        "<<bar.sync 1, 256;|||ld.volatile.global.u32 r0, [data];>> @first mbarrier.arrive.shared.b64 _, [bar];",
        TWO),
    "the source of a cp.async overwritten in flight": (
        "race", "cp.async.ca.shared.global [slot], [mine], 4; <<cp.async.wait_all;>>\n"
        "st.global.u32 [mine], 7; // here", {}),
    "an mbarrier used with no barrier after its init": (
        "race", f"@first mbarrier.init.shared.b64 [bar], 1; <<bar.sync 0;>>\n {wait(1)} // here", {}),
    "an mbarrier that was overwritten": (
        "mbarrier", f"{INIT} @first st.shared.u32 [bar+<<16|||4>>], 0;\n {wait(1)} // here", {}),
    "a stage refilled under a wgmma": (
        "race", f"{INIT} {READY} {FENCE} {WGMMA} {COMMIT} <<{FINISH}>> bar.sync 0; {EXPECT}\n"
        f"{LOAD} // here\n {wait(0)}", {}),
    "a wgmma that was never committed": (
        "race", f"{READY} {FENCE} {WGMMA} <<{COMMIT}>> {FINISH} bar.sync 0;\n {WRITE} // here", {}),
    "an accumulator touched in flight": (
        "wgmma-registers", f"{READY} {FENCE} {WGMMA} {COMMIT} <<{FINISH}>>\n mov.b32 r5, r0; // here", {}),
    "no first wgmma.fence": ("wgmma-fence", f"{READY} <<{FENCE}>>\n {WGMMA} // here", {}),
    "no wgmma.fence after a touch": (
        "wgmma-fence",
        f"{READY} {FENCE} {WGMMA} {COMMIT} {FINISH} add.f32 r0, r0, r1; <<{FENCE}>>\n {WGMMA} // here", {}),
    "a wgmma.fence above the touch": (
        "wgmma-fence",
        f"{READY} {FENCE} add.f32 r0, t, t; <<{FENCE}>>\n {WGMMA} // here", {}),
    "a descriptor with reserved bits": (
        "descriptor", f"{READY} or.b64 tile, tile, <<0|||16384>>; {FENCE}\n {WGMMA} // here", {}),
    "no proxy fence": (
        "proxy-fence", f"{WRITE} <<fence.proxy.async;>> bar.sync 0;\n {STORE} // here\n {DRAIN}", {}),
    "a proxy fence that comes too early": (
        "proxy-fence",
        f"{WRITE} <<bar.sync 0; @first fence.proxy.async;|||@first fence.proxy.async; bar.sync 0;>>\n"
        f"{STORE} // here\n {DRAIN}", {}),
    "no proxy fence after cp.async": (
        "cp-async-proxy-fence",
        f"{READY} cp.async.ca.shared.global [slot], [mine], 4; cp.async.wait_all; <<fence.proxy.async;>>"
        f"bar.sync 0; {FENCE}\n {WGMMA} // here", {}),
    "a cp.async read by its own thread too soon": (
        "race", "cp.async.ca.shared.global [slot], [mine], 4; cp.async.commit_group;"
        "cp.async.wait_group <<0|||1>>;\n ld.shared.u32 r0, [slot]; // here", {}),
    "no barrier between lanes": (
        "race", f"{WRITE} <<bar.warp.sync -1;>> xor.b32 r1, slot, 4;\n ld.shared.u32 r0, [r1]; // here", {}),
    "a write over what others may still read": (
        "race", f"{WRITE} bar.sync 0; xor.b32 r1, slot, 256; ld.shared.u32 r0, [r1]; <<bar.sync 0;>>\n"
        "st.shared.u32 [slot], 7; // here", {}),
    "a write over what an earlier warpgroup may still read": (
        "race", "ld.global.u32 r0, [data]; <<bar.sync 0;>> @low ret; bar.sync 1, 128;\n"
        "st.global.u32 [data], 7; // here", TWO),
    "threads that store different values at one address": (
        "race", "st.global.u32 [data], <<7|||t>>; // here", {}),
    "CTAs that store different values at one address": (
        "race", "mov.u32 r0, <<7|||%ctaid.x>>;\n st.global.u32 [mine], r0; // here", {"ctas": 2}),
    "a buffer reused under a bulk store": (
        "race", f"{READY} {STORE} <<{DRAIN}>> bar.sync 0;\n st.shared.u32 [slot], 7; // here", {}),
    "another thread waits for the bulk store": (
        "early-exit", f"{READY} {STORE} cp.async.bulk.commit_group;"
        "@<<first|||!first>> cp.async.bulk.wait_group.read 0; // here", {}),
    "an exit with a load in flight": (
        "unfinished-load", f"{INIT} {EXPECT} {LOAD} <<{wait(0)}>> ret; // here", {}),
    "an exit while a peer still writes": (
        "early-exit", f"{CLUSTER} {PEER} st.shared::cluster.u32 [r2], t; <<{CLUSTER}>> ret; // here", PAIR),
    "a peer that may not have started": (
        "race", f"<<{CLUSTER}>> {PEER}\n st.shared::cluster.u32 [r2], t; // here\n {CLUSTER}", PAIR),
    "a release to a peer at the CTA's scope": (
        "weak-ordering",
        TELL_PEER.replace("ORDER", "release.<<cluster|||cta>>") + wait(0, ".acquire.cluster") + ASK_PEER, PAIR),
    "an acquire from a peer at the CTA's scope": (
        "weak-ordering",
        TELL_PEER.replace("ORDER", "release.cluster") + wait(0, "<<.acquire.cluster>>") + ASK_PEER, PAIR),
    "a relaxed arrival and wait with no fence after": (
        "weak-ordering",
        TELL_PEER.replace("ORDER", "release.cluster") + wait(0, ".relaxed.cluster")
        + "<<fence.acq_rel.cluster;>>" + ASK_PEER, PAIR),
    "a counter between CTAs that does not acquire": (
        "weak-ordering",
        "mov.u32 r0, %ctaid.x; mad.wide.u32 x0, r0, 4, data; @!first ret; st.global.u32 [x0+4], 7;"
        "atom.<<acq_rel|||release>>.gpu.global.add.u32 r1, [data], 1; setp.eq.u32 p0, r1, 0; @p0 ret;\n"
        "ld.global.cg.u32 r0, [data+4]; // here", {"ctas": 2}),
    "a load before the previous grid has ended": (
        "grid-dependency", f"<<{DEPEND}>>\n ld.global.u32 r0, [mine]; // here\n {DEPEND}", PDL),
    "a store that only lets the next grid start": (
        "grid-dependency", "griddepcontrol.<<wait|||launch_dependents>>;\n st.u32 [mine], t; // here", PDL),
    "an atomic before the previous grid has ended": (
        "grid-dependency", f"<<{DEPEND}>>\n red.global.add.u32 [data], 1; // here", PDL),
    "a cp.async before the previous grid has ended": (
        "grid-dependency", f"<<{DEPEND}>>\n cp.async.ca.shared.global [slot], [mine], 4; // here", PDL),
    "a TMA load by a thread that has not waited for the previous grid": (
        "grid-dependency", f"{INIT} {EXPECT} @<<first|||!first>> {DEPEND}\n {LOAD} // here\n {wait(0)}", PDL),
    "a TMA store before the previous grid has ended": (
        "grid-dependency", f"<<{DEPEND}>> {READY}\n {STORE} // here\n {DRAIN}", PDL),
    "another warpgroup's wait for the previous grid with no barrier after": (
        "grid-dependency", f"@low {DEPEND} <<bar.sync 0;>>\n st.global.u32 [mine], t; // here", TWO | PDL),
    "another CTA's wait for the previous grid with no barrier after": (
        "grid-dependency",
        f"setp.eq.u32 p0, rank, 0; @p0 {DEPEND} <<{CLUSTER}>>\n ld.global.u32 r0, [mine]; // here", PAIR | PDL),
    "a non-coherent load of what the previous grid may write": (
        "non-coherent", f"{DEPEND}\n ld.global<<|||.nc>>.u32 r0, [mine]; // here", PDL),
    "a uniform load of what the previous grid may write": (
        "non-coherent", f"{DEPEND}\n <<ld|||ldu>>.global.u32 r0, [data]; // here", PDL),
    "a non-coherent load of a variable that is no table": (
        "non-coherent", ".global .b32 v<< = 5>>;\n ld.global.nc.u32 r0, [v]; // here", PDL),
    "a non-coherent load of what the launch has written": (
        "non-coherent", "ld.global.nc.u32 r0, [mine]; st.global.u32 [mine], t; bar.sync 0;\n"
        "ld.global<<|||.nc>>.u32 r0, [data]; // here", {}),
    "two warpgroups on one barrier": (
        "barrier", "shr.u32 r0, t, 7;\n bar.sync <<r0|||1>>, 128; // here", TWO),
    "a barrier that some never reach": ("deadlock", "<<|||@low>> bar.sync 1, 256; // here", TWO),
    "a flag that nobody sets": (
        "deadlock",
        "<<st.relaxed.gpu.global.u32 [data], 1;>>\n again: ld.acquire.gpu.global.u32 r0, [data]; // here"
        "\n setp.eq.u32 p0, r0, 0; @p0 bra again;", {}),
    "a warpgroup instruction in part of one": ("divergence", f"{FENCE} // here", {"threads": "<<128|||96>>"}),
    "a misaligned load": ("misaligned", "ld.global.v2.u32 {r0, r1}, [data+<<8|||4>>]; // here", {}),
    "a misaligned TMA coordinate": (
        "misaligned", f"{INIT} {EXPECT}\n {LOAD.replace('{0', '{<<4|||2>>')} // here\n {wait(0)}", {}),
    "a misaligned TMA buffer": (
        "misaligned",
        f"{INIT} {EXPECT}\n {LOAD.replace('smem', 'smem+<<128|||64>>')} // here\n {wait(0)}", {}),
    "a store past a buffer": ("out-of-bounds", "st.global.u32 [mine+<<32256|||32260>>], t; // here", {}),
    "a load past shared memory": ("out-of-bounds", "ld.shared.u32 r0, [slot+<<0|||16384>>]; // here", {}),
    "junk stored": (
        "uninitialised", f"<<{WRITE}>> ld.shared.u32 r0, [slot]; add.u32 r0, r0, 1;\n"
        "st.global.u32 [mine], r0; // here", {}),
    "junk that is not masked off": (
        "uninitialised", "mov.b16 h0, 1; mov.b32 r0, {h0, h1}; <<and.b32 r0, r0, 65535;>>\n"
        "st.global.u32 [mine], r0; // here", {}),
    "junk that is selected": (
        "uninitialised", "selp.b32 r0, t, r1, <<low|||first>>;\n st.global.u32 [mine], r0; // here", {}),
    "junk through a wgmma": (
        "uninitialised",
        f"<<{FILL}|||{WRITE}>> fence.proxy.async; bar.sync 0; {FENCE} {WGMMA} {COMMIT} {FINISH}\n"
        "st.global.u32 [mine], r0; // here", {}),
    "junk as an address": ("uninitialised", "<<mov.b64 x0, mine;>> ld.global.u32 r0, [x0]; // here", {}),
    "junk as a branch": (
        "uninitialised", "<<mov.b32 r0, 1;>> setp.eq.u32 p0, r0, 0; @p0 bra a; a: // here", {}),
    "a register budget that cannot be met": (
        "register-budget", "@low setmaxnreg.dec.sync.aligned.u32 40;\n"
        "@!low setmaxnreg.inc.sync.aligned.u32 <<232|||240>>; // here",
        {"threads": 384, "bounds": ".reqntid 384 .minnctapersm 1"}),
    "a trap": ("trap", "<<@!low>> trap; // here", {}),
    "an endless loop": (
        "endless-loop", "mov.b32 r0, 0; again: add.u32 r0, r0, <<1|||2>>; setp.ne.u32 p0, r0, 9;"
        "@p0 bra again; // here", {}),
}  # fmt: skip


def version(text, right):
    return re.sub(r"<<(.*?)(?:\|\|\|(.*?))?>>", lambda m: m[1] if right else m[2] or "", text, flags=re.S)


def outcome(case, right):
    _, body, options = CASES[case]
    options = {k: int(version(str(v), right)) if k == "threads" else v for k, v in options.items()}
    return execute(version(body, right), strict=True, **options)[0]


@pytest.mark.parametrize("case", CASES)
def test_the_fault_is_reported_at_its_line_and_its_repair_passes(case):
    kind, body, _ = CASES[case]
    assert outcome(case, right=True).faults == []
    assert [(f.kind, f.line) for f in outcome(case, right=False).faults] == [(kind, marked_line(body))]


def test_a_deadlock_says_who_waits_for_what():
    [fault] = outcome("too many bytes expected", right=False).faults
    assert re.search(r"warps 0-3 .*CTA \(0, 0, 0\) .*line \d+ .*mbarrier .* 16 bytes", fault.message)
