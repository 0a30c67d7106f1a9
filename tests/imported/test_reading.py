"""Tables as trackers and people save them give the scores of a clean one, or an error that names the fix."""

import gzip
import itertools
from pathlib import Path

import pandas as pd
import pytest

import steepest
from steepest import SteepestError

LOSSES = {"muon": [1.213, 1.254, 1.187, 1.231], "adam": [1.322, 1.349, 1.291, 1.338]}
RUNS = [(name, seed, loss) for name, losses in LOSSES.items() for seed, loss in enumerate(losses)]
LONG = "optimizer,seed,val_loss\n" + "".join(f"{name},{seed},{loss}\n" for name, seed, loss in RUNS)
WIDE = "seed,muon,adam\n" + "".join(f"{s},{m},{a}\n" for s, (m, a) in enumerate(zip(*LOSSES.values(), strict=True)))
SAVED = {
    "clean": LONG,
    "old line ends": LONG.replace("\n", "\r"),
    "windows": "\ufeff" + LONG.replace("\n", "\r\n"),
    "semicolons and decimal commas": LONG.replace(",", ";").replace(".", ","),
    "tabs": LONG.replace(",", "\t"),
    "spaces": LONG.replace(",", " , "),
    "a title and a footer": "Results,,\nBy,Ann\n\n" + LONG + ",,\nMean,,1.27\nRun on one GPU\n",
    "two files joined": LONG.replace("adam,0", "optimizer,seed,val_loss\nadam,0"),
    "headings as words": LONG.replace("optimizer,seed,val_loss", "Optimiser,Random Seed,Val Loss"),
    "spellings": LONG.replace("adam,1", "ADAM.,1.0").replace("adam,2", "ａｄａｍ\u200b,２"),
    "full-width digits": LONG.replace("1.254", "１．２５４"),
    "an index": "".join(f"{row or ''},{line}\n" for row, line in enumerate(LONG.splitlines())),
    "an index in the middle": "".join(
        line.replace(",", f",{row or ''},", 1) for row, line in enumerate(LONG.splitlines(True))
    ),
    "an index at the end": "".join(f"{line},{row or ''}\n" for row, line in enumerate(LONG.splitlines())),
    "wide": WIDE,
    "wide with summaries": WIDE + "Average,1.22,1.32\nSD,0.03,0.02\n",
    "wide without seeds": "\n".join(line.partition(",")[2] for line in WIDE.splitlines()),
    "wide with named rows": WIDE.replace("seed", "Run").replace("\n", "\nrun ", 4),
    "a column for each seed": "Method,seed 0,seed 1,seed 2,seed 3,mean\n"
    + "".join(f"{name},{','.join(map(str, losses))},1.3\n" for name, losses in LOSSES.items()),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_people_save_it(judged, scores, form):
    results = judged(SAVED[form])
    assert scores(results) == LOSSES
    assert results.verdict.winner == "muon"  # which takes pairing


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1.254", "about 1.254", "Row 3 has 'about 1.254' for val_loss. Write one number"),
        ("1.254", "1.254 0.01", "Row 3 .* Write one number"),
        ("1.254", "1,254", "Row 3 has more cells than the header"),
        ("1.254", '"1,25"', "Row 3 has '1,25' for val_loss. Write one number, such as 1234.5"),
        ("1.254", "12.5%", "Give all a %, or none"),
        ("1.254", '"1.254', "Check its quotes"),
        ("muon,1", ",1", "Row 3 names no optimizer. Fill it in"),
        ("optimizer", "who", "with --score and --optimizer. .* The columns are: who, seed and val_loss"),
        ("val_loss", "valid_loss", "Did you mean valid_loss"),
        ("muon,1", "muon,Mittel", "Row 3 .* 'Mittel' for seed. Delete the row"),
        ("seed", "dataset", "differ in their dataset: 0, 1, 2 and 3. Judge one at a time with --where"),
        ("seed", "state", "Row 2 .* '0' for state. Write finished"),
    ],
)
def test_what_is_ambiguous_is_refused(judged, old, new, message):
    with pytest.raises(SteepestError, match=message):
        judged(LONG.replace(old, new))


def test_other_encodings(judged, scores):
    assert scores(judged("Résultats\n" + LONG, "cp1252")) == LOSSES
    with pytest.raises(SteepestError, match="CSV UTF-8"):
        judged(LONG, "utf-16")


