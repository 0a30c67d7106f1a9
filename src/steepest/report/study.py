"""What a study's report says, and in which order. `folder` is the study's, which the advice for a script names."""

from collections.abc import Iterator
from pathlib import Path

from steepest.analysis import Analysis, Standing
from steepest.analysis.speedups import length_of
from steepest.analysis.words import count, listing
from steepest.records import Run
from steepest.report import answers, tables, wording
from steepest.report.blocks import Block, Code, Notes, Page, Section
from steepest.report.code import recommended_code, run_command
from steepest.report.exports import shareable_error
from steepest.report.method import method
from steepest.report.panel_charts import budget_figure, curve_figures, learning_rate_figure
from steepest.report.score_charts import costs_figure, gaps_figure, scores_figure
from steepest.report.speed import equal_time_figure, speedup_blocks
from steepest.report.units import settings

FIGURE_NAMES = ("scores", "gaps", "speed-up", "held-out", "training-loss", "learning-rate", "budget", "costs")
_MOST_TRACEBACKS = 3  # for each optimizer
_LONGEST_TRACEBACK = 8000


def full_page(analysis: Analysis, folder: Path | None = None) -> Page:
    """report.html."""
    baseline = analysis.study.baseline or ""
    return _page(
        analysis,
        Section("", [*wording.activity(analysis), *_advice(analysis, folder), *_notes(analysis)]),
        Section("Ranking", [*_ranking(analysis, with_gaps=False), *scores_figure(analysis), *_scope(analysis)]),
        Section(
            "Against the baseline", [*tables.gaps_table(analysis), *gaps_figure(analysis, analysis.gaps, baseline)]
        ),
        Section("Equal time", list(equal_time_figure(analysis))),
        Section("Speed-up", list(speedup_blocks(analysis.speedups, analysis))),
        Section("Learning curves", list(curve_figures(analysis))),
        Section(
            "Tuning", [*learning_rate_figure(analysis), *budget_figure(analysis), *tables.settings_table(analysis)]
        ),
        Section("Settings that differ", list(tables.differences_table(analysis))),
        Section("Speed and memory", [*costs_figure(analysis), *wording.training_speedups(analysis)]),
        Section("Failures", list(_failures(analysis.standings, _MOST_TRACEBACKS, is_shared=True))),
        Section("Method", [method(analysis)] if analysis.ranked else []),
    )


def notebook_page(analysis: Analysis, folder: Path | None) -> Page:
    """What a notebook shows."""
    blocks: list[Block] = [*wording.activity(analysis), *_advice(analysis, folder), *_notes(analysis)]
    blocks += [*_ranking(analysis, with_gaps=True), *scores_figure(analysis), *_scope(analysis)]
    return _page(analysis, Section("", [*blocks, *_fatal_failures(analysis, is_shared=True)]))


def terminal_page(analysis: Analysis, folder: Path | None) -> Page:
    """What is printed. The answer comes last, where the eye is when a command ends."""
    blocks: list[Block] = [*_fatal_failures(analysis, is_shared=False), *_ranking(analysis, with_gaps=False)]
    if tables.has_headroom(analysis):
        blocks.append(tables.HEADROOM)
    for table in tables.gaps_table(analysis):
        blocks += [table, table.caption] if table.caption else [table]
    blocks += speedup_blocks(analysis.speedups, analysis, with_figure=False)
    blocks += [*wording.unlike(analysis), *wording.training_speedups(analysis), *_notes(analysis)]
    blocks += [*_advice(analysis, folder), *_scope(analysis), *wording.activity(analysis)]
    return _page(analysis, Section("", blocks))


def _page(analysis: Analysis, *sections: Section) -> Page:
    return Page(analysis.study.task.name, wording.subtitle(analysis), sections)


def _ranking(analysis: Analysis, with_gaps: bool) -> Iterator[Block]:
    if any(standing.mean is not None for standing in analysis.standings):
        yield tables.ranking_table(analysis, with_gaps)


def _advice(analysis: Analysis, folder: Path | None) -> Iterator[Block]:
    """The answer, and how to act on it."""
    yield answers.answer(analysis)
    best = analysis.standings[0]
    if best.scores and (found := best.finding.settings) is not None:
        if best.facts.script and folder is not None:
            yield Code(run_command(folder))
        if best.facts.factory:
            yield Code(recommended_code(best.facts, found, length_of(analysis.study, best)))
        elif found:  # Its runs were made elsewhere.
            yield f"Its settings: {settings(found)}."
    yield from tables.needed_table(analysis)


def _notes(analysis: Analysis) -> Iterator[Block]:
    if notes := wording.caveats(analysis):
        yield Notes(notes)


def _scope(analysis: Analysis) -> Iterator[Block]:
    if analysis.verdict and len(analysis.ranked) > 1:
        yield wording.scope(analysis)


def _fatal_failures(analysis: Analysis, is_shared: bool) -> Iterator[Block]:
    return _failures([standing for standing in analysis.standings if not standing.scores], 1, is_shared)


def _failures(standings: list[Standing], most: int, is_shared: bool) -> Iterator[Block]:
    """Each optimizer's first few distinct errors; one that several share is shown once."""
    by_error: dict[str | None, list[Run]] = {}
    shown: list[str] = []
    for standing in standings:
        errors = [shareable_error(run, standing.facts) if is_shared else run.outcome.error for run in standing.failures]
        for error, run in zip(errors, standing.failures, strict=True):
            by_error.setdefault(error, []).append(run)
        shown += list(dict.fromkeys(filter(None, errors)))[:most]
    for text in dict.fromkeys(shown):
        runs = by_error[text]
        names = listing(list(dict.fromkeys(run.optimizer for run in runs)), most=6)
        first = f", first with {settings(runs[0].hyperparameters)}" if runs[0].hyperparameters else ""
        summary = f"{count(len(runs), 'run')} of {names} failed{first}:"
        yield Code(text if len(text) <= _LONGEST_TRACEBACK else "..." + text[-_LONGEST_TRACEBACK:], summary)
