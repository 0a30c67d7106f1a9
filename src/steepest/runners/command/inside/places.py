"""Finds the line of the user's own code that an optimizer comes from, and the loops that step it."""

import ast
import linecache
import os
import re
import sys
import traceback
from collections.abc import Callable
from typing import Any

from steepest.origins import is_library_file
from steepest.runners.command.inside.patching import when_imported, wrap

_PLACE = "_steepest_place"
_TRAINER_LOOPS = {("transformers", "train"), ("lightning", "fit"), ("pytorch_lightning", "fit")}


def watch_trainers() -> None:
    """Note where each Hugging Face `Trainer` is made. It builds its optimizer later, but is told there which."""

    def note_place(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
        setattr(trainer, _PLACE, find_place(trainer)[0])
        original(trainer, *args, **kwargs)

    when_imported("transformers.trainer", lambda module: wrap(module.Trainer, "__init__", note_place))


def find_place(made: object) -> tuple[str, str]:
    """Return the user's line that is making this object, and the library, if any, that makes it for them."""
    builder = ""
    for frame, line in traceback.walk_stack(sys._getframe()):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        owner = frame.f_locals.get("self")
        if package in ("steepest", "torch") or owner is made or _is_optimizer(owner):
            continue
        if not is_library_file(frame.f_code.co_filename):
            return f"{os.path.relpath(frame.f_code.co_filename)}, line {line}", builder
        builder = builder or package
        if package == "transformers" and _PLACE in getattr(owner, "__dict__", ()):
            return vars(owner)[_PLACE], package
    return "", builder


def is_in_fixed_loops() -> bool:
    """Tell whether the loops that led to this call cannot end early.

    That holds for the user's own `for` loops if they have no way out, and for a `Trainer` if no callback may stop it.
    """
    may_end: list[bool] = []
    for frame, line in traceback.walk_stack(sys._getframe()):
        package, code = frame.f_globals.get("__name__", "").partition(".")[0], frame.f_code
        if (package, code.co_name) in _TRAINER_LOOPS:
            owner = frame.f_locals.get("self")
            callbacks = getattr(getattr(owner, "callback_handler", owner), "callbacks", None)
            may_end += [] if callbacks is None else [any(_may_stop(type(each), package) for each in callbacks)]
        elif package != "steepest" and not is_library_file(code.co_filename):
            try:
                nodes = ast.walk(ast.parse("".join(linecache.getlines(code.co_filename))))
            except (SyntaxError, ValueError):  # The code was compiled from something else, such as a notebook.
                return False
            loops = (node for node in nodes if isinstance(node, ast.For | ast.While))
            around = (loop for loop in loops if loop.lineno <= (line or 0) <= (loop.end_lineno or 0))
            may_end += [any(map(_may_end_a_loop, ast.walk(loop))) for loop in around]
    return bool(may_end) and not any(may_end)


def _may_stop(callback: type, package: str) -> bool:
    """Any callback may that is not the library's own."""
    return callback.__module__.partition(".")[0] != package or bool(re.search("Stop|Timer", callback.__name__))


def _may_end_a_loop(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return ast.unparse(node.func).endswith(("exit", "quit"))
    return isinstance(node, ast.While | ast.Break | ast.Return | ast.Raise)


def _is_optimizer(value: object) -> bool:
    from torch.optim import Optimizer

    return isinstance(value, Optimizer)
