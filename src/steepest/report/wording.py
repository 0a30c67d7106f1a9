"""A study's size, progress, scope and caveats, in plain words."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from steepest.analysis import Analysis, Standing
from steepest.analysis.differences import differences
from steepest.analysis.scores import score_of
from steepest.analysis.words import count, listing
from steepest.records import LENGTHS
from steepest.report.units import duration, setting

_MOST_VALUES = 4  # of a setting, in a line


def subtitle(analysis: Analysis) -> str:
    """The size of the study, and what it ran on."""
    study = analysis.study
    device = f", on {study.environment['device']}" if study.environment.get("device") else ""
    better = f"{'higher' if study.task.higher_is_better else 'lower'} {study.task.metric} is better"
    return f"{count(len(study.contenders), 'optimizer')}, {analysis.summary.size or _spent(analysis)}{device}; {better}"


def _spent(analysis: Analysis) -> str:
    summary, runs = analysis.summary, analysis.study.runs
    if summary.budget is None:
        return count(len(runs), "run")
    text = f"{round(summary.spent, 1):g} of {count(summary.budget, 'run')} spent"
    if summary.spent > summary.budget:  # An earlier call had a larger budget.
        text = f"{round(summary.spent, 1):g} runs spent"
    short = sum(run.length < 1 for run in runs)
    return f"{text} ({len(runs) - short:,} whole, {short:,} short)" if short else text


def activity(analysis: Analysis) -> Iterator[str]:
    """What is running, what is spent and the time left, while the study runs."""
    if (now := analysis.study.activity) is None:
        return
    text = f"The study is running, as of {time.strftime('%Y-%m-%d %H:%M')}. "
    text += f"It has spent {round(now.spent, 1):g} runs, and has up to {round(now.left, 1):g} left"
    if now.expected_end is not None and (seconds := now.expected_end - time.time()) > 0:
        text += f", which take about {duration(seconds, digits=2)}"
    yield f"{text}. Now training: {'; '.join(now.running)}." if now.running else f"{text}."


def scope(analysis: Analysis) -> str:
    """What a verdict does not cover."""
    return analysis.summary.scope or (
        "The verdict is about this task and length of training. It assumes that the seeds show the failures that occur."
    )


def unlike(analysis: Analysis) -> Iterator[str]:
    """The settings in which the contenders differ, in a line, if there are any."""

    def spelled_out(key: str, groups: list[tuple[Any, list[str]]]) -> str:
        if len(groups) > _MOST_VALUES or len(analysis.standings) > 2 * _MOST_VALUES:
            return key
        return f"{key} ({'; '.join(f'{listing(names, most=3)} {setting(value)}' for value, names in groups)})"

    if parts := [spelled_out(*each) for each in differences(analysis.study.contenders).items()]:
        yield f"Settings that differ: {', '.join(parts)}."


def training_speedups(analysis: Analysis) -> Iterator[str]:
    """What made the study's runs train faster, and why the other means were not used, if any was considered."""
    study = analysis.study
    runs = study.pilot + study.runs
    uses = Counter(way for run in runs for way in run.outcome.ways)
    uses.update(dict.fromkeys((way for way, why in study.task.ways.items() if not why), 0))
    used = [f"{way} ({n:,} of {count(len(runs), 'run')})" if 0 < n < len(runs) else way for way, n in uses.items()]
    unused = _grouped((why.rstrip("."), way) for way, why in study.task.ways.items() if way not in uses)
    reasons = "; ".join(f"{names} ({why})" for why, names in unused)
    if reasons:
        yield f"Training speed-ups used: {listing(used) or 'none'}. Not used: {reasons}."
    elif used:
        yield f"Training speed-ups used: {listing(used)}."


def caveats(analysis: Analysis) -> list[str]:
    """What could make the ranking mislead."""
    return [*_on_study(analysis), *analysis.summary.notes, *on_standings(analysis), *_on_runs(analysis)]


