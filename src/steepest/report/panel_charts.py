"""Charts with a panel for each optimizer: learning curves and tuning."""

from collections.abc import Callable, Iterator
from itertools import islice
from statistics import median

import numpy as np

from steepest.analysis import Analysis, Curve, Standing
from steepest.analysis.tuning import is_number, tuning_score
from steepest.records import Run
from steepest.report.axes import FULL_HEIGHT, LOG_LABEL, Spec, focus_on_peaks, keyed, panels, thinned, value_axis
from steepest.report.blocks import Figure
from steepest.report.units import Units, curve_split
from steepest.report.vega import BLUE, GREY, INK, ORANGE, SLATE

_MOST_PANELS = 60
_FIRST_PANELS = f"Only the best {_MOST_PANELS} optimizers are drawn."
_MOST_POINTS = 3000
_MOST_CURVE_POINTS = 60


def curve_figures(analysis: Analysis) -> Iterator[Figure]:
    """The held-out metric and the training loss, against steps."""
    task, units = analysis.study.task, Units.of(analysis)
    split = curve_split(analysis)
    runs = "the whole runs that were scored"
    held_out = _curves(analysis, lambda each: each.held_out_curve, units.scaled)
    yield from curve_figure(
        "held-out",
        held_out,
        "steps",
        f"{split}{units.label}",
        task.higher_is_better,
        f"Mean {split}{task.metric} of {runs}.",
    )
    training = _curves(analysis, lambda each: each.train_curve, float)
    yield from curve_figure(
        "training-loss", training, "steps", "training loss", False, f"Mean training loss of {runs}."
    )


def budget_figure(analysis: Analysis) -> Iterator[Figure]:
    """The score against the number of trials."""
    units = Units.of(analysis)
    curves = _curves(analysis, _score_by_trials, units.scaled)
    caption = "The mean score, had tuning stopped after so many trials. A line still improving at its end needs more."
    higher = analysis.study.task.higher_is_better
    yield from curve_figure("budget", curves, "trials", units.split + units.label, higher, caption)


def _score_by_trials(standing: Standing) -> Curve:
    scores = np.array(standing.finding.score_by_trials)
    trials = np.flatnonzero(np.isfinite(scores))
    return Curve(trials + 1, scores[trials])


def _curves(
    analysis: Analysis, pick: Callable[[Standing], Curve], scaled: Callable[[float], float]
) -> dict[str, list[tuple[int, float]]]:
    curves = {}
    for standing in analysis.ranked:
        curve = pick(standing)
        points = thinned(list(zip(curve.x.tolist(), map(scaled, curve.y), strict=True)), _MOST_CURVE_POINTS)
        if len(points) > 1:
            curves[standing.name] = points
    return curves


def curve_figure(
    name: str, curves: dict[str, list[tuple[int, float]]], across: str, up: str, higher_is_better: bool, caption: str
) -> Iterator[Figure]:
    """A panel for each curve of (`across`, `up`) points, with the first curve dashed in all of them."""
    if not curves:
        return
    if len(curves) > _MOST_PANELS:
        curves, caption = dict(islice(curves.items(), _MOST_PANELS)), f"{caption} {_FIRST_PANELS}"
    values = [y for points in curves.values() for _, y in points]
    low, high = focus_on_peaks([[y for _, y in points] for points in curves.values()], higher_is_better)
    if not higher_is_better and low > 0:  # A logarithmic axis has room for a loss's steep start.
        ceiling = max(high, 30 * median(values))
        high = max(value for value in values if value <= ceiling)
    y_axis = value_axis("y", up, low, high)
    shown = {each: {x: y for x, y in points if low <= y <= high} for each, points in curves.items()}
    leader = next(iter(curves))
    rows: list[Spec] = []
    for index, (each, points) in enumerate(curves.items()):
        key = keyed(index, each) if len(shown[each]) > 1 else keyed(index, each, "(beyond the axis)")
        rows += [{"name": key, "x": x, "y": shown[each].get(x), "is_own": True} for x, _ in points]
        rows += [{"name": key, "x": x, "leader": shown[leader].get(x)} for x, _ in curves[leader]]
    last = max(points[-1][0] for points in curves.values())
    x_axis = {
        "field": "x",
        "type": "quantitative",
        "scale": {"domain": [1 if across == "trials" else 0, last], "nice": False},
        "axis": {"tickCount": min(4, last - 1), "format": "~s", "grid": False},
    }
    own = {"type": "line", "color": BLUE, "strokeWidth": 2, "aria": False}
    layers: list[Spec] = [{"transform": [{"filter": "datum.is_own"}], "mark": own}]
    if len(curves) > 1:
        dashed = {"type": "line", "color": INK, "strokeWidth": 1, "strokeDash": [4, 3], "aria": False}
        layers.append(
            {
                "transform": [{"filter": "!datum.is_own"}],
                "mark": dashed,
                "encoding": {"y": y_axis | {"field": "leader"}},
            }
        )
        caption += f" The dashed line in every panel is {leader}."
    if min(values) < low or max(values) > high:
        caption += " Points beyond the axis are left out."
    yield Figure(name, panels(f"{up} against {across}", rows, layers, x_axis, y_axis), caption)


