"""What the report on imported runs says, and in which order."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

from steepest.imported.assessing import ImportedAnalysis
from steepest.report import answers, tables, wording
from steepest.report.blocks import Answer, Block, Figure, Notes, Page, Section, Table
from steepest.report.panel_charts import learning_rate_figure
from steepest.report.score_charts import gaps_figure, scores_figure
from steepest.report.units import MISSING, Units, count, listing, settings
from steepest.stats import FEWEST_REPEATS
from steepest.stats.uneven import shared_seeds

_LEFT_OUT = {
    "failed": "Failed or crashed runs are left out: {}. Give nan as the score of any that diverged.",
    "stopped early": "Pruned or killed runs are left out: {}.",
    "unfinished": "Unfinished runs are left out: {}.",
    "blank": "Runs with an empty score are left out: {}.",
}


def full_page(analysis: ImportedAnalysis) -> Page:
    """report.html."""
    is_tuned = analysis.study.trials > 1
    caption = "Each mark is a run. The vertical line is the rate of the setting shown."
    tuning: list[Block] = [replace(figure, caption=caption) for figure in learning_rate_figure(analysis)]
    return _page(
        analysis,
        Section("", [*_answer(analysis), *_notes(analysis)]),
        Section("Ranking", [ranking_table(analysis), *_scores_figure(analysis), *_scope(analysis)]),
        Section("Against the baseline", [*tables.gaps_table(analysis), *gaps_figure(analysis)]),
        Section("Settings tried", [*tuning, replace(tables.settings_table(analysis), caption="")] if is_tuned else []),
        Section("Method", [" ".join(_method(analysis))] if analysis.verdict else []),
    )


def terminal_page(analysis: ImportedAnalysis) -> Page:
    """What is printed. The answer comes last."""
    blocks = [
        ranking_table(analysis),
        *tables.gaps_table(analysis),
        *_notes(analysis),
        *_answer(analysis),
        *_scope(analysis),
    ]
    return _page(analysis, Section("", blocks))


def _page(analysis: ImportedAnalysis, *sections: Section) -> Page:
    task = analysis.study.task
    size = f"{count(len(analysis.standings), 'optimizer')}, {count(len(analysis.runs.rows), 'run')} made elsewhere"
    return Page(
        task.name, f"{size}; {'higher' if task.higher_is_better else 'lower'} {task.metric} is better", sections
    )


def ranking_table(analysis: ImportedAnalysis) -> Table:
    """A study's, with the number of seeds and of settings behind each score."""
    table, finding = tables.ranking_table(analysis, with_gaps=False), analysis.finding
    more = {"seeds": [f"{len(finding.scores.get(each.name, ())):,}" for each in analysis.standings]}
    caption = f"The mean {analysis.study.task.metric} in {analysis.study.task.name}"
    if analysis.study.trials > 1:
        more["best of"] = [f"{each.facts.trials:,}" for each in analysis.standings]
        caption += ", at the best of each optimizer's settings"
    if analysis.verdict:
        caption += ". With 95% confidence the best optimizer is among those in bold"
    rows = [[*row, *cells] for row, *cells in zip(table.rows, *more.values(), strict=True)]
    return Table([*table.columns, *more], rows, table.align + "r" * len(more), f"{caption}.")


def _answer(analysis: ImportedAnalysis) -> Iterator[Block]:
    ranked, units = analysis.ranked, Units.of(analysis)
    if not ranked:
        yield Answer("No verdict: no optimizer could be scored.")
        return
    best = ranked[0]
    chosen = [f"Its settings: {settings(best.recommended)}."] if best.recommended else []
    if analysis.verdict or len(ranked) == 1:
        answer = answers.answer(analysis)
        hopeful = listing([name for name, choice in analysis.finding.choices.items() if choice.rival], most=6)
        doubt = [f"Other settings of {hopeful} scored better than those shown, but on too few seeds to be judged."]
        yield replace(answer, details=[*chosen, *answer.details, *doubt * bool(hopeful)])
    else:
        short = [each.name for each in ranked if len(each.scores) < FEWEST_REPEATS]
        lack = f"A verdict needs {FEWEST_REPEATS} seeds of one setting. With fewer: {listing(short, most=6)}."
        score = f"Its {units.metric} is {units.score(best.mean)}."
        yield Answer(f"No verdict: {best.name} leads, but that may be chance.", [*chosen, f"{score} {lack}"])
    if analysis.needed and len(analysis.finding.choices) > 1:
        total = count(sum(len(each.seeds) for each in analysis.needed), "more run")
        purpose = "To judge these too" if analysis.verdict else "For a verdict"
        yield f"{purpose}, make at least {total} and add them to the table:"
        rows = [[e.optimizer, settings(e.settings) or MISSING, ", ".join(map(str, e.seeds))] for e in analysis.needed]
        yield Table(["optimizer", "settings", "seeds"], rows, "lll")


