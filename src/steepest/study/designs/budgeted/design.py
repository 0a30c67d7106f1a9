"""The two stages joined, and the second: fresh seeds for those that are still in doubt."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from steepest.analysis.confirming import Confirmed, confirmed
from steepest.contenders import spaces
from steepest.records import UNTRAINED, Dimension, Outcome, Planned, StudyRecord
from steepest.seeds import derive
from steepest.stats import FEWEST_REPEATS, StagedTest, Verdict
from steepest.study.designs.base import Rounds, Search
from steepest.study.designs.budgeted.budget import divide, horizon
from steepest.study.designs.budgeted.tuning import Tuning

_EVENLY = 0.2  # the part of the error rate that is shared out whatever tuning showed


class Budgeted:
    """A study of at most so many runs.

    Args:
        budgets: every budget that the study has had, rising. The first decides the tuning; later ones add seeds.
        untrained: whether the runner can score the initial model, as which a run with no score then counts.
        resolution: the step between possible scores; 0 leaves it to be told from them and `test_examples`.
    """

    def __init__(
        self,
        searches: list[Search],
        budgets: Sequence[int],
        *,
        higher_is_better: bool,
        seed: int,
        baseline: str | None = None,
        untrained: bool = False,
        resolution: float = 0.0,
        test_examples: int | None = None,
    ) -> None:
        self._searches, self._budgets = searches, list(budgets)
        self._higher_is_better, self._seed, self._baseline = higher_is_better, seed, baseline
        self._scores_untrained, self._resolution, self._test_examples = untrained, resolution, test_examples
        self._division = divide(searches, budgets[0])
        self._start()

    def _start(self) -> None:
        self._tuning = Tuning(self._searches, self._division, self._higher_is_better, self._seed)
        self._outcomes: dict[str, dict[int, Outcome]] = {}
        self._untrained: dict[int, Outcome] = {}
        self._shares: dict[str, float] = {}
        self._horizon = horizon(len(self._searches), self._division.confirming)
        self._ended = False

    @property
    def expected(self) -> dict[str, int]:
        tuning = self._division.tuning
        each, over = divmod(self._budgets[-1] - sum(tuning.values()), len(tuning))
        return {name: runs + each + (index < over) for index, (name, runs) in enumerate(tuning.items())}

    def rounds(self) -> Rounds:
        self._start()
        yield from self._tuning.rounds()
        if chances := self._tuning.chances():
            # Tuning had seeds of its own, so it may say who gets the most of the error rate, and the tests stay exact.
            even = _EVENLY / len(chances)
            self._shares = {name: (1 - _EVENLY) * chance + even for name, chance in chances.items()}
            self._horizon = horizon(len(chances), self._budgets[0] - self._tuning.spent)
            yield from self._confirm()
        self._ended = True

    def _confirm(self) -> Rounds:
        test = StagedTest(self._shares, self._horizon, self._higher_is_better, self._baseline)
        self._outcomes = {name: {} for name in self._shares}
        spent = self._tuning.spent
        for budget in self._budgets:
            while wanted := self._wanted(test, budget - spent):
                runs = [self._run(name, repeat) for name, repeat in wanted]
                fresh = sorted({repeat for _, repeat in wanted} - self._untrained.keys()) * self._scores_untrained
                runs += [self._run(UNTRAINED, repeat) for repeat in fresh]
                outcomes = yield runs
                spent += len(wanted)
                for run, outcome in zip(runs, outcomes, strict=True):
                    if run.name == UNTRAINED:
                        self._untrained[run.repeat] = outcome
                    elif outcome.status == "failed":
                        self._outcomes.pop(run.name, None)
                    elif run.name in self._outcomes:
                        self._outcomes[run.name][run.repeat] = outcome

    def _run(self, name: str, repeat: int) -> Planned:
        settings = {} if name == UNTRAINED else dict(self._tuning.tuned[name].settings or {})
        return Planned(name, settings, derive(self._seed, "repeat", repeat), "confirm", repeat, 0)

    def _wanted(self, test: StagedTest, left: int) -> list[tuple[str, int]]:
        """The optimizers and repeats of the next round."""
        found = confirmed(
            self._outcomes, self._untrained, self._higher_is_better, self._resolution, self._test_examples
        )
        if (verdict := found.verdict(test)) is None:
            if len(found.void) >= FEWEST_REPEATS and not found.repeats:
                return []
            wanted = list(self._up_to(FEWEST_REPEATS, list(self._outcomes), found))
            return wanted if len(wanted) <= left else []
        names = self._in_doubt(test, verdict, found, left)
        while len(names) > 1:
            seeds = min(len(found.scores[name]) for name in names)
            for step in range(max(seeds // 5, 1), 0, -1):  # later, one more seed changes little: wide rounds are free
                if len(wanted := list(self._up_to(seeds + step, names, found))) <= left:
                    return wanted
            names.pop()
        return []

    def _in_doubt(self, test: StagedTest, verdict: Verdict, found: Confirmed, left: int) -> list[str]:
        """Who should have another seed, the most deserving first."""
        names = list(verdict.shortlist)
        if verdict.more_runs == 0 and len(names) > 1:  # nobody is better by much, but a winner may be within reach
            seeds = {name: len(found.scores[name]) for name in names}
            needed = {
                name: test.seeds_to_show(
                    verdict.leader, verdict.leads[name].mean, verdict.leads[name].spread, seeds[name]
                )
                for name in names[1:]
            }
            needed[verdict.leader] = max(needed.values())
            if sum(max(needed[name] - seeds[name], 0) for name in names) > 2 * left:
                names = names[:1]
        gain = verdict.gaps.get(verdict.leader)
        if gain and gain.low <= 0 <= gain.high and self._baseline not in verdict.shortlist:
            names.append(self._baseline or "")  # beaten, but it is not yet known by how much
        return names

    def _up_to(self, seeds: int, names: list[str], found: Confirmed) -> Iterator[tuple[str, int]]:
        first_new = len(found.repeats) + len(found.void)
        for repeat in [*found.repeats, *range(first_new, first_new + seeds)][:seeds]:
            yield from ((name, repeat) for name in names if repeat not in self._outcomes[name])

    def describe(self, record: StudyRecord) -> StudyRecord:
        tuned = self._tuning.tuned
        design = {
            "kind": "budgeted",
            "budgets": self._budgets,
            "ended": self._ended,
            "settings": {name: spaces.as_json(tuned[name].settings) for name in self._shares},
            "rate_limits": {name: list(map(each.rate, each.peak.limits)) for name, each in tuned.items() if each.peak},
            "broken": [name for name, each in tuned.items() if each.broken],
            "shares": self._shares,
            "horizon": self._horizon,
            "resolution": self._resolution,
            "test_examples": self._test_examples,
        }
        contenders = []
        for facts in record.contenders:
            each = tuned[facts.name]
            described = {name: spaces.describe(values) for name, values in each.search.space.items()}
            places = [place for place in (*(trial.place for trial in each.trials), each.place) if place is not None]
            if places and "lr" not in described:
                low, high = each.rate(min(places)), each.rate(max(places))
                described = {"lr": Dimension(f"{low:g} to {high:g}", low, high, log=True)} | described
            contenders.append(replace(facts, space=described, trials=max(len(each.trials), 1)))
        trials = max(each.runs for each in tuned.values())
        return replace(record, design=design, contenders=contenders, trials=trials, planned_repeats=self._horizon)
