"""Trains by starting the user's script, once its first runs have shown that their scores can be believed."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import astuple, replace
from typing import Any

from steepest.contenders.contender import Contender
from steepest.contenders.resolved import ResolvedOptimizer
from steepest.contenders.tuning import Tuning
from steepest.errors import SteepestError
from steepest.execution.site import Site
from steepest.identity.fingerprint import fingerprint
from steepest.records import SHORT_LENGTH, Outcome, Planned, TaskFacts
from steepest.runners.base import Extent, Finish, Runner, StudyContext, Subject
from steepest.runners.command.checks import PlaceholderRun, check_first_run, proven_effects
from steepest.runners.command.command import Command
from steepest.runners.command.finished import Finished
from steepest.runners.command.inside.protocol import RESUMES, Swap
from steepest.runners.command.launching import Start
from steepest.runners.command.optimizers import YOURS, resolve_named, resolve_replacement
from steepest.runners.command.outcomes import outcome_of
from steepest.runners.command.replacement import Replacement, observe
from steepest.runners.command.scores import agreed_series, find_series
from steepest.runners.command.snapshot import EntryKind
from steepest.runners.command.starts import Starter
from steepest.runners.command.supervisor import Limits
from steepest.seeds import derive

PATIENCE, LEAST_PATIENCE = 20, 600  # A run has hung after so many of the first run's longest silences, and seconds.
DRY_RUN_SECONDS = 10  # A dry run lets the script train for so long.


def runner_for(
    command: Command, contenders: Sequence[Contender], tuning: Tuning, site: Site, context: StudyContext
) -> Runner:
    """Return the runner of a script's study. If the script's optimizer is replaced, this trains its first run."""
    return (_ReplacingRunner if command.replaces else _PlaceholderRunner)(command, contenders, tuning, site, context)


class _ScriptRunner:
    """What both runners do. `known` is what the first runs showed, for this snapshot, seed and way of scoring."""

    subject: Subject

    def __init__(self, command: Command, site: Site, context: StudyContext) -> None:
        self.command, self.context, self.site, self.scoring = command, context, site, command.scoring
        self.starter = Starter(command, site, context)
        self.snapshot, self.workers = self.starter.inputs.snapshot, self.starter.workers
        self.is_dry_run = context.folder is None
        self.known_name = f"first runs {fingerprint((self.starter.key, context.seed, astuple(self.scoring)))}"
        self.known: dict[str, Any] = context.recall(self.known_name) or {}
        self.starter.patience = self.known.get("patience", self.starter.patience)
        # A dry run has no folder that another machine could see.
        self.can_start = not self.is_dry_run or self.starter.is_local
        if not self.can_start:
            context.say("The script was not started, as it would run on the cluster. The first run will check it.")
        linked = self.snapshot.names(EntryKind.LINKED)
        large = [name for name in linked if not os.path.islink(os.path.join(command.folder, name))]
        if large and self.starter.is_local and not self.starter.launcher.is_covered:
            context.say(
                f"No overlay can guard the working folder here, so each worker gets a copy of its large files, such as "
                f"{large[0]}. Files that are read-only or behind a link are not copied."
            )

    def seconds(self, runs: Sequence[Planned]) -> float | None:
        return sum(run.length for run in runs) * self.known["seconds"] if "seconds" in self.known else None

    def remember(self, **facts: Any) -> None:
        self.known |= facts
        self.context.remember(self.known_name, self.known)

    def describe(self, optimizers: Mapping[str, ResolvedOptimizer], steps: int | None = None, **facts: Any) -> Subject:
        """Return the study's subject, with further `facts` of its task. It has short runs if the command has steps."""
        command, scoring = self.command, self.scoring
        task = TaskFacts.of_own_loop(command.name, scoring.name, command.higher_is_better, command.steps or steps)
        return Subject(
            replace(task, score_at=scoring.score_at, **facts),
            self.starter.key,
            optimizers,
            self.site.one_at_a_time().environment,
            short_length=SHORT_LENGTH if command.steps else None,
            why_whole="" if command.steps else "Short runs need {steps} in the command.",
            scoring=fingerprint(astuple(scoring)),
        )

    def outcome(self, finished: Finished) -> Outcome:
        outcome = outcome_of(finished, self.scoring)
        if outcome.status == "failed":
            self.starter.failed.add(finished.home)
        return outcome

    def learn_pace(self, run: Planned, finished: Finished) -> None:
        """Learn how long a whole run takes, and how long it may be silent, from one that was sound."""
        self.starter.patience = max(LEAST_PATIENCE, PATIENCE * finished.longest_silence / run.length)
        self.remember(seconds=finished.seconds / run.length, patience=self.starter.patience)

    def run_first(self, start: Start, limits: Limits) -> tuple[Finished, Outcome | None]:
        """Train and check the first run. A dry run ends it at the `limits`, and then there is no outcome."""
        if self.is_dry_run:
            start = replace(start, limits=limits, config=replace(start.config, label=None))
        finished = self.starter.run_alone(start)
        if self.is_dry_run and finished.status is None and not finished.all("diverged"):
            self._report_part(finished)
            return finished, None
        outcome = outcome_of(finished, self.scoring)
        if sentence := check_first_run(finished, outcome, self.scoring, self.snapshot.names(EntryKind.LEFT_OUT)):
            self.context.say(sentence)
            self.learn_pace(start.runs[0], finished)
        return finished, outcome

    def _report_part(self, finished: Finished) -> None:
        """Say what a dry run has seen of a script that it did not let finish."""
        last = finished.marks[-1] if finished.marks else {}
        pace = f"A run takes longer than the {finished.seconds:.0f} s for which it was tried."
        if last.get("steps") and last["seconds"]:
            step_seconds = last["seconds"] / last["steps"]
            pace += f" Each 1,000 steps take about {1000 * step_seconds:,.3g} s."
            if self.command.steps:
                self.known["seconds"] = finished.seconds + self.command.steps * step_seconds - DRY_RUN_SECONDS
        score = "It has given no score yet."
        if found := find_series(finished, self.scoring):
            score = f"So far the score is read from: {agreed_series(found, self.scoring, has_ended=False).where}"
        self.context.say(
            f"{pace} Only a whole run can check that the script ends well, gives a score with one reading, can be "
            f"shortened and saves over no file of yours. {score}"
        )


