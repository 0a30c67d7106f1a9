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

from steepest.errors import SteepestError, require_count
from steepest.files import existing_paths
from steepest.runners.base import Trainable
from steepest.runners.command.optimizers import as_named, with_yours
from steepest.runners.command.scoring import Scoring

_PLACEHOLDER = re.compile(r"(?<!\$)\{(\w+)\}")  # ${…} belongs to Hydra or to a shell.
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_SHELL_ONLY = re.compile(r"&&?|\|\|?|;|<|[12&]?>.*")


@dataclass(frozen=True, eq=False)
class Command(Trainable):
    """A training script, unedited. Each run starts it afresh, and a contender steps in place of its optimizer.

    Args:
        arguments: The program and its arguments, as a list or as one text. No shell runs it. `{seed}`, `{steps}` and
            `{out}`, a folder for the run to keep files in, are filled in. So are `{optimizer}` and `{lr}`, and then
            nothing is replaced.
        score: The text that the script prints before its score, such as "val loss", or its column, key or tag.
        higher_is_better: False for a loss or an error.
        score_at: "end" for the last score, "best", or "mean:N" for the mean of the last N.
        score_from: A CSV or JSON file that the script writes, "tensorboard" or "wandb"; by default its output.
        score_pattern: A regular expression whose one group captures the score in a line of text.
        steps: What `{steps}` is filled with.
        name: For reports and the default folder; by default the script's.
        folder: The working folder; by default the current one. Runs work in a snapshot of it.
        reads: Files and folders that count as the script's inputs, though Python does not open them.
        version: Change it to make new runs, when something has changed that cannot be seen.

    Example:
        `compare(Command("python train.py", score="val loss", higher_is_better=False), ["muon"], runs=8)`
    """

    arguments: str | Sequence[Any]
    _: KW_ONLY
    score: str = ""
    higher_is_better: bool
    score_at: str = "end"
    score_from: str | os.PathLike[str] | None = None
    score_pattern: str | None = None
    steps: int | None = None
    name: str = ""
    folder: str | os.PathLike[str] = "."
    reads: Sequence[str | os.PathLike[str]] = ()
    version: str | int | None = None

    def __post_init__(self) -> None:
        words = _split(self.arguments) if isinstance(self.arguments, str) else list(map(str, self.arguments))
        object.__setattr__(self, "arguments", tuple(words))
        object.__setattr__(self, "folder", Path(self.folder).expanduser().resolve())
        object.__setattr__(self, "reads", tuple(Path(os.path.abspath(path)) for path in existing_paths(self.reads)))
        if all(map(_ASSIGNMENT.match, words)):
            raise SteepestError('The command is empty. Give one such as "python train.py".')
        if not isinstance(self.higher_is_better, bool | np.bool_):
            raise SteepestError(f"higher_is_better must be True or False, not {self.higher_is_better!r}.")
        _ = self.scoring  # This checks the score options.
        if not os.path.isdir(self.folder):
            raise SteepestError(f"There is no folder {self.folder}.")
        if self.steps is not None:
            require_count("steps", self.steps)
        if ("steps" in self.placeholders) != (self.steps is not None):
            raise SteepestError("A command takes its length through {steps}: give both that and steps, or neither.")
        if "lr" in self.placeholders and self.replaces:
            raise SteepestError(
                "With {lr} nothing is replaced, so the command needs {optimizer} too. Or drop {lr}: the study scales "
                "the script's own learning rate."
            )
        object.__setattr__(self, "name", self.name or _name(words))

    @property
    def scoring(self) -> Scoring:
        """The options that say where the score is, and which of its values counts."""
        source = None if self.score_from is None else os.fspath(self.score_from)
        return Scoring(self.score, bool(self.higher_is_better), self.score_at, source, self.score_pattern)

    @property
    def named_paths(self) -> list[Path]:
        """The files and folders that the arguments name, even as in `--data=train.bin`."""
        paths = (os.path.join(self.folder, word.rpartition("=")[2]) for word in self.arguments)
        return [Path(os.path.normpath(path)) for path in paths if os.path.exists(path)]

    @property
    def placeholders(self) -> set[str]:
        """The names in braces among the arguments, such as "seed" for `{seed}`."""
        return {name for word in self.arguments for name in _PLACEHOLDER.findall(word)}

    @property
    def replaces(self) -> bool:
        """Whether the script's optimizer is replaced. With `{optimizer}` the script builds each one itself."""
        return "optimizer" not in self.placeholders

    def with_values(self, values: Mapping[str, Any]) -> list[str]:
        """Return the arguments with each placeholder that `values` names filled in. The others stay as they are."""

        def text(match: re.Match[str]) -> str:
            value = values.get(match[1], match[0])
            # YAML would take 1e-05 for a word.
            return np.format_float_positional(value, trim="0") if isinstance(value, float) else str(value)

        return [_PLACEHOLDER.sub(text, word) for word in self.arguments]

    def filled(self, values: Mapping[str, Any], path: str | None = None) -> tuple[list[str], dict[str, str]]:
        """Return the program with its arguments, and the environment variables that stood before it.

        Args:
            values: What the placeholders are filled with.
            path: The PATH that the program will be looked for on; by default this process's.
        """
        words, variables = self.with_values(values), {}
        while _ASSIGNMENT.match(words[0]):
            name, _, variables[name] = words.pop(0).partition("=")
        if not os.path.dirname(words[0]) and not shutil.which(words[0], path=variables.get("PATH", path)):
            # As in a virtual environment that was not activated.
            words[0] = shutil.which(words[0], path=os.path.dirname(sys.executable)) or words[0]
        return words, variables

    def field(self, optimizers: Any) -> Any:
        """Return the optimizers to compare, given those that the user named, or None."""
        return with_yours(optimizers) if self.replaces else as_named(optimizers)


def _split(text: str) -> list[str]:
    text = text.replace("\\\n", " ")
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    if sys.platform == "win32":  # There a backslash is part of a path.
        lexer.escape = ""
    try:
        words = list(lexer)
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
