"""The options that say which number is a script's score."""

import re
from dataclasses import dataclass

from steepest.errors import SteepestError
from steepest.runners.command.inside.step_log import SCORE_SUFFIXES
from steepest.runners.command.inside.trackers import TENSORBOARD, WANDB

_MEAN = re.compile(r"mean:([1-9]\d*)")


@dataclass(frozen=True)
class Scoring:
    """Holds the options of `Command` that say how to read a run's score. Changing them needs no new training."""

    score: str
    higher_is_better: bool
    score_at: str = "end"
    score_from: str | None = None  # None reads what the script prints.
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
    def name(self) -> str:
        """What reports call the score."""
        name = self.score.strip(" :='\"") or self.score.strip() or "score"
        return "printed accuracy" if name == "accuracy" else name  # Reports take "accuracy" for a fraction.

    @property
    def values_needed(self) -> int:
        """The number of scores that a run must log: N for "mean:N", which averages the last N, and otherwise 1."""
        return int(mean[1]) if (mean := _MEAN.fullmatch(self.score_at)) else 1
