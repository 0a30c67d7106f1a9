"""Speed-ups and run times, in words, tables and figures."""

from collections.abc import Iterator
from math import inf
from statistics import fmean

from steepest.analysis import Analysis, Standing
from steepest.analysis.speedups import Speedup, Speedups, length_of, run_time_ratio
from steepest.report.axes import FULL_HEIGHT, Spec, keyed, name_axis
from steepest.report.blocks import Block, Cell, Figure, Table, printable
from steepest.report.score_charts import Column, labelled_bars
from steepest.report.units import MISSING, Units, count, curve_split, duration
from steepest.report.vega import BLUE, INK, ORANGE, SLATE
from steepest.stats import Interval

DEARER = 1.05  # times as long, from which the answer says so
_WIDEST = 30  # the axis ends at this factor, at the most
_TICKS = [0.05, 0.1, 0.2, 0.5, 0.7, 1, 1.5, 2, 5, 10, 20]


def cost_of_the_leader(analysis: Analysis) -> Iterator[str]:
    """At equal steps, what it costs beyond the baseline, or beyond the closest rival."""
    study, (leader, *rivals) = analysis.study, analysis.ranked
    other = next((each for each in rivals if each.name == study.baseline), min(rivals, key=lambda each: each.rank or 0))
    if study.equal == "time":
        steps, others = (length_of(study, each) or 0 for each in (leader, other))
        yield f"That is at equal time, in which it takes {count(steps, 'step')} to {other.name}'s {others:,}."
        return
    advice = 'With equal="time", it would get fewer.' if study.task.steps else ""
    own, theirs = leader.facts.step_seconds, other.facts.step_seconds
    if dearer := run_time_ratio(leader, other):
        if dearer.low > 1 and dearer.mean > DEARER:
            yield f"For the same steps it takes {dearer.mean:.3g} times as long as {other.name}. {advice}".strip()
    elif own and theirs and own > 2 * theirs and study.task.steps:
        yield (
            f"It costs more: its step() takes {duration(own)} to {other.name}'s {duration(theirs)}, which adds "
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
    seconds = [run.outcome.seconds for run in standing.kept if run.outcome.seconds]
    return fmean(seconds) if seconds else None


def speedup_blocks(found: Speedups | None, analysis: Analysis, with_figure: bool = True) -> Iterator[Block]:
    """`analysis` is of the study, or of the longest of several."""
    if found is None:
        return
    units = Units.of(analysis)
    split = units.split if found.across_lengths else curve_split(analysis)
    goal = f"a {split}{units.metric} of {units.score(found.target)}"
    goal += f", where {found.baseline} ends" * (analysis.study.target is None)
    source = (
        "It is interpolated between whole runs, each tuned for its length."
        if found.across_lengths
        else "It is read off the curves, which understates a gain if the rate decays; runs of several lengths do not."
    )
    kinds = ["steps", *["seconds"] * any(each.seconds for each in found.by_name.values())]
    rows: list[list[str | Cell]] = [
        [name, *(text for kind in kinds for text in _cells(each, getattr(each, kind)))]
        for name, each in found.by_name.items()
    ]
    columns = ["optimizer", *(text for kind in kinds for text in (f"speed-up in {kind}", "95% interval"))]
    caption = f"How many times sooner than {found.baseline} each reaches {goal}. {source}"
    if not with_figure:
        yield f"Speed-ups over {found.baseline}, to {goal}:"
    yield Table(columns, rows, "l" + "rr" * len(kinds), caption)
    if with_figure and any(each.steps for each in found.by_name.values()):
        yield _figure(found, kinds)


def _cells(each: Speedup, value: Interval | None) -> tuple[str, str]:
    if value is None:
        return MISSING if each.steps else "both at once" if each.own.is_early else "neither reaches", MISSING
    bound = "over " if each.own.is_early else "under " if each.baseline.is_early else ""
    estimate = {0: "not reached", inf: "only it reaches"}.get(value.mean, f"{bound}{value.mean:.2f}x")
    if value.high == inf:
        return estimate, f"over {value.low:.2f}" if value.low else "any"
    return estimate, f"{value.low:.2f} to {value.high:.2f}" if value.low else f"under {value.high:.2f}"


def _figure(found: Speedups, kinds: list[str]) -> Figure:
    values = {(name, kind): getattr(each, kind) for name, each in found.by_name.items() for kind in kinds}
    finite = [1.0, *(limit for each in values.values() for limit in each or () if 0 < limit < inf)]
    left, right = max(min(finite) / 1.3, 1 / _WIDEST), min(max(finite) * 1.3, _WIDEST)
    rows: list[Spec] = []
    for place, (name, each) in enumerate(found.by_name.items()):
        for kind in kinds:
            value, (text, limits) = values[name, kind], _cells(each, values[name, kind])
            mean, low, high = (min(max(limit, left), right) for limit in value or (left,) * 3)
            row = {"name": keyed(place, name), "kind": kind, "tip": f"{printable(name)}, {kind}: {text} ({limits})"}
            rows += [row | {"x": low, "end": high, "opacity": 1 if value and 0 < value.mean < inf else 0.3}] * bool(
                value
            )
            if value and 0 < value.mean < inf:
                rows.append(row | {"x": mean, "is_mean": True})
            elif kind == "steps":
                rows.append(row | {"x": left, "words": text})
    kind_of = {"field": "kind", "type": "nominal"}
    looks = {
        "color": kind_of | {"scale": {"domain": kinds, "range": [BLUE, ORANGE][: len(kinds)]}},
        "yOffset": kind_of | {"scale": {"domain": kinds, "range": [10, 19] if len(kinds) > 1 else [15]}},
        "description": {"field": "tip"},
    }
    shape = kind_of | {"scale": {"domain": kinds, "range": ["diamond", "circle"][: len(kinds)]}}
    faint = {"field": "opacity", "type": "quantitative", "scale": None}
    words = {"type": "text", "align": "left", "dx": 2, "dy": -10, "fontSize": 10, "color": SLATE, "aria": False}
    layers = [
        {
            "data": {"values": [{"x": 1}]},
            "mark": {"type": "rule", "color": INK, "strokeDash": [4, 3], "aria": False},
            "encoding": FULL_HEIGHT,
        },
        _only("end", {"type": "rule", "strokeWidth": 2}, looks | {"x2": {"field": "end"}, "opacity": faint}),
        _only("is_mean", {"type": "point", "filled": True, "size": 90, "opacity": 1}, looks | {"shape": shape}),
        _only("words", words, {"text": {"field": "words"}}),
    ]

    def spec(width: int, name_width: int) -> Spec:
        axis = {"values": _TICKS, "labelExpr": "datum.value + '×'", "labelOverlap": "greedy", "titleLimit": width}
        scale = {"type": "log", "domain": [left, right], "nice": False}
        title = f"speed-up over {printable(found.baseline)}"
        x = {"field": "x", "type": "quantitative", "title": title, "scale": scale, "axis": axis}
        encoding = {"x": x, "y": name_axis(name_width)}
        height = 30 * len(found.by_name)
        return {"data": {"values": rows}, "width": width, "height": height, "encoding": encoding, "layer": layers}

    caption = (
        "Right of the dashed line is faster. Each bar is a 95% interval of its own; one that runs to the edge has no "
        "limit on that side, and a faint one no estimate. Runs that never reach the target count, and hold their "
        "optimizer back."
    )
    return Figure("speed-up", spec(780, 170), caption, spec(230, 100))


def _only(field: str, mark: Spec, encoding: Spec) -> Spec:
    """A layer of the rows that have this field."""
    return {"transform": [{"filter": f"isValid(datum.{field})"}], "mark": mark, "encoding": encoding}
