"""The options that say which number is a script's score."""

import re
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from statistics import fmean

from steepest.errors import SteepestError
from steepest.runners.command.inside.marks import SCORE_SUFFIXES
from steepest.runners.command.inside.trackers import TENSORBOARD, WANDB

_MEAN = re.compile(r"mean:([1-9]\d*)")


@dataclass(frozen=True)
class Scoring:
    """How a score is read from what a run left in its folder. No run depends on these options.

    Args:
        score: The text that is printed before the score, or its column, key or tag.
        higher_is_better: False for a loss or an error.
        score_at: "end" for the last value, "best", or "mean:N" for the mean of the last N.
        score_from: A file that the script writes, "tensorboard" or "wandb". By default, the script's output.
        score_pattern: A regular expression with one group, which captures the score in a line of text.
    """

    score: str
    higher_is_better: bool
    score_at: str = "end"
    score_from: str | None = None
    score_pattern: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.score, str) or not (self.score.strip() or self.score_pattern):
            raise SteepestError('score must be the text that the script prints before its score, such as "val loss".')
        if self.score_at not in ("end", "best") and not _MEAN.fullmatch(str(self.score_at)):
            raise SteepestError(f'score_at must be "end", "best" or a mean such as "mean:10", not {self.score_at!r}.')
        if self.score_from in (WANDB, TENSORBOARD):
            if self.score_pattern is not None:
                raise SteepestError(f"score_pattern reads text. With {self.score_from}, give the key as the score.")
        elif self.score_from is not None and not self.score_from.endswith(SCORE_SUFFIXES):
            raise SteepestError(
                f"score_from must be {WANDB}, {TENSORBOARD} or a file that ends in {', '.join(SCORE_SUFFIXES)}, "
                f"not {self.score_from!r}."
            )
        if self.score_pattern is not None:
            try:
                groups = re.compile(self.score_pattern).groups
            except (re.error, TypeError) as error:
                raise SteepestError(f"score_pattern is not a regular expression: {error}.") from error
            if groups != 1:
                raise SteepestError(
                    f"score_pattern needs one group in parentheses, around the score, and has {groups}. "
                    r"Write a printed parenthesis as \( and any other group as (?:...)."
                )

    @property
    def key(self) -> str:
        """Text that differs whenever the options do."""
        return ascii(astuple(self))

    @property
    def name(self) -> str:
        """What reports call the score."""
        name = self.score.strip(" :='\"") or self.score.strip() or "score"
        return "printed accuracy" if name == "accuracy" else name  # Reports take "accuracy" for a fraction.

    @property
    def values_needed(self) -> int:
        """How many values a run must give."""
        return int(mean[1]) if (mean := _MEAN.fullmatch(self.score_at)) else 1

    def pick(self, values: Sequence[float]) -> float:
        """Return the score of a run that gave these finite values."""
        if self.score_at == "best":
            return max(values) if self.higher_is_better else min(values)
        return fmean(values[-self.values_needed :])
