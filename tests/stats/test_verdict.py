import doctest

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import integrate, stats

from steepest.errors import SteepestError
from steepest.stats import judge, judge_ranks, mean_interval, mean_ranks, resolution_of
from steepest.stats import verdict as verdict_module
from steepest.stats.intervals import _VARIANCES, _WEIGHTS, margin_factor


def scores(means, repeats=8, seed=0):
    random = np.random.default_rng(seed)
    return {name: mean + random.normal(size=repeats) for name, mean in zip("abcdefgh", means, strict=False)}


def test_the_docstring_example_runs():
    assert tuple(doctest.testmod(verdict_module)) == (0, 1)


@pytest.mark.parametrize("seed", range(10))
def test_it_agrees_with_scipys_paired_tests(seed):
    data = scores([1.5, 0.5, 0, -1], seed=seed)
    verdict = judge(data, baseline="c")

    def test(one, other, alternative="greater"):
        return stats.ttest_rel(data[one], data[other], alternative=alternative)

    leader = max(data, key=lambda name: data[name].mean())
    rivals = [name for name in data if name != leader]
    wins = all(test(leader, rival).pvalue < 0.025 for rival in rivals)
    unbeaten = {one for one in data if all(test(other, one).pvalue >= 0.025 / 3 for other in data if other != one)}
    bounds = [test(rival, leader, "less").confidence_interval(1 - 0.05 / 4).high for rival in rivals]
    assert (verdict.leader, verdict.winner) == (leader, leader if wins else None)
    assert set(verdict.shortlist) == ({leader} if wins else unbeaten)
    assert verdict.regret == pytest.approx(max(0, *bounds))
    for name in "abd":
        limits = test(name, "c", "two-sided").confidence_interval(1 - 0.05 / 3)
        assert verdict.gaps[name] == pytest.approx(((data[name] - data["c"]).mean(), *limits))


def test_a_means_interval_is_students():
    sample = scores([3])["a"]
    assert mean_interval(sample) == pytest.approx((sample.mean(), *stats.ttest_1samp(sample, 0).confidence_interval()))


@pytest.mark.parametrize("count", [6, 30])
def test_the_sequential_bound_is_where_a_likelihood_ratio_reaches_40(count):
    t = margin_factor(count, 0.025, True) * count**0.5

    def ratio(variance):
        def density(effect):
            return stats.nct.pdf(t, count - 1, effect * count**0.5) * stats.halfnorm.pdf(effect, scale=variance**0.5)

        effects = np.linspace(0, min(12, 8 * variance**0.5), 601)
        return integrate.simpson(density(effects), x=effects) / stats.t.pdf(t, count - 1)

    assert _WEIGHTS.sum() <= 1
    assert sum(weight * ratio(variance) for variance, weight in zip(_VARIANCES, _WEIGHTS, strict=True)) == (
        pytest.approx(40, rel=1e-3)
    )


@settings(max_examples=50, derandomize=True, deadline=None)
@given(
    table=arrays(float, st.tuples(st.integers(1, 5), st.integers(3, 7)), elements=st.integers(-20, 20)),
    exponent=st.integers(-900, 900),
    sequential=st.booleans(),
)
def test_scale_and_direction_change_nothing(table, exponent, sequential):
    table[0, 0] = table[0, 0] or 1  # scores that are all 0 have no scale
    plain = judge(dict(zip("abcde", table, strict=False)), sequential=sequential)
    scaled = judge(dict(zip("abcde", -table * 2.0**exponent, strict=False)), False, sequential=sequential)
    assert (scaled.leader, scaled.winner, scaled.shortlist) == (plain.leader, plain.winner, plain.shortlist)
    assert scaled.regret / 2.0**exponent == pytest.approx(plain.regret)
    assert scaled.more_repeats == plain.more_repeats
    assert plain.shortlist[0] == plain.leader
    assert 0 <= plain.regret < np.inf


@pytest.mark.parametrize("other", [[0.3, 0.3, 0.3], [0.1 + 0.2] * 3])
def test_scores_that_differ_by_rounding_at_most_are_a_settled_tie(other):
    verdict = judge({"a": [0.3, 0.3, 0.3], "b": other}, resolution=0)
    assert (verdict.winner, sorted(verdict.shortlist), verdict.regret, verdict.more_repeats) == (None, ["a", "b"], 0, 0)


