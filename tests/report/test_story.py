"""The words, the table and the chart say the same."""

import json
import re
import time
from dataclasses import replace
from math import inf

import numpy as np
import pytest

from steepest.records import Activity, Outcome
from steepest.report.study import full_page
from steepest.report.tables import ranking_table
from steepest.stats import Interval
from steepest.stats.verdict import Lead
from steepest.summary import Edge


def told(results):
    return " ".join(str(results).split())


def test_the_shortlist_comes_first_and_a_low_score_on_it_is_explained(make_study, results_of):
    study = make_study({"adam": 0.06, "nadam": 0.07, "wild": 0.08}, noise=0.0005)
    for run in study.runs:
        run.outcome.test += (run.optimizer == "wild") * (run.repeat - 2) * 0.02
    results = results_of(study)
    rows = [[cell.text for cell in row[:2]] for row in ranking_table(results.analysis).cells[1:]]
    assert rows == [["adam", "leader"], ["wild", "shortlist"], ["nadam", "beaten"]]
    assert "wild scored worse than nadam, which is beaten, but varied too much" in told(results)


def columns(results):
    heading, *rows = ([cell.text for cell in row] for row in ranking_table(results.analysis).cells)
    return {name: [row[index] for row in rows] for index, name in enumerate(heading)}


def test_a_study_can_be_told_after_any_run(make_adaptive, results_of):
    states = [results_of(make_adaptive(told=count, baseline="sgd", short=None)) for count in range(0, 20, 2)]
    for results in states:
        assert ("No verdict" in told(results)) == (results.verdict is None)
        assert not {"nan", "inf", "None"} & set(re.findall(r"\w+", told(results)))
        assert full_page(results.analysis).sections
        if not results.analysis.summary.has_ended:
            assert "it leads, but" not in told(results)
    assert states[0].verdict is None is not states[-1].verdict


@pytest.mark.parametrize("name", ["winner", "adaptive-winner", "script"])
def test_the_gain_over_the_baseline_has_the_same_numbers_everywhere(saved, name):
    results = saved(name)
    gain, low, high = re.search(r"gains (\S+) points over [^(]+\(95% interval (\S+) to (\S+)\)", told(results)).groups()
    table, baseline = columns(results), results.study.baseline
    assert table[f"gap to {baseline}"][0] == f"+{gain} (+{low} to +{high})"
    scores = dict(zip(table["optimizer"], map(float, table["test accuracy (%)"]), strict=True))
    assert scores[results.verdict.leader] - scores[baseline] == pytest.approx(float(gain), abs=0.011)
    assert "at least" not in told(results)


def test_an_interval_that_says_less_than_the_verdict_is_left_out(make_study, results_of):
    study = make_study({"adam": 0.1, "nadam": 0.1, "sgd": 0.3, "lion": 0.4}, trials=0, baseline="nadam")
    leads = [0.001, 0.003, 0.005, 0.007, 0.009]  # t = 3.5, which passes at 0.025 and fails at a third of that
    for run in study.runs:
        if run.optimizer in ("adam", "nadam"):
            run.outcome.test = 0.9 + (leads[run.repeat] if run.optimizer == "adam" else 0)
    results = results_of(study)
    assert (results.verdict.winner, results.verdict.gaps["adam"].low < 0) == ("adam", True)
    assert columns(results)["gap to nadam"][0] == "+0.50"
    assert "as that would say no more than the verdict" in told(results)


def with_doubt(results, headroom):
    """The same study, had its baseline been tuned so poorly that only this keeps the leader from winning."""
    summary = results.study.summary
    least = -inf if headroom is None else 0.002 - headroom
    verdict = replace(
        summary.verdict,
        winner=None,
        shortlist=["adam", "nadam"],
        challenger="nadam",
        regret=-least,
        more_repeats=None,
        more_runs=None,
        leads=summary.verdict.leads | {"nadam": Lead(summary.verdict.leads["nadam"].mean, least, 0.001)},
        gaps=summary.verdict.gaps | {"sgd": Interval(summary.verdict.gaps["sgd"].mean, -inf, inf)},
    )
    findings = summary.findings | {"nadam": replace(summary.findings["nadam"], headroom=headroom)}
    return replace(results.study, summary=replace(summary, findings=findings, verdict=verdict, doubt="tuning"))


