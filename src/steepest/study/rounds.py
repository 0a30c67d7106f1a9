"""The rounds that a study has planned, kept so that a later call builds on them."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from steepest.contenders import spaces
from steepest.records import UNTRAINED, Planned
from steepest.study.designs.base import Search
from steepest.study.setup import StudySetup
from steepest.study.storage.store import Store

Rounds = dict[int, list[Planned]]  # By number, in order.


class RoundLog:
    """Stores each optimizer's runs apart, so that a call finds those of its own optimizers, whoever else took part.

    Each edit to what the runs read begins a new `version` of the rounds, so undoing it finds the earlier ones. The
    plain grid stores none: its runs follow from its size, and are found in the store as they are planned again.
    """

    def __init__(self, store: Store, setup: StudySetup) -> None:
        self._store, self._name = store, "cells" if setup.plan.picks else "rounds"
        self._searches = {search.name: search for search in (*setup.searches, Search(UNTRAINED, {}, {}, None))}
        is_plain_grid = setup.plan.is_grid and not setup.plan.picks
        self._scopes = {} if is_plain_grid else setup.scopes | {UNTRAINED: setup.scope}
        self._own_scopes = list(setup.scopes.values())
        self.version = 0  # The one that is saved to.

    def load(self) -> Iterator[Rounds]:
        """Yield every version, from the first. Some may hold no run of this study's optimizers."""
        for version in itertools.count():
            memo = f"{self._name} {version}"
            stored = {name: self._store.recall(scope, memo) for name, scope in self._scopes.items()}
            if stored.get(UNTRAINED) is None:  # All the studies of a scope share this entry.
                return
            rows: list[Any] = [(*row, name) for name, own in stored.items() for row in own or ()]
            rounds = defaultdict(list)
            for number, _, fields, settings, name in sorted(rows, key=lambda row: row[:2]):
                search = self._searches[name]
                decoded = {key: _decode(search.space, search.fixed, key, *value) for key, value in settings.items()}
                rounds[number].append(Planned(name, decoded, **fields))
            yield dict(rounds)

    def save(self, rounds: Rounds) -> None:
        """Replace what is stored for this study's optimizers."""
        if not self._scopes:
            return
        rows: dict[str, list[Any]] = {scope: [] for scope in self._scopes.values()}
        for number, runs in rounds.items():
            for position, run in enumerate(runs):
                fields = {name: getattr(run, name) for name in ("seed", "stage", "repeat", "trial", "length")}
                space = self._searches[run.name].space
                settings = {key: _encode(space, key, value) for key, value in run.settings.items()}
                rows[self._scopes[run.name]].append([number, position, fields, settings])
        self._store.remember_all(f"{self._name} {self.version}", rows)

    def ended_budgets(self) -> set[int]:
        """Return the budgets that gave a verdict. Going on with another is a second chance for a winner by luck."""
        name = f"budgets {self.version}"
        return {budget for scope in self._own_scopes for budget in self._store.recall(scope, name, [])}

    def note_end(self, budget: int) -> None:
        """Remember that the study has given a verdict under this budget."""
        budgets = sorted({*self.ended_budgets(), budget})
        self._store.remember_all(f"budgets {self.version}", dict.fromkeys(self._own_scopes, budgets))


def restore_settings(space: Mapping[str, Any], fixed: Mapping[str, Any], shown: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that are `shown` as JSON, with each choice and fixed value as the object that it is."""
    return {name: _decode(space, fixed, name, *_encode(space, name, value)) for name, value in shown.items()}


def _encode(space: Mapping[str, Any], name: str, value: Any) -> tuple[Any, int | None]:
    """Return a setting as JSON, and its index if it is one of a list of choices, which may be any objects."""
    choices, plain = space.get(name), spaces.as_json(value)
    if choices is None or not spaces.is_choices(choices):
        return plain, None
    alike = [index for index, choice in enumerate(choices) if spaces.as_json(choice) == plain]
    return plain, min(alike, key=lambda index: choices[index] is not value, default=None)


def _decode(space: Mapping[str, Any], fixed: Mapping[str, Any], name: str, plain: Any, index: int | None) -> Any:
    if index is not None:
        return spaces.value(space[name], (index + 0.5) / len(space[name]))
    return fixed.get(name, tuple(plain) if isinstance(plain, list) else plain)
