"""`Study`: ask for runs, train them yourself, and tell it their scores."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from steepest.contenders.contender import gather
from steepest.contenders.resolved import resolve_for_own_loop
from steepest.contenders.tuning import Tuning
from steepest.errors import SteepestError, describe
from steepest.files import STUDY_FILE
from steepest.records import SHORT_LENGTH, Outcome, Planned, TaskFacts
from steepest.results import EXPORTS, Results
from steepest.runners.base import Subject
from steepest.runners.scores import as_outcome
from steepest.seeds import derive
from steepest.study.designs.choice import Plan, searches_of
from steepest.study.loading import read_results
from steepest.study.rounds import restore_settings
from steepest.study.state import StudyState
from steepest.study.storage import folders
from steepest.study.storage.schema import IS_MIGRATED
from steepest.study.storage.store import Store

LOCK_SECONDS = 30  # A `Study` waits so long for its folder, while another is writing to it.


class Study:
    """A study whose runs you train yourself, anywhere and in any order.

    Args:
        optimizers: As for `compare`.
        higher_is_better: True for an accuracy or a reward, and False for a loss or an error. It must be given.
        runs: The budget, in whole runs. By default it depends on the number of optimizers.
        shorten: Whether to find settings on short runs. Then train each run for `run.length` times the whole length,
            with the whole learning-rate schedule compressed into that.
        out: A folder, with which the same call carries on after a restart. Several `Study` objects on one folder, in
            any processes, see each other's scores. With None, nothing is stored.
        name: What reports call the task. The study cannot see your code, so change the name when you change that.
        metric: What reports call the score.
        repeats, trials, seed, baseline, tune, lr, weight_decay: As for `compare`.

    Example:
        study = steepest.Study(["adamw", "muon"], runs=12, higher_is_better=False)
        while runs := study.ask():
            for run in runs:
                study.tell(run, train(run.name, run.settings, run.seed))
        print(study.results())
    """

    def __init__(
        self,
        optimizers: Any = None,
        *,
        higher_is_better: bool | None = None,
        runs: int | None = None,
        shorten: bool = False,
        out: str | os.PathLike[str] | None = None,
        name: str = "study",
        metric: str = "score",
        repeats: int | None = None,
        trials: int | None = None,
        seed: int = 0,
        baseline: str | None = None,
        tune: Sequence[str] | None = None,
        lr: tuple[float, float] | None = None,
        weight_decay: float | None = None,
    ) -> None:
        if not isinstance(higher_is_better, bool | np.bool_):
            raise SteepestError(
                "Study must be told which way is better: give higher_is_better=True for an accuracy or a reward, or "
                "higher_is_better=False for a loss or an error."
            )
        tuning = Tuning(searches=trials != 0, lr=lr, tune=tune, weight_decay=weight_decay)
        resolved = {contender.name: resolve_for_own_loop(contender, tuning) for contender in gather(optimizers)}
        facts = TaskFacts.of_own_loop(name, metric, higher_is_better)
        self._subject = Subject(facts, f"told {name}", resolved, {}, short_length=SHORT_LENGTH)
        self._plan = Plan(runs, repeats, trials, seed, baseline, shorten=shorten)
        self._plan.check(list(resolved))
        self._plan.budget(searches_of(resolved))
        self.folder = None if out is None else Path(out).expanduser()
        self._lock = threading.RLock()
        self._has_asked = False
        if self.folder is not None:
            folders.check_free(self.folder, STUDY_FILE, EXPORTS)
        with self._claim():
            self._store = Store(self.folder, write=True)
            self._state = StudyState(self._subject, self._plan, self._store)
            if self._store.recall(self._state.setup.scope, IS_MIGRATED):
                self._adopt_runs_of_release_0_2()
            self._state.check_room_for_added()

    def ask(self) -> list[Planned]:
        """Return the runs to train next, or an empty list when the study has ended.

        They can be trained side by side. A run is returned again until it has been told a score.

        Returns:
            Runs, each with the optimizer's `name`, its `settings`, a `seed`, and a `length`: 1.0 for a whole run.
        """
        with self._current_state() as state:
            _, due = state.ask()
            self._has_asked = True
            return [replace(run, settings=dict(run.settings)) for run in due]

    def tell(self, run: Planned, score: Any) -> None:
        """Record how a run ended.

        Args:
            run: A run that `ask` returned, unchanged, or a copy of it.
            score: A number, or `{"val": …, "test": …}`. NaN means that the run diverged. If it crashed, give the
                exception: `ask` then returns the run again, and only a failure that repeats counts against it.
        """
        if isinstance(score, SteepestError):
            raise score
        if score is None:
            raise SteepestError("A run's score must be one number. If the run failed, give its exception in its place.")
        outcome = Outcome("failed", error=describe(score)) if isinstance(score, BaseException) else as_outcome(score)
        with self._current_state() as state:
            # What another process has handed out may be told with no new `ask`.
            is_possible = isinstance(run, Planned) and (self._has_asked or self._store.has_rows("study"))
            if not is_possible or (waiting := state.find_waiting(run)) is None:
                raise SteepestError(
                    f"{run!r} is not waiting for a score: it has one, it was changed, or this study's ask() did not "
                    "give it."
                )
            state.tell([waiting], [outcome])
            if self.folder is not None and not self._plan.is_grid:
                state.publish()

    def results(self) -> Results:
        """Return the results as far as the study has come. Nothing is drawn until they are saved or shown."""
        with self._current_state() as state:
            state.publish()
            return read_results(self._store, self.folder, self._subject.optimizers, note_look=True)

    def close(self) -> None:
        """Close the folder's database. The study cannot be used afterwards."""
        self._store.close()

    def _adopt_runs_of_release_0_2(self) -> None:
        """Carry on from the runs that release 0.2 was told, under other keys, if their optimizers are unchanged."""
        scope, record, runs = self._store.load_plan()
        if scope != self._state.setup.scope or record.design["kind"] != ("grid" if self._plan.is_grid else "budgeted"):
            return
        before, history = {facts.name: (facts.factory, facts.fixed) for facts in record.contenders}, []
        for run in runs:
            now = self._subject.optimizers.get(run.optimizer)
            if run.outcome and now and before[run.optimizer] == (now.facts.factory, now.facts.fixed):
                settings = restore_settings(now.space, now.fixed, run.hyperparameters)
                seed = derive(record.seed, "tune" if run.stage == "tune" else "repeat", run.repeat)
                history.append((Planned(run.optimizer, settings, seed, run.stage, run.repeat, run.trial), run.outcome))
        if history:
            self._state.adopt(history)
            self._store.remember(scope, IS_MIGRATED, False)
            self._state = StudyState(self._subject, self._plan, self._store)

    def _claim(self) -> Any:
        return nullcontext() if self.folder is None else folders.claim(self.folder, LOCK_SECONDS)

    @contextmanager
    def _current_state(self) -> Iterator[StudyState]:
        """Hold the folder, and take in what another `Study` has written to it."""
        with self._lock, self._claim():
            if self._store.was_changed_elsewhere():
                self._state = StudyState(self._subject, self._plan, self._store)
            yield self._state
