"""Ask, train, tell: one study and its runner."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from steepest.comparison.costs import Cost, Forecast, format_time
from steepest.comparison.equal_time import foretold_lengths, measured_lengths, with_lengths
from steepest.comparison.progress import Display
from steepest.contenders.spaces import as_json
from steepest.errors import SteepestError
from steepest.records import UNTRAINED, Outcome, Planned, Run, count_trained
from steepest.runners.base import Extent, Runner, Subject
from steepest.study.designs.budgeted import smallest_budget
from steepest.study.designs.choice import MAX_RUNS, Plan, outlook
from steepest.study.study import Opener, Study

Callback = Callable[[Run], object]

TIME_MARGIN = 0.85  # of a time is given to runs, as their estimate is rough and rounds leave workers idle
JOBS_FOR_EACH_WORKER = 4  # in a round of a timed grid


@dataclass
class Conductor:
    runner: Runner
    plan: Plan
    opener: Opener
    command: str
    display: Display
    callbacks: Sequence[Callback]
    allowed: float  # seconds, as the user gave them
    deadline: float  # on the monotonic clock

    def __post_init__(self) -> None:
        self.forecast = Forecast(self.runner)

    def open(self, folder: Path | None) -> Study:
        """A time becomes a count of runs, which is stored so that the same call makes the same study."""
        subject = self._subject(folder)
        if self.allowed == math.inf:
            return self.opener(subject, self.plan, folder, self.command)
        if self.plan.is_grid:
            plan = replace(self.plan, round_runs=JOBS_FOR_EACH_WORKER * self.runner.workers)
            return self.opener(subject, plan, folder, self.command)
        with closing(self.opener(subject, replace(self.plan, runs=None), None, "")) as draft:
            least, first = smallest_budget(draft.searches), draft.round
        with closing(self.opener(subject, replace(self.plan, runs=least), folder, "")) as study:
            if (runs := study.recall(name := f"runs in {self.allowed:g} s")) is None:
                each = self._seconds_each(study, first)
                runs = min(
                    MAX_RUNS, int(TIME_MARGIN * (self.deadline - time.monotonic()) / each) + study.told + study.reused
                )
                if runs < least:
                    raise self._too_short(f"the smallest study, of {least} runs,", each * least / TIME_MARGIN)
                study.remember(name, runs)
        return self.opener(subject, replace(self.plan, runs=min(runs, self.plan.runs or runs)), folder, self.command)

    def _subject(self, folder: Path | None) -> Subject:
        subject = self.runner.subject
        if self.plan.equal != "time":
            return subject
        baseline = self.plan.baseline_of(list(subject.entrants), subject.baseline) or ""
        if folder is None:
            return with_lengths(subject, foretold_lengths(self.runner, baseline))
        return with_lengths(subject, measured_lengths(self.runner, baseline, folder, self.display.say))

    def cost(self, study: Study) -> Cost:
        """What is left of it. Refuses a time in which a grid cannot complete one repeat."""
        subject, left, repeats = self.runner.subject, study.left, None
        self.forecast.look_at(study.round)
        if self.plan.is_grid:
            repeats, trials = study.plan.grid_size()
            if left and self.allowed < math.inf:
                entered = (each for each in study.searches if each.name in study.design.expected)
                in_repeat = sum(trials if each.space or each.start_rate else 1 for each in entered)
                fitting = (self.deadline - time.monotonic()) / (each := self._seconds_each(study, study.round))
                if (unfit := max(0, math.ceil((study.left - fitting) / in_repeat))) >= repeats:
                    raise self._too_short("even one repeat", each * (study.left - (repeats - 1) * in_repeat))
                repeats, left = repeats - unfit, max(0, study.left - unfit * in_repeat)
        wide = count_trained(study.round)
        where = subject.environment
        device = {"cpu": "the CPU", "cuda": where.get("hardware", "")}.get(where["device"], where["device"])
        workers, seconds = min(self.runner.workers, max(1, wide)), self.forecast.seconds(left, wide)
        facts, optimizers = subject.facts, len(study.design.expected)
        shown = outlook(study.plan, study.searches)
        steps = facts.steps if self.plan.equal == "steps" else None
        return Cost(facts.name, optimizers, repeats, left, steps, workers, seconds, device, shown)

    def conduct(self, study: Study) -> None:
        """To the end, or until a round is not expected to end in time."""
        while due := study.upcoming():
            self.forecast.look_at(study.round)
            wide = count_trained(due)
            if study.told and time.monotonic() + (self.forecast.seconds(wide, wide) or 0) > self.deadline:
                self.display.say("The time is up. The same command carries on.")
                return
            self._train(study, study.ask())

    def _train(self, study: Study, due: list[Planned]) -> None:
        def finish(runs: Sequence[Planned], outcomes: Sequence[Outcome]) -> None:
            study.tell_together(runs, outcomes)
            self.forecast.note(runs, outcomes)
            self.display.show(runs[0], study.told, study.left, self.forecast.seconds(study.left, len(due)))
            for run, outcome in zip(runs, outcomes, strict=True):
                for callback in self.callbacks if run.name != UNTRAINED else ():
                    callback(Run(run.name, run.repeat, run.trial, as_json(run.settings), outcome, run.stage))

        self.display.show(due[0], study.told, study.left, self.forecast.seconds(study.left, len(due)))
        self.runner.train(study.round, due, Extent(sum(study.design.expected.values()), study.left), finish)

    def _seconds_each(self, study: Study, round: Sequence[Planned]) -> float:
        """Of the clock, for each run in rounds like this. Where no probe can tell, the study's first runs do."""
        self.forecast.look_at(round)
        for outcome in study.outcomes if self.forecast.each is None and not self.forecast.ended else ():
            self.forecast.note(round[:1], [outcome])
        while (seconds := self.forecast.seconds(1, len(round))) is None and study.upcoming():
            self._train(study, study.upcoming()[:1])
        return max(seconds or max(each.worker_seconds for each in study.outcomes), 1e-6)

    def _too_short(self, what: str, seconds: float) -> SteepestError:
        spent = self.allowed - (self.deadline - time.monotonic())
        return SteepestError(
            f"The time allowed is too short: {what} needs about {format_time(1.1 * (seconds + max(0, spent)) + 1)}. "
            "Allow that, or take fewer optimizers or shorter runs."
        )
