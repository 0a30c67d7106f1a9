"""A study's tables."""

from collections.abc import Iterator
from math import isclose
from statistics import fmean

from steepest.analysis import Analysis, Standing
from steepest.analysis.differences import differences
from steepest.analysis.speedups import length_of
from steepest.analysis.words import count, listing
from steepest.report.blocks import MISSING, Cell, Table
from steepest.report.units import Units, setting, settings
from steepest.stats import Verdict

HEADROOM = "Headroom is the most that more tuning could gain an optimizer."


def status(name: str, verdict: Verdict | None, rivals: int) -> str:
    """What the verdict calls one of `rivals` optimizers; empty if that is not on the shortlist."""
    if verdict is None or (rivals < 2 and name != verdict.winner) or name not in verdict.shortlist:
        return ""
    return "winner" if name == verdict.winner else "leader" if name == verdict.leader else "shortlist"


def ranking_table(analysis: Analysis, with_gaps: bool = True) -> Table:
    """The shortlist and then the rest, each best first. Columns with nothing in them are left out."""
    units, standings, study = Units.of(analysis), analysis.standings, analysis.study
    verdict, caption = analysis.verdict, [_scores_caption(analysis, units)]
    columns = [  # The verdict comes second, so that a phone shows it.
        ("optimizer", [each.name for each in standings]),
        ("verdict", [_verdict_word(analysis, each) for each in standings]),
        (units.split + units.label, [units.number(each.mean) for each in standings]),
    ]
    if leads := _leads_unlike_scores(analysis):
        columns.append(("vs leader, same seeds", [units.number(leads.get(each.name), "+") for each in standings]))
        caption.append("Each is compared with the leader on the seeds that both had.")
    else:
        columns.append(("95% interval", [units.limits(each.finding.interval) for each in standings]))
    if has_headroom(analysis):
        columns.append(("headroom", [_headroom(analysis, each, units) for each in standings]))
        caption.append(HEADROOM)
    if analysis.summary.unit == "seed":
        columns.append(("seeds", [str(len(each.finding.scores) or MISSING) for each in standings]))
    if study.equal == "time":
        columns.append(("steps", [f"{length_of(study, each):,}" for each in standings]))
    columns += [(name, [_further(each.metric(name)) for each in standings]) for name in analysis.metrics]
    if with_gaps and analysis.gaps:
        columns.append(
            (f"gap to {study.baseline}", [units.estimate(analysis.gaps.get(each.name)) for each in standings])
        )
        caption.append("The intervals of the gaps hold all at once.")
    columns.append(("lr", [setting((each.finding.settings or {}).get("lr", MISSING)) for each in standings]))

    rows = []
    for row, each in enumerate(standings):
        is_shortlisted = bool(status(each.name, verdict, len(analysis.ranked)))
        rows.append([Cell(texts[row], is_shortlisted and index < 3) for index, (_, texts) in enumerate(columns)])
    align = "ll".ljust(len(columns), "r")
    return Table([name for name, _ in columns], rows, align, " ".join(caption)).without_empty_columns()


def has_headroom(analysis: Analysis) -> bool:
    """Whether more tuning could gain any optimizer something, as far as the design can tell."""
    return any(each.headroom for each in analysis.standings) or analysis.summary.doubt in ("tuning", "both")


def _verdict_word(analysis: Analysis, standing: Standing) -> str:
    if standing.finding.not_judged:
        return "not judged"
    if analysis.verdict is None or not standing.scores:
        return ""
    rivals = len(analysis.ranked)
    return status(standing.name, analysis.verdict, rivals) or ("beaten" if rivals > 1 else "")


def _leads_unlike_scores(analysis: Analysis) -> dict[str, float]:
    """Each rival's score minus the leader's on shared seeds, but only if the scores themselves give other numbers."""
    leads = analysis.verdict.leads if analysis.verdict else {}
    gaps = {name: -analysis.study.task.sign * lead.mean for name, lead in leads.items()}
    means = {each.name: each.mean or 0.0 for each in analysis.ranked}
    best = next(iter(means.values()), 0.0)
    return {} if all(isclose(best + gap, means.get(name, best + gap)) for name, gap in gaps.items()) else gaps


