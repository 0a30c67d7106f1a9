"""The runs in a table: a row for each, or a row or a column for each optimizer."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from steepest.errors import SteepestError, unknown
from steepest.imported import headings
from steepest.imported.cells import (
    Ending,
    ending_of,
    has_decimal_commas,
    is_blank,
    number,
    read_scores,
    read_seeds,
    read_values,
)
from steepest.imported.headings import bare, find, matching, role, words
from steepest.imported.settings import find_settings
from steepest.imported.sheet import Sheet
from steepest.imported.wide import stack_optimizers, stack_seeds

_MAY_BE_SETTINGS = ("setting", "problem", "unsure", "unknown")
_OPTIMIZER_STAND_INS = ("method", "algorithm", "algo", "solver")


class Row(NamedTuple):
    """One run."""

    optimizer: str
    settings: tuple[Any, ...]
    seed: Any  # None if it is not known
    ending: Ending
    score: float | None
    step: float
    index: int  # type: ignore[assignment]  # in the sheet


@dataclass
class Columns:
    """The names that the user gave."""

    score: str | None = None
    optimizer: str | None = None
    seed: str | None = None
    settings: Sequence[str] | None = None
    where: Mapping[str, Any] = field(default_factory=dict)

    def is_heading(self, cell: str) -> bool:
        named = [name for name in (self.score, self.optimizer, self.seed) if name]
        return role(cell) in ("optimizer", "seed") or any(matching(name, [cell]) for name in named)


@dataclass
class Runs:
    """What a table holds, and how it was read."""

    sheet: Sheet
    score: str  # its column
    metric: str
    rows: list[Row]
    settings: list[str]  # the names of the values in each row's `settings`
    notes: list[str]


def read_runs(sheet: Sheet, named: Columns) -> Runs:
    for name, wanted in named.where.items():
        sheet = _where(sheet, find(name, sheet.columns), str(wanted))
    optimizer = find(named.optimizer, sheet.columns) if named.optimizer else _optimizer_column(sheet)
    seeds = [find(named.seed, sheet.columns)] if named.seed else _with_role(sheet, "seed")
    rows = len(sheet.places)
    if not _with_role(sheet, "state"):  # a tracker writes no summaries, and a run of its may be called "best"
        sheet = sheet.without_summaries([next(iter(sheet.columns)), *seeds, *filter(None, [optimizer])])
    notes = [f"Rows of means or totals are left out: {rows - len(sheet.places):,}."] * (len(sheet.places) < rows)
    if named.score and matching(named.score, sheet.columns):
        if optimizer is None:
            raise SteepestError(f"Found no column that holds the optimizers. Name it with --optimizer. {_has(sheet)}")
        runs = _read_long(sheet, named, optimizer, find(named.score, sheet.columns), seeds)
    elif stacked := stack_seeds(sheet, optimizer) if optimizer else stack_optimizers(sheet, named.settings, seeds):
        runs = replace(_read_long(stacked, named, "optimizer", "score", ["seed"]), metric=named.score or "score")
    elif optimizer and named.score:
        raise unknown("column", named.score, sheet.columns)
    else:
        raise SteepestError(
            "A table needs a row for each run, with its columns named by --score and --optimizer, or a column for "
            f"each optimizer and a row for each seed. {_has(sheet)}"
        )
    return replace(runs, notes=runs.notes + notes)


def _read_long(sheet: Sheet, named: Columns, optimizer: str, score: str, seeds: list[str]) -> Runs:
    if score in (optimizer, *seeds):
        raise SteepestError(f"{score} names the optimizer or the seed, so it cannot be the score.")
    states = [name for name in _with_role(sheet, "state") if name not in (optimizer, score)][:1]
    sheet, notes = _only_runs(sheet, optimizer, score, is_tracked=bool(states))
    others = [name for name in sheet.columns if name not in (optimizer, score, *seeds, *states)]
    given = None if named.settings is None else [find(name, others) for name in named.settings]
    possible = [name for name in others if role(name) in _MAY_BE_SETTINGS] if given is None else given
    comma = has_decimal_commas(sheet, [score])
    if comma is None:
        comma = has_decimal_commas(sheet, filter(headings.is_rate, possible))
    scores = read_scores(sheet, score, comma)
    # A column that differs in most rows and is named like a measurement is one, and is slow to read.
    possible = [name for name in possible if given or role(name) != "unsure" or _recurs(sheet.columns[name])]
    values = {name: read_values(sheet.columns[name], comma) for name in possible}

    spellings: dict[str, str] = {}
    names = [spellings.setdefault(spelling(cell), cell) for cell in sheet.columns[optimizer]]
    seed_values = read_seeds(sheet, seeds)
    settings, passed_over = find_settings(sheet, values, names, seed_values) if given is None else (given, [])
    chosen = list(zip(*(values[name] for name in settings), strict=True)) or [()] * len(names)
    counters = [name for name in _with_role(sheet, "step") if name in others and name not in settings]
    steps = read_values(sheet.columns[counters[0]], comma) if counters else [0] * len(names)
    endings = _endings(sheet, states, score, scores)
    rows = [
        Row(name, setting, seed, ending, value if ending == "finished" else None, _step(step), index)
        for index, (name, setting, seed, ending, value, step) in enumerate(
            zip(names, chosen, seed_values, endings, scores, steps, strict=True)
        )
    ]
    for name in filter(headings.is_rate, settings):
        _check_rates(sheet, name, values[name], rows, is_tracked=bool(states))
    if counters and not states:
        _refuse_curves(sheet, counters[0], rows)
    if settings or passed_over:
        ignored = f" Not taken as settings, though they vary: {_some(passed_over)}." if passed_over else ""
        hint = " Name others with --setting." if given is None else ""
        notes.append(f"Taken as settings: {_some(settings) or 'none'}.{ignored}{hint}")
    if not any(seed is not None for seed in seed_values):
        notes.append("No seeds are given, so each run is taken to have its own. If a column has them, use --seed.")
    return Runs(sheet, score, bare(score), rows, _short_names(settings), notes)


def _only_runs(sheet: Sheet, optimizer: str, score: str, is_tracked: bool) -> tuple[Sheet, list[str]]:
    """Without remarks, a tracker's runs of other kinds, and second copies of a run."""
    is_identified, seen = bool(_with_role(sheet, "identity")), set()
    kept, nameless, copies = [], 0, 0
    rows = zip(sheet.columns[optimizer], sheet.columns[score], zip(*sheet.columns.values(), strict=True), strict=True)
    for index, (name, cell, row) in enumerate(rows):
        if is_blank(name):
            if not is_blank(cell) and not is_tracked:
                raise sheet.error(index, f"has the score {cell!r} but no optimizer. Fill it in, or delete the row.")
            nameless += is_tracked
        elif is_identified and row in seen:
            copies += 1
        elif cell or sum(map(bool, row)) > 1 or len(row) == 2:
            kept.append(index)
            seen.add(row)
    if not kept:
        raise SteepestError(f"There are no runs in {sheet.name}.")
    counts = {"Rows that name no optimizer": nameless, "Copies of an earlier row": copies}
    return sheet.only(kept), [f"{what} are left out: {count:,}." for what, count in counts.items() if count]


