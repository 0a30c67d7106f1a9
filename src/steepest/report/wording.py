"""Says a study's size, progress, scope and caveats in plain words."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from steepest.analysis import Analysis, Standing
from steepest.analysis.scores import score_of
from steepest.analysis.words import count, listing
from steepest.records import LENGTHS
from steepest.report.units import format_time, setting


def subtitle(analysis: Analysis) -> str:
    """Say how large the study is, and what it ran on."""
    study = analysis.study
    device = f", on {study.environment['device']}" if study.environment.get("device") else ""
    better = f"{'higher' if study.task.higher_is_better else 'lower'} {study.task.metric} is better"
    return f"{count(len(study.contenders), 'optimizer')}, {analysis.summary.size or _spent(analysis)}{device}; {better}"


def _spent(analysis: Analysis) -> str:
    spent, budget, runs = analysis.summary.spent, analysis.summary.budget, analysis.study.runs
    if budget is None:
        return count(len(runs), "run")
    # An earlier call may have had a larger budget.
    text = f"{round(spent, 1):g} {'runs' if spent > budget else 'of ' + count(budget, 'run')} spent"
    short = sum(run.length < 1 for run in runs)
    return f"{text} ({len(runs) - short:,} whole, {short:,} short)" if short else text


def activity(analysis: Analysis) -> str | None:
    """Say what is running, what is spent and how much time is left, if the study is running."""
    if (now := analysis.study.activity) is None:
        return None
    text = f"The study is running, as of {time.strftime('%Y-%m-%d %H:%M')}. "
    text += f"It has spent {round(now.spent, 1):g} runs, and has up to {round(now.left, 1):g} left"
    if now.expected_end is not None and (seconds := now.expected_end - time.time()) > 0:
        text += f", which take about {format_time(seconds)}"
    return f"{text}. Now training: {'; '.join(now.running)}." if now.running else f"{text}."


def scope(analysis: Analysis) -> str | None:
    """Say what the verdict does not cover, if there is a verdict."""
    usual = (
        "The verdict is about this task and length of training. It assumes that the seeds show the failures that occur."
    )
    return analysis.summary.scope or usual if analysis.verdict and len(analysis.ranked) > 1 else None


def differences(analysis: Analysis) -> dict[str, list[tuple[Any, list[str]]]]:
    """Find the settings in which the optimizers were not alike, with each value and the optimizers that had it.

    A setting that an optimizer does not have is no difference, unless it was given or tuned for another. The settings
    of runs that were made elsewhere, which have no factory, are not known.
    """
    contenders = [facts for facts in analysis.study.contenders if facts.factory]
    chosen = {key for facts in contenders for key in (*facts.fixed, *facts.space)}
    groups: dict[str, dict[str, tuple[Any, list[str]]]] = defaultdict(dict)
    for facts in contenders:
        own = {"schedule": facts.schedule} | facts.defaults | facts.fixed | dict.fromkeys(facts.space, "tuned")
        if own.get("weight_decay"):
            own["decay on"] = facts.parameters
        for key, value in own.items():
            groups[key].setdefault(repr(value or 0), (value, []))[1].append(facts.name)
    found = {}
    for key, by_value in groups.items():
        value, names = next(iter(by_value.values()))
        if len(by_value) > 1 or (value and key in chosen and len(names) < len(contenders)):
            found[key] = sorted(by_value.values(), key=lambda group: -len(group[1]))
    return found


def settings_that_differ(analysis: Analysis) -> str | None:
    """Name the settings in which the optimizers differ, with their values where those are few."""
    parts = []
    for key, groups in differences(analysis).items():
        values = "; ".join(f"{listing(names, most=3)} {setting(value)}" for value, names in groups)
        parts.append(key if len(groups) > 4 or len(analysis.standings) > 8 else f"{key} ({values})")
    return f"Settings that differ: {', '.join(parts)}." if parts else None


def training_speedups(analysis: Analysis) -> str | None:
    """Say what made the study's runs train faster, and why the other means were not used."""
    runs, considered = analysis.study.pilot + analysis.study.runs, analysis.study.task.ways
    uses = Counter(way for run in runs for way in run.outcome.ways)
    uses.update({way: 0 for way, why in considered.items() if not why})
    used = [f"{way} ({n:,} of {count(len(runs), 'run')})" if 0 < n < len(runs) else way for way, n in uses.items()]
    unused = _grouped((why.rstrip("."), way) for way, why in considered.items() if way not in uses)
    if reasons := "; ".join(f"{names} ({why})" for why, names in unused):
        return f"Training speed-ups used: {listing(used) or 'none'}. Not used: {reasons}."
    return f"Training speed-ups used: {listing(used)}." if used else None


def caveats(analysis: Analysis) -> list[str]:
    """Say what could make the ranking mislead."""
    return [*_on_study(analysis), *analysis.summary.notes, *on_standings(analysis), *_on_runs(analysis)]


