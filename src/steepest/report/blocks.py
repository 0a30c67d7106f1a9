"""What reports are made of. Every string in a block is plain text, which each format escapes in its own way."""

import logging
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from steepest.report.drawing import DrawingError
from steepest.report.vega import to_svg

MISSING = "-"  # A table shows this in place of a value.


def printable(text: object) -> str:
    """Text with escapes in place of what could steer a terminal, reorder a line or break XML."""
    return "".join(ascii(char)[1:-1] if _steers(char) else char for char in str(text))


def printable_lines(text: str) -> str:
    """The same for text of several lines."""
    return "\n".join(map(printable, text.expandtabs().splitlines()))


def _steers(char: str) -> bool:
    # The two joiners are part of ordinary spelling in Persian and Indic scripts.
    return unicodedata.category(char) in {"Cc", "Cf", "Cs", "Cn", "Zl", "Zp"} and char not in "\u200c\u200d"


@dataclass(frozen=True)
class Answer:
    """The statement that a report opens with, and the sentences that support it."""

    headline: str
    details: Sequence[str] = ()


@dataclass(frozen=True)
class Notes:
    """Caveats that the reader must not miss."""

    items: Sequence[str]


@dataclass(frozen=True)
class Code:
    """Text in a fixed-width font. A `summary` is a line above it, by which the page can fold it away."""

    text: str
    summary: str | None = None


@dataclass(frozen=True)
class Cell:
    """A table cell that stands out, or links to the page at a relative URL."""

    text: str
    strong: bool = False
    link: str | None = None


@dataclass(frozen=True)
class Table:
    """`align` has an "l" or an "r" for each column."""

    columns: Sequence[str | Cell]
    rows: Sequence[Sequence[str | Cell]]
    align: str
    caption: str = ""

    @property
    def cells(self) -> list[list[Cell]]:
        """The heading row, then the others."""
        return [[each if isinstance(each, Cell) else Cell(each) for each in row] for row in (self.columns, *self.rows)]

    def without_empty_columns(self) -> "Table":
        """The same table without the columns in which no row has a value."""
        heading, *rows = self.cells
        full = [index for index in range(len(heading)) if any(row[index].text not in ("", MISSING) for row in rows)]
        heading, *rows = ([row[index] for index in full] for row in (heading, *rows))
        return Table(heading, rows, "".join(self.align[index] for index in full), self.caption)


@dataclass(frozen=True)
class Figure:
    """A Vega-Lite chart with its data inline; `name` is the stem of its file."""

    name: str
    spec: dict[str, Any] = field(repr=False)
    caption: str = ""

    @cached_property
    def svg(self) -> str:
        return to_svg(self.spec)


@dataclass(frozen=True)
class Picture:
    """A PNG image."""

    png: bytes = field(repr=False)
    caption: str


Block = str | Answer | Notes | Code | Table | Figure | Picture  # A string is a paragraph.


@dataclass(frozen=True)
class Section:
    """Blocks under a heading, which may be empty."""

    title: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Page:
    """A whole report."""

    title: str
    subtitle: str
    sections: Sequence[Section]

    @property
    def figures(self) -> list[Figure]:
        return [block for section in self.sections for block in section.blocks if isinstance(block, Figure)]

    def drawn(self) -> "Page":
        """This page with its figures drawn. If that fails, the same page with a note in place of its figures."""
        try:
            for figure in self.figures:
                _ = figure.svg
        except DrawingError as error:
            logging.getLogger(__name__).warning("%s", error)
            sections = [
                Section(each.title, [block for block in each.blocks if not isinstance(block, Figure)])
                for each in self.sections
            ]
            return replace(self, sections=[sections[0], Section("", [Notes([str(error)])]), *sections[1:]])
        return self
