import io
import re

import pytest
from msgspec.structs import replace
from rich.console import Console

from mmatune.records import OVERFLOW, Counts, FrontPoint, Result, Target
from mmatune.report.front import print_front
from mmatune.report.plot import Mark, plot
from mmatune.tuning.front import pareto
from tests.kernels import plan_for

PLAN = plan_for()


def point(promote_k, time_us, error, measured=False):
    return FrontPoint(replace(PLAN.config, promote_k=promote_k), time_us, error, measured)


def printed(front, winner, max_error=1e-3):
    target = Target("h100", "sm_90a", "13.5")
    result = Result(
        PLAN.problem, target, winner.config, winner.measured, winner.time_us, winner.rel_error, "emulator",
        Counts(1, 0, 0, 0), max_error=max_error, front=tuple(front),
    )  # fmt: skip
    out = Console(file=io.StringIO(), width=80, markup=False)
    print_front(out, result)
    return out.file.getvalue()


def test_the_plot_places_each_mark_and_the_budget():
    marks = [Mark("A", 0, 170), Mark("B*", 1e-4, 120), Mark("C", 1e-2, 100)]
    assert plot(marks, 1e-3, 40) == [
        "                     budget",
        "170.0 µs |A             :",
        *["         |              :"] * 4,
        "         |     B*       :",
        "         |              :",
        "100.0 µs |              :        C",
        "         ++----+--------+--------+------",
        "   error  0    1e-4     1e-3     1e-2",
    ]


def test_marks_in_one_place_do_not_hide_each_other():
    lines = plot([Mark(label, 1e-6, 5) for label in "ABC"], 1e-2, 60)
    assert all(label in lines[1] for label in "ABC")
    assert lines[0].endswith("budget ->")


@pytest.mark.parametrize("budget", [None, 0.0, 1e-30, 1e-3, 1e300])
def test_the_report_fits_80_columns_whatever_the_range(budget):
    front = [point(32, 1e7, 0.0), point(64, 20, 1e-17), point(None, 1, OVERFLOW)]
    text = printed(front, front[1], budget)
    assert max(map(len, text.splitlines())) <= 80
    assert "overflow" in text


def test_the_legend_gives_the_price_and_the_settings():
    front = [point(32, 150, 4e-5), point(128, 100, 5e-4), point(None, 90, 0.1)]
    text = " ".join(printed(front, front[1]).split())
    assert "predicted µs" in text
    assert "A 150.0 +50.0% 4.0e-05 promote_k=32" in text
    assert re.search(r"B\* 100\.0 5\.0e-04 \D*winner\D* promote_k=128", text)
    assert "C 90.00 -10.0% 1.0e-01 over budget: promote_k=never" in text


def test_a_prediction_among_measurements_is_marked():
    front = [point(128, 100, 5e-4, measured=True), point(None, 90, 0.1)]
    text = " ".join(printed(front, front[0]).split())
    assert "b ~90.00" in text
    assert re.search(r"~[^.]* predicted[^.]* not measured", text)


def test_one_point_needs_no_plot():
    exact = point(None, 9, 0.0)
    first, *rest = printed([exact], exact).strip().splitlines()
    assert "exact" in first and not any("|" in line for line in rest)


def test_only_points_that_are_worth_their_price_are_kept():
    winner, tighter, looser = point(128, 100, 5e-4), point(32, 150, 4e-5), point(None, 90, 0.1)
    worthless = [
        point(16, 200, 3.9e-5),
        point(256, 99.9, 1e-3),
        point(512, 95, 0.2),
        point(8, 1, OVERFLOW),
        point(24, 89.9, 0.5),
        point(96, 98, 5.1e-4),
    ]
    assert pareto(winner, [looser, *worthless, tighter]) == [tighter, winner, looser]


def test_a_prediction_never_displaces_a_measurement():
    winner, timed = point(128, 100, 5e-4, True), point(64, 150, 1e-4, True)
    assert pareto(winner, [timed, point(48, 110, 1e-4)]) == [timed, winner]
    assert timed in pareto(winner, [timed, point(32, 110, 1e-5)])
