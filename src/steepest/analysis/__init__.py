"""Turns a study's records into scores, rankings, recommended settings and speed-ups."""

from steepest.analysis.ranking import Analysis, analyse
from steepest.analysis.standing import Standing
from steepest.analysis.suite import Overview, survey

__all__ = ["Analysis", "Overview", "Standing", "analyse", "survey"]