def _scores_figure(analysis: ImportedAnalysis) -> Iterator[Figure]:
    caption = "Small dots are seeds, or a sample of them if there are very many, and large marks their means."
    if analysis.verdict:
        caption += " Bars are 95% intervals, and blue diamonds are on the shortlist."
    if any(_pairing(analysis)):
        caption += " Shared seeds cancel noise, so the verdict can separate optimizers whose bars overlap."
    for figure in scores_figure(analysis):
        yield replace(figure, caption=caption + " Triangles point beyond the axis." * ("Triangles" in figure.caption))


def _scope(analysis: ImportedAnalysis) -> Iterator[Block]:
    if analysis.verdict:
        yield (
            "The verdict is about the settings shown. It assumes that the runs were alike in all else, and that none "
            "was removed for its score."
        )


def _notes(analysis: ImportedAnalysis) -> Iterator[Block]:
    if notes := [*analysis.runs.notes, *_on_runs(analysis), *_on_choices(analysis), *wording.on_standings(analysis)]:
        yield Notes(notes)


def _on_runs(analysis: ImportedAnalysis) -> Iterator[str]:
    finding = analysis.finding
    endings: dict[str, Counter[str]] = defaultdict(Counter)
    for row in analysis.runs.rows:
        endings[row.ending][row.optimizer] += 1
    yield from (text.format(_tally(endings[ending])) for ending, text in _LEFT_OUT.items() if ending in endings)
    diverged = Counter(row.optimizer for each in finding.choices.values() for row in each.rows if row.score is None)
    if diverged:
        floor = Units.of(analysis).score(finding.floor)
        yield f"Diverged at the settings shown: {_tally(diverged)}. Such a run counts as {floor}, worse than any other."
    kept = Counter({name: sum(map(len, tried.values())) for name, tried in finding.groups.items()})
    if again := endings["finished"] + endings["diverged"] - kept:
        yield (
            f"Rows that repeat an optimizer, setting and seed count as one run, by their mean at the last step: "
            f"{_tally(again)}. If a column tells them apart, name it with --setting or --seed."
        )


def _on_choices(analysis: ImportedAnalysis) -> Iterator[str]:
    choices = analysis.finding.choices
    if picked := [name for name, choice in choices.items() if choice.spent_seeds]:
        names = listing(picked, most=6)
        yield f"The seeds that picked the settings to run again would flatter them, and are left out for {names}."
    tried = {name: len(analysis.finding.groups[name]) for name in choices}
    if tried and max(tried.values()) >= 2 * min(tried.values()):
        most, fewest = max(tried, key=tried.__getitem__), min(tried, key=tried.__getitem__)
        yield f"Tuning was unequal: {most} had {count(tried[most], 'setting')}, and {fewest} had {tried[fewest]:,}."
    if (pairing := _pairing(analysis)) and not all(pairing):
        who = "Optimizers that share too few seeds" if any(pairing) else "The optimizers share too few seeds, so they"
        yield f"{who} are compared unpaired, which takes more runs to tell them apart."


def _pairing(analysis: ImportedAnalysis) -> list[bool]:
    scores = [analysis.finding.scores[each.name] for each in analysis.ranked] if analysis.verdict else []
    return [bool(shared_seeds(*pair)) for pair in combinations(scores, 2)]


def _tally(counts: Counter[str]) -> str:
    return listing([f"{number:,} of {name}" for name, number in counts.items()], most=8)


def _method(analysis: ImportedAnalysis) -> Iterator[str]:
    study, rivals, pairing = analysis.study, len(analysis.ranked), _pairing(analysis)
    yield f"We compared {count(rivals, 'optimizer')} by {study.task.metric}, from the runs in {study.task.name}."
    tests = ["paired t-tests on shared seeds"] * any(pairing) + ["Banerjee's unpaired t-tests"] * (not all(pairing))
    yield f"The tests were one-sided{', anytime-valid' * study.sequential}: {listing(tests)}."
    yield f"A winner had to beat every rival at level 0.025, and the bound on regret used level 0.05/{rivals}."
    if study.trials > 1:
        yield (
            "Each optimizer took part with the setting that had the best mean, of those with three seeds or more. "
            "The level for its leads was divided by the number of settings that competed on those seeds (Bonferroni)."
        )
    if any(standing.diverged for standing in analysis.ranked):
        yield (
            "A diverged run scored below all others, but the leader also won if it beat every rival with the rivals' "
            "diverged runs raised to their worst finished score."
        )
    if analysis.verdict and analysis.verdict.gaps:
        yield f"Gaps to {study.baseline} have simultaneous 95% intervals."
