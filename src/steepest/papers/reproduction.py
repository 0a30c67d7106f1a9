"""What `reproduce` returns: a suite that prints and saves itself beside the paper."""

import csv
import io
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from statistics import median

from steepest.analysis.words import count, listing
from steepest.files import safe_name, write_atomically
from steepest.papers import figures, tables
from steepest.papers.measured import failed_cells, finished_cells, measure_column
from steepest.papers.protocols import Column, Paper, published
from steepest.records import Run
from steepest.report import answers, html, wording
from steepest.report.blocks import Answer, Block, Page, Table
from steepest.report.method import method
from steepest.report.suite import left_out
from steepest.results import Results, Suite
from steepest.stats import FEWEST_REPEATS


class Reproduction(Suite):
    """A paper's columns by name, such as "table5-lfw-cnn1". Print it for our figures beside the published ones."""

    def __init__(
        self, paper: Paper, results: Mapping[str, Results], folder: Path, unreadable: Mapping[str, str]
    ) -> None:
        self.paper = paper
        self.columns = [column for column in paper.columns if column.name in results]
        super().__init__({column.name: results[column.name] for column in self.columns}, folder, unreadable)

    @cached_property
    def _cells(self) -> dict[Column, dict[str, list[Run]]]:
        return {column: finished_cells(self[column.name].study, self[column.name].ahead) for column in self.columns}

    @cached_property
    def findings(self) -> tables.Findings:
        """The figures of each column that has a finished cell."""
        return {
            column: measure_column(column, self[column.name].analysis, cells)
            for column, cells in self._cells.items()
            if cells
        }

    def save(self) -> None:
        """Write what a suite does, with the comparison as report.html, and comparison.csv and figures/ beside it."""
        super().save()
        write_atomically(self.folder / "comparison.csv", self._comparison_csv())

    def _comparison_csv(self) -> str:
        file = io.StringIO()
        writer = csv.writer(file)
        writer.writerow(["column", "optimizer", "measure", "published", "ours", "repeats", "caveat"])
        for column, measured in self.findings.items():
            for measure in column.measures:
                theirs, ours = published(column, measure), measured.means(measure)
                for name in filter(ours.__contains__, self.paper.optimizers):
                    caveat = "; ".join(filter(None, [measured.odd_data, "failed" if name in measured.failed else ""]))
                    basis = len(measured.values[measure][name]), caveat
                    writer.writerow([column.name, name, measure, theirs.get(name), ours[name], *basis])
        return file.getvalue()

    def _figure_files(self) -> Iterable[str]:
        return (f"{column.name}-{name}" for column in self.paper.columns for name in figures.FILES)

    def _answer(self) -> Answer:
        cells = len(self.paper.columns) * len(self.paper.optimizers)
        run = tables.cells_run(self.findings)
        odd = tables.cells_run({column: measured for column, measured in self.findings.items() if measured.odd_data})
        headline = f"{run} of {cells} cells have been run" + (f", {odd} on partial or altered data." if odd else ".")
        agreements = [
            agreement
            for column, measured in self.findings.items()
            if not measured.odd_data and (agreement := tables.rank_agreement(column, measured)) is not None
        ]
        if agreements:
            over = f", the median of {count(len(agreements), 'column')}" if len(agreements) > 1 else ""
            headline += (
                f" Rank agreement with the paper{' on whole data' if odd else ''} is {median(agreements):z.2f}{over}."
            )
        details = left_out(self.unreadable)
        failed = {column: names for column in self.columns if (names := failed_cells(self[column.name].analysis))}
        if failed:
            where = "; ".join(f"{listing(names)} in {column.title}" for column, names in failed.items())
            details.append(f"Failed, and not judged: {where}. The column's own report has the traceback.")
        if run < cells:
            details.append(tables.not_run(self.paper, self.findings, failed))
        if any(measured.repeats < FEWEST_REPEATS for measured in self.findings.values()):
            details.append(f"Small gaps may be chance: a verdict needs --repeats {FEWEST_REPEATS} or more.")
        return Answer(headline, details)

    def _summary(self) -> list[Block]:
        return [self._table() if self.findings else None, *tables.claims_table(self.findings)]

    def _column_blocks(self, column: Column) -> list[Block]:
        """Return a column's table, what went wrong in it, and its verdict if it has one."""
        analysis, measured = self[column.name].analysis, self.findings.get(column)
        table = tables.column_table(self.paper, column, measured) if measured else None
        blocks: list[Block] = [table, wording.caveats(analysis)]
        if analysis.verdict or not measured:
            answer = answers.answer(analysis)
            basis = ["By the scores at the end of training:"] if "best accuracy" in column.measures else []
            blocks.append(" ".join([*basis, answer.headline, *answer.details]))
        return blocks

    def _full_page(self) -> Page:
        notes = [f"{column.title}. {note}" for column, measured in self.findings.items() for note in measured.notes]
        sections: dict[str, list[Block]] = {"": [self._answer(), notes, *self._summary()]}
        for column, cells in self._cells.items():
            how = method(self[column.name].analysis)
            sections[column.title] = [*self._column_blocks(column), *figures.column_figures(column, cells), how]
        return Page(f"Reproduction of {self.paper.name}", self.paper.citation, sections)

    def _table(self) -> Table:
        links = {column: f"{safe_name(column.name)}/report.html" for column in self.columns}
        return tables.agreement_table(self.findings, links)

    def _terminal_page(self) -> Page:
        sections = {column.title: self._column_blocks(column) for column in self.columns}
        sections["Against the paper"] = [*self._summary(), self._answer()]
        return Page(f"Reproduction of {self.paper.name}", self.paper.citation, sections)

    def _repr_html_(self) -> str:
        return html.to_html(self._terminal_page(), is_document=False)
