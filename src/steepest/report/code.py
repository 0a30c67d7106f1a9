"""Writes the code that builds an optimizer as the study tuned it."""

import re
import shlex
import textwrap
from keyword import iskeyword
from pathlib import Path
from typing import Any

from steepest.records import OWN_SCHEDULE, UNTOUCHED, USERS_SCHEDULE, ContenderFacts
from steepest.report.terminal import WIDTH

_SCALED = "lr", "weight_decay"
_MODES = "Call optimizer.train() to train, and optimizer.eval() to evaluate or save."


def run_command(folder: Path) -> str:
    """Write the command that trains the user's script with the advice of the study in `folder`."""
    folder = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
    return f"# Train your script this way, with no edit:\nsteepest run {shlex.quote(folder.as_posix())}"


def recommended_code(facts: ContenderFacts, hyperparameters: dict[str, Any], steps: int | None) -> str:
    """Write source that defines `optimizer` and `scheduler` for a `model`, or the changes to the user's script."""
    if facts.script is not None:
        return _script_changes(facts, hyperparameters)
    names = [facts.factory, *filter(None, map(_named_object, hyperparameters.values()))]
    modules = [name.rpartition(".")[0] for name in names if "." in name and not name.startswith("steepest.")]
    own = [name for name in names if "." not in name]
    if facts.parameters == "groups(model)":
        own.append("groups")
    settings = dict(hyperparameters)
    warmup = f", warmup={settings.pop('warmup')}" if facts.tunes_warmup else ""
    call = _call(facts, settings)
    lines = [
        *(f"import {name}" for name in dict.fromkeys(["steepest", *modules])),
        *([f"# From your own code: {', '.join(own)}."] if own else []),
        "",
        call,
    ]
    if facts.schedule == OWN_SCHEDULE:
        lines.append(f"# Keep the schedule that it was tuned with{warmup}.")
        if "lr" in settings:
            lines.append("# If its peak is a constant, as in OneCycleLR(max_lr=0.01), make it this lr.")
    else:
        length = steps or "total_steps"
        schedule = USERS_SCHEDULE if facts.schedule == USERS_SCHEDULE else _literal(facts.schedule)
        lines.append(f"scheduler = steepest.schedule(optimizer, {schedule}, steps={length}{warmup})")
        lines.append("# Call scheduler.step() after every optimizer.step().")
    if facts.has_modes:
        lines.append(f"# {_MODES}")
    return "\n".join(lines)


def _script_changes(facts: ContenderFacts, hyperparameters: dict[str, Any]) -> str:
    """Write the lines to change in the user's script, for it to train as the study's runs did."""
    if not (script := facts.script):
        values = {"optimizer": facts.name, **hyperparameters}
        return "\n".join(_comment(f"In your command, let {{{name}}} be {value}") for name, value in values.items())
    if facts.name == UNTOUCHED:
        return "# Leave your script as it is."
    factor = hyperparameters.get("lr", script["rate"]) / script["rate"]
    decay, steps = _decay_changes(script, hyperparameters, factor)
    optimizers = script.get("several") or [script]
    names = [f"{one['factory']} ({one['place']})" if one["place"] else one["factory"] for one in optimizers]
    own, scales = " and ".join(names), script.get("scales") or [1] * len(names)
    if len(set(scales)) > 1 and script["decay"] and "weight_decay" not in hyperparameters:
        steps = ["Divide each weight decay by the factor of its optimizer, so that weights shrink as before."]
    for name, optimizer, scale in reversed(list(zip(names, optimizers, scales, strict=True))):
        if (times := factor * scale) != 1:
            whose = "that the script sets" if len(names) == 1 else f"of {name}"
            change = f"{optimizer['rate']:g} becomes {optimizer['rate'] * times:g}"
            steps.insert(0, f"Multiply each learning rate {whose} by {times:.4g}: {change}.")
    if script["is_own"]:
        steps += [f"Set {_argument(name, value)}." for name, value in hyperparameters.items() if name not in _SCALED]
        return "\n".join(
            map(_comment, [f"Or edit the script. Keep your {own}." if steps else f"Keep your {own}.", *steps])
        )
    settings, module = hyperparameters | decay, facts.factory.rpartition(".")[0]
    modules = [module] if module else []
    if facts.decoupled and not module.startswith("steepest"):
        modules.insert(0, "steepest")
    lines = ["# Or edit the script:", *(f"import {name}" for name in modules), ""]
    if script["builder"] == "transformers":
        options = ", ".join(_argument(name, value) for name, value in settings.items() if name != "weight_decay")
        lines += [_comment(f"Give your Trainer ({script['place']}) this argument:")]
        lines += [f"optimizer_cls_and_kwargs = ({_factory(facts)}, dict({options}))"]
    else:
        lines += [_comment(f"In place of your {own}, with the same parameters or groups:"), _call(facts, settings)]
    if steps:
        lines += ["", _comment("What the script sets overrides these values, so change that too:")]
    if facts.has_modes:
        steps.append(_MODES)
    return "\n".join([*lines, *map(_comment, steps)])


