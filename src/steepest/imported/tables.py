"""From a file or a frame to `Results`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from steepest.errors import SteepestError, unknown
from steepest.files import DEFAULT_FOLDER, safe_name
from steepest.imported import pages
from steepest.imported.assessing import Finding, ImportedAnalysis, Options, assess, find
from steepest.imported.choosing import Needed
from steepest.imported.folder import claimed
from steepest.imported.rows import Columns, Row, Runs, read_runs, spelling
from steepest.imported.sheet import FRAME_NAN, read_file, read_frame
from steepest.report import html
from steepest.report.blocks import Page, Table
from steepest.results import Results
from steepest.stats.verdict import check_options

_BLANKS = ("diverged", "skip")


class ImportedResults(Results):
    """The results of runs made elsewhere. Print it for the ranked table and the verdict."""

    analysis: ImportedAnalysis

    def __init__(self, analysis: ImportedAnalysis, folder: Path, source: Path | None) -> None:
        super().__init__(analysis.study, folder, _cannot_build)
        self.analysis, self._source = analysis, source

    @property
    def needed(self) -> list[Needed]:
        """The runs that a verdict lacks: each has an `optimizer`, its `settings`, and `seeds`."""
        return self.analysis.needed

    def save(self) -> None:
        """Write the report to `folder`, unless that would replace the table or anything that `judge` did not write."""
        with claimed(self.folder, self._source):
            super().save()

    @cached_property
    def _page(self) -> Page:
        return pages.full_page(self.analysis)

    def _table(self) -> Table:
        return pages.ranking_table(self.analysis)

    def _terminal_page(self) -> Page:
        return pages.terminal_page(self.analysis)

    def _repr_html_(self) -> str:
        return html.to_fragment(self._page)


def _cannot_build(*_: Any) -> NoReturn:
    raise SteepestError("These runs were made elsewhere, so steepest cannot build their optimizers. See `recommended`.")


def judge_table(
    table: Any,
    higher_is_better: bool | None,
    *,
    score: str | None = None,
    optimizer: str | None = None,
    seed: str | None = None,
    settings: Sequence[str] | None = None,
    where: Mapping[str, Any] | None = None,
    blank: str | None = None,
    out: str | os.PathLike[str] | None = None,
    **of_verdict: Any,
) -> ImportedResults:
    """`steepest.judge` describes the arguments."""
    if higher_is_better not in (True, False):
        raise SteepestError("Say which way is better: --minimize or --maximize, or in Python `higher_is_better`.")
    if blank not in (None, *_BLANKS):
        raise unknown("meaning of a blank", blank or "", _BLANKS)
    columns = Columns(score, optimizer, seed, [settings] if isinstance(settings, str) else settings, where or {})
    source = Path(table).expanduser() if isinstance(table, str | os.PathLike) else None
    runs = read_runs(read_file(source, columns.is_heading) if source else read_frame(table), columns)
    options = Options(bool(higher_is_better), **of_verdict)
    names = {spelling(row.optimizer): row.optimizer for row in runs.rows}
    if options.baseline is not None:
        options = replace(options, baseline=names.get(spelling(options.baseline), options.baseline))
    check_options(names.values(), options.baseline, options.resolution, options.negligible)
    analysis = assess(*_settle_blanks(runs, blank, options), options)
    title = f"{source.stem if source else 'frame'}-judged"
    folder = Path(out).expanduser() if out else DEFAULT_FOLDER / safe_name(title)
    results = ImportedResults(analysis, folder, source and source.absolute())
    if out:
        results.save()
    return results


def _settle_blanks(runs: Runs, blank: str | None, options: Options) -> tuple[Runs, Finding]:
    """An empty cell may be a NaN, as pandas saves it, or a score that nobody logged. Ask only where that matters."""

    def diverged(row: Row) -> Row:
        return row._replace(ending="diverged") if row.ending == "blank" else row

    if blank != "skip":
        cells = runs.sheet.columns[runs.score]
        rows = [diverged(row) if blank or cells[row.index] == FRAME_NAN else row for row in runs.rows]
        runs = replace(runs, rows=rows)
    finding = find(runs.rows, options)
    blanks = [row for row in runs.rows if row.ending == "blank"] if blank is None else []
    if blanks and (other := find(list(map(diverged, runs.rows)), options)).conclusion != finding.conclusion:
        at_stake = {row.index for each in other.choices.values() for row in each.rows}
        row = min(blanks, key=lambda row: (row.optimizer != finding.conclusion[0], row.index not in at_stake))
        raise runs.sheet.error(
            row.index,
            f"has {runs.sheet.columns[runs.score][row.index]!r} for the {runs.metric} of {row.optimizer}, and the "
            "answer depends on why. Pass --blank diverged if such runs diverged, or --blank skip to leave them out.",
        )
    return runs, finding
