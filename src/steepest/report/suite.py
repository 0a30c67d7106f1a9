"""What a suite's overview says."""

from urllib.parse import quote

from steepest.analysis import Analysis, Overview
from steepest.analysis.words import count, listing
from steepest.report import answers, trend, wording
from steepest.report.blocks import MISSING, Answer, Block, Cell, Notes, Page, Section, Table
from steepest.report.speed import speedup_blocks
from steepest.report.tables import status
from steepest.report.units import Units
from steepest.stats import FEWEST_REPEATS

_TASKS_ACROSS_A_TERMINAL = 3


def full_page(overview: Overview, unreadable: dict[str, str], folders: dict[str, str]) -> Page:
    """The overview page. With the tasks' folders, relative to it, it links to their reports."""
    links = {task: quote(f"{folder}/report.html") for task, folder in folders.items()}
    each_task: list[list[str | Cell]] = [
        [Cell(task, link=links.get(task)), wording.subtitle(analysis), answers.answer(analysis).headline]
        for task, analysis in overview.analyses.items()
    ]
    return _page(
        overview,
        Section("", [*_activity(overview), trend.answer(overview) or answer(overview), *_notes(overview, unreadable)]),
        Section("Optimizers by tasks", [suite_table(overview, list(overview.analyses), links)]),
        Section("Against the baseline", [*trend.gap_figures(overview), *trend.gap_tables(overview, across=3)]),
        Section("Best learning rates", list(trend.lr_figures(overview))),
        Section("Speed-up", _speedups(overview, with_figure=True)),
        Section("Each task", [Table(["task", "study", "answer"], each_task, "lll")]),
        Section("Method", [_method(overview)]),
    )


def terminal_page(overview: Overview, unreadable: dict[str, str]) -> Page:
    """What is printed: the table in pieces narrow enough for a terminal, then the answers."""
    tasks, step = list(overview.analyses), _TASKS_ACROSS_A_TERMINAL
    tables = [suite_table(overview, tasks[start : start + step]) for start in range(0, len(tasks), step)]
    headlines = Notes([f"{task}: {answers.answer(analysis).headline}" for task, analysis in overview.analyses.items()])
    blocks: list[Block] = [*tables, *trend.gap_tables(overview, across=2), *_speedups(overview, with_figure=False)]
    blocks += [headlines, *_notes(overview, unreadable)]
    return _page(overview, Section("", [*blocks, trend.answer(overview) or answer(overview), *_activity(overview)]))


def _activity(overview: Overview) -> list[str]:
    return [f"{task}: {text}" for task, analysis in overview.analyses.items() for text in wording.activity(analysis)]


def _speedups(overview: Overview, with_figure: bool) -> list[Block]:
    return list(speedup_blocks(overview.speedups, list(overview.analyses.values())[-1], with_figure))


def _page(overview: Overview, *sections: Section) -> Page:
    title = f"{count(len(overview.means), 'optimizer')} on {count(len(overview.analyses), 'task')}"
    if overview.axis is not None:
        title = (
            f"{count(len(overview.means), 'optimizer')} at {count(len(overview.analyses), 'value')} of {overview.axis}"
        )
    devices = sorted(
        {device for each in overview.analyses.values() if (device := each.study.environment.get("device"))}
    )
    where = f", on {listing(devices)}" if devices else ""
    return Page(title, listing(list(overview.analyses), most=8) + where, sections)


def suite_table(overview: Overview, tasks: list[str], links: dict[str, str] | None = None) -> Table:
    """Each optimizer's mean rank over all the tasks, and its mean score on each of `tasks`."""
    units = {task: Units.of(overview.analyses[task]) for task in tasks}
    rows = []
    for name, means in overview.means.items():
        rank = f"{overview.mean_ranks[name]:.2f}" if name in overview.mean_ranks else MISSING
        overall = bool(status(name, overview.verdict, len(overview.mean_ranks)))
        scores = [Cell(units[task].number(means[task]), _shortlisted(name, overview.analyses[task])) for task in tasks]
        rows.append([Cell(name, overall), Cell(rank, overall), *scores])
    headings = [Cell(f"{task}: {units[task].label}", link=(links or {}).get(task)) for task in tasks]
    caption = "Scores, and ranks averaged over the tasks (1 is best)."
    if any(analysis.verdict for analysis in overview.analyses.values()):
        caption += " In a task's column with a verdict, the best is among those in bold with 95% confidence."
    return Table(["optimizer", "mean rank", *headings], rows, "lr" + "r" * len(tasks), caption)