def _endings(sheet: Sheet, states: list[str], score: str, scores: Sequence[float | Ending]) -> list[Ending]:
    """A score counts only if its run finished: a tracker keeps the last value of one that did not."""
    cells = sheet.columns[states[0]] if states else [""] * len(scores)
    meanings = {cell: ending_of(cell) for cell in set(cells)}
    endings: list[Ending] = []
    for row, (cell, value) in enumerate(zip(cells, scores, strict=True)):
        if (state := meanings[cell]) is None:
            words = "finished, diverged, failed, pruned or running"
            raise sheet.error(row, f"has {cell!r} for {states[0]}. Write {words}, or rename the column.")
        if value == "diverged" or state in ("finished", "blank"):  # a script may well exit on a NaN
            state = "finished" if isinstance(value, float) else value
        endings.append(state)
    return endings


def spelling(optimizer: str) -> str:
    """The same for "SGD momentum" and "sgd_momentum"."""
    return re.sub(r"[\s_-]+", " ", optimizer.casefold()).rstrip(".")


def _check_rates(sheet: Sheet, name: str, rates: Sequence[Any], rows: list[Row], is_tracked: bool) -> None:
    """A slip would take a run away from its replicates, and merged cells would join runs of different rates."""
    numeric = {row.optimizer for row in rows if isinstance(rates[row.index], int | float)}
    for row in rows:
        rate = rates[row.index]
        is_slip = not is_tracked if rate is None else isinstance(rate, str) and not re.fullmatch(r"\w+|[\[({].*", rate)
        if is_slip and row.optimizer in numeric and row.score is not None:
            cell = sheet.columns[name][row.index]
            raise sheet.error(row.index, f'has {cell!r} for {name}. Write a number, or a word such as "default".')