def _headroom(analysis: Analysis, standing: Standing, units: Units) -> str:
    if not analysis.bounds_a_gain(standing.headroom, standing):
        return "unknown" if standing.scores else MISSING
    return units.number(standing.headroom)


def _further(mean: float | None) -> str:
    return MISSING if mean is None else f"{mean:#.4g}".rstrip(".")


def _scores_caption(analysis: Analysis, units: Units) -> str:
    task, unit = analysis.study.task, analysis.summary.unit
    scored = f"The {units.split}{task.metric}"
    if unit == "seed":
        text = f"{scored} on {task.name}, at each optimizer's recommended settings."
    else:
        text = f"{scored} on {task.name}: the mean of {count(analysis.repeats, unit)}."
    if not all(isclose(each.mean or 0.0, fmean(each.scores)) for each in analysis.ranked):
        text += " These are estimates, which allow for the luck of the seeds that each optimizer had."
    if analysis.verdict and len(analysis.ranked) > 1:
        text += " With 95% confidence the best optimizer is among those in bold."
    return text


def gaps_table(analysis: Analysis) -> Iterator[Table]:
    """The gaps to the baseline alone, if there are any."""
    if not (verdict := analysis.verdict) or not verdict.gaps:
        return
    units, baseline = Units.of(analysis), analysis.study.baseline
    rows = [[name, units.number(gap.mean, "+"), units.limits(gap, "+")] for name, gap in analysis.gaps.items()]
    caption, gap = "", verdict.gaps.get(verdict.leader)
    if gap != analysis.gaps.get(verdict.leader):
        caption = f"The gap of {verdict.leader} has no interval here, as the verdict bounds it more closely."
    elif gap and baseline in verdict.shortlist and not gap.low <= 0 <= gap.high:
        caption = f"These are the gaps at the settings found. The verdict asks for more, so {baseline} is not beaten."
    yield Table(
        ["optimizer", f"gap to {baseline}", "simultaneous 95% interval"], rows, "lrr", caption
    ).without_empty_columns()


def settings_table(analysis: Analysis) -> Iterator[Table]:
    """What was searched for each optimizer, and what came of it."""
    if not any(each.facts.space or each.finding.settings for each in analysis.standings):
        return
    more = {standing.name for standing in analysis.tuned_more}
    rows: list[list[str | Cell]] = []
    for each in analysis.standings:
        remarks = [f"{edge.name} at the {edge.side} end" for edge in each.finding.edges]
        if each.name in more:
            remarks.append("tuned more settings")
        searched = "; ".join(f"{name}: {dimension.description}" for name, dimension in each.facts.space.items())
        short = sum(run.length < 1 for run in each.runs)
        rows.append(
            [
                each.name,
                searched or MISSING,
                MISSING if each.finding.settings is None else settings(each.finding.settings) or "its defaults",
                f"{len(each.runs) - short:,} whole, {short:,} short" if short else f"{len(each.runs):,}",
                f"{each.diverged:,}",
                Cell("; ".join(remarks), strong=True),
            ]
        )
    yield Table(
        ["optimizer", "searched", "recommended", "runs", "diverged", ""], rows, "lllrrl"
    ).without_empty_columns()


def needed_table(analysis: Analysis) -> Iterator[str | Table]:
    """The runs that the user must make for a verdict, if there are any."""
    if needed := analysis.summary.needed:
        total = count(sum(len(each.seeds) for each in needed), "more run")
        yield f"{'To judge these too' if analysis.verdict else 'For a verdict'}, make at least {total} and add them:"
        rows = [
            [each.optimizer, settings(each.settings) or MISSING, ", ".join(map(str, each.seeds))] for each in needed
        ]
        yield Table(["optimizer", "settings", "seeds"], rows, "lll")


def differences_table(analysis: Analysis) -> Iterator[Table]:
    """Every setting in which the contenders were not alike."""
    rows = [
        [key if index == 0 else "", setting(value), listing(names)]
        for key, groups in differences(analysis.study.contenders).items()
        for index, (value, names) in enumerate(groups)
    ]
    if rows:
        caption = "What was neither given nor tuned is each class's own default."
        yield Table(["setting", "value", "optimizers"], rows, "lll", caption)
