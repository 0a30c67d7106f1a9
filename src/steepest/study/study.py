"""A design and a store: it hands out runs, and keeps what comes of them."""

import hashlib
import math
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Self

from steepest.contenders import spaces
from steepest.contenders.contender import gather
from steepest.contenders.entrants import enter_own_loop
from steepest.contenders.knobs import Tuning
from steepest.errors import SteepestError
from steepest.files import STUDY_FILE
from steepest.identity.fingerprint import fingerprint
from steepest.identity.reach import ATOMS
from steepest.identity.readings import still_holds
from steepest.records import UNTRAINED, Outcome, Planned, Run, StudyRecord, TaskFacts, count_trained
from steepest.results import EXPORTS, Results
from steepest.runners.base import Subject
from steepest.runners.scores import as_outcome
from steepest.study.building import Builder
from steepest.study.designs import warm
from steepest.study.designs.base import Design, Search
from steepest.study.designs.choice import Plan, choose
from steepest.study.storage import folders, log_scale
from steepest.study.storage.assembly import assemble, note_cut_short
from steepest.study.storage.store import Store


class Study:
    """A study whose runs you train yourself, anywhere and in any order.

    Args:
        optimizers: As for `compare`.
        runs: The budget; by default 15 for each optimizer.
        higher_is_better: False for a loss or an error.
        out: A folder, with which the same call carries on after a restart. With None, nothing is stored.
        name: What reports call the task. The study cannot see your code, so change the name when you change that.
        metric: What reports call the score.
        repeats, trials, seed, baseline, tune, lr, weight_decay: As for `compare`.
    """

    def __init__(
        self,
        optimizers: Any = None,
        *,
        runs: int | None = None,
        higher_is_better: bool = True,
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
        tuning = Tuning(searches=trials != 0, lr=lr, tune=tune, weight_decay=weight_decay)
        entrants = {contender.name: enter_own_loop(contender, tuning) for contender in gather(optimizers)}
        facts = TaskFacts.of_own_loop(name, metric, higher_is_better)
        folder = None if out is None else Path(out).expanduser()
        if folder is not None:
            folders.check_free(folder, STUDY_FILE, EXPORTS)
        subject, plan = Subject(facts, f"told {name}", entrants, {}), Plan(runs, repeats, trials, seed, baseline)
        self._settle(subject, plan)
        with nullcontext() if folder is None else folders.claim(folder):
            self._open(folder, "")
        self._retries = False
        self._advance()

    @classmethod
    def over(cls, subject: Subject, plan: Plan, folder: Path | None, command: str = "") -> Self:
        """The study of a runner's subject. It tries again the runs that failed in an earlier call."""
        study = cls.__new__(cls)
        study._settle(subject, plan)
        study._open(folder, command)
        study._advance()
        return study

    def _settle(self, subject: Subject, plan: Plan) -> None:
        if plan.target is not None and subject.facts.known_resolution and plan.target > 1:
            raise SteepestError(f"An accuracy is a fraction, so give the target as one, not as {plan.target:g}.")
        if plan.scale == "log":
            subject = replace(subject, facts=replace(subject.facts, metric=log_scale.PREFIX + subject.facts.metric))
        self.subject = subject
        self.plan = replace(plan, baseline=plan.baseline_of(list(subject.entrants), subject.baseline))
        self.searches = [Search(name, e.space, e.fixed, e.start_rate, e.rule) for name, e in subject.entrants.items()]
        self._budgets, self._retries = [plan.budget(len(self.searches))], True
        choose(self.plan, self.searches, subject.facts, False, self._budgets)  # it refuses a budget that is too small

    def _open(self, folder: Path | None, command: str) -> None:
        self.folder, self._command, self._lock = folder, command, threading.RLock()
        self._store = Store(folder, write=True)
        self._stored, self._holds = self._store.outcomes(), cache(still_holds)
        self._scope = f"{self.subject.key} {self.plan.seed}"
        searched = [(each.name, spaces.descriptions(each.space), each.fixed, each.start_rate) for each in self.searches]
        entered = [(each.key, each.facts.steps) for each in self.subject.entrants.values()]
        self._own_scope = fingerprint((self._scope, searched, entered, self.plan.scale))
        if self.plan.axis is not None:
            self._start_from_neighbour()
        self._frozen: list[str] = []  # the optimizers whose settings an earlier call has begun to confirm
        if not self.plan.is_grid:
            had, self._frozen = self._earlier_freeze()
            self._budgets = had + [budget for budget in self._budgets if budget > max(had, default=0)]
        self.design = self._design()
        self._rounds = self.design.rounds()
        self._keys: dict[Planned, str] = {}
        self._outcomes: dict[str, Outcome] = {}
        self._shown: int | None = None  # how many of the runs so far are in the folder's plan
        self._due: dict[tuple[Any, ...], Planned] = {}
        self.round: list[Planned] = []
        self.reused = self.told = 0

    def _start_from_neighbour(self) -> None:
        """Its settings are kept as they first were, or a longer study there would make other runs here."""
        self.remember("start", start := self.recall("start", self.plan.start))
        self.searches = [warm.started(each, start.get(each.name), self.plan.is_grid) for each in self.searches]
        trials = warm.fewer(self.plan.grid_size()[1]) if start and self.plan.is_grid else self.plan.trials
        self.plan = replace(self.plan, start=start, trials=trials)

    def _earlier_freeze(self) -> tuple[list[int], list[str]]:
        """The budgets and optimizers of an earlier confirming, unless what its tuning read has been edited since."""
        readings = {each.reading.digest: each.reading for stored in self._stored.values() for each in stored}
        for digests, budgets, names in self.recall("freezes", []):
            if all(self._holds(readings[digest]) for digest in digests):
                return budgets, names
        return [], []

    def _freeze(self) -> None:
        tuning = (self._outcomes[key] for run, key in self._keys.items() if run.stage == "tune")
        digests = sorted({outcome.reading.digest for outcome in tuning})
        names = sorted({run.name for run in self._keys if run.stage == "confirm"})
        others = [each for each in self.recall("freezes", []) if each[0] != digests]
        self.remember("freezes", [[digests, self._budgets, names], *others])

    def _design(self) -> Design:
        return choose(self.plan, self.searches, self.subject.facts, self.subject.scores_untrained, self._budgets)

    def ask(self) -> list[Planned]:
        """The runs of this round that have no score yet, each with a `name`, `settings` and `seed`; none at the end."""
        with self._lock:
            if self._shown != len(self._keys):
                self._show(self._keys)
            return self.upcoming()

    def tell(self, run: Planned, score: Any) -> None:
        """Give a run its score: a number, or `{"val": …, "test": …}`. NaN means that it diverged."""
        self.tell_together([run], [as_outcome(score)])

    def results(self) -> Results:
        """As far as the study has come. It draws nothing until it is saved or shown."""
        with self._lock:
            if self._shown is None:
                self._show(self._keys if self._due and not self.reused else self._begun())
            else:
                self._show(list(self._keys)[: max(self._shown, len(self._begun()))])
            record, ahead = assemble(self._store, note_look=True)
        return Results(record, self.folder, Builder(self.subject.entrants), ahead)

    def upcoming(self) -> list[Planned]:
        """What `ask` would give. Until it is asked, the round is no part of the study."""
        return list(self._due.values())

    def tell_together(self, runs: Sequence[Planned], outcomes: Sequence[Outcome]) -> None:
        """They are stored all or not at all."""
        with self._lock:
            if unknown := [run for run in runs if not isinstance(run, Planned) or _place(run) not in self._due]:
                raise SteepestError(f"{unknown[0]!r} is not waiting for a score: it has one, or ask() did not give it.")
            ended = [(self._keys[self._due[_place(run)]], outcome) for run, outcome in zip(runs, outcomes, strict=True)]
            if self._shown != len(self._keys):
                self._show(self._keys)
            self._store.add(ended)
            self._outcomes.update(ended)
            self.told += count_trained(runs)
            for run in runs:
                del self._due[_place(run)]
            if not self._due:
                self._advance()

    @property
    def left(self) -> int:
        """About how many runs are still to train, if the study does not end early."""
        due = count_trained(self._due.values())
        taken = count_trained(self._keys)
        total = sum(self.design.expected.values())
        total = total if self.plan.is_grid else min(total, self.plan.budget(len(self.searches)))
        return due + max(0, total - taken) if self._due else 0

    @property
    def outcomes(self) -> list[Outcome]:
        return list(self._outcomes.values())

    @property
    def has_other_runs(self) -> bool:
        """Whether the folder has runs, and none is of this study."""
        return bool(self._stored) and not self.reused

    def origin(self, run: Run) -> tuple[Planned, str]:
        """How one of the results' runs was planned, and what identifies its outcome."""
        place = run.optimizer, run.stage, run.repeat, run.trial
        planned, key = next(each for each in self._keys.items() if _place(each[0])[:4] == place)
        return planned, key + self._outcomes[key].reading.digest

    def recall(self, name: str, default: Any = None) -> Any:
        """What an earlier call about these optimizers on this task has settled."""
        return self._store.recall(self._own_scope, name, default)

    def remember(self, name: str, value: Any) -> None:
        self._store.remember(self._own_scope, name, value)

    def close(self) -> None:
        """Let go of the folder's database."""
        self._store.close()

    def _advance(self) -> None:
        """Through every round whose outcomes are known."""
        while not self._due:
            outcomes = [self._as_judged(self._outcomes[self._keys[run]]) for run in self.round]
            try:
                runs = self._rounds.send(outcomes) if self._keys else next(self._rounds)
            except StopIteration:
                self.round = []
                return
            runs = [self._with_length(run) for run in runs]
            keys = {run: self._key(run) for run in runs}
            found = {key: self._found(run, key) for run, key in keys.items() if key not in self._outcomes}
            # A list of choices can come up twice.
            due = {key: run for run, key in reversed(keys.items()) if key in found and found[key] is None}
            counted = count_trained((*self._keys, *runs))
            if due and not self.plan.is_grid and counted > self.plan.budget(len(self.searches)):
                self.round = []  # an earlier, larger budget still sets the tests, but this one is spent
                return
            self.round = runs
            self._keys |= keys
            self._outcomes |= {key: outcome for key, outcome in found.items() if outcome is not None}
            self.reused += len(found) - len(due)
            self._due = {_place(run): run for run in runs if due.get(keys[run]) is run}

    def _as_judged(self, outcome: Outcome) -> Outcome:
        if self.plan.scale != "log":
            return outcome
        log_scale.check_positive(outcome)
        return log_scale.logged(outcome, self.subject.facts.metric)

    def _with_length(self, run: Planned) -> Planned:
        """Only where it matters: a runner refuses code that ignores a length which the study has set."""
        if run.name == UNTRAINED:
            return run
        steps = self.subject.entrants[run.name].facts.steps or (self.plan.value if self.plan.axis == "steps" else None)
        return run if steps is None else replace(run, steps=steps)

    def _key(self, run: Planned) -> str:
        settings = sorted(run.settings.items())
        is_plain = all(type(value) in ATOMS for _, value in settings)
        entrant = run.name and self.subject.entrants[run.name].key
        decisive = self.subject.key, entrant, run.seed, run.is_tested, settings if is_plain else fingerprint(settings)
        length = () if run.steps in (None, self.subject.facts.steps) else (run.steps,)
        return hashlib.sha256(ascii((*decisive, *length)).encode()).hexdigest()

    def _found(self, run: Planned, key: str) -> Outcome | None:
        valid = [outcome for outcome in self._stored.get(key, ()) if self._holds(outcome.reading)]
        sound = [outcome for outcome in valid if outcome.status != "failed"]
        return next(iter(sound if self._is_retried(run) else sound + valid), None)

    def _is_retried(self, run: Planned) -> bool:
        return self._retries and not (run.stage == "tune" and run.name in self._frozen)

    def _begun(self) -> list[Planned]:
        """The runs so far, less a round that nobody has asked for."""
        is_untouched = all(self._keys[run] not in self._outcomes for run in self.round)
        return list(self._keys)[: len(self._keys) - len(self.round) * is_untouched]

    def _show(self, runs: Iterable[Planned]) -> None:
        """Make the folder show this study, with these of its runs."""
        runs = list(runs)
        if self._shown is None:
            note_cut_short(self._store)
        if not self.plan.is_grid and any(run.stage == "confirm" for run in runs[self._shown or 0 :]):
            self._freeze()
        self._publish(self.design.describe(self._record()), runs[self._shown or 0 :], anew=self._shown is None)
        self._shown = len(runs)

    def _publish(self, record: StudyRecord, runs: Iterable[Planned], anew: bool) -> None:
        plan = ((run, self._keys[run], self._outcomes.get(self._keys[run])) for run in runs)
        self._store.show(self._scope, record, plan, anew)

    def _record(self) -> StudyRecord:
        subject = self.subject
        ways = self.recall("ways", {})
        if subject.facts.ways and (ways := ways | subject.facts.ways):
            self.remember("ways", ways)
        contenders = [entrant.facts for entrant in subject.entrants.values()]
        record = StudyRecord(
            replace(subject.facts, ways=ways), contenders, 0, 0, self.plan.seed, self.plan.baseline, subject.environment
        )
        plan, target = self.plan, None if self.plan.target is None else float(self.plan.target)
        record.command, record.equal, record.scale = self._command, plan.equal, plan.scale
        record.target = math.log10(target) if target and plan.scale == "log" else target
        record.axis, record.value, record.is_warm = plan.axis, plan.value, bool(plan.start)
        return record


Opener = Callable[[Subject, Plan, Path | None, str], Study]


def _place(run: Planned) -> tuple[Any, ...]:
    """The same for a copy that has been to another process."""
    return run.name, run.stage, run.repeat, run.trial, run.seed
