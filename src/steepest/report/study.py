"""Decides what a study's report says, and in which order."""

from pathlib import Path

from steepest.analysis import Analysis, Standing
from steepest.analysis.speedups import length_of
from steepest.analysis.words import count, listing
from steepest.records import Run
from steepest.report import figures, tables, wording
from steepest.report.answers import answer
from steepest.report.blocks import Block, Code, Page
from steepest.report.code import recommended_code, run_command
from steepest.report.exports import shareable_error
from steepest.report.method import method
from steepest.report.units import settings

# Saving a report removes the figures of these names that it no longer shows. Release 0.2 drew the last two.
FIGURE_NAMES = ["scores", "gaps", "held-out", "training-loss", "learning-rate", "budget", "costs", "rates"]
FIGURE_NAMES += ["speed-up", "equal-time"]
_LONGEST_TRACEBACK = 8000


def full_page(analysis: Analysis, folder: Path | None = None) -> Page:
    """Return the page of report.html and of a notebook. The advice for a script names the study's `folder`."""
    sections: dict[str, list[Block]] = {
        "": [wording.activity(analysis), *_advice(analysis, folder), wording.caveats(analysis)],
        "Ranking": [_ranking(analysis), figures.scores(analysis), wording.scope(analysis)],
        "Against the baseline": [*tables.gap_blocks(analysis), figures.gaps(analysis)],
        "Speed-up": tables.speedup_blocks(analysis.speedups, analysis),
        "Learning curves": [figures.held_out(analysis), figures.training_loss(analysis)],
        "Tuning": [figures.learning_rate(analysis), figures.budget(analysis), tables.settings_table(analysis)],
        "Settings that differ": [tables.differences_table(analysis)],
        "Speed and memory": [figures.costs(analysis), wording.training_speedups(analysis)],
        "Failures": _failures(analysis.standings, most=3, is_shared=True),
        "Method": [method(analysis)] if analysis.ranked else [],
    }
    return Page(analysis.study.task.name, wording.subtitle(analysis), sections)


def terminal_page(analysis: Analysis, folder: Path | None) -> Page:
    """Return the page that is printed. The answer comes last, where the eye is when a command ends."""
    unscored = [standing for standing in analysis.standings if not standing.scores]
    blocks = [*_failures(unscored, most=1, is_shared=False), _ranking(analysis), tables.headroom_caption(analysis)]
    blocks += [*tables.gap_blocks(analysis), *tables.speedup_blocks(analysis.speedups, analysis)]
    blocks += [wording.settings_that_differ(analysis), wording.training_speedups(analysis), wording.caveats(analysis)]
    blocks += [*_advice(analysis, folder), wording.scope(analysis), wording.activity(analysis)]
    return Page(analysis.study.task.name, wording.subtitle(analysis), {"": blocks})


def _ranking(analysis: Analysis) -> Block:
    has_scores = any(standing.mean is not None for standing in analysis.standings)
    return tables.ranking_table(analysis, with_gaps=False) if has_scores else None


def _advice(analysis: Analysis, folder: Path | None) -> list[Block]:
    """Return the answer, and how to act on it."""
    blocks: list[Block] = [answer(analysis)]
    best = analysis.standings[0]
    if best.scores and (found := best.finding.settings) is not None:
        if best.facts.script and folder is not None:
            blocks.append(Code(run_command(folder)))
        if best.facts.factory:
            blocks.append(Code(recommended_code(best.facts, found, length_of(analysis.study, best))))
        elif found:  # Its runs were made elsewhere.
            blocks.append(f"Its settings are {settings(found)}.")
    return blocks + tables.needed_blocks(analysis)


def _failures(standings: list[Standing], most: int, is_shared: bool) -> list[Block]:
    """Return up to `most` distinct errors of each optimizer. An error that several optimizers share is shown once."""
    by_error: dict[str | None, list[Run]] = {}
    shown: list[str] = []
    for standing in standings:
        errors = [shareable_error(run, standing.facts) if is_shared else run.outcome.error for run in standing.failures]
        for error, run in zip(errors, standing.failures, strict=True):
            by_error.setdefault(error, []).append(run)
        shown += list(dict.fromkeys(filter(None, errors)))[:most]
    blocks: list[Block] = []
    for text in dict.fromkeys(shown):
        runs = by_error[text]
        names = listing(list(dict.fromkeys(run.optimizer for run in runs)), most=6)
        first = f", first with {settings(runs[0].hyperparameters)}" if runs[0].hyperparameters else ""
        summary = f"{count(len(runs), 'run')} of {names} failed{first}:"
        blocks.append(Code(text if len(text) <= _LONGEST_TRACEBACK else "..." + text[-_LONGEST_TRACEBACK:], summary))
    return blocks
