"""Starts a script for real, with a study's advice or another optimizer applied."""

import base64
import os
import pickle
import shlex
import signal
import subprocess
import sys
import zlib
from collections.abc import Mapping, Sequence
from contextlib import chdir
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

from steepest.contenders.tuning import Tuning
from steepest.errors import SteepestError, unknown
from steepest.records import StudyRecord
from steepest.runners.command.command import Command
from steepest.runners.command.inside.protocol import ADVICE, Advice
from steepest.runners.command.launchers import check_launcher
from steepest.runners.command.launching import BOOT
from steepest.runners.command.optimizers import YOURS, replacing_entrants, with_yours
from steepest.runners.command.replacement import make_swap
from steepest.runners.command.resuming import stored_study
from steepest.seeds import derive

TRAINED = "trained"  # what `{out}` stands for, in the study's folder


@dataclass(frozen=True)
class AdvisedCommand:
    """A command, and what is to be applied to it.

    Args:
        command: The script to start.
        advice: What takes its steps, or None if its placeholders tell it.
        values: What its placeholders are filled with.
        variables: Environment variables for it, unless the user has set them.
    """

    command: Command
    advice: Advice | None
    values: Mapping[str, Any] = field(default_factory=dict)
    variables: Mapping[str, str] = field(default_factory=dict)

    def execute(self) -> NoReturn:
        """Become the command, so that the terminal, the signals and the exit status are its own."""
        words, variables = self.command.filled(self.values)
        environment = {**self.variables, **os.environ, **variables, "PWD": str(self.command.folder)}
        if self.advice is not None:
            check_launcher(words, self.command.named_paths)
            environment[ADVICE] = base64.b64encode(zlib.compress(pickle.dumps(self.advice, protocol=5))).decode()
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(BOOT), environment.get("PYTHONPATH")]))
        if "out" in self.command.placeholders and "out" in self.values:
            self.values["out"].mkdir(exist_ok=True)
        os.chdir(self.command.folder)
        try:
            if sys.platform == "win32":  # There a process cannot become another.
                sys.exit(subprocess.call(words, env=environment))
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the command would inherit that.
            os.execvpe(words[0], words, environment)
        except OSError as error:
            raise SteepestError(f"{words[0]} cannot be started: {error.strerror}.") from error


def with_optimizer(optimizer: str, words: Sequence[str]) -> AdvisedCommand:
    """Apply an optimizer that no study has tuned. It takes updates of the size of the script's own."""
    rivals = with_yours([optimizer])[1:]
    if len(rivals) != 1:
        raise SteepestError(f"Without a study, -o takes one optimizer to try, such as muon, and not {optimizer}.")
    (contender,) = rivals
    settings = replacing_entrants(rivals, Tuning(), None)[contender.name].usual_settings
    advice = Advice(contender.name, make_swap(contender, settings, 1.0), matches_update_size=True)
    return AdvisedCommand(_command(words), advice)


def with_advice(
    folder: Path, study: StudyRecord, recommended: Mapping[str, Any], name: str | None, words: Sequence[str]
) -> AdvisedCommand:
    """Apply the settings that a study recommends.

    Args:
        folder: The study's folder.
        study: Its record.
        recommended: Each optimizer's settings, the best optimizer's first.
        name: The optimizer to apply; by default the best.
        words: The command to start; by default the study's.
    """
    facts = {each.name: each for each in study.contenders}
    if all(each.script is None for each in facts.values()):
        raise SteepestError(f"{folder} is not a study of a script. `results.build` makes its optimizer in your code.")
    if name is not None and name not in facts:
        raise unknown("optimizer of this study", name, facts)
    name = name or next(iter(recommended), YOURS)
    if name not in recommended:
        raise SteepestError(f"The study has no settings for {name} yet. Carry on with: steepest resume {folder}")
    try:
        studied, arguments = stored_study(folder)
    except SteepestError as error:  # Release 0.2 kept no command, and only its owner may read a study's.
        if not words:
            remedy = f"steepest run {shlex.quote(str(folder))} -- python train.py"
            raise SteepestError(f"The study's command cannot be read, so give it, as in: {remedy}") from error
        studied, arguments = _command(words), {"optimizers": [name]}
    command = _command(words, studied.steps) if words else studied
    seed = derive(study.seed, "repeat", 0) % 2**31
    values = {"seed": seed, "steps": command.steps, "out": folder.resolve() / TRAINED}
    advised = AdvisedCommand(command, None, values, {"PYTHONHASHSEED": str(seed)})
    if not (script := facts[name].script):
        if command.replaces:
            raise SteepestError("This study told its script the optimizer, so the command needs {optimizer} too.")
        return replace(advised, values=values | {"optimizer": name, **recommended[name]})
    if not command.replaces:
        raise SteepestError("This study replaced its script's optimizer, so the command takes no {optimizer}.")
    with chdir(studied.folder if os.path.isdir(studied.folder) else "."):  # A "file.py:name" is relative to it.
        contender = next((each for each in with_yours(arguments.get("optimizers")) if each.name == name), None)
    contender = contender or with_yours([name])[-1]  # It was in the study before the latest command.
    # The records hold settings as JSON, in which a tuple is a list and an object only its name.
    settings = {key: tuple(value) if isinstance(value, list) else value for key, value in recommended[name].items()}
    swap = make_swap(contender, settings | dict(contender.fixed or {}), script["rate"], script.get("scales", ()))
    return replace(advised, advice=Advice(name, swap, built_rate=script.get("built_rate", 0.0)))


def _command(words: Sequence[str], steps: int | None = None) -> Command:
    """No score is read here. One word with spaces is taken as a whole command, as `compare --command` takes it."""
    arguments = words[0] if len(words) == 1 and not os.path.exists(words[0]) else words
    steps = steps if any("{steps}" in word for word in words) else None
    return Command(arguments, score="none", higher_is_better=False, steps=steps)
