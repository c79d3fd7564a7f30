"""Tests that could fail: of an mbarrier's phase, and of a flag in memory.

Each way of waiting is tried with each kind of test. `TEST` sets p0 if it succeeds.
"""

import re

import pytest

from mmatune.verify.emulator import Schedule
from tests.verify.emulator.snippets import execute, marked_line
from tests.verify.emulator.test_faults import EXPECT, INIT, LOAD, TWO

READ_SHARED = "ld.shared.u32 r0, [smem];"
COPIED = f"{INIT} {EXPECT} {LOAD}"
WITH_STATE = (
    f"@first mbarrier.init.shared.b64 [bar], 129; bar.sync 0; {EXPECT} {LOAD}"
    "mbarrier.arrive.shared.b64 x9, [bar];"
)
# CTA 0 or warpgroup 0 has finished before the other starts, so that every test would succeed at once.
FROM_A_CTA = (
    "mov.u32 r9, %ctaid.x; setp.ne.u32 p3, r9, 0; @p3 bra reader; @!first ret;"
    "st.global.u32 [data+4], 7; st.release.gpu.global.u32 [data], 1; ret; reader:"
)
FROM_A_WARPGROUP = (
    "@first st.shared.u32 [bar], 0; bar.sync 0; @!low bra reader; @!first ret;"
    "st.shared.u32 [smem], 7; st.release.cta.shared.u32 [bar], 1; ret; reader:"
)
READ_GLOBAL, IS_SET, CTAS = "ld.global.u32 r0, [data+4];", "setp.ne.u32 p0, r8, 0;", {"ctas": 2}

# What comes before, the test, what it guards, and the launch.
TESTS = {
    "try_wait.parity": (COPIED, "mbarrier.try_wait.parity.shared.b64 p0, [bar], 0, 1000;", READ_SHARED, {}),
    "test_wait.parity": (COPIED, "mbarrier.test_wait.parity.shared.b64 p0, [bar], 0;", READ_SHARED, {}),
    "try_wait": (WITH_STATE, "mbarrier.try_wait.shared.b64 p0, [bar], x9;", READ_SHARED, {}),
    "test_wait": (WITH_STATE, "mbarrier.test_wait.shared.b64 p0, [bar], x9;", READ_SHARED, {}),
    "ld.acquire": (FROM_A_CTA, f"ld.acquire.gpu.global.u32 r8, [data]; {IS_SET}", READ_GLOBAL, CTAS),
    "atom.or": (FROM_A_CTA, f"atom.acq_rel.gpu.global.or.b32 r8, [data], 0; {IS_SET}", READ_GLOBAL, CTAS),
    "atom.cas": (
        FROM_A_CTA,
        f"atom.acquire.gpu.global.cas.b32 r8, [data], 1, 2; {IS_SET}",
        READ_GLOBAL,
        CTAS,
    ),
    "ld.volatile": (FROM_A_WARPGROUP, f"ld.volatile.shared.u32 r8, [bar]; {IS_SET}", READ_SHARED, TWO),
}

SPIN = "{ again: TEST @!p0 bra again; }"
LEADS = "and.b32 r4, t, 31; setp.eq.u32 p2, r4, 0;"
COUNT = "add.u32 r1, r1, 1;"


def bounded(tries, timeout, inside=""):
    return (
        f"mov.u32 r1, 0; again: TEST @p0 bra done; {inside} {COUNT} setp.ne.u32 p1, r1, {tries};"
        f"@p1 bra again; {timeout} done:"
    )


def timed(timeout):
    return (
        "mov.u64 x1, %globaltimer; again: TEST @p0 bra done; mov.u64 x2, %globaltimer; sub.u64 x2, x2, x1;"
        f"setp.lt.u64 p1, x2, 20000000000; @p1 bra again; {timeout} done:"
    )


