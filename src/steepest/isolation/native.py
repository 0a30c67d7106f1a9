"""State that objects keep out of Python's sight, and how to put it back."""

import io
import queue
import random
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch

from steepest.origins import is_library_file

_COMMON = torch.Tensor, torch.nn.Module, dict, list, set, tuple  # These are most of what a snapshot meets.


def resetter(value: Any) -> Callable[[], object] | None:
    """Return a function that gives an object back its present native state, or None if it has no such state."""
    kind: Any = type(value)
    if issubclass(kind, _COMMON):
        return None
    if issubclass(kind, np.random.BitGenerator):
        return partial(setattr, value, "state", value.state)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return partial(value.setstate, value.getstate())
    if issubclass(kind, torch.Generator | np.random.RandomState):
        return partial(value.set_state, value.get_state())
    if issubclass(kind, queue.Queue):
        return partial(_set_queue, value, list(value.queue))
    if issubclass(kind, io.IOBase):
        with suppress(OSError, ValueError):  # The file may be closed, or a loop may be reading ahead in it.
            if value.seekable() and not value.writable():
                return partial(_set_place, value, value.tell())
    if kind is ContextVar:
        with suppress(LookupError):
            return partial(value.set, value.get())
    if kind.__module__ == "tokenizers" and hasattr(value, "truncation"):  # Each call of a tokenizer sets these.
        return partial(_set_tokenizer, value, value.padding, value.truncation)
    return None


def _set_place(file: io.IOBase, place: int) -> None:
    if not file.closed:
        file.seek(place)


def _set_queue(line: queue.Queue[Any], items: list[Any]) -> None:
    """Refill the queue, unless it may lead to another thread, which would get its items twice or never."""
    others = (frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident())
    if all(is_library_file(frame.f_code.co_filename) for top in others for frame, _ in traceback.walk_stack(top)):
        line.queue.clear()
        line.queue.extend(items)


def _set_tokenizer(tokenizer: Any, padding: dict[str, Any] | None, truncation: dict[str, Any] | None) -> None:
    tokenizer.enable_padding(**padding) if padding else tokenizer.no_padding()
    tokenizer.enable_truncation(**truncation) if truncation else tokenizer.no_truncation()
