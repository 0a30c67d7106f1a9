"""Gives a study's verdict in plain words: what to use, what it gains, what is in doubt, and what would settle that."""

from collections.abc import Iterator
from math import ceil, isfinite

from steepest.analysis import Analysis, Standing
from steepest.analysis.speedups import length_of, time_ratio
from steepest.analysis.standing import seconds_by_repeat
from steepest.analysis.words import count, listing
from steepest.records import UNTOUCHED
from steepest.report.blocks import Answer
from steepest.report.units import Units, duration, setting
from steepest.stats import MOST_FORECAST_REPEATS, Verdict

_ALL_DIVERGED = Answer("No optimizer trained the model: every run diverged.", ["Check the data and the loss for NaN."])


def answer(analysis: Analysis) -> Answer:
    """Say which optimizer to use, and how sure that is."""
    ranked, verdict, units = analysis.ranked, analysis.verdict, Units(analysis)
    if not ranked:
        return _nothing_scored(analysis)
    if not any(standing.kept for standing in ranked):
        return _ALL_DIVERGED
    best = ranked[0]
    verb = "is" if best.finding.is_confirmed else "is estimated at"
    score = f"{units.split}{units.metric} {verb} {units.score(best.mean)}"
    if sum(not standing.finding.not_judged for standing in analysis.standings) == 1:
        if verdict and verdict.winner:
            return Answer(f"{_advice(best)}: it is the winner, as no other trained the model.", [f"Its {score}."])
        return Answer(f"Only {best.name} was scored, so there is nothing to compare.", [f"Its {score}."])
    if not best.kept:
        return Answer("No optimizer beat the untrained model.", [f"The untrained model's {score}."])
    if verdict is None or len(ranked) == 1:
        lack = "No verdict" if analysis.summary.has_ended else "No verdict yet"
        return Answer(f"{lack}: {best.name} leads, but that may be chance.", [f"Its {score}."])

    details = [*_gains(analysis, verdict, units), *_cost(analysis)]
    if verdict.winner is not None:
        rivals = "every rival" if len(ranked) == len(analysis.standings) else "every rival that was judged"
        proof = f"Its {score}, and with 95% confidence it beats {rivals}{_even_if_tuned(ranked[1:])}."
        # A verdict that knows no headroom says nothing of the settings beyond those tried.
        if names := listing([own.name for own in ranked[1:] if own.finding.edges and own.headroom is None], most=6):
            details.append(f"But the best settings of {names} lie at an edge of those tried. Tune further.")
        return Answer(f"{_advice(best)}: it is the winner.", [proof, *details])
    details = [f"Its {score}.", *details, " ".join(_doubt(analysis, verdict, units))]
    if _is_settled(verdict):
        return Answer(f"{_advice(best)}: it leads, and no other can be much better.", details)
    headline = f"{_advice(best)}: it leads, but there is no clear winner."
    if not analysis.summary.has_ended and analysis.summary.budget is not None:  # Tuning may yet turn it around.
        headline = f"So far {best.name} leads, but there is no clear winner."
    return Answer(headline, [*details, *_outlook(analysis, verdict, units)])


def _is_own(standing: Standing) -> bool:
    """Say whether this is the optimizer that the user's script builds."""
    return bool((standing.facts.script or {}).get("is_own"))


def _advice(best: Standing) -> str:
    if not _is_own(best) or best.name == UNTOUCHED:
        return f"Use {best.name}"
    lr = (best.finding.settings or {}).get("lr")
    return "Keep your own optimizer" + (f", at a learning rate of {setting(lr)}" if lr else "")


def _nothing_scored(analysis: Analysis) -> Answer:
    runs = analysis.study.pilot + analysis.study.runs
    endings = {run.outcome.status for run in analysis.study.runs}
    reasons = [standing.finding.not_judged for standing in analysis.standings]
    if "undefined" in endings and "ok" not in endings:
        return Answer("No verdict: the metric was undefined in every run.", ["Training was sound. Check the metric."])
    if not analysis.summary.has_ended and not all(reasons):
        ended = [f"The study has made {count(len(runs), 'run')}, but none gives a final score."] if runs else []
        return Answer("No verdict yet: no optimizer has a score.", ended)
    return _ALL_DIVERGED if endings == {"diverged"} else Answer("No verdict: no optimizer could be scored.")


def _is_settled(verdict: Verdict) -> bool:
    return verdict.more_repeats == 0 and verdict.regret <= verdict.negligible


def _even_if_tuned(rivals: list[Standing]) -> str:
    return ", even allowing for more tuning" if any(rival.headroom for rival in rivals) else ""


def _gains(analysis: Analysis, verdict: Verdict, units: Units) -> Iterator[str]:
    """Give one number for each rival that matters: the closest, the baseline and the untouched script."""
    rivals, baseline = analysis.ranked[1:], analysis.study.baseline
    closest = min(rivals, key=lambda rival: rival.rank or 0)
    for rival in rivals:
        titles = {baseline: f"the baseline, {rival.name}", UNTOUCHED: "your untouched script"}
        if rival.name == baseline and _is_own(rival):
            is_in_doubt = analysis.is_tuning_in_doubt(rival.name)
            tuning = ", at the best settings found so far" if is_in_doubt else ", once that is tuned"
            titles[baseline] = "your own optimizer" + (tuning if rival.facts.space else "")
        if rival.name in titles or rival is closest:
            yield _gain(analysis, verdict, rival, titles.get(rival.name, f"the closest rival, {rival.name}"), units)
    if analysis.summary.untouched is not None:
        yield f"Your script as it stands scored {units.score(analysis.summary.untouched)}, in one run."


