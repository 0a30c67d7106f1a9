"""How much sooner than the baseline each optimizer reaches a target: along its curves, or across runs' lengths."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf

import numpy as np

from steepest.analysis.standing import Standing
from steepest.records import Run, StudyRecord
from steepest.stats import FEWEST_REPEATS, Interval
from steepest.stats.speedup import Arrival, arrival, product, ratio, speedup

SeedCurves = tuple[np.ndarray, np.ndarray]  # steps, and merits by seed and step


@dataclass(frozen=True)
class Speedup:
    """The baseline's need over the optimizer's. Above 1 is faster."""

    own: Arrival
    baseline: Arrival
    steps: Interval | None  # None if neither gets there, or both do at once
    seconds: Interval | None  # None too where runs have no time of their own
    is_paired: bool  # False if the two share too few seeds; the limits are then 0 and infinity


@dataclass(frozen=True)
class Speedups:
    """Each optimizer's speed-up over `baseline`, to the score `target`."""

    baseline: str
    target: float
    by_name: dict[str, Speedup]
    across_lengths: bool

    def steps_to_target(self, name: str) -> float | None:
        """None if the optimizer never gets there."""
        if name == self.baseline:
            steps = next(iter(self.by_name.values())).baseline.time
        else:
            steps = self.by_name[name].own.time if name in self.by_name else inf
        return None if steps == inf else steps


def length_of(study: StudyRecord, standing: Standing) -> int | None:
    """The steps of one of this optimizer's whole runs."""
    return standing.facts.steps or study.task.steps


def run_time_ratio(some: Standing, other: Standing) -> Interval | None:
    """How many times as long the one's runs take."""
    return _time_ratio(*({run.repeat: run.outcome.seconds for run in each.timed} for each in (some, other)))


def along_curves(study: StudyRecord, ranked: Sequence[Standing], baseline: str) -> Speedups | None:
    """Speed-ups from the held-out curves of whole runs. None if the baseline has no curves."""
    curves = {each.name: _curves(study, each) for each in ranked}
    base = next((each for each in ranked if each.name == baseline), None)
    if base is None or not curves[baseline]:
        return None
    sign = study.task.sign
    points = (merits.min() for each in curves.values() for _, merits in each.values())
    floor = min(*points, *(sign * score for each in ranked for score in each.scores))

    def seed_curves(standing: Standing, repeats: list[int]) -> SeedCurves:
        """A seed with no sound run stays at the worst score seen."""
        own = curves[standing.name]
        steps = np.unique(np.concatenate([at for at, _ in (own or curves[baseline]).values()]))
        flat = np.zeros(1), np.full(1, floor)
        rows = (own.get(repeat, flat) for repeat in repeats)
        return steps, np.array([np.interp(steps, at, merits, left=floor) for at, merits in rows])

    def ends(merits: np.ndarray) -> np.ndarray:
        return merits.max(axis=1) if study.task.score_at == "best" else merits[:, -1]

    found = {}
    for each in ranked:
        if each is not base and (curves[each.name] or not each.kept):
            shared = _shared_repeats([each, base])
            own, theirs = (seed_curves(one, shared or list(one.finding.scores)) for one in (each, base))
            cheapness = _time_ratio(_paces(study, base), _paces(study, each))
            found[each.name] = _speedup(study, own, theirs, ends(theirs[1]), cheapness, is_paired=bool(shared))
    last = sign * float(ends(seed_curves(base, list(base.finding.scores))[1]).mean())
    return Speedups(baseline, last if study.target is None else study.target, found, False) if found else None


