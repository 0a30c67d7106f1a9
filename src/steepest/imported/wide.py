"""Turns a table with a column for each optimizer, or for each seed, into one with a row for each run."""

import re
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from steepest.contenders.catalog import OPTIMIZERS
from steepest.errors import SteepestError
from steepest.imported.cells import is_word, read_values
from steepest.imported.headings import Role, find, role, words
from steepest.imported.table import TextTable

_NUMBERED_RUN = re.compile(r"(?:seed|run|rep|repeat|trial|fold) ?(\d+)")
# These are in the heading of an optimizer's scores, and in no other. Momentum may also be a setting.
_FAMILIES = "|".join(OPTIMIZERS.keys() - {"momentum", "eve"})
_OPTIMIZER = re.compile(rf"\b({_FAMILIES}|optimi[sz]er)|adam|sgd|muon|\b(eve|ours|mine|baseline)\b|^[a-f]$")
SCORE = "the score"  # This heads the column that the scores are gathered in.


def stack_seeds(table: TextTable) -> TextTable | None:
    """None unless two headings say that they are seeds or runs. Bare numbers may as well be depths or steps."""
    seeds = {name: match[1] for name in table.headings if (match := _NUMBERED_RUN.fullmatch(words(name)))}
    if len(seeds) < 2:
        return None
    return _stack(replace(table, frame=table.frame.rename(columns=seeds)), list(seeds.values()), "seed")


def stack_optimizers(table: TextTable, settings: Sequence[str] | None, seed: str | None) -> TextTable | None:
    """None if the table does not have a column for each optimizer."""
    given = [find(name, table.headings) for name in settings or ()]
    roles = {name: "setting" if name in given else _role(name) for name in table.headings if name != seed}
    if any(name.endswith("__MIN") for name in roles) or ("length" in roles.values() and not seed):
        raise SteepestError(
            f"{table.name} is a chart's export: its rows are the steps of curves, and are no seeds. Export the "
            "table of runs, or give a row for each run and step, with columns for the optimizer, seed, step and score."
        )
    names = [n for n, kind in roles.items() if kind in ("unknown", "optimizer") and not all(map(is_word, table[n]))]
    if len(names) < 2 or "state" in roles.values():
        return None
    if twice := [name for name in names if " (column " in name]:
        raise SteepestError(f"Two columns of {table.name} have the same name: {twice[0]}. Rename one.")

    shared = [name for name, kind in roles.items() if kind in ("setting", "problem", "length")]
    if settings is None:
        # Two columns of scores can only be optimizers. Rows that a label tells apart need not be seeds.
        unclear = [name for name in names if roles[name] == "unknown" and len(names) > 2]
        labels = [name for name in roles if name not in (*shared, *names) and not seed and _is_label(table, name)]
        if asked := labels + unclear:
            name = asked[0]
            raise table.error(
                0,
                name,
                f', so its rows may be different experiments. Pass --seed "{name}" if they differ only in the seed, '
                f'--setting "{name}" if they differ in that setting, or --setting none if the column holds '
                f"{'the scores of an optimizer' if name in names else 'only remarks'}.",
            )
    if not seed or "" in table[seed]:
        _refuse_means(table, names)
    stacked = table.frame[[*filter(None, [seed]), *shared, *names]]
    if not seed and all(len(set(table[name])) == 1 for name in shared):  # Rows of other settings may share a seed.
        stacked = stacked.assign(seed=list(map(str, range(len(stacked)))))
    return _stack(replace(table, frame=stacked), names, "optimizer")


def _stack(table: TextTable, names: list[str], heading: str) -> TextTable:
    others = [name for name in table.headings if name not in (*names, heading)]
    return replace(table, frame=table.frame.melt(others, names, heading, SCORE, ignore_index=False))


def _role(name: str) -> Role:
    """A heading with two meanings, such as "momentum" or "Adam time", is unknown."""
    if _OPTIMIZER.search(words(name)):
        return "optimizer" if role(name) in ("unknown", "optimizer") else "unknown"
    return "unknown" if words(name) == "momentum" else role(name)


def _is_label(table: TextTable, name: str) -> bool:
    """Whether the column tells rows apart by more than a count or a remark."""
    is_count = role(name) in ("run", "record") and not any(is_word(re.sub(r"(?i)^run\W*", "", c)) for c in table[name])
    is_remark = re.fullmatch(r"notes?|comments?|remarks?|(.* )?date", words(name))
    return len(set(table[name])) > 1 and not is_count and not is_remark


def _refuse_means(table: TextTable, names: list[str]) -> None:
    """A row of means with no label would pass for one more seed, and make the others look steadier."""
    columns, places = [read_values(table[name]) for name in names], table.frame.index

    def is_mean(values: list[float]) -> bool:
        return len(values) > 2 and abs(values[-1] - fmean(values[:-1])) < (max(values) - min(values)) / 100

    for row in range(max(len(places) - 3, 2), len(places)):
        has_more_digits = any(len(table[name][row]) > max(map(len, table[name][:row])) for name in names)
        if (has_more_digits or places[row] > places[row - 1] + 1) and all(
            is_mean([value for value in column[: row + 1] if isinstance(value, int | float)]) for column in columns
        ):
            raise table.error(row, names[0], ", the mean of the rows above. Delete the row, or give it a seed.")
