"""Finds how much sooner than the baseline each optimizer reaches a target, along its curves or across run lengths."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf

import numpy as np

from steepest.analysis.standing import Standing, seconds_by_repeat
from steepest.records import Run, StudyRecord
from steepest.stats import FEWEST_REPEATS, Interval
from steepest.stats.speedup import Arrival, arrival, product, ratio, speedup

SeedCurves = tuple[np.ndarray, np.ndarray]  # The steps, and the merits by seed and step.


@dataclass(frozen=True)
class Speedup:
    """What the baseline needs to reach the target, divided by what an optimizer needs. Above 1 is faster."""

    own: Arrival
    baseline: Arrival
    steps: Interval | None  # None if neither reaches the target, or both do at once.
    seconds: Interval | None  # Also None where runs have no time of their own.


@dataclass(frozen=True)
class Speedups:
    """Each optimizer's speed-up over `baseline`, to the score `target`."""

    baseline: str
    target: float
    by_name: dict[str, Speedup]
    across_lengths: bool

    def steps_to_target(self, name: str) -> float | None:
        """Return the steps after which the optimizer `name` reaches the target, or None if it never does."""
        if name == self.baseline:
            steps = next(iter(self.by_name.values())).baseline.time
        else:
            steps = self.by_name[name].own.time if name in self.by_name else inf
        return None if steps == inf else steps


def length_of(study: StudyRecord, standing: Standing) -> int | None:
    """Return the steps of one of an optimizer's whole runs."""
    return standing.facts.steps or study.task.steps


def along_curves(study: StudyRecord, ranked: Sequence[Standing], baseline: str) -> Speedups | None:
    """Read the speed-ups off the held-out curves of whole runs. There are none if the baseline has no curves."""
    curves = {standing.name: _curves(study, standing) for standing in ranked}
    if not curves.get(baseline):
        return None
    base, sign = next(standing for standing in ranked if standing.name == baseline), study.task.sign
    points = (merits.min() for by_repeat in curves.values() for _, merits in by_repeat.values())
    floor = min(*points, *(sign * score for standing in ranked for score in standing.scores))

    def seed_curves(standing: Standing, repeats: list[int]) -> SeedCurves:
        # A seed with no sound run stays at the worst score seen.
        own, flat = curves[standing.name], (np.zeros(1), np.full(1, floor))
        steps = np.unique(np.concatenate([at for at, _ in (own or curves[baseline]).values()]))
        rows = (own.get(repeat, flat) for repeat in repeats or standing.finding.scores)
        return steps, np.array([np.interp(steps, at, merits, left=floor) for at, merits in rows])

    def ends(repeats: list[int]) -> np.ndarray:
        _, merits = seed_curves(base, repeats)
        return merits.max(axis=1) if study.task.score_at == "best" else merits[:, -1]

    found = {}
    for standing in ranked:
        if standing is not base and (curves[standing.name] or not standing.kept):
            shared = _shared_repeats([standing, base])
            own, theirs = seed_curves(standing, shared), seed_curves(base, shared)
            pace = time_ratio(_step_seconds(study, base), _step_seconds(study, standing))
            found[standing.name] = _speedup(study, own, theirs, ends(shared), pace, bool(shared))
    target = sign * float(ends([]).mean()) if study.target is None else study.target
    return Speedups(baseline, target, found, across_lengths=False) if found else None


def across_lengths(points: Sequence[tuple[StudyRecord, Sequence[Standing]]]) -> Speedups | None:
    """Find the speed-ups from the final scores of studies at rising run lengths, each with its ranked standings."""
    study, baseline = points[-1][0], points[-1][0].baseline or ""
    ranked = [{standing.name: standing for standing in standings} for _, standings in points]
    everywhere = {name: [at[name] for at in ranked] for name in ranked[-1] if all(name in at for at in ranked)}
    if len(points) < 2 or (base := everywhere.pop(baseline, None)) is None:
        return None

    def lengths(standings: list[Standing]) -> np.ndarray:
        return np.array([length_of(at, own) or at.value for (at, _), own in zip(points, standings, strict=True)])

    def seed_curves(standings: list[Standing], repeats: list[int]) -> SeedCurves:
        scores = [[own.finding.scores[repeat] for repeat in repeats] or [own.mean or 0.0] for own in standings]
        order = lengths(standings).argsort()
        return lengths(standings)[order], study.task.sign * np.array(scores)[order].T

    def step_seconds(standings: list[Standing]) -> dict[int, float]:
        longest = seconds_by_repeat(standings[-1].kept)
        return {repeat: seconds / lengths(standings)[-1] for repeat, seconds in longest.items()}

    found = {}
    for name, own in everywhere.items():
        shared = _shared_repeats(own + base)
        theirs, pace = seed_curves(base, shared), time_ratio(step_seconds(base), step_seconds(own))
        found[name] = _speedup(study, seed_curves(own, shared), theirs, theirs[1][:, -1], pace, bool(shared))
    target = (base[-1].mean or 0.0) if study.target is None else study.target
    return Speedups(baseline, target, found, across_lengths=True) if found else None


