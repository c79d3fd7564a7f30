"""Kernels that are right only in one order of CTAs, warps or lanes, or with one elected lane."""

import re

import pytest

from mmatune.codegen import generate
from mmatune.launch import Launch, Param
from mmatune.problem import parse_problem
from mmatune.verify.emulator import Schedule, emulate
from mmatune.verify.emulator.gemm import emulation
from mmatune.verify.emulator_check import small_launch
from tests.kernels import SMALL, plan_for
from tests.verify.emulator.snippets import execute, marked_line
from tests.verify.sweeps import swept

# A dot product of three terms. `part` is the one that `term` has, and `sums` is room for all.
DOT = """.version 8.0 .target sm_90a .address_size 64
.global .align 8 .b32 counter; .global .align 8 .f64 sums[3];
.visible .entry dot(.param .u64 a, .param .u64 b, .param .u64 c) {
.reg .pred p, q; .reg .b32 part, r, ticket; .reg .b64 x, y, out, mine; .reg .f64 term, f;
PART; ld.param.u64 x, [a]; ld.param.u64 y, [b]; ld.param.u64 out, [c]; mov.u64 mine, sums;
mad.wide.u32 x, part, 8, x; mad.wide.u32 y, part, 8, y; mad.wide.u32 mine, part, 8, mine;
ld.global.f64 term, [x]; ld.global.f64 f, [y]; mul.f64 term, term, f;
BODY
}"""
ADD_UP = (
    "ld.global.f64 term, [sums]; ld.global.f64 f, [sums+8]; add.f64 term, term, f;"
    "ld.global.f64 f, [sums+16]; add.f64 term, term, f; st.global.f64 [out], term;"
)
COUNT_IN = "st.global.f64 [mine], term; atom.acq_rel.gpu.global.inc.u32 ticket, [counter], 2;"


def every(threads):
    return (
        f"barrier.sync 0; mov.u32 r, %tid.x; div.u32 part, r, {threads}; rem.u32 r, r, {threads};"
        "setp.ne.u32 p, r, 0; @p ret"
    )


# Who has a term: how it knows which, and the grid, block and cluster along x.
SHARERS = {
    "CTAs": ("mov.u32 part, %ctaid.x", 3, 1, 1),
    "CTAs of a cluster": ("mov.u32 part, %ctaid.x", 3, 1, 3),
    "warpgroups": (every(128), 1, 384, 1),
    "warps": (every(32), 1, 96, 1),
    "lanes": (every(1), 1, 3, 1),
}


def dot(body, part, grid, block, cluster=1, **options):
    problem, pointers = parse_problem("1x1x3", "f64"), tuple(Param(pointer=tensor) for tensor in "abc")
    launch = Launch("dot", "sm_90a", (grid, 1, 1), (block, 1, 1), (cluster, 1, 1), 0, problem, pointers)
    return emulate(DOT.replace("PART", part).replace("BODY", body), launch, **options)


@pytest.mark.parametrize("sharers", swept(SHARERS, "CTAs", "lanes"))
def test_the_last_to_arrive_is_known_by_its_ticket(sharers):
    assert dot(f"{COUNT_IN} setp.ne.u32 p, ticket, 2; @p ret; {ADD_UP}", *SHARERS[sharers], strict=True).ok


@pytest.mark.parametrize("sharers", swept(SHARERS, "CTAs", "lanes"))
@pytest.mark.parametrize("last", range(3))
def test_nobody_in_particular_is_the_last_to_arrive(sharers, last):
    run = dot(f"{COUNT_IN} setp.ne.u32 p, part, {last}; @p ret; {ADD_UP}", *SHARERS[sharers])
    assert not run.ok and [fault.kind for fault in run.faults] == ["race"]


@pytest.mark.parametrize("sharers", swept(SHARERS, "CTAs", "lanes"))
def test_tickets_are_not_handed_out_in_order(sharers):
    body = (
        "atom.global.inc.u32 ticket, [counter], 2; ld.param.u64 x, [a]; mad.wide.u32 x, ticket, 8, x;"
        "ld.global.f64 term, [x]; mul.f64 term, term, f; st.global.f64 [mine], term;"
        ".global .b32 done; atom.acq_rel.gpu.global.inc.u32 r, [done], 2; setp.ne.u32 p, r, 2; @p ret;"
    ) + ADD_UP
    assert dot(body, *SHARERS[sharers], launches=1).ok
    run = dot(body, *SHARERS[sharers])
    assert not run.ok and not run.faults and run.comparison.detail.startswith(Schedule.REVERSE.value)


