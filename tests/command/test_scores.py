"""The score is the number that the user meant, wherever the script puts it."""

import json
import re
import shlex
from contextlib import nullcontext
from dataclasses import replace

import pytest

from steepest import SteepestError
from steepest.runners.command.checks import check_first_run
from steepest.runners.command.finished import Finished
from steepest.runners.command.outcomes import outcome_of
from steepest.runners.command.printed import ending
from steepest.runners.command.scoring import Scoring


@pytest.fixture
def left(tmp_path):
    """What a run that ended well left behind: its output, and files by name."""

    def left(output="", files=None, appended_at=None):
        tables = {name: str(number) for number, name in enumerate(files or {})}
        for name, kept in tables.items():
            (tmp_path / kept).write_bytes(files[name].encode())
        return Finished(tmp_path, 0, output.encode(), tables=tables, appended_at=appended_at or {})

    return left


def score(finished, label, *options, **named):
    return outcome_of(finished, Scoring(label, False, *options, **named)).val


def scores_on_offer(finished, scoring):
    """Follow each option that the error prints, and see that it gives the score that was shown with it."""
    with pytest.raises(SteepestError, match="can be read in") as caught:
        outcome_of(finished, scoring)
    scores = []
    for shown, option in re.findall(r"  (\S+), from .*\n +(--.*)", str(caught.value)):
        words = shlex.split(option)
        changes = {name[2:].replace("-", "_"): value for name, value in zip(words[::2], words[1::2], strict=True)}
        scores.append(outcome_of(finished, replace(scoring, **changes)).val)
        assert scores[-1] == pytest.approx(float(shown))
    return sorted(scores)


@pytest.mark.parametrize(
    ("output", "label", "value"),
    [
        ("step 5: train loss 2.5, val loss 1.23, lr 0.1", "val loss", 1.23),
        ("{'loss': 3, 'eval_loss': '1.2e-01', 'eval_runtime': 4}", "eval_loss", 0.12),
        ('{"eval_loss": -1.5E+2}', '"eval_loss":', -150),
        ("val_acc=93.1% val_acc_top5=99.0%", "val_acc", 93.1),
        ("\x1b[1;32mval loss\x1b[0m: \x1b[31m0.5\x1b[0m", "val loss", 0.5),
        ("Epoch 3: 100%|██| 9/9 [00:01<00:00, 8it/s, v_num=0, val_loss=0.215]", "val_loss", 0.215),
        ("│   test_acc    │   0.875   │", "test_acc", 0.875),
        ("val loss tensor(0.75, device='cuda:0')", "val loss", 0.75),
        ("{'f1': np.float64(0.5)}", "f1", 0.5),
        ("val loss tf.Tensor(0.25, shape=(), dtype=float32)", "val loss", 0.25),
        ("Accuracy (%): 91", "Accuracy", 91),
        ("The final val   loss is .5.", "val loss", 0.5),
        ("reward - 3", "reward", 3),
        ("reward -3", "reward", -3),
        ("reward: −3", "reward", -3),
        ("perplexity 1,234.5", "perplexity", 1234.5),
        ("loss 0,532", "loss", 0.532),
        ("val_loss [4.e-04]", "val_loss", 4e-4),
        ("loss: 1 - val_loss: 2 - val/loss: 3 - loss2: 4", "loss", 1),
        (" * Acc@1 76.1 Acc@5 92.9", "Acc@1", 76.1),
        ("val loss 0.4\nval loss has not fallen for 3 epochs\nval loss information 7", "val loss", 0.4),
        ("score #1 [x]: 2", "score #1 [x]", 2),
        ("val loss 0.9val loss 0.8", "val loss", 0.8),
        ("Epoch 2/2 ━━ 16/16 v_num: 0.000 val_loss:  \n" + " " * 60 + "0.788", "val_loss", 0.788),
        ("val loss 0.5 (12.3s)\nval loss 0.4 (11 s) | 3/10", "val loss", 0.4),
        ("val loss 0.5 ± 0.1\nval loss 0.4 +/- 0.1", "val loss", 0.4),
        ("val_loss 0.004\nBest model: checkpoints/epoch=3-val_loss=0.01.ckpt", "val_loss", 0.004),
        ("val_loss 0.0000123\nwandb: Run summary:\nwandb: val_loss 1e-05", "val_loss", 1.23e-5),
        ("epoch 1 val loss 0.9\nepoch 2 val loss 0.123\nfinal val loss 0.12345", "val loss", 0.12345),
        ("Mon Jan 31 23:59 val loss 0.9 in 3s\nTue Feb 1 00:00 val loss 0.8 (saved)", "val loss", 0.8),
        ("val loss 0.9\n 50%|█ | 1/2 [00:01<00:01, 1.0it/s]val loss 0.8", "val loss", 0.8),
        ("\rEpoch 1: 0%| [?it/s, val_loss=0.9]\rEpoch 1: 9%| [2s/it, loss=3, val_loss=0.8]\n", "val_loss", 0.8),
    ],
)
def test_scores_are_read_as_scripts_print_them(left, output, label, value):
    assert score(left(output), label) == value