def by_the_leader(timeout):
    return (
        f"{LEADS} mov.u32 r1, 0; again: mov.u32 r2, 0; @!p2 bra share; TEST selp.u32 r2, 1, 0, p0;"
        f"share: {COUNT} shfl.sync.idx.b32 r2, r2, 0, 31, -1; setp.ne.u32 p1, r2, 0; @p1 bra done;"
        f"setp.lt.u32 p1, r1, 100000; @p1 bra again; {timeout} done:"
    )


def merged_exit(timeout):
    return f"mov.u32 r1, 0; again: TEST {COUNT} setp.lt.and.u32 p1, r1, 5000, !p0; @p1 bra again; {timeout}"


BACK_OFF = "nanosleep.u32 r3; shl.b32 r3, r3, 1; min.u32 r3, r3, 4096;"
BUSY = "st.shared.u32 [slot+8192], r1;"

OBEYED = {
    "a spin": SPIN,
    "a spin of two branches": "again: TEST @p0 bra done; bra again; done:",
    "a spin that sleeps": "again: TEST @!p0 nanosleep.u32 20; @!p0 bra again;",
    "a spin that backs off": f"mov.u32 r3, 8; again: TEST @p0 bra done; {BACK_OFF} bra again; done:",
    "a spin that counts": f"mov.u32 r1, 0; again: TEST {COUNT} @!p0 bra again;",
    "a spin that works": f"mov.u32 r1, 0; again: TEST {COUNT} {BUSY} @!p0 bra again;",
    "an unrolled spin": "again: TEST @p0 bra done; TEST @!p0 bra again; done:",
    "through selp": "again: TEST selp.u32 r1, 1, 0, p0; setp.eq.u32 p1, r1, 0; @p1 bra again;",
    "through a vote": "again: TEST vote.sync.all.pred p1, p0, -1; @!p1 bra again;",
    "through a barrier's vote": "again: TEST bar.red.and.pred p1, 1, 128, p0; @!p1 bra again;",
    "through a shuffle": by_the_leader("trap;"),
    "by one lane, before a barrier": f"{LEADS} @!p2 bra done; {SPIN} done: bar.warp.sync -1;",
    "a peek, work, and a wait if it failed": (
        f"TEST selp.u32 r1, 1, 0, p0; {BUSY} setp.ne.u32 p1, r1, 0; @p1 bra done; {SPIN} done:"
    ),
    "a peek that is ignored, and a wait": f"TEST {SPIN}",
    "a trap after three tries": bounded(3, "trap;"),
    "a trap after a million tries": bounded(10**6, "trap;"),
    "a trap after tries that work": bounded(3, "trap;", BUSY),
    "a store and a trap": bounded(1000, "st.global.u32 [data+64], 1; trap;"),
    "a trap after twenty seconds": timed("trap;"),
    "a trap on the count, after the loop": merged_exit("setp.ge.u32 p1, r1, 5000; @p1 trap;"),
    "a spin after a million tries": bounded(10**6, SPIN),
}

