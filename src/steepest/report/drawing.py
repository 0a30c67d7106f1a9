"""Draws charts in a child process, because the chart library ends its own process when it cannot reserve memory.

That happens under `ulimit -v`, which cluster schedulers set. The child is kept, as its engine takes a second to start.
"""

import atexit
import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

from steepest.errors import SteepestError

# The child reads a chart on each line, and answers with its SVG on a line. It ends when its parent does.
_CHILD = """
import json, sys, vl_convert
for line in sys.stdin:
    print(json.dumps(vl_convert.vegalite_to_svg(json.loads(line), allowed_base_urls=[])), flush=True)
"""
_children: dict[int, subprocess.Popen[bytes]] = {}  # By the parent's id, as a fork must not use its parent's child.
_lock = threading.Lock()


class DrawingError(SteepestError):
    """The chart library could not draw."""


def draw(spec: dict[str, Any]) -> str:
    """Draw a Vega-Lite chart as SVG, with no browser and no network."""
    request = json.dumps(spec).encode() + b"\n"
    with _lock:
        try:
            child = _child()
            assert child.stdin is not None
            assert child.stdout is not None
            child.stdin.write(request)
            child.stdin.flush()
            return str(json.loads(child.stdout.readline()))
        except (OSError, ValueError) as error:
            _stop()
            raise DrawingError(
                "The charts could not be drawn. The chart library fails where virtual memory is limited, as by "
                "`ulimit -v`: write the report again without that limit."
            ) from error
        except KeyboardInterrupt:
            _stop()  # Its late answer would be taken for that to the next chart.
            raise


def _child() -> subprocess.Popen[bytes]:
    if os.getpid() not in _children:
        # In a session of its own, it survives the Ctrl-C after which a study writes its report.
        _children[os.getpid()] = subprocess.Popen(
            [sys.executable, "-P", "-c", _CHILD],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    return _children[os.getpid()]


@atexit.register
def _stop() -> None:
    if child := _children.pop(os.getpid(), None):
        with suppress(OSError), child:
            child.kill()
