"""Waiting loops that also touch memory or a barrier, so that their tries cannot be skipped."""

import pytest

from mmatune.verify.emulator.waits import failures
from tests.verify.emulator.snippets import execute, marked_line
from tests.verify.emulator.test_waits import (
    BUSY,
    COUNT,
    DISOBEYED,
    FROM_A_CTA,
    IS_SET,
    OBEYED,
    READ_GLOBAL,
    SPIN,
    TESTS,
    bounded,
    cases,
    faults,
    kernel,
    merged_exit,
    timed,
)
from tests.verify.sweeps import swept

NEVER_TRAPS = "setp.eq.u32 p2, t, 999; @p2 trap;"
WORK = {
    "a store": "st.shared.u32 [slot+8192], t;",
    "a load": "ld.global.u32 r12, [data+256];",
    "a barrier": "bar.sync 2, 128;",
    "an election": "elect.sync _|low, -1;",
}
# Every way of waiting that loops, with WORK beside its test.
WAYS = {
    name: waiting.replace("again:", "again: WORK", 1)
    for name, waiting in (OBEYED | DISOBEYED).items()
    if "again:" in waiting and not name.startswith(("by one lane", "a peek"))
}


def in_memory(tries, timeout, load="ld.shared", store="st.shared"):
    return (
        f"st.shared.u32 [slot+4096], 0; again: TEST @p0 bra done; {load}.u32 r1, [slot+4096]; {COUNT}"
        f"{store}.u32 [slot+4096], r1; setp.lt.u32 p1, r1, {tries}; mov.u32 r1, 0; @p1 bra again; {timeout} done:"
    )


def in_every_eighth_try(tries, write):
    return (
        f"st.shared.u32 [slot+4096], 0; mov.u32 r1, 0; again: TEST @p0 bra done; {COUNT} ld.shared.u32 r3, [slot+4096];"
        f"setp.ge.u32 p1, r3, {tries}; @p1 bra done; add.u32 r3, r3, 1; and.b32 r2, r1, 7; setp.eq.u32 p1, r2, 0;"
        f"@p1 {write} bra again; done:"
    )


def at_random(timeout):
    return (
        "mov.u32 r1, 1; again: TEST @p0 bra done; mad.lo.u32 r1, r1, 1664525, 1013904223;"
        f"setp.ne.u32 p1, r1, 12345; @p1 bra again; {timeout} done:"
    )


def before_a_trap(goes_on):
    """It sets p1 in every try but one, long before the count reaches a trap."""
    return (
        f"mov.u32 r1, 0; again: TEST @p0 bra done; {COUNT} setp.eq.u32 p2, r1, 2000000; @p2 trap;"
        f"{goes_on} @p1 bra again; done:"
    )


def in_local_memory(timeout):
    return ".local .u32 n;" + in_memory(10**6, timeout, "ld.local", "st.local").replace(
        "st.shared", "st.local"
    ).replace("slot+4096", "n")


RIGHT = {
    "a trap after five tries": bounded(5, "trap;", BUSY),
    "a trap after a million tries": bounded(10**6, "trap;", BUSY),
    "a spin after a million tries": bounded(10**6, SPIN, BUSY),
    "a store and a spin after forty tries": bounded(40, f"{WORK['a store']} {SPIN}", BUSY),
    "a trap on the result, after the loop": merged_exit("@!p0 trap;").replace(COUNT, COUNT + BUSY),
    "a trap on a count in memory": in_memory(10**6, "trap;"),
    "a trap on a count in local memory": in_local_memory("trap;"),
    "a trap on a random number": at_random("trap;"),
    "a trap on the count, and a sleep that grows with it": merged_exit(
        "setp.ge.u32 p1, r1, 5000; @p1 trap;"
    ).replace(COUNT, f"{COUNT} min.u32 r3, r1, 256; nanosleep.u32 r3;"),
    "a store in every thousandth try": (
        f"mov.u32 r1, 0; again: TEST {COUNT} rem.u32 r2, r1, 1000; setp.eq.u32 p1, r2, 0; @p1 {BUSY} @!p0 bra again;"
    ),
    "a way out that the host does not take": (
        f"again: TEST {BUSY.replace('r1', 't')} ld.volatile.global.u32 r2, [data+512]; setp.ne.or.u32 p1, r2, 0, p0;"
        "@!p1 bra again;"
    ),
}
RACES = {
    "33 tries": bounded(33, "", BUSY),
    "two tries in a kernel that can trap": NEVER_TRAPS + bounded(2, "", BUSY),
    "50 tries and a barrier": bounded(50, "", WORK["a barrier"]),
    "a count in memory": NEVER_TRAPS + in_memory(40, ""),
    "a slow count in memory": in_every_eighth_try(4, "st.shared.u32 [slot+4096], r3;"),
    "a slow count by red": in_every_eighth_try(4, "red.shared.add.u32 [slot+4096], 1;"),
    "a count in memory that ends before an early trap": "mov.u32 r3, 0;"
    + in_memory(3, "").replace("bra done;", "bra done; add.u32 r3, r3, 1; setp.eq.u32 p2, r3, 5; @p2 trap;"),
    "a mask that turns before the trap": (
        f"mov.u32 r1, 0; again: TEST {COUNT} {BUSY} setp.eq.u32 p1, r1, 1000001; @p1 trap;"
        "and.b32 r2, r1, 63; setp.ne.and.u32 p1, r2, 0, !p0; @p1 bra again;"
    ),
}
TOO_LONG = {
    "a million tries": bounded(10**6, "", BUSY),
    "twenty seconds": timed("").replace("again:", f"again: {WORK['a store']}"),
    "a count in memory": in_memory(10**6, ""),
    "a count in volatile memory": in_memory(10**6, "", "ld.volatile.shared", "st.volatile.shared"),
    "a slow count in memory": in_every_eighth_try(10**6, "st.shared.u32 [slot+4096], r3;"),
    "a count in local memory": in_local_memory(""),
    "a random number": at_random(""),
    "a count that is not compared as it is": before_a_trap(
        "set.eq.u32.u32 r2, r1, 5000; setp.eq.u32 p1, r2, 0;"
    ),
    "a count that wraps": before_a_trap("cvt.u16.u32 h0, r1; setp.ne.u16 p1, h0, 0;"),
    "a bound that one lane has": before_a_trap(
        "setp.eq.u32 p2, t, 5; selp.u32 r3, 5000, -1, p2; setp.ne.u32 p1, r1, r3;"
    ),
    "the high half of a timer": "again: TEST mov.u32 r1, %clock_hi; setp.lt.and.u32 p1, r1, 2, !p0; @p1 bra again;",
}


