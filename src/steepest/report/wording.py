"""A study's size, scope and caveats, in plain words."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from steepest.analysis import Analysis
from steepest.analysis.differences import differences
from steepest.records import LENGTHS
from steepest.report.units import count, listing, setting

_MOST_VALUES = 4  # of a setting, in a line


def subtitle(analysis: Analysis) -> str:
    """The size of the study, and what it ran on."""
    study = analysis.study
    is_tuned = study.trials and (study.pilot or any(facts.space or facts.trials > 1 for facts in study.contenders))
    if study.is_budgeted:
        tuning = f"{analysis.spent('tune'):,} to tune" if study.trials else "no tuning"
        runs = f"{len(study.runs):,} of {count(study.design['budgets'][-1], 'run')}"
        size = f"{runs} ({tuning}, {analysis.spent('confirm'):,} to confirm)"
    else:
        repeats = count(study.complete_repeats, "repeat")
        if study.complete_repeats < study.planned_repeats:
            repeats = f"{study.complete_repeats:,} of {count(study.planned_repeats, 'repeat')}"
        size = f"{repeats}, {count(study.trials, 'trial') if is_tuned else 'no tuning'}"
    device = f", on {study.environment['device']}" if study.environment.get("device") else ""
    better = f"{'higher' if study.task.higher_is_better else 'lower'} {study.task.metric} is better"
    return f"{count(len(study.contenders), 'optimizer')}, {size}{device}; {better}"


def scope(analysis: Analysis) -> str:
    """What a verdict does not cover."""
    study = analysis.study
    if study.is_budgeted:
        found = "the settings found, not the best that each optimizer could do" if study.trials else "these settings"
        return f"The verdict is about {found}, on this task. It assumes that the seeds show the failures that occur."
    text = "The verdict is about this task, data and budget, and assumes that the repeats show the failures that occur."
    if study.sequential:
        text += " The study was cut short, extended or is still running, so a stricter, sequential test was used."
    return text


def unlike(analysis: Analysis) -> str:
    """The settings in which the contenders differ, in a line; "" if there are none."""

    def spelled_out(key: str, groups: list[tuple[Any, list[str]]]) -> str:
        if len(groups) > _MOST_VALUES or len(analysis.standings) > 2 * _MOST_VALUES:
            return key
        return f"{key} ({'; '.join(f'{listing(names, most=3)} {setting(value)}' for value, names in groups)})"

    parts = [spelled_out(*each) for each in differences(analysis.study.contenders).items()]
    return f"Settings that differ: {', '.join(parts)}." if parts else ""


def ways(analysis: Analysis) -> str:
    """The fast ways that were used, and why the others were not; "" if none was considered."""
    study = analysis.study
    runs = study.pilot + study.runs
    uses = Counter(way for run in runs for way in run.outcome.ways)
    uses.update(dict.fromkeys((way for way, why in study.task.ways.items() if not why), 0))
    used = [way + f" ({times:,} of {count(len(runs), 'run')})" * (0 < times < len(runs)) for way, times in uses.items()]
    unused = _grouped((why.rstrip("."), way) for way, why in study.task.ways.items() if way not in uses)
    reasons = "; ".join(f"{names} ({why})" for why, names in unused)
    if not used and not reasons:
        return ""
    return f"Fast ways used: {listing(used) or 'none'}." + f" Not used: {reasons}." * bool(reasons)


def caveats(analysis: Analysis) -> list[str]:
    """What could make the ranking mislead."""
    study = analysis.study
    notes = list(study.task.notes)
    if study.scale == "log":
        notes.append(
            "Scores are judged by their logarithms: a gap of 0.3 is a factor of 2, and one of 1 a factor of 10."
        )
    for rule, names in _grouped((facts.same_rule_as, facts.name) for facts in study.contenders if facts.same_rule_as):
        notes.append(f"This model has no hidden matrix, so these are the same rule as {rule}: {names}.")
    adams = [facts for facts in study.contenders if facts.is_adamw and not facts.same_rule_as]
    if len({facts.factory.endswith("W") for facts in adams}) > 1:
        names = listing([facts.name for facts in adams], most=6)
        notes.append(f"{names} are the same rule here: only a decay that is added to the gradient sets them apart.")
    if study.is_budgeted and not study.design["ended"] and analysis.verdict:
        notes.append("The study is not finished. Its verdict so far holds; running it again carries on.")
    has_curves = any(len(each.held_out_curve.x) > 1 for each in analysis.ranked)
    if study.target is not None and study.axis not in LENGTHS and analysis.ranked and not has_curves:
        notes.append(
            "There are no speed-ups to the target, as the runs have no curves. Have each give its score as it trains, "
            "or vary steps."
        )
    if analysis.void:
        notes.append(
            f"The metric was undefined for everyone in {count(analysis.void, 'repeat')}, which counts for none."
        )
    if not study.is_budgeted and study.trials > 1 and _has_one_score(analysis):
        notes.append("Each run had one score, so the best of a repeat's trials flatters a noisy optimizer.")
    notes += on_standings(analysis)
    if analysis.longer:
        shared, longer = count(analysis.repeats, "repeat"), listing(analysis.longer, most=10)
        notes.append(f"Optimizers are ranked over the {shared} that all of them have. There are more of {longer}.")
    if refusers := [each.name for each in analysis.ranked if each.failures]:
        stage = "tuning" if study.is_budgeted else "pilot"
        notes.append(f"Some {stage} runs of {listing(refusers, most=10)} failed; report.html has the tracebacks.")
    notes += _unscored(analysis)
    if stuck := [each.name for each in analysis.ranked if each.kept and not each.learned]:
        notes.append(f"No better than the untrained model: {listing(stuck, most=10)}.")
    if analysis.tuned_more:
        names = listing([f"{each.name} ({', '.join(each.facts.space)})" for each in analysis.tuned_more], most=6)
        notes.append(f"More settings were tuned for {names} than for others, with the same number of runs.")
    return notes


def on_standings(analysis: Analysis) -> Iterator[str]:
    """The caveats that do not depend on how the runs came about."""
    for reason, names in _grouped((each.not_judged, each.name) for each in analysis.standings if each.not_judged):
        yield f"Not judged: {names} ({reason})."
    if analysis.verdict and analysis.study.baseline not in (None, *(each.name for each in analysis.ranked)):
        yield f"There are no gaps to the baseline, as {analysis.study.baseline} has no scores."
    edges = (
        ((edge.name, edge.side), f"{each.name} ({setting(edge.bound)})")
        for each in analysis.ranked
        for edge in each.edges
    )
    for (name, side), names in _grouped(edges):
        yield f"The best {name} is at the {side} end of the search for {names}. A wider one may score better."


def _has_one_score(analysis: Analysis) -> bool:
    tuned = [run.outcome for each in analysis.ranked if each.facts.space for run in each.kept]
    return len(tuned) > 5 and all(outcome.val in (None, outcome.test) for outcome in tuned)


def _unscored(analysis: Analysis) -> Iterator[str]:
    study, ranked = analysis.study, analysis.ranked
    unit = "seed" if study.is_budgeted else "repeat"
    has_untrained = any(outcome.test is not None for outcome in study.untrained)
    rule = f"such a {unit} scores {'as the untrained model' if has_untrained else 'worse than any run did'}"
    for (lost, of), names in _grouped(((e.lost_repeats, len(e.scores)), e.name) for e in ranked if e.lost_repeats):
        who = names if study.is_budgeted else f"Every run of {names}"
        yield f"{who} diverged in {lost} of {count(of, unit)}; {rule}."
    for times, names in _grouped((each.undefined_repeats, each.name) for each in ranked if each.undefined_repeats):
        yield f"{names} trained soundly, but the metric was undefined in {count(times, unit)}; {rule}."


def _grouped(pairs: Iterable[tuple[Any, str]]) -> Iterator[tuple[Any, str]]:
    """Each distinct key, with the names that have it."""
    groups = defaultdict(list)
    for key, name in pairs:
        groups[key].append(name)
    return ((key, listing(names, most=10)) for key, names in groups.items())
