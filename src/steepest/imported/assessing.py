"""Imported runs, as the analysis that every report is drawn from."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np

from steepest.analysis import Analysis, Standing
from steepest.analysis.tuning import Edge, is_number
from steepest.imported.choosing import (
    BySeed,
    Choice,
    Needed,
    Settings,
    by_setting,
    choose_all,
    floor_of,
    named,
    needed_runs,
)
from steepest.imported.rows import Row, Runs
from steepest.records import OWN_SCHEDULE, ContenderFacts, Curves, Dimension, Outcome, Run, StudyRecord, TaskFacts
from steepest.stats import FEWEST_REPEATS, Interval, Verdict, judge_uneven, resolution_of
from steepest.stats.intervals import ERROR_RATE, margin_factor, mean_and_spread


@dataclass(frozen=True)
class Options:
    """Those of `judge`."""

    higher_is_better: bool
    sequential: bool = False
    baseline: str | None = None
    resolution: float | None = None
    negligible: float | None = None


@dataclass(frozen=True)
class Finding:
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


@dataclass(frozen=True)
class ImportedAnalysis(Analysis):
    """An analysis, and what the table had to be made to say for it."""

    runs: Runs
    finding: Finding
    needed: list[Needed]

    @property
    def repeats(self) -> int:
        return max(len(standing.scores) for standing in self.standings)


def find(rows: list[Row], options: Options) -> Finding:
    """There is no verdict unless two have enough seeds, and the best mean is among theirs."""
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
        return Finding(groups, choices, scores, floor, None)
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
    verdict = test(judged)
    # Divergence makes a rival's mean uncertain, which must not save one that is beaten even without it.
    lenient = {name: choices[name].lenient_scores(sign) for name in judged if name != verdict.leader}
    if verdict.winner is None and (lenient := judged | lenient) != judged and test(lenient).winner == verdict.leader:
        leader = verdict.leader
        verdict = replace(verdict, winner=leader, shortlist=[leader], regret=0.0, challenger=None, more_repeats=0)
    return Finding(groups, choices, scores, floor, verdict)


def assess(runs: Runs, finding: Finding, options: Options) -> ImportedAnalysis:
    records, verdict = _records(runs), finding.verdict
    by_optimizer: dict[str, list[Run]] = {row.optimizer: [] for row in runs.rows}
    for run in records.values():
        by_optimizer[run.optimizer].append(run)
    ranked = [verdict.leader, *verdict.leads] if verdict else list(finding.choices)
    shortlist = verdict.shortlist if verdict else []
    standings = []
    for name in dict.fromkeys([*shortlist, *ranked, *finding.choices, *by_optimizer]):
        tried = finding.groups.get(name, {})
        facts = ContenderFacts(name, "", "", OWN_SCHEDULE, len(tried), _space(runs.settings, list(tried)))
        standings.append(standing := Standing(facts, [], by_optimizer[name], learned=True))
        if (choice := finding.choices.get(name)) is None:
            standing.not_judged = "its runs diverged" if tried else "no run finished with a score"
            continue
        scores = list(finding.scores[name].values())
        standing.mean, standing.recommended = fmean(scores), named(runs.settings, choice.settings)
        standing.kept = [records[row.index] for row in choice.rows if row.score is not None]
        standing.edges = _edges(facts, standing.recommended)
        if name in ranked:
            standing.rank, standing.scores = ranked.index(name) + 1, scores
            standing.interval = _interval(scores, choice.among, options) if choice.is_replicated else None
        else:
            standing.not_judged = f"no setting has {FEWEST_REPEATS} seeds"
    needed = needed_runs(finding.choices, finding.groups, runs.settings)
    task = TaskFacts(runs.sheet.name, runs.metric, options.higher_is_better, None, None, None, None, {}, [], "test")
    study = StudyRecord(
        task,
        [standing.facts for standing in standings],
        planned_repeats=max(len(standing.scores) for standing in standings),
        trials=max(standing.facts.trials for standing in standings),
        seed=0,
        baseline=options.baseline,
        environment={},
        sequential=options.sequential,
        runs=list(records.values()),
        design={"kind": "imported", "settings": runs.settings, "needed": [vars(each) for each in needed]},
    )
    return ImportedAnalysis(study, standings, verdict, None, [], 0, runs, finding, needed)


def _records(runs: Runs) -> dict[int, Run]:
    """The runs that ended, by their rows. `repeat` numbers the seeds, and `trial` each optimizer's settings."""
    seeds: dict[Hashable, int] = {}
    trials: dict[str, dict[Settings, int]] = defaultdict(dict)
    records, no_curves = {}, Curves()
    for row in runs.rows:
        if row.ending in ("finished", "diverged", "failed"):
            repeat = seeds.setdefault((row.index,) if row.seed is None else row.seed, len(seeds))
            trial = trials[row.optimizer].setdefault(row.settings, len(trials[row.optimizer]))
            outcome = Outcome("ok" if row.ending == "finished" else row.ending, test=row.score, curves=no_curves)
            values = named([*runs.settings, "seed"], (*row.settings, row.seed))
            records[row.index] = Run(row.optimizer, repeat, trial, values, outcome, "imported")
    return records


def _interval(scores: list[float], among: int, options: Options) -> Interval:
    """Wider on the worse side, by as much as choosing the best of several settings may have flattered the mean."""
    mean, spread = map(float, mean_and_spread(np.array(scores)))
    better, worse = (spread * margin_factor(len(scores), ERROR_RATE / 2 / n, options.sequential) for n in (1, among))
    below, above = (worse, better) if options.higher_is_better else (better, worse)
    return Interval(mean, mean - below, mean + above)


def _space(names: list[str], tried: list[Settings]) -> dict[str, Dimension]:
    space = {}
    for name, column in zip(names, zip(*tried, strict=True), strict=False):
        values = [value for value in dict.fromkeys(column) if value is not None]
        if len(values) > 1 and all(map(is_number, values)):
            low, high = min(values), max(values)
            space[name] = Dimension(f"{len(values):,} values from {low:.3g} to {high:.3g}", low, high)
        elif len(values) > 1:
            space[name] = Dimension(", ".join(map(str, values[:6])) + ", ..." * (len(values) > 6))
    return space


def _edges(facts: ContenderFacts, best: dict[str, Any]) -> list[Edge]:
    """Only for the rate: the best of two batch sizes, say, is always at one end."""
    rates = facts.space.get("lr", Dimension(""))
    if "lr" not in best or facts.trials < 3 or best["lr"] not in (rates.low, rates.high):
        return []
    return [Edge("lr", "low" if best["lr"] == rates.low else "high", best["lr"])]
