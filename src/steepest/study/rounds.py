"""The rounds that a study has planned, kept so that a later call builds on them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from steepest.contenders import spaces
from steepest.records import UNTRAINED, Planned
from steepest.study.designs.base import Search
from steepest.study.setup import StudySetup
from steepest.study.storage.store import Store


class RoundLog:
    """Stores each optimizer's runs apart, so a call finds those of its own optimizers, whoever else took part.

    The plain grid stores none. Its runs follow from its size, and are found in the store as they are planned again.
    """

    def __init__(self, store: Store, setup: StudySetup) -> None:
        self._store, self._name = store, "cells" if setup.plan.picks else "rounds"
        self._searches = {each.name: each for each in (*setup.searches, Search(UNTRAINED, {}, {}, None))}
        is_plain_grid = setup.plan.is_grid and not setup.plan.picks
        self._scopes = {} if is_plain_grid else setup.scopes | {UNTRAINED: setup.scope}

    def load(self) -> dict[int, list[Planned]]:
        """The rounds by their numbers, in order."""
        rows: list[Any] = []
        for name, scope in self._scopes.items():
            rows += [(*row, name) for row in self._store.recall(scope, self._name, [])]
        rounds = defaultdict(list)
        for number, _, fields, settings, name in sorted(rows, key=lambda row: row[:2]):
            search = self._searches[name]
            decoded = {key: _decode(search, key, *value) for key, value in settings.items()}
            rounds[number].append(Planned(name, decoded, **fields))
        return dict(rounds)

    def save(self, rounds: Mapping[int, Sequence[Planned]]) -> None:
        """Replace what is stored for this study's optimizers."""
        if not self._scopes:
            return
        rows: dict[str, list[Any]] = {scope: [] for scope in self._scopes.values()}
        for number, runs in rounds.items():
            for position, run in enumerate(runs):
                fields = {name: getattr(run, name) for name in ("seed", "stage", "repeat", "trial", "length")}
                settings = {key: _encode(self._searches[run.name], key, value) for key, value in run.settings.items()}
                rows[self._scopes[run.name]].append([number, position, fields, settings])
        self._store.remember_all(self._name, rows)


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
