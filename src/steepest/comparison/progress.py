"""What the user sees while a study runs. It goes to standard error, so that the results can be piped."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, Task, TextColumn
from rich.text import Text

from steepest.comparison.costs import Forecast, format_time
from steepest.contenders.spaces import as_json
from steepest.errors import SteepestError
from steepest.records import UNTRAINED, Activity, Planned
from steepest.study.loading import read_results
from steepest.study.state import Attempt, StudyState
from steepest.study.storage import log_scale
from steepest.study.storage.store import Store

# Judging the study after every run may take this share of the time, and these seconds more.
JUDGING_SHARE, JUDGING_SECONDS = 0.03, 0.5


class _TimeLeft(ProgressColumn):
    """Counts down between finishes, which may be minutes apart."""

    def render(self, task: Task) -> Text:
        if task.total is None:
            return Text()
        ends = task.fields["ends"]
        return Text(_state(task.completed, task.total, None if ends is None else ends - time.monotonic()))


def _state(done: float, total: float, seconds: float | None) -> str:
    return f"{round(done, 1):,g} of {round(total, 1):,g} runs" + (
        "" if seconds is None else f", about {format_time(seconds)} left"
    )


class Display:
    def __init__(self, enabled: bool) -> None:
        self.console = Console(stderr=True, quiet=not enabled, markup=False, highlight=False, emoji=False)
        if self.console.is_jupyter and find_spec("ipywidgets") is None:  # without which rich can draw no bar there
            self.console = Console(
                stderr=True, quiet=not enabled, markup=False, force_jupyter=False, force_terminal=False
            )
        self.live = enabled and (self.console.is_terminal or self.console.is_jupyter)

    @contextmanager
    def activity(self, description: str) -> Iterator[None]:
        columns = TextColumn("{task.description}", markup=False), BarColumn(), _TimeLeft()
        self.bar = Progress(
            *columns,
            console=self.console,
            transient=True,
            disable=not self.live,
            refresh_per_second=4,
            redirect_stdout=False,
        )
        self.task = self.bar.add_task(description, total=None)
        if self.live:
            with self.bar:
                yield
        else:
            yield

    def say(self, text: str) -> None:
        self.console.print(text, soft_wrap=True)

    def show(self, stage: str, done: float, left: float, seconds: float | None) -> None:
        ends = None if seconds is None else time.monotonic() + seconds
        self.bar.update(self.task, description=stage, completed=done, total=done + left, ends=ends)


class Reporter:
    """Keeps the user up to date: with a bar, with a line for each run in a log, and in the study's folder."""

    def __init__(self, display: Display, forecast: Forecast) -> None:
        self._display, self._forecast = display, forecast
        self._began, self._judging_seconds = time.monotonic(), 0.0
        self._has_stored = False

    def update(self, state: StudyState, waiting: Sequence[Planned], attempts: Sequence[Attempt] = ()) -> None:
        """`waiting` are the runs that the runner still has, and `attempts` those that have just come back."""
        now, seconds = time.monotonic(), self._forecast.seconds(state.left)
        is_logged = not self._display.live and not self._display.console.quiet
        leader = ""
        if state.store.is_on_disk and self._judging_seconds < JUDGING_SECONDS + JUDGING_SHARE * (now - self._began):
            self._store_activity(state, waiting, seconds)
            if attempts:
                state.publish()
            if attempts and is_logged and (verdict := read_results(state.store, None, {}).verdict):
                leader = f" {verdict.leader} leads."
            self._judging_seconds += time.monotonic() - now
        run = waiting[0] if waiting else attempts[0].run
        stage = {"pilot": "Pilot", "tune": "Tuning", "confirm": "Confirming"}.get(run.stage, f"Repeat {run.repeat + 1}")
        self._display.show(stage, state.spent, state.left, seconds)
        progress = _state(state.spent, state.spent + state.left, seconds if state.left else None)
        for attempt in attempts:
            if attempt.run.name != UNTRAINED and (is_logged or not attempt.has_ended):
                self._display.say(f"{_label(state, attempt.run)}: {_ending(state, attempt)}.{leader} {progress}.")

    def stop(self, store: Store) -> None:
        """Have the folder show that nothing is running."""
        if self._has_stored:
            with suppress(SteepestError):  # On a full disk, the error that stopped the study matters more.
                store.remember("", "activity", None)

    def _store_activity(self, state: StudyState, waiting: Sequence[Planned], seconds: float | None) -> None:
        running = [run for run in waiting if run.name != UNTRAINED][: self._forecast.runner.workers]
        end = None if seconds is None else time.time() + seconds
        activity = Activity([_label(state, run) for run in running], state.spent, state.left, end)
        state.store.remember("", "activity", activity)
        self._has_stored = True


def _label(state: StudyState, run: Planned) -> str:
    """Such as "muon (lr=0.02, short)". It leaves out the settings that all the optimizer's runs share."""
    fixed = state.setup.subject.entrants[run.name].fixed
    settings = {name: value for name, value in as_json(run.settings).items() if name not in fixed}
    parts = [
        f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value}" for name, value in settings.items()
    ]
    if run.length < 1:
        parts.append("short")
    if run.is_tested:
        parts.append(f"repeat {run.repeat + 1}")
    return f"{run.name} ({', '.join(parts)})" if parts else run.name


def _ending(state: StudyState, attempt: Attempt) -> str:
    outcome, metric = attempt.outcome, state.setup.subject.facts.metric.removeprefix(log_scale.PREFIX)
    if outcome.status == "ok":
        return f"{metric} {outcome.val if outcome.test is None else outcome.test:.5g}"
    if outcome.status == "failed":
        return f"failed {outcome.attempts} times" if attempt.has_ended else "failed, and will be tried again"
    return "diverged" if outcome.status == "diverged" else f"{metric} undefined"
