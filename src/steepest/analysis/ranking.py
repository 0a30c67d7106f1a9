"""A whole study's optimizers, ranked and judged."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from steepest.analysis.budgeted import assess_budgeted
from steepest.analysis.curves import Race, race
from steepest.analysis.grid import assess_grid
from steepest.analysis.speedups import Speedups, along_curves
from steepest.analysis.standing import Standing
from steepest.records import Run, StudyRecord
from steepest.stats import Verdict


@dataclass(frozen=True)
class Analysis:
    """Everything that a report says about a study."""

    study: StudyRecord
    standings: list[Standing]  # the shortlist, then the rest, each best first; then those with no score
    verdict: Verdict | None  # None under three repeats, or if nobody has a score
    race: Race | None
    longer: list[str]  # those with more repeats than the study, as in a column of a reproduction
    void: int  # repeats that are left out, as the metric was undefined for everyone

    @cached_property
    def speedups(self) -> Speedups | None:
        return along_curves(self.study, self.standings)

    @cached_property
    def metrics(self) -> list[str]:
        """The names of the further metrics, which are not judged."""
        return list(dict.fromkeys(name for each in self.standings for run in each.kept for name in run.outcome.metrics))

    @property
    def repeats(self) -> int:
        """How many repeats are complete. In a budgeted study, the most confirming seeds that any optimizer has."""
        if self.study.is_budgeted:
            return max(len(standing.scores) for standing in self.standings)
        return self.study.complete_repeats - self.void

    def spent(self, stage: str) -> int:
        """How many runs of a stage have ended."""
        return sum(run.stage == stage for run in self.study.runs)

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
    failed = [run for run in ahead if run.outcome.status == "failed" and not study.is_budgeted]
    pilots, runs = _by_optimizer(study.pilot), _by_optimizer(study.runs + failed)
    standings = [Standing(facts, pilots[facts.name], runs[facts.name]) for facts in study.contenders]
    verdict, void = (assess_budgeted if study.is_budgeted else assess_grid)(study, standings)
    sign = study.task.sign

    def behind(standing: Standing) -> tuple[bool, float]:
        if verdict and verdict.leads:  # means over different seeds do not compare
            return standing.name != verdict.leader, getattr(verdict.leads.get(standing.name), "mean", 0.0)
        return True, -sign * (standing.mean or 0.0)

    standings.sort(key=lambda standing: (standing.mean is None, behind(standing)))
    places: dict[tuple[bool, float], int] = {}
    for place, standing in enumerate((standing for standing in standings if standing.scores), start=1):
        standing.rank = places.setdefault(behind(standing), place)
    shortlist = set(verdict.shortlist if verdict else ())
    standings.sort(key=lambda standing: standing.name not in shortlist)
    ranked = [standing for standing in standings if standing.scores]
    curves = {standing.name: standing.held_out_curve for standing in ranked}
    stuck = [standing.name for standing in ranked if not standing.learned]
    beyond = {
        run.optimizer for run in ahead if study.complete_repeats == study.planned_repeats and not study.is_budgeted
    }
    longer = [standing.name for standing in ranked if standing.name in beyond]
    return Analysis(study, standings, verdict, race(curves, sign, stuck), longer, void)


def _by_optimizer(runs: list[Run]) -> dict[str, list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[run.optimizer].append(run)
    return groups
