"""A whole study's optimizers, ranked and judged."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from steepest.analysis.curves import Race, race
from steepest.analysis.standing import Standing, assess
from steepest.records import Run, StudyRecord
from steepest.stats import FEWEST_REPEATS, Verdict, judge


@dataclass(frozen=True)
class Analysis:
    """Everything that a report says about a study."""

    study: StudyRecord
    standings: list[Standing]  # best mean first, then those with no score
    verdict: Verdict | None  # None under three repeats, or if nobody has a score
    race: Race | None
    longer: list[str]  # those with more repeats than the study, as in a column of a reproduction

    @property
    def repeats(self) -> int:
        """How many repeats are complete."""
        return len(self.study.untrained)

    @property
    def ranked(self) -> list[Standing]:
        """The standings that have scores."""
        return [standing for standing in self.standings if standing.scores]

    @property
    def tuned_more(self) -> list[Standing]:
        """Those that searched more hyperparameters than some other that was tuned."""
        fewest = min((len(standing.facts.space) for standing in self.ranked if standing.facts.space), default=0)
        return [standing for standing in self.ranked if len(standing.facts.space) > fewest]


def analyse(study: StudyRecord, ahead: Sequence[Run] = ()) -> Analysis:
    """Score, rank and judge a study, in time linear in its runs. Of the runs `ahead` of it, only failures count."""
    failed = [run for run in ahead if run.outcome.status == "failed"]
    pilots, runs = _by_optimizer(study.pilot), _by_optimizer(study.runs + failed)
    standings = [assess(study, facts, pilots[facts.name], runs[facts.name]) for facts in study.contenders]
    sign = 1 if study.task.higher_is_better else -1
    standings.sort(key=lambda standing: (standing.mean is None, -sign * (standing.mean or 0.0)))
    ranked = [standing for standing in standings if standing.scores]
    places: dict[float | None, int] = {}
    for place, standing in enumerate(ranked, start=1):
        standing.rank = places.setdefault(standing.mean, place)
    curves = {standing.name: standing.held_out_curve for standing in ranked}
    stuck = [standing.name for standing in ranked if not standing.learned]
    beyond = {run.optimizer for run in ahead if len(study.untrained) == study.planned_repeats}
    longer = [standing.name for standing in ranked if standing.name in beyond]
    return Analysis(study, standings, _judge(study, ranked), race(curves, sign, stuck), longer)


def _by_optimizer(runs: list[Run]) -> dict[str, list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[run.optimizer].append(run)
    return groups


def _judge(study: StudyRecord, ranked: list[Standing]) -> Verdict | None:
    if not ranked or len(study.untrained) < FEWEST_REPEATS:
        return None
    scores = {standing.name: standing.scores for standing in ranked}
    test_examples = study.task.examples.get("test")
    return judge(
        scores,
        study.task.higher_is_better,
        sequential=study.sequential,
        baseline=study.baseline if study.baseline in scores else None,
        resolution=1 / test_examples if study.task.metric == "accuracy" and test_examples else 0.0,
    )