DISOBEYED = {
    "ignored": "TEST",
    "overwritten": "again: TEST setp.eq.u32 p0, t, t; @!p0 bra again;",
    "inverted": "again: TEST @p0 bra again;",
    "another predicate": "setp.eq.u32 p1, t, t; again: TEST @!p1 bra again;",
    "two tries": "TEST @p0 bra done; TEST done:",
    "three tries": bounded(3, ""),
    "a million tries": bounded(10**6, ""),
    "four billion tries": bounded(2**32 - 1, ""),
    **{
        f"a bound by {turn.split()[0]}": (
            f"mov.u32 r1, 0; again: TEST add.u32 r1, r1, 1; {turn}; setp.{test}.and.u32 p1, r2, 0, !p0; @p1 bra again;"
        )
        for turn, test in [("and.b32 r2, r1, 1023", "ne"), ("shr.u32 r2, r1, 20", "eq"), ("rem.u32 r2, r1, 1000", "ne")]
    },
    "tries that count down": (
        "mov.u32 r1, 70000; again: TEST sub.u32 r1, r1, 7; setp.gt.and.s32 p1, r1, 0, !p0; @p1 bra again;"
    ),
    "tries that back off": "mov.u32 r3, 8;" + bounded(10**6, "", BACK_OFF),
    "tries until a doubling ends": (
        "mov.u32 r1, 1; again: TEST shl.b32 r1, r1, 1; setp.lt.and.u32 p1, r1, 1048576, !p0; @p1 bra again;"
    ),
    "tries with a fence": bounded(10**6, "", "fence.acq_rel.cta;"),
    "tries that work": bounded(20, "", BUSY),
    "twenty seconds": timed(""),
    "a trap on the wrong count": merged_exit("setp.gt.u32 p1, r1, 5000; @p1 trap;"),
    "a leader that gives up": by_the_leader(""),
    "by one lane, with no barrier": f"{LEADS} again: TEST not.pred p1, p0; and.pred p1, p1, p2; @p1 bra again;",
    "a peek, and a wait if it succeeded": f"TEST @!p0 bra done; {SPIN} done:",
    "a peek, and a wait for something else": (
        "TEST @p0 bra done; again: ld.relaxed.gpu.global.u32 r1, [data+128]; setp.ne.u32 p1, r1, 0;"
        "@p1 bra again; done:"
    ),
}  # fmt: skip


def faults(body, **options):
    return [(fault.kind, fault.line) for fault in execute(body, **options)[0].faults]


def cases(ways):
    """Each way of waiting with each test. The quick run takes the tests in turn."""
    return [
        pytest.param(test, way, marks=() if column == row % len(TESTS) else pytest.mark.sweep)
        for row, way in enumerate(ways)
        for column, test in enumerate(TESTS)
    ]


def kernel(test, waiting):
    before, look, guarded, options = TESTS[test]
    return f"{before} {waiting.replace('TEST', look)}\n {guarded} // here", options


@pytest.mark.parametrize(("test", "waiting"), cases(OBEYED))
def test_a_test_that_is_obeyed_orders_what_follows(test, waiting):
    body, options = kernel(test, OBEYED[waiting])
    assert faults(body, strict=True, **options) == []


@pytest.mark.parametrize(("test", "waiting"), cases(DISOBEYED))
def test_a_test_that_is_not_obeyed_orders_nothing(test, waiting):
    body, options = kernel(test, DISOBEYED[waiting])
    assert faults(body, **options) == [("race", marked_line(body))]


def test_the_fault_names_the_test_and_needs_it_to_fail():
    before, look, guarded, _ = TESTS["try_wait.parity"]
    body = f"{before}\n {look} // here\n {guarded}"
    [fault] = execute(body)[0].faults
    assert re.search(rf"test\D* line {marked_line(body)} ", fault.message)
    assert faults(body, schedule=Schedule.PROMPT) == []


@pytest.mark.parametrize(
    ("test", "kinds"), [("try_wait", []), ("test_wait", ["trap"]), ("ld.acquire", ["trap"])]
)
def test_a_trap_after_one_look_is_a_timeout_only_if_that_look_waits(test, kinds):
    body, options = kernel(test, "TEST @!p0 trap;")
    assert [kind for kind, _ in faults(body, **options)] == kinds


@pytest.mark.parametrize(
    ("before", "test"),
    [
        (INIT, "mbarrier.test_wait.parity.shared.b64 p0, [bar], 1;"),
        (
            f"{INIT} @first mbarrier.arrive.shared.b64 _, [bar]; bar.sync 0;",
            "mbarrier.test_wait.parity.shared.b64 p0, [bar], 0;",
        ),
        (
            f"{COPIED} @!first bra done; {SPIN.replace('TEST', TESTS['test_wait.parity'][1])} done: bar.sync 0;",
            "mbarrier.test_wait.parity.shared.b64 p0, [bar], 0;",
        ),
        (
            "@first st.relaxed.gpu.global.u32 [data], 1; bar.sync 0;",
            f"ld.relaxed.gpu.global.u32 r8, [data]; {IS_SET}",
        ),
        ("red.global.add.u32 [data], 1;", f"ld.relaxed.gpu.global.u32 r8, [data]; {IS_SET}"),
    ],
)
def test_a_test_that_cannot_fail_does_not(before, test):
    assert faults(f"{before} {test} @!p0 trap;") == []