def test_a_comma_before_three_digits_needs_other_evidence(judged, scores):
    quoted = [("optimizer", "seed", "val_loss"), *((n, s, f'"{loss}"'.replace(".", ",")) for n, s, loss in RUNS)]
    with pytest.raises(SteepestError, match=r"Row 2 has '1,213' .* such as 1234.5"):
        judged(quoted)
    assert scores(judged([*quoted, ("adam", 9, 987.5)]))["muon"][0] == 1213


def test_percentages_and_negative_scores(judged, scores):
    results = judged("a,b\n93.1%,−5%\n92.2 %,'-6%\n94%,-4%", score="accuracy", higher_is_better=True)
    assert list(scores(results).values()) == [
        pytest.approx([0.931, 0.922, 0.94]),
        pytest.approx([-0.05, -0.06, -0.04]),
    ]


def test_a_table_of_runs_as_wandbs_page_exports_it(judged, scores, words):
    header = "Name State Notes User Tags Created Runtime Sweep lr optimizer seed _step train/lr grad_norm val_loss"
    runs = [("finished", *run) for run in RUNS]
    runs += [(state, "adam", 4 + n, 0.1) for n, state in enumerate(["pending", "preempted", "running"])]
    rows = [
        (n or "best", state, "-", "me", "", n, 90 + n, "", 0.01, name, seed, 1000 - n, 1e-5 * n, n / 7, loss)
        for n, (state, name, seed, loss) in enumerate([*runs, ("finished", "", "", "")])
    ]
    results = judged([[f'"{cell}"' for cell in row] for row in (header.split(), *rows, rows[1])])
    assert scores(results) == LOSSES
    assert results.recommended["muon"] == {"lr": 0.01}
    for note in ("have not ended are left out: 3 of adam", "name no optimizer", "are copies"):
        assert note in words(results)


@pytest.mark.parametrize("last_score", [9.0, ""])
@pytest.mark.parametrize("state", ["killed", "PRUNED"])
def test_an_optimizer_does_not_win_because_its_bad_runs_were_stopped(judged, state, last_score):
    rows = [("finished", "adam", seed, 1.2 + seed / 500) for seed in range(6)]
    rows += [("finished", "lion", seed, 1.0 + seed / 400) for seed in range(3)]
    rows += [(state, "lion", seed, last_score) for seed in range(3, 6)]
    rows.insert(0, ("State", "optimizer", "seed", "val_loss"))
    with pytest.raises(SteepestError, match=r"lion that was stopped.*--shorter keep"):
        judged(rows)
    assert judged(rows, shorter="keep").verdict.leader == "adam"
    assert judged(rows, shorter="skip").verdict.winner == "lion"


def test_an_optimizer_does_not_win_because_its_crashes_were_dropped(judged):
    rows = [("finished", "adam", seed, 1.2 + seed / 500) for seed in range(6)]
    rows += [("finished" if seed < 3 else "crashed", "lion", seed, 1.0 + seed / 400) for seed in range(6)]
    rows.insert(0, ("State", "optimizer", "seed", "val_loss"))
    with pytest.raises(SteepestError, match=r"lion that failed or crashed.*--failed diverged"):
        judged(rows)
    assert judged(rows, failed="diverged").verdict.winner != "lion"
    assert judged(rows, failed="skip").verdict.winner == "lion"


@pytest.mark.parametrize("spelling", ["{}_lr{}", "{}-LR={}-b64", "{} learning_rate {}"])
def test_a_sweep_whose_learning_rates_are_only_in_the_names_is_asked_about(judged, spelling):
    runs = [
        (name, lr, loss + n / 100) for name, loss in (("adam", 1), ("sgd", 2)) for n, lr in enumerate([1e-5, 0.1, 1])
    ]
    rows = [("Name", "optimizer", "val_loss"), *((spelling.format(name, lr), name, loss) for name, lr, loss in runs)]
    with pytest.raises(SteepestError, match="names hold different learning rates"):
        judged(rows)
    assert judged(rows, settings=[]).verdict.winner == "adam"
    assert judged([(*row, lr) for row, lr in zip(rows, ["lr", *(run[1] for run in runs)], strict=True)]).verdict is None


