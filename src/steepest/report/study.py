"""What a study's report says, and in which order."""

from collections.abc import Iterator

from steepest.analysis import Analysis, Standing
from steepest.analysis.speedups import length_of
from steepest.records import Run
from steepest.report import answers, wording
from steepest.report.blocks import Block, Code, Notes, Page, Section
from steepest.report.code import recommended_code
from steepest.report.method import method
from steepest.report.panel_charts import budget_figure, curve_figures, learning_rate_figure
from steepest.report.score_charts import costs_figure, gaps_figure, scores_figure
from steepest.report.speed import equal_time_figure, speedup_blocks
from steepest.report.tables import differences_table, gaps_table, ranking_table, settings_table
from steepest.report.units import count, listing, settings

FIGURE_NAMES = ("scores", "gaps", "speed-up", "held-out", "training-loss", "learning-rate", "budget", "costs")
_MOST_TRACEBACKS = 3  # for each optimizer
_LONGEST_TRACEBACK = 8000


def full_page(analysis: Analysis) -> Page:
    """report.html."""
    staged = analysis.study.is_budgeted and analysis.study.trials
    tuning = [*learning_rate_figure(analysis), *budget_figure(analysis), *_settings(analysis)]
    results = [
        Section(
            "Stage 2: confirming on fresh seeds" if staged else "Ranking",
            [*_ranking(analysis, with_gaps=False), *scores_figure(analysis), *_scope(analysis)],
        ),
        Section("Against the baseline", [*gaps_table(analysis), *gaps_figure(analysis)]),
        Section("Equal time", list(equal_time_figure(analysis))),
        Section("Speed-up", list(speedup_blocks(analysis.speedups, analysis))),
        Section("Learning curves", list(curve_figures(analysis))),
        Section("Stage 1: how the settings were found" if staged else "Tuning", tuning),
    ]
    return _page(
        analysis,
        Section("", [answers.answer(analysis), *_code(analysis), *_notes(analysis)]),
        *results,
        Section("Settings that differ", list(differences_table(analysis))),
        Section("Speed and memory", [*costs_figure(analysis), *filter(None, [wording.ways(analysis)])]),
        Section("Failures", list(_failures(analysis.standings, _MOST_TRACEBACKS))),
        Section("Method", [method(analysis)] if analysis.repeats else []),
    )


def notebook_page(analysis: Analysis) -> Page:
    """What a notebook shows."""
    opening = [answers.answer(analysis), *_code(analysis), *_notes(analysis)]
    results = [*_ranking(analysis), *scores_figure(analysis), *_scope(analysis), *_fatal_failures(analysis)]
    return _page(analysis, Section("", opening + results))


def terminal_page(analysis: Analysis) -> Page:
    """What is printed. The answer comes last, where the eye is when a command ends."""
    blocks: list[Block] = [*_fatal_failures(analysis), *_ranking(analysis, with_gaps=False), *gaps_table(analysis)]
    blocks += speedup_blocks(analysis.speedups, analysis, with_figure=False)
    blocks += filter(None, [wording.unlike(analysis), wording.ways(analysis)])
    blocks += [*_notes(analysis), answers.answer(analysis), *_code(analysis), *_scope(analysis)]
    return _page(analysis, Section("", blocks))


def _page(analysis: Analysis, *sections: Section) -> Page:
    return Page(analysis.study.task.name, wording.subtitle(analysis), sections)


def _ranking(analysis: Analysis, with_gaps: bool = True) -> Iterator[Block]:
    if analysis.ranked:
        yield ranking_table(analysis, with_gaps)


def _settings(analysis: Analysis) -> Iterator[Block]:
    if analysis.repeats:
        yield settings_table(analysis)


def _code(analysis: Analysis) -> Iterator[Block]:
    best = analysis.standings[0]
    if best.scores and best.recommended is not None:
        yield Code(recommended_code(best.facts, best.recommended, length_of(analysis.study, best)))


def _notes(analysis: Analysis) -> Iterator[Block]:
    if notes := wording.caveats(analysis):
        yield Notes(notes)


def _scope(analysis: Analysis) -> Iterator[Block]:
    if analysis.verdict and len(analysis.ranked) > 1:
        yield wording.scope(analysis)


def _fatal_failures(analysis: Analysis) -> Iterator[Block]:
    return _failures([standing for standing in analysis.standings if not standing.scores], 1)


def _failures(standings: list[Standing], most: int) -> Iterator[Block]:
    """Each optimizer's first few distinct tracebacks; one that several share is shown once."""
    by_error: dict[str | None, list[Run]] = {}
    shown: list[str | None] = []
    for standing in standings:
        for run in standing.failures:
            by_error.setdefault(run.outcome.error, []).append(run)
        shown += list(dict.fromkeys(run.outcome.error for run in standing.failures))[:most]
    for error in dict.fromkeys(shown):
        runs, text = by_error[error], error or "No traceback was kept."
        names = listing(list(dict.fromkeys(run.optimizer for run in runs)), most=6)
        first = f", first with {settings(runs[0].hyperparameters)}" if runs[0].hyperparameters else ""
        summary = f"{count(len(runs), 'run')} of {names} failed{first}:"
        yield Code(text if len(text) <= _LONGEST_TRACEBACK else "..." + text[-_LONGEST_TRACEBACK:], summary)