@pytest.mark.parametrize(
    ("output", "label", "readings"),
    [
        ("Test: [ 0/78] Acc@1:  12.5 ( 12.5)\nTest: [78/78] Acc@1: 100.0 (25.0)  Acc@5: 1 (2)", "Acc@1", [25, 100]),
        ("loss 0.7 (avg: 0.4)", "loss", [0.4, 0.7]),
        ("epoch 9 val acc 0.70\nEarly stopping: no improvement in val acc (5 epochs)", "val acc", [0.7, 5]),
        ("val loss 0.3\nval loss 0.5\nbest val loss 0.3", "val loss", [0.3, 0.5]),
        ("epoch 1: val loss 0.3\nepoch 2: val loss 0.5\nBest epoch 1: val loss 0.3", "val loss", [0.3, 0.5]),
        ("epoch 1 val loss 0.3 (best val loss 0.3)\nepoch 2 val loss 0.5 (best val loss 0.3)", "val loss", [0.3, 0.5]),
        ("history: {'val_loss': [0.9, 0.8, 0.7, 0.6]}", "val_loss", [0.6, 0.9]),
        ("val_loss [np.float64(0.9), np.float64(0.8), np.float64(0.7)]", "val_loss", [0.7, 0.9]),
        ("train loss 1.5, val loss 2.5\ntrain loss 1.0, val loss 2.0", "loss", [1, 2]),
        ("Test set: Accuracy: 9123/10000 (91%)", "Accuracy", [91, 9123, 10000]),
        ("val loss [3/10]: 0.25", "val loss", [0.25, 3, 10]),
        ("val loss 0.5 -> 0.4", "val loss", [0.4, 0.5]),
    ],
)
def test_each_of_several_readings_comes_with_the_option_that_picks_it(left, output, label, readings):
    assert scores_on_offer(left(output), Scoring(label, False)) == readings


@pytest.mark.parametrize(
    ("output", "is_asked"),
    [
        ("val loss 0.5\nval loss 0.3\nBest val loss 0.3", True),
        ("val loss 0.5\nbest val loss 0.5\nval loss 0.3\nbest val loss 0.3", True),
        ("Test: val loss 0.3 (0.3)", True),
        ("epoch 1 val loss 0.5\nepoch 2 val loss 0.3\nfinal val loss 0.3", False),
        ("val loss 0.3\nINFO:root: val loss 0.3", False),
    ],
)
def test_the_first_run_asks_about_readings_that_agree_only_by_chance(left, output, is_asked):
    finished, scoring = left(output), Scoring("val loss", False)
    with pytest.raises(SteepestError, match="can be read in 2 ways") if is_asked else nullcontext() as caught:
        check_first_run(finished, outcome_of(finished, scoring), scoring)
    if is_asked:  # In a later run they do part, and each option then finds its own.
        later = left("0.1".join(output.rsplit("0.3", 1)))
        patterns = [shlex.split(option)[1] for option in re.findall(r"--score-pattern .*", str(caught.value))]
        assert sorted(score(later, "", score_pattern=pattern) for pattern in patterns) == [0.1, 0.3]


def test_a_pattern_picks_a_meters_average(left):
    finished = left("Acc@1: 100.0 ( 25.0)\nAcc@1:  50.0 (125.5)  Acc@5: 1 (2)")
    assert score(finished, "", score_pattern=r"Acc@1: +\S+ \( *(\S+)\)") == 125.5


def test_the_score_is_taken_at_the_end_at_its_best_or_as_a_mean(left):
    finished = left("".join(f"reward {value}\n" for value in ("nan", 1, 9, 2, 4)))
    assert [score(finished, "reward", at) for at in ("end", "best", "mean:3")] == [4, 1, 5]
    assert outcome_of(finished, Scoring("reward", True, "best")).val == 9


@pytest.mark.parametrize("at", ["end", "best", "mean:2"])
@pytest.mark.parametrize("last", ["NaN", "inf"])
def test_a_last_score_that_is_no_number_means_diverged(left, at, last):
    finished = left(f"val loss 1.0\nval loss {last}\nbest val loss 1.0")
    assert outcome_of(finished, Scoring("val loss", False, at)).status == "diverged"


