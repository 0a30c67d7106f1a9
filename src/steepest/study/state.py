"""A design joined to a store: which runs are due, and what came of the others."""

import hashlib
import itertools
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from steepest.contenders.spaces import as_json
from steepest.errors import SteepestError
from steepest.identity.fingerprint import fingerprint
from steepest.identity.readings import still_holds
from steepest.records import UNTRAINED, Outcome, Planned, Run, StudyRecord, count_whole_runs
from steepest.runners.base import Subject
from steepest.study.designs.base import History
from steepest.study.designs.choice import Plan
from steepest.study.retries import ATTEMPTS, Retries
from steepest.study.rounds import RoundLog, Rounds
from steepest.study.setup import StudySetup
from steepest.study.storage import log_scale
from steepest.study.storage.assembly import note_cut_short
from steepest.study.storage.store import Store

logger = logging.getLogger(__name__)

BRACKET_RUNS = 3  # the fewest that can bracket a learning rate
_PLAIN_TYPES = (type(None), bool, int, float, complex, str, bytes)


class Attempt(NamedTuple):
    run: Planned
    outcome: Outcome
    has_ended: bool  # False if it failed, and is to be tried again


class StudyState:
    """The rounds of one study, with their outcomes. `Study` and `compare` both work through it.

    It starts from the rounds that earlier calls planned, and asks the design for another round whenever every run has
    an outcome. A run whose outcome is already in the store is never due.
    """

    def __init__(self, subject: Subject, plan: Plan, store: Store, command: str = "") -> None:
        self.setup, self.store = StudySetup(subject, plan, store, command), store
        self._log = RoundLog(store, self.setup)
        self._stored, self._holds = store.outcomes(), cache(still_holds)
        self._retries = Retries(self._stored)
        self._rounds: Rounds = {}
        self._keys: dict[Planned, str] = {}
        self._outcomes: dict[str, Outcome] = {}  # by key, the latest attempt's
        self._due: dict[str, Planned] = {}  # by key, in the order of the rounds
        self._dropped: list[Planned] = []  # they left the study while due, but may still be training
        self._is_saved = self._is_asked = self._has_published = self._has_ended = False
        self._resume()
        self.reuses_nothing = bool(self._stored) and not self._outcomes

    def check_room_for_added(self) -> None:
        """Refuse a budget that earlier calls have spent, so that it leaves an added optimizer too little."""
        begun = {run.name for run, _ in self.history}
        added = [search.name for search in self.setup.searches if search.name not in begun]
        if added and (least := math.ceil(self.spent + BRACKET_RUNS * len(added))) > self.setup.budget:
            raise SteepestError(
                f"The runs already in the folder spend {self.spent:g} of a budget of {self.setup.budget:g}, which "
                f"leaves too little for {', '.join(added)}. Give at least {least} runs."
            )

    def upcoming(self) -> tuple[list[Planned], list[Planned]]:
        """The first round that has runs to train, and those runs. Both are empty at the end."""
        for runs in self._rounds.values():
            if due := [run for run in runs if self._due.get(self._keys[run]) is run]:
                return runs, due
        return [], []

    def ask(self) -> tuple[list[Planned], list[Planned]]:
        """As `upcoming`, and the round becomes a part of the folder's study."""
        self._begin()
        return self.upcoming()

    def find_waiting(self, run: Planned) -> Planned | None:
        """The run that waits for an outcome, of which this is a copy."""
        waiting = (*self._due.values(), *self._dropped)
        return next((each for each in waiting if _label(each) == _label(run) and _same_settings(each, run)), None)

    def tell(self, runs: Sequence[Planned], outcomes: Sequence[Outcome]) -> list[Attempt]:
        """Store these attempts, all or none, and return them as they were recorded."""
        self._begin()
        self._dropped = [run for run in self._dropped if run not in runs]
        was_flaky, rounds_changed, attempts = self._retries.is_flaky, False, []
        for run, outcome in zip(runs, outcomes, strict=True):
            earlier = self._outcomes.get(self._keys[run])
            if earlier is not None and earlier.status == "failed":
                outcome = replace(outcome, attempts=earlier.attempts + 1)
                if outcome.status != "failed" and earlier.attempts >= ATTEMPTS:
                    rounds_changed |= self._drop_rounds_after(run)
            if outcome.ignored_length and run.length < 1:
                run, rounds_changed = self._record_as_whole(run), True
            attempts.append((run, outcome))
        if rounds_changed:
            self._log.save(self._rounds)
        for run, outcome in attempts:
            self._retries.note(self._keys[run], outcome)
        recorded = [Attempt(run, outcome, self._retries.has_ended(outcome)) for run, outcome in attempts]
        self.store.add((self._keys[run], outcome, has_ended) for run, outcome, has_ended in recorded)
        self._outcomes.update((self._keys[run], outcome) for run, outcome in attempts)
        for run, _, has_ended in recorded:
            if has_ended and self._due.pop(self._keys[run], None) is not None:
                self._due_cost -= count_whole_runs([run])
        if rounds_changed or self._retries.is_flaky != was_flaky:
            self._is_saved = False
            self._find_due()
        had_ended = self._has_ended
        self._advance()
        if self._has_ended and not had_ended and not self.setup.plan.is_grid:
            self._log.note_end(int(self.setup.budget))
        return recorded

    def adopt(self, history: History) -> None:
        """Store finished runs as the study's first round. A state that is opened afterwards builds on them."""
        runs = self._look_up([run for run, _ in history])
        self.store.add((self._keys[run], outcome, True) for run, (_, outcome) in zip(runs, history, strict=True))
        self._log.save({1: runs})

    @property
    def spent(self) -> float:
        """How many whole runs have ended. Attempts that failed and were tried again cost nothing."""
        return round(self._planned_cost - self._due_cost, 6)

    @property
    def left(self) -> float:
        """About how many whole runs are still to train, if the study does not end early."""
        unplanned = 0 if self._has_ended else max(0, self.setup.size - self._planned_cost)
        return round(self._due_cost + unplanned, 6)

    @property
    def history(self) -> History:
        """The runs that have ended, in the order in which they were planned, with their outcomes as measured."""
        pairs = ((run, self._ended(run)) for runs in self._rounds.values() for run in runs)
        return [(run, outcome) for run, outcome in pairs if outcome is not None]

    def origin(self, run: Run) -> tuple[Planned, str]:
        """How one of the results' runs was planned, and what identifies its outcome."""
        wanted = run.optimizer, run.stage, run.repeat, run.trial, run.length
        planned, outcome = next(pair for pair in self.history if _label(pair[0])[:5] == wanted)
        return planned, self._keys[planned] + outcome.reading.digest

    def publish(self) -> None:
        """Make the store show this study as it stands. A round that nobody has asked for is left out."""
        rounds = dict(self._rounds)
        last = next(reversed(rounds.values()), [])
        is_unasked = len(rounds) > 1 and not self._is_asked and not any(self._keys[r] in self._outcomes for r in last)
        if is_unasked:
            rounds.popitem()
        if not self._is_saved:
            self._log.save(rounds)
        if self.setup.plan.picks and self._stored and not self._outcomes:
            return  # A paper's finished cells stay on show until this study has a result.
        if not self._has_published:
            note_cut_short(self.store)
        record = self._describe()
        shown = {UNTRAINED, *(facts.name for facts in record.contenders)}
        runs = [run for runs in rounds.values() for run in runs if run.name in shown]
        is_unchanged = self._is_saved and not self.setup.plan.picks
        plan = None if is_unchanged else [(run, self._keys[run], self._ended(run)) for run in runs]
        self.store.save_plan(self.setup.scope, record, plan)
        self._is_saved, self._has_published = not is_unasked, True

    def _begin(self) -> None:
        self._is_asked = True
        if not self._is_saved and self.store.is_on_disk:
            self.publish()

    def _describe(self) -> StudyRecord:
        record = self.setup.design.describe(self.setup.record(), self._as_judged(self.history))
        if record.summary is not None and self._due:
            record = replace(record, summary=replace(record.summary, has_ended=False))
        return record

    def _resume(self) -> None:
        """Take in the earlier calls' rounds, and those of their unfinished runs that this call wants and can afford."""
        self._rounds = self._earlier_rounds()
        self.setup.extensions = len(self._log.ended_budgets() - {self.setup.budget})
        affordable = self.setup.budget - count_whole_runs(run for run, _ in self.history) + 1e-9
        for number, runs in self._rounds.items():
            self._rounds[number] = []
            for run in runs:
                if self._ended(run) is None:
                    if not self.setup.plan.wants(run) or run.length > affordable:
                        continue
                    affordable -= run.length
                self._rounds[number].append(run)
        if any(outcome.ignored_length for _, outcome in self.history):
            self.setup.stop_shortening()
        self._find_due()
        self._advance()

    def _earlier_rounds(self) -> Rounds:
        """The fullest stored version whose runs all hold. Failing that, the latest, up to its first stale round."""
        versions = [{number: self._look_up(runs) for number, runs in each.items()} for each in self._log.load()]

        def holds(runs: list[Planned]) -> bool:
            return all(self._keys[run] in self._outcomes or self._keys[run] not in self._stored for run in runs)

        if valid := [index for index, rounds in enumerate(versions) if rounds and all(map(holds, rounds.values()))]:
            self._log.version = max(valid, key=lambda index: sum(map(len, versions[index].values())))
            return versions[self._log.version]
        if stale := [rounds for rounds in versions if rounds]:
            logger.info("What earlier runs read has changed, so the study is planned anew from the first of them.")
            self._log.version = len(versions)
            return dict(itertools.takewhile(lambda item: holds(item[1]), stale[-1].items()))
        return {}

    def _advance(self) -> None:
        """Plan rounds until one needs training. A failure that is only being given a last chance holds nothing up."""
        while not self._has_ended and len(self._due) == len(self._retries.last_chances):
            history = self.history
            if self.setup.plan.scale == "log":
                for _, outcome in history:
                    log_scale.check_positive(outcome)
            if not (runs := self.setup.design.next_round(self._as_judged(history))):
                self._has_ended = True
                return
            self._rounds[max(self._rounds, default=0) + 1] = self._look_up(runs)
            self._is_saved = self._is_asked = False
            self._find_due()

    def _find_due(self) -> None:
        wanted = [run for runs in self._rounds.values() for run in runs if self.setup.plan.wants(run)]
        self._due = {}
        for run in wanted:  # Two runs have one key if a list of choices has come up twice.
            self._due.setdefault(self._keys[run], run)
        due = self._retries.select_due({key: self._outcomes.get(key) for key in self._due})
        self._due = {key: self._due[key] for key in due}
        self._planned_cost, self._due_cost = count_whole_runs(wanted), count_whole_runs(self._due.values())
        self._has_ended = False

    def _look_up(self, runs: Sequence[Planned]) -> list[Planned]:
        """Give the runs their steps and keys, and take from the store the outcomes that still hold."""
        runs = [self.setup.with_steps(run) for run in runs]
        for run in runs:
            key = self._keys[run] = self._key(run)
            if valid := [outcome for outcome in self._stored.get(key, ()) if self._holds(outcome.reading)]:
                self._outcomes.setdefault(key, min(valid, key=lambda outcome: outcome.status == "failed"))
        return runs

    def _key(self, run: Planned) -> str:
        """A hash of all that decides the run's outcome, other than what it goes on to read."""
        subject, settings = self.setup.subject, sorted(run.settings.items())
        is_plain = all(type(value) in _PLAIN_TYPES for _, value in settings)
        optimizer = run.name and subject.entrants[run.name].key
        parts = [subject.key, optimizer, run.seed, run.is_tested, settings if is_plain else fingerprint(settings)]
        if run.steps not in (None, subject.facts.steps):
            parts.append(run.steps)
        if run.length != 1 or subject.scoring:
            parts += [run.length, subject.scoring]
        return hashlib.sha256(ascii(tuple(parts)).encode()).hexdigest()

    def _ended(self, run: Planned) -> Outcome | None:
        outcome = self._outcomes.get(self._keys[run])
        return outcome if outcome is not None and self._retries.has_ended(outcome) else None

    def _as_judged(self, history: History) -> History:
        if self.setup.plan.scale != "log":
            return history
        return [(run, log_scale.logged(outcome, self.setup.subject.facts.metric)) for run, outcome in history]

    def _drop_rounds_after(self, run: Planned) -> bool:
        """They were planned as if its settings had made it fail. Returns whether there were any."""
        own = next((number for number, runs in self._rounds.items() if run in runs), math.inf)
        later = [number for number in self._rounds if number > own and not self.setup.plan.picks]
        for number in later:
            logger.info("A run of %s no longer fails, so round %d is planned anew.", run.name, number)
            self._dropped += [each for each in self._rounds.pop(number) if self._due.get(self._keys[each]) is each]
        return bool(later)

    def _record_as_whole(self, short: Planned) -> Planned:
        """The user's code trained it whole. The rest of its round is dropped, as it would cost as much."""
        self.setup.stop_shortening()
        [whole] = self._look_up([replace(short, length=1.0, steps=None)])
        for number, runs in self._rounds.items():
            if short in runs:
                self._dropped += [run for run in runs if run is not short and self._due.get(self._keys[run]) is run]
                self._rounds[number] = [
                    whole if run is short else run for run in runs if run is short or self._ended(run)
                ]
        return whole


def _label(run: Planned) -> tuple[Any, ...]:
    return run.name, run.stage, run.repeat, run.trial, run.length, run.seed


def _same_settings(one: Planned, other: Planned) -> bool:
    return bool(as_json(one.settings) == as_json(other.settings))
