"""What goes on inside a script, in this process: short runs, several optimizers, the probe, and `steepest run`."""

import copy
import json
import math
import re
import runpy
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from steepest import Contender, optim
from steepest.runners.command import shortening
from steepest.runners.command.inside.advice_hook import AdviceHook
from steepest.runners.command.inside.probe import Probe
from steepest.runners.command.inside.process_monitor import ProcessMonitor
from steepest.runners.command.inside.protocol import JOURNAL, Advice, ChildConfig, Journal, ShortRun, Swap
from steepest.runners.command.inside.schedule import (
    MOST_POINTS,
    CompressedSchedule,
    ScheduleRecorder,
    is_in_fixed_loops,
)
from steepest.runners.command.inside.study_hook import StudyHook
from steepest.runners.command.replacement import make_swap

INPUTS = torch.randn(400, 8, 4, generator=torch.Generator().manual_seed(0))
YOURS = Contender("yours", optim.AdamW)


class Halted(Exception):
    pass


@pytest.fixture(autouse=True)
def _unpatched_afterwards(monkeypatch):
    patched = [(torch.autograd, "backward"), (torch.amp.GradScaler, "step")]
    patched += [
        (getattr(torch.optim.lr_scheduler, name), "step") for name in ("ReduceLROnPlateau", "StepLR", "MultiStepLR")
    ]
    patched += [(nn.Module, name) for name in ("train", "state_dict", "load_state_dict")]
    for owner, name in patched:
        monkeypatch.setattr(owner, name, getattr(owner, name))


@pytest.fixture
def study_run(tmp_path, monkeypatch):
    """Run `script(*optimizers)` as a study's run does, and return the events of its journal by name."""

    def halt(_):
        raise Halted

    monkeypatch.setattr(Journal, "wait", halt)

    def run(script, *optimizers, swap=None, probe_steps=None):
        for name in JOURNAL, "output.txt":
            (tmp_path / name).write_text("")
        config, journal = ChildConfig(0, 0, swap or Swap(), probe_steps, home=str(tmp_path)), Journal(str(tmp_path))
        hook = StudyHook(config, journal, ProcessMonitor(config, journal))
        for optimizer in optimizers:
            hook.register(optimizer)
        try:
            script(*optimizers)
            hook.report()
        except Halted:
            pass
        return {event["event"]: event for event in map(json.loads, (tmp_path / JOURNAL).read_text().splitlines())}

    return run


def network(width=8):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2))


def backward(model, step):
    model.zero_grad()
    (loss := (model(INPUTS[step]) - INPUTS[step + 1, :, :2]).square().mean()).backward()
    return loss


def train(model, steps, *optimizers, first=0):
    """Every learning rate falls in a straight line, and momentum rises in one."""
    for step in range(first, steps):
        backward(model, step)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group.setdefault("peak", group["lr"]) * (1 - step / steps)
                if isinstance(optimizer, torch.optim.SGD):
                    group["momentum"] = 0.5 + 0.4 * step / steps
            optimizer.step()


def assert_same(model, expected, **tolerances):
    torch.testing.assert_close(list(model.parameters()), list(expected.parameters()), **tolerances)


@pytest.mark.parametrize(
    ("own", "contender", "oracle"),
    [
        (partial(torch.optim.SGD, momentum=0.5), YOURS, partial(torch.optim.SGD, momentum=0.5)),
        (partial(torch.optim.AdamW, weight_decay=0), Contender("rmsprop", "rmsprop"), torch.optim.RMSprop),
    ],
)
def test_a_short_run_is_the_script_at_a_fifth_of_its_length(study_run, own, contender, oracle):
    whole, short, expected = network(), network(), network()
    (recorded,) = study_run(partial(train, whole, 50), own(whole.parameters(), 0.01))["progress"]["schedules"]
    swap = replace(make_swap(contender, {"lr": 0.02}, 0.01), short=ShortRun(10, 50, [recorded["schedule"]]))
    events = study_run(partial(train, short, 50), own(short.parameters(), 0.01), swap=swap)
    train(expected, 10, oracle(expected.parameters(), 0.02))
    assert events["shortened"]["steps"] == 10
    assert_same(short, expected)


