from dataclasses import replace

import pytest
from msgspec.structs import asdict

from mmatune.codegen import generate
from mmatune.config import Config, parse_pins
from mmatune.toolchain.ptxas import assemble
from mmatune.verify.assembly import read_report
from mmatune.verify.rules import RULES, check
from tests.kernels import plan_for

BIG = "instr=64x256x16 tile=128x256x64 warps=8x1 stages=4"

# rule: what is changed in BIG, the problem, and figures that the refusal must give
CASES = {
    "types": ("", {"out_dtype": "s8"}, ["s8", "e4m3"]),
    "output_width": (
        "instr=64x240x16 tile=128x240x64",
        {"activation": "swiglu", "out_dtype": "e4m3"},
        ["240", "32"],
    ),
    "output_blocks": (
        "instr=64x128x16 tile=128x128x64",
        {"activation": "geglu", "out_scales": "block"},
        ["128", "256"],
    ),
    "stride_size": ("", {"shape": "1x64x64", "out_dtype": "f32", "ldd": 2**30}, ["4294967296 B"]),
    "device_memory": ("", {"shape": "1000000x1000000x64"}, ["2000256000000 B"]),
    "family": ("stages=3", {"gpu": "a100"}, ["sm_90a", "sm_80", "mma or wmma"]),
    "family_knobs": ("copy_bytes=4", {}, ["copy_bytes", "mma and wmma"]),
    "instruction": ("instr=64x256x32", {}, ["64x256x32", "64xNx16"]),
    "warpgroups": ("warps=6x1", {}, ["6"]),
    "threads": ("warps=8x4 instr=64x64x16 stages=2", {}, ["1152", "1024"]),
    "tile_divisibility": ("instr=64x96x16", {}, ["256", "96"]),
    "tile_depth": ("tile=128x256x24 swizzle=none", {}, ["24", "16"]),
    "promotion": ("instr=64x128x16 tile=128x128x64 promote_k=96", {}, ["96", "64"]),
    "block_scales": ("instr=64x256x32 tile=128x256x128", {"dtype": "e4m3", "scales": "block"}, ["128"]),
    "swizzle_width": ("tile=128x256x32", {}, ["64 B", "128 B"]),
    "entry_registers": ("warps=12x1 tile=192x256x64 stages=3", {}, ["154", "128"]),
    "register_budget": ("promote_k=128", {}, ["272", "504", "240"]),
    "commit_depth": ("commit_k=48", {}, ["48", "64"]),
    "overlap_halves": ("instr=64x128x16 tile=128x128x64 promote_k=64 overlap=halves", {}, ["64x128"]),
    "overlap_depth": ("instr=64x64x16 tile=128x64x64 promote_k=64 overlap=double", {}, ["2", "64"]),
    "register_operand": ("a_from=registers", {"a_layout": "col"}, ["A's"]),
    "shrunken_box": ("a_rows=16", {}, ["16", "256", "128"]),
    "weight_operand": ("", {"weights": "int4"}, ["swap=yes", "a_from=registers"]),
    "gathered_operand": ("cluster=1x2", {"groups": 4, "gather": 2}, ["1x2"]),
    "cluster_size": ("cluster=4x4", {}, ["16", "8"]),
    "multicast_share": ("instr=64x200x16 tile=128x200x64 cluster=2x1", {}, ["2 CTAs", "200"]),
    "splitting": ("stream_k=yes split_k=2", {}, ["2"]),
    "workspace_size": ("split_k=8", {"shape": "8192x8192x8192"}, ["268435456"]),
    "ring_depth": ("stages=1", {}, ["1", "2"]),
    "shared_memory": ("stages=5", {}, ["49152 B", "232448 B"]),
}

