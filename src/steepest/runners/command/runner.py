"""Trains by starting the user's script, once its first runs have shown that their scores can be believed."""

import json
import os
import tempfile
import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from steepest.contenders.contender import Contender
from steepest.contenders.resolved import ResolvedOptimizer
from steepest.contenders.tuning import Tuning
from steepest.errors import SteepestError
from steepest.execution.site import Site
from steepest.files import DEFAULT_FOLDER, safe_name
from steepest.identity.fingerprint import fingerprint
from steepest.records import SHORT_LENGTH, Outcome, Planned, TaskFacts
from steepest.runners.base import Extent, Finish, Runner, StudyContext, Subject
from steepest.runners.command import checks
from steepest.runners.command.command import Command
from steepest.runners.command.field import YOURS, named_entrants, replacing_entrants
from steepest.runners.command.file_kinds import SNAPSHOTS
from steepest.runners.command.inside.marks import MARKS
from steepest.runners.command.inside.orders import Swap
from steepest.runners.command.launchers import check_launcher, uses_srun
from steepest.runners.command.launching import Finished, Limits
from steepest.runners.command.outcomes import outcome_of
from steepest.runners.command.remedies import RESUMES
from steepest.runners.command.replacement import Replacement, observe
from steepest.runners.command.resuming import ResumedCommand, open_inputs, save_call
from steepest.runners.command.scores import check_roles, find_series
from steepest.runners.command.snapshot import remove
from steepest.runners.command.starts import Start, Starter
from steepest.runners.command.workspace import remove_idle_workspaces
from steepest.seeds import derive

PATIENCE, LEAST_PATIENCE = 20, 600  # A run has hung after so many of the first run's longest silences, and seconds.
DRY_RUN_SECONDS = 10  # A dry run lets the script train for so long.


def runner_for(
    command: Command, contenders: Sequence[Contender], tuning: Tuning, site: Site, context: StudyContext
) -> Runner:
    return (_ReplacingRunner if command.replaces else _TellingRunner)(command, contenders, tuning, site, context)


def _temporary_folder(command: Command) -> Path:
    """`srun` may start the script on another machine, which shares only the user's disks."""
    parent = command.folder if uses_srun(command.arguments, command.named_paths) else None
    return Path(tempfile.mkdtemp(prefix=".steepest-", dir=parent))


def _ledger_folders(command: Command, context: StudyContext, study: Path) -> list[Path]:
    """A study and its dry runs may save over what the other made. The first folder gets the ledgers of this call."""
    own, of_dry_runs = study / SNAPSHOTS / "ledgers", Path.home().resolve() / ".cache" / "steepest" / "dry-run-ledgers"
    if context.folder is not None:
        return [own, of_dry_runs]
    real = Path(context.arguments.get("out") or DEFAULT_FOLDER / safe_name(command.name)).expanduser().resolve()
    return [of_dry_runs if os.access(Path.home(), os.W_OK) else own, real / own.relative_to(study)]


