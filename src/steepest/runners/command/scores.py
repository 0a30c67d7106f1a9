"""Reads a run's score from what it left in its folder, and asks where there is more than one reading."""

import math
import re
import shlex
from collections.abc import Collection
from difflib import SequenceMatcher
from functools import partial
from pathlib import PurePosixPath
from statistics import fmean

from steepest.errors import SteepestError
from steepest.runners.command.finished import Finished
from steepest.runners.command.inside.trackers import TENSORBOARD, WANDB
from steepest.runners.command.printed import find_by_label, find_by_pattern, likely_labels
from steepest.runners.command.scoring import Scoring
from steepest.runners.command.series import Series, Timeline, Value
from steepest.runners.command.written import TEXT_SUFFIXES, Columns, logged_columns, table_columns

MOST_LISTED = 8  # An error lists so many readings, files, or keys of one file.


def find_series(finished: Finished, scoring: Scoring) -> list[Series]:
    """Return every reading of the score that the options leave open, the one with the most values first."""
    if (source := scoring.score_from) is None:
        found = _in_text(finished.output, scoring, Timeline(finished))
    elif source in (WANDB, TENSORBOARD):
        found = _in_columns(logged_columns(finished, source), scoring.score, source)
    else:
        names, found = _matching_files(source, finished.tables), []
        for name in names:
            if scoring.score_pattern or name.endswith(TEXT_SUFFIXES):
                in_file = _in_text(finished.table(name), scoring, Timeline(finished, name))
            else:
                in_file = _in_columns(table_columns(finished, name), scoring.score, name)
            if len(names) > 1:
                file_option = _file_option(name, finished.tables)
                for series in in_file:
                    series.option = partial("--score-from {} {}".format, file_option, series.option())
            found += in_file
    # What was given only before the first step, such as the script's settings, is not the score.
    trained = [series for series in found if series.values[-1].step != 0]
    return sorted(trained or found, key=lambda series: -len(series.values))


def _in_text(text: bytes, scoring: Scoring, timeline: Timeline) -> list[Series]:
    if scoring.score_pattern:
        return find_by_pattern(text, scoring.score_pattern, timeline)
    return find_by_label(text, scoring.score, timeline)


def _in_columns(columns: Columns, score: str, source: str) -> list[Series]:
    """A key matches whole, or else by its last parts; and as it is spelt, or else whatever its case and separators."""

    def plain(key: str) -> str:
        return re.sub(r"[\s_/.-]+", " ", key).strip().lower()

    def endings(key: str) -> list[str]:
        return [plain(key.split("/", count)[-1]) for count in range(key.count("/") + 1)]

    keys = [score] if score in columns else [key for key in columns if plain(score) in endings(key)]
    option = "--score {}".format
    return [Series(f"{key} in {source}", partial(option, shlex.quote(key)), columns[key], (key,)) for key in keys]


def _matching_files(wanted: str, names: Collection[str]) -> list[str]:
    """Return the file of that name, or else those whose paths end so. It may hold `*`, or be a full path."""
    path = PurePosixPath(wanted.replace("\\", "/").rpartition("../")[2])
    if str(path) in names:
        return [str(path)]
    if path.is_absolute():
        return sorted((name for name in names if str(path).endswith(f"/{name}")), key=len)[-1:]
    return [name for name in names if path.parts and PurePosixPath(name).match(str(path))]


def _file_option(name: str, names: Collection[str]) -> str:
    """A date or a version in a path differs from run to run, so it becomes `*` where that picks the same file."""
    general = re.sub(r"\d[\d_:.T-]*\d|\d", "*", name)
    return shlex.quote(general if _matching_files(general, names) == [name] else name)


def counted_values(series: Series, scoring: Scoring) -> list[Value]:
    """Return the finite values that may make the score."""
    values = [value for value in series.values if math.isfinite(value.number)]
    by_step = {value.step: value for value in values}
    if scoring.score_at == "best" and len(by_step) > 1:
        # An evaluation may print running averages, of which the last counts, and a model before training is no result.
        return [value for step, value in by_step.items() if step != 0]
    return values


