import csv

import pytest

from mmatune.isa.instructions import ARCHS, instructions, shapes
from tests.shared_data import SHARED, needs_shared


@needs_shared
@pytest.mark.parametrize("arch", ARCHS)
def test_the_table_holds_exactly_the_legal_rows(arch):
    with (SHARED / "legality" / "assembles.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["arch"] == arch and row["legal"] == "1"]
    expected = [
        (
            r["family"],
            int(r["m"]),
            int(r["n"]),
            int(r["k"]),
            r["a"],
            r["b"],
            r["acc"],
            r["sass"] == "emulated",
        )
        for r in rows
    ]
    ours = [(i.family, i.m, i.n, i.k, i.a, i.b, i.acc, i.emulated) for i in instructions(arch)]
    assert sorted(ours) == sorted(expected)


def test_wgmma_widths():
    assert [n for _, n, _ in shapes("sm_90a", "wgmma", "e4m3", "e5m2", "f32")] == list(range(8, 257, 8))
    assert (64, 40, 32) not in shapes("sm_90a", "wgmma", "s8", "s8", "s32")
    assert not shapes("sm_89", "wgmma", "f16", "f16", "f32")
