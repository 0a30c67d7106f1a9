"""Finds the runs in a table. Where a column or a row has two meanings, this asks which one holds."""

import re
import unicodedata
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from steepest.analysis.tuning import is_number
from steepest.analysis.words import listing
from steepest.errors import SteepestError
from steepest.imported import logs, wide
from steepest.imported.meanings import (
    Role,
    find_column,
    having,
    is_learning_rate,
    is_word,
    matching,
    roles_of,
    state_of,
    value_of,
    values_of,
    without_prefix,
    words,
)
from steepest.imported.table import refuse, to_number

_STATISTIC = r"(grand |sub ?)?totals?|sum|mean|average|avg|median|(std?|standard) ?(dev\w*|err\w*)?|sd|sem?"
_LR_IN_NAME = r"(?i)(?<![a-z])(?:lr|learning.?rate)[-_=: ]?(\d*\.?\d+(?:e-?\d+)?)"
_BLOWN_UP = 1e300  # Some stores keep an infinity as the largest float.


@dataclass(frozen=True)
class JudgeOptions:
    """The options of `steepest.judge`, which describes them."""

    higher_is_better: bool
    sequential: bool = False
    baseline: str | None = None
    resolution: float | None = None
    negligible: float | None = None
    score: str | None = None
    optimizer: str | None = None
    seed: str | None = None
    settings: Sequence[str] | None = None
    where: Mapping[str, Any] | None = None
    blank: str | None = None
    failed: str | None = None
    shorter: str | None = None


class Row(NamedTuple):
    """One run of a table."""

    optimizer: str
    settings: tuple[tuple[str, Any], ...]  # the items of a dict
    seed: Hashable  # Where no seed is given, a tuple stands for it, which pairs with no other run.
    state: str  # as `state_of` gives it, and also "short" if it made fewer steps than others
    score: float  # NaN if it has none
    number: int = 0  # in the table


def read_runs(table: pd.DataFrame, options: JudgeOptions, has_nans: bool, notes: list[str]) -> tuple[list[Row], str]:
    """Return a table's runs and their metric, and add to the `notes`. If it `has_nans`, an empty score was a NaN."""
    if table.empty:
        raise SteepestError("The table holds no runs.")
    for name, wanted in (options.where or {}).items():
        cells = table[find_column(name, table)]
        table = table[[value_of(cell) == value_of(str(wanted).strip()) for cell in cells]]
        if table.empty:
            raise SteepestError(f"No run has {wanted!r} for {name}. There are: {listing(sorted(set(cells)), 12)}.")
    optimizer = find_column(options.optimizer, table) if options.optimizer else _find_by_role("optimizer", table)
    seed = find_column(options.seed, table) if options.seed else _find_by_role("seed", table)
    table = _drop_other_rows(table, optimizer, seed, notes)

    stacked, metric = None, options.score or "score"
    if not (options.score and matching(options.score, table.columns)):
        stacked = wide.stack_seeds(table) if optimizer else wide.stack_optimizers(table, options.settings, seed)
    if stacked is not None:
        # A frame also has NaN where it pads lists of different lengths, at their ends.
        has_nans &= all(table.iloc[:, -1] if optimizer else table.iloc[-1])
        table, optimizer, seed, score = stacked, optimizer or "optimizer", "seed", wide.SCORE
    elif not (optimizer and options.score):
        raise SteepestError(
            "Name the columns with --score and --optimizer. Or give a column for each optimizer, or one for each seed "
            f'with headings like "seed 1". The columns are: {listing(list(table.columns), 40)}.'
        )
    elif (score := find_column(options.score, table)) in (optimizer, seed):
        raise SteepestError(f"{score} names the optimizer or the seed, so it cannot be the score.")
    else:
        metric = without_prefix(score)

    others = table.drop(columns=[name for name in (optimizer, seed, score) if name])
    given = [find_column(name, others) for name in options.settings or ()]
    roles = roles_of(others)
    roles.update(dict.fromkeys(given, "setting"))
    states = [name for name in having(roles, "state") if name == without_prefix(name)]
    runs = _read_outcomes(table, score, states, "diverged" if has_nans else "blank")
    runs["optimizer"] = _read_names(table[optimizer])
    runs["seed"] = values_of(table, [seed])[seed] if seed else None
    if not options.seed and runs["seed"].map(is_number).any():
        advice = f'. Delete the row if it is no run, or else pass --seed "{seed}".'
        refuse(table, runs["seed"].map(type).isin([str]), advice, seed)
    if runs["seed"].isna().all():
        notes.append("No seeds are given, so each run is taken to have its own. If a column has them, use --seed.")

    for name in having(roles, "problem"):
        # If the user has named the settings, a value that no two optimizers share only labels its run.
        is_label = options.settings is not None and table.groupby(name)[optimizer].nunique().max() == 1
        if len(problems := sorted(map(str, set(map(value_of, table[name])) - {None}))) > 1 and not is_label:
            raise SteepestError(
                f"The runs differ in their {name}: {listing(problems, 12)}. Judge one at a time with --where "
                f'"{name}={problems[0]}", or name it with --setting if the best of them should count.'
            )

    found = having(roles, "setting", "unknown") if options.settings is None else []
    found = [name for name in found if is_learning_rate(name) or len(set(map(value_of, set(table[name])))) > 1]
    runs, settings = logs.reduce_to_ends(runs, values_of(table, given or found), table, roles, notes)
    _check_learning_rates(settings, runs)
    if options.settings is None:
        _check_run_names(table.loc[runs.index, having(roles, "run")], settings, runs)
    if found := [name for name in found if name in settings]:
        _check_found_settings(settings, runs, roles)
        notes.append(f"Taken as settings: {listing(found, 12)}. To choose others, use --setting.")
    return _to_rows(runs, settings), metric


