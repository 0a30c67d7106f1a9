"""Runs before they have their numbers, and how a budget is shared among them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from steepest.study.designs.adaptive.ladder import Proposal, Seed
from steepest.study.designs.adaptive.tuner import Tuner


@dataclass(frozen=True)
class Wish:
    """A run that the design would like to make."""

    name: str
    settings: dict[str, Any]
    seed: Seed
    length: float = 1.0


def tuning_runs(tuner: Tuner, proposal: Proposal, length: float = 1.0) -> list[Wish]:
    seed = tuner.first_seed[0], proposal.repeat
    return [Wish(tuner.space.name, tuner.space.settings(*each), seed, length) for each in proposal.settings]


def replicate(tuner: Tuner, seed: Seed) -> Wish:
    """A whole run at the recommended settings."""
    return Wish(tuner.space.name, tuner.space.settings(tuner.octave, tuner.others), seed)


def in_turn(queues: Iterable[list[Wish]]) -> Iterator[Wish]:
    """Everyone's first wish, then everyone's second, so that a budget that runs out is shared fairly."""
    return (wish for turn in zip_longest(*queues) for wish in turn if wish is not None)


def within(wishes: Iterable[Wish], budget: float) -> list[Wish]:
    """The first wishes that the budget pays for."""
    kept = []
    for wish in wishes:
        if wish.length <= budget + 1e-9:
            kept.append(wish)
            budget -= wish.length
    return kept
