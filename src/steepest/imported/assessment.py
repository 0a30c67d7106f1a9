"""Chooses each optimizer's best setting, gives the verdict on those, and asks what the verdict depends on."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from math import isnan, nan
from statistics import fmean
from typing import Any

from steepest.analysis.scores import worse_than_all
from steepest.errors import SteepestError
from steepest.imported.runs import JudgeOptions, Row
from steepest.stats import FEWEST_REPEATS, Verdict, judge_uneven

Settings = tuple[tuple[str, Any], ...]
Scores = dict[Hashable, float]  # by seed; NaN for a run that diverged

# For each state that has two readings: what such a run did, the option that picks a reading, and its two values.
QUESTIONS = {
    "blank": ("has no score", "blank", "diverged", "skip"),
    "failed": ("failed or crashed", "failed", "diverged", "skip"),
    "short": ("was stopped, or made fewer steps than others", "shorter", "keep", "skip"),
}


@dataclass(frozen=True)
class Choice:
    """An optimizer's best setting: of those with enough seeds, if it has any."""

    tried: dict[Settings, Scores]
    settings: Settings
    scores: Scores  # without the seeds that picked which settings to run again
    among: int  # how many settings competed on these seeds
    lacking: Settings | None  # the best of the settings with too few seeds, unless it is beaten


@dataclass(frozen=True)
class Assessment:
    """Each optimizer's choice, and the verdict on them."""

    choices: dict[str, Choice]
    scores: dict[str, Scores]  # the best mean first, with a number for each diverged run, unless all diverged
    verdict: Verdict | None

    def conclusion(self) -> tuple[Any, ...]:
        """Return the leader, its settings, and the winner."""
        leader = self.verdict.leader if self.verdict else next(iter(self.scores), None)
        return leader, leader and self.choices[leader].settings, self.verdict and self.verdict.winner


def settle(rows: list[Row], options: JudgeOptions) -> tuple[list[Row], Assessment]:
    """Apply the user's answers to the `QUESTIONS`. Ask for one that is missing if the conclusion depends on it."""

    def answer(row: Row) -> str | None:
        if row.state == "failed" and isnan(row.score):  # This is how Optuna records a NaN.
            return options.failed or options.blank
        return getattr(options, QUESTIONS[row.state][1]) if row.state in QUESTIONS else "skip"

    def counted(row: Row) -> Row:
        has_score = row.state == "short" and not isnan(row.score)
        return row._replace(state="finished") if has_score else row._replace(state="diverged", score=nan)

    rows = [row if answer(row) in (None, "skip") else counted(row) for row in rows]
    assessment = assess(rows, options)
    for state, (what, option, counting, _) in QUESTIONS.items():
        if doubtful := [row for row in rows if row.state == state and answer(row) is None]:
            other = assess(rows + [counted(row) for row in doubtful], options)
            if other.conclusion() != assessment.conclusion():
                row = min(doubtful, key=lambda row: row.optimizer != assessment.conclusion()[0])
                raise SteepestError(
                    f"Row {row.number} is a run of {row.optimizer} that {what}, and the answer depends on why. Pass "
                    f"--{option} {counting} to count such runs, or --{option} skip to leave them out."
                )
    return rows, assessment


