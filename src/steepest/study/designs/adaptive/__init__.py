"""The default design: each run goes to the largest doubt, a learning rate or one more seed. See docs/method.md."""

from steepest.study.designs.adaptive.design import Adaptive, smallest_budget

__all__ = ["Adaptive", "smallest_budget"]