MMA = "family=mma instr=16x8x16 tile=128x128x64 warps=2x2 stages=3"
WMMA = "family=wmma instr=16x16x16 swizzle=none"
WARP_CASES = {
    "types": ("instr=16x8x32 tile=128x128x128", {"dtype": "e4m3"}, ["sm_89"]),
    "family": ("family=wmma swizzle=none instr=16x16x16", {"dtype": "s8", "b_dtype": "u8"}, ["use mma"]),
    "output_blocks": (
        "tile=32x384x64 warps=1x4 stages=2",
        {"out_scales": "block", "gpu": "h100"},
        ["96", "128"],
    ),
    "family_knobs": ("cluster=2x1 swap=yes", {}, ["cluster=2x1 swap=yes"]),
    "instruction": ("instr=16x16x16", {}, ["16x8x8", "16x8x16"]),
    "threads": ("warps=8x8", {}, ["2048", "1024"]),
    "tile_divisibility": ("tile=112x128x64", {}, ["112", "32"]),
    "promotion": ("promote_k=64 swizzle=64 warps=4x2", {"dtype": "s8"}, ["exact"]),
    "weight_depth": ("tile=128x128x32 swizzle=64", {"weights": "int4"}, ["16 B", "32 B"]),
    "weight_columns": ("tile=128x48x64", {"weights": "s8"}, ["48", "32"]),
    "opaque_fragments": (f"{WMMA} split_k=2", {"dtype": "f16", "acc": "f16"}, ["f16", "split_k"]),
    "swizzle_width": ("family=wmma instr=16x16x16", {}, ["padded", "none"]),
    "register_budget": ("promote_k=64", {}, ["256 accumulators", "255"]),
    "tile_count": (
        "instr=16x8x16 tile=16x8x32 warps=1x1 swizzle=32 copy_bytes=4",
        {"shape": "1x17x4", "dtype": "s8", "batch": 2**29, "gpu": "h100", "out_dtype": "f16"},
        ["1610612736 tiles"],
    ),
    "body_size": ("tile=128x128x256 unroll=8 stages=2", {"gpu": "h100", "dtype": "s8"}, ["4096", "2048"]),
    "shared_memory": ("stages=6", {}, ["32768 B", "166912 B"]),
}

TCGEN05 = "family=tcgen05 instr=128x128x16 tile=128x128x64 warps=4x2 stages=2"
_NVFP4 = "instr=128x128x64 tile=128x128x256"
_TMA_MMA = "family=tma_mma instr=16x8x16"
BLACKWELL_CASES = {
    "types": (_NVFP4, {"dtype": "nvfp4", "scale_layout": "row", "shape": "256x256x288"}, ["18 nv", "pad K"]),
    "lane_quarters": ("warps=2x2", {}, ["4", "2"]),
    "one_instruction": ("tile=128x256x64", {}, ["128x128", "128x256x64"]),
    "pair_loads": ("instr=256x128x16 cluster=2x1", {"groups": 4, "gather": 2}, ["gathered rows"]),
    "cta_pair": ("instr=256x128x16", {}, ["256x128x16", "1x1"]),
    "register_budget": ("instr=128x256x16 tile=128x256x64 warps=4x1", {}, ["256 of them", "255"]),
    "launch_control": ("scheduler=launch_control stream_k=yes", {}, ["stream_k"]),
    "tensor_memory": ("instr=128x256x16 tile=128x256x64 accumulators=4", {}, ["1024", "512"]),
    "scale_atoms": ("instr=128x32x64 tile=128x32x64 swizzle=32", {"dtype": "mxfp4"}, ["128", "64"]),
    "no_cluster": (f"{_TMA_MMA} cluster=2x1", {"gpu": "rtx5090"}, ["2x1"]),
    "scale_words": (
        "family=tma_mma instr=16x8x64 tile=384x128x128 warps=4x2 swizzle=64",
        {"gpu": "rtx5090", "dtype": "mxfp4"},
        ["96x64", "128"],
    ),
}


def changed(settings, base=BIG, **problem):
    plan = plan_for(base, **problem)
    return replace(plan, config=Config(**asdict(plan.config) | parse_pins([settings] if settings else [])))


def test_the_usual_kernel_is_legal():
    assert check(changed("")) == []


@pytest.mark.parametrize("rule", CASES)
def test_a_refusal_gives_the_rule_and_its_numbers(rule):
    settings, problem, figures = CASES[rule]
    (rejection,) = check(changed(settings, **problem))
    assert rejection.rule == rule
    assert [figure for figure in figures if figure not in rejection.detail] == []


@pytest.mark.parametrize("rule", WARP_CASES)
def test_a_refusal_of_mma_or_wmma_gives_the_rule_and_its_numbers(rule):
    settings, problem, figures = WARP_CASES[rule]
    (rejection,) = check(changed(settings, MMA, **{"gpu": "a100"} | problem))
    assert rejection.rule == rule
    assert [figure for figure in figures if figure not in rejection.detail] == []


@pytest.mark.parametrize("rule", BLACKWELL_CASES)
def test_a_refusal_on_blackwell_gives_the_rule_and_its_numbers(rule):
    settings, problem, figures = BLACKWELL_CASES[rule]
    found = {
        each.rule: each.detail for each in check(changed(settings, TCGEN05, **{"gpu": "b200"} | problem))
    }
    assert [figure for figure in figures if figure not in found[rule]] == []