def _on_study(analysis: Analysis) -> Iterator[str]:
    study = analysis.study
    yield from study.task.notes
    if not analysis.summary.has_ended and analysis.verdict:
        yield "The study is not finished, and this is its verdict so far."
    if study.scale == "log":
        yield "Scores are judged by their logarithms: a gap of 0.3 is a factor of 2, and one of 1 a factor of 10."
    for other, names in _grouped((facts.same_rule_as, facts.name) for facts in study.contenders if facts.same_rule_as):
        yield f"This model has no hidden matrix, so these are the same optimizer as {other}: {names}."
    adams = [facts for facts in study.contenders if facts.is_adamw and not facts.same_rule_as]
    if len({facts.factory.endswith("W") for facts in adams}) > 1:
        names = listing([facts.name for facts in adams], most=6)
        yield f"{names} are the same optimizer here: only a decay that is added to the gradient sets them apart."
    has_curves = any(len(run.outcome.curves.held_out_metric) > 1 for run in study.runs)
    if study.target is not None and study.axis not in LENGTHS and analysis.ranked and not has_curves:
        yield (
            "There are no speed-ups to the target, as the runs have no curves. Have each run give its score as it "
            "trains, or vary steps."
        )


def on_standings(analysis: Analysis) -> Iterator[str]:
    """Say which optimizers are not judged, and whose best settings may lie beyond those that were tried."""
    reasons = ((own.finding.not_judged, own.name) for own in analysis.standings if own.finding.not_judged)
    for reason, names in _grouped(reasons):
        yield f"Not judged: {names} ({reason})."
    if analysis.verdict and analysis.study.baseline not in (None, *(standing.name for standing in analysis.ranked)):
        yield f"There are no gaps to the baseline, as {analysis.study.baseline} has no scores."
    sides = defaultdict(list)
    for standing in analysis.ranked:
        for edge in standing.finding.edges:
            sides[edge.name, f"{standing.name} ({setting(edge.bound)})"].append(edge.side)
    for (name, ends), names in _grouped(((name, tuple(ends)), who) for (name, who), ends in sides.items()):
        if len(ends) > 1:
            yield f"Only one {name} has been tried for {names}."
        else:
            yield f"The best {name} is at the {ends[0]} end of the search for {names}. A wider search may score better."


def _on_runs(analysis: Analysis) -> Iterator[str]:
    ranked, unit = analysis.ranked, analysis.summary.unit
    unconfirmed = [standing for standing in ranked if not standing.finding.is_confirmed]
    for is_untested, names in _grouped((analysis.is_untested(standing), standing.name) for standing in unconfirmed):
        text = f"No run on a fresh seed confirms the score of {names}. It is estimated from tuning runs"
        yield f"{text}, which see only the validation data." if is_untested else f"{text}."
    if failing := [standing.name for standing in ranked if any(run.outcome.error for run in standing.failures)]:
        yield f"Some runs of {listing(failing, most=10)} failed, and count in no score. report.html has the errors."

    has_untrained = any(outcome.test is not None for outcome in analysis.study.untrained)
    rule = f"such a {unit} scores {'as the untrained model' if has_untrained else 'worse than any run did'}"
    unscored = []
    for standing in ranked:
        undefined = sum(run.outcome.status == "undefined" for run in standing.judged_runs)
        if diverged := len(standing.scores) - len(standing.kept) - undefined:
            unscored.append((f"diverged in {diverged} of {count(len(standing.scores), unit)}", standing.name))
        if undefined:
            unscored.append(
                (f"trained soundly, but the metric was undefined in {count(undefined, unit)}", standing.name)
            )
    for event, names in _grouped(unscored):
        yield f"{names} {event}; {rule}."

    if stuck := [standing.name for standing in ranked if standing.kept and _learned_nothing(analysis, standing)]:
        yield f"No better than the untrained model: {listing(stuck, most=10)}."
    fewest = min((len(standing.facts.space) for standing in ranked if standing.facts.space), default=0)
    if more := [f"{own.name} ({', '.join(own.facts.space)})" for own in ranked if len(own.facts.space) > fewest]:
        yield f"More settings were tuned for {listing(more, most=6)} than for others."


def _learned_nothing(analysis: Analysis, standing: Standing) -> bool:
    starts = {repeat: score_of(outcome) for repeat, outcome in enumerate(analysis.study.untrained)}
    untrained = np.array([starts.get(repeat) for repeat in sorted(standing.finding.scores)], dtype=float)
    return bool(analysis.study.task.sign * np.mean(standing.scores - untrained) <= 0)


def _grouped(pairs: Iterable[tuple[Any, str]]) -> Iterator[tuple[Any, str]]:
    """Give each distinct key of these (key, name) pairs, with a listing of the names that have it."""
    groups = defaultdict(list)
    for key, name in pairs:
        groups[key].append(name)
    return ((key, listing(names, most=10)) for key, names in groups.items())