def across_lengths(points: Sequence[tuple[StudyRecord, Sequence[Standing]]]) -> Speedups | None:
    """Speed-ups from final scores, each of a whole schedule tuned for its length. The points are in rising order."""
    study = points[-1][0]
    sign, baseline = study.task.sign, study.baseline or ""
    ranked = [{each.name: each for each in standings} for _, standings in points]
    everywhere = {name: [each[name] for each in ranked] for name in ranked[-1] if all(name in each for each in ranked)}
    if len(points) < 2 or (base := everywhere.pop(baseline, None)) is None:
        return None

    def lengths(standings: list[Standing]) -> np.ndarray:
        return np.array([length_of(at, each) or at.value for (at, _), each in zip(points, standings, strict=True)])

    def seed_curves(standings: list[Standing], repeats: list[int]) -> SeedCurves:
        scores = [[each.finding.scores[repeat] for repeat in repeats] or [each.mean or 0.0] for each in standings]
        order = lengths(standings).argsort()
        return lengths(standings)[order], sign * np.array(scores)[order].T

    def paces(standings: list[Standing]) -> dict[int, float | None]:
        return {run.repeat: (run.outcome.seconds or 0) / lengths(standings)[-1] for run in standings[-1].timed}

    found = {}
    for name, own in everywhere.items():
        shared = _shared_repeats(own + base)
        theirs, cheapness = seed_curves(base, shared), _time_ratio(paces(base), paces(own))
        found[name] = _speedup(study, seed_curves(own, shared), theirs, theirs[1][:, -1], cheapness, bool(shared))
    target = (base[-1].mean or 0.0) if study.target is None else study.target
    return Speedups(baseline, target, found, True) if found else None


def _shared_repeats(standings: list[Standing]) -> list[int]:
    """The repeats in which all of them have a score, or none if those are too few for an interval."""
    shared = sorted(set.intersection(*(set(each.finding.scores) for each in standings)))
    return shared if len(shared) >= FEWEST_REPEATS else []


def _speedup(
    study: StudyRecord, own: SeedCurves, base: SeedCurves, ends: np.ndarray, cheap: Interval | None, is_paired: bool
) -> Speedup:
    """`ends` are the baseline's last merits, and `cheap` is how many times less time a step takes."""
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
    return Speedup(ours, theirs, steps, steps and cheap and product(steps, cheap), is_paired)


def _steps(study: StudyRecord, standing: Standing, run: Run) -> np.ndarray:
    """A script's points may be merely numbered, which does not do where runs differ in length."""
    steps = np.array(run.outcome.curves.held_out_steps, dtype=float)
    is_numbered = study.equal == "time" and len(steps) and (steps == np.arange(len(steps)) + 1).all()
    return steps * (length_of(study, standing) or 1) / len(steps) if is_numbered else steps


def _curves(study: StudyRecord, standing: Standing) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """Steps and merits, by repeat."""
    curves = {}
    for run in standing.kept:
        if len(run.outcome.curves.held_out_metric) > 1:
            steps, scores = _steps(study, standing, run), np.array(run.outcome.curves.held_out_metric)
            usable = (steps > 0) & np.isfinite(scores)
            if usable.sum() > 1 and (np.diff(steps) >= 0).all():
                curves[run.repeat] = steps[usable], scores[usable] * study.task.sign
    return curves


def _paces(study: StudyRecord, standing: Standing) -> dict[int, float | None]:
    """Seconds for a step, by repeat. From the first point on, which leaves out starting and compiling."""
    paces: dict[int, float | None] = {}
    for run in standing.timed:
        steps, seconds = _steps(study, standing, run), run.outcome.curves.held_out_seconds
        if len(steps) > 1 and steps[-1] > steps[0]:
            whole = (run.outcome.seconds or 0) / steps[-1]
            paces[run.repeat] = (seconds[-1] - seconds[0]) / (steps[-1] - steps[0]) if seconds else whole
    return paces


def _time_ratio(some: Mapping[int, float | None], others: Mapping[int, float | None]) -> Interval | None:
    """The ratio of two optimizers' times. It has limits only where two repeats or more have a time of both."""
    pairs = [(one, other) for repeat, one in some.items() if one and (other := others.get(repeat))]
    if len(pairs) > 1:
        return ratio(*np.array(pairs).T)
    times, other_times = ([time for time in each.values() if time] for each in (some, others))
    return Interval(float(np.median(times) / np.median(other_times)), 0.0, inf) if times and other_times else None
