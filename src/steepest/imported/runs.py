"""Finds the runs in a table. Where a column or a row has two meanings, this asks which one holds."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from steepest.errors import SteepestError, unknown
from steepest.imported import wide
from steepest.imported.cells import Ending, ending_of, has_decimal_commas, is_word, read_scores, read_values
from steepest.imported.headings import Role, bare, find, is_learning_rate, matching, role, roles, words
from steepest.imported.lengths import Row, changing_settings, ends_of_curves, group, mark_short_runs
from steepest.imported.table import TextTable

_STATISTIC = re.compile(
    r"(grand |sub ?)?total|totals|sum|mean|average|avg|median|(std?|standard) ?(dev\w*|err\w*)?|sd|sem?"
)
_SETS_LENGTH = re.compile(r"(.* )?(batch ?size|bs|epochs|steps|iters)")


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class Runs:
    """What a table holds, and how it was read."""

    table: TextTable
    score: str  # the heading of the scores
    metric: str
    rows: list[Row]
    settings: list[str]  # the names of the values in each row's `settings`
    lengths: list[str]  # the headings of the values in each row's `length`
    notes: list[str]
    has_nans: bool = False  # whether an empty score is a frame's NaN, which has diverged unless the user says not


def read_runs(table: TextTable, named: Columns) -> Runs:
    for name, wanted in named.where.items():
        table = _select(table, find(name, table.headings), str(wanted))
    optimizer = find(named.optimizer, table.headings) if named.optimizer else _find_optimizer(table)
    seeds = [name for name in table.headings if role(name) == "seed"]
    seed = find(named.seed, table.headings) if named.seed else _find(table, seeds, "seed")
    table, notes = _drop_other_rows(table, optimizer, seed)

    if named.score and matching(named.score, table.headings):
        if optimizer is None:
            raise SteepestError(f"Found no column that holds the optimizers. Name it with --optimizer. {_has(table)}")
        runs = _read_rows(table, named, optimizer, find(named.score, table.headings), seed, notes)
        return replace(runs, has_nans=table.is_frame)
    stacked = wide.stack_seeds(table) if optimizer else wide.stack_optimizers(table, named.settings, seed)
    if stacked is None and optimizer and named.score:
        raise unknown("column", named.score, table.headings)
    if stacked is None:
        raise SteepestError(
            "A table needs a row for each run, with its columns named by --score and --optimizer; or a column for each "
            f'optimizer; or a column for each seed, with headings like "seed 1". {_has(table)}'
        )
    runs = _read_rows(
        stacked, named, optimizer or "optimizer", wide.SCORE, "seed" if optimizer else seed or "seed", notes
    )
    # A frame also pads lists of different lengths with NaN, at their ends.
    is_padded = "" in (table.frame.iloc[:, -1] if optimizer else table.frame.iloc[-1]).tolist()
    return replace(runs, metric=named.score or "score", has_nans=table.is_frame and not is_padded)


def _read_rows(
    table: TextTable, named: Columns, optimizer: str, score: str, seed: str | None, notes: list[str]
) -> Runs:
    """Read a table that has a row for each run, or for each step of each run."""
    if score in (optimizer, seed):
        raise SteepestError(f"{score} names the optimizer or the seed, so it cannot be the score.")
    kinds = {name: kind for name, kind in roles(table.headings).items() if name not in (optimizer, score, seed)}
    given = [find(name, kinds) for name in named.settings or ()]
    kinds.update(dict.fromkeys(given, "setting"))

    def having(*wanted: Role) -> list[str]:
        return [name for name, kind in kinds.items() if kind in wanted]

    # Each column is read by itself.
    if kinds.get("loss") == "measure" and all(map(is_word, table["loss"])):
        kinds["loss"] = "setting"  # It names the loss function.
    possible = given if named.settings is not None else having("setting", "problem", "unknown")
    comma = has_decimal_commas(table, [score, *filter(is_learning_rate, possible)])
    values = {name: read_values(table[name], comma) for name in (*possible, *having("length"))}
    settings = [name for name in possible if name in given or is_learning_rate(name) or len(set(values[name])) > 1]
    lengths = [name for name in having("length") if len(set(values[name])) > 1]
    names = _read_names(table[optimizer])
    seeds = _read_seeds(table, seed, bool(named.seed)) if seed and seed in table.headings else [None] * len(names)
    endings = _read_endings(table, having("state")[:1], read_scores(table, score, comma))
    ids = [table[name] for name in having("run")]
    rows = [
        Row(
            names[position],
            tuple(values[name][position] for name in settings),
            seeds[position],
            ending,
            value,
            position,
            tuple(column[position] for column in ids),
            tuple(v if isinstance(v := values[name][position], int | float) else -1 for name in lengths),
            is_declared,
        )
        for position, (ending, value, is_declared) in enumerate(endings)
    ]
    runs = Runs(table, score, bare(score), rows, settings, lengths, notes)

    # Then a log is reduced to its runs, whose settings and lengths are held against each other.
    runs = _reduce_log(runs, kinds, is_given=named.settings is not None)
    _check_settings(runs, kinds, is_tracked=bool(having("state")))
    if runs.settings and named.settings is None:
        notes.append(f"Taken as settings: {_some(runs.settings)}. To choose others, use --setting.")
    if set(seeds) == {None}:
        notes.append("No seeds are given, so each run is taken to have its own. If a column has them, use --seed.")
    return replace(runs, rows=mark_short_runs(runs.rows), settings=_short_names(runs.settings))


def _reduce_log(runs: Runs, kinds: Mapping[str, Role], is_given: bool) -> Runs:
    if (changing := changing_settings(runs.rows)) is None:
        return runs
    # A batch size or a number of epochs makes the lengths differ, and so looks like a schedule in a table of runs.
    changing -= {place for place, name in enumerate(runs.settings) if _SETS_LENGTH.fullmatch(words(bare(name)))}
    if (ends := ends_of_curves(runs.rows, changing)) is None:
        if changing and not is_given:
            name = runs.settings[min(changing)]
            raise SteepestError(
                f"In {runs.table.name}, {name} differs from one {runs.lengths[0]} to another. If each row is a run, "
                "name each setting with --setting. If the rows are a log, add a column called run to number them."
            )
        return runs
    if len(ends) == len(runs.rows):
        return runs
    # A column of an unknown kind that changes in the course of a run is a measurement.
    kept = [place for place, name in enumerate(runs.settings) if place not in changing or kinds[name] != "unknown"]
    peaks = [runs.settings[place] for place in kept if place in changing]
    runs.notes.append(f"The table is read as a log of {len(ends):,} runs, each judged at its last {runs.lengths[0]}.")
    if peaks:
        runs.notes.append(f"Settings that change during a run are given at their peak: {_some(peaks)}.")
    rows = [row._replace(settings=tuple(row.settings[place] for place in kept)) for row in ends]
    return replace(runs, rows=rows, settings=[runs.settings[place] for place in kept])


def _check_settings(runs: Runs, kinds: Mapping[str, Role], is_tracked: bool) -> None:
    table, rows = runs.table, runs.rows
    known = [place for place, name in enumerate(runs.settings) if kinds[name] == "setting"]

    def count_groups(places: list[int]) -> int:
        return len(group(rows, lambda row: (row.optimizer, *(row.settings[place] for place in places))))

    unclear = []
    for place, name in enumerate(runs.settings):
        if kinds[name] == "problem" and len(problems := sorted(set(table[name]) - {""})) > 1:
            raise SteepestError(
                f"The runs in {table.name} differ in their {name}: {_some(problems)}. Judge one at a time with "
                f'--where "{name}={problems[0]}", or name it with --setting if the best of them should count.'
            )
        # An unknown column is a setting if its values come again. If not, a search looks just like a measurement.
        if kinds[name] == "unknown" and count_groups([*known, place]) > max(count_groups(known), len(rows) / 2):
            unclear.append(name)
        if is_learning_rate(name):
            _check_learning_rates(runs, place, is_tracked)
    if unclear:
        others = [f'--setting "{name}"' for name in runs.settings if name not in unclear]
        with_first = " ".join([*others, f'--setting "{unclear[0]}"'])
        raise SteepestError(
            f"In {table.name}, these differ between runs, and may be settings or measurements: {_some(unclear)}. "
            f"If they were measured, pass {' '.join(others) or '--setting none'}. If not, add each, as in {with_first}."
        )


def _check_learning_rates(runs: Runs, place: int, is_tracked: bool) -> None:
    """A slip would take a run away from its replicates, and merged cells would join runs of different rates."""
    numeric = {row.optimizer for row in runs.rows if isinstance(row.settings[place], int | float)}
    for row in runs.rows:
        rate = row.settings[place]
        is_slip = not is_tracked if rate is None else isinstance(rate, str) and not re.fullmatch(r"\w+|[\[({].*", rate)
        if is_slip and row.optimizer in numeric and row.ending == "finished":
            raise runs.table.error(row.position, runs.settings[place], '. Write a number, or a word such as "default".')


def _drop_other_rows(table: TextTable, optimizer: str | None, seed: str | None) -> tuple[TextTable, list[str]]:
    """Leave out rows that are labelled as statistics, remarks, a tracker's runs of other kinds, and copies of a row."""
    frame, kinds = table.frame, set(map(role, table.headings))
    label = optimizer or table.headings[0]
    is_nameless = frame[label].map(lambda cell: optimizer is not None and ending_of(cell) == "blank")
    is_one_cell = (frame != "").sum(axis=1) == 1
    first = frame.iloc[:, 0].where(is_nameless | is_one_cell, "")  # It may label such a row.
    labels = frame[[label, seed or label]].assign(**{"": first})
    statistics = {cell for cell in set(labels.to_numpy().flat) if _STATISTIC.fullmatch(words(cell))}
    is_statistic = labels.isin(statistics).any(axis=1)
    is_remark = first.map(is_word) & is_one_cell & (frame.shape[1] > 2 or not optimizer)
    is_nameless &= ~is_statistic & ~is_remark
    if is_nameless.any() and not {"state", "run"} & kinds:
        raise table.error(int(is_nameless.argmax()), label, ". Fill in the optimizer, or delete the row.")
    left_out = {
        "Rows of means or totals": is_statistic,
        "Rows that name no optimizer": is_nameless,
        "Copies of an earlier row": frame.duplicated() & ("run" in kinds),
    }
    notes = [f"{what} are left out: {rows.sum():,}." for what, rows in left_out.items() if rows.any()]
    return table.only(not any(reasons) for reasons in zip(is_remark, *left_out.values(), strict=True)), notes