class _ReplacingRunner(_ScriptRunner):
    """Its first run is the untouched script. A probe of a few steps then tries the contenders."""

    def __init__(
        self, command: Command, contenders: Sequence[Contender], tuning: Tuning, site: Site, context: StudyContext
    ) -> None:
        context.check(usual := {contender.name: resolve_replacement(contender, tuning) for contender in contenders})
        super().__init__(command, site, context)
        if not self.can_start:
            self.subject = replace(self.describe(usual), baseline=YOURS)
            return

        first = Planned(YOURS, {}, derive(context.seed, "repeat", 0), "tune", 0, 0)
        self.first = self.starter.plan(first, "untouched", Swap())
        if "observed" not in self.known:
            if not self.is_dry_run and Finished.load(self.first.home) is None:
                context.say(f"Running {command.name} as it is. Each run's output goes to {self.starter.outputs}.")
            self.remember(observed=observe(*self.run_first(self.first, Limits(training=DRY_RUN_SECONDS)), self.scoring))
        observed = self.known["observed"]
        self.initial_weights = {first.seed: observed["optimizers"][0]["start"]}

        probes_name = f"probes {self.starter.key} {context.seed}"  # The score options have no bearing on a probe.
        tried = context.recall(probes_name) or {}
        self.replacement = Replacement(contenders, tuning, observed, tried)
        if swaps := self.replacement.due_probes():
            probe = replace(first, seed=derive(context.seed, "probe"))
            finished = self.starter.run_alone(self.starter.plan(probe, ascii([*swaps]), Swap(), swaps))
            finished.discard()
            self.replacement.learn(finished)
            context.remember(probes_name, self.replacement.tried)

        optimizers, notes = self.replacement.resolved_optimizers()
        for note in notes:
            context.say(note)
        subject = self.describe(optimizers, self.replacement.steps, parameters=self.replacement.parameters, notes=notes)
        if not command.steps:
            subject = replace(subject, short_length=self.replacement.short_length, why_whole=observed["why_whole"])
        key = fingerprint((self.starter.key, self.replacement.key))
        first_run = replace(first, settings={"lr": self.replacement.rate})
        self.subject = replace(subject, key=key, baseline=YOURS, first_run=first_run)

    def train(self, runs: Sequence[Planned], due: Collection[Planned], extent: Extent, finish: Finish) -> None:
        def receive(start: Start, finished: Finished) -> None:
            run, outcome = start.runs[0], self.outcome(finished)
            self._check_initial_weights(run.seed, finished)
            steps = max((progress["steps"] for progress in finished.leading("progress")), default=0)
            outcome.ignored_length = run.length < 1 and steps >= (self.replacement.steps or steps + 1)
            finish([run], [outcome])

        self.starter.run_all([self._plan(run) for run in due], receive)

    def _plan(self, run: Planned) -> Start:
        swap = self.replacement.swap(run)
        if run.length < 1 and not self.command.steps:  # With {steps}, the script shortens its own schedule.
            swap = replace(swap, short=self.replacement.short)
        is_whole = not self.command.steps or run.steps in (None, self.command.steps)
        if swap == Swap() and is_whole and run.seed == self.first.runs[0].seed:
            return replace(self.first, runs=(run,))
        return self.starter.plan(run, self.replacement.key + self.subject.optimizers[run.name].key, swap)

    def _check_initial_weights(self, seed: int, finished: Finished) -> None:
        """Runs of one seed start from the same weights, unless one has read what another left outside the folder."""
        for optimizer in finished.leading("optimizer"):
            if self.initial_weights.setdefault(seed, optimizer["start"]) != optimizer["start"]:
                read = (access.name for access in finished.accesses if access.kind == "read" and access.size > 0)
                if left := [path for path in read if path in self.starter.inputs.written and os.path.isabs(path)]:
                    finished.discard()
                    raise SteepestError(RESUMES.format(f"it read {left[0]}, and then began with other weights"))


