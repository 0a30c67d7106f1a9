"""Each optimizer's gap to the baseline and its best rate, from one of a suite's studies to the next."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from steepest.analysis.ranking import Analysis, analyse
from steepest.analysis.standing import Standing
from steepest.analysis.tuning import is_number
from steepest.records import usual_baseline
from steepest.stats import FEWEST_REPEATS, Interval, mean_interval


def against_one_baseline(analyses: Mapping[str, Analysis]) -> dict[str, Analysis]:
    """The same analyses, with gaps to the first one's baseline, or else to the usual one."""
    first = next(iter(analyses.values())).study
    baseline = first.baseline or usual_baseline([facts.name for facts in first.contenders])
    return {
        task: each if each.study.baseline == baseline else analyse(replace(each.study, baseline=baseline))
        for task, each in analyses.items()
    }


def best_rate(analysis: Analysis, standing: Standing) -> Interval | None:
    """The recommended rate, between the limits of where the best may be. None if it was not searched."""
    rate = (standing.recommended or {}).get("lr")
    if "lr" not in standing.facts.space or not is_number(rate) or rate <= 0:
        return None
    low, high = analysis.study.design.get("rate_limits", {}).get(standing.name, (rate, rate))
    bests = np.array([run.hyperparameters["lr"] for run in standing.kept])
    if not analysis.study.is_budgeted and len(bests) >= FEWEST_REPEATS and bests.min() > 0:
        _, low, high = np.exp(mean_interval(np.log(bests))).tolist()
    return Interval(rate, min(low, rate), max(high, rate))
