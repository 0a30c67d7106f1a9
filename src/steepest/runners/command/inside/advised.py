"""Takes the script's steps under `steepest run`, where it trains for real."""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

from torch.optim import Optimizer

from steepest.optim.base import eager
from steepest.runners.command.inside.describing import ScriptOptimizer, has_trained
from steepest.runners.command.inside.probing import Probe
from steepest.runners.command.inside.protocol import Advice
from steepest.runners.command.inside.standin import SAVED, call_early, without_state
from steepest.runners.command.inside.step_log import process_rank
from steepest.runners.command.inside.swapping import build_rule, settings_of, stand_in_of
from steepest.runners.command.inside.takeover import CANNOT_FOLLOW, Takeover
from steepest.runners.command.inside.trackers import RunLabel, Trackers

_ADVISED = "steepest_run"  # the key in a checkpoint that says which optimizer wrote it, at what learning rate


class AdvisedTakeover(Takeover):
    """A contender exists only from the first step on, so a checkpoint that is loaded before then is kept for it."""

    def __init__(self, advice: Advice, trackers: Trackers) -> None:
        super().__init__()
        self.advice, self.swap, self.trackers = advice, advice.swap, trackers
        self.loaded: dict[Optimizer, dict[str, Any]] = {}
        self.probes: dict[int, Probe] = {}

    def refuse(self, reason: str) -> NoReturn:
        sys.exit(f"steepest: {reason}")

    def join(self, member: ScriptOptimizer) -> None:
        if self.swap.factory is None:
            self._begin(member, ())
        else:
            self.probes[member.index] = Probe(member)

    def before_round(self) -> None:
        """Nothing is counted or recorded here."""

    def before_load(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any] | None:
        writer = saved.get(_ADVISED, {}).get("name", self.advice.name)
        if SAVED in saved and (writer != self.advice.name or self.swap.factory is None):
            self.refuse(f"The checkpoint that the script loads was trained with {writer}, not {self.advice.name}.")
        has_begun = any(member.optimizer is optimizer and member.rule for member in self.members)
        if SAVED not in saved or has_begun:
            return None
        if optimizer not in self.loaded:
            optimizer.register_state_dict_post_hook(self._save_loaded)
        self.loaded[optimizer] = saved
        return without_state(saved)

    def _save_loaded(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        """A script may save again before it has taken a step, as nanoGPT does."""
        return saved | self.loaded.get(optimizer, {}) | {"param_groups": saved["param_groups"]}

    def step(self, member: ScriptOptimizer, *args: Any, **kwargs: Any) -> Any:
        if member.index in self.probes:
            return self._checked_step(member, *args, **kwargs)
        assert member.rule is not None
        return member.rule(*args, **kwargs)

    @eager
    def _checked_step(self, member: ScriptOptimizer, closure: Callable[[], Any] | None = None, **_: Any) -> Any:
        loss, arguments = call_early(closure)
        if vars(member.optimizer).get("found_inf"):
            return loss
        probe, trial_arguments = self.probes[member.index], tuple(lambda: loss for _ in arguments)
        if not probe.follows(trial_arguments):
            self.refuse(CANNOT_FOLLOW.format(member))
        rule = member.rule or self._begin(member, trial_arguments)
        if probe.is_checked:
            del self.probes[member.index]
        return rule(*arguments)

    def _begin(self, member: ScriptOptimizer, trial_arguments: tuple[Any, ...]) -> Callable[..., Any]:
        """Build what takes this optimizer's steps, and say so."""
        optimizer, settings, name = member.optimizer, settings_of(self.swap), self.advice.name
        loaded, had_state = self.loaded.pop(optimizer, {}), has_trained(optimizer.state.values())
        lr, own_rate, remark = settings.get("lr"), self.swap.own_rate, ""
        if self.advice.matches_update_size and _ADVISED in loaded:
            lr, own_rate, remark = loaded[_ADVISED]["lr"], loaded[_ADVISED]["own_rate"], " That is the checkpoint's."
        elif self.advice.matches_update_size:
            own_rate = self.probes[member.index].rate
            lr, remark = self._match_update_size(member, lr, trial_arguments)
        if lr is not None:
            settings["lr"] = lr
        member.rule = build_rule(replace(self.swap, own_rate=own_rate), optimizer, member.index, **settings)
        if stand_in := stand_in_of(member.rule):
            about = {"name": name, "lr": lr, "own_rate": own_rate}
            optimizer.register_state_dict_post_hook(lambda _, saved: saved | {_ADVISED: about})
            self.follow_modes(member)
            if loaded:
                stand_in.load(loaded)
            elif had_state:
                remark += f" The checkpoint has no state of {name}'s, so that starts afresh."
        at_rate, factor = "", None
        if lr is not None:
            settings["lr"], scripts_rate = self._true_rates(member, lr, own_rate)
            factor = lr / own_rate
            at_rate = f", at lr={settings['lr']:.4g} where the script has {scripts_rate:.4g}"
        if member.index == 0:
            self.trackers.relabel(RunLabel(name, settings, replaces_optimizer=bool(stand_in), lr_factor=factor))
        if process_rank() == 0:
            doing = f"{name} steps in place of {member}" if stand_in else f"{member} steps"
            print(f"steepest: {doing}{at_rate}.{remark}", file=sys.stderr, flush=True)
        return member.rule

    def _match_update_size(self, member: ScriptOptimizer, lr: Any, arguments: tuple[Any, ...]) -> tuple[Any, str]:
        probe = self.probes[member.index]
        found = probe.try_out(self.swap, arguments)
        if "unfit" in found:
            self.refuse(f"{self.advice.name} cannot train this model: {found['unfit']}")
        if lr is None or found["multiplier"] is None:
            return lr, " That is its usual one."
        return float(f"{lr * found['multiplier'] * probe.rate:.2g}"), " That gives updates of the same size."

    def _true_rates(self, member: ScriptOptimizer, lr: float, own_rate: float) -> tuple[float, float]:
        """Return this optimizer's peak learning rate with the advice, and without it.

        The advice is a multiple of the script's own, which differs in another command or a further optimizer.
        """
        change = member.rate / self.advice.built_rate if self.advice.built_rate else 1.0
        scale = self.swap.scales[member.index] if member.index < len(self.swap.scales) else 1.0
        return lr * scale * change, own_rate * change
