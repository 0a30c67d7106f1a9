"""Reads a CSV file or a pandas frame as a frame of text, which is the same however the table was saved."""

import gzip
import re
import unicodedata
from ast import literal_eval
from collections import Counter
from collections.abc import Iterable, Iterator
from io import StringIO
from pathlib import Path
from typing import Any

import pandas as pd

from steepest.errors import SteepestError

_OPENING_ROWS = 50  # These show the separator and hold the header.
_QUOTED = re.compile(r'(?<![^\n,;\t| ])"[^"]*(?:""[^"]*)*"')
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\u00ad\u200b\u200e\u200f\u2060\ufeff]")
# A number with each decimal mark, as a spreadsheet shows it. Both patterns match 1,234.
_NUMBERS = {
    ".": re.compile(r"'?[-+−–]?\s?(\d*|[1-9]\d{0,2}([,\s'’]\d{3})+)(\.\d*)?(?<=\d)([eE][-+−]?\d+)?\s?%?"),
    ",": re.compile(r"'?[-+−–]?\s?(\d*|[1-9]\d{0,2}([.\s'’]\d{3})+(?=,))(,\d*)?(?<=\d)([eE][-+−]?\d+)?\s?%?"),
}


def read_file(path: Path) -> pd.DataFrame:
    """Read the table below any title. The index numbers the rows as a spreadsheet does."""
    if not path.exists() or path.is_dir():
        raise SteepestError(f"There is no file {path}.")
    open_text: Any = gzip.open if path.suffix == ".gz" else open
    with open_text(path, "rt", encoding="utf-8-sig", errors="backslashreplace") as file:
        text = file.read()
    if "\0" in text:
        raise SteepestError(f'{path.name} is not UTF-8 text. In a spreadsheet, save it as "CSV UTF-8".')

    lines = _QUOTED.sub("", text).split("\n")
    # The separator is the character that the most lines have equally often.
    counts = Counter((mark, line.count(mark)) for mark in "\t;|," for line in lines[:_OPENING_ROWS] if mark in line)
    separator = max(counts, key=counts.__getitem__, default=",")[0]
    widths = [1 + line.count(separator) for line in lines]
    options: dict[str, Any] = {"na_filter": False, "skip_blank_lines": False, "skipinitialspace": True}
    try:
        cells = pd.read_csv(StringIO(text), sep=separator, names=range(max(widths)), dtype=object, **options)
    except pd.errors.ParserError as error:
        raise SteepestError(f"{path.name} is not valid CSV. Check its quotes. {error}") from error
    cells = cells.map(_text).set_axis(cells.index + 1)
    cells = cells[(cells != "").any(axis=1)]
    if len(cells) < 2:
        raise SteepestError(f"{path.name} holds no runs: it needs a header, and rows below it.")

    # A title has fewer cells than the header, and a run has fewer cells that are no numbers.
    is_text = cells.head(_OPENING_ROWS).map(lambda cell: not _decimal_marks(cell or "0") and to_number(cell) is None)
    start = int(is_text.sum(axis=1).argmax())
    header, body = cells.iloc[start], cells.iloc[start + 1 :]
    body = body[(body != header).any(axis=1)]  # Files that were joined end to end repeat the header.
    spilled = (body.iloc[:, widths[cells.index[start] - 1] :] != "").any(axis=1)
    refuse(body, spilled, f"has more cells than the header. Name every column, and quote values with {separator!r}.")
    return _with_headings(body, list(header), "," if separator == ";" else None)


def read_frame(frame: pd.DataFrame) -> pd.DataFrame:
    """Read a frame, whose index counts as columns unless it only numbers the rows."""
    only_numbers = frame.index.names == [None] and frame.index.dtype.kind == "i"
    frame = frame.reset_index(drop=only_numbers, allow_duplicates=True)
    names = ["_".join(filter(None, map(str, name))) if isinstance(name, tuple) else name for name in frame.columns]
    return _with_headings(frame.astype(object).map(_text), [_text(name) for name in names], ".")


def to_number(cell: str) -> float | None:
    """Return the number in a cell, which may be a percentage, NaN or infinite. Return None for any other text."""
    text = unicodedata.normalize("NFKC", cell)
    try:
        return None if "_" in text else float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return None


def refuse(table: pd.DataFrame, is_wrong: pd.Series, problem: str, column: str | None = None) -> None:
    """Raise an error for the first row that `is_wrong`. `problem` follows the words that name its cell in `column`."""
    if is_wrong.any():
        row = int(is_wrong.argmax())
        cell = f"has {table[column].iloc[row][:60]!r} for {column}" if column else ""
        raise SteepestError(f"Row {table.index[row]} {cell}{problem}")


def _text(value: Any) -> str:
    text = value if isinstance(value, str) else "" if pd.isna(value) is True else str(value)
    return _INVISIBLE.sub("", text).strip()


def _with_headings(body: pd.DataFrame, headings: list[str], usual_mark: str | None) -> pd.DataFrame:
    """Name the columns, give each key of W&B's dicts a column, and write all numbers as Python does."""
    cells, columns = body.to_numpy().T.tolist(), dict[str, list[str]]()
    for number, (heading, column) in enumerate(zip(headings, cells, strict=True), start=1):
        if heading in ("config", "summary") and any(cell.startswith("{") for cell in column):
            spread = pd.DataFrame([dict(_flatten(heading, _parse_dict(cell))) for cell in column], dtype=object)
            columns |= {name: [_text(value) for value in spread[name]] for name in spread.columns}
        elif heading and any(other == heading and cells[index] != column for index, other in enumerate(headings)):
            columns[f"{heading} (column {number})"] = column  # MLflow gives a parameter and a metric one heading.
        elif heading or any(column):
            columns[heading or f"Unnamed: {number}"] = column
    for name, column in columns.items():
        if not any(re.search(r"\d[,\s'’]|^'|[−–]", cell) for cell in set(column)):
            continue
        # Where nothing shows the decimal mark, 1,234 stays as it is, and is then refused as no number.
        if mark := _shown_mark(column) or usual_mark or _shown_mark(body.to_numpy().flat):
            plain = str.maketrans({",": None, ".": None, mark: ".", "−": "-", "–": "-", "'": None, "’": None})
            columns[name] = ["".join(c.translate(plain).split()) if _NUMBERS[mark].fullmatch(c) else c for c in column]
    return pd.DataFrame(columns, index=body.index, dtype=object)


def _decimal_marks(cell: str) -> str:
    """Return the decimal marks with which the cell is a number."""
    return "".join(mark for mark, pattern in _NUMBERS.items() if pattern.fullmatch(cell))


def _shown_mark(cells: Iterable[str]) -> str | None:
    shown = set(map(_decimal_marks, set(cells)))
    return next((mark for mark in _NUMBERS if mark in shown), None)


def _parse_dict(cell: str) -> Any:
    try:
        return literal_eval(re.sub(r"(?<=[ \[])(nan|-?inf)(?=[,}\]])", r"'\1'", cell or "{}"))
    except (ValueError, SyntaxError) as error:
        raise SteepestError(f"Cannot read {cell[:60]!r} as a dict. Give each of its keys a column.") from error


def _flatten(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield a nested dict's items. `pandas.json_normalize` would round a 64-bit seed beside a missing one."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _flatten(f"{name}.{key}", inner)
    else:
        yield name, value
