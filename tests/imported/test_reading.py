"""Tables as trackers and people save them give the scores of a clean one, or an error that names the fix."""

import math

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
    "windows": "\ufeff" + LONG.replace("\n", "\r\n"),
    "semicolons and decimal commas": LONG.replace(",", ";").replace(".", ","),
    "tabs": LONG.replace(",", "\t"),
    "spaces": LONG.replace(",", " , "),
    "a title and a footer": "Results,,\nBy,Ann\n\n" + LONG + ",,\nMean,,1.27\nRun on one GPU\n",
    "two files joined": LONG.replace("adam,0", "optimizer,seed,val_loss\nadam,0"),
    "headings as words": LONG.replace("optimizer,seed,val_loss", "Optimiser,Random Seed,Val Loss"),
    "spellings": LONG.replace("adam,1", "ADAM.,1.0").replace("adam,2", "ａｄａｍ\u200b,２"),
    "an index": "".join(f"{row or ''},{line}\n" for row, line in enumerate(LONG.splitlines())),
    "wide": WIDE,
    "wide with summaries": WIDE + "Average,1.22,1.32\nStd. dev.,0.03,0.02\n",
    "wide without seeds": "\n".join(line.partition(",")[2] for line in WIDE.splitlines()),
    "wide with named rows": WIDE.replace("seed", "Experiment").replace("\n", "\nno. ", 4),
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
        ("1.254", "about 1.254", "Line 3 of runs.csv has 'about 1.254' for val_loss. Write one number"),
        ("1.254", "1.254 0.01", "Line 3 .* Write one number"),
        ("1.254", "1,254", "Line 3 of runs.csv has 4 cells, up to '254'"),
        ("1.254", '"1,25"', "Line 2 .* '1.213' for val_loss, whose decimal mark is unclear"),
        ("1.254", "12.5%", "Give all a %, or none"),
        ("1.254", '"1.254', "Line 3 .* Check its quotes"),
        ("muon,1", ",1", "Line 3 of runs.csv has the score '1.254' but no optimizer"),
        ("optimizer", "who", "Name it with --optimizer. The columns of runs.csv are: who, seed, val_loss"),
        ("val_loss", "valid_loss", "Did you mean valid_loss"),
        ("seed", "epoch", "Line 3 .* '1' for epoch, as if it went on from an earlier row"),
        ("seed", "dataset", "Line 4 .* Judge one at a time with --where"),
        ("seed", "state", "Line 2 .* '0' for state. Write finished"),
    ],
)
def test_what_is_ambiguous_is_refused(judged, old, new, message):
    with pytest.raises(SteepestError, match=message):
        judged(LONG.replace(old, new))


def test_other_encodings(judged, scores):
    assert scores(judged("Résultats\n" + LONG, "cp1252")) == LOSSES
    with pytest.raises(SteepestError, match="CSV UTF-8"):
        judged(LONG, "utf-16")


def test_a_comma_before_three_digits_needs_other_evidence(judged):
    quoted = [("optimizer", "seed", "val_loss"), *((n, s, f'"{loss}"'.replace(".", ",")) for n, s, loss in RUNS)]
    with pytest.raises(SteepestError, match=r"Line 2 .* '1,213' .* decimal mark is unclear"):
        judged(quoted)
    assert judged([*quoted, ("adam", 9, 987.5)]).analysis.ranked[0].scores[0] == 1213


def test_percentages_and_negative_scores(judged):
    results = judged("a,b\n93.1%,−5%\n92.2 %,'-6%\n94%,-4%", score="accuracy", higher_is_better=True)
    assert [each.scores for each in results.analysis.ranked] == [
        pytest.approx([0.931, 0.922, 0.94]),
        pytest.approx([-0.05, -0.06, -0.04]),
    ]


def test_wandb(judged, scores, words):
    header = "Name State Notes User Tags Created Runtime Sweep lr optimizer seed _step train/lr grad_norm val_loss"
    runs = [("finished", *run) for run in RUNS]
    runs += [(state, "adam", 4 + n, 0.1) for n, state in enumerate(["crashed", "failed", "killed", "running"])]
    rows = [
        (n or "best", state, "-", "me", "", n, 90 + n, "", 0.01, name, seed, 1000 - n, 1e-5 * n, n / 7, loss)
        for n, (state, name, seed, loss) in enumerate([*runs, ("finished", "", "", "")])
    ]
    results = judged([[f'"{cell}"' for cell in row] for row in (header.split(), *rows, rows[1])])
    assert scores(results) == LOSSES
    assert results.recommended["muon"] == {"lr": 0.01}
    for note in ("crashed runs are left out: 2 of adam", "killed runs are left out: 1", "Unfinished", "Copies"):
        assert note in words(results)


def test_wandb_through_its_api(judged, scores):
    frame = pd.DataFrame(
        {"summary": {"val_loss": loss, "x": math.nan}, "config": {"opt": {"name": name}, "seed": seed}, "name": loss}
        for name, seed, loss in RUNS
    )
    assert scores(judged(frame.to_csv())) == LOSSES
    assert scores(steepest.judge(frame, False, score="val_loss")) == LOSSES


def test_mlflow(judged, scores):
    runs = [("FINISHED", *run) for run in RUNS] + [("KILLED", "adam", 5, 0.1), ("RUNNING", "adam", 6, 0.1)]
    header = "Start Time,Duration,Run ID,Name,Source Type,Source Name,User,Status,optimizer,seed,val_loss"
    page = [(f"2026-01-01 10:00:0{n}", f"{n}.1s", n, n, "LOCAL", "t.py", "me", *run) for n, run in enumerate(runs)]
    assert scores(judged([[header], *page])) == LOSSES
    frame = pd.DataFrame(runs, columns=["status", "params.optimizer", "params.seed", "metrics.val_loss"])
    for name in ("run_id", "artifact_uri", "end_time", "params.output_dir", "metrics.lr", "tags.mlflow.runName"):
        frame[name] = [f"{n}" for n in frame.index]
    assert scores(judged(frame.to_csv())) == LOSSES
    assert scores(steepest.judge(frame, False, score="val_loss")) == LOSSES


