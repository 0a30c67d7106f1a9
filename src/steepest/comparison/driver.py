"""The driver of one study: ask, train, tell."""

import hashlib
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path

from steepest.comparison.costs import Cost, Forecast
from steepest.comparison.equal_time import at_equal_time
from steepest.comparison.options import CallOptions
from steepest.comparison.progress import Reporter
from steepest.comparison.task_names import Trained
from steepest.contenders.resolved import ResolvedOptimizer
from steepest.contenders.spaces import as_json
from steepest.errors import SteepestError
from steepest.files import safe_name, write_atomically
from steepest.records import UNTRAINED, Outcome, Planned, Run
from steepest.report.units import format_time
from steepest.results import Results
from steepest.runners.base import Extent, StudyContext, Subject
from steepest.runners.command.command import Command
from steepest.runners.task.runner import TaskRunner
from steepest.study.designs.adaptive import smallest_budget
from steepest.study.designs.base import History
from steepest.study.designs.choice import MAX_RUNS, Plan, searches_of
from steepest.study.designs.grid import Grid
from steepest.study.loading import read_results
from steepest.study.state import StudyState
from steepest.study.storage import folders
from steepest.study.storage.store import Store

TIME_MARGIN = 0.85  # Runs get this share of a time, as their estimate is rough and rounds leave workers idle.
JOBS_FOR_EACH_WORKER = 4  # A round of a timed grid has so many.
HOPELESS_ATTEMPTS = 6  # So many failures with one error, and no other outcome, are not chance.


@contextmanager
def open_driver(task: Trained, folder: Path, options: CallOptions) -> Iterator["Driver"]:
    """Take charge of the folder, and check the task. A dry run works on a copy of the folder's store."""
    with nullcontext() if options.dry_run else folders.claim(folder):
        store = Store(folder, write=not options.dry_run)
        try:
            yield Driver(task, folder, store, options)
        finally:
            store.close(discard_if_empty=True)


