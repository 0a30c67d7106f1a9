import csv
import html
import json
import pickle
import subprocess
import sys
from io import StringIO
from xml.etree import ElementTree

import pandas as pd
import pytest
from markdown_it import MarkdownIt
from PIL import Image
from rich.console import Console

from steepest.errors import SteepestError
from steepest.report.code import recommended_code
from steepest.report.study import FIGURE_NAMES, full_page
from steepest.results import EXPORTS


def read_json(results):
    return json.loads((results.folder / "results.json").read_text("utf-8"), parse_constant=pytest.fail)


def test_every_state_is_told_in_words_that_fit_a_terminal(state):
    results, words = state
    text = str(results)
    assert words in " ".join(text.split())
    assert max(map(len, text.splitlines())) <= 80
    assert not {"nan", "inf", "None"} & set(text.split())
    assert text.isascii() or "__proto__" in text


def test_every_state_is_saved(state):
    results, words = state
    assert words in html.unescape((results.folder / "report.html").read_text("utf-8"))
    assert {path.name for path in results.folder.iterdir()} | {"figures"} == set(EXPORTS)
    assert read_json(results)["leader"] == (results.verdict.leader if results.verdict else None)
    for figure in results.folder.glob("figures/*"):
        assert figure.stem in FIGURE_NAMES
        assert "NaN" not in figure.read_text("utf-8")
        assert ElementTree.parse(figure).getroot().tag.endswith("svg")


def test_every_state_has_frames(state):
    results, _ = state
    assert len(results.summary) == len(results.study.contenders)
    assert len(results.runs) == len(results.study.runs)
    assert results.runs.columns.is_unique
    assert (results.summary["mean"].dtype, results.runs["val"].dtype, results.curves["loss"].dtype) == (float,) * 3


def test_the_frames_and_files_agree_with_pandas_own_reduction_of_the_runs(saved):
    results = saved("winner")
    runs = pd.read_csv(results.folder / "runs.csv")
    pd.testing.assert_frame_equal(runs, results.runs)
    kept = runs.loc[runs.groupby(["optimizer", "repeat"])["val"].idxmax()]
    means = kept.groupby("optimizer")["test"].mean().to_dict()
    assert results.summary.set_index("optimizer")["mean"].to_dict() == pytest.approx(means)
    assert {row["name"]: row["mean"] for row in read_json(results)["optimizers"]} == pytest.approx(means)
    last = results.curves.query("kept and split == 'val' and step == 100")
    assert sorted(last["metric"]) == pytest.approx(sorted(kept["val"]))


def test_results_json_has_the_public_format(saved):
    document = read_json(saved("untuned"))
    head = {"format": 1, "metric": "accuracy", "higher_is_better": True, "leader": "adam", "regret": 0}
    assert document.items() >= (head | {"winner": "adam", "shortlist": ["adam"], "pilot": []}).items()
    best, run = document["optimizers"][0], document["runs"][0]
    assert (best["name"], len(best["scores"]), best["recommended"]) == ("adam", 5, {"lr": 0.01})
    assert run.items() >= {"optimizer": "adam", "repeat": 0, "trial": 0, "status": "ok", "val": None}.items()
    assert (run["hyperparameters"], run["test"], run["seconds"]) == ({"lr": 0.01}, best["scores"][0], 0.05)


def test_any_setting_is_printed_as_python(make_study):
    facts = make_study().contenders[0]
    facts.factory, facts.parameters = "builtins.dict", "()"
    stored = {"limits": [0.5, "inf"], "one": [1], "lambda": None, "mode": 'a "b"', "a-b": {"c": True}}
    code, names = recommended_code(facts, stored, 10), {}
    exec(code[: code.index("scheduler =")], names)
    assert names["optimizer"] == stored | {"limits": (0.5, float("inf")), "one": (1,)}


@pytest.mark.parametrize("name", ["winner", "unusual-settings"])
def test_the_printed_code_builds_the_recommended_optimizer(saved, name):
    import torch

    results, model = saved(name), torch.nn.Linear(2, 1)
    text, names = str(results), {"model": model}
    exec(text[text.index("import steepest") : text.index("The verdict is about")], names)
    recommended = results.summary["recommended"][0]
    group = names["optimizer"].param_groups[0]
    assert (group["initial_lr"], list(group["betas"])) == (recommended["lr"], recommended.get("betas", [0.9, 0.999]))
    assert names["scheduler"].optimizer is names["optimizer"]
    assert ("optimizer.eval()" in text) == results.study.contenders[0].has_modes


