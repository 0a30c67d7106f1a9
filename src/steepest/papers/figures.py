"""The kinds of figure that the papers have: loss curves, training time, and grids of reconstructions."""

import io
from collections.abc import Iterator, Sequence
from statistics import fmean

from PIL import Image, ImageDraw, ImageFont

from steepest.analysis import Curve
from steepest.analysis.curves import mean_curve
from steepest.analysis.standing import Standing
from steepest.papers.protocols import Column
from steepest.report.axes import keyed, name_axis
from steepest.report.blocks import Figure, Picture
from steepest.report.panel_charts import curve_figure
from steepest.report.vega import BLUE, INK

FILES = ("training-loss.svg", "test-loss.svg", "training-time.svg", "reconstructions.png")  # after a column's name
_LABEL_WIDTH, _ROW_GAP, _LEAST_ROW_HEIGHT = 110, 4, 56


def _loss_figure(column: Column, split: str, curves: dict[str, Curve]) -> Iterator[Figure]:
    points = {
        name: list(zip(curve.x.tolist(), curve.y.tolist(), strict=True))
        for name, curve in curves.items()
        if len(curve.x) > 1
    }
    caption = f"The {split} loss, averaged over the repeats."
    return curve_figure(f"{column.name}-{split}-loss", points, "steps", f"{split} loss", False, caption)


def loss_figures(column: Column, cells: Sequence[Standing]) -> Iterator[Figure]:
    """The training loss; for Tato and Nkambou, the test loss too."""
    yield from _loss_figure(column, "training", {each.name: each.train_curve for each in cells})
    if column.model == "tato":
        test = {
            each.name: mean_curve(
                [(run.outcome.curves.held_out_steps, run.outcome.curves.held_out_loss) for run in each.kept]
            )
            for each in cells
        }
        yield from _loss_figure(column, "test", test)


def time_figure(column: Column, cells: Sequence[Standing]) -> Iterator[Figure]:
    """How long a run took with each optimizer."""
    rows = [
        {"name": keyed(place, each.name), "seconds": fmean(seconds)}
        for place, each in enumerate(cells)
        if (seconds := [run.outcome.seconds for run in each.timed if run.outcome.seconds is not None])
    ]
    spec = {
        "title": "Training time",
        "data": {"values": rows},
        "width": 600,
        "mark": {"type": "bar", "color": BLUE, "height": 12, "aria": False},
        "encoding": {"x": {"field": "seconds", "type": "quantitative", "axis": {"tickCount": 6}}, "y": name_axis()},
    }
    caption = (
        "The mean wall time of a run, with its scoring. It moves with the load on the machine; the column's own report "
        "times each optimizer's step apart."
    )
    if rows:
        yield Figure(f"{column.name}-training-time", spec, caption)


def reconstruction_grid(column: Column, cells: Sequence[Standing]) -> Iterator[Picture]:
    """The same test images as each optimizer's model draws them, from the first repeat in which it finished."""
    kept = {each.name: each.kept[0].outcome.artifacts for each in cells if each.kept}
    strips = {name: artifacts["outputs.png"] for name, artifacts in kept.items() if "outputs.png" in artifacts}
    if not strips:
        return
    given = kept[next(iter(strips))]
    noisy = {"noisy input": given["inputs.png"]} if column.kind == "denoising" else {}
    rows = {
        label: Image.open(io.BytesIO(png), formats=["PNG"])
        for label, png in ({"original": given["originals.png"]} | noisy | strips).items()
    }
    zoom = -(-_LEAST_ROW_HEIGHT // rows["original"].height)
    width, height = (zoom * side for side in rows["original"].size)
    grid = Image.new("RGB", (_LABEL_WIDTH + width, len(rows) * (height + _ROW_GAP)), "white")
    for place, (label, strip) in enumerate(rows.items()):
        top = place * (height + _ROW_GAP)
        grid.paste(strip.resize((width, height), Image.Resampling.NEAREST), (_LABEL_WIDTH, top))
        ImageDraw.Draw(grid).text((_LABEL_WIDTH - 10, top + height / 2), label, INK, ImageFont.load_default(15), "rm")
    file = io.BytesIO()
    grid.save(file, "PNG")
    yield Picture(file.getvalue(), "Reconstructions of the first test images, with the lowest test loss on top.")
