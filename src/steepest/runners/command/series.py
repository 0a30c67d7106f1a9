"""The numbers that a run gave under one name, and the steps at which it gave them."""

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from steepest.runners.command.inside.marks import MARKS, OUT, OUTPUT

if TYPE_CHECKING:
    from steepest.runners.command.launching import Finished

_THOUSANDS = r"[1-9]\d{0,2}(?:,\d{3})+(?!\d)"
_DIGITS = rf"0,\d+|(?:{_THOUSANDS}|\d+)(?:\.\d+|\.(?=[eE][-+]?\d))?|\.\d+"
NUMBER = rf"[-+−]?(?:{_DIGITS})(?:[eE][-+]?\d+)?|[-+]?(?i:nan|inf(?:inity)?)\b"
WRAPPER = r"[\w.]*(?:[Tt]ensor|[Aa]rray|float\d+)\("  # Such as `tensor(` and `np.float64(`.


def parse_number(text: str) -> tuple[float, float]:
    """Return the value of text that matches `NUMBER`, and how far rounding may have moved it."""
    text = re.sub(r"^([-+]?0),", r"\1.", text.replace("−", "-")).replace(",", "")
    digits, _, exponent = text.lower().partition("e")
    return float(text), float(f"0.5e{int(exponent or 0) - len(digits.partition('.')[2])}")


class Value(NamedTuple):
    """One number that a run gave."""

    number: float
    step: int | None = None  # How many steps the optimizer had taken, if that is known.
    seconds: float | None = None
    rounding: float = 0.0


@dataclass
class Series:
    """One reading of the score: numbers that stand in the same place of lines that look alike, or under one key."""

    where: str = ""  # The last one's line with that number marked, or its key and file.
    option: Callable[[], str] = str  # Returns the command-line option that picks this reading and no other.
    values: list[Value] = field(default_factory=list)
    role: tuple[object, ...] = ()  # Readings whose roles differ may part in a later run, though they agree in this one.


@dataclass(frozen=True)
class Timeline:
    """Says at which step each part of one file was written."""

    marks: Sequence[dict[str, Any]] = ()
    last: dict[str, Any] | None = None  # The run's last mark, for what no mark covers.
    old: Mapping[str, int] = field(default_factory=dict)  # The size and lines that the file had before the run.

    def value(self, number: float, position: int, unit: str = "size", rounding: float = 0.0) -> Value | None:
        """Return a number that ends at this byte or line with its step, or None if it is older than the run."""
        if position <= self.old.get(unit, -1):
            return None
        index = bisect_left(self.marks, position, key=lambda mark: mark[unit])
        mark = self.marks[index] if index < len(self.marks) else self.last or {}
        return Value(number, mark.get("steps"), mark.get("seconds"), rounding)


class Timelines:
    """The marks that a run's processes left in its folder."""

    def __init__(self, finished: "Finished") -> None:
        self.finished = finished
        self.by_path: dict[str, list[dict[str, Any]]] = {}
        for mark, _ in json_lines(read_if_there(finished.home / MARKS)):
            self.by_path.setdefault(mark["file"].replace("\\", "/"), []).append(mark)
        marks = self.by_path.pop(OUTPUT, [])
        self.output = Timeline(marks, marks[-1] if marks else None)

    def of_file(self, name: str) -> Timeline:
        """Return the timeline of one of the files that the run wrote."""
        ending = "/" + name.replace("{out}", OUT).rpartition("../")[2].removeprefix("/")
        path = min((path for path in self.by_path if path.endswith(ending)), key=len, default="")
        old = {}
        if size := self.finished.appended_at.get(name):
            old = {"size": size, "lines": self.finished.files[name].read_bytes().count(b"\n", 0, size)}
        return Timeline(self.by_path.get(path, ()), self.output.last, old)


def read_if_there(file: Path) -> bytes:
    return file.read_bytes() if file.exists() else b""


def json_lines(content: bytes) -> Iterator[tuple[Any, int]]:
    """Yield each line that is JSON, and where it ends. A run that was stopped may have left half a line."""
    for line in re.finditer(rb"[^\r\n]+", content):
        with suppress(ValueError):
            yield json.loads(line[0]), line.end()
