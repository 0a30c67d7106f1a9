"""What the user sees while a study runs. It goes to standard error, so that the results can be piped."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from importlib.util import find_spec

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, Task, TextColumn
from rich.text import Text

from steepest.comparison.costs import Forecast
from steepest.contenders.spaces import as_json
from steepest.errors import SteepestError
from steepest.records import UNTRAINED, Activity, Outcome, Planned
from steepest.report.units import format_time
from steepest.study.designs.base import History
from steepest.study.loading import read_results
from steepest.study.state import StudyState
from steepest.study.storage import log_scale
from steepest.study.storage.store import Store

# Judging the study after every run may take this share of the time, and these seconds more.
JUDGING_SHARE, JUDGING_SECONDS = 0.03, 0.5
_STAGES = {"pilot": "Pilot", "tune": "Tuning", "confirm": "Confirming"}


class _TimeLeft(ProgressColumn):
    """Counts down between the ends of runs, which may be hours apart."""

    def render(self, task: Task) -> Text:
        if task.total is None:
            return Text()
        ends = task.fields["ends"]
        return Text(_progress(task.completed, task.total, None if ends is None else ends - time.monotonic()))


class Display:
    """Shows lines of text and, on a terminal or in a notebook, a bar. Unless it is `enabled`, it shows nothing."""

    def __init__(self, enabled: bool) -> None:
        console = partial(Console, stderr=True, quiet=not enabled, markup=False, highlight=False, emoji=False)
        self.console = console()
        if self.console.is_jupyter and find_spec("ipywidgets") is None:  # rich needs that to draw a bar there.
            self.console = console(force_jupyter=False, force_terminal=False)
        self.has_bar = enabled and (self.console.is_terminal or self.console.is_jupyter)
        self.is_log = enabled and not self.has_bar

    @contextmanager
    def activity(self, description: str) -> Iterator[None]:
        """Show a bar with this description while the block runs."""
        columns = TextColumn("{task.description}", markup=False), BarColumn(), _TimeLeft()
        self._bar = Progress(
            *columns, console=self.console, transient=True, refresh_per_second=4, redirect_stdout=False
        )
        self._task = self._bar.add_task(description, total=None)
        with self._bar if self.has_bar else nullcontext():
            yield

    def say(self, text: str) -> None:
        """Print a line."""
        self.console.print(text, soft_wrap=True)

    def show(self, stage: str, done: float, left: float, seconds: float | None) -> None:
        """Set the bar to so many runs done and left, with the seconds left if they are known."""
        ends = None if seconds is None else time.monotonic() + seconds
        self._bar.update(self._task, description=stage, completed=done, total=done + left, ends=ends)


class Reporter:
    """Keeps the user up to date: with a bar, with a line for each run in a log, and in the study's folder."""

    def __init__(self, display: Display, forecast: Forecast) -> None:
        self._display, self._forecast = display, forecast
        self._began, self._judging_seconds = time.monotonic(), 0.0
        self._has_stored = False

    def update(self, state: StudyState, waiting: Sequence[Planned], attempts: History = ()) -> None:
        """Report the `attempts` that have just come back, and the runs that are still `waiting` in the runner."""
        now, seconds, leader = time.monotonic(), self._forecast.seconds(state.left), ""
        if state.store.is_on_disk and self._judging_seconds < JUDGING_SECONDS + JUDGING_SHARE * (now - self._began):
            running = [run for run in waiting if run.name != UNTRAINED][: self._forecast.runner.workers]
            end = None if seconds is None else time.time() + seconds
            activity = Activity([_label(state, run) for run in running], state.spent, state.left, end)
            state.store.remember("", "activity", activity)
            self._has_stored = True
            if attempts:
                state.publish()
                if self._display.is_log and (verdict := read_results(state.store, None, {}).verdict):
                    leader = f" {verdict.leader} leads."
            self._judging_seconds += time.monotonic() - now
        run = waiting[0] if waiting else attempts[0][0]
        self._display.show(_STAGES.get(run.stage, f"Repeat {run.repeat + 1}"), state.spent, state.left, seconds)
        progress = _progress(state.spent, state.spent + state.left, seconds if state.left else None)
        for run, outcome in attempts:
            if run.name != UNTRAINED and (self._display.is_log or not state.retries.has_ended(outcome)):
                self._display.say(f"{_label(state, run)}: {_ending(state, outcome)}.{leader} {progress}.")

    def stop(self, store: Store) -> None:
        """Have the folder show that nothing is running."""
        if self._has_stored:
            with suppress(SteepestError):  # On a full disk, the error that stopped the study matters more.
                store.remember("", "activity", None)


def _progress(done: float, total: float, seconds: float | None) -> str:
    runs = f"{round(done, 1):,g} of {round(total, 1):,g} runs"
    return runs if seconds is None else f"{runs}, about {format_time(seconds)} left"


def _label(state: StudyState, run: Planned) -> str:
    """Return a label such as "muon (lr=0.02, short)", without the settings that all the optimizer's runs share."""
    fixed = state.setup.subject.optimizers[run.name].fixed
    tuned = {name: value for name, value in as_json(run.settings).items() if name not in fixed}
    parts = [f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value}" for name, value in tuned.items()]
    if run.length < 1:
        parts.append("short")
    if run.is_tested or run.repeat > 0:
        parts.append(f"{'repeat' if run.is_tested else 'tuning seed'} {run.repeat + 1}")
    return f"{run.name} ({', '.join(parts)})" if parts else run.name


def _ending(state: StudyState, outcome: Outcome) -> str:
    metric = state.setup.subject.facts.metric.removeprefix(log_scale.PREFIX)
    if outcome.status == "ok":
        return f"{metric} {outcome.val if outcome.test is None else outcome.test:.5g}"
    if outcome.status == "failed":
        has_ended = state.retries.has_ended(outcome)
        return f"failed {outcome.attempts} times" if has_ended else "failed, and will be tried again"
    return "diverged" if outcome.status == "diverged" else f"{metric} undefined"
