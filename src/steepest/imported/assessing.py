"""The verdict on imported runs, and the questions that it depends on."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

from steepest.imported.choosing import BySeed, Choice, Settings, by_setting, choose_all, floor_of
from steepest.imported.lengths import Row
from steepest.imported.runs import Runs
from steepest.stats import Verdict, judge_uneven, resolution_of

# For each ending that has two readings: the option that picks one, and its value that makes such runs count.
QUESTIONS = {"blank": ("blank", "diverged"), "failed": ("failed", "diverged"), "short": ("shorter", "keep")}


@dataclass(frozen=True)
class VerdictOptions:
    """The options of `judge` that bear on the verdict."""

    higher_is_better: bool
    sequential: bool = False
    baseline: str | None = None
    resolution: float | None = None
    negligible: float | None = None


@dataclass(frozen=True)
class Assessment:
    """Each optimizer's setting and scores, and the verdict on them."""

    groups: dict[str, dict[Settings, BySeed]]
    choices: dict[str, Choice]  # of those with a run that did not diverge, the best mean first
    scores: dict[str, dict[Hashable, float]]
    floor: float  # what a diverged run counts as
    verdict: Verdict | None

    @property
    def conclusion(self) -> tuple[Any, ...]:
        leader = self.verdict.leader if self.verdict else next(iter(self.choices), None)
        return leader, leader and self.choices[leader].settings, self.verdict and self.verdict.winner


def assess(rows: list[Row], options: VerdictOptions) -> Assessment:
    """There is no verdict unless two have enough seeds, and the best mean is among theirs."""
    rows = sorted(rows, key=_canonical_order)
    higher, groups = options.higher_is_better, by_setting(rows)
    sign, floor = 1 if higher else -1, floor_of(rows, higher)
    choices = choose_all(rows, groups, floor, sign)
    choices = {name: each for name, each in choices.items() if any(row.score is not None for row in each.rows)}
    # Poor settings that play no further part would put the floor so low that it drowned every difference.
    shown = [row for choice in choices.values() for row in choice.rows]
    floor = floor_of(shown, higher)
    scores = {name: choice.scores(floor) for name, choice in choices.items()}
    choices = dict(sorted(choices.items(), key=lambda pair: -sign * fmean(scores[pair[0]].values())))
    judged = {name: scores[name] for name, choice in choices.items() if choice.is_replicated}
    if len(judged) < 2 or next(iter(choices)) not in judged:
        return Assessment(groups, choices, scores, floor, None)
    seen = [same[0].score for name in judged for same in choices[name].runs.values() if same[0].score is not None]
    test = partial(
        judge_uneven,
        choices={name: choices[name].among for name in judged},
        higher_is_better=higher,
        step=resolution_of(seen) if options.resolution is None else options.resolution,
        sequential=options.sequential,
        baseline=options.baseline if options.baseline in judged else None,
        resolution=options.resolution,
        negligible=options.negligible,
    )
    verdict = test(judged, diverged={name: choices[name].diverged_seeds for name in judged})
    # Divergence makes a rival's mean uncertain, which must not save one that is beaten even without it.
    leader = verdict.leader
    lenient = judged | {name: choices[name].lenient_scores(sign) for name in judged if name != leader}
    is_doubted = verdict.winner is None and lenient != judged
    if is_doubted and test(lenient, diverged={leader: choices[leader].diverged_seeds}).winner == leader:
        verdict = replace(verdict, winner=leader, shortlist=[leader], regret=0.0, challenger=None, more_repeats=0)
    return Assessment(groups, choices, scores, floor, verdict)


def _canonical_order(row: Row) -> tuple[Any, ...]:
    """Ties and rounding then do not depend on the order of the table's rows."""
    seed = (row.seed, "") if isinstance(row.seed, int) else (0, str(row.seed))
    return row.optimizer, repr(row.settings), seed, row.score or 0.0


def settle(runs: Runs, answers: Mapping[str, str | None], options: VerdictOptions) -> tuple[Runs, Assessment]:
    """Apply the user's answers, by option. Ask for one that is missing, but only if the conclusion depends on it."""
    rows, doubts = runs.rows, []
    for ending, (option, counting) in QUESTIONS.items():
        doubtful = [row for row in rows if row.ending == ending]
        if ending == "failed" and answers[option] is None and answers["blank"] is not None:
            # Optuna records a NaN as a failure with an empty score, so the answer about blanks covers those.
            if answers["blank"] == "diverged":
                rows = _counted(rows, [row for row in doubtful if row.score is None])
            doubtful = [row for row in doubtful if row.score is not None]
        if answers[option] == counting or (ending == "blank" and answers[option] is None and runs.has_nans):
            rows = _counted(rows, doubtful)
        elif answers[option] is None and doubtful:
            doubts.append(doubtful)

    assessment = assess(rows, options)
    for doubtful in doubts:
        if (other := assess(_counted(rows, doubtful), options)).conclusion != assessment.conclusion:
            at_stake = {row.position for choice in other.choices.values() for row in choice.rows}
            row = min(
                doubtful, key=lambda row: (row.optimizer != assessment.conclusion[0], row.position not in at_stake)
            )
            raise _question(runs, row)
    return replace(runs, rows=rows), assessment


def _counted(rows: list[Row], doubtful: list[Row]) -> list[Row]:
    """Count these runs: a short one with its score, and any other as diverged."""
    counted = {
        row.position: row._replace(ending="finished")
        if row.ending == "short"
        else row._replace(ending="diverged", score=None)
        for row in doubtful
    }
    return [counted.get(row.position, row) for row in rows]


def _question(runs: Runs, row: Row) -> Exception:
    if row.ending == "short":
        place = next(i for i, length in enumerate(row.length) if length < max(each.length[i] for each in runs.rows))
        return runs.table.error(
            row.position,
            runs.lengths[place],
            f", where this run of {row.optimizer} ends and others go on, and the answer depends on why. Pass --shorter "
            "keep if such runs were meant to end there, or --shorter skip to leave them out as unfinished.",
        )
    what = "that failed" if row.ending == "failed" else "with no score"
    return runs.table.error(
        row.position,
        runs.score,
        f", in a run of {row.optimizer} {what}, and the answer depends on why. Pass --{row.ending} diverged if such "
        f"runs diverged, or --{row.ending} skip to leave them out.",
    )
