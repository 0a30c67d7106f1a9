"""A study's verdict in plain words: what to use, what it gains, what is in doubt, and what would settle that."""

from collections.abc import Iterator
from statistics import fmean

from steepest.analysis import Analysis
from steepest.records import UNTOUCHED
from steepest.report.blocks import Answer
from steepest.report.speed import cost_of_the_leader
from steepest.report.units import Units, count, listing
from steepest.stats import FEWEST_REPEATS, MOST_FORECAST_REPEATS, Verdict


def answer(analysis: Analysis) -> Answer:
    """Which optimizer to use, and how sure that is."""
    ranked, verdict, units = analysis.ranked, analysis.verdict, Units.of(analysis)
    if not ranked:
        return _nothing_scored(analysis)
    if not any(standing.kept for standing in ranked):
        return _NOTHING_TRAINED
    best = ranked[0]
    score = f"mean {units.split}{units.metric} is {units.score(best.mean)}"
    if sum(not standing.not_judged for standing in analysis.standings) == 1:
        return Answer(f"Only {best.name} was scored, so there is nothing to compare.", [f"Its {score}."])
    if not best.kept:
        return Answer("No optimizer beat the untrained model.", [f"The untrained model's {score}."])
    if verdict is None:
        fewest = min(len(standing.scores) for standing in analysis.standings if not standing.not_judged)
        need = f"A verdict needs {FEWEST_REPEATS} {_unit(analysis)}s of each optimizer, and one has only {fewest}"
        return Answer(f"No verdict: {best.name} leads, but that may be chance.", [f"Its {score}. {need}."])
    closest = min(ranked[1:], key=lambda standing: standing.rank or 0).name
    lead = _lead(analysis, closest)
    level = f"{units.gap(lead)} {'better' if lead > 0 else 'worse'} than {closest}'s" if lead else f"as is {closest}'s"
    gains = [*_gains(analysis, verdict, units), *_against_baseline(analysis, verdict), *cost_of_the_leader(analysis)]
    if verdict.winner is not None:
        rivals = "every rival" if len(ranked) == len(analysis.standings) else "every rival that was judged"
        proof = f"Its {score}, {level}, and with 95% confidence it beats {rivals}."
        return Answer(f"Use {best.name}: it is the winner.", [proof, *gains])
    details = [f"Its {score}, {level}.", *gains, " ".join(_doubt(analysis, verdict, units))]
    if verdict.more_repeats == 0:
        return Answer(f"Use {best.name}: it leads, and no other can be much better.", details)
    return Answer(f"Use {best.name}: it leads, but there is no clear winner.", [*details, _outlook(analysis, verdict)])


_NOTHING_TRAINED = Answer(
    "No optimizer trained the model: every run diverged.", ["Check the data and the loss for NaN."]
)


def _nothing_scored(analysis: Analysis) -> Answer:
    study = analysis.study
    endings = {run.outcome.status for run in study.runs}
    if analysis.void:
        return Answer("No verdict: the metric was undefined in every run.", ["Training was sound. Check the metric."])
    if study.is_budgeted and study.design["ended"] and endings == {"diverged"}:
        return _NOTHING_TRAINED
    if analysis.repeats or (study.is_budgeted and study.design["ended"]):
        return Answer("No verdict: no optimizer could be scored.")
    if study.is_budgeted:
        return Answer(
            "No verdict yet: no confirming run has ended.", [f"Tuning has made {count(len(study.runs), 'run')}."]
        )
    pilot = [f"The pilot has made {count(len(study.pilot), 'run')}."] if study.pilot else []
    return Answer("No verdict: no repeat is complete.", pilot)


def _unit(analysis: Analysis) -> str:
    return "seed" if analysis.study.is_budgeted or analysis.study.is_imported else "repeat"


def _lead(analysis: Analysis, name: str) -> float:
    """How much better the leader is, on the seeds that both had."""
    if analysis.verdict and name in analysis.verdict.leads:
        return analysis.verdict.leads[name].mean
    rival = next(standing for standing in analysis.ranked if standing.name == name)
    gap = fmean(own - other for own, other in zip(analysis.ranked[0].scores, rival.scores, strict=False))
    return gap if analysis.study.task.higher_is_better else -gap


