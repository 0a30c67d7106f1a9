"""A page as one HTML file that holds no script and loads nothing."""

import re
from base64 import b64encode
from functools import cache
from typing import TYPE_CHECKING

from steepest.report.blocks import Page, printable, printable_lines

if TYPE_CHECKING:
    from jinja2 import Template


def to_html(page: Page) -> str:
    """A whole document."""
    return _template("document.html").render(page=page.drawn())


def to_fragment(page: Page) -> str:
    """The same, to go inside a notebook, whose own look it leaves alone."""
    return _template("fragment.html").render(page=page.drawn())


@cache
def _template(name: str) -> "Template":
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
    return environment.get_template(name)
