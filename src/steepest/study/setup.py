"""What is settled about a study before its first run: its searches, its budget, its lengths and its design."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

from steepest.contenders import spaces
from steepest.errors import SteepestError
from steepest.identity.fingerprint import fingerprint
from steepest.records import SHORTEN_FROM_STEPS, UNTRAINED, Planned, StudyRecord
from steepest.runners.base import Subject
from steepest.study.designs import warm
from steepest.study.designs.adaptive import Adaptive
from steepest.study.designs.choice import Plan, searches_of
from steepest.study.designs.grid import Grid
from steepest.study.storage import log_scale
from steepest.study.storage.store import Store


class StudySetup:
    """Settles a plan for one task.

    Args:
        subject: The task and its optimizers.
        plan: The size and design that the user asked for.
        store: Holds what earlier calls settled.
        command: A hash of the optimizers and options, which the studies of one suite share.
    """

    def __init__(self, subject: Subject, plan: Plan, store: Store, command: str = "") -> None:
        if plan.target is not None and subject.facts.known_resolution and plan.target > 1:
            raise SteepestError(f"An accuracy is a fraction, so give the target as one, not as {plan.target:g}.")
        if plan.scale == "log":
            subject = replace(subject, facts=replace(subject.facts, metric=log_scale.PREFIX + subject.facts.metric))
        self.subject, self._store, self._command = subject, store, command
        self.plan = replace(plan, baseline=plan.baseline_of(list(subject.optimizers), subject.baseline))
        self.searches = searches_of(subject.optimizers)
        self.scope = f"{subject.key} {plan.seed}"
        # What each optimizer's tuning is stored under. It does not depend on the other optimizers.
        self.scopes = {search.name: self._scope_of(search.name) for search in self.searches}
        if plan.axis is not None:
            self._start_from_neighbour()
        self.budget = self.plan.budget(self.searches)
        is_shortened = (subject.facts.steps or 0) >= SHORTEN_FROM_STEPS if plan.shorten is None else plan.shorten
        is_shortened = is_shortened and not plan.is_grid
        self.short_length = subject.short_length if is_shortened else None
        self.why_whole = subject.why_whole if is_shortened and self.short_length is None else ""
        self.extensions = 0  # The study has ended under so many other budgets. Set it before `design` is used.

    @property
    def size(self) -> float:
        """The most whole runs that the study can have."""
        return self.design.size if isinstance(self.design, Grid) else self.budget

    def stop_shortening(self) -> None:
        """Go on with whole runs, as the user's code has ignored a short length."""
        self.short_length = None
        self.why_whole = (
            f"{self.subject.facts.name} trained for its whole length when it was asked for a short run, so settings "
            "were found on whole runs."
        )
        vars(self).pop("design", None)

    def with_steps(self, run: Planned) -> Planned:
        """Set a run's steps only where they matter: a runner refuses code that ignores a whole length that is set."""
        if run.name == UNTRAINED:
            return run
        steps = self.subject.optimizers[run.name].facts.steps or (
            self.plan.value if self.plan.axis == "steps" else None
        )
        if run.length < 1 and (whole := steps or self.subject.facts.steps):
            steps = max(1, round(run.length * whole))
        return run if steps is None else replace(run, steps=steps)

    def record(self) -> StudyRecord:
        """Return the study with no runs, for the design to complete."""
        subject, plan = self.subject, self.plan
        ways = self._store.recall(self.scope, "ways", {})
        if ways != (ways := ways | subject.facts.ways):
            self._store.remember(self.scope, "ways", ways)
        notes = [*subject.facts.notes, self.why_whole] if self.why_whole else subject.facts.notes
        target = None if plan.target is None else float(plan.target)
        return StudyRecord(
            task=replace(subject.facts, ways=ways, notes=notes),
            contenders=[optimizer.facts for optimizer in subject.optimizers.values()],
            planned_repeats=0,
            trials=0,
            seed=plan.seed,
            baseline=plan.baseline,
            environment=subject.environment,
            command=self._command,
            target=math.log10(target) if target and plan.scale == "log" else target,
            equal=plan.equal,
            scale=plan.scale,
            axis=plan.axis,
            value=plan.value,
            is_warm=bool(plan.start),
        )

    def _scope_of(self, name: str) -> str:
        optimizer = self.subject.optimizers[name]
        search = name, spaces.descriptions(optimizer.space), optimizer.fixed, optimizer.start_rate
        judged = self.plan.scale, self.subject.facts.higher_is_better
        return fingerprint((self.scope, judged, optimizer.key, optimizer.facts.steps, search))

    def _start_from_neighbour(self) -> None:
        """Start from the point before, as it first was. A longer study there must not make other runs here."""
        start: dict[str, Any] = {}
        for name, scope in self.scopes.items():
            settings = self._store.recall(scope, "start", self.plan.start.get(name))
            self._store.remember(scope, "start", settings)
            if settings is not None:
                start[name] = settings
        self.searches = [warm.started(search, start.get(search.name), self.plan.is_grid) for search in self.searches]
        trials = warm.fewer(self.plan.grid_size()[1]) if start and self.plan.is_grid else self.plan.trials
        self.plan = replace(self.plan, start=start, trials=trials)

    @cached_property
    def design(self) -> Grid | Adaptive:
        """The grid or the default design, as the plan asks."""
        plan, subject, facts = self.plan, self.subject, self.subject.facts
        if plan.is_grid:
            size, untrained = plan.grid_size(), subject.scores_untrained
            return Grid(self.searches, *size, facts.higher_is_better, plan.seed, untrained, plan.round_runs, plan.picks)
        return Adaptive(
            self.searches,
            int(self.budget),
            higher_is_better=facts.higher_is_better,
            seed=plan.seed,
            baseline=plan.baseline,
            resolution=facts.known_resolution,
            test_examples=facts.examples.get("test"),
            short_length=self.short_length,
            first_run=subject.first_run,
            extensions=self.extensions,
        )
