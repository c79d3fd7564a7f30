"""The search of tcgen05 kernels. One instruction covers a tile, so its M and N are all of the geometry."""

from mmatune.config import Pins
from mmatune.isa.families.tcgen05 import LANES, PAIR_M
from mmatune.search.axis import Axis
from mmatune.search.families.base import Effort, FamilySearch, Values

_WARPS = ((4, 1), (4, 2), (4, 4))


class Tcgen05Search(FamilySearch):
    most_stages = 16
    effort = Effort(200, 12)
    early_knobs = ("cluster", "ctas_per_sm", "accumulators")

    def geometry(self) -> list[Axis]:
        heights, widths = (tuple(sorted({shape[side] for shape in self.kind.shapes})) for side in (0, 1))
        return [
            Axis.of_knob("swap"),
            Axis("warps", "warps", _WARPS, (4, 2)),
            Axis("instr_m", "instr", heights, LANES),
            Axis("instr_n", "instr", widths, widths[-1]),
            Axis("repeats_m", "tile", (1,), 1),
            Axis("repeats_n", "tile", (1,), 1),
        ]

    def values(self) -> Values:
        return {"scheduler": ("static",)} if self.problem.groups else {}

    def techniques(self, axes: Values) -> list[list[Pins]]:
        return [
            [{"cluster": cluster} for cluster in ((2, 1), (1, 2), (2, 2))],
            [{"stream_k": True}, {"ctas_per_sm": 2}, {"accumulators": 4}],
        ]

    def restated(self, pins: Pins) -> Pins:
        """CUTLASS and Triton name a pair's tile, and we name a CTA's."""
        if "tile" not in pins or pins["tile"][0] != PAIR_M:
            return pins
        _, n, k = pins["tile"]
        return {**pins, "instr": (PAIR_M, n, self.kind.depth), "tile": (LANES, n, k)}

    def landscape(self, *, small: bool) -> Values:
        values: Values = {"warps": [(4, 2)], "spare_stages": [0, 2]}
        if small:
            return {**values, "swap": [False, True], "instr_m": [64, 128], "instr_n": [16, 32, 64, 128]}
        return {
            **values,
            "instr_m": [128, 256],
            "instr_n": [128, 192, 224, 256],
            "cluster": [(1, 1), (2, 1), (2, 2)],
            "accumulators": [1, 2],
            "scheduler": ["static", "launch_control"],
        }


SEARCH = Tcgen05Search
