"""The parts that reports are made of. Every string in them is plain text, which each format escapes in its own way."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from steepest.report.drawing import draw

MISSING = "-"  # A table shows this in place of a value.


def printable(text: object) -> str:
    """Escape the characters that could steer a terminal, reorder a line or break XML."""
    return "".join(ascii(char)[1:-1] if _steers(char) else char for char in str(text))


def printable_lines(text: str) -> str:
    """Apply `printable` to each line of a text."""
    return "\n".join(map(printable, text.expandtabs().splitlines()))


def _steers(char: str) -> bool:
    # The two joiners are part of ordinary spelling in Persian and Indic scripts.
    return unicodedata.category(char) in {"Cc", "Cf", "Cs", "Cn", "Zl", "Zp"} and char not in "\u200c\u200d"


class Answer(NamedTuple):
    """The statement that a report opens with, and the sentences that support it."""

    headline: str
    details: Sequence[str] = ()


class Code(NamedTuple):
    """Text in a fixed-width font. A `summary` is a line above it, by which the page can fold it away."""

    text: str
    summary: str | None = None


class Cell(NamedTuple):
    """A table cell, which may stand out or link to the page at a relative URL."""

    text: str
    strong: bool = False
    link: str | None = None


@dataclass(frozen=True)
class Table:
    """Headings over rows of cells. `align` has an "l" or an "r" for each column."""

    columns: Sequence[str | Cell]
    rows: Sequence[Sequence[str | Cell]]
    align: str
    caption: str = ""

    @property
    def cells(self) -> list[list[Cell]]:
        """The heading row, and then the other rows."""
        return [[cell if isinstance(cell, Cell) else Cell(cell) for cell in row] for row in (self.columns, *self.rows)]

    def without_empty_columns(self) -> "Table":
        """Return this table without the columns in which no row has a value."""
        heading, *rows = self.cells
        full = [index for index in range(len(heading)) if any(row[index].text not in ("", MISSING) for row in rows)]
        heading, *rows = ([row[index] for index in full] for row in (heading, *rows))
        return Table(heading, rows, "".join(self.align[index] for index in full), self.caption)


@dataclass(frozen=True)
class Figure:
    """A Vega-Lite chart with its data inline. `name` is the stem of its file."""

    name: str
    spec: dict[str, Any] = field(repr=False)
    caption: str

    @cached_property
    def svg(self) -> str:
        """The drawn chart."""
        return draw(self.spec)


class Picture(NamedTuple):
    """A PNG image. `name` is the stem of its file."""

    name: str
    png: bytes
    caption: str


# A string is a paragraph, and a list holds caveats that the reader must not miss. None and [] show nothing.
Block = str | list[str] | Answer | Code | Table | Figure | Picture | None


class Page:
    """A whole report. `sections` has the blocks under each heading, and an empty heading is not shown."""

    def __init__(self, title: str, subtitle: str, sections: Mapping[str, Sequence[Block]]) -> None:
        self.title, self.subtitle = title, subtitle
        self.sections = {heading: list(filter(None, blocks)) for heading, blocks in sections.items() if any(blocks)}
        self.blocks = [block for blocks in self.sections.values() for block in blocks]
        self.figures = [block for block in self.blocks if isinstance(block, Figure)]
