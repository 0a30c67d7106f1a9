"""Trains by starting the user's script, once its first runs have shown that their scores can be believed."""

import json
import tempfile
import time
import weakref
from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from steepest.contenders import spaces
from steepest.contenders.contender import Contender
from steepest.contenders.entrants import USUAL_RATE, Entrant
from steepest.contenders.knobs import Tuning
from steepest.errors import SteepestError
from steepest.execution import shipping
from steepest.execution.site import Site
from steepest.files import write_atomically
from steepest.identity.fingerprint import fingerprint
from steepest.identity.readings import digest_paths, still_holds
from steepest.records import UNTOUCHED, Curves, Outcome, Planned, Reading, TaskFacts
from steepest.runners.base import Extent, Finish, Occasion, Runner, Subject
from steepest.runners.command import checks
from steepest.runners.command.command import Command
from steepest.runners.command.field import YOURS, ScriptFacts, has_own_decay, named_entrants, replacing_entrants
from steepest.runners.command.inside.orders import TRYOUT_RATE, Swap
from steepest.runners.command.launching import Finished
from steepest.runners.command.outcomes import account, changed_since, check_unedited, outcome_of, reading_of
from steepest.runners.command.remedies import BY_HAND, RESUMES
from steepest.runners.command.starts import Start, Starter
from steepest.seeds import derive

OUTPUTS = "run-outputs"  # in the study's folder
PATIENCE, LEAST_PATIENCE = 20, 300  # a run has hung if it is silent for so many first runs, and so many seconds


def runner_for(
    command: Command, contenders: Sequence[Contender], tuning: Tuning, site: Site, occasion: Occasion
) -> Runner:
    return (_Replacing if command.replaces else _Telling)(command, contenders, tuning, site, occasion)


class _ScriptRunner:
    """`known` is what the first runs showed. It is kept beside their output, for as long as what they read holds."""

    subject: Subject

    def __init__(self, command: Command, site: Site, occasion: Occasion) -> None:
        self.command, self.occasion, self.site, self.began = command, occasion, site.one_at_a_time(), time.time_ns()
        self.folder = Path(command.folder)
        self.scratch = tempfile.TemporaryDirectory(prefix="steepest-") if occasion.folder is None else None
        self.outputs = Path(occasion.folder or self.scratch.name).resolve() / OUTPUTS  # type: ignore[union-attr]
        self.starter = Starter(command, site, self.outputs)
        weakref.finalize(self, self.starter.launcher.tidy)
        decisive = command.arguments, command.score.strip(), command.steps, command.version, str(self.folder)
        self.key = fingerprint((*decisive, digest_paths(command.reads), self.site.identity))
        self.file = self.outputs / f".first-runs-{self.key[:12]}-{occasion.seed}.json"
        self.known: dict[str, Any] = json.loads(self.file.read_bytes()) if self.file.exists() else {}
        if self.known and not still_holds(self.reading):
            self.known = {}
        self._be_patient()

    def _be_patient(self) -> None:
        if self.known.get("is_whole"):
            self.starter.patience = max(LEAST_PATIENCE, PATIENCE * self.known["seconds"])

    @property
    def reading(self) -> Reading:
        kept = self.known.get("reading")  # a dry run has none
        return Reading(tuple(kept["names"]), kept["digest"]) if kept else Reading()

    @property
    def workers(self) -> int:
        return self.starter.executor.workers if self.starter.executor else 1

    def seconds(self, runs: Sequence[Planned]) -> float | None:
        return len(runs) * self.known["seconds"] if "seconds" in self.known else None

    def remember(self, **facts: Any) -> None:
        self.known |= facts
        write_atomically(self.file, json.dumps(self.known))

    def facts(self, notes: list[str]) -> TaskFacts:
        command, label = self.command, self.command.score.strip(" :='\"") or self.command.score
        label = "printed accuracy" if label == "accuracy" else label  # which reports would take for a fraction
        steps = command.steps or self.known.get("progress", {}).get("steps")
        parameters = self.known.get("optimizer", {}).get("parameters")
        facts = TaskFacts.of_own_loop(command.name, label, command.higher_is_better, steps)
        return replace(facts, parameters=parameters, notes=notes)

    def judge(self, start: Start, finished: Finished | str) -> Outcome:
        if isinstance(finished, str):
            return Outcome("failed", error=finished)
        checks.check_any_run(finished, self.command.replaces)
        outcome = outcome_of(finished, self.command.score)
        outcome.reading = reading_of(finished, start.arguments, self.folder, self.outputs)
        check_unedited(outcome.reading, self.folder, self.began)
        return outcome

    def run_first(self, start: Start) -> tuple[Finished, Outcome]:
        outcome = self.judge(start, finished := self.starter.one(start))
        checks.check_first_run(finished, outcome, self.command.score)
        self.known |= {"reading": asdict(outcome.reading), "seconds": finished.seconds, "began": finished.began}
        self.known["is_whole"] = outcome.status == "ok"
        self._be_patient()
        return finished, outcome


