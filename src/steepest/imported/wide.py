"""Tables with a column for each optimizer, or for each seed, turned into a row for each run."""

import re
from collections.abc import Sequence
from statistics import fmean

from steepest.errors import SteepestError
from steepest.imported.cells import ending_of, is_blank, read_seeds, read_values
from steepest.imported.headings import Role, find, is_rate, role, words
from steepest.imported.sheet import Sheet

_NUMBERED_RUN = re.compile(r"(?:(?:seed|run|rep|repeat|trial|fold) ?)?(\d+)")
_ALSO_OPTIMIZERS = ("momentum", "nesterov", "amsgrad", "schedule free")
_PHRASES = re.compile(r"weight decay|batch size|start time|unnamed \d+")


def stack_optimizers(sheet: Sheet, settings: Sequence[str] | None, seeds: list[str]) -> Sheet | None:
    """None if the table does not have a column for each optimizer."""
    given = [find(name, sheet.columns) for name in settings or ()]
    roles = {name: "setting" if name in given else _plain_role(name) for name in sheet.columns if name not in seeds}
    shared = [name for name, kind in roles.items() if kind in ("setting", "problem")]
    names = [name for name, kind in roles.items() if kind in ("unknown", "optimizer") and not _is_label(sheet, name)]
    if len(names) < 2 or {"step", "state"} & set(roles.values()):
        return None
    if twice := [name for name in names if " (column " in name]:
        raise SteepestError(f"Two columns of {sheet.name} have the same name: {twice[0]}. Rename one.")
    rows = range(len(sheet.places))
    if seeds:
        labels = ["" if seed is None else str(seed) for seed in read_seeds(sheet, seeds)]
    else:
        _refuse_means(sheet, names)
        labels = list(map(str, rows)) if _rows_pair(sheet, names) and not shared else [""] * len(rows)
    lengths = {name: _length(sheet.columns[name]) for name in names}
    runs = [(row, name, labels[row], sheet.columns[name][row]) for row in rows for name in names if row < lengths[name]]
    return _stacked(sheet, runs, shared)


def stack_seeds(sheet: Sheet, optimizer: str) -> Sheet | None:
    """None if the table does not have a column for each seed."""
    seeds = {name: match[1] for name in sheet.columns if (match := _NUMBERED_RUN.fullmatch(words(name)))}
    runs = []
    for row, name in enumerate(sheet.columns[optimizer]):
        scores = [sheet.columns[each][row] for each in seeds]
        runs += [(row, name, *run) for run in zip(seeds.values(), scores[: _length(scores)], strict=False)]
    others = [name for name in sheet.columns if name not in (optimizer, *seeds)]
    return _stacked(sheet, runs, others) if len(seeds) > 1 else None


def _plain_role(name: str) -> Role:
    """A heading's role, unless some of it may be an optimizer's name, as in "SGD momentum" or "Adam loss"."""
    is_plain = all(role(word) != "unknown" for word in words(name).split()) and words(name) not in _ALSO_OPTIMIZERS
    return role(name) if is_plain or is_rate(name) or _PHRASES.fullmatch(words(name)) else "unknown"


def _is_label(sheet: Sheet, name: str) -> bool:
    """Whether every cell is a word, as in a column that names the rows."""
    return all(ending_of(cell) is None and re.match(r"[^\W\d]", cell) for cell in sheet.columns[name])


def _refuse_means(sheet: Sheet, names: list[str]) -> None:
    """A row of means with no label would pass for one more seed, and make the others look steadier."""
    columns = [read_values(sheet.columns[name], None) for name in names]
    for row in range(max(len(sheet.places) - 3, 2), len(sheet.places)):
        lengths = [[len(cell) for cell in sheet.columns[name][: row + 1]] for name in names]
        is_apart = sheet.unit == "Line" and sheet.places[row] - sheet.places[row - 1] > 1
        stands_out = is_apart or any(each[-1] > max(each[:-1]) for each in lengths)  # by a gap, or by more digits
        if stands_out and all(
            _ends_in_mean([v for v in each[: row + 1] if isinstance(v, int | float)]) for each in columns
        ):
            raise sheet.error(
                row,
                f"has {sheet.columns[names[0]][row]!r} for {names[0]}, the mean of the rows above, and likewise for "
                "the others. Delete the row, or if it is a run, add a column of seeds.",
            )


def _ends_in_mean(values: list[float]) -> bool:
    return len(values) > 2 and abs(values[-1] - fmean(values[:-1])) < (max(values) - min(values)) / 100


def _length(scores: Sequence[str]) -> int:
    """Blanks at the end only mean fewer runs."""
    return max((place for place, cell in enumerate(scores, start=1) if not is_blank(cell)), default=0)


def _rows_pair(sheet: Sheet, names: list[str]) -> bool:
    """Whether each row can be one seed. Columns of different lengths are only lists, and so are sorted ones."""
    if len({_length(sheet.columns[name]) for name in names}) > 1:
        return False
    columns = [[v for v in read_values(sheet.columns[name], None) if isinstance(v, int | float)] for name in names]
    return sum(column in (sorted(column), sorted(column, reverse=True)) for column in columns) < 2


def _stacked(sheet: Sheet, runs: list[tuple[int, str, str, str]], shared: list[str]) -> Sheet | None:
    if not runs:
        return None
    rows, names, seeds, scores = zip(*runs, strict=True)
    columns: dict[str, Sequence[str]] = {name: [sheet.columns[name][row] for row in rows] for name in shared}
    columns |= {"optimizer": names, "seed": seeds, "score": scores}
    return Sheet(sheet.name, columns, [sheet.places[row] for row in rows], sheet.unit, sheet.delimiter)