class _ScriptRunner:
    """`known` is what the first runs showed. The study keeps it for this snapshot, seed and way of scoring."""

    subject: Subject

    def __init__(self, command: Command, site: Site, context: StudyContext) -> None:
        self.command, self.context, self.site, self.scoring = command, context, site.one_at_a_time(), command.scoring
        if not isinstance(command, ResumedCommand):
            check_launcher(command.filled({})[0], command.named_paths)
        self.is_dry_run = context.folder is None
        study = (context.folder or _temporary_folder(command)).resolve()
        if self.is_dry_run:
            weakref.finalize(self, remove, study)
        inputs = open_inputs(command, site, study, context.say)
        remove_idle_workspaces(inputs.snapshot.home)  # The study's folder may have been moved since they were made.
        weakref.finalize(self, remove_idle_workspaces, inputs.snapshot.home)
        save_call(inputs.snapshot, command, context.arguments)
        self.starter = Starter(command, site, study, inputs, _ledger_folders(command, context, study))
        self.key = inputs.snapshot.home.name
        self.known_name = f"first runs {fingerprint((self.key, context.seed, self.scoring.key))}"
        self.known: dict[str, Any] = context.recall(self.known_name) or {}
        self.starter.patience = self.known.get("patience", self.starter.patience)
        # A dry run has no folder that another machine could see.
        self.can_start = not self.is_dry_run or self.starter.is_local
        if not self.can_start:
            context.say("The script was not started, as it would run on the cluster. The first run will check it.")
        large = [name for name in inputs.snapshot.contents.linked if not Path(command.folder, name).is_symlink()]
        if large and self.starter.is_local and not self.starter.assignment.launcher.is_covered:
            context.say(
                f"No overlay can guard the working folder here, so each worker gets a copy of its large files, such as "
                f"{large[0]}. Files that are read-only or behind a link are not copied."
            )

    @property
    def workers(self) -> int:
        return self.starter.workers

    def seconds(self, runs: Sequence[Planned]) -> float | None:
        return sum(run.length for run in runs) * self.known["seconds"] if "seconds" in self.known else None

    def remember(self, **facts: Any) -> None:
        self.known |= facts
        self.context.remember(self.known_name, self.known)

    def describe(
        self,
        entrants: Mapping[str, ResolvedOptimizer],
        steps: int | None = None,
        parameters: int | None = None,
        notes: Sequence[str] = (),
    ) -> Subject:
        """Return the study's subject, which has short runs if the command is told its length."""
        command, scoring = self.command, self.scoring
        facts = TaskFacts.of_own_loop(command.name, scoring.name, command.higher_is_better, command.steps or steps)
        return Subject(
            replace(facts, parameters=parameters, notes=list(notes), score_at=scoring.score_at),
            self.key,
            entrants,
            self.site.environment,
            short_length=SHORT_LENGTH if command.steps else None,
            why_whole="" if command.steps else "Short runs need {steps} in the command.",
            scoring=fingerprint(scoring.key),
        )

    def outcome(self, finished: Finished | str) -> Outcome:
        if isinstance(finished, str):
            return Outcome("failed", error=finished)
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
        finished = self.starter.one(start)
        if self.is_dry_run and finished.status is None and not finished.all("diverged"):
            self._report_part(finished)
            return finished, None
        outcome = outcome_of(finished, self.scoring)
        if sentence := checks.check_first_run(finished, outcome, self.scoring):
            self.context.say(sentence)
            self.learn_pace(start.runs[0], finished)
        return finished, outcome

    def _report_part(self, finished: Finished) -> None:
        """Say what a dry run has seen of a script that it did not let finish."""
        marks = (finished.home / MARKS).read_bytes().splitlines() if (finished.home / MARKS).exists() else []
        last = json.loads(marks[-1]) if marks else {}
        pace = f"A run takes longer than the {finished.seconds:.0f} s for which it was tried."
        if last.get("steps") and last["seconds"]:
            step_seconds = last["seconds"] / last["steps"]
            pace += f" Each 1,000 steps take about {1000 * step_seconds:,.3g} s."
            if self.command.steps:
                self.known["seconds"] = finished.seconds + self.command.steps * step_seconds - DRY_RUN_SECONDS
        found = find_series(finished, self.scoring)
        check_roles(found, self.scoring)
        score = f"So far the score is read from: {found[0].where}" if found else "It has given no score yet."
        self.context.say(
            f"{pace} Only a whole run can check that the script ends well, gives a score with one reading, can be "
            f"shortened and saves over no file of yours. {score}"
        )


class _ReplacingRunner(_ScriptRunner):
    """Its first run is the untouched script. A probe of a few steps then tries the contenders."""

    def __init__(
        self, command: Command, contenders: Sequence[Contender], tuning: Tuning, site: Site, context: StudyContext
    ) -> None:
        context.check(usual := replacing_entrants(contenders, tuning, None))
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
        # What a probe finds does not depend on the score options.
        observed, tried_name = self.known["observed"], f"probes {self.key} {context.seed}"
        self.replacement = Replacement(
            contenders, tuning, observed, context.recall(tried_name) or {}, compresses=not command.steps
        )
        if swaps := self.replacement.due_probes():
            probe = self.starter.plan(
                replace(first, seed=derive(context.seed, "probe")), ascii([*swaps]), Swap(), swaps
            )
            finished = self.starter.one(probe)
            finished.discard()
            self.replacement.learn(finished)
            context.remember(tried_name, self.replacement.tried)
        entrants, notes = self.replacement.field()
        for note in notes:
            context.say(note)
        self.initial_weights = {first.seed: observed["optimizers"][0]["start"]}
        subject = self.describe(entrants, self.replacement.steps, self.replacement.parameters, notes)
        if not command.steps:
            subject = replace(subject, short_length=self.replacement.short_length, why_whole=self.replacement.why_whole)
        key = fingerprint((self.key, self.replacement.key))
        self.subject = replace(subject, key=key, baseline=YOURS, first_run=self.replacement.first_run(context.seed))

    def train(self, runs: Sequence[Planned], due: Collection[Planned], extent: Extent, finish: Finish) -> None:
        def note(start: Start, finished: Finished | str) -> None:
            run, outcome = start.runs[0], self.outcome(finished)
            if isinstance(finished, Finished):
                self._check_initial_weights(run.seed, finished)
                steps = max((progress["steps"] for progress in finished.leading("progress")), default=0)
                outcome.ignored_length = run.length < 1 and steps >= (self.replacement.steps or steps + 1)
            finish([run], [outcome])

        self.starter.each([self._plan(run) for run in due], note)

    def _plan(self, run: Planned) -> Start:
        swap = self.replacement.swap(run)
        is_whole = not self.command.steps or run.steps in (None, self.command.steps)
        if swap == Swap() and is_whole and run.seed == self.first.runs[0].seed:
            return replace(self.first, runs=(run,))
        return self.starter.plan(run, self.replacement.key + self.subject.entrants[run.name].key, swap)

    def _check_initial_weights(self, seed: int, finished: Finished) -> None:
        """Runs of one seed start from the same weights, unless one has read what another left outside the folder."""
        for own in finished.leading("optimizer"):
            if self.initial_weights.setdefault(seed, own["start"]) != own["start"]:
                read = (access.name for access in finished.accesses if access.kind == "read" and access.size > 0)
                if left := [path for path in read if path in self.starter.inputs.written and Path(path).is_absolute()]:
                    finished.discard()
                    raise SteepestError(RESUMES.format(f"it read {left[0]}, and then began with other weights"))


