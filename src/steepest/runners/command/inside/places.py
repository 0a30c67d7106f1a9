"""Finds the line of the user's own code that an optimizer comes from, and the loops that step it."""

import ast
import linecache
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

from steepest.origins import is_library_file
from steepest.runners.command.inside.patching import when_imported, wrap

_PLACE = "_steepest_place"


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
    """Tell whether the user's own loops led to this call, and all are `for` loops that have no way out."""
    loops: list[ast.AST] = []
    for frame, line in traceback.walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        if frame.f_globals.get("__name__", "").startswith("steepest.") or is_library_file(file):
            continue
        try:
            nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
        except (SyntaxError, ValueError):  # The code was compiled from something else, such as a notebook.
            return False
        own = (node for node in nodes if isinstance(node, ast.For | ast.While))
        loops += [loop for loop in own if loop.lineno <= (line or 0) <= (loop.end_lineno or 0)]
    return bool(loops) and not any(_may_end_a_loop(node) for loop in loops for node in ast.walk(loop))


def _may_end_a_loop(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return ast.unparse(node.func).endswith(("exit", "quit"))
    return isinstance(node, ast.While | ast.Break | ast.Return | ast.Raise)


def _is_optimizer(value: object) -> bool:
    from torch.optim import Optimizer

    return isinstance(value, Optimizer)