def _shortlisted(name: str, analysis: Analysis) -> bool:
    return bool(status(name, analysis.verdict, len(analysis.ranked)))


def answer(overview: Overview) -> Answer:
    """Who is best over all the tasks, and by which test."""
    verdict = overview.verdict
    if overview.pending:
        tasks = f"{len(overview.pending)} of {count(len(overview.pending) + len(overview.analyses), 'task')}"
        return Answer(f"No overall verdict: {tasks} not yet run.", [f"Still to run: {listing(overview.pending)}."])
    if len(overview.mean_ranks) < 2:
        return Answer("No overall verdict: fewer than two optimizers have scores on every task.")
    leader = verdict.leader if verdict else next(iter(overview.mean_ranks))
    rank = f"Its mean rank is {overview.mean_ranks[leader]:.2f} of {len(overview.mean_ranks)}."
    if verdict is None:
        need = "Each task needs a verdict of its own first."
        return Answer(f"No overall verdict: {leader} ranks best, but that may be chance.", [f"{rank} {need}"])
    scope = "This is about these tasks: it is no evidence about others."
    won = [task for task, each in overview.analyses.items() if each.verdict and each.verdict.winner == leader]
    if len(won) == len(overview.analyses) and (overview.repeats is None or verdict.winner is None):
        return Answer(f"{leader} is the winner on every task.", [rank, scope])
    headline = f"{leader} ranks best, but there is no clear overall winner."
    if overview.repeats is None:
        details = [f"{rank} It is the winner on {len(won)} of {count(len(overview.analyses), 'task')}."]
        if beaten := [name for name in overview.mean_ranks if name not in verdict.shortlist]:
            details.append(f"Beaten on every task: {listing(beaten, most=8)}.")
        return Answer(headline, [*details, scope])
    test = f"{'sequential ' if verdict.sequential else ''}paired t-tests on mean ranks over {verdict.repeats} repeats"
    if verdict.winner is not None:
        proof = f"It outranks every rival with 95% confidence, by {test}."
        return Answer(f"{leader} is the overall winner.", [f"{rank} {proof}", scope])
    shortlist = f"With 95% confidence, by {test}, the best is one of {listing(verdict.shortlist, most=8)}."
    return Answer(headline, [f"{rank} {shortlist}", scope])


def left_out(unreadable: dict[str, str]) -> list[str]:
    """A sentence for each task whose study could not be read."""
    return [f"{task} is left out: {reason}" for task, reason in unreadable.items()]


def _notes(overview: Overview, unreadable: dict[str, str]) -> list[Block]:
    notes = left_out(unreadable)
    notes += [f"{task}: {note}" for task, each in overview.analyses.items() for note in each.study.task.notes]
    if overview.axis is not None:  # After a warm start, a learning rate at the end of its search matters most.
        notes += [f"{task}: {note}" for task, each in overview.analyses.items() for note in wording.on_standings(each)]
    if unranked := [name for name in overview.means if name not in overview.mean_ranks]:
        notes.append(f"Not ranked, for want of scores on some task: {listing(unranked, most=10)}.")
    most = max(each.repeats for each in overview.analyses.values())
    if overview.mean_ranks and overview.repeats is not None and overview.repeats < most:
        repeats = count(overview.repeats, "repeat")
        notes.append(f"Ranks use only the {repeats} that every optimizer has on every task.")
    return [Notes(notes)] if notes else []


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