def test_lanes_that_watch_different_mbarriers_must_all_succeed():
    body = f"""{COPIED} {EXPECT.replace("bar]", "bar+8]")} {LOAD.replace("bar]", "bar+8]").replace("smem", "smem+1024")}
        and.b32 r1, t, 1; mov.u32 r2, bar; mad.lo.u32 r2, r1, 8, r2;
        again: mbarrier.try_wait.parity.shared.b64 p0, [r2], 0; vote.sync.VOTE.pred p1, p0, -1; @!p1 bra again;
        ld.shared.u32 r0, [smem]; // here"""
    assert faults(body.replace("VOTE", "all")) == []
    assert faults(body.replace("VOTE", "any")) == [("race", marked_line(body))]


@pytest.mark.parametrize("threshold", [1, 2, 3, 4])
def test_a_wait_for_a_counter_orders_only_as_many_arrivals_as_it_asks_for(threshold):
    body = f"""@!first ret; mov.u32 r1, %ctaid.x; setp.eq.u32 p0, r1, 4; @p0 bra again;
        mad.wide.u32 x0, r1, 4, data; st.global.u32 [x0+16], 7; red.release.gpu.global.add.u32 [data], 1; ret;
        again: ld.acquire.gpu.global.u32 r0, [data]; setp.lt.u32 p0, r0, {threshold}; @p0 bra again;
        ld.global.v4.u32 {{r0, r1, r2, r3}}, [data+16]; // here"""
    assert faults(body, ctas=5) == ([] if threshold == 4 else [("race", marked_line(body))])


@pytest.mark.parametrize("take", ["cas.b32 r0, [data], 0, 1", "exch.b32 r0, [data], 1"])
def test_a_lock_must_be_tried_until_it_is_taken(take):
    body = f"""@!first ret; mov.u32 r2, 0;
        again: atom.acquire.gpu.global.{take}; setp.ne.u32 p0, r0, 0; RETRY
        ld.global.u32 r1, [data+4]; // here
        add.u32 r1, r1, 1; st.global.u32 [data+4], r1; st.release.gpu.global.u32 [data], 0;
        add.u32 r2, r2, 1; setp.lt.u32 p0, r2, 2; @p0 bra again;"""
    findings, raw = execute(body.replace("RETRY", "@p0 bra again;"), ctas=3, strict=True)
    assert findings.ok and raw[4] == 6
    assert faults(body.replace("RETRY", ""), ctas=3) == [("race", marked_line(body))]


def test_a_flag_that_was_set_already_orders_nothing():
    body, options = kernel("ld.acquire", SPIN)
    assert faults(body, content=b"\1", **options) == [("race", marked_line(body))]


@pytest.mark.parametrize(
    ("fence", "seen"), [("fence.sc.gpu;", 1), ("membar.gl;", 1), ("fence.acq_rel.gpu;", 0)]
)
def test_two_ctas_can_miss_each_others_flags_unless_their_fences_have_one_order(fence, seen):
    body = f"""@!first ret; mov.u32 r1, %ctaid.x; mad.wide.u32 x0, r1, 4, data; xor.b64 x1, x0, 4;
        st.relaxed.gpu.global.u32 [x0], 1; {fence} ld.relaxed.gpu.global.u32 r0, [x1];
        st.global.u32 [x0+8], r0;"""
    findings, raw = execute(body, ctas=2)
    assert findings.ok and raw[8] + raw[12] == seen
