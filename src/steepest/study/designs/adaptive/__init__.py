"""The default design: each run goes to the largest doubt, a learning rate or one more seed. See docs/method.md."""

from steepest.study.designs.adaptive.design import Adaptive, default_budget, smallest_budget

__all__ = ["Adaptive", "default_budget", "smallest_budget"]
