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

    settings: dict[str, Any] | None = None  # the recommended ones, as JSON values
    score: float | None = None  # expected at those settings; two scores differ by exactly the verdict's lead
    interval: Interval | None = None  # 95%, around `score`; None where the runs cannot support one
    scores: dict[int, float] = field(default_factory=dict)  # of the whole runs that `score` rests on, by repeat
    is_confirmed: bool = True  # False if it was judged by its tuning runs alone, as it trailed by far
    headroom: float | None = None  # the most that more tuning could gain it; None if the runs set no bound
    lr_bracket: tuple[float | None, float | None] = (None, None)  # the tried rates on either side of its best runs
    not_judged: str | None = None  # why it takes no part in the verdict, and never will
    trials: dict[int, int] = field(default_factory=dict)  # by repeat, the trial that `scores` took, if it had several
    edges: list[Edge] = field(default_factory=list)
    score_by_trials: list[float] = field(default_factory=list)  # had tuning stopped after 1, 2, ... trials


@dataclass(frozen=True)
class Summary:
    """A study's conclusions so far."""

    findings: dict[str, Finding]  # by optimizer
    verdict: Verdict | None  # None until every optimizer that is judged has a whole run
    doubt: Literal["seeds", "tuning", "both"] | None = None  # what keeps the leader from being the winner
    noise: float | None = None  # the standard deviation between seeds that the optimizers share
    spent: float = 0.0  # in whole runs
    budget: int | None = None  # in whole runs; None where the design has no budget
    has_ended: bool = True
    untouched: float | None = None  # the score of the user's script as it stands, from one run
    needed: list[Needed] = field(default_factory=list)
    # The design's own words, which reports print as they are.
    unit: str = "seed"  # what a repeat is called
    size: str = ""  # such as "5 repeats, 8 trials"; by default the runs that are spent
    method: str = ""  # how the settings were found and the scores compared, in sentences fit for a paper
    scope: str = ""  # what the verdict is about and what it assumes, if the usual sentence is wrong
    notes: list[str] = field(default_factory=list)  # caveats that could change the ranking