def test_a_doubt_that_only_tuning_leaves_is_named_with_the_headroom(saved, results_of):
    results = results_of(with_doubt(saved("adaptive-winner"), headroom=0.0123))
    assert columns(results)["headroom"][1] == "1.23"
    assert "Only tuning leaves a doubt" in told(results)
    assert "More tuning could gain nadam up to 1.23 points" in told(results)
    assert "may be chance" not in told(results)


@pytest.mark.parametrize("headroom", [None, 1.5], ids=["no bound", "a bound larger than the score"])
def test_a_figure_that_the_runs_cannot_support_is_left_out(saved, results_of, headroom, blank_charts):
    results = results_of(with_doubt(saved("adaptive-winner"), headroom))
    results.save()
    assert columns(results)["headroom"][1] == "unknown"
    assert "do not show how much more tuning could gain nadam" in told(results)
    assert not re.search(
        r"\binf\b|Infinity|no other beats", told(results) + (results.folder / "report.html").read_text()
    )
    exported = json.loads((results.folder / "results.json").read_text(), parse_constant=pytest.fail)
    assert exported["regret"] == (headroom and pytest.approx(headroom - 0.002))


def test_a_script_whose_tuning_is_in_doubt_is_not_called_tuned(saved, results_of):
    study = saved("script").study
    assert "once that is tuned" in told(saved("script"))
    verdict = study.summary.verdict
    verdict = replace(verdict, winner=None, shortlist=[verdict.leader, "yours"], challenger="yours", regret=inf)
    text = told(results_of(replace(study, summary=replace(study.summary, verdict=verdict, doubt="tuning"))))
    assert "over your own optimizer, at the best settings found so far" in text
    assert "More tuning of yours may shrink these speed-ups" in text
    assert "may shrink" not in told(saved("script"))


def test_a_single_learning_rate_is_not_called_both_ends_of_a_search(saved, results_of):
    study = saved("adaptive-winner").study
    edges = {"adam": [Edge("lr", "high", 0.1)], "nadam": [Edge("lr", "low", 0.01), Edge("lr", "high", 0.01)]}
    findings = {name: replace(own, edges=edges.get(name, [])) for name, own in study.summary.findings.items()}
    text = told(results_of(replace(study, summary=replace(study.summary, findings=findings))))
    assert re.findall(r"(\w+) end of the search for (.*?\))\.", text) == [("high", "adam (0.1)")]
    assert "Only one lr has been tried for nadam (0.01)." in text


def test_short_runs_are_marked_and_never_scored(saved):
    results = saved("adaptive-winner")
    short = int((results.runs["length"] == 0.2).sum())
    assert short == sum(run.length < 1 for run in results.study.runs) > 0
    assert f"{short} short" in told(results)
    assert set(results.curves.query("kept")["length"]) == {1}
    document = json.loads((results.folder / "results.json").read_text())
    assert [run["length"] for run in document["runs"]] == results.runs["length"].tolist()
    figure = next(chart for chart in full_page(results.analysis).figures if chart.name == "learning-rate")
    assert sum(row.get("kind") == "short run" for row in figure.spec["data"]["values"]) == short


def test_an_optimizer_with_one_whole_run_has_a_speed_up_but_no_interval(saved):
    results = saved("script")
    muon = results.summary.iloc[0]
    assert (muon["speedup"] > 1.5, muon["speedup_low"], muon["speedup_high"]) == (True, 0, None)
    assert muon["steps_to_target"] == pytest.approx(100 / muon["speedup"])
    assert "to bound the speed-up of muon" in told(results)


def test_a_speed_up_whose_interval_is_too_wide_to_show_is_called_doubtful(make_study, results_of):
    results = results_of(make_study({"adam": 0.06, "sgd": 0.07}, repeats=3, noise=0.05, baseline="sgd"))
    assert "too noisy to bound the speed-up of adam" in told(results)


def test_a_gaps_interval_that_is_wider_than_the_scores_is_left_out(saved, results_of):
    study = saved("adaptive-winner").study
    verdict = replace(study.summary.verdict, gaps={"sgd": Interval(-0.05, -1.28, 1.18)})
    text = told(results_of(replace(study, summary=replace(study.summary, verdict=verdict))))
    assert ("sgd -5.00" in text, "128" in text) == (True, False)


