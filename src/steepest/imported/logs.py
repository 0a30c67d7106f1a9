"""Reduces a log to each run's end, and finds the runs that ended before the others."""

import re
from collections.abc import Iterable

import pandas as pd

from steepest.errors import SteepestError
from steepest.imported.meanings import Role, having, value_of, values_of, words

_FULL_LENGTH = 0.99  # Counts of steps differ a little between runs that are alike.
_SETS_LENGTH = r"(.* )?(batch ?size|bs|epochs|steps|iters)"  # These vary with the length, but follow no schedule.
_CLOCK = r"(.* )?(time|runtime|timestamp|seconds|elapsed)( s)?"


def reduce_to_ends(
    runs: pd.DataFrame, settings: pd.DataFrame, table: pd.DataFrame, roles: dict[str, Role], notes: list[str]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Keep each run's last row of `runs` and `settings`, which were read from `table`, and mark the short runs."""
    lengths = values_of(table, having(roles, "length")).apply(pd.to_numeric, errors="coerce")
    has_seeds = runs["seed"].notna().all()

    def group_by(names: Iterable[str]) -> pd.Series:
        """Number the groups of rows that agree in the optimizer, the seed, the run's name, and these settings."""
        keys = [runs["optimizer"], runs["seed"], *(table[name] for name in having(roles, "run"))]
        return runs.groupby([*keys, *(settings[name] for name in names)], dropna=False, sort=False).ngroup()

    def first_step(names: Iterable[str]) -> pd.Series:
        return steps.groupby(group_by(names)).transform("min")

    if not (lengths.nunique() > 1).any():
        clocks = [name for name in table.columns.difference(settings.columns) if re.fullmatch(_CLOCK, words(name))]
        if clocks and (has_seeds or having(roles, "run")) and group_by(settings.columns).value_counts().median() > 2:
            raise SteepestError(
                f"Rows share a seed or a run's name, and may be the points of a curve over {clocks[0]}. If so, add a "
                "column called step that counts them. If each row is a whole run, give each a name of its own."
            )
        return runs, settings

    steps = lengths[lengths.nunique().idxmax()].fillna(-1)
    steady = [name for name in settings.columns if re.fullmatch(_SETS_LENGTH, words(name))]
    logged = steps.groupby(group_by(steady)).apply(lambda group: tuple(sorted(set(group))))
    # Curves begin at the same two steps, or look like one alone. In a table of runs, lengths differ only by chance.
    begin_alike = logged.map(lambda curve: curve[:2]).duplicated(keep=False) & (logged.map(len) > 1)
    is_log = (begin_alike | logged.map(_is_curve)).mean() > 0.5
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
            values = pd.to_numeric(settings[name], errors="coerce")
            peaks = values.groupby(curves).transform("max")
            # A run that ended in its warm-up has the peak of the runs that had the same value at that step.
            ended_at_peak = (values == peaks) & (steps == steps.groupby(curves).transform("max"))
            shared = peaks.groupby([runs["optimizer"], steps, values]).transform("max")
            peaks = shared.where(ended_at_peak, peaks).groupby(curves).transform("max")
            settings[name] = pd.Series([value_of(str(peak)) for peak in peaks], peaks.index, dtype=object)
        # An empty score is a run's end only at a step where others have a score, as pandas saves a NaN as nothing.
        progress = steps.groupby([steps.isin(steps[is_scored]), steps, is_scored]).ngroup()
        if not (is_end := progress == progress.groupby(curves).transform("max")).all():
            notes.append(f"The table is a log. Each run counts at its last {steps.name}, with its peak learning rate.")
            runs, settings, lengths = runs[is_end], settings[is_end], lengths[is_end]

    # A tracker calls any run finished that exits without an error, even one that was only meant as a test.
    is_finished = runs["state"] == "finished"
    is_short = (lengths < _FULL_LENGTH * lengths[is_finished].max()).any(axis=1) & is_finished
    return runs.assign(state=runs["state"].mask(is_short, "short")), settings


def _is_curve(steps: tuple[float, ...]) -> bool:
    """Tell whether these sorted steps begin near zero, and are evenly spaced at first or many."""
    is_even = len(steps) > 2 and steps[0] <= steps[1] - steps[0] == steps[2] - steps[1]
    return is_even or (len(steps) >= 10 and steps[0] <= steps[-1] / 10)