class _Replacing(_ScriptRunner):
    """Its first run is the untouched script's first confirming run. A probe of one step then tries the contenders."""

    def __init__(
        self, command: Command, contenders: Sequence[Contender], tuning: Tuning, site: Site, occasion: Occasion
    ) -> None:
        occasion.check(replacing_entrants(contenders, tuning, None))
        super().__init__(command, site, occasion)
        self.first = Planned(UNTOUCHED, {}, derive(occasion.seed, "repeat", 0), "confirm", 0, 0)
        self.own_decays = {contender.name for contender in contenders if has_own_decay(contender)}
        self.starts: dict[int, str] = {}  # each seed's initial weights
        try:
            with FileLock(self.outputs / ".first-runs.lock", timeout=0):
                if not self.known:
                    self._meet_script()
                script = self._script()
                self.entrants = replacing_entrants(contenders, tuning, script)
                left_out, only_adamw = self._try_out()
                self.entrants = replacing_entrants(contenders, tuning, script, only_adamw)
        except Timeout as error:
            raise SteepestError(f"Another study is running in {occasion.folder}. Wait for it.") from error
        notes = [f"{name} was left out: {reason}." for name, reason in left_out.items()]
        if left_out and left_out.keys() == self.entrants.keys() - {YOURS, UNTOUCHED}:
            raise SteepestError(" ".join([*notes, "That leaves nothing to compare."]))
        for note in notes:
            occasion.say(note)
        entrants = {name: entrant for name, entrant in self.entrants.items() if name not in left_out}
        key = fingerprint((self.key, script.rate))
        self.subject = Subject(self.facts(notes), key, entrants, self.site.environment, baseline=YOURS)

    def _meet_script(self) -> None:
        if self.scratch:  # a dry run
            finished = self._probe(self.first, {})
        else:
            self.occasion.say(f"Running {self.command.name} as it is. Each run's output goes to {self.outputs}.")
            finished, outcome = self.run_first(self.starter.plan(self.first, self.key, Swap()))
            if not finished.leading("sketch"):
                raise SteepestError(account(finished, "The script's optimizer took no step with finite gradients."))
            self.known |= {"progress": finished.leading("progress")[-1], "outcome": asdict(outcome)}
        self.remember(optimizer=finished.leading("optimizer")[0], sketch=finished.leading("sketch")[0]["sketch"])

    def _script(self) -> ScriptFacts:
        """Its rate is the one that it built its optimizer with, unless its schedule peaks far from there."""
        own = self.known["optimizer"]
        peak = self.known.get("progress", {}).get("peak_rate") or own["rate"]
        rate = own["rate"] if own["rate"] / 2 <= peak <= own["rate"] * 1.001 else spaces.rounded(peak)
        if not rate > 0 and not self.scratch:
            raise SteepestError("The script's learning rate is 0 in every step, so there is none to scale.")
        return ScriptFacts(
            own["factory"],
            own["place"],
            rate or USUAL_RATE,
            own["decay"],
            own["decay_form"],
            own["momenta"],
            own["builder"],
        )

    def _probe(self, run: Planned, tryouts: dict[str, Swap]) -> Finished:
        finished = self.starter.one(self.starter.plan(run, self.key, Swap(), tryouts))
        checks.check_any_run(finished, replaces=True)
        if not finished.leading("tryouts"):
            raise SteepestError(f"A probe of the script's first step failed. {account(finished)}")
        return finished

    def _try_out(self) -> tuple[dict[str, str], list[str]]:
        """Who is left out and why, and who is AdamW on this model."""
        tried: dict[str, str] = self.known.get("tried", {})
        keys = {name: fingerprint((each.key, each.usual_settings)) for name, each in self.entrants.items()}
        del keys[UNTOUCHED]
        if due := [name for name, key in keys.items() if key not in tried]:
            swaps = {name: self._swap(name, self.entrants[name].usual_settings, is_tryout=True) for name in due}
            finished = self._probe(replace(self.first, seed=derive(self.occasion.seed, "probe")), swaps)
            if finished.leading("sketch")[0]["sketch"] == self.known["sketch"]:
                raise SteepestError(checks.NO_SEED)
            (found,) = finished.leading("tryouts")
            if YOURS in found["unfit"] or YOURS in found["deaf"]:
                cause = found["unfit"].get(YOURS, 'it takes the same steps whatever group["lr"] is')
                raise SteepestError(f"The rate of the script's optimizer cannot be scaled: {cause}. {BY_HAND}")
            if found["deaf"]:
                raise SteepestError(
                    f'{found["deaf"][0]} takes the same steps whatever group["lr"] is, so it can follow neither the '
                    "study's rate nor the script's schedule. Have it read its rate from there in each step."
                )
            unfit = {name: f"its step in this script raised {error}" for name, error in found["unfit"].items()}
            self.known["only_adamw"] = [*self.known.get("only_adamw", ()), *map(keys.get, found["only_adamw"])]
            self.remember(tried=(tried := tried | {keys[name]: unfit.get(name, "") for name in due}))
        no_modes = checks.why_no_modes(self.known["progress"]) if "progress" in self.known else None
        reasons = {name: tried[key] or (self.entrants[name].facts.has_modes and no_modes) for name, key in keys.items()}
        only_adamw = [name for name, key in keys.items() if key in self.known["only_adamw"]]
        return {name: reason.rstrip(".") for name, reason in reasons.items() if reason}, only_adamw

    def _swap(self, name: str, settings: dict[str, Any], is_tryout: bool = False) -> Swap:
        if name == UNTOUCHED:
            return Swap()
        factory = None if name == YOURS else shipping.pack_whole(self.entrants[name].recipe.factory)
        if is_tryout and name not in self.own_decays:  # or a deaf rule's weights would differ by their decay
            settings = {name: value for name, value in settings.items() if name != "weight_decay"}
        own_rate = TRYOUT_RATE if is_tryout else self._script().rate
        return Swap(factory, shipping.pack_whole(settings), own_rate, name in self.own_decays)

    def train(self, runs: Sequence[Planned], due: Collection[Planned], extent: Extent, finish: Finish) -> None:
        check_unedited(self.reading, self.folder, self.began)
        starts = []
        for run in due:
            if (run.name, run.seed) == (UNTOUCHED, self.first.seed) and (kept := self.known.get("outcome")):
                finish([run], [Outcome(**kept | {"curves": Curves(**kept["curves"]), "reading": self.reading})])
            else:
                key = self.key + self.entrants[run.name].key
                starts.append(self.starter.plan(run, key, self._swap(run.name, run.settings)))

        def note(start: Start, finished: Finished | str) -> None:
            outcome = self.judge(start, finished)
            if not isinstance(finished, str):
                self._check_start(start.runs[0].seed, finished)
            finish(start.runs, [outcome])

        self.starter.each(starts, note)

    def _check_start(self, seed: int, finished: Finished) -> None:
        """Runs of one seed start from the same weights, unless one has read what another left outside the folder."""
        self.starts[self.first.seed] = self.known["optimizer"]["start"]
        for own in finished.leading("optimizer"):
            if self.starts.setdefault(seed, own["start"]) != own["start"]:
                files = (Path(name) for kind, name in finished.reads if kind == "file")
                elsewhere = (str(file) for file in files if not file.is_relative_to(self.folder))
                if left := [file for file in elsewhere if changed_since(file, self.known.get("began", self.began))]:
                    raise SteepestError(RESUMES.format(f"it read {left[0]}, and then began with other weights"))


