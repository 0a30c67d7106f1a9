"""What `compare` and `load` return."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Group

from steepest.analysis import Analysis, Overview, analyse, survey
from steepest.analysis.speedups import length_of
from steepest.errors import SteepestError, require_count, unknown
from steepest.files import safe_name, write_atomically
from steepest.records import ContenderFacts, Run, StudyRecord
from steepest.report import exports, html, markup, tables, terminal
from steepest.report import study as study_report
from steepest.report import suite as suite_report
from steepest.report.blocks import Page, Picture, Table
from steepest.stats import Verdict
from steepest.summary import Needed

if TYPE_CHECKING:
    import pandas as pd

BuildOptimizer = Callable[[ContenderFacts, dict[str, Any], Any, int | None], tuple[Any, Any]]

EXPORTS = ("results.json", "runs.csv", "report.html", "table.md", "table.tex", "figures")


class _Report(ABC):
    """The ways in which one study and a suite alike are printed and saved."""

    _folder: Path | None

    @abstractmethod
    def _table(self) -> Table: ...

    @abstractmethod
    def _terminal_page(self) -> Page: ...

    @abstractmethod
    def _full_page(self) -> Page: ...

    @cached_property
    def _page(self) -> Page:
        return self._full_page()  # A page keeps its figures once they are drawn.

    def _figure_files(self) -> Iterable[str]:
        """Name the files in figures/ that any state of these results may have written."""
        return (f"{name}.svg" for name in study_report.FIGURE_NAMES)

    @property
    def folder(self) -> Path:
        """The folder in which the results are saved."""
        if self._folder is None:
            raise SteepestError("This study has no folder to save in. Give it one with out=.")
        return self._folder

    def save_figures(self, format: str = "svg", folder: str | os.PathLike[str] | None = None) -> list[Path]:
        """Write the report's figures, and return their paths.

        Args:
            format: "svg", "pdf" or "png".
            folder: Where to write them; by default `figures/` in the results' folder.
        """
        import vl_convert

        converters: dict[str, Callable[[str], str | bytes]] = {
            "svg": str,
            "pdf": vl_convert.svg_to_pdf,
            "png": partial(vl_convert.svg_to_png, scale=3),
        }
        if format not in converters:
            raise unknown("figure format", format, converters)
        folder = Path(folder or self.folder / "figures")
        figures = {folder / f"{safe_name(figure.name)}.{format}": figure.svg for figure in self._page.figures}
        for path, svg in figures.items():
            write_atomically(path, converters[format](svg))
        return list(figures)

    def to_markdown(self) -> str:
        """Return the ranked table as Markdown."""
        return markup.to_markdown(self._table())

    def to_latex(self) -> str:
        """Return the ranked table as LaTeX that needs the booktabs package."""
        return markup.to_latex(self._table())

    def __repr__(self) -> str:
        return terminal.to_text(self._terminal_page())

    def __rich__(self) -> Group:
        return terminal.to_rich(self._terminal_page())

    def _repr_html_(self) -> str:
        return html.to_html(self._page, is_document=False)

    def _save(self, results_json: str) -> None:
        write_atomically(self.folder / "results.json", results_json)
        write_atomically(self.folder / "table.md", self.to_markdown())
        write_atomically(self.folder / "table.tex", self.to_latex())
        page = html.drawn(self._page)
        write_atomically(self.folder / "report.html", html.to_html(page))
        files: dict[str, str | bytes] = {f"{safe_name(figure.name)}.svg": figure.svg for figure in page.figures}
        files |= {f"{block.name}.png": block.png for block in page.blocks if isinstance(block, Picture)}
        for name, content in files.items():
            write_atomically(self.folder / "figures" / name, content)
        for name in set(self._figure_files()) - files.keys():
            (self.folder / "figures" / name).unlink(missing_ok=True)


class Results(_Report):
    """One study's results, from `compare`, `judge` or `load`. Print it for the ranked table and the verdict.

    Example:
        results = steepest.load("steepest-runs/digits")
        optimizer, scheduler = results.build(results.verdict.leader, model)
    """

    def __init__(
        self, study: StudyRecord, folder: Path | None, builder: BuildOptimizer, ahead: Sequence[Run] = ()
    ) -> None:
        self.study = study
        self.ahead = ahead  # The runs that have ended in repeats that are not complete.
        self._folder = folder
        self._builder = builder
        self.weights: Path | None = None  # The leader's weights, straight after `compare(keep_weights=True)`.

    @cached_property
    def analysis(self) -> Analysis:
        """Each optimizer's scores, recommendation and curves."""
        return analyse(self.study, self.ahead)

    @property
    def verdict(self) -> Verdict | None:
        """The leader, the winner if there is one, and the shortlist. None while the runs are too few to judge."""
        return self.analysis.verdict

    @property
    def summary(self) -> "pd.DataFrame":
        """A pandas frame with a row for each optimizer, best first: its score, headroom, settings and costs."""
        standings = self.analysis.standings
        return exports.frame([{"optimizer": own.name, **exports.summary_row(self.analysis, own)} for own in standings])

    @property
    def recommended(self) -> dict[str, dict[str, Any]]:
        """The settings found for each optimizer that has any, tuned and fixed together, best first."""
        found = {standing.name: standing.finding.settings for standing in self.analysis.standings}
        return {name: dict(settings) for name, settings in found.items() if settings is not None}

    @property
    def needed(self) -> list[Needed]:
        """The runs that a verdict on a table lacks: each has an `optimizer`, its `settings`, and `seeds`."""
        return self.analysis.summary.needed

    @cached_property
    def runs(self) -> "pd.DataFrame":
        """A frame with a row for each run, in a grid of complete repeats only. A short run's `length` is under 1."""
        return exports.frame(*exports.run_rows(self.study.runs))

    @cached_property
    def curves(self) -> "pd.DataFrame":
        """A pandas frame with a row for each point of each run's training and held-out curves."""
        return exports.curves_frame(self.analysis)

    def build(self, name: str, model: Any, steps: int | None = None) -> tuple[Any, Any]:
        """Build an optimizer with its recommended settings, and its scheduler.

        Args:
            name: The optimizer's name in this study.
            model: The model to train.
            steps: The length of the schedule; by default that of the study's runs.

        Returns:
            The optimizer and the scheduler.
        """
        standings = {standing.name: standing for standing in self.analysis.standings}
        if name not in standings:
            raise unknown("optimizer", name, standings)
        if steps is not None:
            require_count("steps", steps)
        standing = standings[name]
        if (settings := standing.finding.settings) is None:
            reason = "all its runs diverged" if standing.scores else "it has no score yet"
            raise SteepestError(f"There are no tuned settings for {name!r}: {standing.finding.not_judged or reason}.")
        return self._builder(standing.facts, dict(settings), model, steps or length_of(self.study, standing))

    def save(self) -> None:
        """Write report.html, results.json, runs.csv, the tables and the figures to `folder`."""
        self._save(exports.study_json(self.analysis))
        # This comes last, because Windows refuses to replace a file that a spreadsheet has open.
        write_atomically(self.folder / "runs.csv", exports.runs_csv(self.analysis))

    def _full_page(self) -> Page:
        return study_report.full_page(self.analysis, self._folder)

    def _table(self) -> Table:
        return tables.ranking_table(self.analysis)

    def _terminal_page(self) -> Page:
        return study_report.terminal_page(self.analysis, self._folder)


