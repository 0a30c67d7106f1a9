"""study.db: every run that ever finished in a folder, and the plan of the latest study over them.

It holds JSON and plain values only, so reading one runs no code.
"""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from steepest.contenders.spaces import as_json
from steepest.errors import SteepestError
from steepest.files import STUDY_FILE
from steepest.records import Curves, Outcome, Planned, Reading, Run, StudyRecord
from steepest.study.storage import schema
from steepest.study.storage.encoding import from_json, to_json
from steepest.study.storage.folders import is_claimed
from steepest.study.storage.schema import checksum


class NotBegunError(SteepestError):
    """The study was stopped, or is being read, before its plan was stored."""

    def __init__(self, path: Path) -> None:
        if is_claimed(path.parent):
            super().__init__(
                f"The study in {path.parent} is running its checks or its first run, and has no results yet."
            )
        else:
            super().__init__(f"The study in {path.parent} was stopped before it began.")


class Shown(NamedTuple):
    """The folder's study. A run that has not ended has None for its outcome."""

    scope: str
    record: StudyRecord
    runs: list[Run]


class Store:
    """With no folder, it is in memory. A reader changes nothing, not even an old format."""

    def __init__(self, folder: Path | None, write: bool = False) -> None:
        self.path = Path(STUDY_FILE) if folder is None else folder / STUDY_FILE
        self.is_on_disk = folder is not None
        with self._errors():
            # A reader too opens it writable if it may: SQLite must roll back what a killed driver left half done.
            self.database = sqlite3.connect(self.path if folder else ":memory:", timeout=60, check_same_thread=False)
            try:
                self._open(write)
                self._version = self._pragma("data_version")
            except BaseException:
                self.close()
                raise

    def _pragma(self, name: str) -> Any:
        return self.database.execute(f"PRAGMA {name}").fetchone()[0]

    def _open(self, write: bool) -> None:
        if not self._pragma("page_count"):
            if not write:
                raise NotBegunError(self.path)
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
        if found < schema.FORMAT and not write:
            with closing(self.database) as file:
                self.database = sqlite3.connect(":memory:")
                file.backup(self.database)
        self.database.execute("PRAGMA trusted_schema = OFF")
        if found < schema.FORMAT:
            schema.migrate(self.database, found)

    def close(self, discard_if_empty: bool = False) -> None:
        is_useless = discard_if_empty and not any(map(self._has_rows, ("outcomes", "memos", "study")))
        self.database.close()
        if is_useless and self.is_on_disk:
            self.path.unlink()

    def has_plan(self) -> bool:
        return self._has_rows("study")

    def _has_rows(self, table: str) -> bool:
        with self._errors():
            return self.database.execute(f"SELECT 1 FROM {table} LIMIT 1").fetchone() is not None

    def was_changed_elsewhere(self) -> bool:
        """Whether another connection has written to it since this was last asked."""
        with self._errors():
            earlier, self._version = self._version, self._pragma("data_version")
        return bool(earlier != self._version)

    def outcomes(self) -> dict[str, list[Outcome]]:
        """By key, the latest first. All are checked: damage is better found now than after hours of training."""
        found = defaultdict(list)
        with self._transaction():
            readings = {
                digest: Reading(tuple(json.loads(names)), digest)
                for digest, names in self.database.execute("SELECT digest, names FROM readings")
            }
            for key, reading, text in self._checked(
                "key, reading, outcome, checksum FROM outcomes ORDER BY rowid DESC"
            ):
                found[key].append(_decode(text))
                found[key][-1].reading = readings[reading] if reading else Reading()
        return found

    def add(self, attempts: Iterable[tuple[str, Outcome, bool]]) -> None:
        """Store each key's outcome. The plan shows it only if the run has ended, as the flag says."""
        run = self.database.execute
        with self._transaction():
            for key, outcome, has_ended in attempts:
                reading, text = outcome.reading.digest, _encode(outcome)
                if reading and not run("SELECT 1 FROM readings WHERE digest = ?", (reading,)).fetchone():
                    run("INSERT INTO readings VALUES (?, ?)", (reading, json.dumps(outcome.reading.names)))
                run("INSERT OR REPLACE INTO outcomes VALUES (?, ?, ?, ?)", _signed(key, reading, text))
                for name, content in outcome.artifacts.items():
                    row = key, reading, name, content, checksum(key, name, content)
                    run("INSERT OR REPLACE INTO artifacts VALUES (?, ?, ?, ?, ?)", row)
                run("UPDATE plan SET reading = ? WHERE key = ?", (reading if has_ended else None, key))

    def save_plan(
        self, scope: str, record: StudyRecord, plan: Iterable[tuple[Planned, str, Outcome | None]] | None
    ) -> None:
        """Make this the folder's study, with these runs, keys and outcomes. With None its runs stay as they are."""
        rows = [
            (*_signed(_encode_run(run), key), None if outcome is None else outcome.reading.digest)
            for run, key, outcome in plan or ()
        ]
        with self._transaction():
            self.database.execute("DELETE FROM study")
            self.database.execute("INSERT INTO study VALUES (?, ?, ?)", _signed(scope, to_json(record)))
            if plan is not None:
                self.database.execute("DELETE FROM plan")
            self.database.executemany("INSERT INTO plan VALUES (?, ?, ?, ?)", rows)

    def shown(self) -> Shown:
        with self._transaction():  # one moment's view, while a driver may be writing
            head = self._checked("scope, description, checksum FROM study")
            plan = self._checked("run, key, checksum FROM plan ORDER BY rowid")
            of_plan = "JOIN (SELECT DISTINCT key, reading FROM plan) USING (key, reading)"
            texts = {
                key: text for key, _, text in self._checked(f"key, reading, outcome, checksum FROM outcomes {of_plan}")
            }
            if (
                len(texts)
                != self.database.execute("SELECT COUNT(DISTINCT key) FROM plan WHERE reading NOT NULL").fetchone()[0]
            ):
                raise self._damaged("a run's outcome is missing")
            artifacts = defaultdict[str, dict[str, bytes]](dict)
            for key, name, content in self._checked(f"key, name, content, checksum FROM artifacts {of_plan}"):
                artifacts[key][name] = content
            runs = []
            for text, key in plan:
                name, repeat, trial, settings, stage, *length = json.loads(text)
                outcome: Any = _decode(texts[key], artifacts.get(key)) if key in texts else None
                runs.append(Run(name, repeat, trial, settings, outcome, stage, *length))
            if head:
                return Shown(head[0][0], _decode_record(head[0][1]), runs)
        raise NotBegunError(self.path)

    def recall(self, scope: str, name: str, default: Any = None) -> Any:
        with self._transaction():
            rows = self._checked("scope, name, value, checksum FROM memos WHERE scope = ? AND name = ?", scope, name)
            return json.loads(rows[0][2]) if rows else default

    def remember(self, scope: str, name: str, value: Any) -> None:
        self.remember_all(name, {scope: value})

    def remember_all(self, name: str, values: Mapping[str, Any]) -> None:
        """Keep a value of this name in each of several scopes, all or none."""
        rows = [_signed(scope, name, to_json(value)) for scope, value in values.items()]
        with self._transaction():
            self.database.executemany("INSERT OR REPLACE INTO memos VALUES (?, ?, ?, ?)", rows)

    def _checked(self, selection: str, *arguments: Any) -> list[list[Any]]:
        """Rows whose last column is the checksum of the others, without it."""
        rows = []
        for *values, expected in self.database.execute(f"SELECT {selection}", arguments):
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
        except _Undecodable as error:
            raise self._damaged(repr(error.__cause__)) from error
        except (json.JSONDecodeError, KeyError) as error:
            raise self._damaged(repr(error)) from error

    def _damaged(self, cause: object) -> SteepestError:
        return SteepestError(
            f"{self.path} is damaged ({cause}). It is left as it is: restore it, or move its folder away."
        )


