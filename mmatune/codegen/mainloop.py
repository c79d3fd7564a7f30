"""A consumer's main loop: the plan's order of operations, spelled as PTX."""

from collections.abc import Callable, Mapping, Sequence

from mmatune.codegen.builder import Builder, Reg, Value
from mmatune.codegen.hopper import Wgmma, wgmma_group, wgmma_wait
from mmatune.codegen.operands import Descriptors, Fragments
from mmatune.codegen.ring import Cursor, Releaser, Ring
from mmatune.codegen.threads import Consumer
from mmatune.plan import Plan
from mmatune.plan.order import Block, Op

# A warpgroup's part of the tile. Each list is a band of 64 rows, with four registers for every 8 columns.
Accumulator = list[list[Reg]]


def clear(registers: Sequence[Reg]) -> None:
    for register in registers:
        register.set("0f00000000")


def add_into(ptx: Builder, totals: Sequence[Reg], addends: Sequence[Reg]) -> None:
    for total, addend in zip(totals, addends, strict=True):
        ptx.emit("add.rn.f32", total, total, addend)


class MainLoop:
    def __init__(
        self, ptx: Builder, plan: Plan, ring: Ring, cursor: Cursor, releaser: Releaser, thread: Consumer
    ) -> None:
        self._ptx, self._plan, self._loop = ptx, plan, plan.loop
        self._cursor, self._releaser = cursor, releaser
        a_type, b_type = map(plan.problem.dtype, plan.tensors)
        self._mma = Wgmma(
            plan.config.instr, a_type, b_type, plan.problem.acc, (not plan.a.k_major, not plan.b.k_major)
        )
        a = ring.data + thread.part_m * plan.a.offset(plan.part[0], 0)
        b = ring.data + plan.a.nbytes + thread.part_n * plan.b.offset(plan.part[1], 0)
        self._a: Descriptors | Fragments = (
            Fragments(ptx, plan.a, a, plan.stage_bytes, thread)
            if self._loop.fragment_buffers
            else Descriptors(ptx, plan.a, a, plan.stage_bytes)
        )
        self._b = Descriptors(ptx, plan.b, b, plan.stage_bytes)
        self._partials = [self._accumulator() for _ in range(self._loop.partials)]
        self._total = self._partials[0] if plan.config.promote_k is None else self._accumulator()

        # Where the emission of a pass has got to.
        self._slots: dict[int, Reg] = {}
        self._loaded: dict[int, Mapping[tuple[int, int], Reg | Sequence[Reg]]] = {}
        self._started: Reg | None = None
        self._issued = self._retired = 0

    def _accumulator(self) -> Accumulator:
        return [
            [self._ptx.reg("f32") for _ in range(self._plan.part[1] // 2)]
            for _ in range(self._plan.repeats[0])
        ]

    def compute(self, passes: Reg, all_issued: Callable[[], None]) -> Accumulator:
        """`all_issued` is emitted as early as it is known that the tile has no more wgmmas to issue."""
        promote_k = self._plan.config.promote_k
        if promote_k is None:
            self._run(passes, all_issued)
            return self._total
        for band in self._total:
            clear(band)
        if self._loop.promotes:
            self._run(passes, all_issued)
            return self._total
        each = promote_k // self._plan.body_k
        with self._ptx.loop("promotion", 0, passes, each) as done:
            self._run((passes - done).at_most(each), lambda: None)
            for total, partial in zip(self._total, self._partials[0], strict=True):
                add_into(self._ptx, total, partial)
        all_issued()
        return self._total

    def _run(self, passes: Reg, all_issued: Callable[[], None]) -> None:
        ptx, loop = self._ptx, self._loop
        carried = {op.of: ptx.variable(0) for op in loop.drain if op.kind == "release"}
        self._slots = dict(carried)
        with ptx.loop("pass", 0, passes) as index:
            self._started = None if loop.promotes else index > 0
            self._emit(loop.body)
            for step, slot in carried.items():
                slot.set(self._slots[step + loop.steps])
        all_issued()
        self._started = None
        self._emit(loop.drain)

    def _emit(self, ops: Sequence[Op]) -> None:
        self._issued, self._retired = -1, -len(self._loop.groups) - 1
        emitters = {
            "acquire": self._acquire,
            "load": self._load,
            "issue": self._issue,
            "retire": self._retire,
            "release": self._release,
            "promote": self._promote,
        }
        for op in ops:
            emitters[op.kind](op.of)

    def _block(self, accumulator: Accumulator, block: Block) -> list[Reg]:
        width = self._mma.shape[1] // 2
        return accumulator[block[0]][block[1] * width : (block[1] + 1) * width]

    def _acquire(self, step: int) -> None:
        self._slots[step] = self._cursor.acquire()

    def _load(self, g: int) -> None:
        group = self._loop.groups[g]
        self._loaded[g] = self._a.at(
            self._slots[group.step], [band * self._mma.shape[0] for band in group.bands], group.ks
        )

    def _issue(self, g: int) -> None:
        group, (m, n, _) = self._loop.groups[g], self._mma.shape
        if not self._loop.fragment_buffers:
            self._load(g)
        a = self._loaded.pop(g)
        b = self._b.at(self._slots[group.step], sorted({j * n for _, j in group.blocks}), group.ks)
        # A sum starts through scale-d, and not by zeroing. One that spans passes starts only in the first.
        keep: Value = (self._started or 0) if group.opens else 1
        with wgmma_group(self._ptx):
            for k in group.ks:
                for i, j in group.blocks:
                    d = self._block(self._partials[group.partial], (i, j))
                    self._mma.issue(self._ptx, d, a[i * m, k], b[j * n, k], keep if k == group.ks[0] else 1)
        self._issued = g

    def _retire(self, g: int) -> None:
        if g > self._retired:  # groups finish in order
            wgmma_wait(self._ptx, pending=self._issued - g)
            self._retired = g

    def _release(self, step: int) -> None:
        self._releaser.release(self._slots[step], when=self._started if step < 0 else None)

    def _promote(self, g: int) -> None:
        group = self._loop.groups[g]
        for block in group.blocks:
            add_into(
                self._ptx, self._block(self._total, block), self._block(self._partials[group.partial], block)
            )