def test_build_passes_on_the_recommendation(make_study, results_of):
    results = results_of(make_study())
    expected = (results.study.contenders[2], results.summary["recommended"][2], "model")
    assert results.build("sgd", "model") == (*expected, 100)
    assert results.build("sgd", "model", steps=7) == (*expected, 7)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("winner", ("adm", None), "Did you mean adam"),
        ("winner", ("adam", None, 0), "steps must be"),
        ("pilot", ("adam", None), "it has no score yet"),
        ("baseline-failed", ("adam", None), "28 runs failed"),
        ("one-diverged", ("sgd", None), "diverged"),
    ],
)
def test_build_says_why_it_cannot(saved, name, arguments, message):
    with pytest.raises(SteepestError, match=message):
        saved(name).build(*arguments)


def test_figures_are_saved_as_png_and_pdf(saved, tmp_path):
    results = saved("untuned")
    pictures, documents = results.save_figures("png", tmp_path), results.save_figures("pdf", str(tmp_path))
    assert [path.stem for path in pictures] == ["scores", "held-out", "training-loss", "costs"]
    assert all(Image.open(path).convert("L").getextrema()[0] < 64 for path in pictures)
    assert all(path.read_bytes().startswith(b"%PDF") for path in documents)
    with pytest.raises(SteepestError, match="figure format 'gif'"):
        results.save_figures("gif", tmp_path)


def test_saving_removes_its_stale_figures_and_nobody_elses(make_study, results_of, blank_charts):
    results = results_of(make_study(trials=0))
    figures = results.folder / "figures"
    figures.mkdir(parents=True)
    for name in ("budget.svg", "speed-up.svg", "budget.png", "mine.svg"):
        (figures / name).write_text("earlier")
    results.save()
    assert {path.name for path in figures.iterdir() if path.read_bytes() == b"earlier"} == {"budget.png", "mine.svg"}


def test_the_same_study_gives_the_same_files(saved, results_of):
    first = saved("untuned")
    second = results_of(first.study)
    second.save()
    for name in EXPORTS[:-1]:
        assert (first.folder / name).read_bytes() == (second.folder / name).read_bytes()


def test_names_cannot_steer_a_terminal(saved):
    file = StringIO()
    Console(file=file, width=200, color_system=None).print(saved("hostile"))
    assert r"\x1b[2J[bold red]\x00\u202e" in file.getvalue()
    assert not {"\x1b", "\x00", "\u202e"} & set(file.getvalue())


def test_names_are_not_formulas_in_a_spreadsheet(saved, hostile_names):
    with (saved("hostile").folder / "runs.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.reader(file))
    assert not [cell for row in rows for cell in row if cell.startswith(("=", "+", "-", "@"))]
    assert {row[0].removeprefix("'") for row in rows[1:]} == {name.removeprefix("'") for name in hostile_names}


def test_names_are_text_in_markdown(saved, hostile_names):
    tokens = MarkdownIt("js-default", {"html": True}).parse(saved("hostile").to_markdown())
    inline = [child for token in tokens for child in token.children or []]
    assert {child.type for child in inline} == {"text", "strong_open", "strong_close"}
    texts = {child.content for child in inline}
    assert {name.strip() for name in hostile_names if name.isprintable()} <= texts


def test_names_are_text_in_latex(saved):
    latex = saved("hostile").to_latex()
    escaped = r"a\_b \& 100\% \$x\textasciicircum{}2\$ \textbackslash{}input\{secret\} \#1 \textasciitilde{} \{"
    assert escaped in latex
    assert {line.count(" & ") for line in latex.splitlines() if line.endswith(r"\\")} == {5}


def test_10000_runs_make_a_report_of_limited_size(make_study, results_of, blank_charts):
    results = results_of(make_study({str(index): 0.1 for index in range(4)}, repeats=500, trials=5))
    results.save()
    assert len(read_json(results)["runs"]) == 10_000
    assert sum(json.dumps(figure.spec).count('"name"') for figure in full_page(results.analysis).figures) < 5000


def test_reports_load_no_slow_library():
    code = "import sys, steepest.results; assert not {'torch', 'pandas', 'scipy.stats', 'jinja2'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


UNDER_A_LIMIT = """
import pathlib, pickle, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (16 * 10**9,) * 2)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
from steepest.results import Results
Results(pickle.load(sys.stdin.buffer), pathlib.Path(sys.argv[1]), None).save()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on virtual memory")
def test_everything_but_the_charts_is_written_when_the_chart_library_cannot_start(make_study, tmp_path):
    command = [sys.executable, "-c", UNDER_A_LIMIT, tmp_path]
    done = subprocess.run(command, input=pickle.dumps(make_study()), capture_output=True, check=True)
    page = (tmp_path / "report.html").read_text()
    assert {path.name for path in tmp_path.iterdir()} | {"figures"} == set(EXPORTS)
    assert "Use adam" in page
    # A later release of the library may need less.
    assert ("<svg" not in page) == ("could not be drawn" in page) == (b"could not be drawn" in done.stderr)
