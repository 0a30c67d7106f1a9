"""study.db: every run that ever finished in a folder, and the plan of the latest study over them.

It holds JSON and plain values only, so reading one runs no code.
"""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from steepest.contenders.spaces import as_json
from steepest.errors import SteepestError
from steepest.files import STUDY_FILE
from steepest.records import Curves, Outcome, Planned, Reading, Run, StudyRecord
from steepest.study.storage import schema
from steepest.study.storage.folders import is_claimed
from steepest.study.storage.schema import checksum

_annotations = cache(get_type_hints)


class NotBegunError(SteepestError):
    """The study was stopped, or is being read, before its plan was stored."""

    def __init__(self, folder: Path) -> None:
        if is_claimed(folder):
            super().__init__(f"The study in {folder} is running its checks or its first run, and has no results yet.")
        else:
            super().__init__(f"The study in {folder} was stopped before it began.")


class Store:
    """The database of a study's folder.

    Args:
        folder: The study's folder, or None for an empty store in memory.
        write: Whether changes go to the folder. Otherwise the store is a copy in memory of the file as it is now.
    """

    def __init__(self, folder: Path | None, write: bool = False) -> None:
        self.path = Path(folder or "", STUDY_FILE)
        self.is_on_disk = folder is not None and write
        with self._errors():
            target = self.path if self.is_on_disk else ":memory:"
            self.database = sqlite3.connect(target, timeout=60, check_same_thread=False)
            try:
                if folder is not None and not write and self.path.is_file():
                    # A reader too opens it writable if it may, as SQLite must roll back what a kill left half done.
                    with closing(sqlite3.connect(self.path, timeout=60)) as file:
                        if file.execute("PRAGMA page_count").fetchone()[0]:
                            file.backup(self.database)
                self._check_and_migrate()
                self._version = self._pragma("data_version")
            except BaseException:
                self.close()
                raise

    def close(self, discard_if_empty: bool = False) -> None:
        """Close the database. With `discard_if_empty`, remove a file in which nothing has been stored."""
        is_useless = discard_if_empty and not any(map(self.has_rows, ("outcomes", "memos", "study")))
        self.database.close()
        if is_useless and self.is_on_disk:
            self.path.unlink()

    def has_rows(self, table: str) -> bool:
        """Tell whether a table holds anything. The table "study" does once a plan has been saved."""
        with self._errors():
            return self.database.execute(f"SELECT 1 FROM {table} LIMIT 1").fetchone() is not None

    def was_changed_elsewhere(self) -> bool:
        """Tell whether another connection has written to the file since this was last asked."""
        with self._errors():
            earlier, self._version = self._version, self._pragma("data_version")
        return bool(earlier != self._version)

    def outcomes(self) -> dict[str, list[Outcome]]:
        """Return all outcomes by key, the latest first. Damage is better found now than after hours of training."""
        found = defaultdict(list)
        with self._transaction():
            readings = {"": Reading()}
            for digest, names in self.database.execute("SELECT digest, names FROM readings"):
                readings[digest] = Reading(tuple(json.loads(names)), digest)
            for key, digest, text in self._select("key, reading, outcome", "outcomes ORDER BY rowid DESC"):
                found[key].append(_decode(text, reading=readings[digest]))
        return found

    def add(self, attempts: Sequence[tuple[str, Outcome, bool]]) -> None:
        """Store attempts, each a key, an outcome and whether its run has ended. The plan shows only runs that have."""
        execute, texts = self.database.execute, [_encode(outcome) for _, outcome, _ in attempts]
        with self._transaction():
            for (key, outcome, has_ended), text in zip(attempts, texts, strict=True):
                digest = outcome.reading.digest
                if digest and not execute("SELECT 1 FROM readings WHERE digest = ?", (digest,)).fetchone():
                    execute("INSERT INTO readings VALUES (?, ?)", (digest, json.dumps(outcome.reading.names)))
                execute("INSERT OR REPLACE INTO outcomes VALUES (?, ?, ?, ?)", _signed(key, digest, text))
                for name, content in outcome.artifacts.items():
                    row = key, digest, name, content, checksum(key, name, content)
                    execute("INSERT OR REPLACE INTO artifacts VALUES (?, ?, ?, ?, ?)", row)
                execute("UPDATE plan SET reading = ? WHERE key = ?", (digest if has_ended else None, key))

    def save_plan(self, scope: str, record: StudyRecord, plan: Sequence[tuple[Planned, str, Outcome | None]]) -> None:
        """Make this the folder's study. Each run of its plan comes with its key, and its outcome if it has ended."""
        study, rows = _signed(scope, _to_json(record)), []
        for run, key, outcome in plan:
            text = _to_json([run.name, run.repeat, run.trial, as_json(run.settings), run.stage, run.length])
            rows.append((*_signed(text, key), outcome and outcome.reading.digest))
        with self._transaction():
            self.database.execute("DELETE FROM study")
            self.database.execute("DELETE FROM plan")
            self.database.execute("INSERT INTO study VALUES (?, ?, ?)", study)
            self.database.executemany("INSERT INTO plan VALUES (?, ?, ?, ?)", rows)

    def load_plan(self) -> tuple[str, StudyRecord, list[Run]]:
        """Return the scope, record and runs of the folder's study. A run that has not ended has None for an outcome."""
        of_plan = "JOIN (SELECT DISTINCT key, reading FROM plan) USING (key, reading)"
        with self._transaction():
            texts = {key: text for key, _, text in self._select("key, reading, outcome", f"outcomes {of_plan}")}
            [(ended,)] = self.database.execute("SELECT COUNT(DISTINCT key) FROM plan WHERE reading NOT NULL")
            if len(texts) != ended:
                raise self._damaged("a run's outcome is missing")
            artifacts = defaultdict[str, dict[str, bytes]](dict)
            for key, name, content in self._select("key, name, content", f"artifacts {of_plan}"):
                artifacts[key][name] = content
            runs = []
            for text, key in self._select("run, key", "plan ORDER BY rowid"):
                name, repeat, trial, settings, stage, *length = json.loads(text)
                outcome: Any = _decode(texts[key], artifacts=artifacts[key]) if key in texts else None
                runs.append(Run(name, repeat, trial, settings, outcome, stage, *length))
            for scope, description in self._select("scope, description", "study"):
                return scope, _rebuild(StudyRecord, json.loads(description)), runs
        raise NotBegunError(self.path.parent)

    def recall(self, scope: str, name: str, default: Any = None) -> Any:
        """Return the JSON value that was remembered under this name in this scope, or else the default."""
        with self._transaction():
            rows = self._select("scope, name, value", "memos WHERE scope = ? AND name = ?", scope, name)
            return json.loads(rows[0][2]) if rows else default

    def remember(self, scope: str, name: str, value: Any) -> None:
        """Keep a JSON value under a name in a scope."""
        self.remember_all(name, {scope: value})

    def remember_all(self, name: str, values: Mapping[str, Any]) -> None:
        """Keep a value of this name in each of several scopes, all or none."""
        rows = [_signed(scope, name, _to_json(value)) for scope, value in values.items()]
        with self._transaction():
            self.database.executemany("INSERT OR REPLACE INTO memos VALUES (?, ?, ?, ?)", rows)

    def _check_and_migrate(self) -> None:
        if not self._pragma("page_count"):
            schema.create(self.database)
        if self._pragma("application_id") != schema.APPLICATION_ID:
            raise SteepestError(f"{self.path} is not a steepest study. Choose another folder.")
        if (found := self._pragma("user_version")) > schema.FORMAT:
            raise SteepestError(
                f"{self.path} has format {found}, and this steepest reads up to {schema.FORMAT}. Upgrade steepest."
            )
        if (finding := self._pragma("quick_check(1)")) != "ok":
            raise self._damaged(finding)
        tables = {name for (name,) in self.database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
        if missing := schema.tables(found) - tables:
            raise self._damaged(f"it has no {', '.join(sorted(missing))} table")
        self.database.execute("PRAGMA trusted_schema = OFF")
        if found < schema.FORMAT:
            schema.migrate(self.database, found)

    def _pragma(self, name: str) -> Any:
        return self.database.execute(f"PRAGMA {name}").fetchone()[0]

    def _select(self, columns: str, source: str, *arguments: Any) -> list[list[Any]]:
        """Return the rows of a query, after checking each against its checksum."""
        rows = []
        for *values, expected in self.database.execute(f"SELECT {columns}, checksum FROM {source}", arguments):
            if checksum(*values) != expected:
                raise self._damaged("a row does not match its checksum")
            rows.append(values)
        return rows

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._errors(), self.database:
            self.database.execute("BEGIN")
            yield

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR)
            if isinstance(error, sqlite3.OperationalError) and code != sqlite3.SQLITE_ERROR:
                raise SteepestError(f"Cannot use {self.path}: {error}. The runs already in it are safe.") from error
            raise self._damaged(error) from error
        except (json.JSONDecodeError, AttributeError, KeyError, TypeError) as error:  # Format 1 had no checksums.
            raise self._damaged(repr(error)) from error

    def _damaged(self, cause: object) -> SteepestError:
        remedy = "It is left as it is: restore it, or move its folder away."
        return SteepestError(f"{self.path} is damaged ({cause}). {remedy}")