def test_an_accuracys_interval_ends_at_100_percent_in_the_default_design(saved, results_of):
    study = saved("adaptive-winner").study
    findings = study.summary.findings
    findings = findings | {"adam": replace(findings["adam"], interval=Interval(0.99, 0.96, 1.02))}
    summary = results_of(replace(study, summary=replace(study.summary, findings=findings))).summary
    assert (summary["low"][0], summary["high"][0]) == (0.96, 1)


def test_a_terminal_wraps_headings_before_numbers(make_adaptive, results_of):
    text = str(results_of(make_adaptive({"adam": 0.06, "schedulefree": 0.06, "a-longer-name-yet": 0.06})))
    assert len(re.findall(r"^[\w-]+ +(?:leader|winner|shortlist|beaten) +[\d.]+ +[\d.]+ to [\d.]+ ", text, re.M)) == 3


def test_a_leader_with_no_confirming_run_is_not_said_to_have_a_test_score(make_adaptive, results_of):
    results = results_of(make_adaptive(short=None, told=9))
    assert results.runs["test"].isna().all()
    assert "Its validation accuracy is estimated at" in told(results)
    assert "test accuracy" not in told(results)


def test_a_cold_start_counts_in_no_timing(make_study, results_of):
    study = make_study(trials=0, baseline="adam", errors={"adam": 0.08, "muon": 0.06})
    study.runs[0].outcome = replace(study.runs[0].outcome, seconds=60.0, is_cold=True)
    muon = results_of(study).summary.iloc[0]
    assert muon["time_speedup"] == pytest.approx(muon["speedup"])


def test_the_costs_show_the_mean_time_of_the_scored_runs(make_study, results_of):
    study = make_study(trials=0, errors={"adam": 0.06, "sgd": 0.08})
    for run in study.runs:
        run.outcome.seconds = 1 + run.repeat if run.optimizer == "adam" else None
    bars = full_page(results_of(study).analysis).figures[-1].spec["data"]["values"]
    assert [bar["label"] for bar in bars if bar["title"].endswith("time of a run")] == ["3 s", "not measured"]


def test_the_advice_for_a_script_leads_with_the_command(saved, monkeypatch):
    results = saved("script")
    monkeypatch.chdir(results.folder.parent)
    text = told(results)
    assert text.index(f"steepest run {results.folder.name} ") < text.index("train.py, line 7")
    assert f"Your script as it stands scored {results.study.runs[0].outcome.val:.2%}" in text
    assert "yours's" not in text


def test_a_script_whose_own_optimizer_wins_is_told_to_keep_it(saved, results_of):
    study = saved("script").study
    swapped = [replace(facts, script=facts.script | {"is_own": facts.name == "muon"}) for facts in study.contenders]
    results = results_of(replace(study, contenders=swapped))
    assert f"Keep your own optimizer, at a learning rate of {results.recommended['muon']['lr']}: it is" in told(results)


def test_shared_files_hold_none_of_a_scripts_output(saved):
    results = saved("script")
    texts = [results._repr_html_(), *(path.read_text() for path in results.folder.rglob("*.*"))]
    assert sum("exited with status 1" in text for text in texts) == 3
    assert not any("hf_MADEUP123" in text for text in texts)


def test_a_running_study_says_what_is_running_and_the_time_left(saved, results_of):
    activity = Activity(["muon (lr=0.02, short)"], spent=3.4, left=8.6, expected_end=time.time() + 2.5 * 3600)
    text = told(results_of(replace(saved("adaptive-tuning").study, activity=activity)))
    assert "spent 3.4 runs, and has up to 8.6 left, which take about 2 h 30 min." in text
    assert "Now training: muon (lr=0.02, short)" in text


@pytest.mark.parametrize("metric", ["accuracy", "share right"])
def test_tied_scores_have_the_same_floor_under_any_name(make_study, results_of, metric):
    study = make_study({"adam": 0.1, "sgd": 0.1}, repeats=3, trials=0)
    study.task.metric = metric
    for run in study.runs:
        run.outcome = Outcome("ok", None, float(np.float32(0.5 + run.repeat / 100)))
    assert results_of(study).verdict.regret == pytest.approx(4.3027 / 3**0.5 / 1000, rel=1e-4)


def test_training_speedups_are_named_with_the_reasons_against_the_others(make_study, results_of):
    study = make_study(trials=0)
    study.task.ways = {"stacks": "", "workers": "there is one core"}
    study.runs[0].outcome.ways = ["stacks"]
    assert "Training speed-ups used: stacks (1 of 15 runs). Not used: workers (there is one core)." in told(
        results_of(study)
    )
