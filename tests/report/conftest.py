"""Made-up studies whose truth is known."""

import json
from functools import cache
from math import log10
from pathlib import Path

import numpy as np
import pytest

from steepest.records import ContenderFacts, Curves, Dimension, Outcome, Planned, Run, StudyRecord, TaskFacts
from steepest.results import Results
from steepest.seeds import derive
from steepest.study.designs.adaptive import Adaptive
from steepest.study.designs.base import Search

STEPS = [20, 40, 60, 80, 100]


def outcome(error, metric, scale, noise, tuned=True, pilot=False):
    """A run whose error rate falls to `error`, scored as an accuracy or as a loss of any scale."""

    def score(value):
        return 1 - min(value, 0.9) if metric == "accuracy" else value * scale

    path = [error + 0.3 * (1 - step / 100) ** 3 for step in STEPS]
    losses = [3 * value for value in path]
    curves = Curves(STEPS, losses, STEPS, [score(value) for value in path], losses)
    test = None if pilot else score(error + noise)
    return Outcome("ok", score(error) if tuned else None, test, None if pilot else 3 * error, 0.05, curves)


def simulate(errors=None, repeats=5, trials=4, metric="accuracy", scale=1.0, noise=0.002, best_lr=0.01, seed=0, **rest):
    """Each optimizer reaches its entry in `errors` at `best_lr`, does worse away from it, and diverges above 1."""
    errors = errors or {"adam": 0.06, "momentum": 0.08, "sgd": 0.11}
    random = np.random.default_rng(seed)
    examples = {"train": 3000, "test": 1000} | ({"val": 1000} if trials else {})
    split = "val" if trials else "test"
    task = TaskFacts("digits", metric, metric == "accuracy", 100, 4, 128, 25450, examples, ["test"], split)
    environment = {"steepest": "0.1.0", "torch": "2.13.0", "python": "3.11.7", "device": "cpu"}
    study = StudyRecord(task, [], repeats, trials, seed, rest.pop("baseline", None), environment, **rest)
    shared = random.normal(0, 2 * noise, repeats)
    study.untrained = [outcome(0.9, metric, scale, 0, bool(trials)) for _ in range(repeats)]

    def run(name, repeat, trial, lr):
        error = errors[name] + 0.02 * log10(lr / best_lr) ** 2 + random.normal(0, noise)
        error += shared[repeat] if repeat >= 0 else 0
        ended = outcome(error, metric, scale, random.normal(0, noise), bool(trials), repeat < 0)
        return Run(name, repeat, trial, {"lr": lr}, Outcome("diverged") if lr > 1 else ended)

    for index, name in enumerate(errors):
        space = {"lr": Dimension("loguniform(0.001, 0.1)", 0.001, 0.1, log=True)} if trials else {}
        facts = ContenderFacts(name, "steepest.optim.Adam", "model.parameters()", "cosine", trials or 1, space)
        facts.step_seconds, facts.state_bytes = 2e-5 * (1 + index % 4), 101800 * (index % 3)
        study.contenders.append(facts)
        study.pilot += [run(name, -1, trial, 10.0 ** (trial - 6)) for trial in range(8 if trials else 0)]
    for repeat in range(repeats):
        rates = (10 ** (-3 + 2 * (random.permutation(trials) + random.random(trials)) / (trials or 1))).tolist()
        study.runs += [run(name, repeat, *trial) for name in errors for trial in enumerate(rates or [0.01])]
    return study


@pytest.fixture(scope="session")
def make_study():
    return simulate


@pytest.fixture(scope="session")
def make_adaptive():
    return adaptive


@pytest.fixture
def results_of(tmp_path):
    return lambda study, folder="study": Results(study, Path(tmp_path, folder), lambda *arguments: arguments)


HOSTILE_NAMES = [
    '<script>document.title="ran"</script><img src=x onerror="document.title=\'ran\'">',
    '=HYPERLINK("file.txt")',
    r"a_b & 100% $x^2$ \input{secret} #1 ~ {",
    "a|b *c* [link](page.html) `d`\nline",
    "\x1b[2J[bold red]\x00\u202e",
    "__proto__",
    "'); datum.x(\" ]]>",
    "../../up",
    "优化器 é 🚀",
    "long " * 60,
]


def runs_of(study, name):
    return [run for run in study.pilot + study.runs if run.optimizer == name]


def cut_short(repeats):
    study = simulate(repeats=repeats, sequential=True)
    study.planned_repeats = 10
    return study