def assess(rows: list[Row], options: JudgeOptions) -> Assessment:
    """Judge the runs that ended. There is no verdict unless two have enough seeds, and one of those leads."""
    sign = 1 if options.higher_is_better else -1
    choices = _choose_all(rows, sign)
    # Poor settings that play no further part would put the floor so low that it drowned every difference.
    floor = _floor((score for choice in choices.values() for score in choice.scores.values()), sign)
    finite = {name: [s for s in choice.scores.values() if not isnan(s)] for name, choice in choices.items()}
    scores = {name: _filled(choice.scores, floor) for name, choice in choices.items() if finite[name]}
    scores = dict(sorted(scores.items(), key=lambda item: -sign * fmean(item[1].values())))
    judged = {name: by_seed for name, by_seed in scores.items() if len(by_seed) >= FEWEST_REPEATS}
    if len(judged) < 2 or next(iter(scores)) not in judged:
        return Assessment(choices, scores, None)

    test = partial(
        judge_uneven,
        choices={name: choices[name].among for name in judged},
        higher_is_better=options.higher_is_better,
        sequential=options.sequential,
        baseline=options.baseline if options.baseline in judged else None,
        resolution=options.resolution,
        negligible=options.negligible,
    )
    diverged = {name: [seed for seed, score in choices[name].scores.items() if isnan(score)] for name in judged}
    verdict = test(judged, diverged=diverged)
    # Divergence makes a rival's mean uncertain, which must not save one that is beaten even without it.
    leader = verdict.leader
    lenient = {name: _filled(choices[name].scores, sign * min(sign * s for s in finite[name])) for name in judged}
    lenient[leader] = judged[leader]
    if not verdict.winner and lenient != judged and test(lenient, diverged={leader: diverged[leader]}).winner == leader:
        verdict = replace(verdict, winner=leader, shortlist=[leader], regret=0.0, challenger=None, more_repeats=0)
    return Assessment(choices, scores, verdict)


def _floor(scores: Iterable[float], sign: int) -> float:
    """Return what a diverged run counts as, beside these scores."""
    return worse_than_all((score for score in scores if not isnan(score)), sign > 0) or 0.0


def _filled(scores: Scores, floor: float) -> Scores:
    return {seed: floor if isnan(score) else score for seed, score in scores.items()}


def _choose_all(rows: list[Row], sign: int) -> dict[str, Choice]:
    ended = [row for row in rows if row.state in ("finished", "diverged")]
    # Ties and rounding must not depend on the order of the table's rows.
    ended.sort(key=lambda row: repr((row[:2], None if isinstance(row.seed, tuple) else row.seed, row.score)))
    repeated = defaultdict(list)  # Runs on the same seed are not independent, so they make one score.
    for row in ended:
        repeated[row.optimizer, row.settings, row.seed].append(row.score)
    tried: dict[str, dict[Settings, Scores]] = defaultdict(lambda: defaultdict(dict))
    for (name, settings, seed), scores in repeated.items():
        tried[name][settings][seed] = fmean(scores)
    begun = Counter(name for name, _ in {row[:2] for row in rows})  # Settings that were pruned competed too.
    replicated = {(name, seed) for name, settings, seed in repeated if len(tried[name][settings]) >= FEWEST_REPEATS}
    common = {seed for seed, optimizers in Counter(seed for _, seed in replicated).items() if optimizers > 1}
    floor = _floor((row.score for row in ended), sign)
    return {name: _choose(tried[name], begun[name], common, floor, sign) for name in tried}


def _choose(tried: dict[Settings, Scores], among: int, common: set[Hashable], floor: float, sign: int) -> Choice:
    """Seeds that picked the settings to run again have flattered them, so they are left out if enough others remain."""
    candidates = {settings: scores for settings, scores in tried.items() if len(scores) >= FEWEST_REPEATS}
    few = {settings: scores for settings, scores in tried.items() if settings not in candidates}
    swept = {seed for scores in few.values() for seed in scores}
    is_fixed = len(few) > 1 and all(scores.keys() == swept for scores in few.values())
    fresh = {}
    for settings, scores in candidates.items():
        # A sweep whose seeds vary gave the candidate one of its own, on which no other optimizer was run again.
        kept = (scores.keys() if is_fixed or swept <= scores.keys() else common) - swept
        fresh[settings] = {seed: score for seed, score in scores.items() if seed in kept}
    if few and fresh and min(map(len, fresh.values())) >= FEWEST_REPEATS:
        candidates, among = fresh, len(fresh)

    def merits(scores: Scores) -> list[float]:
        return [sign * score for score in _filled(scores, floor).values()]

    best, scores = max((candidates or few).items(), key=lambda item: fmean(merits(item[1])))
    lacking = max(few, key=lambda settings: fmean(merits(few[settings])), default=None)
    if candidates and lacking is not None and fmean(merits(few[lacking])) <= max(merits(tried[best])):
        lacking = None
    return Choice(tried, best, scores, among, lacking)
