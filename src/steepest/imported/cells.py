"""What the text in a cell stands for: a number, a setting's value, or how a run ended."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from steepest.imported.table import TextTable

# A "short" run has a score from fewer steps than the others made, and no state that says why.
Ending = Literal["finished", "diverged", "failed", "unfinished", "short", "blank"]

_ENDINGS: dict[Ending, str] = {
    "finished": "finished complete completed done ok success succeeded successful",
    "diverged": "diverged diverges divergent div nan inf -inf +inf infinity -infinity ∞ -∞ #num!",
    "failed": "failed fail failure error errored",
    "unfinished": "running pending waiting scheduled queued paused todo tbd crashed crash oom pruned killed stopped "
    "cancelled canceled aborted interrupted preempted preempting timeout",
    "blank": "- -- – — ? na n/a #n/a none null nat \\n terminated",  # Ray says terminated of any trial that is over.
}
_WORDS: dict[str, Ending] = {word: ending for ending, words in _ENDINGS.items() for word in words.split()}
_BLOWN_UP = 1e300  # Some stores keep an infinity as the largest float.
_PLAIN = str.maketrans({"−": "-", "–": "-"} | dict.fromkeys(" '’"))
_GROUPED_BY_COMMAS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_GROUPED_BY_POINTS = re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+,\d*")


def ending_of(cell: str) -> Ending | None:
    return _WORDS.get(cell.lower().lstrip("'")) if cell else "blank"


def is_word(cell: str) -> bool:
    """Whether the cell holds neither a number, nor anything that stands in for a score."""
    return ending_of(cell) is None and number(cell, False) is None and number(cell, True) is None


def number(cell: str, decimal_comma: bool | None) -> float | None:
    """The number as a spreadsheet would show it. If the decimal mark is not known, one with a comma is None."""
    text = unicodedata.normalize("NFKC", cell)
    if "_" in text or re.search(r"\d\s+(?!\d{3}\b)\d", text):  # These are two numbers, not one in groups.
        return None
    text = text.translate(_PLAIN)
    text, scale = text.removesuffix("%"), 100 if text.endswith("%") else 1
    if decimal_comma:
        if "." in text and not _GROUPED_BY_POINTS.fullmatch(text):
            return None
        text = text.replace(".", "").replace(",", ".")
    elif decimal_comma is False and _GROUPED_BY_COMMAS.fullmatch(text):
        text = text.replace(",", "")
    try:
        return float(text) / scale
    except ValueError:
        return None


def has_decimal_commas(table: TextTable, headings: Iterable[str]) -> bool | None:
    """As the first of these columns that shows it. None if they leave it open, as 1,234 alone does."""
    for heading in headings:
        cells = set(table[heading])
        if any("," in cell and number(cell, False) is None and number(cell, True) is not None for cell in cells):
            return True
        if any("." in cell and number(cell, False) is not None for cell in cells):
            return False
    return True if table.separator == ";" else None  # Spreadsheets turn to semicolons where the comma is taken.


def read_scores(table: TextTable, heading: str, decimal_comma: bool | None) -> list[float | Ending]:
    """A column's finite numbers, and for each other cell what it says in place of one."""
    cells, scores = table[heading], list[float | Ending]()
    for position, cell in enumerate(cells):
        if (score := number(cell, decimal_comma)) is not None:
            scores.append(score if abs(score) < _BLOWN_UP else "diverged")
        elif (ending := ending_of(cell)) and ending != "finished":
            scores.append(ending)
        elif ending or is_word(cell):
            raise table.error(position, heading, ". Write one number, or nan if the run diverged.")
        else:
            raise table.error(position, heading, ", whose decimal mark is unclear. Write every score like 1234.5.")
    percent = {cells[place].endswith("%"): place for place, score in enumerate(scores) if isinstance(score, float)}
    if len(percent) > 1:
        raise table.error(percent[False], heading, f", beside {cells[percent[True]]!r}. Give all a %, or none.")
    return scores


def read_values(cells: Sequence[str], decimal_comma: bool | None = None) -> list[Any]:
    """Settings or seeds, equal however they are spelled: 1e-3 and 0.001, 7 and 7.0, TRUE and True. None if blank.

    Fractions keep the six digits that a report shows, so a run made from the report joins the one before it.
    """

    def value(cell: str) -> Any:
        if ending_of(cell) == "blank" or cell.lower() == "nan":
            return None
        if cell.isdecimal():  # A 64-bit seed has more digits than a float.
            return int(cell)
        readings = (number(cell, mark) for mark in (decimal_comma, False, True))
        found = next((each for each in readings if each is not None), math.nan)
        if not math.isfinite(found):
            return {"true": True, "false": False}.get(cell.lower(), cell)
        return int(found) if found.is_integer() and abs(found) < 1e15 else float(f"{found:.6g}")

    values = {cell: value(cell) for cell in set(cells)}
    return [values[cell] for cell in cells]