@pytest.fixture(autouse=True)
def few_failures(monkeypatch):
    monkeypatch.setattr(failures, "MAX_FAILURES", 70)


@pytest.mark.sweep
def test_a_thousand_tries_are_run(monkeypatch):
    monkeypatch.undo()
    body, options = kernel("try_wait.parity", bounded(1000, "", BUSY))
    assert faults(body, threads=32, **options) == [("race", marked_line(body))]


@pytest.mark.parametrize(("test", "waiting"), cases(RIGHT))
def test_a_wait_that_cannot_give_up_passes(test, waiting):
    body, options = kernel(test, RIGHT[waiting])
    assert faults(body, strict=True, **options) == []


@pytest.mark.parametrize(("test", "waiting"), cases(RACES))
def test_the_tries_are_run_until_the_wait_gives_up(test, waiting):
    body, options = kernel(test, RACES[waiting])
    assert faults(body, **options) == [("race", marked_line(body))]


@pytest.mark.parametrize(
    ("test", "waiting"),
    [
        *(("try_wait.parity", way) for way in TOO_LONG if "volatile" not in way),
        *(pytest.param("atom.cas", way, marks=pytest.mark.sweep) for way in TOO_LONG),
    ],
)
def test_a_wait_that_may_give_up_too_late_to_run_is_a_fault_at_its_test(test, waiting):
    body, options = kernel(test, TOO_LONG[waiting].replace("TEST", "\nTEST // here\n"))
    assert faults(body, **options) == [("bounded-wait", marked_line(body))]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("test", "work"), list(zip(("try_wait", "atom.or", "ld.volatile", "ld.acquire"), WORK, strict=True))
)
@pytest.mark.parametrize("waiting", WAYS)
def test_work_in_the_loop_does_not_change_the_verdict(test, work, waiting):
    body, options = kernel(test, WAYS[waiting].replace("WORK", WORK[work]))
    kinds = [kind for kind, _ in faults(body, **options)]
    assert kinds in ([[]] if waiting in OBEYED else [["race"], ["bounded-wait"]])


# Three warpgroups wait together. p0 is whether a thread saw the flag, and p2 whether it is past its last try.
TOGETHER = {
    "all test, and vote": "TEST LATE or.pred p1, p0, p2; bar.red.and.pred p1, 1, p1;",
    "one tests, and all vote": "@!first bra vote; TEST vote: LATE or.pred p1, p0, p2; bar.red.or.pred p1, 1, p1;",
    "one tests, and tells the rest": (
        "@!first bra meet; TEST LATE or.pred p1, p0, p2; selp.u32 r2, 1, 0, p1; st.shared.u32 [smem], r2;"
        "meet: bar.sync 0; ld.shared.u32 r2, [smem]; bar.sync 0; setp.ne.u32 p1, r2, 0;"
    ),
    "one tests, and another warpgroup counts": (
        "@!first bra count; TEST count: @low bra vote; LATE vote: or.pred p1, p0, p2; bar.red.or.pred p1, 1, p1;"
    ),
}


