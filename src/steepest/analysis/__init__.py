"""A study's records in; scores, rankings, recommendations and curves out."""

from steepest.analysis.curves import Curve
from steepest.analysis.ranking import Analysis, analyse
from steepest.analysis.standing import Standing
from steepest.analysis.suite import Overview, survey

__all__ = ["Analysis", "Curve", "Overview", "Standing", "analyse", "survey"]
