import math

import pytest

from steepest.runners.command.scores import ending, find_scores, likely_labels


def values(text, label):
    return [score.value for score in find_scores(text.encode(), label)]


@pytest.mark.parametrize(
    ("line", "label", "value"),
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
        ("acc 1,2", "acc", 1),
        ("loss: 1 - val_loss: 2 - val/loss: 3 - loss2: 4", "loss", 1),
        (" * Acc@1 76.1 Acc@5 92.9", "Acc@1", 76.1),
        ("val loss 0.4\nval loss has not fallen for 3 epochs\nval loss information 7", "val loss", 0.4),
        ("score #1 [x]: 2", "score #1 [x]", 2),
        ("val loss 0.9val loss 0.8", "val loss", 0.8),
        ("Epoch 2/2 ━━ 16/16 v_num: 0.000 val_loss:  \n" + " " * 60 + "0.788", "val_loss", 0.788),
        ("val loss inf", "val loss", math.inf),
    ],
)
def test_scores_are_read_as_scripts_print_them(line, label, value):
    assert values(line, label)[-1] == value


def test_nan_is_a_score_and_not_skipped():
    assert math.isnan(values("val loss 1.0\nval loss NaN\n", "val loss")[-1])


def test_a_number_on_another_line_is_no_score():
    assert values("val loss\n12 batches\n", "val loss") == []


def test_a_redrawn_bar_counts_once_but_equal_lines_count_each():
    assert values("\r1/3 acc=0.5\r2/3 acc=0.5\r3/3 acc=0.7\n", "acc") == [0.5, 0.7]
    assert values("acc=0.5\r\nacc=0.5\r\n", "acc") == [0.5, 0.5]


def test_a_mistyped_label_gets_the_nearest_printed_one():
    assert likely_labels(b"epoch 1 | train_loss: 2.0 | Val_Loss: 1.0\n\xff", "val loss")[0] == "Val_Loss"


def test_the_ending_is_as_a_terminal_shows_it():
    assert ending(b"one\ntwo\r10%\r\x1b[1m100%\x1b[0m\r\nthree\n", lines=2) == "100%\nthree"
