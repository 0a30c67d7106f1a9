"""study.db: every run that ever finished in a folder, and the plan of the latest study over them.

It holds JSON and plain values only, so reading one runs no code.
"""

import json
import math
import re
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, fields, replace
from itertools import count
from pathlib import Path
from typing import Any

from steepest.contenders.spaces import as_json
from steepest.errors import SteepestError
from steepest.files import STUDY_FILE
from steepest.records import ContenderFacts, Curves, Dimension, Outcome, Run, StudyRecord, TaskFacts
from steepest.stats.verdict import FEWEST_REPEATS
from steepest.study.jobs import PILOT, UNTRAINED, Job, Planned

FORMAT = 1
APPLICATION_ID = int.from_bytes(b"stpt")
_SCHEMA = f"""
    BEGIN;
    PRAGMA application_id = {APPLICATION_ID};
    PRAGMA user_version = {FORMAT};
    CREATE TABLE outcomes (key TEXT PRIMARY KEY, status TEXT NOT NULL, outcome TEXT NOT NULL);
    CREATE TABLE artifacts (key TEXT, name TEXT, content BLOB NOT NULL, PRIMARY KEY (key, name));
    CREATE TABLE probes (digest TEXT, variant INTEGER, probe TEXT NOT NULL, PRIMARY KEY (digest, variant));
    CREATE TABLE looks (scope TEXT, repeats INTEGER, PRIMARY KEY (scope, repeats));
    CREATE TABLE study (scope TEXT NOT NULL, description TEXT NOT NULL);
    CREATE TABLE plan (optimizer TEXT, repeat INTEGER, trial INTEGER, hyperparameters TEXT, key TEXT);
    COMMIT;
"""


class NotBegunError(SteepestError):
    """The study was stopped, or is being read, before its plan was stored."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"The study in {path.parent} was stopped before it began.")


@contextmanager
def open_store(folder: Path, write: bool = False) -> Iterator["Store"]:
    """Only the driver, which holds the folder's lock, may write."""
    path = folder / STUDY_FILE
    try:
        # A reader too opens it writable if it may: SQLite must roll back what a killed driver left half done.
        with closing(sqlite3.connect(path, timeout=60)) as database:
            database.execute("PRAGMA trusted_schema = OFF")
            if not database.execute("PRAGMA page_count").fetchone()[0]:
                if not write:
                    raise NotBegunError(path)
                database.executescript(_SCHEMA)
            _check(database, path)
            yield Store(database, path)
    except sqlite3.DatabaseError as error:
        if isinstance(error, sqlite3.OperationalError) and error.sqlite_errorcode != sqlite3.SQLITE_ERROR:
            raise SteepestError(f"Cannot use {path}: {error}. The runs already in it are safe.") from error
        raise _damaged(path, error) from error


def check_store(folder: Path) -> None:
    """Refuse a damaged study now, rather than when a suite comes to it."""
    if (folder / STUDY_FILE).is_file():
        with suppress(NotBegunError), open_store(folder) as store:
            store.finished()


def _check(database: sqlite3.Connection, path: Path) -> None:
    def pragma(name: str) -> Any:
        return database.execute(f"PRAGMA {name}").fetchone()[0]

    if pragma("application_id") != APPLICATION_ID:
        raise SteepestError(f"{path} is not a steepest study. Choose another folder.")
    if (found := pragma("user_version")) > FORMAT:
        raise SteepestError(f"{path} has format {found}, and this steepest reads up to {FORMAT}. Upgrade steepest.")
    if (finding := pragma("quick_check(1)")) != "ok":
        raise _damaged(path, finding)
    tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
    if missing := set(re.findall(r"CREATE TABLE (\w+)", _SCHEMA)) - tables:
        raise _damaged(path, f"it has no {', '.join(sorted(missing))} table")


def _damaged(path: Path, cause: object) -> SteepestError:
    return SteepestError(f"{path} is damaged ({cause}). It is left as it is: restore it, or move its folder away.")


@contextmanager
def _decoding(path: Path) -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise _damaged(path, repr(error)) from error


