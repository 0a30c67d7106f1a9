"""Speed-ups and run times, in words, tables and figures."""

from collections.abc import Iterator
from math import inf
from statistics import fmean

from steepest.analysis import Analysis, Standing
from steepest.analysis.speedups import Speedup, Speedups, length_of, run_time_ratio
from steepest.analysis.words import count, listing
from steepest.report.blocks import MISSING, Block, Cell, Figure, Table
from steepest.report.score_charts import Column, IntervalRow, interval_figure, labelled_bars
from steepest.report.units import Units, curve_split, duration
from steepest.stats import FEWEST_REPEATS, Interval

_SLOWER = 1.05  # The answer mentions runs that take this many times as long.
_WIDEST = 10  # A limit that is further than this factor from its speed-up says nothing, and is left out.


def cost_of_the_leader(analysis: Analysis) -> Iterator[str]:
    """At equal steps, what it costs beyond the baseline, or beyond the closest rival."""
    study, (leader, *rivals) = analysis.study, analysis.ranked
    other = next((each for each in rivals if each.name == study.baseline), min(rivals, key=lambda each: each.rank or 0))
    if study.equal == "time":
        steps, others = (length_of(study, each) or 0 for each in (leader, other))
        yield f"That is at equal time, in which it takes {count(steps, 'step')} and {other.name} takes {others:,}."
        return
    advice = 'With equal="time", it would get fewer steps.' if study.task.steps else ""
    own, theirs = leader.facts.step_seconds, other.facts.step_seconds
    if (slower := run_time_ratio(leader, other)) and slower.low > 0:
        if slower.low > 1 and slower.mean > _SLOWER:
            yield f"For the same steps it takes {slower.mean:.3g} times as long as {other.name}. {advice}".strip()
    elif own and theirs and own > 2 * theirs and study.task.steps:
        yield (
            f"It costs more: its step() takes {duration(own)}, against {duration(theirs)} for {other.name}, which adds "
            f"{duration((own - theirs) * study.task.steps)} to a run of the same steps. {advice}"
        )


def equal_time_figure(analysis: Analysis) -> Iterator[Figure]:
    """The steps that each was given, and the time that they then took."""
    if analysis.study.equal != "time":
        return
    steps = [length_of(analysis.study, each) for each in analysis.standings]
    columns: list[Column] = [
        ("steps", steps, lambda value: f"{value:,.0f}", MISSING),
        ("mean time of a run", list(map(_run_seconds, analysis.standings)), duration, "not measured"),
    ]
    caption = (
        f"Each got the steps that fit in the time of a run of {analysis.study.baseline}, as measured once before the "
        "study. The times are those of the judged runs, scoring included, and show how well that held."
    )
    yield from labelled_bars("equal-time", analysis.standings, columns, caption)


def _run_seconds(standing: Standing) -> float | None:
    seconds = [run.outcome.seconds for run in standing.timed if run.outcome.seconds]
    return fmean(seconds) if seconds else None


def speedup_blocks(found: Speedups | None, analysis: Analysis, with_figure: bool = True) -> Iterator[Block]:
    """`analysis` is of the study, or of the longest of several."""
    if found is None:
        return
    units = Units.of(analysis)
    split = units.split if found.across_lengths else curve_split(analysis)
    goal = f"a {split}{units.metric} of {units.score(found.target)}"
    if analysis.study.target is None:
        goal += f", where {found.baseline} ends"
    source = (
        "It is interpolated between whole runs, each tuned for its length."
        if found.across_lengths
        else "It is read off the curves, which understates a gain if the learning rate decays."
    )
    kinds = ["steps", "seconds"] if any(each.seconds for each in found.by_name.values()) else ["steps"]
    rows: list[list[str | Cell]] = [
        [name, *(text for kind in kinds for text in _cells(each, getattr(each, kind)))]
        for name, each in found.by_name.items()
    ]
    columns = ["optimizer", *(text for kind in kinds for text in (f"speed-up in {kind}", "95% interval"))]
    caption = f"How many times sooner than {found.baseline} each reaches {goal}. {source}"
    if not with_figure:
        yield f"Speed-ups over {found.baseline}, to {goal}:"
    yield Table(columns, rows, "l" + "rr" * len(kinds), caption).without_empty_columns()
    if few := [name for name, each in found.by_name.items() if not each.is_paired and _is_estimated(each.steps)]:
        names = listing(few, most=6)
        yield f"An interval needs {FEWEST_REPEATS} seeds in common with {found.baseline}, so there is none for {names}."
    if analysis.is_tuning_in_doubt(found.baseline):
        yield f"More tuning of {found.baseline} may shrink these speed-ups."
    if with_figure:
        yield from _figure(found, kinds)


def _is_estimated(value: Interval | None) -> bool:
    return value is not None and 0 < value.mean < inf


def _supported(value: Interval) -> Interval:
    """The speed-up with 0 or infinity in place of a limit that is too far off to mean anything."""
    centre = value.mean if _is_estimated(value) else 1.0
    low, high = value.low if value.low > centre / _WIDEST else 0.0, value.high if value.high < centre * _WIDEST else inf
    return Interval(value.mean, low, high)


def _cells(each: Speedup, value: Interval | None) -> tuple[str, str]:
    """A speed-up and its interval. A limit on one side alone is given only if it shows which optimizer is faster."""
    if value is None:
        return MISSING if each.steps else "both at once" if each.own.is_early else "neither reaches", MISSING
    mean, low, high = _supported(value)
    bound = "over " if each.own.is_early else "under " if each.baseline.is_early else ""
    estimate = {0: "not reached", inf: "only it reaches"}.get(mean, f"{bound}{mean:.2f}x")
    if low > 0 and high < inf:
        return estimate, f"{low:.2f} to {high:.2f}"
    return estimate, f"over {low:.2f}" if low > 1 else f"under {high:.2f}" if high < 1 else MISSING


def _figure(found: Speedups, kinds: list[str]) -> Iterator[Figure]:
    rows = []
    for name, each in found.by_name.items():
        for kind in kinds:
            if _is_estimated(value := getattr(each, kind)):
                mean, low, high = _supported(value)
                label = f"{name}, {kind}" if len(kinds) > 1 else name
                rows.append(
                    IntervalRow(label, Interval(mean, low or -inf, high), _cells(each, value)[0], low > 1 or high < 1)
                )
    if any(row.estimate.low > 0 and row.estimate.high < inf for row in rows):
        means = [1.0, *(row.estimate.mean for row in rows)]
        caption = (
            "Right of the dashed line is faster. Bars are 95% intervals, and blue diamonds have ones that exclude 1."
        )
        title = f"speed-up over {found.baseline}"
        yield interval_figure("speed-up", rows, title, (min(means), max(means)), caption, dashed_at=1)
