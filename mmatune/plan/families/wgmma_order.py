"""The main loop's body, as operations with dependencies, and the order that the knobs choose for them.

The knobs say only where each operation would like to be. It is placed there or, if something needs
it sooner, just ahead of that, so every setting gives an order that respects the dependencies. The
count in each `wgmma.wait_group` follows from the order.

With one group to a step, two steps to a body and one group in flight, the body is

    acquire 0, issue 0, retire -1, release -1, acquire 1, issue 1, retire 0, release 0

where a negative index is an operation carried over from the pass before.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise, product
from typing import Literal, NamedTuple

Kind = Literal["acquire", "load", "issue", "retire", "release", "promote"]
Block = tuple[int, int]

FRAGMENT_REGISTERS = 4  # of A, for one wgmma

# Among operations that want the same gap between two groups. A release unblocks the producer, so it is early.
_RANK: dict[Kind, int] = {"issue": 0, "retire": 1, "release": 2, "promote": 3, "acquire": 4, "load": 5}


class Op(NamedTuple):
    """`of` is a step for acquire and release, and a group for the rest. To retire a group is to wait for it."""

    kind: Kind
    of: int


class LoopKnobs(NamedTuple):
    """`promote_k` is None unless promotions fall inside the body."""

    tile_k: int
    instr_k: int
    repeats: Block
    promote_k: int | None
    turns: int
    unroll: int
    commit_k: int | None
    in_flight: int
    release: str
    overlap: str
    a_from: str


@dataclass(frozen=True)
class Group:
    """The wgmmas of one commit: each of `blocks` of the part, over the `ks` of a step.

    `partials` numbers the registers that each block is summed in, an instruction's worth at a time.
    `opens` and `closes` mark the first and last group of a sum.
    """

    step: int
    ks: range
    blocks: tuple[Block, ...]
    partials: range
    opens: bool
    closes: bool

    @property
    def bands(self) -> list[int]:
        """The 64-row bands of A that it reads."""
        return sorted({band for band, _ in self.blocks})


@dataclass(frozen=True)
class Loop:
    """`drain` follows the last pass, and finishes what that pass would have carried over."""

    steps: int
    groups: tuple[Group, ...]
    body: tuple[Op, ...]
    drain: tuple[Op, ...]
    promotes: bool
    partials: int
    fragment_buffers: int

    @property
    def fragment_registers(self) -> int:
        return self.fragment_buffers * FRAGMENT_REGISTERS * max(len(g.ks) * len(g.bands) for g in self.groups)

    @property
    def stages_held(self) -> int:
        """The most that a consumer holds at once. With a ring of fewer it would wait for itself."""
        held = most = sum(op.kind == "release" for op in self.drain)
        for op in self.body:
            held += (op.kind == "acquire") - (op.kind == "release")
            most = max(most, held)
        return most


def _groups(knobs: LoopKnobs) -> Iterator[Group]:
    """Each turn takes its blocks through a whole interval of K, and then leaves its registers to the next."""
    blocks = tuple(product(range(knobs.repeats[0]), range(knobs.repeats[1])))
    each, depth = len(blocks) // knobs.turns, knobs.tile_k * knobs.unroll
    parts = ((0, each // 2), (each // 2, each)) if knobs.overlap == "halves" and each > 1 else ((0, each),)
    run = knobs.promote_k or depth
    cuts = {k for size in (knobs.tile_k, run, knobs.commit_k or depth) for k in range(0, depth, size)}
    spans = list(pairwise([*sorted(cuts), depth]))
    for count, (opening, turn) in enumerate(product(range(0, depth, run), range(0, len(blocks), each))):
        partial = count % 2 * each if knobs.overlap == "double" else 0
        for start, stop in (span for span in spans if opening <= span[0] < opening + run):
            step, first = divmod(start, knobs.tile_k)
            ks = range(first, first + stop - start, knobs.instr_k)
            for low, high in parts:
                own = blocks[turn + low : turn + high], range(partial + low, partial + high)
                yield Group(step, ks, *own, opens=start == opening, closes=stop % run == 0)


def dependencies(groups: tuple[Group, ...], promotes: bool, fragment_buffers: int) -> dict[Op, list[Op]]:
    """Every operation of one pass, with those that must come before it."""
    needs: dict[Op, list[Op]] = {}

    def retired(g: int) -> Op:
        needs[Op("retire", g)] = [Op("issue", g)]
        return Op("retire", g)

    emptied: dict[range, Op] = {}  # the last promotion out of these registers
    added: dict[tuple[Block, ...], Op] = {}  # the last promotion into these, since f32 adds do not commute
    last_readers = {group.step: g for g, group in enumerate(groups)}
    for g, group in enumerate(groups):
        acquire, issue = Op("acquire", group.step), Op("issue", g)
        needs[acquire] = [Op("acquire", group.step - 1)] if group.step else []
        needs[issue] = [Op("issue", g - 1), acquire] if g else [acquire]
        if group.opens and (promotion := emptied.get(group.partials)):
            needs[issue].append(promotion)
        if fragment_buffers:
            needs[Op("load", g)] = (
                [acquire, retired(g - fragment_buffers)] if g >= fragment_buffers else [acquire]
            )
            needs[issue].append(Op("load", g))
        if promotes and group.closes:
            needs[Op("promote", g)] = [retired(g), *([added[group.blocks]] if group.blocks in added else [])]
            emptied[group.partials] = added[group.blocks] = Op("promote", g)
        if last_readers[group.step] == g:
            needs[Op("release", group.step)] = [retired(g)]
    return needs


@cache
def order(knobs: LoopKnobs) -> Loop:
    groups = tuple(_groups(knobs))
    promotes = knobs.promote_k is not None
    ahead = knobs.a_from == "registers_ahead"
    buffers = 0 if knobs.a_from == "shared" else min(2 + ahead, len(groups))
    needs = dependencies(groups, promotes, buffers)

    def wish(op: Op) -> int:
        """The group that the operation would follow."""
        if op.kind == "acquire":
            return next(g for g, group in enumerate(groups) if group.step == op.of) - 1
        if op.kind == "release":
            return wish(needs[op][0]) + (knobs.release == "late")
        return (
            op.of
            + {"load": -1 - ahead, "issue": 0, "retire": knobs.in_flight, "promote": knobs.in_flight}[op.kind]
        )

    # ptxas serialises every wgmma if one is in flight across the back edge of a loop that touches its registers.
    may_carry = not (promotes or buffers)
    carried = {op for op in needs if may_carry and wish(op) >= len(groups)}

    def last_pass(op: Op) -> Op:
        return Op(op.kind, op.of - (knobs.unroll if op.kind == "release" else len(groups)))

    wishes = {op: wish(op) for op in needs if op not in carried}
    wishes |= {last_pass(op): min(wish(op) - len(groups), len(groups) - 1) for op in carried}
    needs |= {last_pass(op): [last_pass(need) for need in needs[op] if need in carried] for op in carried}

    placed: dict[Op, None] = {}

    def place(op: Op) -> None:
        if op not in placed:
            for need in needs[op]:
                place(need)
            placed[op] = None

    for op in sorted(wishes, key=lambda op: (wishes[op], _RANK[op.kind], op.of)):
        place(op)
    drain = sorted((last_pass(op) for op in carried), key=lambda op: (_RANK[op.kind], op.of))
    partials = max(group.partials.stop for group in groups)
    return Loop(knobs.unroll, groups, tuple(placed), tuple(drain), promotes, partials, buffers)
