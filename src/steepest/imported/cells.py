"""What the text in a cell means: a number, a setting's value, or how a run ended."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from steepest.imported.sheet import FRAME_NAN, Sheet

Ending = Literal["finished", "diverged", "failed", "stopped early", "unfinished", "blank"]

_ENDINGS: dict[Ending, str] = {
    "finished": "finished complete completed done ok success succeeded successful terminated",
    "diverged": "diverged diverges divergent div nan inf -inf +inf infinity -infinity ∞ -∞ #num!",
    "failed": "failed fail failure crashed crash error errored oom",
    "stopped early": "pruned killed stopped cancelled canceled aborted interrupted preempted preempting timeout",
    "unfinished": "running pending waiting scheduled queued paused todo tbd",
}
_WORDS = {word: ending for ending, words in _ENDINGS.items() for word in words.split()}
_BLANKS = {"", "-", "--", "–", "—", "?", "na", "n/a", "#n/a", "none", "null", "nat", "\\n", FRAME_NAN.lower()}
_BLOWN_UP = 1e300  # some stores keep an infinity as the largest float
_PLAIN = str.maketrans({"−": "-", "–": "-"} | dict.fromkeys(" '’"))
_GROUPED = r"[-+]?[1-9]\d{0,2}(M\d{3})+"
_BY_COMMAS = re.compile(_GROUPED.replace("M", ",") + r"(\.\d*)?")
_BY_POINTS = re.compile(_GROUPED.replace("M", r"\.") + r",\d*")
_COMMA_DECIMAL = re.compile(r"[-+]?[\d.]*,\d+(e[-+]?\d+)?", re.IGNORECASE)


def is_blank(cell: str) -> bool:
    return cell.lower() in _BLANKS


def ending_of(cell: str) -> Ending | None:
    return "blank" if is_blank(cell) else _WORDS.get(cell.lower().lstrip("'"))


def read_scores(sheet: Sheet, name: str, comma: bool | None) -> list[float | Ending]:
    """A column's finite numbers, and for each other cell what it says in place of one."""
    cells = sheet.columns[name]
    scores: list[float | Ending] = []
    for row, cell in enumerate(cells):
        if (score := number(cell, comma)) is not None:
            scores.append(score if abs(score) < _BLOWN_UP else "diverged")
        elif (ending := ending_of(cell)) not in (None, "finished"):
            scores.append(ending or "blank")
        elif number(cell, True) is None and number(cell, False) is None:
            raise sheet.error(row, f"has {cell!r} for {name}. Write one number, or nan if the run diverged.")
        else:
            raise sheet.error(
                row, f"has {cell!r} for {name}, whose decimal mark is unclear. Write every score like 1234.5."
            )
    percent = {cells[row].endswith("%"): row for row, score in enumerate(scores) if isinstance(score, float)}
    if len(percent) > 1:
        with_sign, without = (cells[percent[each]] for each in (True, False))
        raise sheet.error(percent[False], f"has {without!r} for {name}, beside {with_sign!r}. Give all a %, or none.")
    return scores


def has_decimal_commas(sheet: Sheet, names: Iterable[str]) -> bool | None:
    """As these columns show it. None if they leave it open, as 1,234 alone does."""
    cells = {cell for name in names for cell in sheet.columns[name]}
    with_commas = [cell.translate(_PLAIN).removesuffix("%") for cell in cells if "," in cell]
    if any(_COMMA_DECIMAL.fullmatch(cell) and not _BY_COMMAS.fullmatch(cell) for cell in with_commas):
        return True
    if any("." in cell and number(cell, False) is not None for cell in cells):
        return False
    return True if sheet.delimiter == ";" else None  # spreadsheets turn to semicolons where the comma is taken


def number(cell: str, comma: bool | None) -> float | None:
    """The number as a spreadsheet would show it, with a decimal `comma` or not. None if it is none."""
    if cell == FRAME_NAN or "_" in cell:
        return None
    if not comma:
        try:
            return float(cell)
        except ValueError:
            pass
    if re.search(r"\d\s+(?!\d{3}\b)\d", cell):  # two numbers, not one in groups
        return None
    text = cell.translate(_PLAIN)
    text, scale = text.removesuffix("%"), 100 if text.endswith("%") else 1
    if comma:
        if "." in text and not _BY_POINTS.fullmatch(text):
            return None
        text = text.replace(".", "").replace(",", ".")
    elif comma is False and _BY_COMMAS.fullmatch(text):
        text = text.replace(",", "")
    try:
        return float(text) / scale
    except ValueError:
        return None


def read_values(cells: Sequence[str], comma: bool | None) -> list[Any]:
    """Settings or seeds, equal however they are spelled: 1e-3 and 0.001, 7 and 7.0, TRUE and True. None if blank.

    Fractions keep the six digits that a report shows, so a run made from the report joins the one before it.
    """

    def value(cell: str) -> Any:
        if is_blank(cell) or cell.lower() == "nan":
            return None
        if cell.isdecimal():  # a 64-bit seed has more digits than a float
            return int(cell)
        found = next(
            (each for each in (number(cell, mark) for mark in (comma, False, True)) if each is not None), math.nan
        )
        if not math.isfinite(found):
            return {"true": True, "false": False}.get(cell.lower(), cell)
        return int(found) if found.is_integer() and abs(found) < 1e15 else float(f"{found:.6g}")

    values = {cell: value(cell) for cell in set(cells)}
    return [values[cell] for cell in cells]


def read_seeds(sheet: Sheet, names: list[str]) -> list[Any]:
    """Several columns, such as a seed for the data and one for the weights, make one seed together."""
    columns = [read_values(sheet.columns[name], False) for name in names]
    varying: list[list[Any]] = []
    for column in columns:
        if len(set(column)) > 1 and column not in varying:
            varying.append(column)
    if len(varying) > 1:
        return ["/".join(map(str, seed)) if set(seed) != {None} else None for seed in zip(*varying, strict=True)]
    return (varying or [each for each in columns if each[0] is not None] or [[None] * len(sheet.places)])[0]
