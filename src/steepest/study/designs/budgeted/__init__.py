"""Tune each optimizer with few runs, fix its settings, and confirm them on fresh, paired seeds."""

from steepest.study.designs.budgeted.budget import RUNS_EACH, detectable_gap, smallest_budget
from steepest.study.designs.budgeted.design import Budgeted

__all__ = ["RUNS_EACH", "Budgeted", "detectable_gap", "smallest_budget"]
