"""Decides what a suite's overview says."""

from math import isclose
from urllib.parse import quote

from steepest.analysis import Analysis, Overview
from steepest.analysis.words import count, listing
from steepest.report import figures, wording
from steepest.report.answers import answer
from steepest.report.blocks import MISSING, Answer, Block, Cell, Page, Table
from steepest.report.tables import speedup_blocks
from steepest.report.units import Units
from steepest.stats import FEWEST_REPEATS, Interval

_TIED = "cannot be told from"


def full_page(overview: Overview, unreadable: dict[str, str], folders: dict[str, str]) -> Page:
    """Return the overview's page, which links to the reports in the tasks' `folders`, given relative to it."""
    links = {task: quote(f"{folder}/report.html") for task, folder in folders.items()}
    tasks: list[list[str | Cell]] = [
        [Cell(task, link=links.get(task)), wording.subtitle(analysis), answer(analysis).headline]
        for task, analysis in overview.analyses.items()
    ]
    sections: dict[str, list[Block]] = {
        "": [*_activity(overview), _trend(overview) or _answer(overview), _notes(overview, unreadable)],
        "Optimizers by tasks": [suite_table(overview, list(overview.analyses), links)],
        "Against the baseline": [figures.gaps_along_axis(overview), *_gap_tables(overview, across=3)],
        "Best learning rates": [figures.learning_rates_along_axis(overview)],
        "Speed-up": _speedups(overview),
        "Each task": [Table(["task", "study", "answer"], tasks, "lll")],
        "Method": [_method(overview)],
    }
    return Page(*_titles(overview), sections)


def terminal_page(overview: Overview, unreadable: dict[str, str]) -> Page:
    """Return the page that is printed: the tables in pieces narrow enough for a terminal, and then the answers."""
    blocks: list[Block] = [suite_table(overview, tasks) for tasks in _in_pieces(list(overview.analyses), 3)]
    blocks += [*_gap_tables(overview, across=2), *_speedups(overview)]
    blocks.append([f"{task}: {answer(analysis).headline}" for task, analysis in overview.analyses.items()])
    blocks += [_notes(overview, unreadable), _trend(overview) or _answer(overview), *_activity(overview)]
    return Page(*_titles(overview), {"": blocks})


def _in_pieces(tasks: list[str], size: int) -> list[list[str]]:
    return [tasks[start : start + size] for start in range(0, len(tasks), size)]


def _activity(overview: Overview) -> list[str]:
    return [f"{task}: {text}" for task, analysis in overview.analyses.items() if (text := wording.activity(analysis))]


def _speedups(overview: Overview) -> list[Block]:
    return speedup_blocks(overview.speedups, list(overview.analyses.values())[-1])


def _titles(overview: Overview) -> tuple[str, str]:
    tasks = list(overview.analyses)
    where = (
        f"at {count(len(tasks), 'value')} of {overview.axis}" if overview.axis else f"on {count(len(tasks), 'task')}"
    )
    devices = {analysis.study.environment.get("device", "") for analysis in overview.analyses.values()} - {""}
    subtitle = listing(tasks, most=8) + (f", on {listing(sorted(devices))}" if devices else "")
    return f"{count(len(overview.means), 'optimizer')} {where}", subtitle


def suite_table(overview: Overview, tasks: list[str], links: dict[str, str] | None = None) -> Table:
    """List each optimizer's mean rank over all the tasks, and its mean score on each of `tasks`."""
    units = {task: Units(overview.analyses[task]) for task in tasks}
    shortlist = overview.verdict.shortlist if overview.verdict and len(overview.mean_ranks) > 1 else []
    rows = []
    for name, means in overview.means.items():
        rank = f"{overview.mean_ranks[name]:.2f}" if name in overview.mean_ranks else MISSING
        scores = [Cell(units[task].number(means[task]), name in overview.analyses[task].shortlist) for task in tasks]
        rows.append([Cell(name, name in shortlist), Cell(rank, name in shortlist), *scores])
    headings = [Cell(f"{task}: {units[task].split}{units[task].label}", link=(links or {}).get(task)) for task in tasks]
    caption = "Scores, and ranks averaged over the tasks (1 is best)."
    if any(analysis.verdict for analysis in overview.analyses.values()):
        caption += " In a task's column with a verdict, the best is among those in bold with 95% confidence."
    return Table(["optimizer", "mean rank", *headings], rows, "lr" + "r" * len(tasks), caption)


def _gap_tables(overview: Overview, across: int) -> list[Table]:
    """List each task's gaps to the baseline in that task's units, with up to `across` tasks in a table."""
    caption = (
        "Score minus the baseline's, with 95% intervals that hold all at once in each column. Bold ones exclude zero. "
        "A limit that the task's runs or its verdict do not support is left out."
    )
    names, tables = [name for name in overview.means if name != overview.baseline], []
    for tasks in _in_pieces([task for task, gaps in overview.shown_gaps.items() if gaps], across):
        columns = [[Cell(f"gap to {overview.baseline}"), *map(Cell, names)]]
        for task in tasks:
            units, gaps = Units(overview.analyses[task]), map(overview.shown_gaps[task].get, names)
            cells = (Cell(units.estimate(gap), gap is not None and not gap.low <= 0 <= gap.high) for gap in gaps)
            columns.append([Cell(f"{task}: {units.gap_label}"), *cells])
        heading, *rows = zip(*columns, strict=True)
        tables.append(Table(heading, rows, "l" + "r" * len(tasks), caption))
    return tables