def _shared_repeats(standings: list[Standing]) -> list[int]:
    """Return the repeats in which all of these have a score, or none if those are too few for an interval."""
    shared = sorted(set.intersection(*(set(standing.finding.scores) for standing in standings)))
    return shared if len(shared) >= FEWEST_REPEATS else []


def _speedup(
    study: StudyRecord, own: SeedCurves, base: SeedCurves, ends: np.ndarray, pace: Interval | None, is_paired: bool
) -> Speedup:
    """`ends` are the baseline's last merits, and `pace` is how many times faster the optimizer's steps are."""
    target = ends if study.target is None else study.target * study.task.sign

    def arrive(steps: np.ndarray, merits: np.ndarray) -> Arrival:
        if is_paired:
            return arrival(steps, merits, target, study.task.known_resolution)
        # Each seed goes in twice, as `arrival` needs two rows. That leaves the mean alone, and the limits are dropped.
        return arrival(steps, np.tile(merits, (2, 1)), float(np.mean(target)))._replace(low=0.0, high=inf)

    ours, theirs = arrive(*own), arrive(*base)
    if study.target is None:  # The baseline is sure to reach its own last score.
        last = float(base[0][-1])
        theirs = theirs._replace(time=min(theirs.time, last), high=min(theirs.high, last))
    steps = speedup(ours, theirs)
    return Speedup(ours, theirs, steps, steps and pace and product(steps, pace))


def _steps(study: StudyRecord, standing: Standing, run: Run) -> np.ndarray:
    """Return the steps of a run's held-out curve. A script's may be merely numbered, and are then scaled."""
    steps = np.array(run.outcome.curves.held_out_steps, dtype=float)
    is_numbered = study.equal == "time" and len(steps) and (steps == np.arange(len(steps)) + 1).all()
    return steps * (length_of(study, standing) or 1) / len(steps) if is_numbered else steps


def _curves(study: StudyRecord, standing: Standing) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """Return the steps and merits of an optimizer's held-out curves, by repeat."""
    curves = {}
    for run in standing.kept:
        if len(run.outcome.curves.held_out_metric) > 1:
            steps, scores = _steps(study, standing, run), np.array(run.outcome.curves.held_out_metric)
            usable = (steps > 0) & np.isfinite(scores)
            if usable.sum() > 1 and (np.diff(steps) >= 0).all():
                curves[run.repeat] = steps[usable], scores[usable] * study.task.sign
    return curves


def _step_seconds(study: StudyRecord, standing: Standing) -> dict[int, float]:
    """Return a step's time by repeat. It counts from the first point on, which leaves out starting and compiling."""
    times = {}
    for run in standing.kept:
        steps, seconds = _steps(study, standing, run), run.outcome.curves.held_out_seconds
        if not run.outcome.is_cold and len(steps) > 1 and steps[-1] > steps[0]:
            whole = (run.outcome.seconds or 0) / steps[-1]
            times[run.repeat] = (seconds[-1] - seconds[0]) / (steps[-1] - steps[0]) if seconds else whole
    return {repeat: time for repeat, time in times.items() if time}


def time_ratio(first: Mapping[int, float], second: Mapping[int, float]) -> Interval | None:
    """Return the ratio of two optimizers' times. It has limits only if two repeats or more have a time of both."""
    if len(pairs := [(time, second[repeat]) for repeat, time in first.items() if repeat in second]) > 1:
        return ratio(*np.array(pairs).T)
    if first and second:
        return Interval(float(np.median([*first.values()]) / np.median([*second.values()])), 0.0, inf)
    return None
