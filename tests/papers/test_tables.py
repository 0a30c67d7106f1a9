import json
import runpy
from dataclasses import asdict
from pathlib import Path

import pytest

from steepest.papers import tables
from steepest.papers.claims import Claim
from steepest.papers.measured import Measured
from steepest.papers.protocols import SOYDANER, TATO, pick_columns

DOCS = Path(__file__).parents[2] / "docs"
[LFW] = pick_columns(SOYDANER, {"table": [5], "model": ["cnn1"]})


def measured(**scores):
    return Measured({"accuracy": scores, "loss": scores}, min(map(len, scores.values())), False, 1000, [], {})


def test_rank_agreement_is_spearmans():
    # The paper's order is sgd, adagrad, momentum, adam. Swapping the middle two gives 1 − 6·2 / (4·15).
    ours = measured(sgd=[0.1], momentum=[0.2], adagrad=[0.3], adam=[0.9])
    assert tables.rank_agreement(LFW, ours) == pytest.approx(0.8)
    assert tables.rank_agreement(LFW, measured(sgd=[0.1], adam=[0.9])) is None
    assert tables.rank_agreement(LFW, measured(sgd=[0.1], adam=[0.1], nadam=[0.1])) is None


def test_each_of_our_figures_stands_beside_the_papers():
    table = tables.column_table(SOYDANER, LFW, measured(adam=[0.8, 0.9], sgd=[0.2, 0.2]))
    assert [[cell.text for cell in row] for row in table.cells] == [
        ["optimizer", "accuracy (%), paper", "accuracy (%), ours", "s.d.", "loss, paper", "loss, ours"],
        ["sgd", "22.76", "20.00", "0.00", "2.8016", "0.2000"],
        ["adam", "84.48", "85.00", "7.07", "0.6887", "0.8500"],
    ]
    [row] = tables.agreement_table({LFW: measured(adam=[0.8, 0.9], sgd=[0.2, 0.2])}).rows
    assert row[3] == "1.64"  # the mean of 2.76 and 0.52


@pytest.mark.parametrize(
    ("measure", "ahead", "rivals", "finding"),
    [
        ("accuracy", True, ["low"], "holds"),
        ("loss", False, ["low"], "holds"),
        ("loss", True, ["high"], "holds"),
        ("accuracy", True, ["low", "high"], "contradicted by high"),
        ("accuracy", False, ["low", "high"], "contradicted by low"),
        ("accuracy", True, ["low", "near"], "within noise; on average as claimed"),
        ("loss", True, ["near"], "within noise; on average not so against near"),
        ("accuracy", True, ["low", "absent"], None),
    ],
)
def test_a_claim_is_settled_only_beyond_noise(measure, ahead, rivals, finding):
    scores = measured(mid=[0.5, 0.52, 0.51], low=[0.1, 0.11, 0.12], high=[0.9, 0.91, 0.9], near=[0.53, 0.48, 0.5])
    assert Claim("", [LFW], measure, "mid", rivals, ahead).finding(scores) == finding


def test_optimizers_are_compared_over_the_repeats_that_they_share():
    ours = measured(adam=[0.8, 0.81, 0.82, 0.0, 0.0], momentum=[0.7, 0.711, 0.719], sgd=[0.2])
    assert Claim("", [LFW], "accuracy", "adam", ["momentum"], True).finding(ours) == "holds"
    assert Claim("", [LFW], "accuracy", "adam", ["sgd"], True).finding(ours).startswith("too few")
    [row] = tables.agreement_table({LFW: ours}).rows
    assert (row[1], row[-1]) == ("1 to 5", "-")
    assert [row[1] for row in tables.column_table(SOYDANER, LFW, ours).rows] == ["1", "3", "5"]


def test_every_cell_without_a_figure_is_named():
    most = measured(**{name: [0.5] for name in SOYDANER.optimizers if name != "nadam"})
    sentence = tables.not_run(SOYDANER, {LFW: most})
    assert sentence.startswith(
        "Not run (271 cells): Table 3; Table 4; CNN-1 (nadam), CNN-2 and CNN-3 of Table 5; Table 6;"
    )
    assert tables.not_run(TATO, {}) == "Not run (4 cells): Figure 1."


def test_columns_with_one_finding_share_a_row_of_claims():
    rises, falls = (measured(sgd=[score], momentum=[0.5], nesterov=[0.9]) for score in (0.1, 0.7))
    columns = [column for column in SOYDANER.columns if column.place in ("Table 5", "Table 6")]
    [claims] = tables.claims_table(dict.fromkeys(columns, rises) | {columns[1]: falls})
    assert [row[1:] for row in claims.rows if row[0] == "Momentum improves on SGD"] == [
        ["CNN-1 and CNN-3 of Table 5; Table 6", "too few repeats to test; as claimed"],
        ["CNN-2 of Table 5", "too few repeats to test; not so against momentum"],
    ]


def test_the_manual_shows_the_measured_figures():
    page, figures = (DOCS / "papers.md").read_text("utf-8"), json.loads((DOCS / "papers.json").read_text("utf-8"))
    refreshed = runpy.run_path(str(DOCS / "refresh_papers.py"))["refreshed"]
    assert refreshed(page, figures) == page
    assert "Not run (280 cells)" in refreshed(page, {})


def test_the_manual_joins_parts_of_a_column_only_if_they_were_measured_alike():
    merged = runpy.run_path(str(DOCS / "refresh_papers.py"))["merged"]
    old, new = asdict(measured(sgd=[0.1], adam=[0.7])), asdict(measured(adam=[0.8], nadam=[0.9]))
    assert merged(old, new) == asdict(measured(sgd=[0.1], adam=[0.8], nadam=[0.9]))
    elsewhere = old | {"environment": {"torch": "another"}}
    assert merged(elsewhere, new) == elsewhere
    assert merged(asdict(measured(adam=[0.1, 0.2])), new) == new
