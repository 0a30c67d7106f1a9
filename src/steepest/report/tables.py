"""The tables of a study's report."""

from math import inf, isclose
from statistics import fmean

from steepest.analysis import Analysis, Standing
from steepest.analysis.speedups import Speedup, Speedups, length_of
from steepest.analysis.words import count, listing
from steepest.report.blocks import MISSING, Block, Cell, Table
from steepest.report.units import Units, setting, settings
from steepest.report.wording import differences
from steepest.stats import Interval

_WIDEST = 10  # A limit that is further than this factor from its speed-up says nothing, and is left out.


def ranking_table(analysis: Analysis, with_gaps: bool = True) -> Table:
    """List the shortlist and then the rest, each best first. Columns with nothing in them are left out."""
    units, standings, study = Units(analysis), analysis.standings, analysis.study
    caption = [_scores_caption(analysis, units)]
    columns = [  # The verdict comes second, so that a phone shows it.
        ("optimizer", [own.name for own in standings]),
        ("verdict", [_verdict_word(analysis, own) for own in standings]),
        (units.split + units.label, [units.number(own.mean) for own in standings]),
    ]
    if leads := _leads_unlike_scores(analysis):
        columns.append(("vs leader, same seeds", [units.number(leads.get(own.name), "+") for own in standings]))
        caption.append("Each optimizer is compared with the leader on the seeds that both had.")
    else:
        columns.append(("95% interval", [units.limits(own.finding.interval) for own in standings]))
    if explanation := headroom_caption(analysis):
        columns.append(("headroom", [_headroom(analysis, own, units) for own in standings]))
        caption.append(explanation)
    if analysis.summary.unit == "seed":
        columns.append(("seeds", [str(len(own.finding.scores) or MISSING) for own in standings]))
    if study.equal == "time":
        columns.append(("steps", [f"{length_of(study, own):,}" for own in standings]))
    for name in analysis.metrics:
        means = [own.metric(name) for own in standings]
        columns.append((name, [MISSING if mean is None else f"{mean:#.4g}".rstrip(".") for mean in means]))
    if with_gaps and analysis.gaps:
        columns.append((f"gap to {study.baseline}", [units.estimate(analysis.gaps.get(own.name)) for own in standings]))
        caption.append("The intervals of the gaps hold all at once.")
    columns.append(("lr", [setting((own.finding.settings or {}).get("lr", MISSING)) for own in standings]))

    rows = [
        [Cell(texts[row], own.name in analysis.shortlist and index < 3) for index, (_, texts) in enumerate(columns)]
        for row, own in enumerate(standings)
    ]
    align = "ll".ljust(len(columns), "r")
    return Table([name for name, _ in columns], rows, align, " ".join(caption)).without_empty_columns()


def headroom_caption(analysis: Analysis) -> str | None:
    """Say what headroom is, if more tuning could gain any optimizer something."""
    has_headroom = any(own.headroom for own in analysis.standings) or analysis.summary.doubt in ("tuning", "both")
    return "Headroom is the most that more tuning could gain an optimizer." if has_headroom else None


def _verdict_word(analysis: Analysis, standing: Standing) -> str:
    name, verdict = standing.name, analysis.verdict
    if standing.finding.not_judged:
        return "not judged"
    if not (verdict and analysis.shortlist and standing.scores):
        return ""
    if name == verdict.leader:
        return "winner" if verdict.winner else "leader"
    return "shortlist" if name in verdict.shortlist else "beaten"


def _leads_unlike_scores(analysis: Analysis) -> dict[str, float]:
    """Return each rival's score minus the leader's on shared seeds, if the scores themselves give other numbers."""
    leads = analysis.verdict.leads if analysis.verdict else {}
    gaps = {name: -analysis.study.task.sign * lead.mean for name, lead in leads.items()}
    means = {standing.name: standing.mean or 0.0 for standing in analysis.ranked}
    best = next(iter(means.values()), 0.0)
    return {} if all(isclose(best + gap, means.get(name, best + gap)) for name, gap in gaps.items()) else gaps


def _headroom(analysis: Analysis, standing: Standing, units: Units) -> str:
    if analysis.bounds_a_gain(standing.headroom, standing):
        return units.number(standing.headroom)
    return "unknown" if standing.scores else MISSING


def _scores_caption(analysis: Analysis, units: Units) -> str:
    task, unit = analysis.study.task, analysis.summary.unit
    text = f"The {units.split}{task.metric} on {task.name}"
    if unit == "seed":
        text += ", at each optimizer's recommended settings."
    else:
        text += f": the mean of {count(analysis.repeats, unit)}."
    if not all(isclose(standing.mean or 0.0, fmean(standing.scores)) for standing in analysis.ranked):
        text += " These are estimates, which allow for the luck of the seeds that each optimizer had."
    if analysis.shortlist:
        text += " With 95% confidence the best optimizer is among those in bold."
    return text