def _decay_changes(script: dict[str, Any], settings: dict[str, Any], factor: float) -> tuple[dict[str, Any], list[str]]:
    """Return the arguments that give the runs' decay, and what else to do for it."""
    own, form, switches = script["decay"], script["decay_form"], script.get("decoupling", {})
    if script.get("has_own_decay"):
        return {}, ["Where the script gives a group a weight decay other than 0, drop it."] if own else []
    if "weight_decay" in settings:
        return switches, [f"Make each weight decay that is not 0 a decoupled one of {settings['weight_decay']:g}."]
    if not own or form == "penalty":
        penalty = f"Set each weight decay to 0, and add {own / 2:g} times those weights' squares to the loss."
        arguments = {"weight_decay": 0} if script.get("takes_decay") else {}
        return arguments, [penalty] if own and not script["is_own"] else []
    momentum = script["momenta"].get("momentum", 0) if form == "momentum" and not script["is_own"] else 0
    times = 1 / (1 - momentum) / factor
    decay = float(f"{own * times:.4g}")
    change = f"Multiply each weight decay by {times:.4g}: {own:g} becomes {decay:g}, which shrinks as before."
    return {"weight_decay": decay, **switches}, [change] if times != 1 else []


def _comment(text: str) -> str:
    return textwrap.fill(text, WIDTH, initial_indent="# ", subsequent_indent="# ")


def _factory(facts: ContenderFacts) -> str:
    return f"steepest.decoupled({facts.factory})" if facts.decoupled else facts.factory


def _call(facts: ContenderFacts, hyperparameters: dict[str, Any]) -> str:
    arguments = [facts.parameters, *(_argument(name, value) for name, value in hyperparameters.items())]
    factory = _factory(facts)
    call = f"optimizer = {factory}({', '.join(arguments)})"
    if len(call) > WIDTH:
        call = f"optimizer = {factory}(\n" + "".join(f"    {argument},\n" for argument in arguments) + ")"
    return call


def _named_object(value: Any) -> str | None:
    """Return the class, function or dtype that the records hold as "<torch.optim.SGD>"."""
    match = re.fullmatch(r"<([A-Za-z_][\w.]*)>", value) if isinstance(value, str) else None
    return match[1] if match else None


def _argument(name: str, value: Any) -> str:
    if name.isidentifier() and not iskeyword(name):
        return f"{name}={_literal(value)}"
    return f"**{{{_literal(name)}: {_literal(value)}}}"


def _literal(value: Any) -> str:
    match value:
        case "inf" | "-inf":  # The records hold infinity as text, since JSON has none.
            return f'float("{value}")'
        case str() if name := _named_object(value):
            return name
        case str() if value.isidentifier():
            return f'"{value}"'
        case list() | tuple():  # JSON turns a tuple such as `betas` into a list.
            return f"({', '.join(map(_literal, value))}{',' if len(value) == 1 else ''})"
    return repr(value)