def learning_rate_figure(analysis: Analysis) -> Iterator[Figure]:
    """Every run's validation score against its learning rate."""
    units, higher = Units.of(analysis), analysis.study.task.higher_is_better
    label = units.label if analysis.has_one_score else f"validation {units.label}"
    tuned = [each for each in analysis.standings if each.pilot or "lr" in each.facts.space]
    more = {standing.name for standing in analysis.tuned_more}
    rows: list[Spec] = []
    for index, each in enumerate(tuned[:_MOST_PANELS]):
        marks = [f"best at {edge.side} edge" for edge in each.finding.edges if edge.name == "lr"]
        if each.name in more:
            marks.append(f"{len(each.facts.space)} tuned")
        name = keyed(index, each.name, f"({', '.join(marks)})") if marks else keyed(index, each.name)
        rows += [row | {"name": name} for row in _lr_rows(each, units, _MOST_POINTS // min(len(tuned), _MOST_PANELS))]
    runs = [row for row in rows if "kind" in row]
    if not runs:
        return
    scores: dict[tuple[str, bool], list[float]] = {}  # The axis covers the peaks of short and of whole runs.
    for row in runs:
        if row["y"] is not None:
            scores.setdefault((row["name"], row["kind"] == "short run"), []).append(row["y"])
    low, high = focus_on_peaks(list(scores.values()), higher) if scores else (0.0, 1.0)
    y_axis = value_axis("y", label, low, high)
    for row in runs:
        if row["y"] is None or not low <= row["y"] <= high:
            kind = "diverged" if row["y"] is None else "beyond the axis"
            row.update(kind=kind, y=y_axis["scale"]["domain"][0 if higher else 1])
    x_axis = {
        "field": "x",
        "type": "quantitative",
        "scale": {"type": "log", "nice": False, "padding": 6},
        "axis": {
            "tickCount": 4,
            "labelExpr": f"datum.label && ({LOG_LABEL})",
            "labelOverlap": "greedy",
            "labelSeparation": 6,
            "grid": False,
        },
    }
    title = f"{label} against learning rate"
    caption = (
        "The vertical line is the recommended learning rate, and the shaded band the range that was searched. A "
        "panel's title says if the best is at an edge of that range, or if more settings were tuned than for others."
    )
    if any(run.length < 1 for run in analysis.study.runs):
        caption += " Short runs only find settings, and are never ranked."
    if len(tuned) > _MOST_PANELS:
        caption += f" {_FIRST_PANELS}"
    yield Figure(
        "learning-rate",
        panels(title, rows, _lr_layers(higher, {row["kind"] for row in runs}), x_axis, y_axis),
        caption,
    )


def _lr_rows(standing: Standing, units: Units, most: int) -> Iterator[Spec]:
    kept = {id(run) for run in standing.kept}
    runs = sorted(filter(_can_plot, standing.runs), key=lambda run: run.hyperparameters["lr"])
    for run in [*sorted(thinned(runs, most), key=lambda run: id(run) in kept), *filter(_can_plot, standing.pilot)]:
        val = tuning_score(run.outcome)
        kind = "pilot" if run.stage == "pilot" else "scored run" if id(run) in kept else "other run"
        kind = "short run" if run.length < 1 else kind
        yield {"x": run.hyperparameters["lr"], "y": None if val is None else units.scaled(val), "kind": kind}
    searched, best = standing.facts.space.get("lr"), (standing.finding.settings or {}).get("lr")
    if searched is not None and searched.low and searched.high:
        yield {"x": searched.low, "end": searched.high}
    if is_number(best) and best > 0:
        yield {"x": best, "recommended": True}


def _can_plot(run: Run) -> bool:
    lr = run.hyperparameters.get("lr")
    return is_number(lr) and lr > 0 and run.outcome.status in ("ok", "diverged")


def _lr_layers(higher_is_better: bool, kinds: set[str]) -> list[Spec]:
    looks = {
        "scored run": (BLUE, "diamond"),
        "other run": (SLATE, "circle"),
        "short run": (GREY, "square"),
        "pilot": (INK, "square"),
        "beyond the axis": (GREY, "triangle-down" if higher_is_better else "triangle-up"),
        "diverged": (ORANGE, "cross"),
    }
    looks = {kind: look for kind, look in looks.items() if kind in kinds}
    colours, shapes = zip(*looks.values(), strict=True)
    kind = {"field": "kind", "type": "nominal"}
    band = {
        "transform": [{"filter": "datum.end"}],
        "mark": {"type": "rect", "color": BLUE, "opacity": 0.09, "aria": False},
        "encoding": FULL_HEIGHT | {"x2": {"field": "end"}},
    }
    best = {
        "transform": [{"filter": "datum.recommended"}],
        "mark": {"type": "rule", "color": BLUE, "aria": False},
        "encoding": FULL_HEIGHT,
    }
    runs = {
        "transform": [{"filter": "datum.kind"}],
        "mark": {"type": "point", "filled": True, "size": 40, "opacity": 0.8, "aria": False},
        "encoding": {
            "color": kind | {"scale": {"domain": list(looks), "range": list(colours)}},
            "shape": kind | {"scale": {"domain": list(looks), "range": list(shapes)}},
        },
    }
    return [band, best, runs]
