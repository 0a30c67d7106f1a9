"""The design's face to a study: from a history to the next round, and to a summary."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from steepest.contenders import spaces
from steepest.records import Dimension, Planned, StudyRecord
from steepest.seeds import derive
from steepest.study.designs.adaptive.evidence import Evidence
from steepest.study.designs.adaptive.policy import Policy
from steepest.study.designs.adaptive.space import SearchSpace
from steepest.study.designs.adaptive.verdict import summarise
from steepest.study.designs.base import History, Search
from steepest.summary import Summary

RUNS_EACH = 15  # The default budget, for each optimizer.
# The chance of being wrong at which a rival is beaten when the budget is spent, and the share of it that holds before.
# Over all of a study's looks, equal optimizers then get a winner in under 5% of simulated studies.
_LEVEL, _EARLY_SHARE = 0.01, 0.35


def default_budget(searches: Sequence[Search]) -> int:
    return RUNS_EACH * len(searches)


def smallest_budget(searches: Sequence[Search]) -> int:
    """Three runs bracket an optimizer's learning rate, and two more show the noise between seeds."""
    return 3 * len(searches) + 2 * any(SearchSpace(search).is_tuned for search in searches)


class Adaptive:
    """Spends each run on the largest doubt, until there is a well-tuned winner or the budget is gone.

    Args:
        searches: What is open about each optimizer.
        budget: In whole runs. A short run costs its length.
        higher_is_better: False for a loss or an error.
        seed: Decides the seeds of the runs.
        baseline: The optimizer that the verdict's gaps are measured from.
        resolution: The step between possible scores. With 0 it is told from the scores and `test_examples`.
        test_examples: The size of the test data, if it is known.
        short_length: The length of a short run, or None to tune on whole runs.
        first_run: A whole run that has been trained already, and with which the study begins.
        extensions: How many smaller budgets this study has had. Each was a chance to name a winner by luck.
    """

    def __init__(
        self,
        searches: Sequence[Search],
        budget: int,
        *,
        higher_is_better: bool,
        seed: int,
        baseline: str | None = None,
        resolution: float = 0.0,
        test_examples: int | None = None,
        short_length: float | None = None,
        first_run: Planned | None = None,
        extensions: int = 0,
    ) -> None:
        self._spaces = [SearchSpace(search) for search in searches]
        self._searches, self._budget, self._seed, self._baseline = searches, budget, seed, baseline
        self._sign, self._resolution, self._test_examples = 1 if higher_is_better else -1, resolution, test_examples
        self._short_length, self._first_run, self._extensions = short_length, first_run, extensions

    @property
    def expected(self) -> dict[str, int]:
        """About how many whole runs each optimizer gets, if the study does not end early."""
        each, over = divmod(self._budget, len(self._spaces))
        return {space.name: each + (index < over) for index, space in enumerate(self._spaces)}

    def next_round(self, history: History) -> list[Planned]:
        """The runs to make next, which may all train at once. The study has ended when there are none."""
        if first := self._missing_first_run(history):
            return [first]
        trials, runs = Counter((run.name, run.stage, run.repeat) for run, _ in history), []
        for wish in self._policy(history).next_round():
            stage, repeat = wish.seed
            # The first tuning seed is the untouched script's own, and no confirming run has it.
            purpose = "tune" if stage == "tune" and repeat else "repeat"
            seed, key = derive(self._seed, purpose, repeat), (wish.name, stage, repeat)
            runs.append(Planned(wish.name, wish.settings, seed, stage, repeat, trials[key], length=wish.length))
            trials[key] += 1
        return runs

    def summarise(self, history: History) -> Summary:
        """The verdict and the recommended settings, as far as these runs go."""
        policy = self._policy(history)
        summary = summarise(policy, self._sign, self._baseline)
        first = self._first_run
        untouched = [
            outcome.val for run, outcome in history if first and (run.name, run.seed) == (first.name, first.seed)
        ]
        has_ended = not (self._missing_first_run(history) or policy.next_round())
        return replace(summary, has_ended=has_ended, untouched=next(iter(untouched), None))

    def describe(self, record: StudyRecord, history: History) -> StudyRecord:
        """The record, with the summary and with what was searched for each optimizer."""
        searches, contenders = {search.name: search for search in self._searches}, []
        for facts in record.contenders:
            search = searches[facts.name]
            tuning = [run for run, _ in history if run.name == facts.name and run.stage == "tune"]
            described = {name: spaces.describe(values) for name, values in search.space.items()}
            if tuning and search.start_rate and "lr" not in described:
                low, high = min(run.settings["lr"] for run in tuning), max(run.settings["lr"] for run in tuning)
                described = {"lr": Dimension(f"{low:g} to {high:g}", low, high, log=True)} | described
            contenders.append(replace(facts, space=described, trials=max(len(tuning), 1)))
        summary = self.summarise(history)
        return replace(
            record,
            design={"kind": "adaptive"},
            contenders=contenders,
            trials=max(facts.trials for facts in contenders),
            planned_repeats=max(len(finding.scores) for finding in summary.findings.values()),
            summary=summary,
        )

    def _missing_first_run(self, history: History) -> Planned | None:
        first = self._first_run
        return None if first is None or any(run.name == first.name for run, _ in history) else first

    def _policy(self, history: History) -> Policy:
        evidence = Evidence(self._spaces, history, self._sign, self._resolution, self._test_examples)
        progress = min(math.ceil(evidence.spent - 1e-9) / self._budget, 1.0)
        level = _LEVEL * (_EARLY_SHARE + (1 - _EARLY_SHARE) * progress**4) / (1 + self._extensions) ** 2
        return Policy(evidence, self._budget, self._short_length, level)