class Suite(_Report, Mapping[str, Results]):
    """The results of several tasks, by name. Print it for one table over all."""

    def __init__(
        self,
        results: dict[str, Results],
        folder: Path,
        unreadable: Mapping[str, str] | None = None,
        pending: Sequence[str] = (),
    ) -> None:
        self.pending = list(pending)  # The tasks that the latest command has not come to.
        self.unreadable = dict(unreadable or {})  # Why each task that is left out could not be read.
        self._results = dict(results)
        self._folder = Path(folder)

    def __getitem__(self, name: str) -> Results:
        return self._results[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    @cached_property
    def overview(self) -> Overview:
        """Each optimizer's mean scores and mean rank."""
        return survey({name: results.analysis for name, results in self.items()}, self.pending)

    @property
    def verdict(self) -> Verdict | None:
        """The verdict on mean ranks over these tasks. None until every task has a verdict of its own."""
        return self.overview.verdict

    @property
    def summary(self) -> "pd.DataFrame":
        """A row for each optimizer, best first: its mean rank, and its mean score on each task."""
        return exports.overview_frame(self.overview)

    @property
    def gaps(self) -> "pd.DataFrame":
        """A row for each task or point and each optimizer: its gap to the baseline and its best learning rate."""
        return exports.frame(exports.gap_rows(self.overview))

    def save(self) -> None:
        """Write the overview's report.html, results.json, tables and figures to `folder`. Each task saves its own."""
        self._save(exports.suite_json(self.overview, self._task_folders(), self.unreadable))

    def _task_folders(self) -> dict[str, str]:
        return {name: Path(os.path.relpath(task.folder, self.folder)).as_posix() for name, task in self.items()}

    def _full_page(self) -> Page:
        return suite_report.full_page(self.overview, self.unreadable, self._task_folders())

    def _table(self) -> Table:
        return suite_report.suite_table(self.overview, list(self))

    def _terminal_page(self) -> Page:
        return suite_report.terminal_page(self.overview, self.unreadable)

    def _repr_html_(self) -> str:
        return html.to_html(suite_report.full_page(self.overview, self.unreadable, {}), is_document=False)
