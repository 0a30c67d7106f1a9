"""Renders a page as HTML that holds no script and loads nothing."""

import logging
import re
from base64 import b64encode
from functools import cache
from typing import TYPE_CHECKING

from steepest.report.blocks import Figure, Page, printable, printable_lines
from steepest.report.drawing import DrawingError

if TYPE_CHECKING:
    from jinja2 import Template


def drawn(page: Page) -> Page:
    """Draw a page's figures. If that fails, return the page with a note in place of its figures."""
    try:
        for figure in page.figures:
            _ = figure.svg
    except DrawingError as error:
        logging.getLogger(__name__).warning("%s", error)
        sections = {
            heading: [block for block in blocks if not isinstance(block, Figure)]
            for heading, blocks in page.sections.items()
        }
        sections.setdefault("", []).append([str(error)])
        return Page(page.title, page.subtitle, sections)
    return page


def to_html(page: Page, is_document: bool = True) -> str:
    """Render a page as a whole document, or else as a part of a notebook, whose own look it leaves alone."""
    return _template().render(page=drawn(page), is_document=is_document)


@cache
def _template() -> "Template":
    from jinja2 import Environment, PackageLoader, StrictUndefined  # Printing a verdict does without it.

    environment = Environment(
        loader=PackageLoader("steepest.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "text": printable,
        "lines": printable_lines,
        "kind": lambda block: type(block).__name__,
        "width": lambda svg: re.findall(r' width="([\d.]+)"', svg)[0],
        "base64": lambda data: b64encode(data).decode(),
    }
    return environment.get_template("page.html")
