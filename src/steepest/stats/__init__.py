"""Arrays of scores in, a verdict out."""

from steepest.stats.intervals import FEWEST_REPEATS, Interval, mean_interval
from steepest.stats.ranks import judge_ranks, mean_ranks
from steepest.stats.resolution import resolution_of
from steepest.stats.uneven import judge_uneven
from steepest.stats.verdict import MOST_FORECAST_REPEATS, Verdict, judge

__all__ = [
    "FEWEST_REPEATS",
    "MOST_FORECAST_REPEATS",
    "Interval",
    "Verdict",
    "judge",
    "judge_ranks",
    "judge_uneven",
    "mean_interval",
    "mean_ranks",
    "resolution_of",
]