def mid_pilot(runs):
    study = cut_short(0)
    study.pilot = study.pilot[:runs]
    for facts in study.contenders:
        facts.space, facts.step_seconds, facts.state_bytes = {}, None, None
    return study


def ending(outcome, names, untrained=None):
    study = simulate(baseline="adam")
    for name in names:
        for run in runs_of(study, name):
            run.outcome = outcome
    study.untrained = [untrained or start for start in study.untrained]
    return study


def refusing():
    study = simulate()
    study.pilot[7].outcome = FAILED
    return study


def identical():
    study = simulate(metric="loss")
    for run in study.pilot + study.runs:
        run.outcome = outcome(0.0, "loss", 0.0, 0.0)
    return study


def unusual_settings():
    study = simulate(best_lr=0.3)
    adam, momentum, _ = study.contenders
    adam.space["betas"] = Dimension("[(0.9, 0.99), (0.8, 0.9)]", choices=[[0.9, 0.99], [0.8, 0.9]])
    adam.has_modes = True
    momentum.space, momentum.schedule = {"status": Dimension("['a', None]", choices=["a", None])}, "warmup"
    study.pilot = [run for run in study.pilot if run.optimizer != "momentum"]
    for run in study.runs:
        if run.optimizer == "adam":
            run.hyperparameters["betas"] = adam.space["betas"].choices[run.trial % 2]
        elif run.optimizer == "momentum":
            run.hyperparameters = {"status": ["a", None][run.trial % 2]}
    return study


def thirty():
    study = simulate({f"optimizer-{index}": 0.06 + index**2 / 15000 for index in range(30)}, repeats=10, trials=3)
    for run in runs_of(study, "optimizer-7")[8:11]:
        run.outcome = Outcome("diverged")
    return study


def hostile():
    study = simulate({name: 0.06 + index / 500 for index, name in enumerate(HOSTILE_NAMES)}, metric=HOSTILE_NAMES[0])
    study.task.name = study.baseline = study.environment["device"] = HOSTILE_NAMES[0]
    study.task.notes, study.contenders[0].factory = HOSTILE_NAMES[:5], HOSTILE_NAMES[0]
    runs_of(study, HOSTILE_NAMES[5])[-1].outcome = Outcome("failed", error="\n".join(HOSTILE_NAMES))
    for run in study.runs:
        run.hyperparameters["=name"] = "@value"
    return study


def adaptive(errors=None, told=None, ending=None, runs=None, baseline=None, short=0.2, noise=0.002, seed=0, first=None):
    """A study of made-up runs in the default design, stopped after `told` of them."""
    errors, random = errors or {"adam": 0.06, "nadam": 0.068, "sgd": 0.2}, np.random.default_rng(seed)
    study = simulate(errors, repeats=0, trials=0, baseline=baseline)
    study.task.examples, study.task.curve_split = {"train": 30_000, "val": 10_000, "test": 10_000}, "val"
    design = Adaptive(
        [Search(name, {}, {}, 0.003) for name in errors],
        runs or 10 * len(errors),
        higher_is_better=True,
        seed=seed,
        baseline=baseline,
        short_length=short,
        first_run=first and Planned(first, {"lr": 0.003}, derive(seed, "repeat", 0), "tune", 0, 0),
    )
    history = []
    while len(history) != told and (planned := design.next_round(history)):
        for run in planned[: None if told is None else told - len(history)]:
            error = errors[run.name] + 0.02 * log10(run.settings["lr"] / 0.01) ** 2 + 0.05 * (1 - run.length)
            error += random.normal(0, noise)
            ended = ending or outcome(error, "accuracy", 1, random.normal(0, noise), pilot=run.stage == "tune")
            history.append((run, ended))
            study.runs.append(Run(run.name, run.repeat, run.trial, run.settings, ended, run.stage, run.length))
    return design.describe(study, history)


def script():
    study = adaptive({"yours": 0.1, "muon": 0.06}, baseline="yours", first="yours")
    own = {"factory": "AdamW", "place": "train.py, line 7", "rate": 0.003, "decay": 0.1, "decay_form": "decoupled"}
    for facts in study.contenders:
        facts.script = own | {"momenta": {}, "builder": "", "is_own": facts.name == "yours"}
        facts.parameters, facts.schedule = "groups", "own"
    study.runs.append(Run("muon", 0, 99, {"lr": 1.0}, Outcome("failed", error=SCRIPT_ERROR), "tune"))
    return study


