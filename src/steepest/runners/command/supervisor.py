"""The parent of a run's processes. It ends them all when its input closes, so they never outlive the driver.

Reads one line of JSON, and prints one: `{"status": …}` or `{"unstartable": …}`.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Any

import psutil

from steepest.runners.command.overlay import cover

GRACE_SECONDS = 2.0
TERMINAL_SIZE = 50, 160  # rows and columns
_PR_SET_CHILD_SUBREAPER = 36


def supervise(arguments: list[str], environment: dict[str, str], output: str, overlay: list[str]) -> Any:
    with open(output, "ab") as file:
        if sys.platform == "linux":  # Orphans become our children.
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            if overlay:
                cover(*overlay)
            process = subprocess.Popen(
                arguments, cwd=environment["PWD"], env=environment, stdin=_terminal(), stdout=file, stderr=file
            )
        except OSError as error:
            return {"unstartable": error.strerror}
    ended, dismissed = threading.Event(), threading.Event()

    def dismiss(*_: object) -> None:
        dismissed.set()
        ended.set()

    signal.signal(signal.SIGTERM, dismiss)
    for wait, then in (process.wait, ended.set), (lambda: os.read(0, 1), dismiss):
        threading.Thread(target=lambda wait=wait, then=then: (wait(), then()), daemon=True).start()
    ended.wait()
    status = process.returncode
    if not dismissed.is_set():  # A `tee` may have more to write.
        _wait_for_descendants()
    for end in psutil.Process.terminate, psutil.Process.kill, psutil.Process.kill:
        for descendant in _descendants():
            with suppress(psutil.Error):
                end(descendant)
        _wait_for_descendants()
    return {"status": status}


def _terminal() -> int:
    """Open an input that has a size, as `stty size` needs, and at which a question gets no answer, not a long wait."""
    if sys.platform == "win32":
        return subprocess.DEVNULL
    import termios

    keyboard, terminal = os.openpty()
    termios.tcsetwinsize(terminal, TERMINAL_SIZE)
    os.write(keyboard, b"\x04" * 1000)  # Each is the end of the input for one read.
    return terminal


def _descendants() -> list[psutil.Process]:
    living = []
    for descendant in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if descendant.status() != psutil.STATUS_ZOMBIE:
                living.append(descendant)
    return living


def _wait_for_descendants() -> None:
    deadline = time.monotonic() + GRACE_SECONDS
    while _descendants() and time.monotonic() < deadline:
        time.sleep(0.02)


if __name__ == "__main__":
    answer = supervise(**json.loads(sys.stdin.buffer.readline()))
    with suppress(BrokenPipeError):
        os.write(1, json.dumps(answer).encode())