@pytest.mark.parametrize(("register", "grid", "block"), [("%smid", 3, 1), ("%warpid", 1, 96)])
def test_where_a_thread_runs_is_not_who_it_is(register, grid, block):
    part = f"mov.u32 r, %laneid; setp.ne.u32 p, r, 0; @p ret; mov.u32 part, {register}"
    body = f"{COUNT_IN} setp.ne.u32 p, ticket, 2; @p ret; {ADD_UP}"
    assert dot(body, part, grid, block, launches=1).ok
    assert [fault.kind for fault in dot(body, part, grid, block).faults] == ["out-of-bounds"]


def test_a_peek_is_also_seen_to_succeed():
    body = f"""st.global.f64 [mine], term; .shared .b64 bar; setp.eq.u32 q, part, 0;
        @q mbarrier.init.shared.b64 [bar], 3; barrier.sync 0; mbarrier.arrive.shared.b64 _, [bar]; @!q ret;
        mbarrier.test_wait.parity.shared.b64 p, [bar], 0; @p bra TARGET;
        again: mbarrier.try_wait.parity.shared.b64 p, [bar], 0; @!p bra again; done: {ADD_UP} end:"""
    assert dot(body.replace("TARGET", "done"), *SHARERS["lanes"], strict=True).ok
    run = dot(body.replace("TARGET", "end"), *SHARERS["lanes"])
    assert not run.ok and run.comparison.detail.startswith(Schedule.PROMPT.value)


ELECT = "mov.u32 part, %tid.x"
STORED = "st.global.f64 [mine], term; bar.warp.sync 7;\n elect.sync ticket|p, 7; // here\n"


@pytest.mark.parametrize(
    "reliance",
    [
        "setp.eq.and.u32 p, part, 0, p;",
        "setp.eq.and.u32 p, ticket, 0, p;",
        ".shared .f64 s; @p st.shared.f64 [s], f; setp.eq.u32 p, part, 0; @p ld.shared.f64 f, [s];",
    ],
)
def test_relying_on_the_elected_lane_is_a_liberty(reliance):
    body = f"{STORED} {reliance} @!p ret; {ADD_UP}"
    line = DOT.replace("BODY", body).split("// here")[0].count("\n") + 1
    lenient, strict = (dot(body, ELECT, 1, 3, strict=each) for each in (False, True))
    assert lenient.ok and [(w.kind, w.line) for w in lenient.warnings] == [("elected-lane", line)]
    assert not strict.ok and [(f.kind, f.line) for f in strict.faults] == [("elected-lane", line)]


def test_an_elected_lane_cannot_commit_what_lane_0_issued():
    plan = plan_for("family=tcgen05 instr=64x16x16 tile=64x16x64 warps=4x1 stages=2", "64x16x64", gpu="b200")
    before, rest = generate(plan).split("tcgen05.mma", 1)
    before = re.sub(r"(.*)elect\.sync _\|(\S+), \w+;", r"\1setp.eq.u32 \2, %laneid, 0;", before, flags=re.S)
    # With no further tile, nothing reads again which lane is lane 0.
    elected = r"{ .reg .pred chosen; elect.sync _|chosen, 0xffffffff; @chosen \2 }"
    rest = re.sub(r"(.*)@\S+ (tcgen05\.commit[^;]*;).*?bra \$unit_\d+;", rf"\1{elected}", rest, flags=re.S)
    run = emulate(f"{before}tcgen05.mma{rest}", plan.launch(), strict=True)
    assert [fault.kind for fault in run.faults] == ["elected-lane"]


def test_any_lane_may_be_elected_to_do_a_job():
    body = f"{STORED} @!p ret; add.u32 r, part, 1; {ADD_UP}"
    assert dot(body, ELECT, 1, 3, strict=True).ok


