"""Ends a worker whose run has stopped making steps. The timer is native, so it fires whoever holds the interpreter."""

import faulthandler
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

RESET_SECONDS = 0.5  # Setting the timer starts a thread, which is too slow for every step.
_watches: list[tuple[float, IO[Any]]] = []
_last_reset = 0.0


@contextmanager
def watched(patience: float | None, file: IO[Any]) -> Iterator[None]:
    """After `patience` seconds with no beat, write where the process is to `file`, and end it."""
    global _last_reset
    if patience is None:
        yield
        return
    _watches.append((patience, file))
    _last_reset = 0.0
    beat()
    try:
        yield
    finally:
        _watches.pop()
        faulthandler.cancel_dump_traceback_later()


def beat() -> None:
    """Tell the watchdog that the run has made a step."""
    global _last_reset
    if _watches and (now := time.monotonic()) > _last_reset + RESET_SECONDS:
        _last_reset, (patience, file) = now, _watches[-1]
        faulthandler.dump_traceback_later(patience + RESET_SECONDS, exit=True, file=file)