def test_one_example_more_three_times_is_no_win():
    data = {"a": [0.91, 0.93, 0.92], "b": [0.90, 0.92, 0.91]}
    assert judge(data, resolution=0).winner == "a"
    assert judge(data).winner is None
    assert judge(data, resolution=0.01).winner is None


def test_tied_scores_leave_room_for_a_better_rival():
    assert judge({"a": [0.5] * 3, "b": [0.5] * 3}).regret > 0


@pytest.mark.parametrize(
    ("values", "examples", "step"),
    [
        (np.float32([14, 14, 14]) / 30, 30, 1 / 30),  # accuracy by any name
        (np.float32([9731, 9702, 9755]) / 100, 10_000, 0.01),  # in percent
        (np.float32([25, 28, 30, 25]) / 30, None, 1 / 30),
        ([0.941, 0.936, 0.944, 0.939], None, 0.001),
        ([0.5, 0.5, 0.5], None, 0.005),
        (np.random.default_rng(0).random(6), 1000, 0),
        (np.random.default_rng(0).random(6) * 1e-9, 1000, 0),
        (np.add.outer(np.random.default_rng(0).random(3), [0, 1e-3]), None, 0),  # closely paired, not coarse
    ],
)
def test_the_resolution_is_told_from_the_scores(values, examples, step):
    assert resolution_of(values, examples) == pytest.approx(step, rel=1e-4, abs=0)


def test_a_lone_optimizer_wins_nothing():
    verdict = judge({"a": [1, 2, 3]}, baseline="a")
    assert (verdict.leader, verdict.winner, verdict.shortlist, verdict.regret) == ("a", None, ["a"], 0)


def test_a_frame_of_scores_is_judged_by_its_columns():
    data = scores([3, 0])
    assert judge(pd.DataFrame(data)) == judge(data)


def test_the_forecast_is_when_the_same_gap_and_spread_would_give_a_winner():
    def study(repeats):
        noise = stats.zscore(np.arange(repeats), ddof=1)
        return {"a": 0.5 + noise, "b": np.zeros(repeats)}

    total = 5 + judge(study(5), resolution=0).more_repeats
    assert judge(study(total), sequential=True, resolution=0).winner == "a"
    assert judge(study(total - 1), sequential=True, resolution=0).winner is None


def test_a_tie_is_settled_by_a_negligible_regret_or_out_of_reach():
    data = {"a": [1.0, 2, 3, 4], "b": [2.0, 1, 4, 3]}
    assert judge(data, negligible=5).more_repeats == 0
    assert judge(data, negligible=0).more_repeats is None


def test_a_wild_optimizer_does_not_make_large_gaps_negligible():
    assert judge({"a": [0.95, 0.1, 0.95], "b": [0.9, 0.9, 0.1]}).negligible < 0.01


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({}, {}, "scores by name"),
        ([[1, 2, 3]], {}, "scores by name"),
        ({"a": [1, 2], "b": [1, 2]}, {}, "at least 3 repeats"),
        ({"a": [1, 2, 3], "b": [1, 2, 3, 4]}, {}, "'a' has 3 and 'b' has 4"),
        ({"a": [1, 2, float("nan")]}, {}, "'a' must be finite"),
        ({"a": [1, 2, None]}, {}, "'a' must be finite"),
        ({"a": ["x", "y", "z"]}, {}, "list of numbers"),
        ({"a": 3}, {}, "one for each repeat"),
        ({"adam": [1, 2, 3]}, {"baseline": "adm"}, "Did you mean adam"),
        ({"a": [1, 2, 3]}, {"resolution": -1}, "resolution must be"),
    ],
)
def test_bad_scores_are_refused(data, options, message):
    with pytest.raises(SteepestError, match=message):
        judge(data, **options)


def test_ranks_are_scipys_with_ties_shared():
    table = np.random.default_rng(0).integers(0, 4, (3, 6, 5)).astype(float)
    assert mean_ranks(table) == pytest.approx(stats.rankdata(-table, axis=1).mean(axis=0))


def test_an_optimizer_that_is_first_everywhere_wins_a_suite_of_two_tasks():
    table = np.broadcast_to(np.c_[[1.0, 3.0, 2.0]], (2, 3, 5))
    assert judge_ranks(["a", "b", "c"], table).winner == "b"
    assert judge_ranks(["a", "b", "c"], table[..., :3]).winner is None