class _Telling(_ScriptRunner):
    """The command tells the script its optimizer and rate. Its runs are held against each other as they end."""

    def __init__(
        self, command: Command, contenders: Sequence[Contender], tuning: Tuning, site: Site, occasion: Occasion
    ) -> None:
        entrants: dict[str, Entrant] = named_entrants(contenders, tuning, command.placeholders)
        occasion.check(entrants)
        super().__init__(command, site, occasion)
        self.subject = Subject(self.facts([]), self.key, entrants, self.site.environment)
        self.seen = [checks.Seen(*run) for run in self.known.get("seen", ())]
        self.effects = checks.effects(self.seen)

    def train(self, runs: Sequence[Planned], due: Collection[Planned], extent: Extent, finish: Finish) -> None:
        def note(start: Start, outcome: Outcome) -> None:
            self._see(run := start.runs[0], outcome)
            finish(start.runs, [outcome])
            if outcome.status == "ok" and "seed" not in self.effects:  # or only confirming would show it
                again = self._plan(replace(run, seed=derive(run.seed, "probe")), "probe")
                self._see(again.runs[0], self.judge(again, self.starter.one(again)))

        starts = [self._plan(run) for run in due]
        if runs[0].stage == "timing":  # too short and too timid for equal scores to mean anything
            self.starter.each(starts, lambda start, finished: finish(start.runs, [self.judge(start, finished)]))
            return
        if not self.known:
            note(starts[0], self.run_first(starts.pop(0))[1])
        while starts and "seed" not in self.effects:
            note(starts[0], self.judge(starts[0], self.starter.one(starts.pop(0))))
        self.starter.each(starts, lambda start, finished: note(start, self.judge(start, finished)))

    def _plan(self, run: Planned, purpose: str = "") -> Start:
        return self.starter.plan(run, self.key + purpose, None)

    def _see(self, run: Planned, outcome: Outcome) -> None:
        if outcome.status != "failed" and len(self.effects) < 3:
            rest = ascii([run.steps or self.command.steps, *sorted(s for s in run.settings.items() if s[0] != "lr")])
            scores = outcome.curves.held_out_metric if outcome.status == "ok" else []
            self.seen.append(checks.Seen(run.name, run.settings.get("lr"), run.seed, rest, scores))
            self.remember(seen=self.seen)
            self.effects = checks.effects(self.seen)