def score_of(series: Series, scoring: Scoring) -> Value:
    """Return the score by one reading, with its rounding. It is NaN or infinite if the last value is."""
    if not math.isfinite(series.values[-1].number):
        return series.values[-1]
    values = counted_values(series, scoring)
    if scoring.score_at == "best":
        return (max if scoring.higher_is_better else min)(reversed(values), key=lambda value: value.number)
    return values[-1]._replace(number=fmean(value.number for value in values[-scoring.values_needed :]))


def agreed_series(found: list[Series], scoring: Scoring, has_ended: bool = True) -> Series:
    """Return the most precise of the readings that were `found`, if all give the same score but for their rounding.

    Readings of different roles, such as the best and the last loss while it still falls, agree only by chance. In a
    run that has not ended, only the roles are compared.

    Raises:
        SteepestError: If the readings differ. It shows each with the option that picks it.
    """
    scores = [score_of(series, scoring) for series in found]
    finest = min(scores, key=lambda score: score.rounding)
    are_equal = all(abs(score.number - finest.number) <= score.rounding * 1.01 for score in scores)
    if len(found) == 1 or (len({series.role for series in found}) == 1 and (are_equal or not has_ended)):
        return found[scores.index(finest)]
    choices = [
        f"  {score.number:g}, from {series.where}\n      {series.option()}"
        for score, series in zip(scores, found[:MOST_LISTED], strict=False)
    ]
    raise SteepestError(
        f"{scoring.name!r} can be read in {len(found)} ways. Start again with the option for the one that you mean; "
        "no finished run is trained again.\n\n" + "\n".join(choices)
    )


def scoring_steps(finished: Finished, scoring: Scoring) -> list[int]:
    """Return how many steps the optimizer had taken each time that the script gave its score, in order."""
    found = find_series(finished, scoring)
    return sorted({value.step for value in found[0].values if value.step is not None}) if found else []


def why_no_score(finished: Finished, scoring: Scoring) -> str:
    """Return a message that says what was looked for, and names the files and keys that the run did write."""
    source, files = scoring.score_from, finished.tables
    if source not in (None, WANDB, TENSORBOARD) and not _matching_files(str(source), files):
        lines = [f"The run wrote no {source}. When runs go side by side, it must be in the working folder or {{out}}."]
    elif scoring.score_pattern:
        lines = [f"The group of score_pattern captured no number in {source or 'the output'}."]
    elif source is None:
        lines = [f"The script printed no number after {scoring.score!r}."]
    else:
        lines = [f"The run gave no number for {scoring.score!r} in {source}."]
    if likely := likely_labels(finished.output, scoring.score):
        printed = " or ".join(map(repr, likely))
        lines += [f"Did you mean {printed}?" if source is None else f"Without --score-from, it prints {printed}."]

    def likeness(key: str) -> float:
        return SequenceMatcher(None, key.lower(), scoring.score.lower()).ratio()

    keys = {tracker: list(logged_columns(finished, tracker)) for tracker in (WANDB, TENSORBOARD)}
    for name in sorted(files, key=lambda name: (finished.home / files[name]).stat().st_size)[: 10 * MOST_LISTED]:
        if name.endswith(TEXT_SUFFIXES):
            keys[_file_option(name, files)] = likely_labels(finished.table(name), scoring.score)
        else:
            keys[_file_option(name, files)] = list(table_columns(finished, name))[:1000]
    ranked = {place: sorted(found, key=likeness, reverse=True)[:MOST_LISTED] for place, found in keys.items() if found}
    places = sorted(ranked, key=lambda place: -likeness(ranked[place][0]))[:MOST_LISTED]
    if not places:
        return " ".join(lines)
    listed = [f"  --score-from {place}    has {', '.join(ranked[place])}" for place in places]
    return "\n".join([" ".join([*lines, "Give --score one of the keys that the run did write:\n"]), *listed])
