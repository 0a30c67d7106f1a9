"""How much sooner than the baseline each optimizer reaches a target: along its curves, or across runs' lengths."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from steepest.analysis.standing import Standing
from steepest.records import Run, StudyRecord
from steepest.stats import FEWEST_REPEATS, Interval
from steepest.stats.speedup import Arrival, arrival, product, ratio, speedup

Progress = tuple[np.ndarray, np.ndarray]  # steps, and merits by seed and step


@dataclass(frozen=True)
class Speedup:
    """The baseline's need over the optimizer's, on the seeds that both had. Above 1 is faster."""

    own: Arrival
    baseline: Arrival
    steps: Interval | None  # None if neither gets there, or both do at once
    seconds: Interval | None  # None too where runs have no time of their own


@dataclass(frozen=True)
class Speedups:
    baseline: str
    target: float
    by_name: dict[str, Speedup]
    across_lengths: bool


def length_of(study: StudyRecord, standing: Standing) -> int | None:
    return standing.facts.steps or study.task.steps


def run_time_ratio(some: Standing, other: Standing) -> Interval | None:
    """How many times as long the one's runs take."""
    return _paired_ratio(*({run.repeat: run.outcome.seconds for run in each.kept} for each in (some, other)))


def along_curves(study: StudyRecord, standings: Sequence[Standing]) -> Speedups | None:
    """None without a baseline, or without curves."""
    curves = {each.name: _curves(study, each) for each in standings if each.scores}
    base = next((each for each in standings if each.name == study.baseline), None)
    if base is None or not curves.get(base.name):
        return None
    sign = study.task.sign
    points = (merits.min() for each in curves.values() for _, merits in each.values())
    floor = min(*points, *(sign * score for each in standings for score in each.scores))
    repeats = {run.repeat for each in standings for run in each.runs if run.outcome.status != "undefined"}

    def seeds(standing: Standing) -> set[int]:
        return {run.repeat for run in standing.runs if run.stage != "tune"} & repeats

    def progress(name: str, shared: list[int]) -> Progress:
        """A seed with no sound run stays at the worst score seen."""
        own = curves[name] or curves[base.name]
        steps = np.unique(np.concatenate([each for each, _ in own.values()]))
        flat = np.zeros(1), np.full(1, floor)
        rows = (curves[name].get(repeat, flat) for repeat in shared)
        return steps, np.array([np.interp(steps, at, merits, left=floor) for at, merits in rows])

    def ends(merits: np.ndarray) -> np.ndarray:
        return merits.max(axis=1) if study.task.score_at == "best" else merits[:, -1]

    found = {}
    for each in standings:
        shared = sorted(seeds(each) & seeds(base))
        if each is not base and each.scores and len(shared) >= FEWEST_REPEATS and (curves[each.name] or not each.kept):
            theirs = progress(base.name, shared)
            cheapness = _paired_ratio(_paces(study, base), _paces(study, each))
            found[each.name] = _speedup(study, progress(each.name, shared), theirs, ends(theirs[1]), cheapness)
    last = sign * float(ends(progress(base.name, sorted(seeds(base)))[1]).mean())
    return Speedups(base.name, last if study.target is None else study.target, found, False) if found else None


def across_lengths(points: Sequence[tuple[StudyRecord, Sequence[Standing]]]) -> Speedups | None:
    """From final scores, each of a whole schedule that was tuned for its length. The points are in rising order."""
    study = points[-1][0]
    sign, baseline = study.task.sign, study.baseline or ""
    ranked = [{each.name: each for each in standings if each.scores} for _, standings in points]
    everywhere = {name: [each[name] for each in ranked] for name in ranked[-1] if all(name in each for each in ranked)}
    if len(points) < 2 or (base := everywhere.pop(baseline, None)) is None:
        return None

    def lengths(standings: list[Standing]) -> np.ndarray:
        return np.array([length_of(at, each) or at.value for (at, _), each in zip(points, standings, strict=True)])

    def progress(standings: list[Standing], seeds: int) -> Progress:
        order = lengths(standings).argsort()
        return lengths(standings)[order], sign * np.array([each.scores[:seeds] for each in standings])[order].T

    def paces(standings: list[Standing]) -> dict[int, float | None]:
        return {run.repeat: (run.outcome.seconds or 0) / lengths(standings)[-1] for run in standings[-1].kept}

    found = {}
    for name, own in everywhere.items():
        if (seeds := min(len(each.scores) for each in own + base)) >= FEWEST_REPEATS:
            theirs, cheapness = progress(base, seeds), _paired_ratio(paces(base), paces(own))
            found[name] = _speedup(study, progress(own, seeds), theirs, theirs[1][:, -1], cheapness)
    target = (base[-1].mean or 0.0) if study.target is None else study.target
    return Speedups(baseline, target, found, True) if found else None


def _speedup(study: StudyRecord, own: Progress, base: Progress, ends: np.ndarray, cheap: Interval | None) -> Speedup:
    """`ends` are the baseline's last merits, and `cheap` is how many times less time a step takes."""
    target = ends if study.target is None else study.target * study.task.sign
    ours, theirs = (arrival(*each, target, study.task.known_resolution) for each in (own, base))
    if study.target is None:  # it is sure to reach its own last score
        theirs = theirs._replace(high=min(theirs.high, float(base[0][-1])))
    steps = speedup(ours, theirs)
    return Speedup(ours, theirs, steps, steps and cheap and product(steps, cheap))


def _steps(study: StudyRecord, standing: Standing, run: Run) -> np.ndarray:
    """A script's points may be merely numbered, which does not do where runs differ in length."""
    steps = np.array(run.outcome.curves.held_out_steps, dtype=float)
    is_numbered = study.equal == "time" and len(steps) and (steps == np.arange(len(steps)) + 1).all()
    return steps * (length_of(study, standing) or 1) / len(steps) if is_numbered else steps


def _curves(study: StudyRecord, standing: Standing) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """Steps and merits, by repeat."""
    curves = {}
    for run in standing.kept:
        steps, scores = _steps(study, standing, run), np.array(run.outcome.curves.held_out_metric)
        usable = (steps > 0) & np.isfinite(scores)
        if usable.sum() > 1 and (np.diff(steps) >= 0).all():
            curves[run.repeat] = steps[usable], scores[usable] * study.task.sign
    return curves


def _paces(study: StudyRecord, standing: Standing) -> dict[int, float | None]:
    """Seconds for a step, by repeat. From the first point on, which leaves out starting and compiling."""
    paces: dict[int, float | None] = {}
    for run in standing.kept:
        steps, seconds = _steps(study, standing, run), run.outcome.curves.held_out_seconds
        if len(steps) > 1 and steps[-1] > steps[0]:
            whole = (run.outcome.seconds or 0) / steps[-1]
            paces[run.repeat] = (seconds[-1] - seconds[0]) / (steps[-1] - steps[0]) if seconds else whole
    return paces


def _paired_ratio(some: Mapping[int, float | None], others: Mapping[int, float | None]) -> Interval | None:
    pairs = [(one, other) for repeat, one in some.items() if one and (other := others.get(repeat))]
    return ratio(*np.array(pairs).T) if len(pairs) >= FEWEST_REPEATS else None