def test_names_may_hold_one_learning_rate_for_each_optimizer(judged):
    best = ("adam", 1e-3, 1), ("sgd", 0.1, 2)
    rows = [(f"{name}_lr{lr}_{n}", name, loss + n / 100) for name, lr, loss in best for n in range(3)]
    assert judged([("Name", "optimizer", "val_loss"), *rows]).verdict.winner == "adam"


EXPORTS = Path(__file__).parent / "exports"


@pytest.mark.parametrize(
    ("library", "answers"),
    [
        ("wandb", {"shorter": "skip"}),
        ("ray", {"blank": "diverged", "shorter": "skip"}),
        ("optuna", {"blank": "diverged", "shorter": "skip"}),
        ("mlflow", {"blank": "diverged", "failed": "skip", "shorter": "skip"}),
    ],
)
def test_a_real_export_with_runs_that_ended_early_or_diverged(scores, library, answers):
    """Muon would lose if its two unfinished runs counted, and Lion would win if its two diverged runs did not."""
    file, score = EXPORTS / f"{library}.csv", "value" if library == "optuna" else "val_loss"
    with pytest.raises(SteepestError, match="the answer depends on why"):
        steepest.judge(file, False, score=score)
    for table in (file, pd.read_csv(file, index_col=0)):
        results = steepest.judge(table, False, score=score, **answers)
        found = scores(results)
        assert found["muon"] == pytest.approx([1.1] * 3, abs=0.02)
        assert found["adamw"] == pytest.approx([1.2] * 5, abs=0.02)
        assert found["lion"][:3] == pytest.approx([1.05] * 3, abs=0.02)
        assert min(found["lion"][3:]) > max(found["adamw"])
        assert (results.verdict.leader, results.recommended["muon"]) == ("muon", {"lr": 0.001})


def test_dicts_of_any_size_in_a_file_or_a_frame(judged, scores):
    frame = pd.DataFrame(
        {"summary": {"val_loss": loss, "note": "x" * 200_000}, "config": {"opt": {"name": name}, "seed": 2**63 + seed}}
        for name, seed, loss in RUNS
    )
    assert scores(judged(frame.to_csv())) == scores(steepest.judge(frame, False, score="val_loss")) == LOSSES


def test_a_compressed_file(tmp_path, scores):
    (file := tmp_path / "runs.csv.gz").write_bytes(gzip.compress(LONG.encode()))
    assert scores(steepest.judge(file, False, score="val_loss")) == LOSSES


def test_names_stay_as_typed(judged, scores):
    names = {"muon": "Standard Muon \u00b5P", "adam": "Best-of Adam"}
    assert list(scores(judged(LONG.replace("muon", names["muon"]).replace("adam", names["adam"])))) == [*names.values()]


def test_the_order_of_the_rows_changes_nothing():
    frame = pd.DataFrame({"muon": [1.20, 1.30, 1.40], "adamw": [1.25, 1.351, 1.449]})
    for order in itertools.permutations(range(3)):
        assert steepest.judge(frame.iloc[list(order)], False).verdict.winner == "muon"


def test_frames(scores):
    long = pd.DataFrame(RUNS, columns=["rule", "k", "val_loss"])
    named = {"score": "val_loss", "optimizer": "rule", "seed": "k"}
    assert scores(steepest.judge(long, False, **named)) == LOSSES
    assert scores(steepest.judge(long.set_index(["rule", "k"]).convert_dtypes(), False, **named)) == LOSSES
    assert scores(steepest.judge(pd.DataFrame(LOSSES), False)) == LOSSES


def test_wide_headings_that_look_like_other_things(judged):
    rows = [(n, 0.1, 1 + n / 7, 2 + n / 9, 3 - n / 8, "fine") for n in range(3)]
    results = judged([("Run", "Learning rate", "Momentum", "New optimizer", "Adam loss", "Notes"), *rows], settings=[])
    assert list(results.recommended) == ["Momentum", "New optimizer", "Adam loss"]
    with pytest.raises(SteepestError, match="Name the columns with --score"):
        judged("seed,val_acc,train_loss\n1,0.9,0.1\n2,0.8,0.2\n3,0.7,0.1")


