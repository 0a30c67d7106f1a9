"""Python imports this as it starts, since its folder leads PYTHONPATH: so it reaches through any launcher."""

import importlib.util
import os
import sys


def _load_steepest(home: str) -> None:
    """It is loaded by its path, so that the script's Python need not have it, and finds nothing else of ours."""
    spec = importlib.util.spec_from_file_location("steepest", os.path.join(home, "__init__.py"))
    assert spec is not None
    assert spec.loader is not None
    sys.modules["steepest"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["steepest"])
    importlib.import_module("steepest.runners.command.inside.start").start()


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]
    if sys.version_info < (3, 10):  # noqa: UP036  (A launcher may call any Python.)
        sys.stderr.write("steepest: " + sys.executable + " is older than Python 3.10, so nothing in it is replaced.\n")
    else:
        try:
            _load_steepest(os.path.normpath(os.path.join(here, *[os.pardir] * 4)))
        except Exception:  # Python would go on, and the script would train with its own optimizer, unguarded.
            sys.excepthook(*sys.exc_info())
            os._exit(1)

    ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):  # This one hides the user's own.
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, ours)


_start()
