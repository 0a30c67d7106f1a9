"""Tells a run's inputs from the other files and environment variables that its process reads.

A script's own process imports this module, so it needs only the standard library of Python 3.10.
"""

import os
import re
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

SYSTEM_FOLDERS = (
    *("/proc/", "/sys/", "/etc/", "/run/", "/dev/fd/", "/var/lib/", "/var/run/", "/var/spool/"),
    *("/usr/bin/", "/usr/lib/", "/usr/share/", "/usr/local/cuda"),
)
_SETTINGS_AT_HOME = ".aws", ".azure", ".config", ".gitconfig", ".kube", ".ssh", ".databrickscfg", ".comet.config"
_CACHES_AT_HOME = (
    *(".cache", ".triton", ".nv", ".keras", ".matplotlib", ".netrc", ".config/wandb", ".config/Ultralytics"),
    *(".local/share/wandb", "Library/Caches"),
)
_CACHE_VARIABLES = (
    *("HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_EXTENSIONS_DIR"),
    *("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "NUMBA_CACHE_DIR", "WANDB_CACHE_DIR", "MPLCONFIGDIR"),
)
_HOME_VARIABLES = "XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME"
_CACHES_WITHIN = "hub", "modules", "xet", "huggingface", "torch", "wandb", "matplotlib", "triton", "steepest"


def cache_folders(variables: Mapping[str, str]) -> list[str]:
    """Return the places where libraries keep what they can make or fetch again, under these environment variables."""
    places = [os.path.expanduser(f"~/{name}") for name in _CACHES_AT_HOME]
    places += filter(os.path.isabs, (variables.get(name, "") for name in _CACHE_VARIABLES))
    for place in filter(os.path.isabs, (variables.get(name, "") for name in _HOME_VARIABLES)):
        # People point these variables at a whole scratch disk, which holds their checkpoints too.
        is_only_cache = re.search("cache|hf|hugging|torch", os.path.basename(os.path.normpath(place)).lower())
        places += [place] if is_only_cache else [os.path.join(place, name) for name in _CACHES_WITHIN]
    return [*{*map(os.path.normpath, places), *map(os.path.realpath, places)}]


def ignored_folders() -> tuple[str, ...]:
    """Return the beginnings of the paths that are never inputs: the system, Python, steepest and the user's logins."""
    code = os.path.dirname(os.__file__), os.path.dirname(os.path.dirname(__file__))
    settings = (os.path.join(os.path.expanduser("~"), name) for name in _SETTINGS_AT_HOME)
    return *SYSTEM_FOLDERS, *(os.path.join(folder, "") for folder in code), *settings


def source_of(path: str) -> str:
    """Return the source file of a compiled module, and any other path as it is."""
    if not (path.endswith(".pyc") and "__pycache__" in path):
        return path
    folder, _, name = path.rpartition("__pycache__" + os.sep)
    return folder + name.partition(".")[0] + ".py"


def is_search_for_modules() -> bool:
    """Return whether the listing of a folder that an audit hook has just seen is part of a search of `sys.path`."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if "importlib" in package or package == "pkg_resources":
            return True
        if package != "steepest" and package not in sys.stdlib_module_names:
            break
    return False


def watch_variables(note: Callable[[str], None]) -> Callable[[], None]:
    """Call `note` with each environment variable that this process reads, until the returned function is called.

    A copy of all the variables, which asks for each of them in their order, says nothing about any of them.
    """
    kind: Any = type(os.environ)
    original_iterate, original_read = kind.__iter__, kind.__getitem__
    being_copied: deque[str] = deque()

    def iterate(environ: Any) -> Iterator[Any]:
        being_copied.clear()
        being_copied.extend(original_iterate(environ))
        return original_iterate(environ)

    def read(environ: Any, name: Any) -> Any:
        # Noting a variable would break the graph of a model that is being compiled.
        if not getattr(sys.modules.get("torch.compiler"), "is_dynamo_compiling", bool)():
            if being_copied and being_copied[0] == name:
                being_copied.popleft()
            elif isinstance(name, str):
                note(name)
        return original_read(environ, name)

    def stop() -> None:
        kind.__iter__, kind.__getitem__ = original_iterate, original_read

    kind.__iter__, kind.__getitem__ = iterate, read
    return stop
