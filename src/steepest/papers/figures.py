"""Draws the kinds of figure that the papers have: loss curves, training time, and grids of reconstructions."""

import io
from collections.abc import Mapping
from statistics import fmean

from PIL import Image, ImageDraw, ImageFont

from steepest.analysis.standing import mean_curve, mean_seconds
from steepest.papers.protocols import Column
from steepest.records import Run
from steepest.report.blocks import Block, Picture
from steepest.report.charts import INK, bar_figure, curve_figure
from steepest.report.units import duration

# A column's files have these names, after the column's own name.
FILES = ("training-loss.svg", "test-loss.svg", "training-time.svg", "reconstructions.png")
_LABEL_WIDTH, _ROW_GAP, _LEAST_ROW_HEIGHT = 110, 4, 56


def column_figures(column: Column, cells: Mapping[str, list[Run]]) -> list[Block]:
    """Draw a column's figures from each optimizer's runs. Only Tato and Nkambou draw the test loss."""
    means = {name: fmean(run.outcome.test or 0.0 for run in runs) for name, runs in cells.items()}
    best_first = sorted(cells, key=means.__getitem__, reverse=column.kind == "classification")
    kept = {name: [run for run in cells[name] if run.outcome.status == "ok"] for name in best_first}

    def loss(split: str, curve: str) -> Block:
        curves = {name: mean_curve(runs, curve) for name, runs in kept.items()}
        caption = f"The {split} loss, averaged over the repeats."
        return curve_figure(f"{column.name}-{split}-loss", curves, "steps", f"{split} loss", False, caption)

    seconds = {name: mean_seconds(runs) for name, runs in kept.items()}
    caption = (
        "The mean wall time of a run, with its scoring. It moves with the load on the machine; the column's own report "
        "times each optimizer's step apart."
    )
    return [
        loss("training", "train_loss"),
        loss("test", "held_out_loss") if column.model == "tato" else None,
        bar_figure(f"{column.name}-training-time", {"training time": (seconds, duration)}, caption),
        _reconstruction_grid(column, {name: runs[0].outcome.artifacts for name, runs in kept.items() if runs}),
    ]


def _reconstruction_grid(column: Column, kept: Mapping[str, Mapping[str, bytes]]) -> Picture | None:
    """Show the same test images as each optimizer's model draws them, given the artifacts of one run of each."""
    strips = {name: artifacts["outputs.png"] for name, artifacts in kept.items() if "outputs.png" in artifacts}
    if not strips:
        return None
    given = kept[next(iter(strips))]
    noisy = {"noisy input": given["inputs.png"]} if column.kind == "denoising" else {}
    rows = {
        label: Image.open(io.BytesIO(png), formats=["PNG"])
        for label, png in ({"original": given["originals.png"]} | noisy | strips).items()
    }
    zoom = -(-_LEAST_ROW_HEIGHT // rows["original"].height)
    width, height = (zoom * side for side in rows["original"].size)
    grid = Image.new("RGB", (_LABEL_WIDTH + width, len(rows) * (height + _ROW_GAP)), "white")
    for row, (label, strip) in enumerate(rows.items()):
        top = row * (height + _ROW_GAP)
        grid.paste(strip.resize((width, height), Image.Resampling.NEAREST), (_LABEL_WIDTH, top))
        ImageDraw.Draw(grid).text((_LABEL_WIDTH - 10, top + height / 2), label, INK, ImageFont.load_default(15), "rm")
    file = io.BytesIO()
    grid.save(file, "PNG")
    caption = "Reconstructions of the first test images, with the lowest test loss on top."
    return Picture(f"{column.name}-reconstructions", file.getvalue(), caption)