def test_a_long_schedule_is_kept_in_few_points_and_loses_little():
    def rate(step):
        return min(step / 400, 0.5 + 0.5 * math.cos(math.pi * step / 20_001))

    recorder = ScheduleRecorder(optimizer := torch.optim.SGD(network().parameters()))
    for step in range(20_001):
        optimizer.param_groups[0]["lr"] = rate(step)
        recorder.record(step)
    schedule = recorder.summary()["schedule"]
    assert len(schedule["steps"]) <= MOST_POINTS
    assert schedule["groups"][0].keys() == {"lr"}
    for step in 0, 111, 7777, 20_000:
        played = CompressedSchedule(optimizer, optimizer.step, schedule, lambda step=step: step)
        assert played.values(0, {})["lr"] == pytest.approx(rate(step), abs=1e-5)


FALLING = [9, 8, 7, 6, 5, 4, 3, 2, 1, 0]


@pytest.mark.parametrize(
    ("losses", "rates", "reason"),
    [
        (FALLING, [1] * 10, ""),
        (FALLING, [1] * 5 + [0.1] * 5, ""),
        ([9, 8, 7, 6, 5, 4, 3, 4, 5, 6], [1 - epoch / 10 for epoch in range(10)], ""),  # It overfits to its end.
        ([9, 8, 7, 6, 5, 4, 3, 4, 5, 6], [1] * 10, "stop early"),
        ([9, 8, 7, 8, 5, 4, 5, 3, 2, 1], [1] * 4 + [0.5] * 3 + [0.25] * 3, "react to its scores"),
        ([9, 8], [1, 1], "no score between 10% and 35%"),
    ],
)
def test_what_rules_out_short_runs(study_run, losses, rates, reason):
    def script(optimizer):
        for rate in rates:
            optimizer.param_groups[0]["lr"] = rate
            for _ in range(3):
                optimizer.step()
            if optimizer.param_groups[0]["lr"] < 0:
                break

    progress = study_run(script, torch.optim.SGD(network().parameters()))["progress"]
    scores = {3 * epoch: -loss for epoch, loss in enumerate(losses, 1)}
    found = shortening.why_whole(progress, list(scores), scores)
    assert reason in found if reason else not found


