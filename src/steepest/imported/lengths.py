"""Reduces a log to each run's end, and finds the runs that ended before the others."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any, NamedTuple

from steepest.imported.cells import Ending

FULL_LENGTH = 0.99  # Counts of steps differ a little between runs that are alike.


class Row(NamedTuple):
    """One run, or in a log one point of a run."""

    optimizer: str
    settings: tuple[Any, ...]
    seed: Any  # None if it is not known
    ending: Ending
    score: float | None
    position: int  # in the table
    run_id: tuple[str, ...] = ()
    length: tuple[float, ...] = ()  # how far it has come, by each column that counts epochs or steps; -1 if not known
    is_declared: bool = False  # whether a column of states gives its ending


def group(rows: Iterable[Row], key: Callable[[Row], Hashable]) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return list(groups.values())


def changing_settings(rows: list[Row]) -> set[int] | None:
    """The places of the settings that change in the course of a run, as a schedule's do. None if this is no log."""
    groups = group(rows, _identity)
    alike = [each for each in groups if len({row.length for row in each}) > 1]
    starts = [min(row.length for row in each) for each in alike]
    # Most curves of a log begin together. In a table of runs, those that stopped early have lengths of their own.
    if 2 * max(Counter(starts).values(), default=0) <= len(groups):
        return None
    if any({"finished", "unfinished"} <= {row.ending for row in each} for each in alike):
        return None  # Their states tell them apart.
    changing = set()
    for each, start in zip(alike, starts, strict=True):
        for place in range(len(each[0].settings)):
            at_start = {row.settings[place] for row in each if row.length == start}
            if any(row.settings[place] not in at_start for row in each):
                changing.add(place)
    return changing


def ends_of_curves(rows: list[Row], changing: Collection[int]) -> list[Row] | None:
    """Each run's last score, with the peak of each setting that changes. None if the runs cannot be told apart."""

    def curve_of(row: Row) -> Hashable:
        return _identity(row), *(value for place, value in enumerate(row.settings) if place not in changing)

    horizon = max((row.length for row in rows if row.ending != "blank"), default=())
    ends = []
    for curve in group(rows, curve_of):
        curve.sort(key=lambda row: (row.length, row.ending != "blank"))
        scored = [row for row in curve if row.ending != "blank"]
        is_one_run = not changing and (curve[0].seed is not None or curve[0].run_id)  # It may have been resumed.
        if len({row.length for row in scored}) < len(scored) and not is_one_run:
            return None
        # A run that went on to the end with empty scores has not stopped early: pandas saves a NaN as nothing.
        end = scored[-1] if scored and not scored[-1].length < horizon <= curve[-1].length else curve[-1]
        columns = zip(*(row.settings for row in curve), strict=True)
        peaks = tuple(max((v for v in each if isinstance(v, int | float)), default=each[0]) for each in columns)
        last_rows = [row for row in scored if row.length == end.length] or [end]
        ends += [row._replace(settings=peaks) for row in last_rows]
    return ends


def mark_short_runs(rows: list[Row]) -> list[Row]:
    """Mark the runs that are shorter than the longest, unless a state says that they finished."""
    lengths = (row.length for row in rows if row.ending == "finished")
    enough = [FULL_LENGTH * max(column) for column in zip(*lengths, strict=True)]

    def is_short(row: Row) -> bool:
        return any(0 <= length < least for length, least in zip(row.length, enough, strict=True))

    return [
        row._replace(ending="short") if row.ending == "finished" and not row.is_declared and is_short(row) else row
        for row in rows
    ]


def _identity(row: Row) -> Hashable:
    return row.optimizer, row.seed, row.run_id