def _answer(overview: Overview) -> Answer:
    """Say which optimizer is best over all the tasks, and by which test."""
    verdict = overview.verdict
    if overview.pending:
        tasks = f"{len(overview.pending)} of {count(len(overview.pending) + len(overview.analyses), 'task')}"
        return Answer(f"No overall verdict: {tasks} not yet run.", [f"It waits for {listing(overview.pending)}."])
    if len(overview.mean_ranks) < 2:
        return Answer("No overall verdict: fewer than two optimizers have scores on every task.")
    leader = verdict.leader if verdict else next(iter(overview.mean_ranks))
    ranks = overview.mean_ranks
    rank, lead = f"Its mean rank is {ranks[leader]:.2f} of {len(ranks)}.", f"{leader} ranks best"
    if equals := [name for name in ranks if name != leader and isclose(ranks[name], ranks[leader])]:
        lead += f" together with {listing(equals, most=4)}"
    if verdict is None:
        need = "Each task needs a verdict of its own first."
        return Answer(f"No overall verdict: {lead}, but that may be chance.", [f"{rank} {need}"])
    scope = "This is about these tasks: it is no evidence about others."
    won = sum(bool(task.verdict and task.verdict.winner == leader) for task in overview.analyses.values())
    if won == len(overview.analyses) and (overview.repeats is None or verdict.winner is None):
        return Answer(f"{leader} is the winner on every task.", [rank, scope])
    test = f"{'sequential ' if verdict.sequential else ''}paired t-tests on mean ranks over {verdict.repeats} repeats"
    if verdict.winner is not None:
        proof = f"It outranks every rival with 95% confidence, by {test}."
        return Answer(f"{leader} is the overall winner.", [f"{rank} {proof}", scope])
    doubt = f"With 95% confidence, by {test}, the best is one of {listing(verdict.shortlist, most=8)}."
    if overview.repeats is None:
        doubt = f"It is the winner on {won} of {count(len(overview.analyses), 'task')}."
        if beaten := [name for name in overview.mean_ranks if name not in verdict.shortlist]:
            doubt += f" No task's shortlist has {listing(beaten, most=8)}."
    return Answer(f"{lead}, but there is no clear overall winner.", [f"{rank} {doubt}", scope])


def _trend(overview: Overview) -> Answer | None:
    """Along an axis, say whether the lead of the first point's best rival to the baseline lasts to the last point."""
    gaps, baseline = {point: gaps for point, gaps in overview.shown_gaps.items() if gaps}, overview.baseline
    if overview.pending or overview.axis is None or len(gaps) < 2:
        return None
    first, *_, last = gaps
    if (name := next((name for name in gaps[first] if name in gaps[last]), None)) is None:
        return None
    points = {point: overview.analyses[point] for point in gaps if name in gaps[point]}
    words = {point: _relation(analysis, name, baseline, gaps[point][name]) for point, analysis in points.items()}
    headline = f"{name} {words[first]} {baseline} at {first}, and {words[last]} it at {last}."
    if len(set(words.values())) == 1:
        where = "any" if words[first] == _TIED else "every"
        headline = f"{name} {words[first]} {baseline} at {where} point from {first} to {last}."
    details = listing([f"{Units(analysis).estimate(gaps[at][name])} at {at}" for at, analysis in points.items()])
    return Answer(headline, [f"Its gap in {Units(points[last]).gap_label} is {details}. The limits are at 95%."])


def _relation(analysis: Analysis, name: str, baseline: str, gap: Interval) -> str:
    """If one of the two leads the study, the verdict decides, as it allows for headroom. Otherwise the gap decides."""
    is_tied = gap.low <= 0 <= gap.high
    if analysis.verdict and analysis.verdict.leader in (name, baseline):
        is_tied = {name, baseline} <= set(analysis.verdict.shortlist)
    return _TIED if is_tied else "beats" if gap.mean * analysis.study.task.sign > 0 else "loses to"


def left_out(unreadable: dict[str, str]) -> list[str]:
    """Write a sentence for each task whose study could not be read."""
    return [f"{task} is left out: {reason}" for task, reason in unreadable.items()]


def _notes(overview: Overview, unreadable: dict[str, str]) -> list[str]:
    notes = left_out(unreadable)
    for task, analysis in overview.analyses.items():
        notes += [f"{task}: {note}" for note in analysis.study.task.notes]
        if overview.axis is not None:  # After a warm start, a learning rate at the end of its search matters most.
            notes += [f"{task}: {note}" for note in wording.on_standings(analysis)]
    if unranked := [name for name in overview.means if name not in overview.mean_ranks]:
        notes.append(f"Not ranked, for want of scores on some task: {listing(unranked, most=10)}.")
    most = max(analysis.repeats for analysis in overview.analyses.values())
    if overview.mean_ranks and overview.repeats is not None and overview.repeats < most:
        notes.append(f"Ranks use only the {count(overview.repeats, 'repeat')} that every optimizer has on every task.")
    return notes


def _method(overview: Overview) -> str:
    if overview.repeats is None:
        return (
            "On each task the optimizers were ranked by their scores, and each one's ranks were averaged over the "
            f"{count(len(overview.analyses), 'task')}. An overall winner had to be the winner on every task, which "
            "allows for seeds and for headroom. Each task's own report has its method."
        )
    return (
        "Within each repeat of each task the optimizers were ranked by test score, and each one's ranks were averaged "
        f"over the {count(len(overview.analyses), 'task')}. With {FEWEST_REPEATS} repeats or more, these averages are "
        "compared by one-sided paired t-tests across the repeats: an overall winner must outrank every rival at level "
        "0.025. The tasks are taken as given, not as a sample of all tasks. Each task's own report has its method."
    )
