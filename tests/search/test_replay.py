"""The replay's book-keeping, on made-up times. They say nothing of how good the search is."""

import json

from benchmarks import replay
from mmatune.bench.checklist.rows import append_row
from mmatune.bench.checklist.steps import Item
from mmatune.bench.landscapes import sub_grid
from mmatune.bench.suite import quick_suite
from tests.search.test_space import GPU


def record(folder, plans):
    folder.mkdir()
    (folder / "machine.json").write_text(json.dumps({"target": {"gpu": "h100"}}))
    for plan in plans:
        row = {"status": "ok", "time_us": 10.0 + abs(plan.config.instr[1] - 64)}
        append_row(folder / "record.csv", Item(plan.problem, "first", plan, None).key | row)


def test_each_landscape_is_a_few_hundred_configs():
    assert [100 < len(sub_grid(problem, GPU)) < 600 for problem in quick_suite()[:6]] == [True] * 6


def test_every_strategy_is_replayed_on_a_complete_grid(tmp_path, capsys):
    record(tmp_path / "h100", sub_grid(quick_suite()[2], GPU))
    assert replay.main(tmp_path, seeds=1) == 0
    assert capsys.readouterr().out.count("median regret 0.0%") == 4


def test_nothing_is_judged_without_a_complete_grid(tmp_path, capsys):
    replay.main(tmp_path)
    assert "not judged" in capsys.readouterr().out
    record(tmp_path / "h100", sub_grid(quick_suite()[2], GPU)[:20])
    replay.main(tmp_path)
    assert "skipped" in capsys.readouterr().out
