"""What the untouched run and a probe show of a script's optimizer, and the swap that each run then needs."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from steepest.contenders import spaces
from steepest.contenders.contender import Contender
from steepest.contenders.recipe import USUAL_RATE
from steepest.contenders.resolved import ResolvedOptimizer
from steepest.contenders.tuning import Tuning
from steepest.errors import SteepestError
from steepest.execution import shipping
from steepest.identity.fingerprint import fingerprint
from steepest.origins import is_users
from steepest.records import UNTOUCHED, Outcome, Planned
from steepest.runners.command import shortening
from steepest.runners.command.checks import NO_SEED
from steepest.runners.command.finished import Finished
from steepest.runners.command.inside.probe import two_digits
from steepest.runners.command.inside.protocol import BY_HAND, ShortRun, Swap
from steepest.runners.command.inside.steps import is_own_setting
from steepest.runners.command.optimizers import YOURS, resolve_replacement
from steepest.runners.command.outcomes import account
from steepest.runners.command.printed import ending
from steepest.runners.command.scores import scoring_steps
from steepest.runners.command.scoring import Scoring

_OWN_IGNORES_RATE = (
    'The script\'s optimizer takes the same steps whatever group["lr"] is, so its learning rate cannot be '
    f"scaled. {BY_HAND}"
)
_RIVAL_IGNORES_RATE = (
    'takes the same steps whatever group["lr"] is, so it can follow neither the study\'s learning rate nor the '
    "script's schedule. Have it read its learning rate from there in each step."
)


def observe(finished: Finished, outcome: Outcome | None, scoring: Scoring) -> dict[str, Any]:
    """Return, as JSON values, what the untouched run showed. With no outcome, it was only a dry run's probe."""
    if not finished.leading("sketch"):
        raise SteepestError(account(finished, "The script's optimizer took no step with finite gradients."))
    observed: dict[str, Any] = {
        "optimizers": [*finished.leading("optimizer"), *finished.leading("further_optimizer")],
        "sketch": finished.leading("sketch")[0]["sketch"],  # This is a hash of its first weights and gradients.
        "progress": None,
        "why_whole": "Only a whole run shows whether the script can be shortened.",
    }
    if outcome is not None:
        progress = observed["progress"] = next(reversed(finished.leading("progress")), None)
        curves, steps = outcome.curves, scoring_steps(finished, scoring)
        signed = [score if scoring.higher_is_better else -score for score in curves.held_out_metric]
        by_step = dict(zip(curves.held_out_steps, signed, strict=True)) if outcome.status == "ok" else {}
        observed["why_whole"] = shortening.why_whole(progress, steps, by_step, ending(finished.output, lines=3))
        if progress and not observed["why_whole"]:
            observed["short_steps"] = shortening.short_steps(progress["steps"], steps)
    return observed


class Replacement:
    """The contenders of a script whose optimizer is replaced. It starts no process itself.

    Args:
        contenders: `yours` and its rivals.
        tuning: What is searched.
        observed: What `observe` returned.
        tried: What earlier probes found, as the attribute `tried` held it.
    """

    def __init__(
        self, contenders: Sequence[Contender], tuning: Tuning, observed: dict[str, Any], tried: dict[str, Any]
    ) -> None:
        self.contenders, self.tuning = {contender.name: contender for contender in contenders}, tuning
        self.observed, self.tried, self.progress = observed, dict(tried), observed["progress"] or {}
        self.rates = _peak_rates(observed["optimizers"], self.progress)
        self.rate, self.script = max(self.rates), _describe_script(observed["optimizers"], self.rates)
        self.key = fingerprint(self.rates)
        self.steps: int | None = self.progress.get("steps")
        self.parameters: int = sum(own["parameters"] for own in observed["optimizers"])
        self.short: ShortRun | None = None
        if self.steps and "short_steps" in observed:
            schedules = [recorded["schedule"] for recorded in self.progress["schedules"]]
            self.short = ShortRun(observed["short_steps"], self.steps, schedules)
        self.short_length = self.short.steps / self.short.whole_steps if self.short else None
        self._usual = {name: resolve_replacement(entry, tuning, self.script) for name, entry in self.contenders.items()}
        self._probe_keys = {name: fingerprint((usual.key, usual.usual_settings)) for name, usual in self._usual.items()}

    def due_probes(self) -> dict[str, Swap]:
        """Return the contenders that no probe has tried yet."""
        swaps = {}
        for name, contender in self.contenders.items():
            if name != UNTOUCHED and self._probe_keys[name] not in self.tried:
                settings = self._usual[name].usual_settings
                if not contender.has_own_decay:  # Decay would move the weights, even if the learning rate is ignored.
                    settings.pop("weight_decay", None)
                swaps[name] = make_swap(contender, settings, self.rate)
        return swaps

    def learn(self, probe: Finished) -> None:
        """Add what a probe of `due_probes()`, on another seed, found to `tried`. Raise if there can be no study."""
        events = sorted(probe.leading("probe"), key=lambda event: event["index"])
        if len(events) != len(self.rates) or not probe.leading("sketch"):
            raise SteepestError(f"A probe of the script's first steps failed. {account(probe)}")
        if probe.leading("sketch")[0]["sketch"] == self.observed["sketch"]:
            raise SteepestError(NO_SEED)
        for name in events[0]["found"]:
            trials = [event["found"][name] for event in events]  # There is one for each of the script's optimizers.
            if any(trial.get("ignores_rate") for trial in trials):
                raise SteepestError(_OWN_IGNORES_RATE if name == YOURS else f"{name} {_RIVAL_IGNORES_RATE}")
            # The script's own optimizer does step, so at most its copy has failed.
            self.tried[self._probe_keys[name]] = {} if name == YOURS else self._sum_up(trials)

    def _sum_up(self, trials: list[dict[str, Any]]) -> dict[str, Any]:
        """Return why a contender is "unfit", or else what its trials on all of the script's optimizers found."""
        if unfit := next((trial for trial in trials if "unfit" in trial), None):
            return unfit
        found: dict[str, Any] = {"is_only_adamw": all(trial["is_only_adamw"] for trial in trials)}
        multipliers = [trial["multiplier"] for trial in trials]
        if None not in multipliers:
            fastest = found["multiplier"] = multipliers[self.rates.index(self.rate)]
            found["scales"] = [two_digits(multiplier / fastest) for multiplier in multipliers if len(trials) > 1]
        return found

    def resolved_optimizers(self) -> tuple[dict[str, ResolvedOptimizer], list[str]]:
        """Return the contenders that take part, and a note on each that is left out."""
        resolved, notes = {}, []
        for name, usual in self._usual.items():
            found = self._found(name)
            if reason := found.get("unfit") or (usual.facts.has_modes and _why_no_averaging(self.progress)):
                notes.append(f"{name} was left out: {reason.rstrip('.')}.")
                continue
            rate = two_digits((usual.start_rate or 0) * found.get("multiplier", 0) * self.rate)
            probed = found.get("is_only_adamw", False), rate, tuple(found.get("scales", ()))
            resolved[name] = resolve_replacement(self.contenders[name], self.tuning, self.script, *probed)
        if notes and resolved.keys() <= {YOURS, UNTOUCHED}:
            raise SteepestError(" ".join([*notes, "That leaves nothing to compare."]))
        return resolved, notes

    def swap(self, run: Planned) -> Swap:
        """Return what takes the script's steps in this run. It equals `Swap()` only for the untouched script."""
        return make_swap(self.contenders[run.name], run.settings, self.rate, self._found(run.name).get("scales", ()))

    def _found(self, name: str) -> dict[str, Any]:
        return self.tried.get(self._probe_keys[name], {})


