"""The driver of one study: ask, train, tell."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from steepest.comparison.costs import Cost, Forecast, format_time
from steepest.comparison.equal_time import foretold_lengths, measured_lengths, with_lengths
from steepest.comparison.options import CallOptions
from steepest.comparison.progress import Reporter
from steepest.comparison.runners import make_runner
from steepest.comparison.task_names import Trained
from steepest.comparison.weights import keep_weights
from steepest.contenders.resolved import ResolvedOptimizer
from steepest.contenders.spaces import as_json
from steepest.errors import SteepestError
from steepest.records import UNTRAINED, Outcome, Planned, Run
from steepest.results import Results
from steepest.runners.base import Extent, StudyContext, Subject
from steepest.runners.command.command import Command
from steepest.runners.task.runner import TaskRunner
from steepest.study.designs.adaptive import smallest_budget
from steepest.study.designs.choice import MAX_RUNS, Plan, searches_of
from steepest.study.loading import read_results
from steepest.study.state import Attempt, StudyState
from steepest.study.storage import folders
from steepest.study.storage.store import Store

TIME_MARGIN = 0.85  # of a time is given to runs, as their estimate is rough and rounds leave workers idle
JOBS_FOR_EACH_WORKER = 4  # in a round of a timed grid
HOPELESS_ATTEMPTS = 6  # So many failures with one error, and no other outcome, are not chance.


@contextmanager
def open_driver(task: Trained, folder: Path | None, options: CallOptions) -> Iterator["Driver"]:
    """Take charge of the folder, and check the task. With no folder it is a dry run, which writes nothing."""
    with nullcontext() if folder is None else folders.claim(folder):
        store = Store(folder, write=True)
        try:
            yield Driver(task, folder, store, options)
        finally:
            store.close(discard_if_empty=True)


class Driver:
    """Joins a task's runner to its study. Call `start`, and then `run`."""

    def __init__(self, task: Trained, folder: Path | None, store: Store, options: CallOptions) -> None:
        self.folder, self.store, self.options, self.display = folder, store, options, options.display
        self.results: Results | None = None  # set even if the study is interrupted
        self.has_trained = False
        self._failures: list[Attempt] = []  # of this call
        self._is_script = isinstance(task, Command)
        self._remarks: list[str] = []  # what a dry run would have said
        self._say = self._remarks.append if folder is None else self.display.say
        context = StudyContext(
            folder=folder,
            out=folder or Path(options.arguments.get("out") or "steepest-runs"),
            seed=options.plan.seed,
            say=self._say,
            check=self._check_budget,
            recall=partial(store.recall, "runner"),
            remember=partial(store.remember, "runner"),
            arguments=options.arguments,
            callbacks=options.callbacks,
        )
        with self.display.activity(f"Checking {task.name}"):
            self.runner = make_runner(task, options, context)
        self._forecast = Forecast(self.runner)
        self._reporter = Reporter(self.display, self._forecast)
        # Our own loop is warmed up by its checks, and follows any length.
        self._is_warm = self._obeys_length = isinstance(self.runner, TaskRunner)

    def start(self, plan: Plan, allowed: float, deadline: float) -> Cost:
        """Open the study, and return what is left of it.

        Args:
            plan: The call's, at this study's point on the axis if it has one.
            allowed: The seconds that the user gave to this study.
            deadline: When they end, on the monotonic clock.
        """
        self._allowed, self._deadline = allowed, deadline
        with self.display.activity("Starting"):
            self._check_budget(self.runner.subject.entrants)
            subject = self._subject(plan)
            if allowed < math.inf and plan.is_grid:
                plan = replace(plan, round_runs=JOBS_FOR_EACH_WORKER * self.runner.workers)
            elif allowed < math.inf:
                plan = replace(plan, runs=min(self._runs_in_time(subject, plan), plan.runs or MAX_RUNS))
            self._open(subject, plan)
            self.state.check_room_for_added()
            if self.state.reuses_nothing and not self._is_script:  # A script's runner says what has changed.
                self._say("The runs already in the folder are of other code, data or settings, so none is reused.")
            if self.state.setup.why_whole:
                self._say(self.state.setup.why_whole)
            return self._cost()

    def run(self) -> Results:
        """Train to the end, or until a round is not expected to end in time, and save the results."""
        try:
            with self.display.activity("Starting"):
                self._train_all()
        except KeyboardInterrupt:
            self.options.site.close()
            command = f"`steepest resume {self.folder}`" if self._is_script else "The same command"
            self.display.say(f"{self._save()}\n\nInterrupted. {command} resumes the study.")
            raise
        finally:
            self._reporter.stop(self.store)
        history = self.state.history
        if history and all(outcome.status == "failed" and not run.is_tested for run, outcome in history):
            raise _every_run_failed(history[-1][1])
        results = self._save()
        if self.options.keeps_weights and isinstance(self.runner, TaskRunner):
            with self.display.activity("Training the leader for its weights"):
                results.weights = keep_weights(results, self.state, self.runner)
        return results

    def _open(self, subject: Subject, plan: Plan) -> None:
        self.state = StudyState(subject, plan, self.store, self.options.command)

    def _save(self) -> Results:
        self.state.publish()
        self.results = read_results(self.store, self.folder, self.state.setup.subject.entrants, note_look=True)
        self.results.save()
        return self.results

    def _train_all(self) -> None:
        while due := self._look_ahead():
            if self.has_trained and time.monotonic() + self._forecast.seconds_for(due) > self._deadline:
                self.display.say("The time is up. The same command carries on.")
                return
            self._train(due)

    def _look_ahead(self) -> list[Planned]:
        """The runs to train next. The first short run goes alone, as the user's code may ignore its length."""
        whole_round, due = self.state.upcoming()
        self._forecast.look_at(whole_round)
        if short := [run for run in due if run.length < 1]:
            self._obeys_length |= any(run.length < 1 and outcome.status == "ok" for run, outcome in self.state.history)
        return short[:1] if short and not self._obeys_length else due

    def _train(self, due: list[Planned]) -> None:
        state = self.state
        whole_round, _ = state.ask()
        waiting = dict.fromkeys(due)

        def finish(runs: Sequence[Planned], outcomes: Sequence[Outcome]) -> None:
            if not self._is_warm:
                outcomes, self._is_warm = [replace(outcome, is_cold=True) for outcome in outcomes], True
            was_shortening = state.setup.short_length is not None
            attempts = state.tell(runs, outcomes)
            self.has_trained = True
            for run in runs:
                del waiting[run]
            if was_shortening and state.setup.short_length is None:
                self._say(state.setup.why_whole)
            self._forecast.note([(run, outcome) for run, outcome, _ in attempts])
            self._reporter.update(state, list(waiting), attempts)
            for run, outcome, has_ended in attempts:
                for callback in self.options.callbacks if has_ended and run.name != UNTRAINED else ():
                    settings = as_json(run.settings)
                    callback(Run(run.name, run.repeat, run.trial, settings, outcome, run.stage, run.length))
            self._stop_if_hopeless(attempts)

        self._reporter.update(state, due)
        self.runner.train(whole_round, due, Extent(math.ceil(state.setup.size), math.ceil(state.left)), finish)

    def _stop_if_hopeless(self, attempts: Sequence[Attempt]) -> None:
        """A mistake at the end of the user's code would otherwise be trained for three times the budget."""
        self._failures += [each for each in attempts if each.outcome.status == "failed" and not each.run.is_tested]
        if (
            len(self._failures) >= HOPELESS_ATTEMPTS
            and len({each.outcome.error for each in self._failures}) == 1
            and {each.run.name for each in self._failures} == set(self.state.setup.subject.entrants)
            and all(outcome.status == "failed" for _, outcome in self.state.history)
        ):
            raise _every_run_failed(self._failures[-1].outcome)

    def _check_budget(self, entrants: Mapping[str, ResolvedOptimizer]) -> None:
        self.options.plan.budget(searches_of(entrants))

    def _subject(self, plan: Plan) -> Subject:
        subject = self.runner.subject
        if plan.equal != "time":
            return subject
        baseline = plan.baseline_of(list(subject.entrants), subject.baseline) or ""
        if self.folder is None:
            return with_lengths(subject, foretold_lengths(self.runner, baseline))
        self._is_warm = True
        return with_lengths(subject, measured_lengths(self.runner, baseline, self.store, self._say))

    def _cost(self) -> Cost:
        """What is left of the study. Refuses a time in which a grid cannot complete one repeat."""
        setup, left, repeats = self.state.setup, self.state.left, None
        if setup.plan.is_grid:
            repeats, trials = setup.plan.grid_size()
            if left and self._allowed < math.inf:
                entered = (each for each in setup.searches if each.name in setup.design.expected)
                in_repeat = sum(trials if each.space or each.start_rate else 1 for each in entered)
                each, left = self._seconds_each(), self.state.left
                unfit = max(0, math.ceil((left - (self._deadline - time.monotonic()) / each) / in_repeat))
                if unfit >= repeats:
                    raise self._too_short("even one repeat", each * (left - (repeats - 1) * in_repeat))
                repeats, left = repeats - unfit, max(0, left - unfit * in_repeat)
        self._forecast.look_at(self.state.upcoming()[0])
        where = setup.subject.environment
        return Cost(
            task=setup.subject.facts.name,
            optimizers=len(setup.design.expected),
            repeats=repeats,
            runs=math.ceil(left),
            steps=setup.subject.facts.steps if setup.plan.equal == "steps" else None,
            workers=min(self.runner.workers, self._forecast.width),
            seconds=self._forecast.seconds(left),
            device={"cpu": "the CPU", "cuda": where.get("hardware", "")}.get(where["device"], where["device"]),
            short_length=setup.short_length,
            remarks=tuple(self._remarks),
        )

    def _runs_in_time(self, subject: Subject, plan: Plan) -> int:
        """A time becomes a count of runs, which is stored so that the same call makes the same study."""
        least = smallest_budget(searches_of(subject.entrants))
        self._open(subject, replace(plan, runs=least))
        scope, name = " ".join(sorted(self.state.setup.scopes.values())), f"runs in {self._allowed:g} s"
        if (runs := self.store.recall(scope, name)) is None:
            each = self._seconds_each()
            runs = int(TIME_MARGIN * (self._deadline - time.monotonic()) / each + self.state.spent)
            if runs < least:
                raise self._too_short(f"the smallest study, of {least} runs,", each * least / TIME_MARGIN)
            self.store.remember(scope, name, runs)
        return int(runs)

    def _seconds_each(self) -> float:
        """Of the clock, for each whole run. Where no probe can tell, the study's first runs do."""
        due = self._look_ahead()
        if self._forecast.seconds(1) is None:
            self._forecast.note(self.state.history)
        while self._forecast.seconds(1) is None and due:
            self._train(due[:1])
            due = self._look_ahead()
        longest = max((outcome.worker_seconds / run.length for run, outcome in self.state.history), default=0)
        return max(self._forecast.seconds(1) or longest, 1e-6)

    def _too_short(self, what: str, seconds: float) -> SteepestError:
        spent = self._allowed - (self._deadline - time.monotonic())
        return SteepestError(
            f"The time allowed is too short: {what} needs about {format_time(1.1 * (seconds + max(0, spent)) + 1)}. "
            "Allow that, or take fewer optimizers or shorter runs."
        )


def _every_run_failed(last: Outcome) -> SteepestError:
    return SteepestError(f"Every run failed, so nothing could be tuned. The last:\n\n{last.error}")