def _gains(analysis: Analysis, verdict: Verdict, units: Units) -> Iterator[str]:
    baseline, names = analysis.study.baseline, [standing.name for standing in analysis.ranked]
    for name, title in {baseline: f"the baseline, {baseline}", UNTOUCHED: "your untouched script"}.items():
        if name == verdict.leader:
            yield f"No other did better than {title}."
        elif name is not None and name in names:
            lead = _lead(analysis, name)
            text = f"It {'gains' if lead >= 0 else 'loses'} {units.gap(lead)} {'over' if lead >= 0 else 'to'} {title}"
            if name in verdict.shortlist:
                yield f"{text}, but that may be chance."
            elif name in verdict.leads and verdict.leads[name].least > 0:
                yield f"{text}; with 95% confidence, at least {units.gap(min(verdict.leads[name].least, lead))}."
            else:
                yield f"{text}."


def _against_baseline(analysis: Analysis, verdict: Verdict) -> Iterator[str]:
    if not verdict.gaps or analysis.study.is_budgeted:
        return
    above = [name for name, gap in verdict.gaps.items() if gap.low > 0]
    below = [name for name, gap in verdict.gaps.items() if gap.high < 0]
    better, worse = (above, below) if analysis.study.task.higher_is_better else (below, above)
    why = ""
    if verdict.winner in verdict.gaps and verdict.winner not in better:
        better.insert(0, verdict.winner)
        why = f" The interval of {verdict.winner}'s gap reaches zero only as it is widened to hold for all gaps."
    yield (
        f"Shown to beat the baseline, {analysis.study.baseline}: {listing(better, most=6) or 'none'}. "
        f"Shown to be worse: {listing(worse, most=6) or 'none'}.{why}"
    )


def _doubt(analysis: Analysis, verdict: Verdict, units: Units) -> Iterator[str]:
    rivals = [name for name in verdict.shortlist if name != verdict.leader]
    yield f"Still on the shortlist: {listing(rivals, most=8)}."
    if verdict.challenger is None:
        yield "With 95% confidence no other is better."
    else:
        small = ", so more runs are not worth their cost" * (verdict.more_repeats == 0)
        yield f"With 95% confidence no other beats {verdict.leader} by more than {units.gap(verdict.regret)}{small}."
        spans = {standing.name: max(standing.scores) - min(standing.scores) for standing in analysis.ranked}
        if spans[verdict.challenger] > 5 * spans[verdict.leader] and verdict.more_repeats != 0:
            yield f"It is the erratic scores of {verdict.challenger} that make this bound so wide."
    ranks = {standing.name: standing.rank or 0 for standing in analysis.ranked}
    first_beaten = min((name for name in ranks if name not in verdict.shortlist), key=ranks.__getitem__, default=None)
    if first_beaten is not None and (erratic := [name for name in rivals if ranks[name] > ranks[first_beaten]]):
        yield (
            f"{listing(erratic, most=4)} scored worse than {first_beaten}, which is beaten, but varied too much from "
            f"{_unit(analysis)} to {_unit(analysis)} to be ruled out."
        )


def _outlook(analysis: Analysis, verdict: Verdict) -> str:
    aim = f"name a winner or bring that bound under {Units.of(analysis).gap(verdict.negligible)}"
    if verdict.more_repeats is None:
        return f"It would take over {MOST_FORECAST_REPEATS:,} more {_unit(analysis)}s to {aim}."
    more = int(float(f"{verdict.more_runs or verdict.more_repeats:.2g}"))
    if not analysis.study.is_budgeted:
        return f"About {count(more, f'more {_unit(analysis)}')} would {aim}, if the gaps stay as they are."
    text = f"About {count(more, 'more run')} would {aim}, if the gaps stay as they are"
    budget = len(analysis.study.runs) + more
    if budget <= analysis.study.design["budgets"][-1]:
        return f"{text}."
    return f"{text}: run it again with a budget of {budget} runs, which reuses these."
