"""Renders a page for a terminal. The report's own words are ASCII, so that any console or pipe can take them."""

from collections.abc import Iterator
from io import StringIO

from rich.cells import cell_len
from rich.console import Console, Group, RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from steepest.report.blocks import Answer, Block, Code, Page, Table, printable, printable_lines

WIDTH = 80


def to_rich(page: Page) -> Group:
    """Render a page's words and tables, without its figures."""
    parts: list[RenderableType] = [Text(printable(page.title), "bold"), Text(printable(page.subtitle), "dim")]
    for heading, blocks in page.sections.items():
        if heading:
            parts += ["", Text(printable(heading), "bold")]
        for block in blocks:
            parts += ["", *_draw(block)]
    return Group(*parts)


def to_text(page: Page) -> str:
    """Render a page as text with no colours, 80 columns wide."""
    file = StringIO()
    Console(file=file, width=WIDTH, color_system=None, force_jupyter=False, legacy_windows=False).print(to_rich(page))
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())


def _draw(block: Block) -> Iterator[RenderableType]:
    match block:
        case str():
            yield Text(printable(block))
        case Answer(headline, details):
            yield Text(printable(headline), "bold cyan")
            yield from (Text(printable(detail)) for detail in details)
        case list():
            grid = RichTable.grid(padding=(0, 1))
            grid.add_column(style="yellow")
            grid.add_column(overflow="fold")
            for item in block:
                grid.add_row("*", Text(printable(item)))
            yield grid
        case Code(text, summary):
            if summary is not None:
                yield Text(printable(summary), "bold red")
            yield Text(printable_lines(text), overflow="fold")
        case Table():
            yield _table(block)


def _table(table: Table) -> RichTable:
    heading, *rows = table.cells
    drawn = RichTable(box=None, pad_edge=False, header_style="underline")
    columns = [[printable(cell.text) for cell in column] for column in zip(heading, *rows, strict=True)]
    is_tight = sum(max(map(cell_len, column)) + 2 for column in columns) - 2 > WIDTH
    for (title, *texts), align in zip(columns, table.align, strict=True):
        width = max(map(cell_len, [*title.split(), *texts])) if is_tight else None  # Headings wrap before numbers do.
        drawn.add_column(Text(title), justify="right" if align == "r" else "left", overflow="fold", max_width=width)
    for row in rows:
        drawn.add_row(*(Text(printable(cell.text), "bold" if cell.strong else "") for cell in row))
    return drawn
