"""The rounds that a study has planned, kept so that a later call builds on them."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from steepest.contenders import spaces
from steepest.records import UNTRAINED, Planned
from steepest.study.designs.base import Search
from steepest.study.setup import StudySetup
from steepest.study.storage.store import Store

Rounds = dict[int, list[Planned]]  # by number, in order


class RoundLog:
    """Stores each optimizer's runs apart, so a call finds those of its own optimizers, whoever else took part.

    Each edit to what the runs read begins a new `version` of the rounds, so undoing it finds the earlier ones. The
    plain grid stores none: its runs follow from its size, and are found in the store as they are planned again.
    """

    def __init__(self, store: Store, setup: StudySetup) -> None:
        self._store, self._name = store, "cells" if setup.plan.picks else "rounds"
        self._searches = {each.name: each for each in (*setup.searches, Search(UNTRAINED, {}, {}, None))}
        is_plain_grid = setup.plan.is_grid and not setup.plan.picks
        self._scopes = {} if is_plain_grid else setup.scopes | {UNTRAINED: setup.scope}
        self._own_scopes = list(setup.scopes.values())
        self.version = 0  # the one that is saved to

    def load(self) -> list[Rounds]:
        """Every version, from the first. Some may hold no run of this study's optimizers."""
        versions: list[Rounds] = []
        while (rounds := self._load(len(versions))) is not None:
            versions.append(rounds)
        return versions

    def _load(self, version: int) -> Rounds | None:
        stored = {name: self._store.recall(scope, f"{self._name} {version}") for name, scope in self._scopes.items()}
        if stored.get(UNTRAINED) is None:  # All the studies of a scope share this entry.
            return None
        rows: list[Any] = [(*row, name) for name, own in stored.items() for row in own or ()]
        rounds = defaultdict(list)
        for number, _, fields, settings, name in sorted(rows, key=lambda row: row[:2]):
            search = self._searches[name]
            decoded = {key: _decode(search, key, *value) for key, value in settings.items()}
            rounds[number].append(Planned(name, decoded, **fields))
        return dict(rounds)

    def save(self, rounds: Rounds) -> None:
        """Replace what is stored for this study's optimizers."""
        if not self._scopes:
            return
        rows: dict[str, list[Any]] = {scope: [] for scope in self._scopes.values()}
        for number, runs in rounds.items():
            for position, run in enumerate(runs):
                fields = {name: getattr(run, name) for name in ("seed", "stage", "repeat", "trial", "length")}
                settings = {key: _encode(self._searches[run.name], key, value) for key, value in run.settings.items()}
                rows[self._scopes[run.name]].append([number, position, fields, settings])
        self._store.remember_all(f"{self._name} {self.version}", rows)

    def ended_budgets(self) -> set[int]:
        """The budgets that gave a verdict. Going on with another is a second chance for a winner by luck."""
        name = f"budgets {self.version}"
        return {budget for scope in self._own_scopes for budget in self._store.recall(scope, name, [])}

    def note_end(self, budget: int) -> None:
        budgets = sorted({*self.ended_budgets(), budget})
        self._store.remember_all(f"budgets {self.version}", dict.fromkeys(self._own_scopes, budgets))


def restore_settings(search: Search, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that are shown as this JSON."""
    return {name: _decode(search, name, *_encode(search, name, value)) for name, value in settings.items()}


def _encode(search: Search, name: str, value: Any) -> tuple[Any, int | None]:
    """A setting as JSON, and its index if it is one of a list of choices, which may be any objects."""
    choices, plain = search.space.get(name), spaces.as_json(value)
    if choices is None or not spaces.is_choices(choices):
        return plain, None
    alike = [index for index, choice in enumerate(choices) if spaces.as_json(choice) == plain]
    return plain, min(alike, key=lambda index: choices[index] is not value, default=None)


def _decode(search: Search, name: str, plain: Any, index: int | None) -> Any:
    if index is not None:
        return spaces.value(search.space[name], (index + 0.5) / len(search.space[name]))
    return search.fixed.get(name, tuple(plain) if isinstance(plain, list) else plain)