def spelling(optimizer: str) -> str:
    """Return the same text for names that differ only in case, spacing or a full stop."""
    return " ".join(unicodedata.normalize("NFKC", optimizer).casefold().split()).rstrip(".")


def _find_by_role(role: Role, table: pd.DataFrame) -> str | None:
    """Find the column of optimizers or seeds. Several will do if they tell the same rows apart."""
    found = having(roles_of(table), role)
    if role == "optimizer":
        found = [name for name in found if any(map(is_word, table[name]))]  # "New optimizer" may head its scores.
        synonyms = [name for name in table.columns if words(name) in ("method", "algorithm", "algo", "solver")]
        found = [name for name in found if words(name).startswith("opt")] or found or synonyms
    varying = [name for name in found if table[name].nunique() > 1]
    if (table[varying].nunique() < len(table[varying].drop_duplicates())).any():
        raise SteepestError(f"The {role} could be in {' or '.join(varying)}. Name one with --{role}.")
    return next(iter(varying or sorted(found, key=lambda name: not any(table[name]))), None)


def _drop_other_rows(table: pd.DataFrame, optimizer: str | None, seed: str | None, notes: list[str]) -> pd.DataFrame:
    """Leave out remarks, rows that are labelled as statistics, a tracker's runs of other kinds, and copies of a row."""
    roles, first = set(roles_of(table).values()), table.iloc[:, 0]
    is_full = (table.iloc[:, 1:] != "").any(axis=1)
    table = table[is_full | first.isin(first[is_full]) | ~first.map(is_word).astype(bool)]
    is_named = table[optimizer].map(state_of) != "blank" if optimizer else pd.Series(False, table.index)
    labels = [table.iloc[:, 0].mask(is_named, ""), *(table[name] for name in (optimizer, seed) if name)]
    statistics = {cell for column in labels for cell in set(column) if re.fullmatch(_STATISTIC, words(cell))}
    is_statistic = pd.concat(labels, axis=1).isin(statistics).any(axis=1)
    is_nameless = ~is_named & ~is_statistic & bool(optimizer)
    if not roles & {"state", "run"}:
        refuse(table, is_nameless, "names no optimizer. Fill it in, or delete the row.")
    is_copy = table.duplicated() & ("run" in roles)
    if (is_statistic | is_nameless).all():
        raise SteepestError("No row of the table is a run of an optimizer.")
    left_out = {"hold means or totals": is_statistic, "name no optimizer": is_nameless, "are copies": is_copy}
    notes += [f"Rows that {what} are left out: {rows.sum():,}." for what, rows in left_out.items() if rows.any()]
    return table[~(is_statistic | is_nameless | is_copy)]


def _read_names(cells: pd.Series) -> pd.Series:
    """Give each optimizer the way of typing its name that is commonest."""
    names = cells.value_counts().sort_index().sort_values(kind="stable").index
    commonest = {spelling(name): name for name in names}
    return cells.map({name: commonest[spelling(name)] for name in names})


def _read_outcomes(table: pd.DataFrame, score: str, states: list[str], empty: str) -> pd.DataFrame:
    """Read each row's score and state. `empty` is the state of a run that has neither."""
    numbers, said = table[score].map(to_number).astype(float), table[score].map(state_of)
    is_unread = numbers.isna() & (said.isna() | (said == "finished"))
    refuse(table, is_unread, ". Write one number, such as 1234.5, or nan if the run diverged.", score)
    is_finite = numbers.abs() < _BLOWN_UP
    if (is_percentage := table[score].str.endswith("%")).any():
        refuse(table, is_finite & ~is_percentage, ", where others have a percentage. Give all a %, or none.", score)
    by_score = said.fillna("diverged").mask(is_finite, "finished")
    by_state = table[states[0]].map(state_of) if states else pd.Series("blank", table.index)
    for name in states[:1]:
        refuse(table, by_state.isna(), ". Write finished, diverged, failed or running, or rename the column.", name)
    # A tracker keeps a score of any run, and a script may well exit on a NaN.
    state = by_score.where(by_state.isin(["finished", "blank"]) | (by_score == "diverged"), by_state)
    columns = {"score": numbers.where(is_finite & (state != "diverged")), "state": state.replace("blank", empty)}
    return pd.DataFrame(columns).assign(is_scored=by_score != "blank", has_state=by_state != "blank")