def _on_study(analysis: Analysis) -> Iterator[str]:
    study = analysis.study
    yield from study.task.notes
    if not analysis.summary.has_ended and analysis.verdict:
        yield "The study is not finished, and this is its verdict so far."
    if study.scale == "log":
        yield "Scores are judged by their logarithms: a gap of 0.3 is a factor of 2, and one of 1 a factor of 10."
    for rule, names in _grouped((facts.same_rule_as, facts.name) for facts in study.contenders if facts.same_rule_as):
        yield f"This model has no hidden matrix, so these are the same optimizer as {rule}: {names}."
    adams = [facts for facts in study.contenders if facts.is_adamw and not facts.same_rule_as]
    if len({facts.factory.endswith("W") for facts in adams}) > 1:
        names = listing([facts.name for facts in adams], most=6)
        yield f"{names} are the same optimizer here: only a decay that is added to the gradient sets them apart."
    has_curves = any(len(each.held_out_curve.x) > 1 for each in analysis.ranked)
    if study.target is not None and study.axis not in LENGTHS and analysis.ranked and not has_curves:
        yield (
            "There are no speed-ups to the target, as the runs have no curves. Have each give its score as it trains, "
            "or vary steps."
        )


def on_standings(analysis: Analysis) -> Iterator[str]:
    """Who is not judged, and whose best settings may lie beyond those that were tried."""
    reasons = ((each.finding.not_judged, each.name) for each in analysis.standings if each.finding.not_judged)
    for reason, names in _grouped(reasons):
        yield f"Not judged: {names} ({reason})."
    if analysis.verdict and analysis.study.baseline not in (None, *(each.name for each in analysis.ranked)):
        yield f"There are no gaps to the baseline, as {analysis.study.baseline} has no scores."
    sides = defaultdict(list)
    for each in analysis.ranked:
        for edge in each.finding.edges:
            sides[edge.name, f"{each.name} ({setting(edge.bound)})"].append(edge.side)
    for (name, ends), names in _grouped(((name, tuple(ends)), who) for (name, who), ends in sides.items()):
        if len(ends) > 1:
            yield f"Only one {name} has been tried for {names}."
        else:
            yield f"The best {name} is at the {ends[0]} end of the search for {names}. A wider one may score better."


def _on_runs(analysis: Analysis) -> Iterator[str]:
    ranked, unit = analysis.ranked, analysis.summary.unit
    unconfirmed = [each for each in ranked if not each.finding.is_confirmed]
    for is_untested, names in _grouped((analysis.is_untested(each), each.name) for each in unconfirmed):
        text = f"No run on a fresh seed confirms the score of {names}. It is estimated from tuning runs"
        yield f"{text}, which see only the validation data." if is_untested else f"{text}."
    if failing := [each.name for each in ranked if any(run.outcome.error for run in each.failures)]:
        yield f"Some runs of {listing(failing, most=10)} failed, and count in no score. report.html has the errors."

    has_untrained = any(outcome.test is not None for outcome in analysis.study.untrained)
    rule = f"such a {unit} scores {'as the untrained model' if has_untrained else 'worse than any run did'}"
    for (lost, of), names in _grouped(((e.lost_repeats, len(e.scores)), e.name) for e in ranked if e.lost_repeats):
        yield f"{names} diverged in {lost} of {count(of, unit)}; {rule}."
    for times, names in _grouped((each.undefined_repeats, each.name) for each in ranked if each.undefined_repeats):
        yield f"{names} trained soundly, but the metric was undefined in {count(times, unit)}; {rule}."

    if stuck := [each.name for each in ranked if each.kept and _learned_nothing(analysis, each)]:
        yield f"No better than the untrained model: {listing(stuck, most=10)}."
    if analysis.tuned_more:
        names = listing([f"{each.name} ({', '.join(each.facts.space)})" for each in analysis.tuned_more], most=6)
        yield f"More settings were tuned for {names} than for others."


def _learned_nothing(analysis: Analysis, standing: Standing) -> bool:
    starts = {repeat: score_of(outcome) for repeat, outcome in enumerate(analysis.study.untrained)}
    untrained = np.array([starts.get(repeat) for repeat in sorted(standing.finding.scores)], dtype=float)
    return bool(analysis.study.task.sign * np.mean(standing.scores - untrained) <= 0)


def _grouped(pairs: Iterable[tuple[Any, str]]) -> Iterator[tuple[Any, str]]:
    """Each distinct key, with the names that have it."""
    groups = defaultdict(list)
    for key, name in pairs:
        groups[key].append(name)
    return ((key, listing(names, most=10)) for key, names in groups.items())
