"""What the untouched run and a probe show of a script's optimizer, and the swap that each run then needs."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from steepest.contenders import spaces
from steepest.contenders.contender import Contender
from steepest.contenders.decay import has_own_decay
from steepest.contenders.resolved import USUAL_RATE, ResolvedOptimizer
from steepest.contenders.tuning import Tuning
from steepest.errors import SteepestError
from steepest.execution import shipping
from steepest.identity.fingerprint import fingerprint
from steepest.origins import is_users
from steepest.records import UNTOUCHED, Outcome, Planned
from steepest.runners.command import checks, shortening
from steepest.runners.command.inside.protocol import BY_HAND, Factory, ShortRun, Swap
from steepest.runners.command.inside.swapping import is_own_setting
from steepest.runners.command.launching import Finished
from steepest.runners.command.optimizers import YOURS, ProbeFindings, ScriptFacts, replacing_entrants
from steepest.runners.command.outcomes import account
from steepest.runners.command.printed import ending
from steepest.runners.command.scores import scoring_steps
from steepest.runners.command.scoring import Scoring
from steepest.seeds import derive


def observe(finished: Finished, outcome: Outcome | None, scoring: Scoring) -> dict[str, Any]:
    """Return, as JSON values, what the untouched run showed. With no outcome, it was only a dry run's probe."""
    if not finished.leading("sketch"):
        raise SteepestError(account(finished, "The script's optimizer took no step with finite gradients."))
    observed: dict[str, Any] = {
        "optimizers": [*finished.leading("optimizer"), *finished.leading("further_optimizer")],
        "sketch": finished.leading("sketch")[0]["sketch"],
        "progress": None,
        "why_whole": "Only a whole run shows whether the script can be shortened.",
    }
    if outcome is not None:
        progress = observed["progress"] = next(reversed(finished.leading("progress")), None)
        curves, steps = outcome.curves, scoring_steps(finished, scoring)
        merits = [score if scoring.higher_is_better else -score for score in curves.held_out_metric]
        by_step = dict(zip(curves.held_out_steps, merits, strict=True)) if outcome.status == "ok" else {}
        observed["why_whole"] = shortening.why_whole(progress, steps, by_step, ending(finished.output, lines=3))
        if progress and not observed["why_whole"]:
            observed["short_steps"] = shortening.short_steps(progress["steps"], steps)
    return observed


