"""From a search's trials to a checked winner."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from mmatune.api.brief import Brief
from mmatune.api.machine import Machine
from mmatune.api.trials import assembled, failed
from mmatune.api.workshop import Workshop
from mmatune.errors import NoAnswerError
from mmatune.launch import Kernel
from mmatune.problem import Problem
from mmatune.records import Baseline, Counts, Leader, Refusal, Result, Trial
from mmatune.runtime.card import Card
from mmatune.runtime.values import Failure, Final, Timing
from mmatune.search.model import predict
from mmatune.verify.rehearsal import rehearse

FINALISTS = 6


@dataclass(frozen=True)
class _Finalist:
    trial: Trial
    kernel: Kernel
    time_us: float
    spread_us: float | None = None


def peers(problem: Problem) -> tuple[str, ...]:
    """cuBLAS promotes fp8 sums unless it is told to be fast, so both ways are timed."""
    return ("cublas", "cublas-fast-accum") if problem.a in ("e4m3", "e5m2") else ("cublas",)


def baselines_of(final: Final, winner_us: float) -> tuple[Baseline, ...]:
    return tuple(
        Baseline(name, timing.time_us, timing.spread_us, timing.time_us / winner_us)
        if isinstance(timing, Timing)
        else Baseline(name, detail=timing.detail)
        for name, timing in final.baselines.items()
    )


class Finals:
    """Assembles the leaders, races them if there is a card, and emulates the winner.

    A trial whose standing changes here, by a spill for one, is handed to `record`.
    """

    def __init__(
        self,
        brief: Brief,
        machine: Machine,
        workshop: Workshop,
        card: Card | None,
        trials: Iterable[Trial],
        record: Callable[[Trial], None] = lambda _: None,
    ) -> None:
        self._brief, self._machine, self._workshop, self._card = brief, machine, workshop, card
        self._trials = {trial.config: trial for trial in trials}
        self._record = record

    def settle(
        self, new: int, baselines: Sequence[str] = (), size: int = FINALISTS
    ) -> tuple[Result, list[Kernel]]:
        """`new` is how many of the trials this run evaluated."""
        while True:
            finalists, final = self._assemble_leaders(size), None
            if self._card:
                final = self._card.final([f.kernel for f in finalists], baselines=baselines)
                finalists = self._retimed(finalists, final)
            while finalists:
                finalists = self._ranked(finalists)
                winner = finalists[0]
                rehearsal = rehearse(self._brief.space.plan(winner.trial.config), winner.kernel.ptx)
                if rehearsal.ok:
                    return self._result(finalists, final, rehearsal.detail, new), [
                        f.kernel for f in finalists
                    ]
                self._update(failed(finalists.pop(0).trial, "emulator", rehearsal.detail))

    def _update(self, trial: Trial) -> None:
        if trial != self._trials[trial.config]:
            self._trials[trial.config] = trial
            self._record(trial)

    def _assemble_leaders(self, size: int) -> list[_Finalist]:
        timed = [(trial.time_us, trial) for trial in self._trials.values() if trial.time_us is not None]
        waiting = sorted(timed, key=lambda pair: pair[0])
        finalists: list[_Finalist] = []
        while waiting and len(finalists) < size:
            for _, trial in waiting[: size - len(finalists)]:
                self._workshop.order(self._brief.space.plan(trial.config))
            time_us, trial = waiting.pop(0)
            built = self._workshop.collect(self._brief.space.plan(trial.config))
            self._update(trial := assembled(trial, built))
            if trial.status == "ok":
                finalists.append(_Finalist(trial, built.kernel, time_us))
        if not finalists:
            reasons = "; ".join(f"{r.count} x {r.reason} ({r.example})" for r in self._refusals("failed"))
            raise NoAnswerError(f"no config for {self._brief.problem} passed its checks: {reasons}")
        return finalists

    def _retimed(self, finalists: list[_Finalist], final: Final) -> list[_Finalist]:
        """The least of many noisy times is biased, so the leaders keep only their times from the final."""
        survivors = []
        for finalist, timing in zip(finalists, final.timings, strict=True):
            if isinstance(timing, Failure):
                self._update(failed(finalist.trial, timing.kind, timing.detail))
            else:
                survivors.append(_Finalist(finalist.trial, finalist.kernel, timing.time_us, timing.spread_us))
        return survivors

    @staticmethod
    def _tied(finalists: list[_Finalist]) -> list[_Finalist]:
        fastest = min(finalists, key=lambda f: f.time_us)
        return [f for f in finalists if f.time_us - fastest.time_us <= (fastest.spread_us or 0)]

    def _ranked(self, finalists: list[_Finalist]) -> list[_Finalist]:
        """Noise does not pick the winner: a tie goes to the lower error, then to the better prediction."""
        winner = min(
            self._tied(finalists),
            key=lambda f: (f.trial.rel_error, f.trial.predicted_us, str(f.trial.config)),
        )
        return [winner, *sorted((f for f in finalists if f is not winner), key=lambda f: f.time_us)]

    def _refusals(self, *statuses: str) -> list[Refusal]:
        details = defaultdict(list)
        for trial in self._trials.values():
            if trial.status in statuses:
                details[str(trial.reason)].append(str(trial.detail))
        return sorted(
            (Refusal(reason, len(all_), all_[0]) for reason, all_ in details.items()), key=lambda r: -r.count
        )

    def _leader(self, finalist: _Finalist, tied: bool) -> Leader:
        plan = self._brief.space.plan(finalist.trial.config)
        flops_per_s = plan.problem.flops / finalist.time_us * 1e6
        return Leader(
            config=plan.config,
            time_us=finalist.time_us,
            spread_us=finalist.spread_us,
            tflops=flops_per_s / 1e12,
            peak_share=flops_per_s / plan.gpu.peak_flops(plan.input_size),
            rel_error=self._brief.error(plan.config),
            registers=finalist.trial.registers,
            shared_bytes=plan.shared_bytes,
            bound=predict(plan).bound,
            tied=tied,
        )

    def _result(self, finalists: list[_Finalist], final: Final | None, rehearsal: str, new: int) -> Result:
        tied = self._tied(finalists)
        leaders = tuple(self._leader(f, len(tied) > 1 and f in tied) for f in finalists)
        statuses = [trial.status for trial in self._trials.values()]
        rejected = statuses.count("illegal")
        return Result(
            problem=self._brief.problem,
            target=self._machine.target,
            config=leaders[0].config,
            measured=final is not None,
            time_us=leaders[0].time_us,
            rel_error=leaders[0].rel_error,
            checked_on="gpu" if final else "emulator",
            trials=Counts(new, len(statuses) - rejected - new, rejected, statuses.count("failed")),
            leaders=leaders,
            baselines=baselines_of(final, leaders[0].time_us) if final else (),
            refusals=(*self._brief.refusals, *self._refusals("illegal", "failed")),
            notes={"emulator": rehearsal}
            | (final.notes if final else {"predicted": self._machine.why_predicted}),
        )


def with_counts(result: Result, new: int) -> Result:
    total = result.trials.new + result.trials.reused
    return replace(result, trials=replace(result.trials, new=new, reused=total - new))
