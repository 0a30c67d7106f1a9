"""The splits that a study makes."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from steepest import SteepestError
from steepest.tasks.holdout import plan_holdout

BOTH = "test", "val"


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.integers(5, 200),
    st.integers(1, 40),
    st.integers(1, 300),
    st.none() | st.integers(3, 30),
    st.booleans(),
    st.integers(0, 99),
)
def test_each_row_is_in_one_split_with_its_group_and_its_duplicates(rows, classes, kinds, groups, ordered, seed):
    random = np.random.default_rng(seed)
    kinds = random.integers(kinds, size=rows) if groups is None else np.arange(rows)
    groups = None if groups is None else random.permutation(np.arange(rows) % groups)
    parts = plan_holdout(BOTH, kinds, kinds % classes, groups, ordered).rows(seed)
    assert sorted(torch.cat(list(parts.values())).tolist()) == list(range(rows))
    assert all(map(len, parts.values()))
    together = groups if groups is not None else kinds if len(set(kinds)) >= 10 and not ordered else np.arange(rows)
    assert sum(len(set(together[part.numpy()])) for part in parts.values()) == len(set(together))


@pytest.mark.parametrize("seed", range(20))
def test_classes_keep_their_shares_and_a_rare_one_is_everywhere(seed):
    classes = np.repeat([0, 1, 2], [200, 97, 3])
    parts = plan_holdout(BOTH, np.arange(300), classes, None, False).rows(seed)
    for split in BOTH:
        assert np.bincount(classes[parts[split]]).tolist() == [40, 19, 1]


def test_a_duplicate_does_not_join_groups_of_which_none_is_spare():
    groups, kinds = np.repeat([0, 1, 2], [30, 2, 2]), np.array([*range(33), 30])
    parts = plan_holdout(BOTH, kinds, None, groups, False).rows(0)
    assert sorted(groups[part].tolist() for part in parts.values()) == [[0] * 30, [1, 1], [2, 2]]


@pytest.mark.parametrize("seed", range(10))
def test_the_largest_group_is_left_to_train_on(seed):
    groups = np.repeat(np.arange(6), [500, 300, 100, 50, 30, 20])
    assert 0 in groups[plan_holdout(BOTH, np.arange(1000), None, groups, False).rows(seed)["train"]]


@pytest.fixture
def held_out(study, small_task):
    """The first column of the test and validation rows, in a repeat of a real study."""

    def of(train, **options):
        def rows(_, batches):
            return {"test": torch.cat([batch[0][:, 0] for batch in batches]).numpy().tobytes()}

        task = small_task(model=lambda: nn.Linear(2, 3), train=train, artifacts=rows, steps=1, **options)
        runs = study(task, ["sgd"], trials=1, lr=(1e-9, 1e-9), repeats=2).study.runs
        return [np.frombuffer(run.outcome.artifacts["test"], np.float32).astype(int) for run in runs]

    return of


ROWS = torch.arange(100.0)
INPUTS, LABELS, PATIENTS = torch.stack([ROWS, ROWS.sin()], 1), torch.arange(100) % 3, np.arange(100) // 10
FRAME = pd.DataFrame({"row": ROWS.numpy(), "patient": [f"p{n}" for n in PATIENTS], "x": ROWS.sin().numpy()})


@pytest.mark.parametrize(
    ("train", "group_by"),
    [
        ((INPUTS, LABELS), PATIENTS),
        ((INPUTS, LABELS), FRAME["patient"]),
        ((FRAME, LABELS), "patient"),
        ((FRAME.set_index("patient"), LABELS), "patient"),
        (list(zip(INPUTS, LABELS, strict=True)), lambda example: example[0][0] // 10),
    ],
)
def test_a_patients_rows_stay_together(held_out, train, group_by):
    first, second = held_out(train, group_by=group_by)
    assert [np.unique(each // 10, return_counts=True)[1].tolist() for each in (first, second)] == [[10, 10]] * 2
    assert set(first) != set(second)


def test_the_end_of_a_series_is_held_out(held_out):
    assert [each.tolist() for each in held_out((INPUTS, LABELS), ordered=True)] == [list(range(80, 100))] * 2
    assert plan_holdout(BOTH, np.arange(100), None, None, True).rows(0)["val"].tolist() == list(range(60, 80))


@pytest.mark.parametrize("form", [lambda x, y: (x, y), lambda x, y: list(zip(x, y, strict=True))])
@pytest.mark.parametrize("version", [None, 1])
def test_oversampled_rows_stay_on_one_side(held_out, form, version):
    for rows in held_out(form(INPUTS.repeat(3, 1), LABELS.repeat(3)), version=version):
        assert np.unique(rows, return_counts=True)[1].tolist() == [3] * 20


def test_a_column_cut_from_a_table_by_columns(held_out):
    targets = torch.from_numpy(np.asfortranarray(INPUTS.numpy())[:, :1])
    options = {"loss": lambda outputs, targets: (outputs - targets).square().mean()}
    assert len(held_out((INPUTS, targets), **options)[0]) == 20


def test_frames_are_matched_by_column_name(held_out):
    frame = FRAME.drop(columns="patient")
    assert held_out((frame, LABELS), test=(frame[["x", "row"]][:7], LABELS[:7]))[0].tolist() == list(range(7))
    with pytest.raises(SteepestError, match=r"differ in these columns: \['x', 'y'\]"):
        held_out((frame, LABELS), test=(frame.rename(columns={"x": "y"}), LABELS))


@pytest.mark.parametrize(
    ("group_by", "message"),
    [(PATIENTS[1:], "99 values"), (PATIENTS // 5, "too few"), ("ward", "does not have"), ([None] * 100, "no value")],
)
def test_groups_that_cannot_be_used(held_out, group_by, message):
    with pytest.raises(SteepestError, match=message):
        held_out((INPUTS, LABELS), group_by=group_by)


def test_an_undefined_metric_is_no_divergence(study, small_task):
    task = small_task(metric=lambda outputs, _: math.nan, higher_is_better=True)
    assert [run.outcome.status for run in study(task, ["sgd"], trials=0).study.runs] == ["undefined"]