def _read_endings(
    table: TextTable, states: list[str], scores: Sequence[float | Ending]
) -> list[tuple[Ending, float | None, bool]]:
    """Each row's ending, its score, and whether a state gave the ending. A tracker keeps a score of any run."""
    endings: list[tuple[Ending, float | None, bool]] = []
    for position, (cell, score) in enumerate(
        zip(table[states[0]] if states else [""] * len(scores), scores, strict=True)
    ):
        if (state := ending_of(cell)) is None:
            raise table.error(
                position, states[0], ". Write finished, diverged, failed or running, or rename the column."
            )
        is_declared = state != "blank"
        if score == "diverged" or state in ("finished", "blank"):  # A script may well exit on a NaN.
            state = "finished" if isinstance(score, float) else score
        endings.append((state, score if isinstance(score, float) and state != "diverged" else None, is_declared))
    return endings


def _read_seeds(table: TextTable, heading: str, is_named: bool) -> list[Any]:
    seeds = read_values(table[heading], False)
    worded = [position for position, seed in enumerate(seeds) if isinstance(seed, str)]
    if worded and not is_named and any(isinstance(seed, int) for seed in seeds):
        raise table.error(worded[0], heading, f'. Delete the row if it is no run, or else pass --seed "{heading}".')
    return seeds


