"""The search loop, on a made-up landscape. These tests are of its book-keeping, not of its quality."""

from mmatune.config import DEFAULTS, format_pins
from mmatune.records import Trial
from mmatune.search.proposer import Proposer
from mmatune.tuning.job import Budget
from mmatune.tuning.search import explore
from tests.search.test_space import space_for


def cost(config):
    return 1 + 50 / config.stages  # blind to N, which the times are not


class Landscape:
    def __init__(self):
        self.submitted, self.most_ahead = [], 0

    def submit(self, config):
        self.submitted.append(config)
        self.most_ahead = max(self.most_ahead, len(self.submitted))

    def cancel(self):
        self.submitted.clear()

    def next_done(self):
        if not self.submitted:
            return None
        config = self.submitted.pop(0)
        if config.swizzle == 32:
            return Trial(config, "failed", "fault")
        return Trial(config, "ok", time_us=1 + abs(config.instr[1] - 200) + 50 / config.stages)


def run(space, trials=None, seconds=None, history=(), guesses=(), seed=0, landscape=None):
    proposer = Proposer(space, cost, guesses, seed + len(history))
    return list(explore(space, proposer, landscape or Landscape(), Budget(trials, seconds), history))


def test_illegal_and_repeated_proposals_use_none_of_the_budget():
    trials = run(space_for(), 40)
    assert sum(trial.counts for trial in trials) == 40
    assert {trial.status for trial in trials} == {"ok", "illegal", "failed"}
    assert len({trial.config for trial in trials}) == len(trials)


def test_a_seed_fixes_the_search():
    assert run(space_for(), 10) == run(space_for(), 10) != run(space_for(), 10, seed=1)


def test_the_guesses_go_first_and_work_is_submitted_ahead():
    space, landscape = space_for(), Landscape()
    guesses = list(space.walk(["instr_n"]))[:5]
    trials = run(space, 20, guesses=guesses, landscape=landscape)
    assert [trial.config for trial in trials if trial.counts][:5] == guesses
    assert landscape.most_ahead > 1
    assert landscape.submitted == []


def test_a_resumed_search_tops_up_to_the_total():
    first = run(space_for(), 12)
    second = run(space_for(), 20, history=first)
    assert sum(trial.counts for trial in second) == 8
    assert not {trial.config for trial in first} & {trial.config for trial in second}
    assert run(space_for(), 12, history=first) == []


def test_a_pinned_space_is_used_up():
    space = space_for(format_pins(DEFAULTS) + " instr=64x128x16 tile=128x128x64 warps=8x1 promote_k=never")
    everything = set(space.walk([axis.name for axis in space.axes]))
    assert {trial.config for trial in run(space, 10_000) if trial.counts} == everything


def test_results_correct_what_the_model_does_not_know():
    space = space_for("warps=8x1 swizzle=128")
    guesses = list(space.walk(["instr_n"]))[::-1]  # the narrowest first, and far from the best
    assert min(trial.time_us or 1e9 for trial in run(space, 40, guesses=guesses)) < 1 + 16 + 50 / 4


def test_a_search_in_which_everything_fails_ends_with_its_time():
    trials = run(space_for("swizzle=32"), seconds=1e-9)
    assert {trial.status for trial in trials if trial.counts} == {"failed"}


def test_trials_that_are_under_way_when_the_time_ends_are_kept():
    landscape = Landscape()
    landscape.cancel = lambda: None
    trials = run(space_for(), seconds=1e-9, landscape=landscape)
    assert (sum(trial.counts for trial in trials) >= landscape.most_ahead > 1, landscape.submitted) == (
        True,
        [],
    )


def test_a_spent_time_budget_still_gives_one_result():
    assert sum(trial.status == "ok" for trial in run(space_for(), seconds=1e-9)) == 1
