"""Writes imported runs and their verdict as the record that every report reads."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from statistics import fmean
from typing import Any

import numpy as np

from steepest.analysis.tuning import edges_of, is_number
from steepest.analysis.words import count, listing
from steepest.imported.assessment import Assessment, Settings
from steepest.imported.runs import JudgeOptions, Row
from steepest.records import OWN_SCHEDULE, ContenderFacts, Dimension, Outcome, Run, StudyRecord, TaskFacts
from steepest.stats import FEWEST_REPEATS
from steepest.stats.uneven import chosen_interval
from steepest.summary import Finding, Needed, Summary

_STATUSES: dict[str, Any] = {"finished": "ok", "diverged": "diverged", "failed": "failed"}
_LEFT_OUT = {
    "failed": "Runs that failed or crashed are left out: {}. If they diverged, pass --failed diverged.",
    "unfinished": "Runs that have not ended are left out: {}.",
    "short": "Runs that ended before the others are left out as unfinished: {}. To count them, pass --shorter keep.",
    "blank": "Runs with an empty score are left out: {}.",
}
_SCOPE = (
    "The verdict is about the settings shown. It assumes that the runs were alike in all else, and that none was "
    "removed for its score."
)
_METHOD = (
    "Each optimizer took part with the setting that had the best mean, of those with three seeds or more. The tests "
    "were one-sided{} t-tests: paired where two optimizers shared enough seeds, and otherwise Banerjee's. A winner had "
    "to beat every rival at level 0.025, and the bound on regret used 0.05 over the number of optimizers, both divided "
    "by the number of settings that the leader's was chosen from. A diverged run scored below all others, but the "
    "leader also won if it beat every rival with the rivals' diverged runs raised to their worst finished score."
)


def to_record(
    rows: list[Row], assessment: Assessment, task: TaskFacts, options: JudgeOptions, notes: list[str]
) -> StudyRecord:
    """Describe the runs as a study, in which seeds are repeats and each optimizer's settings are trials."""
    repeats: dict[Hashable, int] = {}
    trials: dict[str, dict[Settings, int]] = defaultdict(dict)
    runs = []
    for row in rows:
        trial = trials[row.optimizer].setdefault(row.settings, len(trials[row.optimizer]))
        if status := _STATUSES.get(row.state):
            values = dict(row.settings) | ({} if isinstance(row.seed, tuple) else {"seed": row.seed})
            outcome = Outcome(status, test=row.score if status == "ok" else None)
            runs.append(
                Run(row.optimizer, repeats.setdefault(row.seed, len(repeats)), trial, values, outcome, "imported")
            )

    contenders, findings = [], {}
    for name, numbers in trials.items():
        choice, space = assessment.choices.get(name), _space(list(numbers))
        contenders.append(ContenderFacts(name, "", "", OWN_SCHEDULE, len(choice.tried) if choice else 0, space))
        if choice is None or name not in assessment.scores:
            findings[name] = Finding(not_judged="its runs diverged" if choice else "no run finished with a score")
            continue
        scores = {repeats[seed]: score for seed, score in assessment.scores[name].items()}
        interval = chosen_interval(
            np.array([*scores.values()]), choice.among, task.higher_is_better, options.sequential
        )
        findings[name] = Finding(
            dict(choice.settings),
            fmean(scores.values()),
            interval,
            scores,
            not_judged=f"no setting has {FEWEST_REPEATS} seeds" if assessment.verdict and not interval else None,
            trials=dict.fromkeys(scores, numbers[choice.settings]),
            edges=edges_of(dict(choice.settings), space),
        )

    summary = Summary(
        findings,
        assessment.verdict,
        spent=len(runs),
        needed=list(_needed_runs(assessment)),
        size=f"{count(len(rows), 'run')} made elsewhere",
        method=_METHOD.format(", anytime-valid" if options.sequential else "") if assessment.verdict else "",
        scope=_SCOPE,
        notes=[*notes, *_notes(rows, assessment)],
    )
    names = list(dict.fromkeys(name for row in rows for name, _ in row.settings))
    return StudyRecord(
        task,
        contenders,
        planned_repeats=max(len(finding.scores) for finding in findings.values()),
        trials=max(facts.trials for facts in contenders),
        seed=0,
        baseline=options.baseline,
        environment={},
        sequential=options.sequential,
        runs=runs,
        design={"kind": "imported", "settings": names, "needed": [vars(needed) for needed in summary.needed]},
        summary=summary,
    )


def _space(tried: list[Settings]) -> dict[str, Dimension]:
    """Describe each setting of which an optimizer tried several values."""
    by_name, space = defaultdict(list), {}
    for name, value in dict.fromkeys(item for settings in tried for item in settings):
        by_name[name].append(value)
    for name, values in by_name.items():
        if len(values) > 1 and all(map(is_number, values)):
            low, high, is_rate = min(values), max(values), name == "lr" and min(values) > 0
            description = f"{len(values):,} values from {low:.3g} to {high:.3g}"
            space[name] = Dimension(description, low, high, log=is_rate, choices=None if is_rate else values)
        elif len(values) > 1:
            space[name] = Dimension(listing(list(map(str, values)), most=7))
    return space


def _needed_runs(assessment: Assessment) -> Iterator[Needed]:
    """Name seeds that pair with the others' where possible, and never one that had a part in choosing."""
    used = {name: set().union(*choice.tried.values()) for name, choice in assessment.choices.items()}
    judged = Counter(seed for scores in assessment.scores.values() if len(scores) >= FEWEST_REPEATS for seed in scores)
    pool = [seed for seed, _ in judged.most_common() if not isinstance(seed, tuple)]
    everyones = set().union(*used.values())
    pool += [seed for seed in range(1, 1 + len(everyones) + FEWEST_REPEATS) if seed not in everyones]
    for name, scores in assessment.scores.items():
        if (choice := assessment.choices[name]).lacking is not None:
            more = FEWEST_REPEATS - (len(scores) if len(choice.tried) == 1 else 0)
            yield Needed(name, dict(choice.lacking), [seed for seed in pool if seed not in used[name]][:more])


def _notes(rows: list[Row], assessment: Assessment) -> Iterator[str]:
    for state, text in _LEFT_OUT.items():
        if counts := Counter(row.optimizer for row in rows if row.state == state):
            yield text.format(listing([f"{number:,} of {name}" for name, number in sorted(counts.items())], most=8))
    ended = [row[:3] for row in rows if row.state in ("finished", "diverged")]
    if again := len(ended) - len(set(ended)):
        yield (
            f"Rows that repeat an optimizer, setting and seed count as one run, by their mean: {again:,}. If a column "
            "tells them apart, name it with --setting or --seed."
        )
    choices = {name: assessment.choices[name] for name in assessment.scores}
    if names := [name for name, choice in choices.items() if choice.lacking not in (None, choice.settings)]:
        yield f"Other settings of {listing(names, 6)} scored better than those shown, but on too few seeds to count."
    if names := [name for name, choice in choices.items() if len(choice.scores) < len(choice.tried[choice.settings])]:
        yield f"The seeds that picked the settings to run again flatter them, and are left out for {listing(names, 6)}."
    tried = sorted((len(choice.tried), name) for name, choice in choices.items())
    if tried and tried[-1][0] >= 2 * tried[0][0]:
        (fewest, least_tuned), (most, most_tuned) = tried[0], tried[-1]
        yield f"Tuning was unequal: {most_tuned} had {most:,} settings, and {least_tuned} had {fewest:,}."
