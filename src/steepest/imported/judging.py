"""`judge`: scores by name give a verdict, and a table of runs gives whole results."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

from numpy.typing import ArrayLike

from steepest import stats
from steepest.errors import SteepestError

if TYPE_CHECKING:
    import pandas as pd

    from steepest.imported.tables import ImportedResults


@overload
def judge(
    scores: "str | os.PathLike[str] | pd.DataFrame", higher_is_better: bool, **options: Any
) -> "ImportedResults": ...
@overload
def judge(scores: Mapping[str, ArrayLike], higher_is_better: bool = True, **options: Any) -> stats.Verdict: ...
def judge(  # type: ignore[misc]
    scores: Any,
    higher_is_better: bool | None = None,
    *,
    sequential: bool = False,
    baseline: str | None = None,
    resolution: float | None = None,
    negligible: float | None = None,
    score: str | None = None,
    optimizer: str | None = None,
    seed: str | None = None,
    settings: Sequence[str] | None = None,
    where: Mapping[str, Any] | None = None,
    blank: str | None = None,
    out: str | os.PathLike[str] | None = None,
) -> "stats.Verdict | ImportedResults":
    """Judge runs that were made elsewhere.

    Args:
        scores: A CSV file's path or a pandas frame, with a row for each run or a column for each optimizer. Or a dict
            of three or more scores for each name, paired by position.
        higher_is_better: False for a loss or an error. A table must say; a dict's default is True.
        sequential: Keep the promises however often the scores are judged as more arrive.
        baseline: The optimizer that `gaps` are measured from.
        resolution: The step between possible scores, such as 1/500. By default it is told from the scores.
        negligible: The largest gap that does not matter.
        score: The column of scores. This and what follows are for tables.
        optimizer: The column of optimizers, if it is not found.
        seed: The column of seeds, if it is not found.
        settings: The columns of hyperparameters, in place of those that are found.
        where: Judge only the rows with these values, such as `{"dataset": "mnist"}`.
        blank: What an empty score means, "diverged" or "skip". A frame's NaN has diverged by default.
        out: A folder to save the report in. Without it nothing is written until `save()`.

    Returns:
        For a table `Results`, whose `verdict` is None until there are enough seeds. For a dict, the `Verdict`.
    """
    shared: dict[str, Any] = {
        "sequential": sequential,
        "baseline": baseline,
        "resolution": resolution,
        "negligible": negligible,
    }
    of_tables: dict[str, Any] = {"score": score, "optimizer": optimizer, "seed": seed, "settings": settings}
    of_tables |= {"where": where, "blank": blank, "out": out}
    if isinstance(scores, str | os.PathLike) or (hasattr(scores, "columns") and hasattr(scores, "index")):
        from steepest.imported.tables import judge_table  # a dict does without the report's libraries

        return judge_table(scores, higher_is_better, **of_tables, **shared)
    if given := [name for name, value in of_tables.items() if value is not None]:
        raise SteepestError(f"`{given[0]}` is for a path or a pandas frame, and this is a {type(scores).__name__}.")
    return stats.judge(scores, True if higher_is_better is None else higher_is_better, **shared)
