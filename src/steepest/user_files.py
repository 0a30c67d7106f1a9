"""Loads a task or an optimizer that the user names as `file.py:name`."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from steepest.errors import SteepestError, blame, unknown
from steepest.origins import is_users

_LOADED: dict[str, tuple[Path, bytes]] = {}  # Each module that was imported here has its file, as that was then.


def is_reference(text: str) -> bool:
    """Return whether `text` names something in a Python file, rather than something built in."""
    return text.endswith(".py") or ".py:" in text


def load_reference(text: str) -> Any:
    """Return the object that `text` names as `file.py:name`. That file may import the files beside it."""
    file, _, name = text.rpartition(":") if ".py:" in text else (text, "", "")
    if not name:
        raise SteepestError(f"Say what to take from {file}, as in {file.rstrip(':')}:name.")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise SteepestError(f"There is no file {file}.")
    module = _imported(path)
    if not hasattr(module, name):
        raise unknown(f"name in {path.name},", name, [known for known in vars(module) if not known.startswith("_")])
    return getattr(module, name)


def _imported(path: Path) -> ModuleType:
    # In a notebook, a file may have been edited since it was imported.
    if any(not file.is_file() or file.read_bytes() != text for file, text in _LOADED.values()):
        while _LOADED:
            sys.modules.pop(_LOADED.popitem()[0], None)
    for name, (file, _) in _LOADED.items():
        if file == path and name in sys.modules:
            return sys.modules[name]
    # The module gets its own name if that is free, so that a neighbour that imports it gets the same one.
    name = path.stem.replace(".", "_")
    while name in sys.modules:
        name += "_"
    before = set(sys.modules)
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        with blame(f"Importing {path.name}"):
            spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        for added in sys.modules.keys() - before:
            if is_users(sys.modules[added]) and (source := getattr(sys.modules[added], "__file__", None)):
                _LOADED[added] = Path(source), Path(source).read_bytes()
    return module
