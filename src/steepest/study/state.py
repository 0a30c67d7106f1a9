"""A design joined to a store: which runs are due, and what came of the others."""

import hashlib
import itertools
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from operator import attrgetter

from steepest.contenders.spaces import as_json
from steepest.errors import SteepestError
from steepest.identity.fingerprint import fingerprint
from steepest.identity.readings import still_holds
from steepest.records import UNTRAINED, Outcome, Planned, count_whole_runs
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

BRACKET_RUNS = 3  # No fewer runs can bracket a learning rate.
_PLAIN_TYPES = (type(None), bool, int, float, complex, str, bytes)


class StudyState:
    """The rounds of one study, with their outcomes. `Study` and `compare` both work through it.

    It starts from the rounds that earlier calls planned, and asks the design for another round whenever every run has
    an outcome. A run whose outcome is already in the store is never due. The arguments are those of `StudySetup`.
    """

    def __init__(self, subject: Subject, plan: Plan, store: Store, command: str = "") -> None:
        self.setup, self.store = StudySetup(subject, plan, store, command), store
        self._log = RoundLog(store, self.setup)
        self._stored, self._still_holds = store.outcomes(), cache(still_holds)
        self.retries = Retries(self._stored)
        self.keys: dict[Planned, str] = {}  # What each run's outcome is stored under.
        self._outcomes: dict[str, Outcome] = {}  # The latest attempt's, by key.
        self._due: dict[str, Planned] = {}  # By key, in the order of the rounds.
        self._dropped: list[Planned] = []  # These left the study while they were due, and may still be training.
        self._is_asked = self._has_published = self._has_ended = False
        self._rounds = self._earlier_rounds()
        self._drop_unaffordable()
        self.setup.extensions = len(self._log.ended_budgets() - {self.setup.budget})
        if any(outcome.ignored_length for _, outcome in self.history):
            self.setup.stop_shortening()
        self._find_due()
        self._advance()
        self.reuses_nothing = bool(self._stored) and not self._outcomes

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
        pairs = ((run, self._final_outcome(run)) for runs in self._rounds.values() for run in runs)
        return [(run, outcome) for run, outcome in pairs if outcome is not None]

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
        """Return the first round that has runs to train, and those runs. Both are empty at the end."""
        for runs in self._rounds.values():
            if due := [run for run in runs if self._due.get(self.keys[run]) is run]:
                return runs, due
        return [], []

    def ask(self) -> tuple[list[Planned], list[Planned]]:
        """Return what `upcoming` does, and make that round a part of the folder's study."""
        self._commit_round()
        return self.upcoming()

    def find_waiting(self, copy: Planned) -> Planned | None:
        """Return the run that waits for an outcome and equals this copy, if there is one."""
        label = attrgetter("name", "stage", "repeat", "trial", "length", "seed")
        alike = (run for run in (*self._due.values(), *self._dropped) if label(run) == label(copy))
        return next((run for run in alike if as_json(run.settings) == as_json(copy.settings)), None)

    def tell(self, runs: Sequence[Planned], outcomes: Sequence[Outcome]) -> History:
        """Store these attempts, all or none, and return them as they were recorded."""
        self._commit_round()
        was_flaky, rounds_changed, attempts = self.retries.is_flaky, False, []
        for run, outcome in zip(runs, outcomes, strict=True):
            earlier = self._outcomes.get(self.keys[run])
            if earlier is not None and earlier.status == "failed":
                outcome = replace(outcome, attempts=earlier.attempts + 1)
                if outcome.status != "failed" and earlier.attempts >= ATTEMPTS:
                    rounds_changed |= self._drop_rounds_after(run)
            if outcome.ignored_length and run.length < 1:
                run, rounds_changed = self._record_as_whole(run), True
            self.retries.note(self.keys[run], outcome)
            attempts.append((run, outcome))
        if rounds_changed:  # A kill must not leave the outcome in the store with rounds that it has made void.
            self._log.save(self._rounds)
        self.store.add([(self.keys[run], outcome, self.retries.has_ended(outcome)) for run, outcome in attempts])

        for run, outcome in attempts:
            self._outcomes[self.keys[run]] = outcome
            if self.retries.has_ended(outcome) and self.keys[run] in self._due:
                del self._due[self.keys[run]]
                self._due_cost -= count_whole_runs([run])
        if rounds_changed or self.retries.is_flaky != was_flaky:
            were_due = list(self._due.values())
            self._find_due()
            self._dropped += [run for run in were_due if self.keys[run] not in self._due]
            self.publish()
        self._dropped = [run for run in self._dropped if run not in runs]

        had_ended = self._has_ended
        self._advance()
        if self._has_ended and not had_ended and not self.setup.plan.is_grid:
            self._log.note_end(int(self.setup.budget))
        return attempts

    def adopt(self, history: History) -> None:
        """Store finished runs as the study's first round. A state that is opened afterwards builds on them."""
        runs = self._look_up([run for run, _ in history])
        self.store.add([(self.keys[run], outcome, True) for run, (_, outcome) in zip(runs, history, strict=True)])
        self._log.save({1: runs})

    def publish(self) -> None:
        """Make the store show this study as it stands. A round that nobody has asked for is left out."""
        rounds = dict(self._rounds)
        last = next(reversed(rounds.values()), [])
        if len(rounds) > 1 and not self._is_asked and not any(self.keys[run] in self._outcomes for run in last):
            rounds.popitem()
        self._log.save(rounds)
        if self.setup.plan.picks and self._stored and not self._outcomes:
            return  # A paper's finished cells stay on show until this study has a result.
        if not self._has_published:
            note_cut_short(self.store)
        record = self.setup.design.describe(self.setup.record(), self._as_judged(self.history))
        if record.summary is not None and self._due:
            record.summary = replace(record.summary, has_ended=False)
        shown = {UNTRAINED, *(facts.name for facts in record.contenders)}
        runs = [run for runs in rounds.values() for run in runs if run.name in shown]
        self.store.save_plan(
            self.setup.scope, record, [(run, self.keys[run], self._final_outcome(run)) for run in runs]
        )
        self._has_published = True

    def _commit_round(self) -> None:
        if not self._is_asked:
            self._is_asked = True
            if self.store.is_on_disk:
                self.publish()

    def _earlier_rounds(self) -> Rounds:
        """Return the fullest stored version whose runs all hold, or else the latest, up to its first stale round."""
        versions = [{number: self._look_up(runs) for number, runs in rounds.items()} for rounds in self._log.load()]

        def holds(runs: list[Planned]) -> bool:
            return all(self.keys[run] in self._outcomes or self.keys[run] not in self._stored for run in runs)

        if valid := [index for index, rounds in enumerate(versions) if rounds and all(map(holds, rounds.values()))]:
            self._log.version = max(valid, key=lambda index: sum(map(len, versions[index].values())))
            return versions[self._log.version]
        if stale := [rounds for rounds in versions if rounds]:
            logger.info("What earlier runs read has changed, so the study is planned anew from the first of them.")
            self._log.version = len(versions)
            return dict(itertools.takewhile(lambda item: holds(item[1]), stale[-1].items()))
        return {}

    def _drop_unaffordable(self) -> None:
        """Keep only those of the earlier calls' unfinished runs that this call wants and can afford."""
        affordable = self.setup.budget - count_whole_runs(run for run, _ in self.history) + 1e-9
        for number, runs in self._rounds.items():
            self._rounds[number] = []
            for run in runs:
                if self._final_outcome(run) is None:
                    if not self.setup.plan.wants(run) or run.length > affordable:
                        continue
                    affordable -= run.length
                self._rounds[number].append(run)

    def _advance(self) -> None:
        """Plan rounds until one needs training. A failure that is only being given a last chance holds nothing up."""
        while not self._has_ended and len(self._due) == len(self.retries.last_chances):
            history = self.history
            if self.setup.plan.scale == "log":
                log_scale.check_positive(outcome for _, outcome in history)
            if runs := self.setup.design.next_round(self._as_judged(history)):
                self._rounds[max(self._rounds, default=0) + 1] = self._look_up(runs)
                self._is_asked = False
                self._find_due()
            else:
                self._has_ended = True

    def _find_due(self) -> None:
        wanted = [run for runs in self._rounds.values() for run in runs if self.setup.plan.wants(run)]
        by_key: dict[str, Planned] = {}
        for run in wanted:  # Two runs have one key if a list of choices has come up twice.
            by_key.setdefault(self.keys[run], run)
        due = self.retries.select_due({key: self._outcomes.get(key) for key in by_key})
        self._due = {key: by_key[key] for key in due}
        self._planned_cost, self._due_cost = count_whole_runs(wanted), count_whole_runs(self._due.values())
        self._has_ended = False

    def _look_up(self, runs: Sequence[Planned]) -> list[Planned]:
        """Give the runs their steps and keys, and take from the store the outcomes that still hold."""
        runs = [self.setup.with_steps(run) for run in runs]
        for run in runs:
            key = self.keys[run] = _key(self.setup.subject, run)
            if valid := [outcome for outcome in self._stored.get(key, ()) if self._still_holds(outcome.reading)]:
                self._outcomes.setdefault(key, min(valid, key=lambda outcome: outcome.status == "failed"))
        return runs

    def _final_outcome(self, run: Planned) -> Outcome | None:
        outcome = self._outcomes.get(self.keys[run])
        return outcome if outcome is not None and self.retries.has_ended(outcome) else None

    def _as_judged(self, history: History) -> History:
        if self.setup.plan.scale != "log":
            return history
        return [(run, log_scale.logged(outcome, self.setup.subject.facts.metric)) for run, outcome in history]

    def _drop_rounds_after(self, run: Planned) -> bool:
        """Drop the rounds that were planned as if the run's settings had made it fail. Return whether any were."""
        own = next((number for number, runs in self._rounds.items() if run in runs), math.inf)
        later = [number for number in self._rounds if number > own and not self.setup.plan.picks]
        for number in later:
            logger.info("A run of %s no longer fails, so round %d is planned anew.", run.name, number)
            del self._rounds[number]
        return bool(later)

    def _record_as_whole(self, short: Planned) -> Planned:
        """Count a run that ignored its length as whole. The rest of its round is dropped, as it would cost as much."""
        self.setup.stop_shortening()
        [whole] = self._look_up([replace(short, length=1.0, steps=None)])
        for number, runs in self._rounds.items():
            if short in runs:
                kept = [run for run in runs if run is short or self._final_outcome(run)]
                self._rounds[number] = [whole if run is short else run for run in kept]
        return whole


def _key(subject: Subject, run: Planned) -> str:
    """Hash all that decides a run's outcome, other than what it goes on to read."""
    settings = sorted(run.settings.items())
    is_plain = all(type(value) in _PLAIN_TYPES for _, value in settings)
    optimizer = run.name and subject.optimizers[run.name].key
    parts = [subject.key, optimizer, run.seed, run.is_tested, settings if is_plain else fingerprint(settings)]
    if run.steps not in (None, subject.facts.steps):
        parts.append(run.steps)
    if run.length != 1 or subject.scoring:
        parts += [run.length, subject.scoring]
    return hashlib.sha256(ascii(tuple(parts)).encode()).hexdigest()