def check_store(folder: Path) -> None:
    """Refuse a damaged study now, rather than when a suite comes to it."""
    if (folder / STUDY_FILE).is_file():
        with suppress(NotBegunError), closing(Store(folder)) as store:
            store.outcomes()
            store.shown()


class _Undecodable(Exception):
    """Format 1 had no checksums."""


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, TypeError) as error:
        raise _Undecodable from error


def _signed(*values: Any) -> tuple[Any, ...]:
    return *values, checksum(*values)


def _encode_run(run: Planned) -> str:
    return to_json([run.name, run.repeat, run.trial, as_json(run.settings), run.stage, run.length])


def _encode(outcome: Outcome) -> str:
    values = {f.name: getattr(outcome, f.name) for f in fields(outcome) if f.name not in ("artifacts", "reading")}
    return json.dumps(values | {"curves": {f.name: getattr(outcome.curves, f.name) for f in fields(Curves)}})


def _decode(text: str, artifacts: dict[str, bytes] | None = None) -> Outcome:
    values = json.loads(text)
    with _decoding():
        return Outcome(**values | {"curves": Curves(**values["curves"]), "artifacts": artifacts or {}})


def _decode_record(text: str) -> StudyRecord:
    values = json.loads(text)
    with _decoding():
        return from_json(StudyRecord, values)
