"""Reads a CSV file or a pandas frame as named columns of text, however it was saved."""

import gzip
import re
from ast import literal_eval
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from io import StringIO
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from steepest.errors import SteepestError

_OPENING_ROWS = 50  # These show the separator and hold the header.
_QUOTED = re.compile(r'(?<![^\n,;\t| ])"[^"]*(?:""[^"]*)*"')
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\u00ad\u200b\u200e\u200f\u2060\ufeff]")
_NESTED = ("config", "summary")  # W&B's API gives these as columns of dicts.


@dataclass(frozen=True)
class TextTable:
    """Cells of text with no spaces around them. The index numbers the rows as a spreadsheet, or `iloc`, does."""

    name: str
    frame: pd.DataFrame
    separator: str | None = None  # None for a frame

    @property
    def is_frame(self) -> bool:
        return self.separator is None

    @property
    def headings(self) -> list[str]:
        return list(self.frame.columns)

    def __getitem__(self, heading: str) -> list[str]:
        return self.frame[heading].tolist()

    def only(self, is_kept: Iterable[bool]) -> "TextTable":
        frame = self.frame.loc[list(is_kept)]
        if frame.empty:
            raise SteepestError(f"There are no runs in {self.name}.")
        return replace(self, frame=frame)

    def error(self, position: int, heading: str, problem: str) -> SteepestError:
        """The error for one cell. `problem` carries on from the words that name the cell."""
        cell = self[heading][position][:60]
        return SteepestError(f"Row {self.frame.index[position]} of {self.name} has {cell!r} for {heading}{problem}")


def read_file(path: Path, is_heading: Callable[[str], bool]) -> TextTable:
    """Read the table below any title. `is_heading` knows the names that only the header would have."""
    if not path.exists() or path.is_dir():
        raise SteepestError(f"There is no file {path}.")
    open_text: Any = gzip.open if path.suffix == ".gz" else open
    with open_text(path, "rt", encoding="utf-8-sig", errors="backslashreplace") as file:
        text = file.read()
    if "\0" in text:
        raise SteepestError(f'{path.name} is not UTF-8 text. In a spreadsheet, save it as "CSV UTF-8".')

    lines = _QUOTED.sub("", text).split("\n")
    separator = max(",;\t|", key=lambda each: _commonest(line.count(each) for line in lines[:_OPENING_ROWS]))
    width = 1 + max(line.count(separator) for line in lines)
    options: dict[str, Any] = {"na_filter": False, "skip_blank_lines": False, "skipinitialspace": True}
    try:
        cells = pd.read_csv(StringIO(text), sep=separator, names=range(width), dtype=object, **options)
    except pd.errors.ParserError as error:
        raise SteepestError(f"{path.name} is not valid CSV. Check its quotes. {error}") from error
    cells = cells.map(_text).astype(object).set_axis(cells.index + 1)

    # Empty rows, comments and a title are no part of the table. Files that were joined end to end repeat the header.
    filled = (cells != "").sum(axis=1)
    cells = cells[filled > cells[0].str.startswith("#")]
    if len(cells) < 2:
        raise SteepestError(f"{path.name} holds no runs: it needs a header, and rows below it.")
    start = _find_header(cells.head(_OPENING_ROWS).to_numpy().tolist(), is_heading)
    header, body = cells.iloc[start], cells.iloc[start + 1 :]
    body = body[(body != header).any(axis=1)]

    header_width = 1 + lines[cells.index[start] - 1].count(separator)
    if (spills := (body.iloc[:, header_width:] != "").any(axis=1)).any():
        raise SteepestError(
            f"Row {spills.idxmax()} of {path.name} has more cells than the header. Name every column, and put quotes "
            f"around a value that holds {separator!r}."
        )
    return _name_columns(TextTable(path.name, body, separator), list(header))


def read_frame(frame: pd.DataFrame) -> TextTable:
    """Read a frame, whose index counts as columns unless it only numbers the rows."""
    is_named = any(name is not None for name in frame.index.names)
    is_label = not set(frame.index.names) & set(frame.columns) and (is_named or frame.index.dtype.kind != "i")
    frame = frame.reset_index(drop=not is_label, allow_duplicates=True)
    names = ["_".join(filter(None, map(str, name))) if isinstance(name, tuple) else name for name in frame.columns]
    cells = frame.astype(object).map(_text).astype(object)
    return _name_columns(TextTable("the frame", cells), [_text(name) for name in names])


def _text(value: Any) -> str:
    if not isinstance(value, str):
        value = "" if pd.isna(value) is True else str(value)
    return (value if value.isascii() and "\x1b" not in value else _INVISIBLE.sub("", value)).strip()


def _commonest(counts: Iterable[int]) -> tuple[int, int]:
    """How often the commonest count above 0 occurs, and that count."""
    return max(((times, count) for count, times in Counter(counts).items() if count), default=(0, 0))


def _find_header(rows: list[list[str]], is_heading: Callable[[str], bool]) -> int:
    """The first row that is about as full as the table's, and has a known heading if any such row does."""
    filled = [sum(map(bool, row)) for row in rows]
    usual = _commonest(filled)[1]
    full = [index for index, count in enumerate(filled) if count >= max(usual - (not rows[index][0]), 2)] or [0]
    nearly = [index for index, count in enumerate(filled) if count == usual - 1 > 1]  # An index has no heading.
    return next((index for index in full + nearly if any(map(is_heading, rows[index]))), full[0])


def _name_columns(table: TextTable, headings: list[str]) -> TextTable:
    if table.frame.empty:
        raise SteepestError(f"There are no runs in {table.name}.")
    cells, columns = table.frame.to_numpy().T.tolist(), dict[str, list[str]]()
    for number, (heading, column) in enumerate(zip(headings, cells, strict=True), start=1):
        if heading in _NESTED and any(cell.startswith("{") for cell in column):
            columns |= _spread_dicts(replace(table, frame=pd.DataFrame({heading: column}, table.frame.index)))
        elif heading and any(other == heading and cells[place] != column for place, other in enumerate(headings)):
            columns[f"{heading} (column {number})"] = column  # MLflow gives a parameter and a metric one heading.
        elif heading or any(column):
            columns[heading or f"Unnamed: {number}"] = column
    return replace(table, frame=pd.DataFrame(columns, index=table.frame.index, dtype=object))


def _spread_dicts(table: TextTable) -> dict[str, list[str]]:
    """Make a column of each key in a table's one column of dicts."""
    (heading,), dicts = table.headings, []
    for position, cell in enumerate(table[heading]):
        try:
            dicts.append(literal_eval(re.sub(r"(?<=[ \[])(nan|-?inf)(?=[,}\]])", r"'\1'", cell or "{}")))
        except (ValueError, SyntaxError) as error:
            raise table.error(position, heading, ", which is no dict. Give each key a column.") from error
    flat = [dict(_flatten(heading, each)) for each in dicts]
    return {name: [row.get(name, "") for row in flat] for name in dict.fromkeys(chain(*flat))}


def _flatten(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """Unlike `pandas.json_normalize`, this keeps a 64-bit seed whole beside a missing one."""
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _flatten(f"{name}.{key}", each)
    else:
        yield name, _text(value)
