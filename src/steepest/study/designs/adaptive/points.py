"""Holds the runs to which a curve of loss against learning rate is fitted.

A run's octave is log2(its learning rate / the first one of the search), so one octave up doubles the learning rate.
Its loss is its score, negated if higher is better.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

_FEWEST_OCTAVES_FOR_SLOPE = 0.7  # A slope over fewer octaves than this is mostly noise.


@dataclass(frozen=True)
class Points:
    """Lists one optimizer's short runs, or its full-length ones. A run with no score has an infinite loss."""

    octaves: tuple[float, ...]
    losses: tuple[float, ...]
    # Runs in one group differ only in learning rate. Group 0 has the first seed and the best other hyperparameters.
    groups: tuple[int, ...]
    alike: tuple[int, ...]  # These are group 0 and the groups that differ from it only in their seed.

    @cached_property
    def main(self) -> list[tuple[float, float]]:
        """The octaves and losses of group 0, from the lowest learning rate up."""
        return sorted((x, y) for x, y, group in zip(self.octaves, self.losses, self.groups, strict=True) if group == 0)

    @cached_property
    def best(self) -> tuple[float, float] | None:
        """The octave and loss of group 0's best run, which is the middle one of several that tie."""
        least = min((y for _, y in self.main), default=math.inf)
        tied = [point for point in self.main if point[1] == least < math.inf]
        return tied[(len(tied) - 1) // 2] if tied else None

    @cached_property
    def bracket(self) -> tuple[float | None, float | None]:
        """The nearest octaves below and above the best runs at which the loss was higher."""
        if self.best is None:
            return None, None
        worse = [x for x, y in self.main if y > self.best[1]]
        below, above = [x for x in worse if x < self.best[0]], [x for x in worse if x > self.best[0]]
        return max(below, default=None), min(above, default=None)

    @cached_property
    def cliff(self) -> float:
        """The lowest octave at which a run on any seed diverged, with a sound run below it."""
        pairs = list(zip(self.octaves, self.losses, strict=True))
        sound = min((x for x, y in pairs if y < math.inf), default=math.inf)
        return min((x for x, y in pairs if y == math.inf and x > sound), default=math.inf)

    def hidden_depth(self, end: float) -> float:
        """Return how far the loss may dip between the best run and its neighbour at `end`, by the slopes outside them.

        It assumes no shape but a bowl, and so guards a wide gap against a fitted curve that is too flat.
        """
        assert self.best is not None
        (best, least), at_end = self.best, dict(self.main)[end]
        slopes = [
            (loss - inner_loss) / abs(octave - inner)
            for inner, inner_loss, side in ((best, least, best - end), (end, at_end, end - best))
            for octave, loss in self.main
            if (octave - inner) * math.copysign(1, side) >= _FEWEST_OCTAVES_FOR_SLOPE and loss < math.inf
        ]
        # This is the depth of a V between the two runs, with sides half as steep as the gentlest of those slopes.
        return max(min(slopes, default=0.0) * abs(end - best) / 4 - (at_end - least) / 2, 0.0)


def typical_height(curves: Sequence[Points], resolution: float) -> float:
    """Estimate how much the loss rises when the best learning rate is doubled or halved.

    It is the unit of loss in `fit_curve`, and is rounded to a power of two so that cached fits can be reused.
    `resolution`, the step between possible scores, stands in for it until some run is worse than the best.
    """
    heights = [
        (y - best[1]) / abs(x - best[0]) ** 1.5
        for points in curves
        if (best := points.best)
        for x, y in points.main
        if best[1] < y < math.inf and x != best[0]
    ]
    losses = [abs(points.best[1]) for points in curves if points.best]
    height = sorted(heights)[len(heights) // 3] if heights else resolution or max(losses, default=0) / 100 or 1.0
    return 2.0 ** round(math.log2(height))
