"""The parent of a run's processes. It ends them all when its input closes, so they never outlive the driver.

Reads one line of JSON, and prints one: `{"status": …}`, `{"unstartable": …}` or `{"no_overlay": …}`.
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

from steepest.runners.command import overlay

GRACE_SECONDS = 2.0
_PR_SET_CHILD_SUBREAPER = 36


def supervise(arguments: list[str], folder: str, environment: dict[str, str], output: str, layers: Any) -> Any:
    with open(output, "ab") as file:
        if layers is not None:
            try:
                overlay.cover(folder, **layers)
            except OSError as error:
                return {"no_overlay": str(error)}
        if sys.platform == "linux":  # orphans become ours
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            process = subprocess.Popen(
                arguments, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file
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
    if not dismissed.is_set():  # such as a `tee` that has more to write
        _wait_for_descendants()
    for end in psutil.Process.terminate, psutil.Process.kill, psutil.Process.kill:
        for descendant in _descendants():
            with suppress(psutil.Error):
                end(descendant)
        _wait_for_descendants()
    return {"status": status}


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
