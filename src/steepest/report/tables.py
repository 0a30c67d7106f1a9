"""A study's tables."""

from collections.abc import Iterator

from steepest.analysis import Analysis, Standing
from steepest.analysis.differences import differences
from steepest.analysis.speedups import length_of
from steepest.report.blocks import Cell, Table
from steepest.report.units import MISSING, Units, count, listing, setting, settings
from steepest.stats import Verdict


def status(name: str, verdict: Verdict | None, rivals: int) -> str:
    """What the verdict makes of one of `rivals` optimizers."""
    if verdict is None or rivals < 2 or name not in verdict.shortlist:
        return ""
    return "winner" if name == verdict.winner else "leader" if name == verdict.leader else "shortlist"


def ranking_table(analysis: Analysis, with_gaps: bool = True) -> Table:
    """The shortlist and then the rest, each best first. Columns with nothing in them are left out."""
    units, standings, verdict = Units.of(analysis), analysis.standings, analysis.verdict
    statuses = [status(each.name, verdict, len(analysis.ranked)) for each in standings]
    lead_over = verdict.leads if verdict else {}
    sign = -analysis.study.task.sign
    behind = [units.number(sign * lead_over[e.name].mean, "+") if e.name in lead_over else MISSING for e in standings]
    seeds = [str(len(each.scores) or MISSING) for each in standings]
    evidence = [("95% interval", "r", [units.limits(each.interval) for each in standings])]
    if analysis.study.is_budgeted:
        evidence = [(f"vs {standings[0].name}, same seeds", "r", behind), ("seeds", "r", seeds)]
    gaps = [_gap(each, verdict, units) if with_gaps else "" for each in standings]
    is_judged = verdict is not None and len(analysis.ranked) > 1
    words = ["not judged" if each.not_judged else "beaten" * is_judged for each in standings]
    is_timed = analysis.study.equal == "time"
    columns = [  # the verdict comes second, so that a phone shows it
        ("optimizer", "l", [each.name for each in standings]),
        ("verdict", "l", [text or word for text, word in zip(statuses, words, strict=True)]),
        (units.split + units.label, "r", [units.number(each.mean) for each in standings]),
        *evidence,
        ("steps", "r", [f"{length_of(analysis.study, each):,}" if is_timed else "" for each in standings]),
        *((name, "r", [_further(each.metric(name)) for each in standings]) for name in analysis.metrics),
        (f"gap to {analysis.study.baseline}", "r", gaps),
        ("lr", "r", [_rate(each) for each in standings]),
    ]
    shown = [column for index, column in enumerate(columns) if index == 0 or set(column[2]) - {"", MISSING}]
    rows = [
        [Cell(texts[row], strong=bool(statuses[row]) and index < 3) for index, (_, _, texts) in enumerate(shown)]
        for row in range(len(standings))
    ]
    return Table(
        [name for name, _, _ in shown], rows, "".join(align for _, align, _ in shown), _caption(analysis, with_gaps)
    )


def _gap(standing: Standing, verdict: Verdict | None, units: Units) -> str:
    gap = verdict.gaps.get(standing.name) if verdict else None
    return f"{units.number(gap.mean, '+')} ({units.limits(gap, '+')})" if gap else MISSING


def _further(mean: float | None) -> str:
    return MISSING if mean is None else f"{mean:#.4g}".rstrip(".")


def _rate(standing: Standing) -> str:
    return setting((standing.recommended or {}).get("lr", MISSING))


def _caption(analysis: Analysis, with_gaps: bool) -> str:
    task, verdict = analysis.study.task, analysis.verdict
    scored = f"The {task.metric}" if analysis.study.has_one_score else f"Test {task.metric}"
    text = f"{scored} on {task.name}: the mean of {count(analysis.repeats, 'repeat')}"
    if analysis.study.is_budgeted:
        text = f"{scored} on {task.name}: the mean over fresh seeds, with the settings fixed"
        if verdict and verdict.leads:
            text += f". Each is compared with {verdict.leader} on the seeds that both had, and gets no more once beaten"
    elif any(facts.space for facts in analysis.study.contenders):
        text += f", each tuned with {count(analysis.study.trials, 'trial')}"
    if verdict and len(analysis.ranked) > 1:
        text += ". With 95% confidence the best optimizer is among those in bold"
    return text + (". The intervals of the gaps hold all at once." if verdict and verdict.gaps and with_gaps else ".")


def gaps_table(analysis: Analysis) -> Iterator[Table]:
    """The gaps to the baseline alone, if there are any."""
    if not (verdict := analysis.verdict) or not verdict.gaps:
        return
    units = Units.of(analysis)
    rows = [[name, units.number(gap.mean, "+"), units.limits(gap, "+")] for name, gap in verdict.gaps.items()]
    yield Table(["optimizer", f"gap to {analysis.study.baseline}", "simultaneous 95% interval"], rows, "lrr")


def settings_table(analysis: Analysis) -> Table:
    """What was searched for each optimizer, and what came of it."""
    more = {standing.name for standing in analysis.tuned_more}
    rows: list[list[str | Cell]] = []
    for each in analysis.standings:
        remarks = [f"{edge.name} at the {edge.side} end" for edge in each.edges]
        remarks += ["tuned more settings"] * (each.name in more)
        searched = "; ".join(f"{name}: {dimension.description}" for name, dimension in each.facts.space.items())
        rows.append(
            [
                each.name,
                searched or MISSING,
                MISSING if each.recommended is None else settings(each.recommended) or "its defaults",
                f"{each.diverged:,} of {len(each.runs):,}",
                Cell("; ".join(remarks), strong=True),
            ]
        )
    caption = "The recommended settings are chosen on the validation scores of all the repeats together."
    if analysis.study.is_budgeted:
        caption = "The settings were fixed before any confirming run."
    columns = ["optimizer", "searched", "recommended", "diverged", ""]
    return Table(columns, rows, "lllrl", caption if analysis.study.trials else "")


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
