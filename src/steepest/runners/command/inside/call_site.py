"""Finds the line of the user's own code that an optimizer comes from."""

import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

from steepest.origins import is_library_file
from steepest.runners.command.inside.patching import wrap_when_imported

_CALL_SITE = "_steepest_call_site"


def watch_trainers() -> None:
    """Note where each Hugging Face `Trainer` is made. It builds its optimizer later, but is told there which."""

    def note_line(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
        setattr(trainer, _CALL_SITE, find_call_site(trainer)[0])
        original(trainer, *args, **kwargs)

    wrap_when_imported("transformers.trainer", "Trainer.__init__", note_line)


def find_call_site(made: object) -> tuple[str, str]:
    """Return the user's line that is making this object, and the library, if any, that makes it for them."""
    builder = ""
    for frame, line in traceback.walk_stack(sys._getframe()):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        owner = frame.f_locals.get("self")
        if package in ("steepest", "torch") or owner is made or isinstance(owner, sys.modules["torch"].optim.Optimizer):
            continue
        if not is_library_file(frame.f_code.co_filename):
            return f"{os.path.relpath(frame.f_code.co_filename)}, line {line}", builder
        builder = builder or package
        if package == "transformers" and _CALL_SITE in getattr(owner, "__dict__", ()):
            return vars(owner)[_CALL_SITE], package
    return "", builder