@pytest.mark.parametrize("waiting", swept(TOGETHER, "one tests, and another warpgroup counts"))
@pytest.mark.parametrize(
    ("late", "kinds"),
    [
        ("", []),
        ("setp.ge.u32 p3, r1, 1000000; @p3 trap;", []),
        ("setp.ge.u32 p2, r1, 40;", ["race"]),
        pytest.param("setp.ge.u32 p2, r1, 1000000;", ["bounded-wait"], marks=pytest.mark.sweep),
    ],
)
def test_a_wait_that_is_shared_through_a_barrier(waiting, late, kinds):
    loop = TOGETHER[waiting].replace("TEST", f"ld.acquire.gpu.global.u32 r8, [data]; {IS_SET}")
    body = f"""{FROM_A_CTA} mov.u32 r1, 0; mov.pred p0, 0; mov.pred p2, 0;
        again: {loop.replace("LATE", COUNT + late)} @!p1 bra again; {READ_GLOBAL}"""
    assert [fault.kind for fault in execute(body, ctas=2, threads=384)[0].faults] == kinds


@pytest.mark.parametrize(("tries", "kinds"), [("", []), ("setp.lt.and.u32 p1, r1, 50, p1;", ["race"])])
def test_a_wait_for_several_flags_in_one_loop(tries, kinds):
    looks = "".join(f"ld.acquire.gpu.global.u32 r3, [data+{4 * i}]; add.u32 r2, r2, r3;" for i in range(3))
    body = f"""@!first ret; mov.u32 r1, %ctaid.x; setp.eq.u32 p0, r1, 3; @p0 bra again;
        mad.wide.u32 x0, r1, 4, data; st.global.u32 [x0+16], 7; st.release.gpu.global.u32 [x0], 1; ret;
        again: mov.u32 r2, 0; {looks} {COUNT} setp.lt.u32 p1, r2, 3; {tries} @p1 bra again;
        ld.global.v4.u32 {{r0, r1, r2, r3}}, [data+16];"""
    assert [kind for kind, _ in faults(body, ctas=4)] == kinds


# Thread 128 may set the word at 512, which ends the wait. The words at 768 and 1024 are the tries and "done".
ABORT = "st.volatile.global.u32 [x8+512], 1;"
UNTIL_DONE = "ld.volatile.global.u32 r8, [x8+1024]; setp.ne.u32 p0, r8, 0; @p0 ret;"
BY_THE_TRIES = (
    f"tick: {UNTIL_DONE} ld.volatile.global.u32 r1, [x8+768]; setp.lt.u32 p1, r1, 5000; @p1 bra tick; {ABORT}"
)
WATCHDOGS = {
    "at once": ("", ABORT),
    "after a sleep": (
        "",
        f"tick: nanosleep.u32 100; {COUNT} setp.lt.u32 p1, r1, 5000; @p1 bra tick; {ABORT}",
    ),
    "by its own tries": ("", f"tick: {UNTIL_DONE} {COUNT} setp.lt.u32 p1, r1, 5000; @p1 bra tick; {ABORT}"),
    "by a red": ("red.global.add.u32 [x8+768], 1;", BY_THE_TRIES),
    "by an atom": ("atom.global.add.u32 r3, [x8+768], 1;", BY_THE_TRIES),
    "by a store": (f"{COUNT} st.volatile.global.u32 [x8+768], r1;", BY_THE_TRIES),
}


def watched(test, beat, watchdog, on_abort):
    """The watchdog is a warpgroup of the waiter's CTA if the test is of an mbarrier, and else a later CTA."""
    before, look, guarded, options = TESTS[test]
    if options:
        start = f"mov.u32 r9, %ctaid.x; setp.eq.u32 p3, r9, 2; @p3 bra watchdog; {before}"
    else:
        start = f"{before} @!low bra watchdog;"
    body = f"""add.u64 x8, data, 30000; mov.u32 r1, 0; {start} @!first ret;
        again: {look} // here
        {beat} ld.volatile.global.u32 r2, [x8+512]; setp.ne.u32 p2, r2, 0; @p0 bra done; @!p2 bra again; {on_abort}
        done: st.release.gpu.global.u32 [x8+1024], 1; {guarded} ret;
        watchdog: setp.ne.u32 p3, t, 128; @p3 ret; {watchdog}"""
    return body, {"threads": 256, "ctas": 3 if options else 1}


@pytest.mark.parametrize("test", ["try_wait.parity", "ld.acquire"])
@pytest.mark.parametrize("watchdog", WATCHDOGS)
def test_a_watchdog_may_end_a_wait_only_in_a_trap(test, watchdog):
    body, options = watched(test, *WATCHDOGS[watchdog], on_abort="")
    found = faults(body, **options)
    assert found in ([("bounded-wait", marked_line(body))], [("race", marked_line(body) + 2)])
    body, options = watched(test, *WATCHDOGS[watchdog], on_abort="trap;")
    # One that reads the tries waits for either of two flags itself, which is a fault at its own line.
    own = {("bounded-wait", marked_line(body) + 3)} if WATCHDOGS[watchdog][0] else set()
    assert set(faults(body, **options)) <= {("trap", marked_line(body) + 1), *own}


@pytest.mark.parametrize("test", ["try_wait.parity", "ld.acquire"])
def test_a_flag_that_is_set_only_after_the_wait_does_not_end_it(test):
    afterwards = f"tick: ld.acquire.gpu.global.u32 r8, [x8+1024]; {IS_SET} @!p0 bra tick; {ABORT}"
    body, options = watched(test, "", afterwards, on_abort="")
    assert faults(body, **options) == []
