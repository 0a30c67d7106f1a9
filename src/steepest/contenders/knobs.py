"""The former names of `tuning`, until their last users have moved."""

from steepest.contenders.decay import SWITCHES as DECOUPLING_FLAGS
from steepest.contenders.tuning import KNOBS, Tuning

__all__ = ["DECOUPLING_FLAGS", "KNOBS", "Tuning"]
