"""The order of the main loop, for every setting of its knobs."""

from itertools import product

from mmatune.plan.families.wgmma_order import LoopKnobs, Op, dependencies, order

KNOBS = [
    LoopKnobs(64, 16, (2, 1), *rest)
    for rest in product(
        (None, 32, 64),
        (1, 2),
        (1, 2, 3),
        (None, 16, 32),
        (0, 1, 2),
        ("early", "late"),
        ("none", "halves", "double"),
        ("shared", "registers", "registers_ahead"),
    )
    if rest[0] or (rest[1], rest[6]) == (1, "none")
]


def flattened(loop, passes):
    """The operations of several passes and the drain, each with the pass that it belongs to."""
    for at in range(passes + 1):
        for op in loop.body if at < passes else loop.drain:
            span = loop.steps if op.kind in ("acquire", "release") else len(loop.groups)
            if op.of >= 0:
                yield at, op
            elif at:
                yield at - 1, Op(op.kind, op.of + span)


def test_every_order_does_each_operation_once_and_after_what_it_needs():
    for knobs in KNOBS:
        loop = order(knobs)
        needs = dependencies(loop.groups, loop.promotes, loop.fragment_buffers)
        done = list(flattened(loop, 2))
        assert sorted(done) == sorted(product(range(2), needs)), knobs
        place = {entry: index for index, entry in enumerate(done)}
        assert all(place[at, need] < place[at, op] for at, op in done for need in needs[op]), knobs
        assert not (loop.drain and (loop.promotes or loop.fragment_buffers)), knobs


def test_the_knobs_reach_many_orders():
    assert len({(order(knobs).body, order(knobs).groups) for knobs in KNOBS}) > 400


def test_the_usual_loop_keeps_one_group_in_flight():
    loop = order(LoopKnobs(64, 16, (1, 1), None, 1, 1, None, 1, "early", "none", "shared"))
    assert loop.body == (Op("acquire", 0), Op("issue", 0), Op("retire", -1), Op("release", -1))
    assert loop.stages_held == 2


def test_blocks_that_take_turns_share_a_partial_and_hold_their_interval_of_stages():
    loop = order(LoopKnobs(64, 16, (2, 1), 128, 2, 2, None, 1, "early", "none", "shared"))
    assert [(group.step, group.blocks) for group in loop.groups] == [
        (step, ((band, 0),)) for band in (0, 1) for step in (0, 1)
    ]
    assert (loop.partials, loop.stages_held) == (1, 2)
    assert loop.body.index(Op("promote", 1)) < loop.body.index(Op("issue", 2))