def test_every_rule_has_a_case():
    ampere = changed("", MMA, gpu="a100")
    assert check(ampere) == []
    assert "e5m2 output needs sm_89" in check(changed("", MMA, gpu="a100", out_dtype="e5m2"))[0].detail
    assert [each.rule for each in check(replace(ampere, pdl=True))] == ["architecture"]
    assert check(replace(ampere, gpu=replace(ampere.gpu, arch="sm_75")))[0].rule == "architecture"
    assert {rule.name for rule in RULES} == {*CASES, *WARP_CASES, *BLACKWELL_CASES, "architecture"}


def test_a_split_may_not_start_inside_a_scaled_interval():
    settings = "instr=64x64x32 tile=128x64x64 swizzle=64 promote_k=128"
    assert check(changed(settings, dtype="e4m3", scales="block")) == []
    (rejection,) = check(changed(f"{settings} split_k=2", dtype="e4m3", scales="block"))
    assert rejection.rule == "block_scales"


def test_a_ring_must_hold_what_the_order_holds():
    (rejection,) = check(changed("unroll=2 in_flight=2 stages=2"))
    assert (rejection.rule, "from 3" in rejection.detail) == ("ring_depth", True)


def test_a_tile_too_deep_to_order_is_refused():
    assert "tile_depth" in [rejection.rule for rejection in check(changed("tile=128x256x2048"))]


def test_a_transposed_operand_needs_whole_slabs():
    plan = changed("instr=64x208x16 tile=128x208x64", b_layout="row")
    assert [rejection.rule for rejection in check(plan)] == ["swizzle_width"]


@pytest.mark.parametrize("warps", ["8x1", "12x1", "8x2", "20x1", "24x1"])
def test_setmaxnreg_never_asks_for_more_than_the_pool(warps):
    plan = changed(f"warps={warps}")
    r = plan.registers
    assert r.entry * plan.threads <= 65536
    assert r.producer + plan.consumers * r.consumer <= r.entry * (plan.consumers + 1)
    assert 24 <= r.producer < r.entry < r.consumer <= 256


def verdict(plan, edit=lambda ptx: ptx):
    rejection = read_report(assemble(edit(generate(plan)), "sm_90a").log, plan).rejection
    return rejection and rejection.rule


@pytest.mark.parametrize(
    ("last_legal", "first_illegal", "outcome"),
    [
        ("instr=64x208x16 tile=256x208x64", "instr=64x216x16 tile=256x216x64", "spills"),
        (
            "warps=12x1 instr=64x200x16 tile=192x200x64",
            "warps=12x1 instr=64x208x16 tile=192x208x64",
            "ptxas_error",
        ),
    ],
)
def test_the_register_rules_end_where_ptxas_does(last_legal, first_illegal, outcome):
    legal, illegal = changed(f"{last_legal} stages=2"), changed(f"{first_illegal} stages=2")
    assert (check(legal), verdict(legal)) == ([], None)
    assert check(illegal)
    assert verdict(illegal) == outcome


def test_what_ptxas_only_mentions_is_a_verdict():
    plan = changed("instr=64x64x16 tile=128x64x64 promote_k=64")
    wait = "wgmma.wait_group.sync.aligned 0"
    assert verdict(plan) is None
    assert verdict(plan, lambda ptx: ptx.replace(wait, wait[:-1] + "1")) in (
        "serialised_wgmma",
        "ptxas_remark",
    )
    log = "ptxas info : (C7514) wgmma.mma_async instructions are serialized\nptxas info : Used 168 registers"
    assert read_report(log, plan).rejection.rule == "serialised_wgmma"


def test_a_smaller_pool_than_setmaxnreg_counts_on_is_a_verdict():
    plan = changed("instr=64x64x16 tile=128x64x64")
    assert verdict(plan, lambda ptx: ptx.replace(".reqntid 384", ".reqntid 512")) == "register_pool"


def test_the_registers_are_the_kernels_and_not_the_repackings():
    plan = changed("", shape="256x256x1001")
    report = read_report(assemble(generate(plan), "sm_90a").log, plan)
    assert (bool(plan.repacked), report.registers, report.rejection) == (True, 168, None)


def test_a_tile_that_straddles_many_scale_blocks_needs_their_registers():
    settings = "instr=64x208x32 tile=128x208x128 promote_k=128"
    assert check(changed(settings, dtype="e4m3")) == []
    assert [each.rule for each in check(changed(settings, dtype="e4m3", scales="block"))] == [
        "register_budget"
    ]


def test_stream_k_is_refused_where_its_steps_are_past_what_a_kernel_can_divide():
    settings = "instr=64x8x16 tile=64x8x16 warps=4x1 stages=2 swizzle=32 stream_k=yes"
    found = [check(plan_for(settings, f"1x1x{2**30}", batch=batch)) for batch in (15, 16)]
    assert [[rejection.rule for rejection in each] for each in found] == [[], ["tile_count"]]
