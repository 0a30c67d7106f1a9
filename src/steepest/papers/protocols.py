"""What the two papers ran, and the figures that they printed. docs/papers.md lists the settings that are inferred."""

import csv
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from steepest.errors import SteepestError, unknown
from steepest.tasks.catalog import DATA_SETS, MODELS


@dataclass(frozen=True)
class Column:
    """One model on one data set, trained with each of a paper's optimizers."""

    place: str  # Where the paper reports the column, such as "Table 3".
    data_set: str
    model: str

    @property
    def name(self) -> str:
        """The name of its task in a suite, which is also how a folder is known to be a reproduction."""
        return f"{self.place.lower().replace(' ', '')}-{self.data_set}-{self.model}"

    @property
    def title(self) -> str:
        """The column's name in reports."""
        return f"{self.place}: {MODELS[self.model]} on {DATA_SETS[self.data_set]}"

    @property
    def kind(self) -> str:
        """Either "classification", "reconstruction" or "denoising"."""
        if self.model.endswith("denoising"):
            return "denoising"
        return "reconstruction" if self.model.startswith("cae") else "classification"

    @property
    def measures(self) -> tuple[str, ...]:
        """What is compared. The paper ranks the optimizers by the first."""
        if self.model == "tato":
            return "best accuracy", "accuracy", "loss", "training loss"
        return ("accuracy", "loss") if self.kind == "classification" else ("loss",)


@dataclass(frozen=True)
class Paper:
    """The columns and optimizers of one paper."""

    name: str
    citation: str
    columns: Sequence[Column]
    optimizers: Mapping[str, Mapping[str, Any]]  # Built-in names, with their fixed hyperparameters.


_KERAS_EPSILON = 1e-7
_SOYDANER_ADAM = {"lr": 0.001, "betas": (0.9, 0.999), "eps": _KERAS_EPSILON}
_SOYDANER_DATA = ("mnist", "cifar10", "lfw", "flowers")

SOYDANER = Paper(
    "soydaner2020",
    "Derya Soydaner, A Comparison of Optimization Algorithms for Deep Learning (2020)",
    [
        Column(f"Table {table}", data_set, model)
        for first, models in ((3, ("cnn1", "cnn2", "cnn3")), (7, ("cae1", "cae2", "cae1-denoising", "cae2-denoising")))
        for table, data_set in enumerate(_SOYDANER_DATA, first)
        for model in models
    ],
    {
        "sgd": {"lr": 0.01},
        "momentum": {"lr": 0.01, "momentum": 0.9},
        "nesterov": {"lr": 0.01, "momentum": 0.9},
        "adagrad": {"lr": 0.001, "eps": _KERAS_EPSILON},
        "adadelta": {"lr": 1.0, "rho": 0.95, "eps": _KERAS_EPSILON},  # The paper gives it no learning rate.
        "rmsprop": {"lr": 0.001, "alpha": 0.9, "eps": _KERAS_EPSILON},
        **dict.fromkeys(["adam", "adamax", "nadam", "amsgrad"], _SOYDANER_ADAM),
    },
)
TATO = Paper(
    "tato2018",
    "Ange Tato and Roger Nkambou, Improving Adam Optimizer (2018)",
    [Column("Figure 1", "mnist", "tato")],
    {name: {"lr": 0.002, "betas": (0.9, 0.999), "eps": 1e-8} for name in ("adam", "nadam", "aadam", "aadam-revised")},
)
PAPERS = {paper.name: paper for paper in (SOYDANER, TATO)}


@cache
def published(column: Column, measure: str) -> Mapping[str, float]:
    """Return the printed figure of each optimizer that has one. Accuracies are fractions."""
    rows = csv.DictReader(files("steepest.papers").joinpath("published.csv").read_text("utf-8").splitlines())
    return {row["optimizer"]: float(row[measure]) for row in rows if row["column"] == column.name and row[measure]}


def _labels(column: Column) -> dict[str, list[str]]:
    return {
        "table": [column.place.removeprefix("Table ")] if column.place.startswith("Table") else [],
        "model": [column.model, column.model.removesuffix("-denoising")],
        "kind": [column.kind],
    }


def pick_columns(paper: Paper, wanted: Mapping[str, Sequence[object]]) -> list[Column]:
    """Return the columns that have one of the `wanted` values of "table", "model" and "kind". No values means any."""
    columns = list(paper.columns)
    for what, values in wanted.items():
        known = list(dict.fromkeys(label for column in paper.columns for label in _labels(column)[what]))
        for value in values:
            if str(value) not in known:
                raise unknown(what, str(value), known) if known else SteepestError(f"{paper.name} has no {what}s.")
        if values:
            columns = [column for column in columns if set(map(str, values)) & set(_labels(column)[what])]
    if not columns:
        asked = " and ".join(f"{what} {' or '.join(map(str, values))}" for what, values in wanted.items() if values)
        raise SteepestError(f"No column of {paper.name} has {asked}.")
    return columns
