"""Renders a table as Markdown or LaTeX."""

import re

from steepest.report.blocks import Cell, Table, printable

# An underscore inside a word and a dot inside a number mean nothing; "www." and "://" would start links.
_MARKDOWN_SPECIALS = re.compile(r"[\\`*\[\]<>|~&$@]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.|:(?=\S)", re.IGNORECASE)
_LATEX_ESCAPES = str.maketrans(
    {char: "\\" + char for char in "&%$#_{}"}
    | {char: "{" + char + "}" for char in "[]*`"}  # These would join a row's \\, or make ligatures.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


def to_markdown(table: Table) -> str:
    """Render a table in GitHub's Markdown, with its caption as a paragraph."""
    rows = [[_markdown_cell(cell) for cell in row] for row in table.cells]
    rows.insert(1, ["---:" if align == "r" else ":---" for align in table.align])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows) + f"\n{_markdown(table.caption)}\n"


def to_latex(table: Table) -> str:
    """Render a table as a LaTeX float, which needs the booktabs package."""
    heading, *rows = (" & ".join(map(_latex_cell, row)) + r" \\" for row in table.cells)
    body = [r"\toprule", heading, r"\midrule", *rows, r"\bottomrule"]
    size = r"\scriptsize\setlength{\tabcolsep}{3pt}" if len(table.align) > 6 else ""  # It must fit a page.
    lines = [
        r"\centering" + size,
        rf"\caption{{{_latex(table.caption)}}}",
        rf"\begin{{tabular}}{{{table.align}}}",
        *(f"  {line}" for line in body),
        r"\end{tabular}",
    ]
    return "\\begin{table}\n" + "".join(f"  {line}\n" for line in lines) + "\\end{table}\n"


def _markdown(text: str) -> str:
    return _MARKDOWN_SPECIALS.sub(r"\\\g<0>", printable(text).strip())


def _markdown_cell(cell: Cell) -> str:
    text = _markdown(cell.text)
    return f"**{text}**" if cell.strong and text else text


def _latex(text: str) -> str:
    escaped = re.sub(r"-(?=-)", "-{}", printable(text).translate(_LATEX_ESCAPES))
    return re.sub(r"(?<![^\s(])-(?=\d)", "$-$", escaped)


def _latex_cell(cell: Cell) -> str:
    return rf"\textbf{{{_latex(cell.text)}}}" if cell.strong and cell.text else _latex(cell.text)