def _gain(analysis: Analysis, verdict: Verdict, rival: Standing, title: str, units: Units) -> str:
    sign = analysis.study.task.sign
    lead = sign * ((analysis.ranked[0].mean or 0.0) - (rival.mean or 0.0))
    if rival.name in verdict.leads:
        lead = verdict.leads[rival.name].mean
    if lead == 0:
        return f"It is level with {title}."
    text = f"It gains {units.gap(lead)} over {title}" if lead > 0 else f"It loses {units.gap(lead)} to {title}"
    if rival.name in verdict.shortlist:
        return f"{text}." if analysis.summary.doubt == "tuning" else f"{text}, but that may be chance."
    gap = analysis.gaps.get(verdict.leader) if rival.name == analysis.study.baseline else None
    least, most = sorted((sign * gap.low, sign * gap.high)) if gap else (0.0, 0.0)
    if least > 0 and isfinite(most):
        return f"{text} (95% interval {units.difference(least)} to {units.difference(most)})."
    return f"{text} (with 95% confidence at least {units.difference(least)})." if least > 0 else f"{text}."


def _cost(analysis: Analysis) -> Iterator[str]:
    """Say what the leader costs beyond the baseline, or else beyond its closest rival, if that is much."""
    study, (leader, *rivals) = analysis.study, analysis.ranked
    other = min(rivals, key=lambda rival: (rival.name != study.baseline, rival.rank or 0))
    advice = ' With equal="time", it would get fewer steps.' if study.task.steps else ""
    own, theirs = leader.facts.step_seconds, other.facts.step_seconds
    if study.equal == "time":
        steps, others = length_of(study, leader) or 0, length_of(study, other) or 0
        yield f"That is at equal time, in which it takes {count(steps, 'step')} and {other.name} takes {others:,}."
    elif (slower := time_ratio(seconds_by_repeat(leader.kept), seconds_by_repeat(other.kept))) and slower.low > 0:
        if slower.low > 1 and slower.mean > 1.05:
            yield f"For the same steps it takes {slower.mean:.3g} times as long as {other.name}.{advice}"
    elif own and theirs and own > 2 * theirs and study.task.steps:
        yield (
            f"It costs more: its step() takes {duration(own)}, against {duration(theirs)} for {other.name}, which adds "
            f"{duration((own - theirs) * study.task.steps)} to a run of the same steps.{advice}"
        )


def _doubt(analysis: Analysis, verdict: Verdict, units: Units) -> Iterator[str]:
    rivals = [rival for rival in analysis.ranked[1:] if rival.name in verdict.shortlist]
    if rivals:
        yield f"The shortlist still has {listing([rival.name for rival in rivals], most=8)}."
    if analysis.summary.doubt == "tuning":
        yield "Only tuning leaves a doubt: the seeds cannot explain the lead, but seeds and headroom together can."
    if analysis.summary.doubt in ("tuning", "both"):
        yield from _headroom(analysis, rivals, units)

    if verdict.challenger is None and verdict.regret == 0:
        yield "With 95% confidence no other is better."
    elif analysis.bounds_a_gain(verdict.regret, analysis.ranked[0]):
        bound = f"With 95% confidence no other beats {verdict.leader} by more than {units.gap(verdict.regret)}"
        bound += _even_if_tuned(rivals)
        yield f"{bound}, so more runs are not worth their cost." if _is_settled(verdict) else f"{bound}."
    elif analysis.summary.doubt != "tuning":
        yield "The runs are too few to say how much better another may be."

    # A reader who compares the scores would otherwise take this for a mistake.
    beaten = next((rival for rival in analysis.ranked if rival.name not in verdict.shortlist), None)
    if beaten and (lower := [rival.name for rival in rivals if (rival.rank or 0) > (beaten.rank or 0)]):
        reason = f"varied too much from {analysis.summary.unit} to {analysis.summary.unit} to be ruled out"
        if analysis.summary.doubt is not None:
            reason = "had too few runs, too much noise or too much headroom to be ruled out"
        yield f"{listing(lower, most=4)} scored worse than {beaten.name}, which is beaten, but {reason}."


def _headroom(analysis: Analysis, rivals: list[Standing], units: Units) -> Iterator[str]:
    bounded = {rival.name: rival.headroom for rival in rivals if analysis.bounds_a_gain(rival.headroom, rival)}
    if gains := [f"{name} up to {units.gap(headroom)}" for name, headroom in bounded.items() if headroom]:
        yield f"More tuning could gain {listing(gains, most=4)}."
    if unbounded := [rival.name for rival in rivals if rival.name not in bounded]:
        yield f"The runs do not show how much more tuning could gain {listing(unbounded, most=6)}."


def _outlook(analysis: Analysis, verdict: Verdict, units: Units) -> Iterator[str]:
    """Say what would settle the doubt."""
    summary, aim = analysis.summary, "name a winner"
    if analysis.bounds_a_gain(verdict.regret, analysis.ranked[0]) and verdict.negligible:
        aim += f" or bring that bound under {units.gap(verdict.negligible)}"
    if summary.budget is None:
        more, noun = verdict.more_repeats, f"more {summary.unit}"
    else:
        more, noun = verdict.more_runs, "more run"
    if more:
        more = int(float(f"{more:.2g}"))
        text = f"About {count(more, noun)} would {aim}, if the gaps stay as they are"
        if summary.budget is not None and (budget := ceil(summary.spent + more)) > summary.budget:
            text += f": run it again with a budget of {budget} runs, which reuses these"
        yield f"{text}."
    elif summary.budget is None:
        yield f"It would take over {count(MOST_FORECAST_REPEATS, noun)} to {aim}."
    elif summary.has_ended:
        yield "It is not known how many more runs would settle this. A larger budget reuses the runs so far."
