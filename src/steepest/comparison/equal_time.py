"""Gives each optimizer the steps that fit in the time of one of the baseline's runs."""

import math
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import count
from pathlib import Path

from steepest.errors import SteepestError
from steepest.identity.fingerprint import fingerprint
from steepest.records import UNTOUCHED, Outcome, Planned
from steepest.runners.base import Extent, Runner, Subject
from steepest.runners.task.runner import TaskRunner
from steepest.seeds import derive
from steepest.study.storage.store import Store

PASSES = 3  # each of a third of a run
MOST_PASSES, ENOUGH_SECONDS = 9, 0.5  # quick runs are timed more often, until the baseline's add up to this
LEAST_IN_STEPS = 0.1  # the share of a run's time that is put down to its steps, whatever the noise says
_CAUTION = 0.1, 0.001  # times a usual rate: a run that diverges may stop early


class _UntimedError(SteepestError):
    """A run did not train to its end."""


def measured_lengths(runner: Runner, baseline: str, folder: Path, say: Callable[[str], None]) -> dict[str, int]:
    """Each is measured once and then kept in the folder, since a second measurement would make other runs."""
    subject = runner.subject
    keys = {name: fingerprint((each.key, each.fixed)) for name, each in subject.entrants.items()}
    memos = {name: f"steps of {keys[name]} in the time of {keys[baseline]}" for name in _rivals(subject, baseline)}
    with closing(Store(folder, write=True)) as store:
        if due := [name for name, memo in memos.items() if store.recall(subject.key, memo) is None]:
            say("Timing the optimizers, which takes about one run of each.")
            for name, steps in _measure(runner, baseline, due).items():
                store.remember(subject.key, memos[name], steps)
        return {name: store.recall(subject.key, memo) for name, memo in memos.items()}


def foretold_lengths(runner: Runner, baseline: str) -> dict[str, int]:
    """For a dry run, from the probe steps."""
    subject = runner.subject
    seconds = {name: runner.seconds([Planned(name, {}, 0, "tune", 0, 0)]) or 1.0 for name in subject.entrants}
    whole = (subject.facts.steps or 1) * seconds[baseline]
    return {name: max(1, round(whole / seconds[name])) for name in _rivals(subject, baseline)}


def with_lengths(subject: Subject, lengths: Mapping[str, int]) -> Subject:
    entrants = {
        name: replace(each, facts=replace(each.facts, steps=lengths.get(name)))
        for name, each in subject.entrants.items()
    }
    return replace(subject, entrants=entrants)


def _rivals(subject: Subject, baseline: str) -> list[str]:
    return [name for name in subject.entrants if name not in (baseline, UNTOUCHED)]


def _measure(runner: Runner, baseline: str, names: list[str]) -> dict[str, int]:
    whole = runner.subject.facts.steps or 1
    length = max(2, math.ceil(whole / PASSES))
    try:
        return _fitting(runner, baseline, names, max(1, length // 4), length)
    except _UntimedError:  # a user's loop may need more steps than that, as for a warm-up of fixed length
        return _fitting(runner, baseline, names, max(1, whole // 2), max(2, whole))


def _fitting(runner: Runner, baseline: str, names: list[str], brief: int, length: int) -> dict[str, int]:
    """One run at a time and by turns. Two lengths tell the cost of a step from what a run costs only once."""
    whole = runner.subject.facts.steps or 1
    times: dict[tuple[str, int], list[float]] = {(name, n): [] for name in (baseline, *names) for n in (brief, length)}
    for done in count(1):
        for name, steps in list(times)[:: 1 if done % 2 else -1]:
            times[name, steps].append(_seconds(runner, name, steps, done))
        if done >= (PASSES if sum(times[baseline, length]) > ENOUGH_SECONDS else MOST_PASSES):
            break

    def cost(name: str) -> tuple[float, float, float]:
        """Of the quickest pass, as other work only adds time: its seconds, those of a step, and their doubt."""
        least, second = sorted(times[name, length])[:2]
        step = (least - min(times[name, brief])) / (length - brief)
        return least, min(max(step, LEAST_IN_STEPS * least / length), least / length), second - least

    usual, usual_step, usual_doubt = cost(baseline)
    lengths = {}
    for name in names:
        own, step, doubt = cost(name)
        fitting = length + (usual + usual_step * (whole - length) - own) / step
        lengths[name] = max(1, round(fitting)) if abs(own - usual) > max(doubt, usual_doubt) else whole
    return lengths


def _seconds(runner: Runner, name: str, steps: int, trial: int) -> float:
    entrant = runner.subject.entrants[name]
    ended: list[Outcome] = []
    for caution in _CAUTION:
        settings = entrant.usual_settings
        if "lr" in settings and "lr" not in entrant.fixed:
            settings |= {"lr": settings["lr"] * caution}
        run = Planned(name, settings, derive(0, "timing"), "tune", -1, trial, steps)
        runner.train([run], [run], Extent(1, 1), lambda _, outcomes: ended.extend(outcomes))
        if (outcome := ended[-1]).status in ("ok", "undefined"):
            return outcome.curves.train_seconds[-1] if isinstance(runner, TaskRunner) else outcome.worker_seconds
    cause = f"\n\n{outcome.error}" if outcome.error else ""
    raise _UntimedError(f"{name} cannot be timed for equal time: its run of {steps:,} steps {outcome.status}.{cause}")