SCRIPT_ERROR = "The script exited with status 1. Its output ends:\n\nNamespace(token='hf_MADEUP123')"
FAILED = Outcome("failed", error="Traceback (most recent call last):\n  File \"mine.py\", line 3\nKeyError: 'beta'")
DIVERGED = Outcome("diverged")
EVERYONE = ["adam", "momentum", "sgd"]

# Each state that a study can be in, and what its report must say.
STATES = {
    "winner": (lambda: simulate(baseline="momentum"), "Use adam: it is the winner"),
    "tie": (lambda: simulate({"adam": 0.06, "nadam": 0.057, "sgd": 0.1}), "more repeats would name a winner"),
    "empty": (lambda: mid_pilot(0), "no optimizer has a score"),
    "pilot": (lambda: mid_pilot(11), "The study has made 11 runs"),
    "one-repeat": (lambda: cut_short(1), "needs 3 repeats of each optimizer, and this study has only 1"),
    "two-repeats": (lambda: cut_short(2), "2 of 10 repeats"),
    "cut-short": (lambda: cut_short(3), "sequential test"),
    "untuned": (lambda: simulate(trials=0), "no tuning"),
    "alone": (lambda: simulate({"adam": 0.06}, trials=1), "nothing to compare"),
    "baseline-failed": (lambda: ending(FAILED, ["adam"]), "KeyError: 'beta'"),
    "pilot-failed": (refusing, "Some runs of adam failed"),
    "all-failed": (lambda: ending(FAILED, EVERYONE), "no optimizer could be scored"),
    "one-diverged": (lambda: ending(DIVERGED, ["sgd"]), "sgd diverged in 5 of 5 repeats"),
    "all-diverged": (lambda: ending(DIVERGED, EVERYONE), "every run diverged"),
    "all-unscored": (lambda: ending(DIVERGED, EVERYONE, DIVERGED), "untrained model has no score"),
    "identical": (identical, "no other beats adam by more than 0.00"),
    "tiny-loss": (lambda: simulate(metric="loss", scale=1e-200, baseline="sgd"), "Use adam: it is the winner"),
    "huge-loss": (lambda: simulate(metric="loss", scale=1e200, baseline="sgd"), "Use adam: it is the winner"),
    "negative-loss": (lambda: simulate(metric="loss", scale=-1e3), "Use sgd"),
    "unusual-settings": (unusual_settings, "More settings were tuned for adam (lr, betas)"),
    "straggler": (lambda: simulate(dict.fromkeys("abcdefgh", 0.06) | {"slow": 0.8}), "slow"),
    "thirty": (thirty, "optimizer-7 diverged in 1 of 10 repeats"),
    "adaptive-winner": (lambda: adaptive(baseline="nadam"), "Use adam: it is the winner"),
    "adaptive-tie": (lambda: adaptive({"adam": 0.06, "lion": 0.06, "sgd": 0.2}), "The shortlist still has"),
    "adaptive-tuning": (lambda: adaptive(told=7), "The study has made 7 runs"),
    "adaptive-diverged": (lambda: adaptive(ending=DIVERGED), "every run diverged"),
    "script": (script, "steepest run"),
    "hostile": (hostile, "Not judged: __proto__"),
}


# Drawing is slow. The other states give the charts nothing new, and get blank ones.
DRAWN = {"winner", "pilot", "untuned", "all-diverged", "identical", "tiny-loss", "huge-loss", "negative-loss"}
DRAWN |= {"unusual-settings", "straggler", "thirty", "adaptive-winner", "hostile"}


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The saved results of a state, by its name."""

    @cache
    def save(state):
        results = Results(STATES[state][0](), tmp_path_factory.mktemp(state), None)
        with pytest.MonkeyPatch.context() as patch:
            if state not in DRAWN:
                draw_blanks(patch)
            results.save()
        return results

    return save


def draw_blanks(patch):
    def blank(spec):
        json.dumps(spec, allow_nan=False)
        return '<svg width="1"></svg>'

    patch.setattr("steepest.report.blocks.draw", blank)


@pytest.fixture
def blank_charts(monkeypatch):
    draw_blanks(monkeypatch)


@pytest.fixture(params=STATES)
def state(request, saved):
    return saved(request.param), STATES[request.param][1]


@pytest.fixture
def hostile_names():
    return HOSTILE_NAMES
