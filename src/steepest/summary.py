"""What a design concluded from its runs. Reports read this, and never ask which design it was."""

from dataclasses import dataclass, field
from typing import Any, Literal

from steepest.stats import Interval, Verdict


@dataclass(frozen=True)
class Edge:
    """A hyperparameter whose best value lies at one end of what was searched."""

    name: str
    side: Literal["low", "high"]
    bound: float


@dataclass(frozen=True)
class Needed:
    """Runs that the user must make for a verdict."""

    optimizer: str
    settings: dict[str, Any]
    seeds: list[Any]


@dataclass(frozen=True)
class Finding:
    """What is known about one optimizer. Scores are in the metric's own units and direction."""

    settings: dict[str, Any] | None = None  # The recommended settings, as JSON values.
    score: float | None = None  # Expected at those settings. Two scores differ by exactly the verdict's lead.
    interval: Interval | None = None  # The 95% interval around `score`, if the runs support one.
    scores: dict[int, float] = field(default_factory=dict)  # The whole runs' scores that `score` rests on, by repeat.
    is_confirmed: bool = True  # False if the optimizer was judged by its tuning runs alone.
    headroom: float | None = None  # The most that more tuning could gain, if the runs set a bound.
    lr_bracket: tuple[float | None, float | None] = (None, None)  # The tried learning rates around the best runs.
    not_judged: str | None = None  # Why the optimizer takes no part in the verdict, and never will.
    trials: dict[int, int] = field(default_factory=dict)  # The trial that `scores` took in each repeat of several.
    edges: list[Edge] = field(default_factory=list)
    score_by_trials: list[float] = field(default_factory=list)  # The score, had tuning stopped after 1, 2, ... trials.


@dataclass(frozen=True)
class Summary:
    """A study's conclusions so far."""

    findings: dict[str, Finding]  # By optimizer.
    verdict: Verdict | None  # None until every optimizer that is judged has a whole run.
    doubt: Literal["seeds", "tuning", "both"] | None = None  # What keeps the leader from being the winner.
    noise: float | None = None  # The standard deviation between seeds that the optimizers share.
    spent: float = 0.0  # In whole runs.
    budget: int | None = None  # In whole runs, or None if the design has no budget.
    has_ended: bool = True
    untouched: float | None = None  # The score of the user's script as it stands, from one run.
    needed: list[Needed] = field(default_factory=list)
    # The design's own words, which reports print as they are.
    unit: str = "seed"  # What a repeat is called.
    size: str = ""  # Such as "5 repeats, 8 trials". By default reports give the runs that are spent.
    method: str = ""  # How the settings were found and the scores compared, in sentences fit for a paper.
    scope: str = ""  # What the verdict is about and what it assumes, if the usual sentence is wrong.
    notes: list[str] = field(default_factory=list)  # Caveats that could change the ranking.
