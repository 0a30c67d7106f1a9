"""The parent of a run's processes. It ends them all when its input closes, so they never outlive the driver.

It reads the arguments of `supervise` as one line of JSON, and prints the result as JSON.
"""

import ctypes
import json
import math
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from steepest.runners.command.overlay import cover

GRACE_SECONDS = 2.0
LEASE_SECONDS = 30  # A killed run's ledger still covers what it wrote so long after its last sign of life.
TERMINAL_SIZE = 50, 160  # These are rows and columns.
_PR_SET_CHILD_SUBREAPER = 36


class Limits(NamedTuple):
    """After how many seconds a command is ended."""

    silence: float = math.inf  # It has hung if it prints nothing for so long.
    training: float = math.inf  # A dry run has seen enough so long after the first step.
    total: float = math.inf


def supervise(
    arguments: list[str], environment: dict[str, str], overlay: list[str], files: dict[str, str], limits: list[float]
) -> dict[str, Any]:
    """Run a command, and return its "status", "seconds" and "longest_silence", or else why it is "unstartable".

    Args:
        arguments: The program and its arguments.
        environment: All of its variables. It starts in the folder that PWD names.
        overlay: The arguments of `overlay.cover`, if there is to be an overlay.
        files: The paths of the run's "output", "journal" and "ledger", and of the file that asks for a "halt".
        limits: The fields of its `Limits`.
    """
    if sys.platform == "linux":  # Orphans become our children.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with open(files["output"], "ab") as output:
        try:
            if overlay:
                cover(*overlay)
            process = subprocess.Popen(
                arguments, cwd=environment["PWD"], env=environment, stdin=_terminal(), stdout=output, stderr=output
            )
        except OSError as error:
            return {"unstartable": error.strerror}
    began = time.perf_counter()
    silence = _wait(process, files, Limits(*limits), is_queued=Path(arguments[0]).name == "srun")
    status, seconds = process.returncode, time.perf_counter() - began
    if status is not None:  # A `tee` may have more to write.
        _wait_for_descendants()
    for end in psutil.Process.terminate, psutil.Process.kill, psutil.Process.kill:
        for descendant in _descendants():
            with suppress(psutil.Error):
                end(descendant)
        _wait_for_descendants()
    return {"status": status, "seconds": seconds, "longest_silence": silence}


def _wait(process: subprocess.Popen[bytes], files: dict[str, str], limits: Limits, is_queued: bool) -> float:
    """Wait until the command has ended or must be ended. Return the longest time for which it printed nothing."""
    dismissed, journal = threading.Event(), Path(files["journal"])
    signal.signal(signal.SIGTERM, lambda *_: dismissed.set())
    threading.Thread(target=_set_when_input_closes, args=[dismissed], daemon=True).start()
    printed, longest_silence = 0, 0.0
    began = last_printed = time.monotonic()
    deadline = began + limits.total
    while not (dismissed.is_set() or os.path.exists(files["halt"])) and process.poll() is None:
        time.sleep(min(0.01 + (time.monotonic() - began) / 200, 0.5))
        now, size = time.monotonic(), os.path.getsize(files["output"])
        is_queued = is_queued and not journal.exists()  # Waiting in Slurm's queue is no hang.
        longest_silence = max(longest_silence, now - last_printed)
        if size != printed or is_queued:
            printed, last_printed = size, now
        if limits.training < math.inf and journal.exists() and b'"sketch"' in journal.read_bytes():
            deadline = min(deadline, now + limits.training)
        if now - last_printed > limits.silence or now > deadline:
            break
        with suppress(FileNotFoundError):
            os.utime(files["ledger"], (time.time() + LEASE_SECONDS,) * 2)
    return longest_silence


def _set_when_input_closes(event: threading.Event) -> None:
    os.read(0, 1)
    event.set()


def _terminal() -> int:
    """Open an input that has a size, as `stty size` needs, and at which a question gets no answer, not a long wait."""
    if sys.platform == "win32":
        return subprocess.DEVNULL
    import termios

    keyboard, terminal = os.openpty()
    termios.tcsetwinsize(terminal, TERMINAL_SIZE)
    os.write(keyboard, b"\x04" * 1000)  # Each of these ends the input for one read.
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
    answer = supervise(*json.loads(sys.stdin.buffer.readline()))
    with suppress(BrokenPipeError):
        os.write(1, json.dumps(answer).encode())
