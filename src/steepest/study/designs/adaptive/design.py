"""Turns a study's history into its next round, and into its summary."""

import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace

from steepest.analysis.words import listing
from steepest.contenders import spaces
from steepest.records import Dimension, Planned, StudyRecord
from steepest.seeds import derive
from steepest.study.designs.adaptive.evidence import Evidence
from steepest.study.designs.adaptive.policy import Policy
from steepest.study.designs.adaptive.space import SearchSpace
from steepest.study.designs.adaptive.verdict import summarise
from steepest.study.designs.base import History, Search

logger = logging.getLogger(__name__)

# The chance of being wrong at which a rival is beaten when the budget is spent, and the share of it that holds before.
# Over all of a study's looks, equal optimizers then get a winner in under 5% of simulated studies.
_LEVEL, _EARLY_SHARE = 0.01, 0.35


def smallest_budget(searches: Sequence[Search]) -> int:
    """Return the smallest budget: three runs bracket each learning rate, and two more show the noise between seeds."""
    return 3 * len(searches) + 2 * any(SearchSpace(search).is_tuned for search in searches)


@dataclass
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

    searches: Sequence[Search]
    budget: int
    _: KW_ONLY
    higher_is_better: bool
    seed: int
    baseline: str | None = None
    resolution: float = 0.0
    test_examples: int | None = None
    short_length: float | None = None
    first_run: Planned | None = None
    extensions: int = 0

    def __post_init__(self) -> None:
        self._spaces = [SearchSpace(search) for search in self.searches]
        self._sign = 1 if self.higher_is_better else -1

    def next_round(self, history: History) -> list[Planned]:
        """Return the runs to make next, which may all train at once. The study has ended when there are none."""
        if first := self._missing_first_run(history):
            return [first]
        trials, runs = Counter((run.name, run.stage, run.repeat) for run, _ in history), []
        policy = self._policy(history)
        for wish in policy.next_round():
            stage, repeat = wish.seed
            # The first tuning seed is the untouched script's own, and no confirming run has it.
            purpose = "tune" if stage == "tune" and repeat else "repeat"
            seed, key = derive(self.seed, purpose, repeat), (wish.name, stage, repeat)
            runs.append(Planned(wish.name, wish.settings, seed, stage, repeat, trials[key], length=wish.length))
            trials[key] += 1
        if logger.isEnabledFor(logging.INFO):
            logger.info("%s", " ".join(_explain(policy, runs)))
        return runs

    def describe(self, record: StudyRecord, history: History) -> StudyRecord:
        """Return the record with the summary and with what was searched for each optimizer."""
        searches, contenders = {search.name: search for search in self.searches}, []
        for facts in record.contenders:
            search = searches[facts.name]
            tuning = [run for run, _ in history if run.name == facts.name and run.stage == "tune"]
            described = {name: spaces.describe(values) for name, values in search.space.items()}
            if tuning and search.start_rate and "lr" not in described:
                low, high = min(run.settings["lr"] for run in tuning), max(run.settings["lr"] for run in tuning)
                described = {"lr": Dimension(f"{low:g} to {high:g}", low, high, log=True)} | described
            contenders.append(replace(facts, space=described, trials=max(len(tuning), 1)))
        policy, first = self._policy(history), self.first_run
        untouched = (end.val for run, end in history if first and (run.name, run.seed) == (first.name, first.seed))
        summary = replace(
            summarise(policy, self._sign, self.baseline),
            has_ended=not (self._missing_first_run(history) or policy.next_round()),
            untouched=next(untouched, None),
        )
        return replace(
            record,
            design={"kind": "adaptive"},
            contenders=contenders,
            trials=max(facts.trials for facts in contenders),
            planned_repeats=max(len(finding.scores) for finding in summary.findings.values()),
            summary=summary,
        )

    def _missing_first_run(self, history: History) -> Planned | None:
        first = self.first_run
        return None if first is None or any(run.name == first.name for run, _ in history) else first

    def _policy(self, history: History) -> Policy:
        evidence = Evidence(self._spaces, history, self._sign, self.resolution, self.test_examples)
        progress = min(math.ceil(evidence.spent - 1e-9) / self.budget, 1.0)
        level = _LEVEL * (_EARLY_SHARE + (1 - _EARLY_SHARE) * progress**4) / (1 + self.extensions) ** 2
        return Policy(evidence, self.budget, self.short_length, level)


def _explain(policy: Policy, runs: list[Planned]) -> Iterator[str]:
    """Say what is in doubt, and what the next round does about it."""
    if searching := [name for name, tuner in policy.tuners.items() if not tuner.is_located]:
        yield f"The best learning rate is not yet bracketed for {listing(searching)}."
    risks = policy.risks if policy.evidence.leader and policy.evidence.noise.total_freedom else {}
    if chances := listing([f"{risk:.2%} for {name}" for name, risk in risks.items() if name not in searching]):
        yield f"The chance of matching {policy.evidence.leader} is {chances}, and a win needs under {policy.level:.2%}."
    for stage in "tune", "confirm":
        if names := listing(list(dict.fromkeys(run.name for run in runs if run.stage == stage))):
            yield f"The next round will {stage} {names}."
    if not runs:
        yield f"The study ends with {policy.left:g} runs of its budget left."
