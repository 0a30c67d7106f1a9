"""Gives each optimizer the steps that fit in the time of one of the baseline's runs."""

import math
from collections.abc import Callable
from dataclasses import replace

from steepest.errors import SteepestError
from steepest.identity.fingerprint import fingerprint
from steepest.identity.readings import still_holds
from steepest.records import UNTOUCHED, Curves, Outcome, Planned, Reading
from steepest.runners.base import Extent, Runner, Subject
from steepest.seeds import derive
from steepest.study.designs.choice import Plan
from steepest.study.storage.store import Store

PASSES = 3  # Each pass is a third of a run.
MOST_PASSES, ENOUGH_SECONDS = 9, 0.5  # Quick runs are timed more often, until the baseline's add up to this.
LEAST_IN_STEPS = 0.1  # This share of a run's time is put down to its steps, whatever the noise says.
_LR_FACTORS = 0.1, 0.001  # Runs are timed below a usual learning rate, as one that diverges may stop early.

Timed = dict[tuple[str, int], list[Outcome]]  # By optimizer and length.


class _UntimedError(SteepestError):
    """A run did not train to its end."""


def at_equal_time(runner: Runner, plan: Plan, store: Store, say: Callable[[str], None]) -> Subject:
    """Return the runner's subject, with a length for each optimizer.

    A length is kept in the folder while what its runs read holds, since a second measurement would make other runs.
    A dry run, whose store is not on disk, measures nothing and goes by the probe steps.
    """
    subject, whole = runner.subject, runner.subject.facts.steps or 1
    baseline = plan.baseline_of(list(subject.optimizers), subject.baseline) or ""
    keys = {name: fingerprint((optimizer.key, optimizer.fixed)) for name, optimizer in subject.optimizers.items()}
    rivals = [name for name in keys if name not in (baseline, UNTOUCHED)]
    memos = {name: f"steps of {keys[name]} in the time of {keys[baseline]}" for name in rivals}
    kept = {name: found for name in rivals if (found := store.recall(subject.key, memos[name]))}
    lengths = {name: n for name, (n, read, digest) in kept.items() if still_holds(Reading(tuple(read), digest))}
    due = [name for name in rivals if name not in lengths]
    if due and store.is_on_disk:
        say("Timing the optimizers, which takes about one run of each.")
        timed = _time(runner, [baseline, *due], whole)
        for name in due:
            lengths[name] = _fitting_steps(timed, name, baseline, whole)
            reading = timed[name, max(steps for _, steps in timed)][-1].reading
            store.remember(subject.key, memos[name], [lengths[name], reading.names, reading.digest])
    elif due:
        seconds = {name: runner.seconds([Planned(name, {}, 0, "tune", 0, 0)]) or 1.0 for name in keys}
        lengths |= {name: max(1, round(whole * seconds[baseline] / seconds[name])) for name in due}
    optimizers = {
        name: replace(optimizer, facts=replace(optimizer.facts, steps=lengths.get(name)))
        for name, optimizer in subject.optimizers.items()
    }
    return replace(subject, optimizers=optimizers)


def _time(runner: Runner, names: list[str], whole: int) -> Timed:
    length = max(2, math.ceil(whole / PASSES))
    try:
        return _time_by_turns(runner, names, max(1, length // 4), length)
    except _UntimedError:  # A user's loop may need more steps than that, as for a warm-up of fixed length.
        return _time_by_turns(runner, names, max(1, whole // 2), max(2, whole))


def _time_by_turns(runner: Runner, names: list[str], brief: int, length: int) -> Timed:
    """Train one run at a time. Two lengths tell the cost of a step from what a run costs only once."""
    timed: Timed = {(name, steps): [] for name in names for steps in (brief, length)}
    for done in range(1, MOST_PASSES + 1):
        for name, steps in timed if done % 2 else reversed(timed):
            timed[name, steps].append(_train(runner, name, steps, done))
        if done >= PASSES and sum(outcome.worker_seconds for outcome in timed[names[0], length]) > ENOUGH_SECONDS:
            break
    return timed


def _train(runner: Runner, name: str, steps: int, trial: int) -> Outcome:
    optimizer = runner.subject.optimizers[name]
    ended: list[Outcome] = []
    for factor in _LR_FACTORS:
        settings = optimizer.usual_settings
        if "lr" in settings and "lr" not in optimizer.fixed:
            settings |= {"lr": settings["lr"] * factor}
        run = Planned(name, settings, derive(0, "timing"), "timing", 0, trial, steps)
        runner.train([run], [run], Extent(1, 1), lambda _, outcomes: ended.extend(outcomes))
        if (outcome := ended[-1]).status in ("ok", "undefined"):
            return outcome
    cause = f"\n\n{outcome.error}" if outcome.error else ""
    raise _UntimedError(f"{name} cannot be timed for equal time: its run of {steps:,} steps {outcome.status}.{cause}")


def _seconds(timed: Timed) -> dict[tuple[str, int], list[float]]:
    """Return each run's time up to its last step if all the curves show that, as the time to start is noisy."""

    def at_end(curves: Curves, steps: int) -> float:
        both = (curves.train_steps, curves.train_seconds), (curves.held_out_steps, curves.held_out_seconds)
        return next((seconds[-1] for marks, seconds in both if seconds and marks[-1] == steps), 0.0)

    in_steps = {key: [at_end(outcome.curves, key[1]) for outcome in timed[key]] for key in timed}
    if all(map(all, in_steps.values())):
        return in_steps
    return {key: [outcome.worker_seconds for outcome in timed[key]] for key in timed}


def _fitting_steps(timed: Timed, name: str, baseline: str, whole: int) -> int:
    """Return the steps that fit in the baseline's run. A gap no larger than that between two passes counts as none."""
    times, (brief, length) = _seconds(timed), sorted({steps for _, steps in timed})

    def cost(name: str) -> tuple[float, float, float]:
        """Return the seconds of the quickest pass, as other work only adds time, those of a step, and their doubt."""
        least, second = sorted(times[name, length])[:2]
        step = (least - min(times[name, brief])) / (length - brief)
        return least, min(max(step, LEAST_IN_STEPS * least / length), least / length), second - least

    (usual, usual_step, usual_doubt), (own, step, doubt) = cost(baseline), cost(name)
    fitting = length + (usual + usual_step * (whole - length) - own) / step
    return max(1, round(fitting)) if abs(own - usual) > max(doubt, usual_doubt) else whole
