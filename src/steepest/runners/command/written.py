"""Reads the numbers in the tables that a run wrote, and in what it gave to trackers."""

import csv
import io
import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import dropwhile
from typing import Any

from steepest.runners.command.finished import Finished, json_lines, read_if_there
from steepest.runners.command.inside.trackers import LOGGED
from steepest.runners.command.series import NUMBER, WRAPPER, Timeline, Value, parse_number

TEXT_SUFFIXES = (".log", ".txt")
_CELL = re.compile(rf"(?:{WRAPPER})?\[?({NUMBER})(?:\s*%|\]?(?:,[^()]*)?\)|\])?")
_KIND = re.compile(r"(?!(?i:true|false|yes|no|none|nan|inf)$)[A-Za-z][A-Za-z_/ -]{0,30}")

Columns = dict[str, list[Value]]
_Row = tuple[dict[str, Any], int]  # These are a row's cells, and where it ends in its file.


def logged_columns(finished: Finished, tracker: str) -> Columns:
    """Return the scalars that the script gave to W&B or TensorBoard, by key."""
    rows = [row for row, _ in json_lines(read_if_there(finished.home / LOGGED)) if row["source"] == tracker]
    has_steps = any(row["steps"] is not None for row in rows)
    places: dict[str, set[str]] = {}
    first_ranks: dict[str, int] = {}
    for row in rows:
        for key in row["numbers"]:
            places.setdefault(key, set()).add(row["place"])
            first_ranks[key] = min(row["rank"], first_ranks.get(key, row["rank"]))
    prefixes = {key: _prefixes(writers) for key, writers in places.items()}
    columns: Columns = {}
    steps = 0 if has_steps else None
    for row in rows:
        steps = steps if row["steps"] is None else row["steps"]
        for key, number in row["numbers"].items():
            if row["rank"] == first_ranks[key]:
                columns.setdefault(prefixes[key][row["place"]] + key, []).append(Value(number, steps, row["seconds"]))
    return columns


def _prefixes(places: set[str]) -> dict[str, str]:
    """Return what tells apart the writers that share a key. Dates are left out, as they differ from run to run."""
    if len(places) == 1:
        return dict.fromkeys(places, "")
    shared = os.path.commonpath(list(places))
    prefixes = {place: place.removeprefix(shared).strip(os.sep) + "/" for place in places}
    undated = {place: re.sub(r"\d+", "#", prefix) for place, prefix in prefixes.items()}
    return undated if len(set(undated.values())) == len(places) else prefixes


def table_columns(finished: Finished, name: str) -> Columns:
    """Return the numbers in a run's table, JSON file or file of JSON lines, by column or key."""
    content, timeline = finished.table(name), Timeline(finished, name)
    if name.endswith((".csv", ".tsv")):
        return _columns(_table_rows(content.decode("utf-8-sig", errors="replace")), timeline, "lines")
    if name.endswith(".json") and not finished.appended_at.get(name):
        with suppress(ValueError):  # Some libraries give a file of JSON lines the suffix .json.
            # A document is written whole each time, so the steps of its numbers are not known.
            return _columns([(cells, 0) for cells in _json_rows(json.loads(content))], None)
    return _columns([(cells, end) for line, end in json_lines(content) for cells in _json_rows(line)], timeline, "size")


def _table_rows(text: str) -> list[_Row]:
    lines = [line for line in text.splitlines() if line.strip()]
    separator = next((sign for sign in "\t;" if 2 * sum(sign in line for line in lines) > len(lines)), ",")
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        rows = [([cell.strip() for cell in row], reader.line_num) for row in reader if any(row)]
    except csv.Error:  # A field is too long for it to be a table of scores.
        return []
    if not (rows := [(cells, line) for cells, line in rows if not cells[0].startswith("#")]):
        return []
    # A title has fewer cells than the table under it.
    ((width, _),) = Counter(len(cells) for cells, _ in reversed(rows)).most_common(1)
    (header, _), *rows = dropwhile(lambda row: len(row[0]) < width, rows)
    names = [f"{index + 1}/{name}" if header.count(name) > 1 else name for index, name in enumerate(header)]
    if separator != ",":
        rows = [([re.sub(r"^(-?\d+),(?=\d)", r"\1.", cell) for cell in cells], line) for cells, line in rows]
    return [(dict(zip(names, cells, strict=False)), line) for cells, line in rows if cells != header]


def _json_rows(node: Any, path: str = "") -> Iterator[dict[str, Any]]:
    """Yield the plain values of each object, under keys that are joined by slashes. An epoch's number is no key."""
    if isinstance(node, dict):
        cells = {}
        for key, value in node.items():
            name = path if key.isdigit() else f"{path}/{key}".removeprefix("/")
            if isinstance(value, dict | list) or key.isdigit():
                yield from _json_rows(value, name)
            else:
                cells[name] = value
        yield cells
    elif isinstance(node, list):
        for item in node:
            if isinstance(item, list):  # Such as pairs of a step and a value.
                yield {f"{index + 1}/{path}": value for index, value in enumerate(item)}
            else:
                yield from _json_rows(item, path)
    else:
        yield {path: node}


def _columns(rows: list[_Row], timeline: Timeline | None, unit: str = "size") -> Columns:
    """Words in the rows, such as "train" and "val", split `loss` into `train/loss`, `val/loss` and `all/loss`."""
    found: dict[str, list[tuple[list[str], Value]]] = {}
    for cells, end in rows:
        words = [cell for cell in cells.values() if isinstance(cell, str) and _KIND.fullmatch(cell)]
        for key, cell in cells.items():
            if (number := _number_in(cell)) is None:
                continue
            if value := timeline.value(number, end, unit) if timeline else Value(number):
                found.setdefault(key, []).append((words, value))
    columns: Columns = {}
    for key, pairs in found.items():
        shared = set(pairs[0][0]).intersection(*(words for words, _ in pairs))
        kinds = ["/".join(word for word in words if word not in shared) for words, _ in pairs]
        columns[f"all/{key}" if any(kinds) else key] = [value for _, value in pairs]
        if any(kinds):
            for kind, (_, value) in zip(kinds, pairs, strict=True):
                columns.setdefault(f"{kind or 'other'}/{key}", []).append(value)
    return columns


def _number_in(cell: Any) -> float | None:
    if isinstance(cell, str):
        return parse_number(match[1])[0] if (match := _CELL.fullmatch(cell)) else None
    return float(cell) if isinstance(cell, int | float) and not isinstance(cell, bool) else None