def _signed(*values: Any) -> tuple[Any, ...]:
    return *values, checksum(*values)


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in fields(record)}


def _to_json(value: Any) -> str:
    """Write dataclasses as objects, and NumPy's numbers as plain ones."""
    return json.dumps(value, default=lambda part: _fields(part) if is_dataclass(part) else part.item())


def _encode(outcome: Outcome) -> str:
    return _to_json({name: value for name, value in _fields(outcome).items() if name not in ("artifacts", "reading")})


def _decode(text: str, **stored_apart: Any) -> Outcome:
    values = json.loads(text)
    return Outcome(**values | {"curves": Curves(**values["curves"])} | stored_apart)


def _rebuild(kind: Any, value: Any) -> Any:
    """Turn parsed JSON into the type that is annotated. A dataclass's missing fields take their defaults."""
    origin, parts = get_origin(kind), get_args(kind)
    if value is None:
        return None
    if origin in (Union, UnionType):  # Each union of a record is one type or None.
        return _rebuild(parts[0], value)
    if origin is dict:
        return {int(key) if parts[0] is int else key: _rebuild(parts[1], item) for key, item in value.items()}
    if origin is list:
        return [_rebuild(parts[0], item) for item in value]
    if origin is tuple:
        return tuple(value)
    if isinstance(kind, type) and is_dataclass(kind):
        return kind(**{name: _rebuild(_annotations(kind)[name], item) for name, item in value.items()})
    return kind(*value) if hasattr(kind, "_fields") else value