def gap_blocks(analysis: Analysis) -> list[Block]:
    """List the gaps to the baseline, with a sentence wherever they seem to disagree with the verdict."""
    if not (verdict := analysis.verdict) or not verdict.gaps:
        return []
    units, baseline = Units(analysis), analysis.study.baseline
    rows = [[name, units.number(gap.mean, "+"), units.limits(gap, "+")] for name, gap in analysis.gaps.items()]
    table = Table(["optimizer", f"gap to {baseline}", "simultaneous 95% interval"], rows, "lrr")
    remark, gap = None, verdict.gaps.get(verdict.leader)
    if gap != analysis.gaps.get(verdict.leader):
        remark = f"The gap of {verdict.leader} has no interval here, as that would say no more than the verdict."
    elif gap and baseline in verdict.shortlist and not gap.low <= 0 <= gap.high:
        remark = f"These are the gaps at the settings found. The verdict asks for more, so {baseline} is not beaten."
    return [table.without_empty_columns(), remark]


def speedup_blocks(found: Speedups | None, analysis: Analysis) -> list[Block]:
    """List the speed-ups that were `found` in a study, or in a suite whose longest study has this `analysis`."""
    if found is None:
        return []
    units, baseline = Units(analysis), found.baseline
    goal = (
        f"a {units.split if found.across_lengths else units.curve_split}{units.metric} of {units.score(found.target)}"
    )
    if analysis.study.target is None:
        goal += f", where {baseline} ends"
    columns = ["optimizer", "speed-up in steps", "95% interval", "speed-up in seconds", "95% interval"]
    rows, unbounded = [], []
    for name, speedup in found.by_name.items():
        estimate, limits = _speedup_cells(speedup, speedup.steps)
        if speedup.steps is None:
            estimate = "both at once" if speedup.own.is_early else "neither reaches"
        elif limits == MISSING and 0 < speedup.steps.mean < inf:
            unbounded.append(name)
        rows.append([name, estimate, limits, *_speedup_cells(speedup, speedup.seconds)])
    caption = "Speed-ups are read off the curves, which understates a gain if the learning rate decays."
    if found.across_lengths:
        caption = "Speed-ups are interpolated between whole runs, each tuned for its length."
    table = Table(columns, rows, "lrrrr", f"Above 1 means faster than {baseline}. {caption}")
    blocks: list[Block] = [f"Speed-ups over {baseline}, to {goal}:", table.without_empty_columns()]
    if names := listing(unbounded, most=6):
        blocks.append(f"The seeds are too few or too noisy to bound the speed-up of {names}.")
    if analysis.is_tuning_in_doubt(baseline):
        blocks.append(f"More tuning of {baseline} may shrink these speed-ups.")
    return blocks


def _speedup_cells(speedup: Speedup, value: Interval | None) -> tuple[str, str]:
    """Write a speed-up and its interval. A single limit is given only if it shows which optimizer is faster."""
    if value is None:
        return MISSING, MISSING
    mean, low, high = value
    bound = "over " if speedup.own.is_early else "under " if speedup.baseline.is_early else ""
    estimate = {0: "not reached", inf: "only it reaches"}.get(mean, f"{bound}{mean:.2f}x")
    centre = mean if 0 < mean < inf else 1.0
    has_low, has_high = low > centre / _WIDEST, high < centre * _WIDEST
    if has_low and has_high:
        return estimate, f"{low:.2f} to {high:.2f}"
    if has_low and low > 1:
        return estimate, f"over {low:.2f}"
    return estimate, f"under {high:.2f}" if has_high and high < 1 else MISSING


def settings_table(analysis: Analysis) -> Table | None:
    """List what was searched for each optimizer, and what came of it."""
    if not any(standing.facts.space or standing.finding.settings for standing in analysis.standings):
        return None
    rows = []
    for standing in analysis.standings:
        searched = "; ".join(f"{name}: {dimension.description}" for name, dimension in standing.facts.space.items())
        found, short = standing.finding.settings, sum(run.length < 1 for run in standing.runs)
        recommended = MISSING if found is None else settings(found) or "its defaults"
        runs = f"{len(standing.runs) - short:,} whole, {short:,} short" if short else f"{len(standing.runs):,}"
        rows.append([standing.name, searched or MISSING, recommended, runs, f"{standing.diverged:,}"])
    return Table(["optimizer", "searched", "recommended", "runs", "diverged"], rows, "lllrr").without_empty_columns()


def needed_blocks(analysis: Analysis) -> list[Block]:
    """List the runs that the user must make for a verdict, if there are any."""
    if not (needed := analysis.summary.needed):
        return []
    total = count(sum(len(runs.seeds) for runs in needed), "more run")
    rows = [[runs.optimizer, settings(runs.settings) or MISSING, ", ".join(map(str, runs.seeds))] for runs in needed]
    return [
        f"{'To judge these too' if analysis.verdict else 'For a verdict'}, make at least {total} and add them:",
        Table(["optimizer", "settings", "seeds"], rows, "lll"),
    ]


def differences_table(analysis: Analysis) -> Table | None:
    """List every setting in which the optimizers were not alike."""
    rows = [
        [key if index == 0 else "", setting(value), listing(names)]
        for key, groups in differences(analysis).items()
        for index, (value, names) in enumerate(groups)
    ]
    caption = "What was neither given nor tuned is each class's own default."
    return Table(["setting", "value", "optimizers"], rows, "lll", caption) if rows else None