def _check_learning_rates(settings: pd.DataFrame, runs: pd.DataFrame) -> None:
    """Refuse a mistyped or empty learning rate, which would part a run from its replicates."""
    for name in filter(is_learning_rate, settings.columns):
        values = settings[name]
        is_text = values.map(lambda value: bool(re.match(r"\w+$|[\[({]", str(value or ""))))
        has_number = values.map(is_number)
        is_slip = ~(has_number | is_text | (values.isna() & runs["has_state"]))
        is_slip &= runs["state"].isin(["finished", "diverged"]) & has_number.groupby(runs["optimizer"]).transform("any")
        refuse(settings, is_slip, f'has no number for {name}. Write one, or a word such as "default".')


def _check_run_names(names: pd.DataFrame, settings: pd.DataFrame, runs: pd.DataFrame) -> None:
    """Ask about runs that would count as replicates, although their names hold different learning rates."""
    alike = [runs["optimizer"], *(settings[name] for name in settings.columns)]
    for heading in names.columns:
        rates = names[heading].str.extract(_LR_IN_NAME, expand=False).astype(float)
        if (differs := rates.groupby(alike, dropna=False, sort=False).transform("nunique") > 1).any():
            raise SteepestError(
                f"These runs agree in every setting, but their names hold different learning rates: "
                f"{listing(sorted(set(names[heading][differs])), 4)}. Add a column called lr. If they are replicates, "
                "name the settings with --setting, or pass --setting none."
            )


def _check_found_settings(settings: pd.DataFrame, runs: pd.DataFrame, roles: dict[str, Role]) -> None:
    """Ask about columns that may have been measured. Taken as settings, they would hide the runs that went badly."""
    columns = list(settings.columns)
    known, unknown = ([name for name in columns if roles[name] == role] for role in ("setting", "unknown"))

    def count_groups(names: list[str], *further: pd.Series) -> int:
        return len(set(zip(runs["optimizer"], *(settings[name] for name in names), *further, strict=True)))

    # An unknown column is a setting if its values come again. If not, a search looks just like a measurement.
    most = max(count_groups(known), len(runs) / 2)
    unclear = {name for name in unknown if count_groups([*known, name]) > most}
    # A sweep runs a seed again with other settings, while a measurement only parts one setting's seeds from each other.
    # Without seeds, an unknown column is in doubt if it only parts the runs that finished from those that did not.
    has_seeds = runs["seed"].dropna().duplicated().any()
    label = runs["seed"] if has_seeds else runs["state"]
    for names in [*([name] for name in (columns if has_seeds else unknown)), unknown]:
        rest = [name for name in columns if name not in names]
        if count_groups(rest, label) == count_groups(columns, label):
            unclear |= {name for name in names if count_groups([*rest, name]) > count_groups(rest)}
    if unclear:
        others = " ".join(f'--setting "{name}"' for name in columns if name not in unclear)
        raise SteepestError(
            f"These columns differ between runs, and may be settings or measurements: {listing(sorted(unclear), 12)}. "
            f"If they were measured, pass {others or '--setting none'}. If not, name every setting with --setting."
        )


def _to_rows(runs: pd.DataFrame, settings: pd.DataFrame) -> list[Row]:
    short = ["lr" if is_learning_rate(name) else without_prefix(name) for name in settings.columns]
    names = short if len(set(short)) == len(short) else list(settings.columns)
    items = [tuple(item for item in zip(names, row, strict=True) if item[1] is not None) for row in settings.to_numpy()]
    runs = runs.assign(settings=pd.Series(items, runs.index), number=runs.index)
    # Without seeds, a score that never changes comes from a script that fixes its own seed, and so is one run.
    varies = runs.groupby(["optimizer", "settings"], sort=False)["score"].transform("nunique", dropna=False) > 1
    rows = map(Row._make, runs[list(Row._fields)].itertuples(index=False))
    return [
        row._replace(seed=(row.optimizer, row.settings, row.number if is_own else 0)) if row.seed is None else row
        for row, is_own in zip(rows, varies, strict=True)
    ]
