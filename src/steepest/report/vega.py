"""Vega-Lite charts drawn as SVG, PDF and PNG, with no browser and no network."""

import re
from typing import Any

from steepest.errors import unknown
from steepest.report.drawing import draw

FORMATS = ("svg", "pdf", "png")

# From Okabe and Ito's palette for colour-blind readers. No chart relies on colour alone.
BLUE, ORANGE = "#0072b2", "#d55e00"
GREY, SLATE, INK = "#8a929b", "#48515a", "#1d2329"

STYLE = {
    "font": "Helvetica, Arial, Liberation Sans, sans-serif",
    "view": {"stroke": None},
    "axis": {
        "aria": False,
        "domainColor": "#b9c0c7",
        "tickColor": "#b9c0c7",
        "gridColor": "#e9ecef",
        "labelColor": SLATE,
        "labelFontSize": 11,
        "titleColor": INK,
        "titleFontSize": 12,
        "titleFontWeight": "normal",
        "titleLimit": 420,
    },
    "title": {"anchor": "start", "fontSize": 14, "color": INK, "offset": 10, "limit": 900},
    "header": {"labelFontSize": 12, "labelFontWeight": "bold", "labelColor": INK, "labelPadding": 2},
    "legend": {"orient": "top", "labelFontSize": 12, "labelLimit": 300, "symbolOpacity": 1, "title": None},
}

_DESCRIBED_MARK = re.compile(r'<(path|line) aria-label="([^"]*)"([^>]*)/>')


def to_svg(spec: dict[str, Any]) -> str:
    """Draw a chart. A mark's `description` becomes its tooltip, which needs no script."""
    return _DESCRIBED_MARK.sub(r"<\1\3><title>\2</title></\1>", draw(spec, STYLE))


def convert(svg: str, format: str) -> str | bytes:
    """A drawn chart as the content of a file."""
    import vl_convert

    if format not in FORMATS:
        raise unknown("figure format", format, FORMATS)
    if format == "png":
        return vl_convert.svg_to_png(svg, scale=3)
    return vl_convert.svg_to_pdf(svg) if format == "pdf" else svg
