"""Reduces a log to each run's end, and finds the runs that ended before the others."""

import re
from collections.abc import Iterable

import pandas as pd

from steepest.errors import SteepestError
from steepest.imported.meanings import Role, having, value_of, values_of, words

_FULL_LENGTH = 0.99  # Counts of steps differ a little between runs that are alike.
_SETS_LENGTH = r"(.* )?(batch ?size|bs|epochs|steps|iters)"  # These vary with the length, but follow no schedule.


def reduce_to_ends(
    runs: pd.DataFrame, settings: pd.DataFrame, table: pd.DataFrame, roles: dict[str, Role], notes: list[str]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Keep each run's last row of `runs` and `settings`, which were read from `table`, and mark the short runs."""
    lengths = values_of(table, having(roles, "length")).apply(pd.to_numeric, errors="coerce")
    if not (lengths.nunique() > 1).any():
        return runs, settings
    steps, has_seeds = lengths[lengths.nunique().idxmax()].fillna(-1), runs["seed"].notna().all()

    def group_by(names: Iterable[str]) -> pd.Series:
        """Number the groups of rows that agree in the optimizer, the seed, the run's name, and these settings."""
        keys = [runs["optimizer"], runs["seed"], *(table[name] for name in having(roles, "run"))]
        return steps.groupby([*keys, *(settings[name] for name in names)], dropna=False, sort=False).ngroup()

    def first_step(names: Iterable[str]) -> pd.Series:
        return steps.groupby(group_by(names)).transform("min")

    # Curves begin at the same two steps, or have many steps. In a table of runs, lengths differ by chance, if at all.
    steady = [name for name in settings.columns if re.fullmatch(_SETS_LENGTH, words(name))]
    logged = steps.groupby(group_by(steady)).apply(lambda group: tuple(sorted(set(group))))
    begin_alike = logged.map(lambda curve: curve[:2]).duplicated(keep=False) & (logged.map(len) > 1)
    is_log = (begin_alike | logged.map(lambda curve: len(curve) >= 10 and curve[0] <= curve[-1] / 10)).mean() > 0.5
    if is_log or has_seeds:
        others = list(settings.columns.drop(steady)) if is_log else []
        changing = [name for name in others if (first_step([*steady, name]) > first_step(steady)).any()]
        curves, is_scored = group_by(settings.columns.drop(changing)), runs["is_scored"]
        is_repeated = steps[is_scored].groupby([curves[is_scored], steps[is_scored]]).size() > 1
        # A run that was resumed may log a step twice, but so may two runs that nothing tells apart.
        if is_repeated.any() and (changing or not (has_seeds or having(roles, "run"))):
            raise SteepestError(
                "Cannot tell which rows belong to one run. Add a column called run to number the runs, and give each "
                f"run one score for each {steps.name}."
            )
        # A setting that changes follows a schedule, and counts at its peak. An unknown column that does is measured.
        settings = settings.drop(columns=[name for name in changing if roles[name] == "unknown"])
        for name in settings.columns.intersection(changing):
            peaks = pd.to_numeric(settings[name], errors="coerce").groupby(curves).transform("max")
            settings[name] = pd.Series([value_of(str(peak)) for peak in peaks], peaks.index, dtype=object)
        # An empty score is a run's end only at a step where others have a score, as pandas saves a NaN as nothing.
        progress = steps.groupby([steps.isin(steps[is_scored]), steps, is_scored]).ngroup()
        if not (is_end := progress == progress.groupby(curves).transform("max")).all():
            notes.append(f"The table is a log. Each run counts at its last {steps.name}, with its peak learning rate.")
            runs, settings, lengths = runs[is_end], settings[is_end], lengths[is_end]

    is_finished = runs["state"] == "finished"
    is_short = (lengths < _FULL_LENGTH * lengths[is_finished].max()).any(axis=1) & is_finished & ~runs["has_state"]
    return runs.assign(state=runs["state"].mask(is_short, "short")), settings
