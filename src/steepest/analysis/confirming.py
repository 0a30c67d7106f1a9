"""From the outcomes of confirming runs to paired scores. The budgeted design and its report both judge these."""

from collections.abc import Mapping
from dataclasses import dataclass

from steepest.analysis.scores import score_of, worse_than_all
from steepest.records import Outcome
from steepest.stats import FEWEST_REPEATS, StagedTest, Verdict, resolution_of


@dataclass(frozen=True)
class Confirmed:
    """Scores by optimizer. The nth of each is from the nth of `repeats`."""

    scores: dict[str, list[float]]
    repeats: list[int]
    void: list[int]  # the repeats in which the metric was undefined for everyone
    resolution: float

    def verdict(self, test: StagedTest) -> Verdict | None:
        """None until everyone has enough scores."""
        if min(map(len, self.scores.values()), default=0) < FEWEST_REPEATS:
            return None
        return test.judge(self.scores, self.resolution)


def confirmed(
    outcomes: Mapping[str, Mapping[int, Outcome]],
    untrained: Mapping[int, Outcome],
    higher_is_better: bool,
    resolution: float = 0.0,
    test_examples: int | None = None,
) -> Confirmed:
    """`outcomes` are by optimizer and repeat. A run with no score counts as the untrained model."""
    ran = sorted({repeat for each in outcomes.values() for repeat in each})
    void = [r for r in ran if all(each[r].status == "undefined" for each in outcomes.values() if r in each)]
    repeats = [repeat for repeat in ran if repeat not in void]
    found = [(r, score) for each in outcomes.values() for r in each if (score := score_of(each[r])) is not None]
    # From the first repeats alone, so that later runs do not move earlier scores.
    early = [score for repeat, score in found if repeat in repeats[:FEWEST_REPEATS]]
    floor = worse_than_all(early or (score for _, score in found), higher_is_better)
    scores: dict[str, list[float]] = {name: [] for name in outcomes}
    for name, each in outcomes.items():
        for repeat in repeats:
            if repeat not in each:
                break
            candidates = score_of(each[repeat]), score_of(untrained[repeat]) if repeat in untrained else None, floor
            if (score := next((value for value in candidates if value is not None), None)) is None:
                break
            scores[name].append(score)
    return Confirmed(scores, repeats, void, resolution or resolution_of([score for _, score in found], test_examples))