def test_optuna(judged, words):
    optuna = pytest.importorskip("optuna")

    def objective(trial):
        name, seed = trial.suggest_categorical("optimizer", list(LOSSES)), trial.suggest_int("seed", 0, 3)
        trial.set_user_attr("noise", trial.number / 7)
        width = trial.suggest_categorical("width", [8, 16, 32, 64])
        if width == 32:
            trial.report(0.1, 0)  # which the frame shows as its value
            raise optuna.TrialPruned
        return math.nan if width == 64 else LOSSES[name][seed] + (width == 8)

    grid = {"optimizer": list(LOSSES), "seed": range(4), "width": [8, 16, 32, 64]}
    study = optuna.create_study(sampler=optuna.samplers.GridSampler(grid, seed=0))
    study.optimize(objective)
    from_file = judged(study.trials_dataframe().to_csv(), score="value")
    nested = steepest.judge(study.trials_dataframe(multi_index=True), False, score="value")
    for results in (from_file, nested):
        assert {each.name: sorted(each.scores) for each in results.analysis.ranked} == {
            name: sorted(losses) for name, losses in LOSSES.items()
        }
        assert results.recommended["adam"] == {"width": 16}
        assert "Pruned or killed runs are left out: 4 of" in words(results)


def test_frames(scores):
    long = pd.DataFrame(RUNS, columns=["rule", "k", "val_loss"])
    named = {"score": "val_loss", "optimizer": "rule", "seed": "k"}
    assert scores(steepest.judge(long, False, **named)) == LOSSES
    assert scores(steepest.judge(long.set_index(["rule", "k"]).convert_dtypes(), False, **named)) == LOSSES
    assert scores(steepest.judge(pd.DataFrame(LOSSES), False)) == LOSSES


def test_wide_headings_that_look_like_other_things(judged):
    rows = [(n, 0.1, 1 + n / 7, 2 + n / 9, 3 - n / 8, "fine") for n in range(3)]
    results = judged([("Run", "Learning rate", "Momentum", "New optimizer", "Adam loss", "Notes"), *rows])
    assert list(results.recommended) == ["Momentum", "New optimizer", "Adam loss"]
    with pytest.raises(SteepestError, match="A table needs a row for each run"):
        judged("seed,val_acc,train_loss\n1,0.9,0.1\n2,0.8,0.2\n3,0.7,0.1")


def test_an_unlabelled_row_of_means_is_no_run(judged):
    with pytest.raises(SteepestError, match=r"Line 6 .* the mean of the rows above"):
        judged(SAVED["wide without seeds"] + "\n1.22125,1.325\n0.03,0.02")
    assert judged("a,b\n0.90,0.80\n0.92,0.84\n0.91,0.82").verdict.repeats == 3


def test_sorted_or_ragged_columns_are_not_paired(judged, words):
    assert "unpaired" in words(judged([LOSSES, *zip(*map(sorted, LOSSES.values()), strict=True)]))
    ragged = judged([LOSSES, *zip(*LOSSES.values(), strict=True), (1.2, "")])
    assert "unpaired" in words(ragged)
    assert list(ragged.summary["repeats"]) == [5, 4]


def swept(column, values):
    """The second value is the better one."""
    rows = [(name, seed, value, loss + 1 - n) for name, seed, loss in RUNS for n, value in enumerate(values)]
    return [("optimizer", "seed", column, "val_loss", "mystery"), *((*row, n / 7) for n, row in enumerate(rows))]


@pytest.mark.parametrize("column", ["wd", "per_device_train_batch_size", "width", "train_size", "final_lr"])
def test_settings_are_told_from_measurements(judged, scores, words, column):
    results = judged(swept(column, [1, 2]))
    assert scores(results) == LOSSES
    assert f"Taken as settings: {column}. Not taken as settings, though they vary: mystery." in words(results)


def test_a_search_over_an_unknown_name_must_be_named(judged):
    rows = [("optimizer", "zeta", "val_loss"), *((name, n / 7, loss) for n, (name, _, loss) in enumerate(RUNS))]
    with pytest.raises(SteepestError, match="for zeta, which may be a setting or a measurement"):
        judged(rows)
    assert judged(rows, settings="zeta").verdict is None
    assert judged(rows, settings=[]).verdict.leader == "muon"


def test_rates_join_however_they_are_spelled_and_slips_are_refused(judged, scores):
    table = swept("learning_rate", [0.1, 0.001])

    def with_rate(rate):
        return judged([*table[:2], (*table[2][:2], rate, *table[2][3:]), *table[3:]])

    for rate in ("1E-03", "0.0010000000474974513", '"0,001"'):
        assert scores(with_rate(rate)) == LOSSES
    for rate in ("", "#REF!", "about 0.001"):
        with pytest.raises(SteepestError, match=f"Line 3 of runs.csv has '{rate}' for learning_rate"):
            with_rate(rate)


def test_one_data_set_of_several(judged, scores):
    assert scores(judged(swept("dataset", ["a", "b"]), where={"dataset": "b"})) == LOSSES


def test_a_log_counts_at_its_last_step(judged, scores):
    assert scores(judged(swept("epoch", [1, 2]), settings=[])) == LOSSES
