"""The numbers that a run gave under one name, and the steps at which it gave them."""

import re
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from steepest.runners.command.finished import Finished
from steepest.runners.command.inside.step_log import OUT, OUTPUT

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
    step: int | None = None  # The optimizer had taken so many steps, if that is known.
    seconds: float | None = None
    rounding: float = 0.0


@dataclass
class Series:
    """One reading of the score: numbers that stand in the same place of lines that look alike, or under one key."""

    where: str = ""  # This is the last number's line with that number marked, or its key and file.
    option: Callable[[], str] = str  # It returns the command-line option that picks this reading and no other.
    values: list[Value] = field(default_factory=list)
    role: tuple[object, ...] = ()  # Readings whose roles differ may part in a later run, though they agree in this one.


class Timeline:
    """Says at which step each part of a run's output, or of its `table` of this name, was written."""

    def __init__(self, finished: Finished, table: str | None = None) -> None:
        self.marks = [mark for mark in finished.marks if mark["file"] == OUTPUT]
        self.last = self.marks[-1] if self.marks else {}  # This stands for all that no mark covers.
        self.old = {"size": -1, "lines": -1}  # The table had this size and so many lines before the run.
        if table is not None:
            ending = "/" + table.replace("{out}", OUT).removeprefix("/")
            paths = {mark["file"] for mark in finished.marks if mark["file"].replace("\\", "/").endswith(ending)}
            path = min(paths, key=len, default="")
            self.marks = [mark for mark in finished.marks if mark["file"] == path]
            if size := finished.appended_at.get(table):
                self.old = {"size": size, "lines": finished.table(table).count(b"\n", 0, size)}

    def value(self, number: float, position: int, unit: str = "size", rounding: float = 0.0) -> Value | None:
        """Return a number that ends at this byte or line with its step, or None if it is older than the run."""
        if position <= self.old[unit]:
            return None
        index = bisect_left(self.marks, position, key=lambda mark: mark[unit])
        mark = self.marks[index] if index < len(self.marks) else self.last
        return Value(number, mark.get("steps"), mark.get("seconds"), rounding)