class Store:
    def __init__(self, database: sqlite3.Connection, path: Path) -> None:
        self.database, self.path = database, path

    def identify(self, digest: str, probe: Sequence[float], tolerance: float) -> str:
        """A key for the digest and the probe together. Probes match loosely, as a GPU's sums vary from run to run."""
        known = self.database.execute("SELECT variant, probe FROM probes WHERE digest = ?", (digest,)).fetchall()
        for variant, text in known:
            earlier = json.loads(text)
            if len(earlier) == len(probe) and all(
                math.isclose(a, b, rel_tol=tolerance) or (math.isnan(a) and math.isnan(b))
                for a, b in zip(earlier, probe, strict=True)
            ):
                return f"{digest}.{variant}"
        with self.database:
            self.database.execute("INSERT INTO probes VALUES (?, ?, ?)", (digest, len(known), json.dumps(probe)))
        return f"{digest}.{len(known)}"

    def finished(self) -> set[str]:
        """The keys that need no more work. A failed run is tried again."""
        rows = self.database.execute("SELECT key, outcome FROM outcomes")
        with _decoding(self.path):  # damage is better found now than after hours of training
            return {key for key, text in rows if _decode(text).status != "failed"}

    def ended(self) -> set[str]:
        """The keys that have any outcome."""
        return {key for (key,) in self.database.execute("SELECT key FROM outcomes")}

    def outcome(self, key: str) -> Outcome:
        with _decoding(self.path):
            return _decode(self.database.execute("SELECT outcome FROM outcomes WHERE key = ?", (key,)).fetchone()[0])

    def add(self, job: Job, outcomes: Sequence[Outcome]) -> None:
        with self.database:
            for run, outcome in zip(job.runs, outcomes, strict=True):
                row = run.key, outcome.status, _encode(outcome)
                self.database.execute("INSERT OR REPLACE INTO outcomes VALUES (?, ?, ?)", row)
                artifacts = [(run.key, name, content) for name, content in outcome.artifacts.items()]
                self.database.executemany("INSERT OR REPLACE INTO artifacts VALUES (?, ?, ?)", artifacts)

    def set_plan(self, scope: str, study: StudyRecord, plan: Iterable[Planned]) -> None:
        """Make this the folder's study. `scope` names its sequence of repeats: the task and the seed."""
        rows = ((r.optimizer, r.repeat, r.trial, json.dumps(as_json(r.hyperparameters)), r.key) for r in plan)
        with self.database:
            self.database.execute("DELETE FROM study")
            self.database.execute("DELETE FROM plan")
            self.database.execute("INSERT INTO study VALUES (?, ?)", (scope, json.dumps(asdict(study))))
            self.database.executemany("INSERT INTO plan VALUES (?, ?, ?, ?, ?)", rows)

    def note_look(self, by_pairs: bool) -> None:
        """Remember at how many repeats the study was judged: a later verdict at another number is a second look.

        With `by_pairs`, any two optimizers may have been compared over the repeats that they share.
        """
        extent = self._extent()
        self._add_looks(extent.by_pairs(extent.done) if by_pairs else [extent.complete])

    def note_cut_short(self) -> None:
        """Before the plan is replaced: its length counts as a look, or a shorter plan would hide a chosen stop."""
        extent = self._extent()
        seen = (name for name in extent.waiting if name != UNTRAINED and extent.done[name] >= FEWEST_REPEATS)
        self._add_looks(extent.goal[name] for name in seen)

    def _add_looks(self, looks: Iterable[int]) -> None:
        with self.database:
            self.database.executemany("INSERT OR IGNORE INTO looks SELECT scope, ? FROM study", zip(looks))

    def _extent(self) -> "_Extent":
        rows = self.database.execute(
            "SELECT optimizer, repeat, COUNT(status) = COUNT(*), MAX(status IS 'failed')"
            " FROM plan LEFT JOIN outcomes USING (key) WHERE repeat != ? GROUP BY optimizer, repeat",
            (PILOT,),
        )
        ended: defaultdict[str, dict[int, bool]] = defaultdict(dict)
        failed = set()
        with _decoding(self.path):
            for name, repeat, has_ended, has_failed in rows:
                ended[name][repeat] = has_ended
                if has_failed and name != UNTRAINED:
                    failed.add(name)
            done = {name: next(n for n in count() if not each.get(n)) for name, each in ended.items()}
            goal = {name: done[name] if all(each.values()) else max(each) + 1 for name, each in ended.items()}
        return _Extent({name: min(n, done.get(UNTRAINED, 0)) for name, n in done.items()}, goal, failed)

    def read(self) -> tuple[StudyRecord, list[Run]]:
        """The folder's study, with the repeats that are complete, and the runs that have ended in the others."""
        query = self.database.execute
        with self.database:
            query("BEGIN")  # one moment's view, while a driver may be writing
            head = query("SELECT description FROM study").fetchone()
            rows = query(
                "SELECT optimizer, repeat, trial, hyperparameters, key, outcome"
                " FROM plan LEFT JOIN outcomes USING (key) ORDER BY plan.rowid"
            ).fetchall()
            kept = query("SELECT key, name, content FROM artifacts WHERE key IN (SELECT key FROM plan)").fetchall()
            looks = {repeats for (repeats,) in query("SELECT repeats FROM looks JOIN study USING (scope)")}
            extent = self._extent()
        if head is None:
            raise NotBegunError(self.path)
        with _decoding(self.path):
            return _assemble(_decode_study(head[0]), rows, kept, looks, extent)


