"""What one start of a command leaves in its run's folder."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from steepest.runners.command.inside.step_log import OUTPUT, STEP_LOG
from steepest.runners.command.snapshot import write_privately

_FINISHED = "finished.json"


class Access(NamedTuple):
    """Something that a run used. A path is relative if the run reached it through its copy of the working folder."""

    kind: str  # It is "read", "library", "data", "write", "listing" or "variable".
    size: int  # It is -1 if the file was absent. A write has the bytes that it kept, or -1 if that is unknown.
    changed: int  # This is the file's time, in nanoseconds.
    name: str


@dataclass(frozen=True)
class Finished:
    """All that one start of the command showed."""

    home: Path  # This is the run's folder.
    status: int | None  # It is None if the command was ended, as it had asked to be or had hung.
    output: bytes = b""
    events: list[dict[str, Any]] = field(default_factory=list)  # The script's processes noted these in their journal.
    seconds: float = 0.0
    longest_silence: float = 0.0  # It printed nothing for so many seconds.
    began: int = 0  # This is the file system's time, in nanoseconds.
    tables: dict[str, str] = field(default_factory=dict)  # Each table that it wrote is kept at this path in `home`.
    appended_at: dict[str, int] = field(default_factory=dict)  # These tables had so many bytes before the run.
    accesses: list[Access] = field(default_factory=list)  # They are dropped once the study has learned from them.
    lost: str | None = None  # This says how its worker was lost, if it was.

    @cached_property
    def marks(self) -> list[dict[str, Any]]:
        """How long the output and the tables were at each step at which they had grown."""
        return [mark for mark, _ in json_lines(read_if_there(self.home / STEP_LOG))]

    def table(self, name: str) -> bytes:
        """Return the content of one of the `tables`."""
        return (self.home / self.tables[name]).read_bytes()

    def all(self, kind: str) -> list[dict[str, Any]]:
        """Return the events of one kind."""
        return [event for event in self.events if event["event"] == kind]

    def leading(self, kind: str) -> list[dict[str, Any]]:
        """Return the events of one kind from the process of the lowest rank that trained."""
        leader = min(self.all("optimizer"), key=lambda event: event["rank"], default={}).get("process")
        return [event for event in self.all(kind) if event["process"] == leader]

    def save(self) -> None:
        """Keep this in the run's folder, so that the run is not trained again."""
        names = self.__dataclass_fields__.keys() - {"home", "output"}
        write_privately(self.home / _FINISHED, json.dumps({name: getattr(self, name) for name in names}))

    @classmethod
    def load(cls, home: Path) -> "Finished | None":
        """Return what is kept in a run's folder, or None if that run has not ended."""
        if not ((home / _FINISHED).exists() and (home / OUTPUT).exists()):
            return None
        fields = json.loads((home / _FINISHED).read_bytes())
        fields["accesses"] = list(map(Access._make, fields["accesses"]))
        return cls(home, output=(home / OUTPUT).read_bytes(), **fields)

    def discard(self) -> None:
        """Have the run trained again when it is next asked for. Its output stays until then."""
        (self.home / _FINISHED).unlink(missing_ok=True)


def read_if_there(file: Path) -> bytes:
    """Return a file's content, which is empty if there is no such file."""
    return file.read_bytes() if file.exists() else b""


def json_lines(content: bytes) -> Iterator[tuple[Any, int]]:
    """Yield each line that is JSON, and where it ends. A run that was stopped may have left half a line."""
    for line in re.finditer(rb"[^\r\n]+", content):
        with suppress(ValueError):
            yield json.loads(line[0]), line.end()
