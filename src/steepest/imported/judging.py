"""`judge`: scores by name give a verdict, and a table of runs gives whole results."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

from numpy.typing import ArrayLike

from steepest import stats
from steepest.errors import SteepestError

if TYPE_CHECKING:
    import pandas as pd

    from steepest.imported.results import ImportedResults


@overload
def judge(
    scores: "str | os.PathLike[str] | pd.DataFrame", higher_is_better: bool, **options: Any
) -> "ImportedResults": ...
@overload
def judge(scores: Mapping[str, ArrayLike], higher_is_better: bool, **options: Any) -> stats.Verdict: ...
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
    failed: str | None = None,
    shorter: str | None = None,
    out: str | os.PathLike[str] | None = None,
) -> "stats.Verdict | ImportedResults":
    """Say which optimizer is best, from runs that were made elsewhere.

    Args:
        scores: A CSV file's path or a pandas frame, with a row for each run or for each of its epochs, or a column
            for each optimizer. Or a dict of three or more scores for each name, paired by position.
        higher_is_better: True for an accuracy, and False for a loss or an error. It must be given.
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
        failed: What a run that is marked as failed or crashed counts as, "diverged" or "skip".
        shorter: Whether to "keep" or "skip" runs that were killed or pruned, or made fewer steps than others.
        out: A folder to save the report in. Without it nothing is written until `save()`.

    Returns:
        For a table `Results`, whose `verdict` is None until there are enough seeds. For a dict, the `Verdict`.

    >>> judge({"muon": [1.21, 1.25, 1.19], "adamw": [1.32, 1.35, 1.29]}, higher_is_better=False).winner
    'muon'
    """
    if higher_is_better not in (True, False):
        raise SteepestError("judge must be told higher_is_better: True for an accuracy, or False for a loss.")
    of_tables: dict[str, Any] = {"score": score, "optimizer": optimizer, "seed": seed, "where": where}
    of_tables |= {"blank": blank, "failed": failed, "shorter": shorter}
    of_tables["settings"] = [settings] if isinstance(settings, str) else settings
    if isinstance(scores, str | os.PathLike) or (hasattr(scores, "columns") and hasattr(scores, "index")):
        # A dict does without pandas and the report's libraries.
        from steepest.imported.results import JudgeOptions, judge_table

        options = JudgeOptions(bool(higher_is_better), sequential, baseline, resolution, negligible, **of_tables)
        results = judge_table(scores, options, out)
        if out:
            results.save()
        return results
    if given := [name for name, value in (of_tables | {"out": out}).items() if value is not None]:
        raise SteepestError(f"`{given[0]}` is for a path or a pandas frame, and this is a {type(scores).__name__}.")
    return stats.judge(
        scores, higher_is_better, sequential=sequential, baseline=baseline, resolution=resolution, negligible=negligible
    )
