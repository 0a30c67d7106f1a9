"""The verdict's error rates, in a short run of the simulations of benchmarks/verdict.py."""

from itertools import cycle
from pathlib import Path
from runpy import run_path
from types import SimpleNamespace

import pytest

simulation = SimpleNamespace(**run_path(str(Path(__file__).parents[2] / "benchmarks" / "verdict.py")))


@pytest.fixture(autouse=True)
def no_forecast(monkeypatch):
    """Forecasting the repeats that would settle a tie takes most of a verdict's time, and no promise rests on it."""
    monkeypatch.setattr("steepest.stats.verdict._forecast", lambda *_: None)


def allowed(studies):
    """5%, and two and a half standard errors of the simulation."""
    return 0.05 + 2.5 * (0.05 * 0.95 / studies) ** 0.5


def worst(rates):
    return max(rates[promise] for promise in simulation.PROMISES)


@pytest.mark.parametrize(("world", "repeats"), list(zip(simulation.WORLDS, cycle([3, 10]))))
def test_each_promise_holds_in_95_percent_of_studies(world, repeats):
    assert worst(simulation.error_rates(simulation.WORLDS[world], {repeats: False}, 1000)) <= allowed(1000)


def test_only_the_sequential_verdict_survives_repeated_looks():
    looks, world = [3, 4, 5, 6, 8, 10, 13, 16, 20, 30, 50, 100], simulation.WORLDS["3, one barely ahead"]
    assert worst(simulation.error_rates(world, dict.fromkeys(looks, True), 300)) <= 0.05
    assert worst(simulation.error_rates(world, dict.fromkeys(looks, False), 150)) > 0.15


@pytest.mark.parametrize(("repeats", "sequential"), [(10, False), (20, True)])
def test_a_clear_best_is_usually_named(repeats, sequential):
    assert simulation.error_rates(simulation.World([2, 0, 0, 0, 0]), {repeats: sequential}, 200)["found"] > 0.85


def test_a_noisy_rival_that_wins_by_chance_counts_against_the_shortlist():
    world = simulation.WORLDS["13, SD 0.2 for the best, 10 for one rival"]
    assert simulation.error_rates(world, {10: False}, 3000)["shortlist"] < 0.05


@pytest.mark.parametrize(
    ("tasks", "optimizers", "repeats", "shared"),
    [(1, 2, 3, 0), (2, 2, 4, 0.5), (2, 2, 10, 0), (3, 5, 5, 0), (8, 2, 3, 0.5)],
)
def test_a_suite_of_equals_seldom_has_a_winner(tasks, optimizers, repeats, shared):
    assert simulation.false_overall_winners(tasks, optimizers, repeats, shared, 1000) <= allowed(1000)
