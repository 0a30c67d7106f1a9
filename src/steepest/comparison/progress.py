"""What the user sees while a study runs. It goes to standard error, so that the results can be piped."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, Task, TextColumn
from rich.text import Text

from steepest.comparison.costs import format_time
from steepest.records import Planned

LOG_SECONDS = 15  # between lines, where there is no terminal to draw a bar on


class _TimeLeft(ProgressColumn):
    """Counts down between finishes, which may be minutes apart."""

    def render(self, task: Task) -> Text:
        if task.total is None:
            return Text()
        ends = task.fields["ends"]
        return Text(_state(int(task.completed), int(task.total), None if ends is None else ends - time.monotonic()))


def _state(done: int, total: int, seconds: float | None) -> str:
    return f"{done:,}/{total:,} runs" + ("" if seconds is None else f", about {format_time(seconds)} left")


class Display:
    def __init__(self, enabled: bool) -> None:
        self.console = Console(stderr=True, quiet=not enabled, markup=False, highlight=False, emoji=False)
        if self.console.is_jupyter and find_spec("ipywidgets") is None:  # without which rich can draw no bar there
            self.console = Console(
                stderr=True, quiet=not enabled, markup=False, force_jupyter=False, force_terminal=False
            )
        self.live = enabled and (self.console.is_terminal or self.console.is_jupyter)
        self.logged = time.monotonic()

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

    def show(self, run: Planned, done: int, left: int, seconds: float | None) -> None:
        now = time.monotonic()
        stage = {"pilot": "Pilot", "tune": "Tuning", "confirm": "Confirming"}.get(run.stage, f"Repeat {run.repeat + 1}")
        ends = None if seconds is None else now + seconds
        self.bar.update(self.task, description=stage, completed=done, total=done + left, ends=ends)
        if not self.live and done and now - self.logged > LOG_SECONDS:
            self.logged = now
            self.say(f"{stage}: {_state(done, done + left, seconds)}")
