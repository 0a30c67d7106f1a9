"""Writes imported runs and their verdict as the record that every report reads."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from itertools import combinations
from statistics import fmean
from typing import Any

import numpy as np

from steepest.analysis.words import count, listing
from steepest.imported.assessing import Assessment, VerdictOptions
from steepest.imported.choosing import Settings, Unseeded, named, needed_runs
from steepest.imported.lengths import Row, group
from steepest.imported.runs import Runs
from steepest.records import OWN_SCHEDULE, ContenderFacts, Curves, Dimension, Outcome, Run, StudyRecord, TaskFacts
from steepest.stats import FEWEST_REPEATS, Interval
from steepest.stats.intervals import ERROR_RATE, margin_factor, mean_and_spread
from steepest.stats.uneven import shared_seeds
from steepest.summary import Edge, Finding, Summary

_LEFT_OUT = {
    "failed": "Failed runs are left out: {}. If they diverged, pass --failed diverged.",
    "unfinished": "Unfinished, crashed or pruned runs are left out: {}.",
    "short": "Runs that ended before the others are left out as unfinished: {}. To count them, pass --shorter keep.",
    "blank": "Runs with an empty score are left out: {}.",
}
_SCOPE = (
    "The verdict is about the settings shown. It assumes that the runs were alike in all else, and that none was "
    "removed for its score."
)


def to_record(runs: Runs, assessment: Assessment, options: VerdictOptions) -> StudyRecord:
    # A report numbers the seeds as repeats, and each optimizer's settings as trials.
    repeats: dict[Hashable, int] = {}
    trials: dict[str, dict[Settings, int]] = defaultdict(dict)
    records, no_curves = [], Curves()
    for row in runs.rows:
        if row.ending in ("finished", "diverged", "failed"):
            repeat = repeats.setdefault(Unseeded(row.position) if row.seed is None else row.seed, len(repeats))
            trial = trials[row.optimizer].setdefault(row.settings, len(trials[row.optimizer]))
            outcome = (
                Outcome("ok", test=row.score, curves=no_curves) if row.ending == "finished" else Outcome(row.ending)
            )
            values = named([*runs.settings, "seed"], (*row.settings, row.seed))
            records.append(Run(row.optimizer, repeat, trial, values, outcome, "imported"))

    contenders, findings = [], {}
    for rows in group(runs.rows, lambda row: row.optimizer):
        name, tried = rows[0].optimizer, _tried_values(runs.settings, rows)
        space = {setting: _dimension(values) for setting, values in tried.items()}
        contenders.append(ContenderFacts(name, "", "", OWN_SCHEDULE, len(assessment.groups.get(name, ())), space))
        if (choice := assessment.choices.get(name)) is None:
            reason = "its runs diverged" if name in assessment.groups else "no run finished with a score"
            findings[name] = Finding(not_judged=reason)
            continue
        scores = {repeats[seed]: score for seed, score in assessment.scores[name].items()}
        settings, is_left_out = named(runs.settings, choice.settings), assessment.verdict and not choice.is_replicated
        findings[name] = Finding(
            settings,
            fmean(scores.values()),
            _interval(list(scores.values()), choice.among, options) if choice.is_replicated else None,
            scores,
            not_judged=f"no setting has {FEWEST_REPEATS} seeds" if is_left_out else None,
            trials=dict.fromkeys(scores, trials[name][choice.settings]),
            edges=list(_edges(settings, tried)),
        )

    summary = Summary(
        findings,
        assessment.verdict,
        spent=len(records),
        needed=needed_runs(assessment.choices, assessment.groups, runs.settings),
        size=f"{count(len(runs.rows), 'run')} made elsewhere",
        method=" ".join(_method(assessment, options)) if assessment.verdict else "",
        scope=_SCOPE,
        notes=[*runs.notes, *_notes_on_runs(runs.rows, assessment), *_notes_on_choices(assessment)],
    )
    return StudyRecord(
        TaskFacts.of_own_loop(runs.table.name, runs.metric, options.higher_is_better),
        contenders,
        planned_repeats=max(len(finding.scores) for finding in findings.values()),
        trials=max(facts.trials for facts in contenders),
        seed=0,
        baseline=options.baseline,
        environment={},
        sequential=options.sequential,
        runs=records,
        design={"kind": "imported", "settings": runs.settings, "needed": [vars(each) for each in summary.needed]},
        summary=summary,
    )


def _interval(scores: list[float], among: int, options: VerdictOptions) -> Interval:
    """Wider on the worse side, by as much as choosing the best of several settings may have flattered the mean."""
    mean, spread = map(float, mean_and_spread(np.array(scores)))
    better, worse = (spread * margin_factor(len(scores), ERROR_RATE / 2 / n, options.sequential) for n in (1, among))
    below, above = (worse, better) if options.higher_is_better else (better, worse)
    return Interval(mean, mean - below, mean + above)


def _tried_values(names: list[str], rows: list[Row]) -> dict[str, list[Any]]:
    """The values of each setting that one optimizer has several of. Pruned and diverged runs tried theirs too."""
    columns = zip(*(row.settings for row in rows), strict=True)
    tried = ([value for value in dict.fromkeys(column) if value is not None] for column in columns)
    return {name: values for name, values in zip(names, tried, strict=True) if len(values) > 1}


def _dimension(values: list[Any]) -> Dimension:
    if all(type(value) in (int, float) for value in values):
        low, high = min(values), max(values)
        return Dimension(f"{len(values):,} values from {low:.3g} to {high:.3g}", low, high)
    return Dimension(listing(list(map(str, values)), most=7))


def _edges(best: dict[str, Any], tried: dict[str, list[Any]]) -> Iterator[Edge]:
    """The best of two values is always at an end, which is worth saying only of the learning rate."""
    for name, values in tried.items():
        space, value = _dimension(values), best.get(name, 0)
        if value != 0 and value in (space.low, space.high) and (name == "lr" or len(values) > 2):  # 0 is a true limit.
            yield Edge(name, "low" if value == space.low else "high", value)


def _notes_on_runs(rows: list[Row], assessment: Assessment) -> Iterator[str]:
    for ending, text in _LEFT_OUT.items():
        if names := [row.optimizer for row in rows if row.ending == ending]:
            yield text.format(_tally(names))
    alike = (same for tried in assessment.groups.values() for runs in tried.values() for same in runs.values())
    if again := [row.optimizer for same in alike for row in same[1:]]:
        yield (
            f"Rows that repeat an optimizer, setting and seed count as one run, by their mean: {_tally(again)}. If a "
            "column tells them apart, name it with --setting or --seed."
        )


def _notes_on_choices(assessment: Assessment) -> Iterator[str]:
    choices = assessment.choices
    if names := listing([name for name, choice in choices.items() if choice.rival], most=6):
        yield f"Other settings of {names} scored better than those shown, but on too few seeds to be judged."
    if names := listing([name for name, choice in choices.items() if choice.spent_seeds], most=6):
        yield f"The seeds that picked the settings to run again would flatter them, and are left out for {names}."
    tried = {name: len(assessment.groups[name]) for name in choices}
    if tried and max(tried.values()) >= 2 * min(tried.values()):
        most, fewest = max(tried, key=tried.__getitem__), min(tried, key=tried.__getitem__)
        yield f"Tuning was unequal: {most} had {count(tried[most], 'setting')}, and {fewest} had {tried[fewest]:,}."
    if not all(_are_paired(assessment)):
        yield "Optimizers whose seeds differ too much are compared unpaired, which takes more runs."


def _are_paired(assessment: Assessment) -> list[bool]:
    names = [assessment.verdict.leader, *assessment.verdict.leads] if assessment.verdict else []
    scores, diverged = assessment.scores, {name: assessment.choices[name].diverged_seeds for name in names}
    return [bool(shared_seeds(scores[a], scores[b], diverged[a] + diverged[b])) for a, b in combinations(names, 2)]


def _tally(names: Iterable[str]) -> str:
    return listing([f"{number:,} of {name}" for name, number in sorted(Counter(names).items())], most=8)


def _method(assessment: Assessment, options: VerdictOptions) -> Iterator[str]:
    tests = {True: "paired t-tests on shared seeds", False: "Banerjee's unpaired t-tests"}
    used = listing([test for is_paired, test in tests.items() if is_paired in _are_paired(assessment)])
    yield f"The tests were one-sided{' and anytime-valid' if options.sequential else ''}: {used}."
    rivals = sum(choice.is_replicated for choice in assessment.choices.values())
    yield f"A winner had to beat every rival at level 0.025, and the bound on regret used level 0.05/{rivals}."
    if any(len(tried) > 1 for tried in assessment.groups.values()):
        yield (
            "Each optimizer took part with the setting that had the best mean, of those with three seeds or more. "
            "The level for its leads was divided by the number of settings that competed on those seeds (Bonferroni)."
        )
    if any(choice.diverged_seeds for choice in assessment.choices.values()):
        yield (
            "A diverged run scored below all others, but the leader also won if it beat every rival with the rivals' "
            "diverged runs raised to their worst finished score."
        )
