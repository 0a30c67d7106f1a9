"""Defines the tables of study.db, and migrates files of earlier formats to them."""

import json
import re
import sqlite3
import zlib
from typing import Any

FORMAT = 3
APPLICATION_ID = int.from_bytes(b"stpt")
IS_MIGRATED = "is migrated"  # This memo is true until a study takes over the runs that an earlier release stored.

# A run's `key` hashes all that is known to decide its result before it starts. Its `reading` hashes what it then read,
# such as files and environment variables, whose names are in `readings` under that `digest`. `plan` lists the study's
# runs, each with the reading that holds now. Outcomes that it does not name are kept, for when an edit is undone.
# `artifacts` holds the bytes that a Task keeps with a run. `memos` is a key-value store for all else, in which `scope`
# says whose value it is: for example a study's (its task and seed), or one optimizer's within that study.
_TABLES = """
    CREATE TABLE outcomes (key TEXT, reading TEXT, outcome TEXT NOT NULL, checksum INTEGER, PRIMARY KEY (key, reading));
    CREATE TABLE artifacts (
        key TEXT, reading TEXT, name TEXT, content BLOB NOT NULL, checksum INTEGER, PRIMARY KEY (key, reading, name)
    );
    CREATE TABLE readings (digest TEXT PRIMARY KEY, names TEXT NOT NULL);
    CREATE TABLE memos (scope TEXT, name TEXT, value TEXT NOT NULL, checksum INTEGER, PRIMARY KEY (scope, name));
    CREATE TABLE study (scope TEXT NOT NULL, description TEXT NOT NULL, checksum INTEGER);
    CREATE TABLE plan (run TEXT NOT NULL, key TEXT NOT NULL, checksum INTEGER, reading TEXT);
    CREATE INDEX plan_by_key ON plan (key);
"""
_VERSION = f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT};"
_TABLES_OF_FORMAT_1 = "outcomes", "artifacts", "probes", "looks", "study", "plan"
_FROM_FORMAT_1 = """
    INSERT INTO outcomes SELECT key, '', outcome, checksum(key, '', outcome) FROM old_outcomes;
    INSERT INTO artifacts SELECT key, '', name, content, checksum(key, name, content) FROM old_artifacts;
    INSERT INTO memos SELECT scope, 'looks', value, checksum(scope, 'looks', value)
        FROM (SELECT scope, json_group_array(repeats) AS value FROM old_looks GROUP BY scope);
    INSERT INTO study SELECT scope, description, checksum(scope, description) FROM old_study;
    INSERT INTO plan SELECT run, key, checksum(run, key), (SELECT '' FROM old_outcomes WHERE key = listed.key) FROM (
        SELECT key, printf('[%s, %d, %d, %s, "%s"]', json_quote(optimizer), repeat, trial, hyperparameters,
            CASE WHEN repeat < 0 THEN 'pilot' ELSE 'grid' END) AS run FROM old_plan ORDER BY rowid
    ) AS listed;
"""
# Format 3 has the tables of format 2. Its plan gives each run's length, and it holds none of a script's output.
_FROM_FORMAT_2 = f"""
    UPDATE outcomes SET outcome = without_output(outcome), checksum = checksum(key, reading, without_output(outcome))
        WHERE outcome LIKE '%Its output ends%' AND checksum = checksum(key, reading, outcome);
    INSERT INTO memos SELECT scope, '{IS_MIGRATED}', 'true', checksum(scope, '{IS_MIGRATED}', 'true') FROM study;
"""


def checksum(*values: Any) -> int:
    """Return the checksum of a row's values."""
    total = 0
    for value in values:
        total = zlib.crc32(value if isinstance(value, bytes) else str(value).encode("utf-8", "surrogatepass"), total)
    return total


def tables(format: int) -> set[str]:
    """Return the names of the tables that a file of this format has."""
    return set(_TABLES_OF_FORMAT_1 if format == 1 else re.findall(r"CREATE TABLE (\w+)", _TABLES))


def create(database: sqlite3.Connection) -> None:
    """Make the tables of an empty database."""
    database.executescript(f"BEGIN; {_VERSION} {_TABLES} COMMIT;")


def migrate(database: sqlite3.Connection, found: int) -> None:
    """Migrate from the format that was found, in one transaction. Its records lack only fields that have defaults."""
    database.create_function("checksum", -1, checksum)
    database.create_function("without_output", 1, _without_output)
    aside = "".join(f"ALTER TABLE {table} RENAME TO old_{table};" for table in _TABLES_OF_FORMAT_1)
    dropped = "".join(f"DROP TABLE old_{table};" for table in _TABLES_OF_FORMAT_1)
    to_format_2 = f"{aside} {_TABLES} {_FROM_FORMAT_1} {dropped}" if found == 1 else ""
    database.executescript(f"PRAGMA secure_delete = ON; BEGIN; {to_format_2} {_FROM_FORMAT_2} {_VERSION} COMMIT;")


def _without_output(text: str) -> str:
    """Cut the output that a script's failed run quoted, which may hold a secret. It is still in the run's folder."""
    outcome = json.loads(text)
    if error := outcome.get("error"):
        outcome["error"] = error.partition(" Its output ends")[0]
    return json.dumps(outcome)
