"""Ends a worker whose run has stopped making steps. The timer is native, so it fires whoever holds the interpreter."""

import faulthandler
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

WIND_SECONDS = 0.5  # winding the timer starts a thread, which is too slow for every step
_watches: list[tuple[float, IO[Any]]] = []
_wound = 0.0


@contextmanager
def watched(patience: float | None, file: IO[Any]) -> Iterator[None]:
    """After `patience` seconds with no beat, write where the process is to `file`, and end it."""
    global _wound
    if patience is None:
        yield
        return
    _watches.append((patience, file))
    _wound = 0.0
    beat()
    try:
        yield
    finally:
        _watches.pop()
        faulthandler.cancel_dump_traceback_later()


def beat() -> None:
    """Tell the watchdog that the run has made a step."""
    global _wound
    if _watches and (now := time.monotonic()) > _wound + WIND_SECONDS:
        _wound, (patience, file) = now, _watches[-1]
        faulthandler.dump_traceback_later(patience + WIND_SECONDS, exit=True, file=file)