class Driver:
    """Joins a task's runner to its study. Get one from `open_driver`, call `start`, and then `run`."""

    def __init__(self, task: Trained, folder: Path, store: Store, options: CallOptions) -> None:
        self.folder, self.store, self.options, self.display = folder, store, options, options.display
        self.results: Results | None = None  # They are set even if the study is interrupted.
        self.has_trained = False
        self._failures: list[tuple[Planned, Outcome]] = []  # The failed attempts of this call.
        self._is_script = isinstance(task, Command)
        self._remarks: list[str] = []  # A dry run returns these, and does not print them as they come.
        self._say = self._remarks.append if options.dry_run else self.display.say
        context = StudyContext(
            folder=None if options.dry_run else folder,
            out=folder,
            seed=options.plan.seed,
            say=self._say,
            check=self._check_budget,
            recall=partial(store.recall, "runner"),
            remember=partial(store.remember, "runner"),
            arguments=options.arguments,
            callbacks=options.callbacks,
        )
        with self.display.activity(f"Checking {task.name}"):
            self.runner = options.make_runner(task, context)
        self._forecast = Forecast(self.runner)
        self._reporter = Reporter(self.display, self._forecast)
        # steepest's own loop is warmed up by its checks, and follows any length.
        self._is_warm = self._obeys_length = isinstance(self.runner, TaskRunner)

    def start(self, plan: Plan, allowed: float, deadline: float) -> Cost:
        """Open the study, and show and return what is left of it.

        Args:
            plan: The call's plan, at this study's point on the axis if it has one.
            allowed: The seconds that the user gave to this study.
            deadline: When they end, on the monotonic clock.
        """
        self._allowed, self._deadline = allowed, deadline
        with self.display.activity("Starting"):
            subject = self.runner.subject
            self._check_budget(subject.optimizers)
            if plan.equal == "time":
                subject, self._is_warm = at_equal_time(self.runner, plan, self.store, self._say), True
            if allowed < math.inf and plan.is_grid:
                plan = replace(plan, round_runs=JOBS_FOR_EACH_WORKER * self.runner.workers)
            elif allowed < math.inf:
                plan = replace(plan, runs=min(self._runs_in_time(subject, plan), plan.runs or MAX_RUNS))
            self.state = StudyState(subject, plan, self.store, self.options.command)
            self.state.check_room_for_added()
            if self.state.reuses_nothing and not self._is_script:  # A script's runner says what has changed.
                self._say("The runs already in the folder are of other code, data or settings, so none is reused.")
            if self.state.setup.why_whole:
                self._say(self.state.setup.why_whole)
            cost = self._cost()
        self.display.say(str(cost))
        return cost

    def run(self) -> Results:
        """Train to the end, or until a round is not expected to end in time, and save the results."""
        try:
            with self.display.activity("Starting"):
                while due := self._look_ahead():
                    if self.has_trained and self._forecast.seconds_for(due) > self._seconds_left:
                        self.display.say("The time is up. The same command carries on.")
                        break
                    self._train(due)
        except KeyboardInterrupt:
            self.options.site.close()
            command = f"`steepest resume {self.folder}`" if self._is_script else "The same command"
            self.display.say(f"{self._save()}\n\nInterrupted. {command} resumes the study.")
            raise
        finally:
            self._reporter.stop(self.store)
        history = self.state.history
        if history and all(_is_failed_tuning(run, outcome) for run, outcome in history):
            raise _every_run_failed(history)
        results = self._save()
        if self.options.keep_weights:
            with self.display.activity("Training the leader for its weights"):
                results.weights = self._save_weights(results)
        return results

    @property
    def _seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def _check_budget(self, optimizers: Mapping[str, ResolvedOptimizer]) -> None:
        self.options.plan.budget(searches_of(optimizers))

    def _look_ahead(self) -> list[Planned]:
        """Return the runs to train next. The first short run goes alone, as the user's code may ignore its length."""
        whole_round, due = self.state.upcoming()
        self._forecast.look_at(whole_round)
        if short := [run for run in due if run.length < 1]:
            self._obeys_length |= any(run.length < 1 and outcome.status == "ok" for run, outcome in self.state.history)
        return short[:1] if short and not self._obeys_length else due

    def _train(self, due: list[Planned]) -> None:
        state, waiting = self.state, dict.fromkeys(due)
        whole_round, _ = state.ask()

        def finish(runs: Sequence[Planned], outcomes: Sequence[Outcome]) -> None:
            if not self._is_warm:
                outcomes, self._is_warm = [replace(outcome, is_cold=True) for outcome in outcomes], True
            why_whole = state.setup.why_whole
            attempts = state.tell(runs, outcomes)
            self.has_trained = True
            for run in runs:
                del waiting[run]
            if state.setup.why_whole != why_whole:
                self._say(state.setup.why_whole)
            self._forecast.note(attempts)
            self._reporter.update(state, list(waiting), attempts)
            for run, outcome in attempts:
                if run.name != UNTRAINED and state.retries.has_ended(outcome):
                    for callback in self.options.callbacks:
                        settings = as_json(run.settings)
                        callback(Run(run.name, run.repeat, run.trial, settings, outcome, run.stage, run.length))
            self._stop_if_hopeless(attempts)

        self._reporter.update(state, due)
        self.runner.train(whole_round, due, Extent(math.ceil(state.setup.size), math.ceil(state.left)), finish)

    def _stop_if_hopeless(self, attempts: History) -> None:
        """A mistake at the end of the user's code would otherwise be trained for three times the budget."""
        self._failures += [attempt for attempt in attempts if _is_failed_tuning(*attempt)]
        if (
            len(self._failures) >= HOPELESS_ATTEMPTS
            and len({outcome.error for _, outcome in self._failures}) == 1
            and {run.name for run, _ in self._failures} == set(self.runner.subject.optimizers)
            and all(outcome.status == "failed" for _, outcome in self.state.history)
        ):
            raise _every_run_failed(self._failures)

    def _save(self) -> Results:
        self.state.publish()
        self.results = read_results(self.store, self.folder, self.state.setup.subject.optimizers, note_look=True)
        self.results.save()
        return self.results

    def _save_weights(self, results: Results) -> Path | None:
        """Train again the leader's run that was best on validation data. Keeping every run's weights fills disks."""
        assert isinstance(self.runner, TaskRunner)
        if not (kept := [run for standing in results.analysis.ranked[:1] for run in standing.kept]):
            return None
        best = max(kept, key=lambda run: results.study.task.sign * (run.outcome.val or 0))
        label = attrgetter("stage", "repeat", "trial", "length")
        own = (pair for pair in self.state.history if pair[0].name == best.optimizer)
        run, outcome = next(pair for pair in own if label(pair[0]) == label(best))
        digest = hashlib.sha256((self.state.keys[run] + outcome.reading.digest).encode()).hexdigest()[:10]
        path = self.folder / "weights" / f"{safe_name(run.name)}-{digest}.pt"
        if not path.exists():  # A tuning run would end before the final scoring, which saves the weights.
            write_atomically(path, self.runner.weights(replace(run, stage="confirm")))
        return path

    def _cost(self) -> Cost:
        """Return what is left of the study. Refuse a time in which a grid cannot complete one repeat."""
        setup, left, repeats = self.state.setup, self.state.left, None
        if isinstance(setup.design, Grid):
            repeats, in_repeat = setup.design.repeats, setup.design.runs_in_repeat
            if left and self._allowed < math.inf:
                run_seconds, left = self._run_seconds(), self.state.left
                unfit = max(0, math.ceil((left - self._seconds_left / run_seconds) / in_repeat))
                if unfit >= repeats:
                    raise self._too_short("even one repeat", run_seconds * (left - (repeats - 1) * in_repeat))
                repeats, left = repeats - unfit, max(0, left - unfit * in_repeat)
        self._forecast.look_at(self.state.upcoming()[0])
        where = setup.subject.environment
        return Cost(
            task=setup.subject.facts.name,
            optimizers=len(setup.plan.picks or setup.searches),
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
        """Turn a time into a count of runs, which is stored so that the same call makes the same study."""
        least = smallest_budget(searches_of(subject.optimizers))
        self.state = StudyState(subject, replace(plan, runs=least), self.store, self.options.command)
        scope, name = " ".join(sorted(self.state.setup.scopes.values())), f"runs in {self._allowed:g} s"
        if (runs := self.store.recall(scope, name)) is None:
            run_seconds = self._run_seconds()
            runs = int(TIME_MARGIN * self._seconds_left / run_seconds + self.state.spent)
            if runs < least:
                raise self._too_short(f"the smallest study, of {least} runs,", run_seconds * least / TIME_MARGIN)
            self.store.remember(scope, name, runs)
        return int(runs)

    def _run_seconds(self) -> float:
        """Return the time on the clock for each whole run. Where no probe can tell, the study's first runs do."""
        due = self._look_ahead()
        if self._forecast.seconds(1) is None:
            self._forecast.note(self.state.history)
        while self._forecast.seconds(1) is None and due:
            self._train(due[:1])
            due = self._look_ahead()
        longest = max((outcome.worker_seconds / run.length for run, outcome in self.state.history), default=0)
        return max(self._forecast.seconds(1) or longest, 1e-6)

    def _too_short(self, what: str, seconds: float) -> SteepestError:
        needed = 1.1 * (seconds + max(0, self._allowed - self._seconds_left)) + 1
        return SteepestError(
            f"The time allowed is too short: {what} needs about {format_time(needed)}. "
            "Allow that, or take fewer optimizers or shorter runs."
        )


def _is_failed_tuning(run: Planned, outcome: Outcome) -> bool:
    return outcome.status == "failed" and not run.is_tested


def _every_run_failed(failures: History) -> SteepestError:
    return SteepestError(f"Every run failed, so nothing could be tuned. The last error was:\n\n{failures[-1][1].error}")