def spelling(optimizer: str) -> str:
    """The same for names that differ only in case, spacing or a full stop."""
    return " ".join(unicodedata.normalize("NFKC", optimizer).casefold().split()).rstrip(".")


def _read_names(cells: list[str]) -> list[str]:
    """Give each optimizer the way of typing its name that is commonest."""
    counts = Counter(cells)
    commonest = {spelling(cell): cell for cell in sorted(counts, key=lambda cell: (counts[cell], cell))}
    names = {cell: commonest[spelling(cell)] for cell in counts}
    return [names[cell] for cell in cells]


def _find(table: TextTable, found: list[str], what: str) -> str | None:
    """The one column that tells the rows apart as finely as all that were found do together."""
    varying = [name for name in found if len(set(table[name])) > 1]
    kinds = len(table.frame[varying].drop_duplicates())
    if any(len(set(table[name])) < kinds for name in varying):
        raise SteepestError(f"The {what} could be in {' or '.join(varying)}. Name one with --{what}.")
    return next(iter(varying or sorted(found, key=lambda name: not table[name][0])), None)


def _find_optimizer(table: TextTable) -> str | None:
    # "New optimizer" may head a column of scores.
    found = [name for name in table.headings if role(name) == "optimizer" and any(map(is_word, table[name]))]
    found = [name for name in found if words(bare(name)).startswith("opt")] or found
    others = [name for name in table.headings if words(bare(name)) in ("method", "algorithm", "algo", "solver")]
    return _find(table, found or others, "optimizer")


def _select(table: TextTable, name: str, wanted: str) -> TextTable:
    *values, value = read_values([*table[name], wanted.strip()])
    if value not in values:
        raise SteepestError(f"No run has {wanted!r} for {name}. There are: {_some(sorted(set(table[name])))}.")
    return table.only(each == value for each in values)


def _short_names(settings: list[str]) -> list[str]:
    """Without prefixes, and with the learning rate as "lr", unless two would then be the same."""
    short = ["lr" if is_learning_rate(name) else bare(name) for name in settings]
    return [each if short.count(each) == 1 else name for name, each in zip(settings, short, strict=True)]


def _has(table: TextTable) -> str:
    return f"The columns of {table.name} are: {_some(table.headings, 40)}."


def _some(names: Sequence[str], most: int = 12) -> str:
    return ", ".join([*names[:most], "..."] if len(names) > most else names)