@pytest.mark.parametrize(
    ("settings", "gpu", "expected"),
    [
        ("cluster=2x1", "h100", [Schedule.FORWARD]),
        ("split_k=2", "h100", [Schedule.FORWARD, Schedule.REVERSE]),
        ("family=tcgen05 instr=64x16x16 tile=64x16x64 warps=4x1 stages=2", "b200", [Schedule.FORWARD]),
    ],
)
@pytest.mark.sweep
def test_our_kernels_need_no_further_launch(settings, gpu, expected, monkeypatch):
    plan, schedules, run = (
        plan_for(settings if gpu == "b200" else f"{SMALL} {settings}", gpu=gpu),
        [],
        emulation.run,
    )
    monkeypatch.setattr(
        emulation, "run", lambda *args, **kw: schedules.append(kw["schedule"]) or run(*args, **kw)
    )
    assert emulate(generate(plan), small_launch(plan), strict=True).ok
    assert schedules == expected


def chain(offset, head):
    """Each CTA waits for a flag that another sets."""
    return f"""@!first ret; mov.u32 r1, %ctaid.x; mad.wide.u32 x0, r1, 4, data; {head} @p0 bra go;
        again: ld.acquire.gpu.global.u32 r0, [x0+{offset}]; // here
        setp.eq.u32 p0, r0, 0; @p0 bra again; go: st.release.gpu.global.u32 [x0], 1;"""


ON_THE_LAST = chain(-4, "setp.eq.u32 p0, r1, 0;")
ON_THE_NEXT = chain(4, "mov.u32 r2, %nctaid.x; sub.u32 r2, r2, 1; setp.eq.u32 p0, r1, r2;")
ONE_AN_SM = {"threads": 32, "shared_bytes": 150_000}


def findings_of(body, **options):
    findings = execute(body, **options)[0]
    return [[(each.kind, each.line) for each in found] for found in (findings.faults, findings.warnings)]


@pytest.mark.sweep
def test_ctas_that_wait_for_later_ones_must_fit_the_card():
    assert findings_of(ON_THE_NEXT, ctas=132, **ONE_AN_SM) == [[], []]
    assert findings_of(ON_THE_NEXT, ctas=133, **ONE_AN_SM) == [[("deadlock", marked_line(ON_THE_NEXT))], []]


@pytest.mark.sweep
def test_ctas_that_wait_for_earlier_ones_rely_on_the_order_of_starting():
    options = ONE_AN_SM | {"schedule": Schedule.REVERSE}
    assert findings_of(ON_THE_LAST, ctas=132, **options) == [[], []]
    assert findings_of(ON_THE_LAST, ctas=300, **options) == [[], [("residency", marked_line(ON_THE_LAST))]]


@pytest.mark.sweep
def test_registers_may_keep_ctas_from_being_resident():
    options = {"threads": 256, "ctas": 133}
    assert findings_of(ON_THE_NEXT, **options) == [[], [("residency", marked_line(ON_THE_NEXT))]]
    assert findings_of(ON_THE_NEXT, bounds=".reqntid 256 .minnctapersm 2", **options) == [[], []]


@pytest.mark.parametrize("threads", [128, 256])
def test_a_cta_whose_leader_polls_for_it_lets_the_others_start(threads):
    body = """mov.u32 r1, %ctaid.x; sub.u32 r1, 2, r1;
        again: bar.sync 0; @first ld.acquire.gpu.global.u32 r0, [data]; @first st.shared.u32 [smem], r0;
        bar.sync 0; ld.shared.u32 r0, [smem]; setp.ne.u32 p0, r0, r1; @p0 bra again;
        @first red.release.gpu.global.add.u32 [data], 1;"""
    findings, raw = execute(body, ctas=3, threads=threads, strict=True)
    assert findings.ok and raw[0] == 3 and findings.instructions < 2000


@pytest.mark.sweep
def test_a_barrier_across_a_full_card_takes_a_few_polls_for_each_cta():
    body = """@!first ret; red.release.gpu.global.add.u32 [data], 1;
        again: ld.acquire.gpu.global.u32 r0, [data]; setp.lt.u32 p0, r0, 132; @p0 bra again;"""
    findings, _ = execute(body, ctas=132, strict=True, **ONE_AN_SM)
    assert findings.ok and findings.instructions < 132 * 40