class _PlaceholderRunner(_ScriptRunner):
    """Fills in {optimizer} and {lr}, and checks by the scores of its first runs that the script uses them."""

    def __init__(
        self, command: Command, contenders: Sequence[Contender], tuning: Tuning, site: Site, context: StudyContext
    ) -> None:
        optimizers = {entry.name: resolve_named(entry, tuning, command.placeholders) for entry in contenders}
        context.check(optimizers)
        super().__init__(command, site, context)
        self.subject = self.describe(optimizers)
        self.seen = [PlaceholderRun(*run) for run in self.known.get("seen", ())]
        self.effects = proven_effects(self.seen)
        if self.is_dry_run and self.can_start:
            name, first = next(iter(optimizers.items()))
            run = Planned(name, first.usual_settings, derive(context.seed, "repeat", 0), "tune", 0, 0)
            self.run_first(self._plan(run), Limits(total=2 * DRY_RUN_SECONDS))
            context.say("Only the study's runs can check that the script uses the optimizer, learning rate and seed.")

    def train(self, runs: Sequence[Planned], due: Collection[Planned], extent: Extent, finish: Finish) -> None:
        def receive(start: Start, finished: Finished) -> None:
            run, outcome = start.runs[0], self.outcome(finished)
            self._check_effects(run, outcome)
            if outcome.status == "ok":
                if "patience" not in self.known:
                    self.learn_pace(run, finished)
                outcome.ignored_length = run.length < 1 and self._ignores_length(run, outcome)
            finish([run], [outcome])
            if outcome.status == "ok" and "seed" not in self.effects:  # Otherwise only confirming would show it.
                again = replace(run, seed=derive(run.seed, "probe"))
                self._check_effects(again, self._probe(again))

        starts = [self._plan(run) for run in due]
        if runs[0].stage == "timing":  # Such runs are too short and too timid for equal scores to mean anything.
            self.starter.run_all(starts, lambda start, finished: finish(start.runs, [self.outcome(finished)]))
            return
        # Runs go one at a time until they have shown that the seed has an effect, and how long a run may be silent.
        while starts and ("seed" not in self.effects or "patience" not in self.known):
            start = starts.pop(0)
            receive(start, self.starter.run_alone(start) if self.known else self.run_first(start, Limits())[0])
        self.starter.run_all(starts, receive)

    def _plan(self, run: Planned) -> Start:
        return self.starter.plan(run, run.name, None)

    def _probe(self, run: Planned) -> Outcome:
        return self.outcome(self.starter.run_alone(self.starter.plan(run, f"{run.name} probe", None)))

    def _ignores_length(self, run: Planned, outcome: Outcome) -> bool:
        """Only the scores can show it: they are then the same in a run of half the steps."""
        if "ignores_length" not in self.known:
            shorter = self._probe(replace(run, steps=(run.steps or 0) // 2 or 1))
            self.remember(ignores_length=shorter.curves == outcome.curves and run.steps != 1)
        return bool(self.known["ignores_length"])

    def _check_effects(self, run: Planned, outcome: Outcome) -> None:
        if outcome.status != "failed" and self.effects != {"name", "lr", "seed"}:
            others = sorted(setting for setting in run.settings.items() if setting[0] != "lr")
            rest = ascii([run.steps or self.command.steps, *others])
            scores = outcome.curves.held_out_metric if outcome.status == "ok" else []
            self.seen.append(PlaceholderRun(run.name, run.settings.get("lr"), run.seed, rest, scores))
            self.remember(seen=self.seen)
            self.effects = proven_effects(self.seen)