def _refuse_curves(sheet: Sheet, name: str, rows: list[Row]) -> None:
    """With no seeds to group them by, the points of a learning curve would pass for independent runs."""
    latest: dict[Any, float] = {}
    later, followers = [], 0
    for row in (row for row in rows if row.seed is None):
        if (key := (row.optimizer, row.settings)) in latest:
            followers += 1
            later += [row.index] * (row.step > latest[key])
        latest[key] = row.step
    if len(later) > max(followers * 0.65, 2):
        raise sheet.error(
            later[0],
            f"has {sheet.columns[name][later[0]]!r} for {name}, as if it went on from an earlier row. Name the column "
            f"that tells runs apart with --seed, or delete {name} if each row is a run of its own.",
        )


def _recurs(cells: Sequence[str]) -> bool:
    return 2 * len(set(cells)) <= len(cells)


def _step(value: Any) -> float:
    return value if isinstance(value, int | float) else 0


def _optimizer_column(sheet: Sheet) -> str | None:
    def holds_names(name: str) -> bool:  # "New optimizer" may head a column of scores
        cells = (cell for cell in sheet.columns[name] if ending_of(cell) is None)
        return any(number(cell, True) is None and number(cell, False) is None for cell in cells)

    found = list(filter(holds_names, _with_role(sheet, "optimizer")))
    found = [name for name in found if words(bare(name)).startswith("opt")] or found
    found = found or [name for name in sheet.columns if words(bare(name)) in _OPTIMIZER_STAND_INS]
    varying = [name for name in found if len(set(sheet.columns[name])) > 1]
    together = len(set(zip(*(sheet.columns[name] for name in varying), strict=True)))
    if any(len(set(sheet.columns[name])) < together for name in varying):
        raise SteepestError(f"The optimizer could be in {' or '.join(varying)}. Name one with --optimizer.")
    return next(iter(varying or found), None)


def _where(sheet: Sheet, name: str, wanted: str) -> Sheet:
    *values, value = read_values([*sheet.columns[name], wanted.strip()], None)
    if not (rows := [row for row, each in enumerate(values) if each == value]):
        raise SteepestError(f"No run has {wanted!r} for {name}. There are: {_some(sorted(set(sheet.columns[name])))}.")
    return sheet.only(rows)


def _with_role(sheet: Sheet, wanted: str) -> list[str]:
    return [name for name in sheet.columns if role(name) == wanted]


def _short_names(settings: list[str]) -> list[str]:
    """Without prefixes, and with the rate as "lr", unless two would then be the same."""
    short = ["lr" if headings.is_rate(name) else bare(name) for name in settings]
    return [each if short.count(each) == 1 else name for name, each in zip(settings, short, strict=True)]


def _has(sheet: Sheet) -> str:
    return f"The columns of {sheet.name} are: {_some(list(sheet.columns), 40)}."


def _some(names: Sequence[str], most: int = 12) -> str:
    return ", ".join(names[:most]) + (", ..." if len(names) > most else "")
