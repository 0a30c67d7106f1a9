import json
import sys
from math import log10

import numpy as np
import pytest
import torch
from scipy.stats import loguniform
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import steepest
from steepest import cli

BUDGETED = {"runs": 14}


def bowl(run, width=1):
    """The best rate is 0.02 / width, and lion is ahead by 0.1 at a width of 1 and behind by 0.1 at 4."""
    noise = np.random.default_rng([run.seed, len(run.name)]).normal(0, 0.002)
    lead = 0.1 * (1 - np.log2(width)) * (run.name == "lion")
    return 1 + 0.3 * log10(run.settings["lr"] * width / 0.02) ** 2 - lead + noise


BOWL = steepest.Function(bowl, higher_is_better=False)


@pytest.mark.parametrize("design", [BUDGETED, {"repeats": 3, "trials": 8}, BUDGETED | {"lr": (1e-3, 0.03)}])
def test_each_point_is_tuned_again_from_the_point_before(study, design):
    suite = study(BOWL, ["adamw", "lion"], vary={"width": [4, 1, 2]}, **design)
    assert list(suite) == ["width=1", "width=2", "width=4"]
    first, second, _ = suite.values()
    started = second.runs.query("optimizer == 'lion'").lr[:3] / first.recommended["lion"]["lr"]
    assert started.between(0.3, 3.2).all() or started.iloc[0] == pytest.approx(1, rel=0.01)
    assert "runs" in design or len(second.runs) < len(first.runs) / 2
    rows = suite.gaps.query("optimizer == 'lion'")
    assert rows.gap.tolist() == pytest.approx([-0.1, 0, 0.1], abs=0.02)
    assert np.abs(np.log10(suite.gaps.lr * suite.gaps.value / 0.02)).max() < 0.25
    assert "lion beats adamw at width=1, and loses to it at width=4." in str(suite)
    assert str(steepest.load(suite.folder)) == str(suite)


def test_more_points_reuse_the_runs(study):
    study(BOWL, ["adamw", "lion"], vary={"width": [2, 4]}, **BUDGETED)
    trained = []
    suite = study(BOWL, ["adamw", "lion"], vary={"width": [1, 2, 4]}, callbacks=[trained.append], **BUDGETED)
    assert len(trained) == len(suite["width=1"].runs)


@pytest.mark.parametrize("design", [{"runs": 7}, {"repeats": 1, "trials": 8}])
def test_other_settings_start_from_the_neighbour_too(study, design):
    space = {"eps": loguniform(1e-9, 1e-3), "betas": [(0.8, 0.9), (0.9, 0.99), (0.95, 0.999)]}
    suite = study(BOWL, [steepest.Contender("mine", "adamw", space=space)], vary={"width": [1, 2]}, **design)
    found, first = suite["width=1"].recommended["mine"], suite["width=2"].study.runs[0].hyperparameters
    assert (first["betas"], first["eps"]) == (found["betas"], pytest.approx(found["eps"], rel=0.03))


def test_a_task_along_each_kind_of_axis(study, small_task, tmp_path):
    task = small_task(model=lambda width=8: nn.Sequential(nn.Linear(6, width), nn.Linear(width, 3)))
    for axis, values, fact, expected in [
        ("width", [2, 4], "parameters", [23, 43]),
        ("steps", [3, 5], "steps", [3, 5]),
        ("epochs", [1, 3], "epochs", [1, 3]),
        ("batch_size", [10, 20], "batch_size", [10, 20]),
    ]:
        suite = study(task, ["sgd"], vary={axis: values}, trials=0, out=tmp_path / axis)
        assert [getattr(each.study.task, fact) for each in suite.values()] == expected
    costs = study(task, ["sgd"], vary={"steps": [3, 5]}, repeats=2, trials=8, dry_run=True)
    assert [(each.steps, each.runs) for each in costs.values()] == [(3, 8 + 16), (5, 6)]
    assert not (tmp_path / "study").exists()


@pytest.mark.parametrize("axis", ["width", "steps"])
def test_a_command_from_the_command_line_to_its_report(tmp_path, monkeypatch, capsys, axis):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("steepest.results.Results.save", lambda self: None)  # Only the overview is read.
    (tmp_path / "train.sh").write_text("echo score $(( ${#1} * $2 )).$3")
    command = f"sh train.sh {{optimizer}} {{{axis}}} {{seed}}"
    options = f"--score score --maximize -o sgd -o lion --repeats 3 --trials 0 --vary {axis}=10,30"
    monkeypatch.setattr(sys, "argv", ["steepest", "compare", "--command", command, *options.split()])
    with pytest.raises(SystemExit):
        cli.main()
    assert "lion beats sgd at every point" in capsys.readouterr().out
    folder = tmp_path / "steepest-runs" / f"train-by-{axis}"
    gaps = json.loads((folder / "results.json").read_text())["gaps"]
    assert [row["gap"] for row in gaps if row["optimizer"] == "lion"] == pytest.approx([10, 30])
    assert (folder / "figures" / "gaps.svg").exists()


def test_a_suite_shows_each_gap_with_no_baseline_named(study):
    tasks = {str(w): steepest.Function(lambda run, w=w: bowl(run, w), higher_is_better=False) for w in (1, 4)}
    field = [steepest.Contender(name, name, fixed={"lr": 0.01}) for name in ("lion", "adamw")]
    for design in BUDGETED, {"repeats": 5}:
        rows = study(tasks, field, **design).gaps.dropna(subset="gap")
        assert rows.gap.tolist() == pytest.approx([-0.1, 0.1], abs=0.01)
    assert (rows.gap_low * rows.gap_high > 0).all()


def test_an_axis_that_would_change_nothing_is_refused(study, small_task, blobs):
    command = steepest.Command("python train.py {seed}", score="loss", higher_is_better=False)
    loaded = small_task(train=DataLoader(TensorDataset(*blobs()), batch_size=8))
    for task, vary, words in [
        (BOWL, {"widht": [1, 2]}, "which has width"),
        (BOWL, {"steps": [1, 2]}, r"never read run\.steps"),
        (BOWL, {"width": [1, 1.0]}, "all different"),
        (BOWL, {"width": 3}, "two or more"),
        (BOWL, {"width": [1, None]}, "numbers or text"),
        (BOWL, {"width": [1, 2], "steps": [1, 2]}, "one axis"),
        ([BOWL, small_task()], {"steps": [1, 2]}, "not a suite"),
        (small_task(), {"width": [1, 2]}, "which has none"),
        (small_task(), {"steps": [0, 2]}, "at least 1"),
        (loaded, {"batch_size": [4, 8]}, "comes in batches"),
        (command, {"width": [1, 2]}, r"needs \{width\}"),
        (command, {"seed": [1, 2]}, "itself"),
    ]:
        with pytest.raises(steepest.SteepestError, match=words):
            study(task, ["adamw", "lion"], vary=vary)


def test_each_point_has_its_weights_and_can_build_the_users_optimizer(study, small_task):
    mine = steepest.Contender("mine", lambda params, lr=0.1: torch.optim.SGD(params, lr=lr))
    suite = study(small_task(), [mine], vary={"steps": [3, 5]}, trials=0, keep_weights=True)
    for point in suite.values():
        model = small_task().model()
        model.load_state_dict(torch.load(point.weights))
        assert isinstance(point.build("mine", model)[0], torch.optim.SGD)
