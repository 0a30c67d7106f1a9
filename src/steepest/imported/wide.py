"""Turns a table with a column for each optimizer, or for each seed, into one with a row for each run."""

import re
from collections.abc import Sequence

import pandas as pd

from steepest.contenders.catalog import OPTIMIZERS
from steepest.errors import SteepestError
from steepest.imported.meanings import find_column, having, is_word, roles_of, words
from steepest.imported.table import refuse, to_number

SCORE = "the score"  # This heads the column in which a wide table's scores are gathered.
_FAMILIES = "|".join(OPTIMIZERS.keys() - {"momentum", "eve"})  # Momentum may also be a setting.
_OPTIMIZER = re.compile(rf"\b({_FAMILIES}|optimi[sz]er)|adam|sgd|muon|\b(eve|ours|mine|baseline)\b|^[a-f]$")
_REMARK = r"notes?|comments?|remarks?|(.* )?date"


def stack_seeds(table: pd.DataFrame) -> pd.DataFrame | None:
    """Stack the columns with headings like "seed 1", if there are two. Bare numbers may as well be depths or steps."""
    names = [name for name in table.columns if re.fullmatch(r"(seed|run|rep|repeat|trial|fold) ?\d+", words(name))]
    if len(names) < 2:
        return None
    others = [name for name in table.columns if name not in (*names, "seed")]
    stacked = table.melt(others, names, "seed", SCORE, ignore_index=False)
    return stacked.assign(seed=[re.sub(r"\D", "", name) for name in stacked["seed"]])


def stack_optimizers(table: pd.DataFrame, settings: Sequence[str] | None, seed: str | None) -> pd.DataFrame | None:
    """Stack the columns that each hold an optimizer's scores, if there are two."""
    roles = {name: role for name, role in roles_of(table).items() if name != seed}
    for name, role in roles.items():
        if _OPTIMIZER.search(words(name)) or words(name) == "momentum":  # "Adam time" has two meanings too.
            roles[name] = "optimizer" if role in ("unknown", "optimizer") else "unknown"
    roles.update(dict.fromkeys((find_column(name, table) for name in settings or ()), "setting"))
    if any(name.endswith("__MIN") for name in roles) or ("length" in roles.values() and not seed):
        raise SteepestError(
            "The table is a chart's export: its rows are the steps of curves, and are no seeds. Export the table of "
            "runs, or give a row for each run and step, with columns for the optimizer, seed, step and score."
        )
    names = [name for name in having(roles, "unknown", "optimizer") if not all(map(is_word, table[name]))]
    if len(names) < 2 or "state" in roles.values():
        return None
    if twice := [name for name in names if " (column " in name]:
        raise SteepestError(f"Two columns have the same name: {twice[0]}. Rename one.")

    shared = having(roles, "setting", "problem", "length")
    for name in [name for name in roles if name not in shared and settings is None]:
        is_count = roles[name] in ("run", "record") and table[name].str.fullmatch(r"(?i)(run)?\W*\d*").all()
        is_label = table[name].nunique() > 1 and not (seed or is_count or re.fullmatch(_REMARK, words(name)))
        # Two columns of numbers can only be optimizers. Rows that a label tells apart need not be seeds.
        if (roles[name] == "unknown" and len(names) > 2) if name in names else is_label:
            raise SteepestError(
                f'The column {name} may tell different experiments apart. Pass --seed "{name}" if the rows differ '
                f'only in the seed, --setting "{name}" if they differ in that setting, or --setting none if it holds '
                f"{'the scores of an optimizer' if name in names else 'only remarks'}."
            )
    if not seed or (table[seed] == "").any():
        _refuse_means(table[names])
    # Each row is a seed, unless the rows differ in a setting: then they may well share one.
    seeds = table[seed] if seed else table.index.map(str) if (table[shared].nunique() == 1).all() else ""
    return table.assign(seed=seeds).melt([*shared, "seed"], names, "optimizer", SCORE, ignore_index=False)


def _refuse_means(cells: pd.DataFrame) -> None:
    """A row of means with no label would pass for one more seed, and make the others look steadier."""
    scores, digits = cells.map(to_number).astype(float), cells.map(len)
    above = scores.shift().expanding(2)
    is_mean = ((scores - above.mean()).abs() < (above.max() - above.min()) / 100).all(axis=1)
    stands_out = (digits > digits.cummax().shift()).any(axis=1) | (cells.index.to_series().diff() > 1)
    refuse(cells[-3:], (is_mean & stands_out)[-3:], "is the mean of the rows above. Delete it, or give it a seed.")