def test_a_redrawn_bar_counts_once_but_equal_lines_count_each(left):
    def curve(output):
        return outcome_of(left(output), Scoring("acc", True)).curves.held_out_metric

    assert curve("\r1/3 acc=0.5\r2/3 acc=0.5\r3/3 acc=0.7\n") == [0.5, 0.7]
    assert curve("acc=0.5\r\nacc=0.5\r\n") == [0.5, 0.5]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("m.csv", "epoch,val_loss\n1,0.9\n2,0.25\n3,0.5\n"),
        ("m.csv", "\ufeffMy run\r\n\r\nepoch;Val Loss\r\n1;0,9\r\n2;0,25\r\n\r\n3;0,5\r\n"),
        ("m.csv", '#{"t_start": 1, "env": "x"}\n  epoch,   val/loss\n  1,  0.9\n  2,  0.25\n  3,  0.5\n'),
        ("m.csv", "step,loss,val_loss\n1,3,\n1,,0.9\n2,3,\n2,,0.25\n3,,0.5\n3,2,\n"),
        ("m.csv", "val_loss\ntensor(0.9)\nval_loss\n\"tensor(0.25, device='cuda:0')\"\n0.5\n"),
        ("m.csv", "split,loss\ntrain,3\nval,0.9\nval,0.25\nval,0.5\ntrain,2\n"),
        ("m.csv", "Title\n\n\nlr;val_loss\n0,1;0,9\n0,1;0,25\n0,1;0,5\n"),
        ("m.tsv", "val_loss\tis_best\n0,9\tTrue\n0,25\tTrue\n0,5\tFalse\n"),
        ("m.jsonl", '{"val_loss": 0.9}\n{"loss": 3}\n{"val_loss": 0.25}\n{"val_loss": "5e-01"}\n{"val_lo'),
        ("m.json", '{"val_loss": 0.9}\n{"val_loss": 0.25}\n{"val_loss": 0.5}\n'),
        ("m.json", json.dumps({"val": {"loss": [0.9, 0.25, 0.5]}, "train": {"loss": [1]}})),
        ("m.json", json.dumps({"best": 1, "log_history": [{"val_loss": value} for value in (0.9, 0.25, 0.5)]})),
        ("m.json", json.dumps({"1": {"val_loss": 0.9}, "2": {"val_loss": 0.25}, "3": {"val_loss": 0.5}})),
        ("m.log", "INFO val_loss 0.9\nINFO val_loss 0.25\nINFO val_loss 0.5\n"),
    ],
)
def test_scores_are_read_as_files_keep_them(left, name, content):
    finished = left(files={f"logs/version_3/{name}": content})
    assert outcome_of(finished, Scoring("val_loss", False, "end", name)).curves.held_out_metric == [0.9, 0.25, 0.5]
    assert score(finished, "val_loss", "best", f"./logs/*/{name}") == 0.25


def test_two_files_or_keys_that_fit_are_two_readings(left):
    files = {"a/2027-01-04/m.json": '{"train": {"loss": 1}, "val": {"loss": 2}}', "b/m.json": '{"loss": 3}'}
    assert scores_on_offer(left(files=files), Scoring("loss", False, "end", "m.json")) == [1, 2, 3]
    files = {"m.csv": "loss,note\n3,\n1,saved\n2,\n"}
    assert scores_on_offer(left(files=files), Scoring("loss", False, "best", "m.csv")) == [1, 1, 2]


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("m.csv", "loss\n0.1\n", "0.5\n"),
        ("m.json", '{"loss": 0.1}\n', '{"loss": 0.5}\n'),
        ("m.log", "loss .1\n", "loss .5"),
    ],
)
def test_rows_from_before_the_run_do_not_count(left, name, old, new):
    assert score(left(files={name: old + new}, appended_at={name: len(old)}), "loss", "best", name) == 0.5
    assert score(left(files={name: old}, appended_at={name: len(old)}), "loss", "best", name) is None


def first_run(finished, *options, **named):
    scoring = Scoring(*options, **named)
    return check_first_run(finished, outcome_of(finished, scoring), scoring)


def test_the_first_run_shows_the_line_that_was_read(left):
    shown = first_run(left("epoch 1: val loss 0.9\nepoch 2: val loss 0.80, lr 0.1\nbye"), "val loss", False)
    assert "is 0.8, the last of 2 values" in shown
    assert shown.endswith("epoch 2: val loss «0.80», lr 0.1")


def test_without_a_score_the_error_names_what_the_run_did_write(left):
    finished = left(
        "epoch 1 | Val_Loss: 1.0\nval loss\n12 batches", {"{out}/metrics.json": '{"acc": 1, "val_loss": 2}'}
    )
    with pytest.raises(SteepestError, match=r"(?s)Did you mean 'Val_Loss'.*'{out}/metrics.json' +has val_loss, acc"):
        first_run(finished, "val loss", False)
    with pytest.raises(SteepestError, match=r"(?s)wrote no metrics.csv.*metrics.json"):
        first_run(finished, "val loss", False, score_from="metrics.csv")
    for score_at in "mean:5", "best":
        with pytest.raises(SteepestError, match=f"{score_at}, but the run has left too few values: 1"):
            first_run(finished, "acc", False, score_at, "{out}/metrics.json")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"score": " "}, "score must be"),
        ({"score_at": "mean:0"}, "score_at must be"),
        ({"score_from": "tensorbaord"}, "score_from must be wandb, tensorboard or a file"),
        ({"score_from": "wandb", "score_pattern": "(.*)"}, "reads text"),
        ({"score_pattern": "loss ("}, "not a regular expression"),
        ({"score_pattern": r"loss \S+"}, "needs one group"),
    ],
)
def test_bad_options_are_refused(options, complaint):
    with pytest.raises(SteepestError, match=complaint):
        Scoring(**{"score": "loss", "higher_is_better": False} | options)


def test_the_ending_is_as_a_terminal_shows_it():
    assert ending(b"one\ntwo\r10%\r\x1b[1m100%\x1b[0m\r\nthree\n", lines=2) == "100%\nthree"