def make_swap(contender: Contender, settings: Mapping[str, Any], own_rate: float, scales: Sequence[float] = ()) -> Swap:
    """Return the swap in which a contender steps at these settings, whose `lr` stands for the script's `own_rate`."""
    # Another environment's NumPy may not be able to load these numbers.
    settings = {name: value.item() if isinstance(value, np.generic) else value for name, value in settings.items()}
    if contender.name == UNTOUCHED or (contender.name == YOURS and is_own_setting(settings, own_rate)):
        return Swap()
    factory = None if contender.name == YOURS else shipping.pack_whole(contender.factory)
    swap = Swap(factory, shipping.pack_whole(settings), own_rate, contender.has_own_decay, tuple(scales))
    if factory and b"cloudpickle" in factory:
        return replace(swap, python=(sys.version_info.major, sys.version_info.minor), source=_source(contender.factory))
    return swap


def _source(factory: Callable[..., Any]) -> str | None:
    """Return "file.py:name" for a factory of the user's. Importing `__main__` would run their whole study again."""
    module, name = inspect.getmodule(factory), getattr(factory, "__name__", "")
    file = getattr(module, "__file__", None)
    is_importable = file and is_users(module) and factory.__module__ != "__main__" and vars(module).get(name) is factory
    return f"{file}:{name}" if is_importable else None


def _peak_rates(optimizers: list[dict[str, Any]], progress: dict[str, Any]) -> list[float]:
    """Return each optimizer's learning rate: the one that it was built with, unless its schedule peaks elsewhere."""
    rates = [own["rate"] for own in optimizers]
    for index, schedule in enumerate(progress.get("schedules", ())):
        if (peak := schedule["peak_rate"]) and not rates[index] / 2 <= peak <= rates[index] * 1.001:
            rates[index] = spaces.rounded(peak)
    if progress and not any(rates):
        raise SteepestError("The script's learning rate is 0 in every step, so there is none to scale.")
    return [rate or USUAL_RATE for rate in rates]


def _describe_script(optimizers: list[dict[str, Any]], rates: list[float]) -> dict[str, Any]:
    """Describe the script's optimizers as one, by the keys of `USUAL_SCRIPT`."""
    fastest, decayed = optimizers[rates.index(max(rates))], max(optimizers, key=lambda own: own["decay"])
    script = {key: fastest[key] for key in ("factory", "place", "builder", "momenta")}
    script |= {"rate": max(rates), "built_rate": fastest["rate"], "several": []}
    script |= {"decay": decayed["decay"], "decay_form": decayed["decay_form"]}
    if len(optimizers) > 1:
        script["momenta"] = {}  # One value would not suit optimizers of different kinds.
        for own, rate in zip(optimizers, rates, strict=True):
            script["several"].append({"factory": own["factory"], "place": own["place"], "rate": rate})
    return script


def _why_no_averaging(progress: Mapping[str, Any]) -> str:
    """Return why a schedule-free optimizer's averaged weights could not be the ones that the script scores, or ""."""
    if progress and not progress["evaluations"]:
        return "the script never calls model.eval() on the model that it trains, so it would score the wrong weights"
    if progress and 2 * progress["steps_while_evaluating"] > progress["steps"]:
        return "the script calls model.eval() before most steps, so it would train at the wrong weights"
    return ""
