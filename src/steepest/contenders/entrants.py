"""The former names of `resolved`, until their last users have moved."""

from steepest.contenders.resolved import USUAL_RATE, is_tuned
from steepest.contenders.resolved import ResolvedOptimizer as Entrant
from steepest.contenders.resolved import resolve as enter
from steepest.contenders.resolved import resolve_for_own_loop as enter_own_loop
from steepest.contenders.traits import code_digest

__all__ = ["USUAL_RATE", "Entrant", "code_digest", "enter", "enter_own_loop", "is_tuned"]