class _TellingRunner(_ScriptRunner):
    """The command tells the script its optimizer and learning rate. Its runs are compared as they end."""

    def __init__(
        self, command: Command, contenders: Sequence[Contender], tuning: Tuning, site: Site, context: StudyContext
    ) -> None:
        entrants = named_entrants(contenders, tuning, command.placeholders)
        context.check(entrants)
        super().__init__(command, site, context)
        self.subject = self.describe(entrants)
        self.seen = [checks.Seen(*run) for run in self.known.get("seen", ())]
        self.effects = checks.effects(self.seen)
        if self.is_dry_run and self.can_start:
            name, first = next(iter(entrants.items()))
            run = Planned(name, first.usual_settings, derive(context.seed, "repeat", 0), "tune", 0, 0)
            self.run_first(self._plan(run), Limits(total=2 * DRY_RUN_SECONDS))
            context.say("Only the study's runs can check that the script uses the optimizer, learning rate and seed.")

    def train(self, runs: Sequence[Planned], due: Collection[Planned], extent: Extent, finish: Finish) -> None:
        def note(start: Start, finished: Finished | str) -> None:
            run, outcome = start.runs[0], self.outcome(finished)
            if run.stage == "timing":  # It is too short and too timid for equal scores to mean anything.
                finish([run], [outcome])
                return
            self._see(run, outcome)
            if outcome.status == "ok" and isinstance(finished, Finished):
                if "patience" not in self.known:
                    self.learn_pace(run, finished)
                outcome.ignored_length = run.length < 1 and self._ignores_length(run, outcome)
            finish([run], [outcome])
            if outcome.status == "ok" and "seed" not in self.effects:  # Otherwise only confirming would show it.
                again = replace(run, seed=derive(run.seed, "probe"))
                self._see(again, self.outcome(self.starter.one(self._plan(again, "probe"))))

        starts = [self._plan(run) for run in due]
        if runs[0].stage != "timing":
            if not self.known:
                note(starts[0], self.run_first(starts.pop(0), Limits())[0])
            while starts and ("seed" not in self.effects or "patience" not in self.known):
                note(starts[0], self.starter.one(starts.pop(0)))
        self.starter.each(starts, note)

    def _plan(self, run: Planned, purpose: str = "") -> Start:
        return self.starter.plan(run, run.name + purpose, None)

    def _ignores_length(self, run: Planned, outcome: Outcome) -> bool:
        """Only the scores can show it: they are then the same in a run of half the steps."""
        if "ignores_length" not in self.known:
            shorter = self.outcome(
                self.starter.one(self._plan(replace(run, steps=(run.steps or 0) // 2 or 1), "probe"))
            )
            self.remember(ignores_length=shorter.curves == outcome.curves and run.steps != 1)
        return bool(self.known["ignores_length"])

    def _see(self, run: Planned, outcome: Outcome) -> None:
        if outcome.status != "failed" and len(self.effects) < 3:
            others = sorted(setting for setting in run.settings.items() if setting[0] != "lr")
            rest = ascii([run.steps or self.command.steps, *others])
            scores = outcome.curves.held_out_metric if outcome.status == "ok" else []
            self.seen.append(checks.Seen(run.name, run.settings.get("lr"), run.seed, rest, scores))
            self.remember(seen=self.seen)
            self.effects = checks.effects(self.seen)