@pytest.mark.parametrize("heading", ["sparsity", "momentum", "Adam time"])
def test_a_column_of_fractions_is_not_taken_for_an_optimizer(judged, heading):
    rows = [(heading, *LOSSES), *zip((0.1, 0.5, 0.7, 0.9), *LOSSES.values(), strict=True)]
    with pytest.raises(SteepestError, match=f'--setting "{heading}" if they differ in that setting'):
        judged(rows)
    results = judged(rows, settings=heading)
    assert (results.verdict, results.recommended["muon"]) == (None, {heading: 0.7})
    assert judged(rows, settings=[]).verdict.winner == heading
    assert judged([("Ours", "Muon µP", "8-bit AdamW"), *rows[1:]]).verdict.winner == "Ours"


def test_two_columns_of_seeds_are_asked_about_unless_they_agree(judged, scores):
    header = ("optimizer", "seed", "data_seed", "val_loss")
    assert scores(judged([header, *((name, seed, seed + 5, loss) for name, seed, loss in RUNS)])) == LOSSES
    crossed = [header, *((name, seed // 2, seed % 2, loss) for name, seed, loss in RUNS)]
    with pytest.raises(SteepestError, match="could be in seed or data_seed"):
        judged(crossed)
    assert scores(judged(crossed, seed="seed"))["muon"] == pytest.approx([1.2335, 1.209])


def test_an_unlabelled_row_of_means_is_no_run(judged):
    with pytest.raises(SteepestError, match=r"Row 6 is the mean of the rows above"):
        judged(SAVED["wide without seeds"] + "\n1.22125,1.325\n0.03,0.02")
    assert judged("a,b\n0.90,0.80\n0.92,0.84\n0.91,0.82").verdict.repeats == 3


def swept(column, values):
    """The second value is the better one."""
    rows = [(name, seed, value, loss + 1 - n) for name, seed, loss in RUNS for n, value in enumerate(values)]
    return [("optimizer", "seed", column, "val_loss"), *rows]


def test_rates_join_however_they_are_spelled_and_slips_are_refused(judged, scores):
    table = swept("learning_rate", [0.1, 0.001])

    def with_rate(rate):
        return judged([*table[:2], (*table[2][:2], rate, *table[2][3:]), *table[3:]])

    for rate in ("1E-03", "0.0010000000474974513"):
        assert scores(with_rate(rate)) == LOSSES
    for rate in ("", "#REF!", "about 0.001"):
        with pytest.raises(SteepestError, match="Row 3 has no number for learning_rate"):
            with_rate(rate)


def test_one_data_set_of_several(judged, scores):
    assert scores(judged(swept("dataset", ["a", "b"]), where={"dataset": "b"})) == LOSSES
    with pytest.raises(SteepestError, match="Judge one at a time"):
        judged(swept("dataset", ["a", "b"]), settings=[])
    labelled = [("optimizer", "seed", "model", "val_loss"), *((n, s, f"{n}{s}.pt", loss) for n, s, loss in RUNS)]
    assert scores(judged(labelled, settings=[])) == LOSSES


@pytest.mark.parametrize(
    ("columns", "usual", "lost", "has_seeds"),
    [
        (["exit_code"], [0], [1], True),
        (["exit_code"], [0], [1], False),
        (["exit_code", "weights"], [0, 1000], [1, ""], True),
        (["lr"], [0], [0.05], True),  # A tracker keeps the last value of a schedule.
    ],
)
def test_a_measurement_never_parts_diverged_runs_from_their_replicates(judged, columns, usual, lost, has_seeds):
    rows = [(seed, name, *usual, loss) for name, seed, loss in RUNS]
    rows += [
        row for seed in (4, 5, 6) for row in [(seed, "adam", *usual, 1.3 + seed / 99), (seed, "muon", *lost, "nan")]
    ]
    table = [row if has_seeds else row[1:] for row in [("seed", "optimizer", *columns, "val_loss"), *rows]]
    with pytest.raises(SteepestError, match=f"settings or measurements: {columns[0]}.* --setting none"):
        judged(table)
    assert judged(table, settings=[]).verdict.leader == "adam"


def test_a_learning_rate_that_diverges_is_a_setting(judged, scores):
    table = [row if row[2] != 1 else (*row[:3], "nan") for row in swept("lr", [1, 0.1])]
    assert scores(judged(table)) == LOSSES
    assert judged([(row[0], *row[2:]) for row in table]).recommended["muon"] == {"lr": 0.1}
    with pytest.raises(SteepestError, match="Row 2 has no number for lr"):
        judged([row if row[2] != 1 else (*row[:2], "", "nan") for row in table])


@pytest.mark.parametrize("column", ["wd", "per_device_train_batch_size", "zeta", "train_size", "loss_weight"])
def test_a_column_that_varies_is_a_setting(judged, scores, words, column):
    results = judged(swept(column, [1, 2]))
    assert (scores(results), results.recommended["adam"]) == (LOSSES, {column: 2})
    assert f"Taken as settings: {column}." in words(results)


def test_a_grid_without_seeds_has_no_replicates(judged):
    grid = itertools.product((1, 2, 3), (1, 2, 3), LOSSES)
    rows = [("units1", "units2", "optimizer", "val_loss"), *((a, b, n, LOSSES[n][a] + b / 99) for a, b, n in grid)]
    results = judged(rows)
    assert (results.verdict, results.recommended["muon"]) == (None, {"units1": 2, "units2": 1})


def test_a_column_that_is_new_in_each_run_is_asked_about(judged):
    rows = [("optimizer", "zeta", "val_loss"), *((name, n / 7, loss) for n, (name, _, loss) in enumerate(RUNS))]
    with pytest.raises(SteepestError, match=r"settings or measurements: zeta.* --setting none.* name every setting"):
        judged(rows)
    assert judged(rows, settings="zeta").verdict is None
    assert judged(rows, settings=[]).verdict.leader == "muon"


@pytest.mark.parametrize(
    ("heading", "cells", "message"),
    [
        ("Step", (100, 200, 300, 400), "a chart's export"),
        ("adam - loss__MIN", (0.4, 0.3, 0.2, 0.1), "a chart's export"),
        ("blocks", (6, 12, 24, 48), 'different experiments apart. Pass --seed "blocks"'),
        ("Network", ("small", "base", "large", "huge"), 'different experiments apart. Pass --seed "Network"'),
        ("", ("small", "base", "large", "huge"), "different experiments"),
        ("model", ("small", "base", "large", "huge"), "Judge one at a time"),
    ],
)
def test_rows_that_a_column_tells_apart_are_not_taken_for_seeds(judged, scores, heading, cells, message):
    rows = [(heading, *LOSSES), *zip(cells, *LOSSES.values(), strict=True)]
    with pytest.raises(SteepestError, match=message):
        judged(rows)
    if "--seed" in message:
        assert judged(rows, seed=heading).verdict.winner == "muon"
        assert judged(rows, settings=heading).verdict is None


def test_a_log_with_a_column_for_each_optimizer_or_seed(judged, scores):
    pairs = list(enumerate(zip(*LOSSES.values(), strict=True)))
    rows = [(seed, epoch, muon + 2 - epoch, adam + 2 - epoch) for seed, (muon, adam) in pairs for epoch in range(3)]
    assert scores(judged([("seed", "epoch", *LOSSES), *rows])) == LOSSES
    rows = [(name, e, 0.1 / (1 + e), *(loss + 2 - e for loss in LOSSES[name])) for name in LOSSES for e in range(3)]
    assert scores(judged([("optimizer", "epoch", "lr", *(f"seed {seed}" for seed in range(4))), *rows])) == LOSSES


@pytest.mark.parametrize(
    ("separator", "cells", "values"),
    [
        (";", ("1.234,5", "987,25", "1,5E+03"), [1234.5, 987.25, 1500]),
        ("\t", ("1,234", "0,987", "2"), [1.234, 0.987, 2]),
        ("\t", ("1,234", "987.5", "1 500"), [1234, 987.5, 1500]),
    ],
)
def test_decimal_and_thousands_marks(judged, scores, separator, cells, values):
    lines = [f"muon{separator}adam", *(f"{cell}{separator}{9000 + row}" for row, cell in enumerate(cells))]
    assert scores(judged("\n".join(lines)))["muon"] == values


@pytest.mark.parametrize("table", [{}, {"optimizer": [], "val_loss": []}, {"optimizer": ["mean"], "val_loss": [1]}])
def test_a_frame_without_runs(table):
    with pytest.raises(SteepestError, match=r"holds no runs|No row"):
        steepest.judge(pd.DataFrame(table), False, score="val_loss")


def test_numbered_columns_are_not_taken_for_seeds(judged):
    with pytest.raises(SteepestError, match='headings like "seed 1"'):
        judged([("optimizer", 6, 12, 24, 48), *((name, *losses) for name, losses in LOSSES.items())], score=None)
