"""The user's own script, as something to compare optimizers on."""

import itertools
import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from steepest.contenders.contender import Contender
from steepest.contenders.knobs import Tuning
from steepest.errors import SteepestError, require_count
from steepest.execution.site import Site
from steepest.files import existing_paths
from steepest.runners.base import Occasion, Runner, Trainable
from steepest.runners.command import field

_PLACEHOLDER = re.compile(r"(?<!\$)\{(\w+)\}")  # ${…} is Hydra's, or a shell's
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_SHELL_ONLY = re.compile(r"&&?|\|\|?|;|<|[12&]?>.*")


@dataclass(frozen=True, eq=False)
class Command(Trainable):
    """A training script, unedited. Each run starts it afresh, and a contender steps in place of its optimizer.

    Args:
        arguments: The program and its arguments, as a list or as one text. No shell runs it. `{seed}`, `{steps}` and
            `{out}`, a folder for the run to keep files in, are filled in. So are `{optimizer}` and `{lr}`, and then
            nothing is replaced.
        score: The text that the script prints before its score, such as "val loss". The last such number counts.
        higher_is_better: False for a loss or an error.
        steps: What `{steps}` is filled with.
        name: For reports and the default folder; by default the script's.
        folder: The working folder; by default the current one. No run changes it.
        reads: Files and folders that native code reads. An edit to them makes new runs.
        version: Change it to make new runs, when something has changed that cannot be seen.
    """

    arguments: str | Sequence[Any]
    _: KW_ONLY
    score: str
    higher_is_better: bool
    steps: int | None = None
    name: str = ""
    folder: str | os.PathLike[str] = "."
    reads: Sequence[str | os.PathLike[str]] = ()
    version: str | int | None = None

    def __post_init__(self) -> None:
        words = _split(self.arguments) if isinstance(self.arguments, str) else list(map(str, self.arguments))
        object.__setattr__(self, "arguments", tuple(words))
        object.__setattr__(self, "folder", Path(self.folder).expanduser().resolve())
        object.__setattr__(self, "reads", existing_paths(self.reads))
        if all(map(_ASSIGNMENT.match, words)):
            raise SteepestError('The command is empty. Give one such as "python train.py".')
        if not isinstance(self.score, str) or not self.score.strip():
            raise SteepestError('score must be the text that the script prints before its score, such as "val loss".')
        if not isinstance(self.higher_is_better, bool | np.bool_):
            raise SteepestError(f"higher_is_better must be True or False, not {self.higher_is_better!r}.")
        if not os.path.isdir(self.folder):
            raise SteepestError(f"There is no folder {self.folder}.")
        if self.steps is not None:
            require_count("steps", self.steps)
        if ("steps" in self.placeholders) != (self.steps is not None):
            raise SteepestError("A command takes its length through {steps}: give both that and steps, or neither.")
        if "lr" in self.placeholders and self.replaces:
            raise SteepestError(
                "With {lr} nothing is replaced, so the command needs {optimizer} too. Or drop {lr}: the study scales "
                "the script's own rate."
            )
        object.__setattr__(self, "name", self.name or _name(words))

    @property
    def placeholders(self) -> set[str]:
        return {name for word in self.arguments for name in _PLACEHOLDER.findall(word)}

    @property
    def replaces(self) -> bool:
        return "optimizer" not in self.placeholders

    def with_values(self, values: Mapping[str, Any]) -> list[str]:
        """Its words, with these of the placeholders filled in."""

        def text(match: re.Match[str]) -> str:
            value = values.get(match[1], match[0])
            # YAML would take 1e-05 for a word.
            return np.format_float_positional(value, trim="0") if isinstance(value, float) else str(value)

        return [_PLACEHOLDER.sub(text, word) for word in self.arguments]

    def filled(self, values: Mapping[str, Any]) -> tuple[list[str], dict[str, str]]:
        """The program with its arguments, and the environment variables that stood before it."""
        words, variables = self.with_values(values), {}
        while _ASSIGNMENT.match(words[0]):
            name, _, variables[name] = words.pop(0).partition("=")
        if not os.path.dirname(words[0]) and not shutil.which(words[0], path=variables.get("PATH")):
            # As in a virtual environment that was not activated.
            words[0] = shutil.which(words[0], path=os.path.dirname(sys.executable)) or words[0]
        return words, variables

    def field(self, optimizers: Any) -> Any:
        return field.with_yours(optimizers) if self.replaces else field.as_named(optimizers)

    def runner(self, contenders: Sequence[Contender], tuning: Tuning, site: Site, occasion: Occasion) -> Runner:
        from steepest.runners.command.runner import runner_for

        return runner_for(self, contenders, tuning, site, occasion)


def _split(text: str) -> list[str]:
    try:
        words = shlex.split(text.replace("\\\n", " "))
    except ValueError as error:
        raise SteepestError(f"The command cannot be read: {error}.") from error
    if operator := next((word for word in words if _SHELL_ONLY.fullmatch(word) and f" {word} " in f" {text} "), None):
        raise SteepestError(
            f"No shell runs the command, so {operator} would mean nothing. Put it in a script: --command 'bash run.sh'."
        )
    return [os.path.expanduser(word) if f" {word}" in f" {text}" else word for word in words]


def _name(words: list[str]) -> str:
    scripts = [Path(word).stem for word in words if word.endswith((".py", ".sh"))]
    modules = [word for flag, word in itertools.pairwise(words) if flag == "-m"]
    programs = [Path(word).name for word in words if not _ASSIGNMENT.match(word)]
    return [*scripts, *modules, *programs][0]
