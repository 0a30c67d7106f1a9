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
from pathlib import Path
from typing import Any, NoReturn

from steepest.contenders.tuning import Tuning
from steepest.errors import SteepestError, unknown
from steepest.records import StudyRecord
from steepest.runners.command.command import Command
from steepest.runners.command.inside.protocol import ADVICE, Advice
from steepest.runners.command.launchers import check_launcher
from steepest.runners.command.launching import BOOT, with_python_path
from steepest.runners.command.optimizers import YOURS, resolve_replacement, with_yours
from steepest.runners.command.replacement import make_swap
from steepest.runners.command.resuming import stored_study
from steepest.seeds import derive

TRAINED = "trained"  # `{out}` stands for this folder inside the study's.


def run_with_optimizer(optimizer: str, words: Sequence[str]) -> NoReturn:
    """Start the command `words` with an optimizer that no study has tuned, at the script's own size of update."""
    rivals = with_yours([optimizer])[1:]
    if len(rivals) != 1:
        raise SteepestError(f"Without a study, -o takes one optimizer to try, such as muon, and not {optimizer}.")
    swap = make_swap(rivals[0], resolve_replacement(rivals[0], Tuning()).usual_settings, 1.0)
    _execute(_command(words), {}, Advice(rivals[0].name, swap, matches_update_size=True))


def run_with_advice(
    folder: Path, study: StudyRecord, recommended: Mapping[str, Any], name: str | None, words: Sequence[str]
) -> NoReturn:
    """Start a command with the settings that a study recommends.

    Args:
        folder: The study's folder.
        study: Its record.
        recommended: Each optimizer's settings, the best optimizer's first.
        name: The optimizer to apply; by default the best.
        words: The command to start; by default the study's.
    """
    scripts = {facts.name: facts.script for facts in study.contenders}
    if all(script is None for script in scripts.values()):
        raise SteepestError(f"{folder} is not a study of a script. `results.build` makes its optimizer in your code.")
    if name is not None and name not in scripts:
        raise unknown("optimizer of this study", name, scripts)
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

    if not (script := scripts[name]):
        if command.replaces:
            raise SteepestError("This study told its script the optimizer, so the command needs {optimizer} too.")
        _execute(command, values | {"optimizer": name, **recommended[name]}, None)
    if not command.replaces:
        raise SteepestError("This study replaced its script's optimizer, so the command takes no {optimizer}.")
    with chdir(studied.folder if os.path.isdir(studied.folder) else "."):  # A "file.py:name" is relative to it.
        contenders = {contender.name: contender for contender in with_yours(arguments.get("optimizers"))}
    contender = contenders.get(name) or with_yours([name])[-1]  # It may have joined before the latest command.
    # The records hold settings as JSON, in which a tuple is a list and an object only its name.
    settings = {key: tuple(value) if isinstance(value, list) else value for key, value in recommended[name].items()}
    swap = make_swap(contender, settings | dict(contender.fixed or {}), script["rate"], script.get("scales", ()))
    _execute(command, values, Advice(name, swap, built_rate=script.get("built_rate", 0.0)))


def _command(words: Sequence[str], steps: int | None = None) -> Command:
    """Make a command whose score is not read. One word with spaces is a whole command, as for `compare --command`."""
    arguments = words[0] if len(words) == 1 and not os.path.exists(words[0]) else words
    steps = steps if any("{steps}" in word for word in words) else None
    return Command(arguments, score="none", higher_is_better=False, steps=steps)


def _execute(command: Command, values: Mapping[str, Any], advice: Advice | None) -> NoReturn:
    """Become the command, with `values` for its placeholders, so that the terminal and exit status are its own."""
    words, variables = command.filled(values)
    environment = {**os.environ, **variables, "PWD": str(command.folder)}
    if "seed" in values:
        environment.setdefault("PYTHONHASHSEED", str(values["seed"]))
    if advice is not None:
        check_launcher(words, command.named_paths)
        environment[ADVICE] = base64.b64encode(zlib.compress(pickle.dumps(advice, protocol=5))).decode()
        environment = with_python_path(BOOT, environment)
    if "out" in command.placeholders and "out" in values:
        values["out"].mkdir(exist_ok=True)
    os.chdir(command.folder)
    try:
        if sys.platform == "win32":  # There a process cannot become another.
            sys.exit(subprocess.call(words, env=environment))
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the command would inherit that.
        os.execvpe(words[0], words, environment)
    except OSError as error:
        raise SteepestError(f"{words[0]} cannot be started: {error.strerror}.") from error
