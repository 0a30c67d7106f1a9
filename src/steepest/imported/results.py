"""Compares optimizers for `steepest judge`, from a file or pandas DataFrame of runs, and saves the report."""

import hashlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from steepest.errors import SteepestError, unknown
from steepest.files import DEFAULT_FOLDER, STUDY_FILE, SUITE_FILE, safe_name, write_atomically
from steepest.imported.assessment import QUESTIONS, settle
from steepest.imported.record import to_record
from steepest.imported.runs import JudgeOptions, read_runs, spelling
from steepest.imported.table import read_file, read_frame
from steepest.records import StudyRecord, TaskFacts
from steepest.report.study import FIGURE_NAMES
from steepest.results import EXPORTS, Results
from steepest.stats.verdict import check_options

_RECEIPT = ".steepest-judged"  # This holds the hash of each file that was written beside it.
_REPORT_FILES = [*(name for name in EXPORTS if name != "figures"), *(f"figures/{name}.svg" for name in FIGURE_NAMES)]


class ImportedResults(Results):
    """The results of runs made elsewhere. Print it for the ranked table and the verdict."""

    def __init__(self, record: StudyRecord, folder: Path, source: Path | None) -> None:
        super().__init__(record, folder, _cannot_build)
        self._source = source

    def save(self) -> None:
        """Write the report to `folder`, unless that would replace the table or anything that `judge` did not write."""
        folder, fix = self.folder, "Choose another folder with --out."
        if folder.exists() and not folder.is_dir():
            raise SteepestError(f"{folder} is a file, not a folder. {fix}")
        receipt, present = folder / _RECEIPT, _hashes(folder)
        ours = receipt.read_text("ascii").split() if receipt.exists() else []
        taken = [name for name in (STUDY_FILE, SUITE_FILE) if (folder / name).exists()]
        if taken := taken or [name for name, digest in present.items() if digest not in ours and name not in ours]:
            raise SteepestError(f"{folder} already holds {', '.join(taken)}, which judge did not write. {fix}")
        if self._source and self._source.exists() and any(self._source.samefile(folder / name) for name in present):
            raise SteepestError(f"The report in {folder} would replace {self._source}. {fix}")
        # Names stand in for the hashes meanwhile, so that a report cut short by a kill can still be replaced.
        write_atomically(receipt, "\n".join(_REPORT_FILES))
        try:
            super().save()
        finally:
            write_atomically(receipt, "\n".join(_hashes(folder).values()))


def _hashes(folder: Path) -> dict[str, str]:
    paths = {name: folder / name for name in _REPORT_FILES}
    return {name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in paths.items() if path.exists()}


def _cannot_build(*_: Any) -> NoReturn:
    raise SteepestError("These runs were made elsewhere, so steepest cannot build their optimizers. See `recommended`.")


def judge_table(table: Any, options: JudgeOptions, out: str | os.PathLike[str] | None) -> ImportedResults:
    """Rank the optimizers in a file or DataFrame, and save nothing yet. `steepest.judge` describes the arguments."""
    for _, option, *answers in QUESTIONS.values():  # These options say how blank, failed and short runs count.
        if (answer := getattr(options, option)) not in (None, *answers):
            raise unknown(f"value of {option}", answer, answers)
    source, notes = Path(table).expanduser() if isinstance(table, str | os.PathLike) else None, list[str]()
    cells = read_file(source) if source else read_frame(table)
    # A DataFrame cannot tell a NaN from an empty cell, so by default a run with no score there counts as diverged.
    rows, metric = read_runs(cells, options, has_nans=not (source or options.blank), notes=notes)
    names = {spelling(name): name for name in {row.optimizer for row in rows}}
    if options.baseline is not None:
        options = replace(options, baseline=names.get(spelling(options.baseline), options.baseline))
    check_options(sorted(names.values()), options.baseline, options.resolution, options.negligible)
    task = TaskFacts.of_own_loop(source.name if source else "the frame", metric, options.higher_is_better)
    title = Path(source.name.removesuffix(".gz")).stem if source else "frame"
    folder = Path(out).expanduser() if out else DEFAULT_FOLDER / safe_name(f"{title}-judged")
    return ImportedResults(
        to_record(*settle(rows, options), task, options, notes), folder, source and source.absolute()
    )