@dataclass(frozen=True)
class _Extent:
    """How far each optimizer of the plan has come, and the untrained model. In a reproduction their goals differ."""

    done: dict[str, int]  # repeats from the first, with no gap, that have their untrained score too
    goal: dict[str, int]
    failed: set[str]

    @property
    def waiting(self) -> list[str]:
        return [name for name in self.done if self.done[name] < self.goal[name]]

    @property
    def complete(self) -> int:
        return self.shared(self.done)

    def shared(self, repeats: dict[str, int]) -> int:
        """One that has failed is not judged, so once it has stopped it holds nobody back."""
        stopped = self.failed.difference(self.waiting)
        return min((n for name, n in repeats.items() if name not in stopped), default=0)

    def by_pairs(self, repeats: dict[str, int]) -> list[int]:
        """Each number of repeats that some two optimizers share."""
        return sorted(n for name, n in repeats.items() if name != UNTRAINED and name not in self.failed)[:-1]


def _assemble(
    study: StudyRecord, rows: list[Any], kept: list[Any], looks: set[int], extent: _Extent
) -> tuple[StudyRecord, list[Run]]:
    artifacts: defaultdict[str, dict[str, bytes]] = defaultdict(dict)
    for key, name, content in kept:
        artifacts[key][name] = content
    complete, planned = extent.complete, extent.shared(extent.goal) or study.planned_repeats
    ahead = []
    for optimizer, repeat, trial, hyperparameters, key, text in rows:
        if text is None:
            continue
        run = Run(optimizer, repeat, trial, json.loads(hyperparameters), _decode(text))
        run.outcome.artifacts = artifacts.get(key, {})
        if repeat >= complete:
            ahead.append(run)
        elif optimizer == UNTRAINED:
            study.untrained.append(run.outcome)
        else:
            (study.pilot if repeat == PILOT else study.runs).append(run)
    counts = {*looks, complete, *extent.by_pairs(extent.done), *extent.by_pairs(extent.goal)}
    sequential = complete < planned or sum(n >= FEWEST_REPEATS for n in counts) > 1
    return replace(study, planned_repeats=planned, sequential=sequential), ahead


def _encode(outcome: Outcome) -> str:
    values = {f.name: getattr(outcome, f.name) for f in fields(outcome) if f.name != "artifacts"}
    return json.dumps(values | {"curves": {f.name: getattr(outcome.curves, f.name) for f in fields(Curves)}})


def _decode(text: str) -> Outcome:
    values = json.loads(text)
    return Outcome(**values | {"curves": Curves(**values["curves"])})


def _decode_study(text: str) -> StudyRecord:
    values = json.loads(text)
    contenders = [
        ContenderFacts(**facts | {"space": {name: Dimension(**each) for name, each in facts["space"].items()}})
        for facts in values["contenders"]
    ]
    return StudyRecord(**values | {"task": TaskFacts(**values["task"]), "contenders": contenders})
