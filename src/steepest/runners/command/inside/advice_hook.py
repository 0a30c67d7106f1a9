"""Takes the script's steps under `steepest run`, where it trains for real."""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

from torch.optim import Optimizer

from steepest.runners.command.inside.probe import Probe, two_digits
from steepest.runners.command.inside.protocol import Advice
from steepest.runners.command.inside.step_hook import ScriptOptimizer, StepHook, has_trained
from steepest.runners.command.inside.step_log import process_rank
from steepest.runners.command.inside.steps import CHECKPOINT_KEY, ContenderStep, settings_of, without_state
from steepest.runners.command.inside.trackers import RunLabel, Trackers

_WRITER_KEY = "steepest_run"  # Under this key, a checkpoint says which optimizer wrote it, at what learning rate.


class AdviceHook(StepHook):
    """Applies the advice. A checkpoint that is loaded before the first step is kept until the contender exists."""

    def __init__(self, advice: Advice, trackers: Trackers, refuse: Callable[[str], NoReturn]) -> None:
        super().__init__(refuse)
        self.advice, self.swap, self.trackers = advice, advice.swap, trackers
        self.loaded: dict[Optimizer, dict[str, Any]] = {}

    def prepare(self, member: ScriptOptimizer) -> None:
        if self.swap.factory is None:
            self.start(member, self.swap)
            self._announce(member, self.swap.own_rate, settings_of(self.swap), "")
        else:
            member.probe = Probe(member.optimizer, member.rate)

    def before_load(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any] | None:
        if CHECKPOINT_KEY not in saved:
            return None
        writer = saved.get(_WRITER_KEY, {}).get("name", self.advice.name)
        if writer != self.advice.name or self.swap.factory is None:
            self.refuse(f"The checkpoint that the script loads was trained with {writer}, not {self.advice.name}.")
        if any(member.optimizer is optimizer and member.step for member in self.members):
            return None
        if optimizer not in self.loaded:
            optimizer.register_state_dict_post_hook(self._save_loaded)
        self.loaded[optimizer] = saved
        return without_state(saved)

    def _save_loaded(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        """A script may save again before it has taken a step, as nanoGPT does."""
        return saved | self.loaded.get(optimizer, {}) | {"param_groups": saved["param_groups"]}

    def on_first_gradients(self, member: ScriptOptimizer, probe: Probe) -> None:
        optimizer, name, settings = member.optimizer, self.advice.name, settings_of(self.swap)
        loaded, had_state = self.loaded.pop(optimizer, {}), has_trained(optimizer.state.values())
        lr, own_rate, remark = settings.get("lr"), self.swap.own_rate, ""

        # With no study, the learning rate is the one of the run that is resumed, or else it is measured.
        if self.advice.matches_update_size and (writer := loaded.get(_WRITER_KEY)):
            lr, own_rate, remark = writer["lr"], writer["own_rate"], " That is the checkpoint's."
        elif self.advice.matches_update_size:
            found, own_rate, remark = probe.try_out(self.swap), probe.rate, " That is its usual one."
            if "unfit" in found:
                self.refuse(f"{name} cannot train this model: {found['unfit']}")
            if lr is not None and found["multiplier"] is not None:
                lr, remark = two_digits(lr * found["multiplier"] * own_rate), " That gives updates of the same size."
        if lr is not None:
            settings["lr"] = lr

        step = self.start(member, replace(self.swap, own_rate=own_rate), **settings)
        assert isinstance(step, ContenderStep)
        about = {"name": name, "lr": lr, "own_rate": own_rate}
        optimizer.register_state_dict_post_hook(lambda _, saved: saved | {_WRITER_KEY: about})
        if loaded:
            step.load(loaded)
        elif had_state:
            remark += f" The checkpoint has no state of {name}'s, so that starts afresh."
        self._announce(member, own_rate, settings, remark)

    def _announce(self, member: ScriptOptimizer, own_rate: float, settings: dict[str, Any], remark: str) -> None:
        """Tell the user and the trackers what takes this optimizer's steps, and at what learning rate."""
        name, is_replaced = self.advice.name, self.swap.factory is not None
        line = f"{name} steps in place of {member}" if is_replaced else f"{member} steps"
        factor = None
        if "lr" in settings:
            # The advice is a multiple of the script's learning rate, which differs in another command or optimizer.
            factor = settings["lr"] / own_rate
            scripts_rate = own_rate * (member.rate / self.advice.built_rate if self.advice.built_rate else 1.0)
            settings = settings | {"lr": float(f"{scripts_rate * factor * self.swap.scale(member.index):.12g}")}
            line += f", at lr={settings['lr']:.4g} where the script has {scripts_rate:.4g}"
        if member.index == 0:
            self.trackers.relabel(RunLabel(name, settings, is_replaced, lr_factor=factor))
        if process_rank() == 0:
            print(f"steepest: {line}.{remark}", file=sys.stderr, flush=True)