class Replacement:
    """The contenders of a script whose optimizer is replaced. It starts nothing itself.

    Args:
        contenders: `yours` and its rivals.
        tuning: What is searched.
        observed: What `observe` returned.
        tried: What earlier probes found, as the attribute `tried` held it.
        compresses: False if the command is told its length, so that its schedule needs no compressing.
    """

    def __init__(
        self,
        contenders: Sequence[Contender],
        tuning: Tuning,
        observed: dict[str, Any],
        tried: dict[str, Any],
        compresses: bool = True,
    ) -> None:
        self.contenders, self.tuning = {contender.name: contender for contender in contenders}, tuning
        self.observed, self.tried, self.progress = observed, dict(tried), observed["progress"] or {}
        self.rates = self._peak_rates()
        self.script = self._script_facts()
        self.key = fingerprint(self.rates)
        self.steps: int | None = self.progress.get("steps")
        self.parameters: int = sum(own["parameters"] for own in observed["optimizers"])
        self.why_whole: str = observed["why_whole"] if compresses else ""
        self.short: ShortRun | None = None
        if compresses and self.steps and "short_steps" in observed:
            schedules = [each["schedule"] for each in self.progress["schedules"]]
            self.short = ShortRun(observed["short_steps"], self.steps, schedules)
        self.short_length = self.short.steps / self.short.whole_steps if self.short else None
        self._usual = replacing_entrants(contenders, tuning, self.script)
        self._usual.pop(UNTOUCHED, None)

    def first_run(self, seed: int) -> Planned:
        """Return the untouched script's run, as one of `yours`, in a study with this seed."""
        return Planned(YOURS, {"lr": self.script.rate}, derive(seed, "repeat", 0), "tune", 0, 0)

    def due_probes(self) -> dict[str, Swap]:
        """Return the contenders that no probe has tried yet."""
        swaps = {}
        for name, usual in self._usual.items():
            if self._probe_key(name) not in self.tried:
                settings = usual.usual_settings
                if not has_own_decay(self.contenders[name]):  # Decay would move the weights of a deaf optimizer.
                    settings.pop("weight_decay", None)
                swaps[name] = make_swap(self.contenders[name], settings, self.script.rate)
        return swaps

    def learn(self, probe: Finished) -> None:
        """Add what a probe of `due_probes()`, on another seed, found to `tried`. Raise if there can be no study."""
        checks.check_any_run(probe, replaces=True)
        events = sorted(probe.leading("probe"), key=lambda event: event["index"])
        if len(events) != len(self.rates) or not probe.leading("sketch"):
            raise SteepestError(f"A probe of the script's first steps failed. {account(probe)}")
        if probe.leading("sketch")[0]["sketch"] == self.observed["sketch"]:
            raise SteepestError(checks.NO_SEED)
        for name in events[0]["found"]:
            found = [event["found"][name] for event in events]
            unfit = next((each["unfit"] for each in found if "unfit" in each), None)
            if any(each.get("is_deaf") for each in found):
                if name == YOURS:
                    raise SteepestError(
                        'The script\'s optimizer takes the same steps whatever group["lr"] is, so its learning rate '
                        f"cannot be scaled. {BY_HAND}"
                    )
                raise SteepestError(
                    f'{name} takes the same steps whatever group["lr"] is, so it can follow neither the study\'s '
                    "learning rate nor the script's schedule. Have it read its learning rate from there in each step."
                )
            # The script's own optimizer does step, so there only its copy has failed.
            self.tried[self._probe_key(name)] = {"unfit": unfit} if unfit and name != YOURS else {"found": found}

    def field(self) -> tuple[dict[str, ResolvedOptimizer], list[str]]:
        """Return the contenders that take part, and a note on each that is left out."""
        no_modes = checks.why_no_modes(self.progress) if self.progress else None
        notes, taking_part = [], []
        for name, contender in self.contenders.items():
            reason = None
            if name in self._usual:
                reason = self._tried(name).get("unfit") or (no_modes if self._usual[name].facts.has_modes else None)
            if reason:
                notes.append(f"{name} was left out: {reason.rstrip('.')}.")
            else:
                taking_part.append(contender)
        if notes and {contender.name for contender in taking_part} <= {YOURS, UNTOUCHED}:
            raise SteepestError(" ".join([*notes, "That leaves nothing to compare."]))
        findings = {contender.name: self._findings(contender.name) for contender in taking_part}
        return replacing_entrants(taking_part, self.tuning, self.script, findings), notes

    def swap(self, run: Planned) -> Swap:
        """Return what takes the script's steps in this run. It equals `Swap()` only for the untouched script."""
        swap = make_swap(self.contenders[run.name], run.settings, self.script.rate, self._findings(run.name).scales)
        return replace(swap, short=self.short) if run.length < 1 else swap

    def _probe_key(self, name: str) -> str:
        return fingerprint((self._usual[name].key, self._usual[name].usual_settings))

    def _tried(self, name: str) -> dict[str, Any]:
        return self.tried.get(self._probe_key(name), {})

    def _findings(self, name: str) -> ProbeFindings:
        if name in (YOURS, UNTOUCHED) or not (found := self._tried(name).get("found")):
            return ProbeFindings()
        is_only_adamw = all(each["is_only_adamw"] for each in found)
        multipliers, usual_rate = [each["multiplier"] for each in found], self._usual[name].start_rate
        if None in multipliers:
            return ProbeFindings(is_only_adamw)
        fastest = multipliers[self.rates.index(self.script.rate)]
        rate = usual_rate and _two_digits(usual_rate * fastest * self.script.rate)
        scales = tuple(_two_digits(each / fastest) for each in multipliers) if len(found) > 1 else ()
        return ProbeFindings(is_only_adamw, rate, scales)

    def _peak_rates(self) -> list[float]:
        """An optimizer's learning rate is the one that it was built with, unless its schedule peaks elsewhere."""
        rates = [own["rate"] for own in self.observed["optimizers"]]
        for index, schedule in enumerate(self.progress.get("schedules", ())):
            if (peak := schedule["peak_rate"]) and not rates[index] / 2 <= peak <= rates[index] * 1.001:
                rates[index] = spaces.rounded(peak)
        if self.progress and not any(rates):
            raise SteepestError("The script's learning rate is 0 in every step, so there is none to scale.")
        return [rate or USUAL_RATE for rate in rates]

    def _script_facts(self) -> ScriptFacts:
        optimizers, rate = self.observed["optimizers"], max(self.rates)
        own = optimizers[self.rates.index(rate)]
        decayed = max(optimizers, key=lambda each: each["decay"])
        several = tuple(
            {"factory": each["factory"], "place": each["place"], "rate": peak}
            for each, peak in zip(optimizers, self.rates, strict=True)
        )
        return ScriptFacts(
            own["factory"],
            own["place"],
            rate,
            decayed["decay"],
            decayed["decay_form"],
            own["momenta"] if len(optimizers) == 1 else {},  # One value would not suit optimizers of different kinds.
            own["builder"],
            several if len(optimizers) > 1 else (),
            own["rate"],
        )


def make_swap(contender: Contender, settings: Mapping[str, Any], own_rate: float, scales: Sequence[float] = ()) -> Swap:
    """Return the swap in which a contender steps at these settings, whose `lr` stands for the script's `own_rate`."""
    # Another environment's NumPy may not be able to load these numbers.
    settings = {name: value.item() if isinstance(value, np.generic) else value for name, value in settings.items()}
    if contender.name == UNTOUCHED or (contender.name == YOURS and is_own_setting(settings, own_rate)):
        return Swap()
    factory = None if contender.name == YOURS else _pack(contender.spelled_out().optimizer)
    return Swap(factory, shipping.pack_whole(settings), own_rate, has_own_decay(contender), tuple(scales))


def _pack(factory: str | Callable[..., Any]) -> Factory:
    pickled = shipping.pack_whole(factory)
    if b"cloudpickle" not in pickled:
        return Factory(pickled)
    module, name = inspect.getmodule(factory), getattr(factory, "__name__", "")
    file = getattr(module, "__file__", None)
    # Importing `__main__` would run the user's whole study again.
    is_importable = file and is_users(module) and factory.__module__ != "__main__" and vars(module).get(name) is factory
    return Factory(
        pickled, (sys.version_info.major, sys.version_info.minor), f"{file}:{name}" if is_importable else None
    )


def _two_digits(number: float) -> float:
    """Round a measured number, so that it reads well and is the same on every machine."""
    return float(f"{number:.2g}")