def test_a_script_that_stops_on_a_good_score_shows_by_its_words_or_its_schedule(study_run):
    def script(steps, optimizer):
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = 1 - step / 50
            optimizer.step()
            if optimizer.param_groups[0]["lr"] < 0:
                return

    def why_whole(steps, ending=""):
        progress = study_run(partial(script, steps), torch.optim.SGD(network().parameters()))["progress"]
        return shortening.why_whole(progress, [steps // 5, steps], {steps // 5: 0, steps: 1}, ending)

    assert not why_whole(50)
    assert "says that it stops early" in why_whole(45, "Early stopping at step 45")
    assert "fallen only to 62%" in why_whole(20)


@pytest.mark.parametrize(("is_reactive", "reason"), [(False, ""), (True, "react to its scores")])
def test_planned_drops_on_a_plateau_and_overfitting_in_fixed_loops_allow_short_runs(study_run, is_reactive, reason):
    def script(optimizer):
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2 if is_reactive else 6, gamma=0.5)
        for epoch, loss in enumerate(losses):
            for _ in range(1):
                optimizer.step()
                if optimizer.defaults["nesterov"]:  # This would end only an epoch.
                    break
            if not is_reactive or loss > min(losses[: epoch + 1]):
                scheduler.step()

    losses = [9, 8, 7, 6, 7, 8, 9, 9, 9, 9]
    progress = study_run(script, torch.optim.SGD(network().parameters()))["progress"]
    scores = {step: -loss for step, loss in enumerate(losses, 1)}
    found = shortening.why_whole(progress, list(scores), scores)
    assert reason in found if reason else not found


@pytest.mark.parametrize(
    ("loop", "is_fixed"),
    [
        ("for epoch in [0]:\n step()", True),
        ("for epoch in [0]:\n for batch in [0]:\n  step()\n  if stop: break", True),
        ("for epoch in [0]:\n step()\n for batch in [0]:\n  if stop: break", True),
        ("for epoch in [0]:\n for batch in [0]:\n  step()\n if stop: break", False),
        ("for epoch in [0]:\n step()\n if stop: raise StopIteration", False),
        ("for epoch in [0]:\n step()\n if stop: sys.exit()", False),
        ("while not found:\n step()", False),
        ("step()", False),
    ],
)
def test_only_for_loops_with_no_way_out_have_a_fixed_length(loop, is_fixed, tmp_path):
    (file := tmp_path / "train.py").write_text(loop)
    found = []
    runpy.run_path(str(file), {"step": lambda: found.append(is_in_fixed_loops()), "stop": False, "found": found})
    assert found == [is_fixed]


def test_a_smooth_schedule_with_many_scores_does_not_seem_to_react(study_run):
    def script(optimizer):
        for step in range(600):
            optimizer.param_groups[0]["lr"] = min(1, 2 - step / 300)
            optimizer.step()

    progress = study_run(script, torch.optim.SGD(network().parameters()))["progress"]
    scores = {step: min(step, 200) + (step > 500) for step in range(4, 601, 4)}  # It stalls as its decay begins.
    assert not shortening.why_whole(progress, list(scores), scores)


def test_a_plateau_scheduler_rules_out_short_runs_even_if_it_never_acts(study_run):
    def script(optimizer):
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        for loss in FALLING:
            optimizer.step()
            scheduler.step(loss)

    progress = study_run(script, torch.optim.SGD(network().parameters()))["progress"]
    assert "ReduceLROnPlateau" in shortening.why_whole(progress, [2, 10], {2: 0, 10: 1})


def test_a_short_run_ends_at_the_score_nearest_a_fifth():
    assert shortening.short_steps(1000, [0, 125, 250, 375, 1000]) == 250
    assert shortening.short_steps(1000, [0, 90, 360, 1000]) is None


def test_steps_that_a_grad_scaler_skips_are_counted(study_run):
    def script(optimizer):
        scaler = torch.amp.GradScaler("cpu")
        for step in range(5):
            optimizer.zero_grad()
            scaler.scale(model(INPUTS[0]).mean() * (torch.inf if step in (0, 3) else 1)).backward()
            scaler.step(optimizer)
            scaler.update()

    model = network()
    assert study_run(script, torch.optim.Adam(model.parameters()))["progress"]["steps"] == 5


def split(model, adam, muon, factors=(1, 1)):
    """The first layer has 175 times the learning rate of the last, as modded-nanogpt's embedding has."""
    rest = [model[2].bias, *model[4].parameters()]
    groups = [{"params": model[0].parameters(), "lr": 0.035 * factors[0]}, {"params": rest, "lr": 2e-4 * factors[0]}]
    return adam(groups, weight_decay=0), muon([model[2].weight], lr=0.01 * factors[1], weight_decay=0)


@pytest.mark.parametrize(
    ("swap", "oracles", "factors"),
    [
        (make_swap(YOURS, {"lr": 0.07}, 0.035), (torch.optim.Adam, torch.optim.Muon), (2, 2)),
        (make_swap(Contender("a", "adamax"), {"lr": 0.07}, 0.035, (1, 0.25)), [torch.optim.Adamax] * 2, (2, 0.5)),
    ],
)
def test_optimizers_that_step_together_are_one(study_run, swap, oracles, factors):
    model, expected = network(), network()
    events = study_run(partial(train, model, 6), *split(model, torch.optim.Adam, torch.optim.Muon), swap=swap)
    train(expected, 6, *split(expected, *oracles, factors))
    assert events["progress"]["steps"] == 6
    assert_same(model, expected)


@pytest.mark.parametrize("has_closures", [False, True])
def test_optimizers_that_take_turns_are_refused(study_run, has_closures):
    def script(*optimizers):
        for optimizer in optimizers:
            if has_closures:
                optimizer.step(partial(backward, model, 0))
            else:
                backward(model, 0)
                optimizer.step()

    model = network()
    assert "take turns" in study_run(script, *split(model, torch.optim.Adam, torch.optim.Adam))["refusal"]["reason"]


def probe_of(model, optimizer):
    backward(model, 0)
    return Probe(optimizer, optimizer.param_groups[0]["lr"])


def settled_update(model, optimizer):
    """The length of the hidden matrix's updates, once the loss has stopped falling."""
    sizes = []
    for step in range(150):
        before = model[2].weight.detach().clone()
        backward(model, step)
        optimizer.step()
        sizes.append(float((model[2].weight.detach() - before).norm()))
    return sum(sizes[-50:]) / 50


@pytest.mark.parametrize(("name", "settings"), [("lion", {}), ("muon", {"adjust_lr_fn": "match_rms_adamw"})])
def test_a_contenders_first_rate_gives_updates_of_the_scripts_size_in_real_training(name, settings):
    """Going by the first step, Lion would start at Adam's learning rate, and Muon at five times that."""
    model, rival, contender = network(32), network(32), Contender(name, name)
    own = torch.optim.Adam(model.parameters(), 2e-3)
    found = probe_of(model, own).try_out(make_swap(contender, settings | {"lr": 1e-4}, 1.0))
    rate = 1e-4 * found["multiplier"] * 2e-3
    theirs = contender.factory(rival.parameters(), lr=rate, weight_decay=0, **settings)
    assert 0.6 < settled_update(rival, theirs) / settled_update(model, own) < 1.6


@pytest.mark.parametrize("own", [partial(torch.optim.AdamW, fused=True), torch.optim.Adagrad, optim.Kron, optim.SOAP])
def test_a_probe_agrees_with_an_ordinary_script_and_leaves_no_trace(study_run, own):
    model, expected = network(), network()
    swaps = {"yours": Swap(), "adam": make_swap(Contender("adam", "adam"), {"lr": 1e-3}, 1.0)}
    events = study_run(partial(train, model, 50), own(model.parameters(), 0.01), probe_steps=swaps)
    assert "refusal" not in events
    assert [found["ignores_rate"] for found in events["probe"]["found"].values()] == [False, False]
    oracle = own(expected.parameters(), 0.01)
    for step in range(4 if own is optim.SOAP else 3):  # SOAP's first step moves nothing.
        backward(expected, step)
        oracle.param_groups[0]["lr"] = 0.01 * (1 - step / 50)
        oracle.step()
    assert_same(model, expected, rtol=0, atol=0)


def test_a_large_model_is_measured_on_one_tensor_of_each_shape(monkeypatch):
    def multiplier():
        model = nn.Sequential(network(), nn.Linear(2, 4), network(), nn.Linear(2, 4), network())
        probe = probe_of(model, torch.optim.Adam(model.named_parameters()))
        found = probe.try_out(make_swap(Contender("lion", "lion"), {"lr": 1e-4}, 1.0))
        assert probe.check_step()
        return found["multiplier"], len(probe.own_sizes)

    whole, tensors = multiplier()
    monkeypatch.setattr("steepest.runners.command.inside.probe.SAMPLE_FROM", 10)
    assert (tensors, multiplier()) == (22, (pytest.approx(whole, rel=0.2), 7))


@pytest.mark.parametrize("stage", [2, 3])
def test_an_optimizer_that_is_stepped_one_group_at_a_time_is_refused(study_run, stage):
    """DeepSpeed's ZeRO shows the optimizer one group in each call at stage 2, and empties the others at stage 3."""

    def script(optimizer):
        groups = optimizer.param_groups
        for _ in range(5):
            for group, flat in zip(groups, flats, strict=True):
                flat.grad = torch.randn(4)
                for other, own in zip(groups, flats, strict=True):
                    other["params"] = [own] if stage == 2 or other is group else []
                optimizer.param_groups = [group] if stage == 2 else groups
                optimizer.step()
                optimizer.param_groups, flat.grad = groups, None

    torch.manual_seed(0)
    flats = [torch.ones(4, requires_grad=True) for _ in range(3)]
    events = study_run(script, torch.optim.AdamW([{"params": [flat]} for flat in flats]), probe_steps={})
    assert "did not follow it" in events["refusal"]["reason"]


def test_a_matrix_optimizer_is_refused_flattened_weights():
    flat = nn.utils.parameters_to_vector((model := network()).parameters()).detach().requires_grad_()
    flat.grad = torch.ones_like(flat)
    probe = probe_of(model, torch.optim.AdamW([flat]))
    assert "flattened" in probe.try_out(make_swap(Contender("muon", "muon"), {"lr": 1e-3}, 1.0))["unfit"]
    assert "unfit" not in probe.try_out(make_swap(Contender("lion", "lion"), {"lr": 1e-3}, 1.0))


def advised(name, model, own):
    advice = Advice(name, make_swap(Contender(name, name), {"lr": 1e-3}, 1.0), matches_update_size=True)
    AdviceHook(advice, SimpleNamespace(relabel=repr), sys.exit).register(optimizer := own(model.parameters()))
    return optimizer


@pytest.mark.parametrize(("name", "tolerance"), [("muon", 0), ("schedulefree", 7e-4)])
def test_steepest_run_resumes_from_the_scripts_own_checkpoint(name, tolerance, capsys):
    """A schedule-free optimizer's first gradient after resuming is that of its averaged weights."""
    own = partial(torch.optim.SGD, lr=0.1, momentum=0.5, weight_decay=0.01)
    optimizer = advised(name, model := network(), own)
    train(model, 4, optimizer)
    weights, state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    train(model, 9, optimizer, first=4)
    for _ in range(2):  # The second checkpoint is saved before any step.
        (resumed := network()).load_state_dict(weights)
        (optimizer := advised(name, resumed, own)).load_state_dict(state)
        state = optimizer.state_dict()
    train(resumed, 9, optimizer, first=4)
    assert_same(resumed, model, rtol=0, atol=tolerance)
    first, second = (line.partition("lr=")[2] for line in capsys.readouterr().err.splitlines())
    assert first.replace("That gives updates of the same size.", "That is the checkpoint's.") == second
    with pytest.raises(SystemExit, match=f"trained with {name}, not lion"):
        advised("lion", network(), own).load_state_dict(state)


@pytest.mark.parametrize(("contender", "scales"), [(YOURS, ()), (Contender("adamax", "adamax"), (1, 0.25))])
def test_steepest_run_names_each_optimizers_true_rate_in_a_command_with_other_rates(contender, scales, capsys):
    """The study's script had 0.035 and 0.01, and this command halves both."""
    advice = Advice(contender.name, make_swap(contender, {"lr": 0.105}, 0.035, scales), built_rate=0.035)
    hook, model, expected = AdviceHook(advice, SimpleNamespace(relabel=repr), sys.exit), network(), network()
    for optimizer in (optimizers := split(model, torch.optim.Adam, torch.optim.Adam, (0.5, 0.5))):
        hook.register(optimizer)
    train(model, 6, *optimizers)
    named = [[float(word) for word in re.findall(r"0\.\d+", line)] for line in capsys.readouterr().err.splitlines()]
    assert named == [[0.0525, 0.0175], [0.00375 if scales else 0.015, 0.005]]
    oracles = [torch.optim.Adamax if scales else torch.optim.Adam] * 2
    train(expected, 6, *split(expected, *oracles, (named[0][0] / 0.035, named[1][0] / 0.01)))
    assert_same(model, expected)


def test_steepest_run_trains_at_the_rate_that_it_names(capsys):
    model, expected = network(), network()
    train(model, 6, advised("rmsprop", model, partial(torch.optim.Adam, lr=0.01)))
    rate = float(capsys.readouterr().err.partition("lr=")[2].split()[0])
    train(expected, 6, torch.optim.RMSprop(expected.parameters(), rate))
    assert_same(model, expected)
