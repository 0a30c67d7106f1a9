"""The examples' tasks learn. Those that are scripts are run in tests/command."""

import runpy
from pathlib import Path

import steepest


def run_example(name, out):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))
    adam = steepest.Contender("adam", "adam", fixed={"lr": 0.02})
    results = steepest.compare(example["task"], [adam], repeats=1, trials=0, out=out, workers=0, progress=False)
    return example, results.study.runs[0].outcome.test


def test_tabular_regression_beats_guessing_the_mean(tmp_path):
    example, rmse = run_example("tabular_regression", tmp_path)
    assert 0.9 < rmse < 0.7 * example["targets"].std()  # the noise alone is 1
