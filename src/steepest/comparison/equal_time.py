"""Gives each optimizer the steps that fit in the time of one of the baseline's runs."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from steepest.errors import SteepestError
from steepest.identity.fingerprint import fingerprint
from steepest.identity.readings import still_holds
from steepest.records import UNTOUCHED, Curves, Outcome, Planned, Reading
from steepest.runners.base import Extent, Runner, Subject
from steepest.seeds import derive
from steepest.study.storage.store import Store

PASSES = 3  # each of a third of a run
MOST_PASSES, ENOUGH_SECONDS = 9, 0.5  # quick runs are timed more often, until the baseline's add up to this
LEAST_IN_STEPS = 0.1  # the share of a run's time that is put down to its steps, whatever the noise says
_CAUTION = 0.1, 0.001  # times a usual rate: a run that diverges may stop early

Timed = dict[tuple[str, int], list[Outcome]]  # by optimizer and length


class _UntimedError(SteepestError):
    """A run did not train to its end."""


def measured_lengths(runner: Runner, baseline: str, store: Store, say: Callable[[str], None]) -> dict[str, int]:
    """Each is kept in the folder while what its runs read holds, since a second measurement would make other runs."""
    subject = runner.subject
    keys = {name: fingerprint((each.key, each.fixed)) for name, each in subject.entrants.items()}
    memos = {name: f"steps of {keys[name]} in the time of {keys[baseline]}" for name in _rivals(subject, baseline)}
    kept = {name: found for name, memo in memos.items() if (found := store.recall(subject.key, memo))}
    lengths = {name: n for name, (n, read, digest) in kept.items() if still_holds(Reading(tuple(read), digest))}
    if due := [name for name in memos if name not in lengths]:
        say("Timing the optimizers, which takes about one run of each.")
        timed = _time(runner, [baseline, *due])
        for name in due:
            lengths[name] = _fitting(timed, name, baseline, subject.facts.steps or 1)
            reading = timed[name, max(steps for _, steps in timed)][-1].reading
            store.remember(subject.key, memos[name], [lengths[name], reading.names, reading.digest])
    return lengths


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
    return replace(subject, optimizers=entrants)


def _rivals(subject: Subject, baseline: str) -> list[str]:
    return [name for name in subject.entrants if name not in (baseline, UNTOUCHED)]


def _time(runner: Runner, names: list[str]) -> Timed:
    whole = runner.subject.facts.steps or 1
    length = max(2, math.ceil(whole / PASSES))
    try:
        return _by_turns(runner, names, max(1, length // 4), length)
    except _UntimedError:  # a user's loop may need more steps than that, as for a warm-up of fixed length
        return _by_turns(runner, names, max(1, whole // 2), max(2, whole))


def _by_turns(runner: Runner, names: list[str], brief: int, length: int) -> Timed:
    """One run at a time. Two lengths tell the cost of a step from what a run costs only once."""
    timed: Timed = {(name, steps): [] for name in names for steps in (brief, length)}
    for done in range(1, MOST_PASSES + 1):
        for name, steps in list(timed)[:: 1 if done % 2 else -1]:
            timed[name, steps].append(_run(runner, name, steps, done))
        if done >= PASSES and sum(each.worker_seconds for each in timed[names[0], length]) > ENOUGH_SECONDS:
            break
    return timed


def _run(runner: Runner, name: str, steps: int, trial: int) -> Outcome:
    entrant = runner.subject.entrants[name]
    ended: list[Outcome] = []
    for caution in _CAUTION:
        settings = entrant.usual_settings
        if "lr" in settings and "lr" not in entrant.fixed:
            settings |= {"lr": settings["lr"] * caution}
        run = Planned(name, settings, derive(0, "timing"), "timing", 0, trial, steps)
        runner.train([run], [run], Extent(1, 1), lambda _, outcomes: ended.extend(outcomes))
        if (outcome := ended[-1]).status in ("ok", "undefined"):
            return outcome
    cause = f"\n\n{outcome.error}" if outcome.error else ""
    raise _UntimedError(f"{name} cannot be timed for equal time: its run of {steps:,} steps {outcome.status}.{cause}")


def _seconds(timed: Timed) -> dict[tuple[str, int], list[float]]:
    """Up to the last step where all the curves show that, which is free of the noise of starting a script."""

    def at_end(curves: Curves, steps: int) -> float:
        both = (curves.train_steps, curves.train_seconds), (curves.held_out_steps, curves.held_out_seconds)
        return next((seconds[-1] for marks, seconds in both if seconds and marks[-1] == steps), 0.0)

    inner = {key: [at_end(each.curves, key[1]) for each in outcomes] for key, outcomes in timed.items()}
    return inner if all(map(all, inner.values())) else {key: [e.worker_seconds for e in timed[key]] for key in timed}


def _fitting(timed: Timed, name: str, baseline: str, whole: int) -> int:
    """A difference that is no larger than that between two passes counts as none."""
    times, (brief, length) = _seconds(timed), sorted({steps for _, steps in timed})

    def cost(name: str) -> tuple[float, float, float]:
        """Of the quickest pass, as other work only adds time: its seconds, those of a step, and their doubt."""
        least, second = sorted(times[name, length])[:2]
        step = (least - min(times[name, brief])) / (length - brief)
        return least, min(max(step, LEAST_IN_STEPS * least / length), least / length), second - least

    (usual, usual_step, usual_doubt), (own, step, doubt) = cost(baseline), cost(name)
    fitting = length + (usual + usual_step * (whole - length) - own) / step
    return max(1, round(fitting)) if abs(own - usual) > max(doubt, usual_doubt) else whole
