"""Every contender gets the same knobs, and what is printed or built is what was trained."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import steepest
from steepest import Contender, SteepestError, Study, Task
from steepest.contenders.catalog import OPTIMIZERS
from steepest.contenders.resolved import resolve
from steepest.contenders.tuning import KNOBS, Tuning
from steepest.report.code import recommended_code

X = torch.randn(120, 6, generator=torch.Generator().manual_seed(0))
DATA = X, (X[:, 0] > 0).long()


def mlp():
    return nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 2))


class Bare(torch.optim.Optimizer):
    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for param in group["params"]:
                param.sub_(param.grad, alpha=group["lr"])


def shrinkage(optimizer, fixed=None, **options):
    """What a step with a zero gradient multiplies a hidden matrix and a bias by, at a rate of 0.1."""
    entrant, model = (
        resolve(Contender("it", optimizer, fixed={"lr": 0.1} | (fixed or {})), Tuning(**options), mlp),
        mlp(),
    )
    built, before = entrant.recipe.build(model, entrant.usual_settings), copy.deepcopy(model)
    for param in model.parameters():
        param.grad = torch.zeros_like(param)
    built.step()
    return [(now / then).mean().item() for now, then in zip(model[2].parameters(), before[2].parameters(), strict=True)]


THEIRS = [
    torch.optim.SGD,
    torch.optim.Adam,
    torch.optim.AdamW,
    torch.optim.RMSprop,
    Bare,
    lambda params, lr: torch.optim.AdamW(params, lr),
    lambda params, **settings: torch.optim.AdamW(params, **settings),
]


@pytest.mark.parametrize("optimizer", ["sgd", "nesterov", "adagrad", "adam", "adamw", "nadam", "muon", *THEIRS])
def test_decay_is_the_studys_and_is_decoupled(optimizer):
    assert shrinkage(optimizer) == [1, 1]
    assert shrinkage(optimizer, weight_decay=0.5) == pytest.approx([0.95, 1])


@pytest.mark.parametrize(
    ("optimizer", "fixed"),
    [
        ("adamw", {"weight_decay": 0.01}),
        (partial(torch.optim.AdamW, weight_decay=0.01), None),
        (lambda params, lr: torch.optim.AdamW(params, lr, weight_decay=0.01), None),
    ],
)
@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.5}, {"tune": ["weight_decay"]}])
def test_a_contenders_own_decay_stays(optimizer, fixed, options):
    assert shrinkage(optimizer, fixed, **options)[0] == pytest.approx(0.999)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_rule_takes_every_knob_that_it_has(name):
    entrant = resolve(Contender(name, name), Tuning(tune=KNOBS), mlp)
    defaults = entrant.recipe.build(mlp(), entrant.usual_settings).defaults
    assert {"weight_decay", "warmup"} <= entrant.space.keys()
    assert bool(entrant.space.keys() & {"betas", "momentum", "beta1"}) == bool(
        defaults.keys() & {"betas", "momentum", "beta1"}
    )


@pytest.mark.parametrize("size", [{"runs": 16}, {"repeats": 1, "trials": 3, "lr": (0.01, 0.1)}])
def test_the_printed_code_and_build_make_what_was_trained(tmp_path, size):
    task = Task(mlp, DATA, loss=nn.CrossEntropyLoss(), epochs=5, batch_size=16)
    steepest.compare(task, ["nesterov", "adam"], tune=KNOBS, workers=0, progress=False, out=tmp_path, **size)
    results = steepest.load(tmp_path)
    for standing in results.analysis.standings:
        settings, steps = standing.finding.settings, results.study.task.steps
        entrant = resolve(Contender(standing.name, standing.name), Tuning(tune=KNOBS), mlp)
        models = [model := mlp(), copy.deepcopy(model), copy.deepcopy(model)]
        exec(recommended_code(standing.facts, settings, steps), printed := {"model": models[0]})
        trained = entrant.recipe.build(models[2], settings)
        factor = partial(entrant.recipe.rate_factor, settings, steps)
        pairs = [
            (printed["optimizer"], printed["scheduler"]),
            results.build(standing.name, models[1]),
            (trained, torch.optim.lr_scheduler.LambdaLR(trained, factor)),
        ]
        for model, (optimizer, scheduler) in zip(models, pairs, strict=True):
            for _ in range(6):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(DATA[0]), DATA[1]).backward()
                optimizer.step()
                scheduler.step()
        assert torch.equal(models[0][0].weight, models[2][0].weight)
        assert torch.equal(models[1][0].weight, models[2][0].weight)


def test_muon_without_a_hidden_matrix_ties_with_adamw_and_is_said_to_be_it(tmp_path):
    task = Task(lambda: nn.Linear(6, 2), DATA, loss=nn.CrossEntropyLoss(), metric="loss", epochs=3)
    results = steepest.compare(task, ["adamw", "muon"], runs=16, workers=0, progress=False, out=tmp_path)
    adamw, muon = (standing.scores for standing in results.analysis.standings)
    assert muon == pytest.approx(adamw, rel=1e-5)
    assert results.verdict.winner is None
    assert "same optimizer as AdamW: muon" in " ".join(str(results).split())


def test_the_report_lists_the_settings_that_differ():
    study = Study(
        ["adamw", Contender("other", "adamw", fixed={"weight_decay": 0.1, "eps": 1e-6})], higher_is_better=True
    )
    assert "differ: eps (adamw 1e-08; other 1e-06), weight_decay (adamw 0; other 0.1)." in " ".join(
        str(study.results()).split()
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tune": ["lr", "weight_decy"]}, "Did you mean weight_decay"),
        ({"tune": 3}, "must be a list"),
        ({"tune": ["lr"], "trials": 0}, "searches nothing"),
        ({"tune": ["momentum"], "lr": (0.1, 1)}, "tune leaves it out"),
        ({"tune": ["weight_decay"], "weight_decay": 0.1}, "not both"),
        ({"weight_decay": -1}, "at least 0"),
    ],
)
def test_bad_knobs_are_refused(options, message):
    with pytest.raises(SteepestError, match=message):
        Study(["adam"], higher_is_better=True, **options)
