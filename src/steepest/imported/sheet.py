"""A CSV file or a frame, as named columns of text."""

import csv
import re
import unicodedata
from ast import literal_eval
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from io import StringIO
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from steepest.errors import SteepestError

FRAME_NAN = "NaN "  # a frame cannot tell "not a number" from "no value"; no cell of a file ends in a space
_DELIMITERS = ",;\t|"
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\u00ad\u200b\u200e\u200f\u2060\ufeff]")
_OPENING = 50  # the rows that show the delimiter and hold the header
_NESTED = ("config", "summary")  # the columns of dicts that an export through W&B's API has
_SUMMARY = re.compile(
    r"(grand |sub ?)?(totals?|sum|mean|average|avg|median|std?\.? ?(dev\w*)?|standard \w+|sem?|min|max|best|count)\W*",
    re.IGNORECASE,
)


@dataclass
class Sheet:
    """Columns of equal length, without spaces around their cells."""

    name: str
    columns: dict[str, Sequence[str]]
    places: Sequence[Any]  # for each row, its line in the file or its label in the frame
    unit: str = "Line"
    delimiter: str = ","

    def error(self, row: int, problem: str) -> SteepestError:
        return SteepestError(f"{self.unit} {self.places[row]} of {self.name} {problem}")

    def only(self, rows: Sequence[int]) -> "Sheet":
        if len(rows) == len(self.places):
            return self
        columns: dict[str, Sequence[str]] = {name: [cells[row] for row in rows] for name, cells in self.columns.items()}
        return Sheet(self.name, columns, [self.places[row] for row in rows], self.unit, self.delimiter)

    def without_summaries(self, labels: Sequence[str]) -> "Sheet":
        """Without the rows that one of these columns labels as a mean, a total or the like."""
        words = {name: set(filter(_SUMMARY.fullmatch, set(self.columns[name]))) for name in labels}
        summaries = {row for name in labels for row, cell in enumerate(self.columns[name]) if cell in words[name]}
        return self.only([row for row in range(len(self.places)) if row not in summaries])


def read_file(path: Path, is_heading: Callable[[str], bool]) -> Sheet:
    """The table in a file, below any title. `is_heading` knows a name that only the header would have."""
    if not path.exists() or path.is_dir():
        raise SteepestError(f"There is no file {path}.")
    text = path.read_text("utf-8-sig", errors="backslashreplace")
    if "\0" in text:
        raise SteepestError(f'{path.name} is not UTF-8 text. In a spreadsheet, save it as "CSV UTF-8".')
    delimiter = max(_DELIMITERS, key=lambda each: _regularity(text, each))
    rows = list(_rows(text, delimiter, path.name))
    if len(rows) < 2:
        raise SteepestError(f"{path.name} holds no runs: it needs a header, and rows below it.")
    start = _header_index([row for _, row in rows[:_OPENING]], is_heading)
    header = rows[start][1]
    body = [(line, row) for line, row in rows[start + 1 :] if row != header]  # files joined end to end repeat it
    for line, row in body:
        if len(row) > len(header) and any(row[len(header) :]):
            raise SteepestError(
                f"Line {line} of {path.name} has {len(row)} cells, up to {row[-1]!r}, but the header has "
                f"{len(header)}. Name every column, and put quotes around a value that holds {delimiter!r}."
            )
    cells = [column[1:] for column in zip_longest(header, *(row for _, row in body), fillvalue="")]
    return _sheet(path.name, header, cells, [line for line, _ in body], "Line", delimiter)


def read_frame(frame: Any) -> Sheet:
    """A pandas frame. The levels of an index that has names count as columns."""
    places = list(frame.index)
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    header = [
        "_".join(filter(None, map(str, name))) if isinstance(name, tuple) else str(name) for name in frame.columns
    ]
    cells = [[_text(value) for value in column.tolist()] for _, column in frame.items()]
    return _sheet("the frame", list(map(_text, header)), cells, places, "Row", ",")


def _text(value: Any) -> str:
    text = "" if value is None else _tidy(str(value)).strip()
    return FRAME_NAN if text in ("nan", "<NA>") and not isinstance(value, str) else text


def _tidy(text: str) -> str:
    """Text that looks the same becomes the same."""
    return text if text.isascii() and "\x1b" not in text else unicodedata.normalize("NFKC", _INVISIBLE.sub("", text))


def _regularity(text: str, delimiter: str) -> tuple[int, int]:
    """How many of the first lines this delimiter cuts into the same number of cells, and that number."""
    lines = islice(StringIO(text), _OPENING)
    widths = Counter(re.sub(r'"[^"]*"', "", line).count(delimiter) for line in lines)
    return max(((rows, width) for width, rows in widths.items() if width), default=(0, 0))


def _rows(text: str, delimiter: str, name: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is neither empty nor a comment, with the line that it starts on."""
    clean = str.strip if _tidy(text) == text else _text
    reader, line = csv.reader(StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True), 1
    try:
        for row in reader:
            if any(cells := list(map(clean, row))) and not (cells[0].startswith("#") and not any(cells[1:])):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise SteepestError(f"Line {line} of {name} is not valid CSV ({error}). Check its quotes.") from error


def _header_index(rows: list[list[str]], is_heading: Callable[[str], bool]) -> int:
    """The first row that is about as full as the table's, and has a known heading if any such row does."""
    filled = [sum(map(bool, row)) for row in rows]
    usual = max(Counter(filled).most_common(), key=lambda pair: pair[::-1])[0]
    full = [index for index, count in enumerate(filled) if count >= max(usual - (not rows[index][0]), 2)] or [0]
    return next((index for index in full if any(map(is_heading, rows[index]))), full[0])


def _sheet(
    name: str, header: list[str], cells: Sequence[Sequence[str]], places: list[Any], unit: str, delimiter: str
) -> Sheet:
    sheet = Sheet(name, {}, places, unit, delimiter)
    if not places:
        raise SteepestError(f"There are no runs in {name}.")
    for number, (title, column) in enumerate(zip(header, cells, strict=False), start=1):
        if title in _NESTED and column[0].startswith("{"):
            sheet.columns |= _unnested(sheet, title, column)
        elif title or any(column):
            if title and any(other == title and cells[place] != column for place, other in enumerate(header)):
                title = f"{title} (column {number})"  # MLflow gives a parameter and a metric the same heading
            sheet.columns[title or f"Unnamed: {number}"] = column
    return sheet


def _unnested(sheet: Sheet, title: str, column: Sequence[str]) -> dict[str, list[str]]:
    columns: dict[str, list[str]] = defaultdict(lambda: [""] * len(column))

    def spread(row: int, name: str, value: Any) -> None:
        if isinstance(value, dict):
            for key, each in value.items():
                spread(row, f"{name}.{key}", each)
        else:
            columns[name][row] = _text(value)

    for row, cell in enumerate(column):
        try:
            spread(row, title, literal_eval(re.sub(r"(?<=: )(nan|-?inf)(?=[,}])", r"'\1'", cell or "{}")))
        except (ValueError, SyntaxError) as error:
            raise sheet.error(
                row, f"has {cell[:40]!r} for {title}, which is no dict. Give each key a column."
            ) from error
    return columns
