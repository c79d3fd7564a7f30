import random
from itertools import product

import pytest

from mmatune.config import parse_pins
from mmatune.isa.gpus import GPUS
from mmatune.problem import parse_problem
from mmatune.search.guesses import best_guesses, opening
from mmatune.search.model import predict
from mmatune.search.nearest import nearest_legal, with_implied
from mmatune.search.space import Space
from mmatune.tuning.compiler_pool import build
from mmatune.verify.rules import check

PROBLEM, GPU = parse_problem("4096x4096x4096"), GPUS["h100"]


def space_for(settings="", problem=PROBLEM):
    return Space(problem, GPU, parse_pins([settings] if settings else []))


@pytest.mark.parametrize(
    "settings",
    ["", "tile=128x192x96", "instr=64x40x16 stages=7", "promote_k=384", "overlap=double cluster=2x1"],
)
@pytest.mark.parametrize("problem", [PROBLEM, parse_problem("512x512x512", a_layout="col", b_layout="row")])
def test_samples_and_their_neighbours_are_legal_and_keep_the_pins(settings, problem):
    space, rng = space_for(settings, problem), random.Random(0)
    for _ in range(4):
        config = space.sample(rng)
        assert space.home(config).config(space.point(config)) == config
        for each in (config, *space.neighbours(config)):
            assert check(space.plan(each)) == []
            assert all(getattr(each, knob) == value for knob, value in space.pins.items())


def test_the_44_proven_configurations_are_in_the_space():
    cooperative = [(256, n) for n in (128, 160, 192, 208)] + [(128, 224), (128, 256)]
    pingpong = [(128, n) for n in (128, 160, 192, 208)] + [(192, 128)]
    kinds = [("cooperative", 2, tile) for tile in cooperative] + [("pingpong", 1, tile) for tile in pingpong]
    space, configs = space_for(), set()
    for (schedule, groups, (m, n)), cluster, swap in product(kinds, [(1, 2), (2, 1)], [False, True]):
        point = {"warps": (4 * groups, 1), "instr_n": n, "repeats_m": m // 64 // groups}
        point |= {"schedule": schedule, "cluster": cluster, "swap": swap}
        config = space.regions[0].legal({axis.name: axis.usual for axis in space.axes} | point)
        assert (config.tile, config.stages >= 3) == ((m, n, 64), True)
        configs.add(config)
    assert len(configs) == 44
    widest = [config for config in configs if config.tile[1] == 208 and config.cluster == (2, 1)]
    assert [build(space.plan(config)).report.rejection for config in widest] == [None] * 4


@pytest.mark.parametrize(
    ("shape", "settings", "implied"),
    [
        ("4096x4096x4096", "split_k=8", {"reduce": "cluster"}),
        ("1x4096x4096", "tile=64x64x64 stages=16", {"a_rows": 16}),
        ("4096x4096x4096", "tile=256x192x64 warps=8x1 a_from=registers unroll=2", {"commit_k": 16}),
        (
            "4096x4096x4096",
            "tile=128x256x64 warps=8x1 stages=2 unroll=2 release=late commit_k=step",
            {"in_flight": 0},
        ),
        ("4096x4096x4096", "tile=128x128x64 overlap=halves promote_k=512", {"unroll": 8}),
        ("4096x4096x4096", "tile=128x256x64 stages=9", {}),
    ],
)
def test_pins_that_need_another_knob_off_its_default(shape, settings, implied):
    pins = parse_pins([settings])
    assert with_implied(parse_problem(shape), GPU, pins) == pins | implied


def test_many_broken_pins_still_have_a_nearest():
    pins = parse_pins(
        ["cluster=4x4 split_k=2 stream_k=yes a_rows=16 commit_k=24 tile=128x256x64 stages=9 group=4"]
    )
    nearest = nearest_legal(PROBLEM, GPU, pins)
    assert check(space_for().plan(nearest)) == []
    assert (nearest.tile, nearest.group) == ((128, 256, 64), 4)


def test_the_opening_tries_each_technique_that_might_win():
    space = space_for("swizzle=128 instr=64x128x16", parse_problem("256x256x16384"))

    def cost(config):
        return predict(space.plan(config)).time_us ** 0.5  # which brings both reductions within reach

    guesses = best_guesses(space, cost)
    first = opening(guesses, cost)
    assert first[0] == guesses[0]
    assert {config.reduce for config in first if config.split_k > 1} == {"workspace", "cluster"}


def test_pruning_part_way_loses_no_legal_config():
    values = {axis.name: [axis.usual] for axis in space_for().axes} | {
        "swap": [False, True],
        "warps": [(4, 1), (8, 1)],
        "instr_n": [64, 200, 256],
        "repeats_m": [1, 2],
        "tile_k": [32, 64],
        "promote_k": [64, None],
        "unroll": [1, 2],
        "schedule": ["cooperative", "pingpong"],
        "cluster": [(1, 1), (2, 1)],
        "in_flight": [1, 2],
        "overlap": ["none", "halves", "double"],
    }
    space = Space(parse_problem("512x512x512", b_layout="row"), GPU, {}, values)
    points = [{}]
    for axis in space.axes:
        points = [point | {axis.name: value} for point in points for value in axis.values]
    legal = {config for config in map(space.candidates[0].config, points) if not check(space.plan(config))}
    assert set(space.shuffled(random.Random(0))) == legal
    assert 0 < len(legal) < len(points)


@pytest.mark.parametrize(
    ("settings", "rule", "repair"),
    [
        ("instr=64x12x16", "instruction", "instr=64x16x16"),
        ("tile=256x256x64", "register_budget", "tile=256x208x64"),
        ("tile=128x256x64 stages=5", "shared_memory", "tile=128x256x64 stages=4"),
        ("tile=128x256x32 swizzle=128 stages=8", "swizzle_width", "tile=128x256x32 swizzle=64 stages=8"),
    ],
)
def test_an_empty_space_says_why_and_what_is_nearest(settings, rule, repair):
    assert [rejection.rule for rejection in space_for(settings).obstacles()] == [rule]
    nearest = nearest_legal(PROBLEM, GPU, parse_pins([settings]))
    assert check(space_for().plan(nearest)) == []
    assert {knob: getattr(nearest, knob) for knob in parse_pins([repair])} == parse_pins([repair])


def test_a_pairs_tile_is_restated_as_one_ctas():
    nearest = nearest_legal(PROBLEM, GPUS["b200"], parse_pins(["tile=256x256x64 stages=6"]))
    assert (nearest.instr, nearest.tile, nearest.stages) == ((256, 256, 16), (128, 256, 64), 6)
