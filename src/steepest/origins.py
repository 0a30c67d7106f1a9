"""Tells the user's own code from installed libraries."""

import os
import sys
import sysconfig
from functools import cache
from pathlib import Path
from types import ModuleType

_LIBRARY_ROOTS = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parent)


def is_library_file(file: str) -> bool:
    """Tell whether a source file belongs to Python, to steepest or to an installed package."""
    if file.startswith("<"):  # The code was typed at a prompt, or generated.
        return file.startswith("<frozen")
    folder, name = os.path.split(file)
    return _is_library_folder(folder) or name in _installed_in(folder)


@cache
def _is_library_folder(folder: str) -> bool:
    path = Path(folder).resolve()
    if not {"site-packages", "dist-packages"}.isdisjoint(Path(folder).parts):
        return True
    if any(map(path.is_relative_to, _LIBRARY_ROOTS)):
        return True
    return any(part.name in _installed_in(str(part.parent)) for part in (path, *path.parents))


@cache
def _installed_in(folder: str) -> set[str]:
    """Return the names that pip has put in a folder, as with `--target`. The user's own files may lie beside it."""
    if folder not in map(os.path.realpath, sys.path):
        return set()
    records = (record.read_text("utf-8") for record in Path(folder).glob("*.dist-info/RECORD"))
    return {line.partition(",")[0].partition("/")[0] for record in records for line in record.splitlines()}


def is_users(module: ModuleType | None) -> bool:
    """Tell whether a module is the user's own. None stands for one that was never registered, as no library is."""
    if module is None or module.__name__ == "__main__":
        return True
    # Some modules make up an answer to any attribute, so `vars` is asked.
    folders = getattr(vars(module).get("__spec__"), "submodule_search_locations", None) or ()
    path = next((path for path in (vars(module).get("__file__"), *folders) if isinstance(path, str)), "")
    return os.path.isabs(path) and not is_library_file(path)


def code_name(value: object) -> str | None:
    """Return how a program would refer to a class or function: by its library's module, or by its bare name."""
    name = getattr(value, "__name__", "")
    home = getattr(value, "__module__", None) or ""
    for module in "steepest.optim", "torch.optim", "torch.nn", home.partition(".")[0], home:
        if getattr(sys.modules.get(module), name, None) is value and not is_users(sys.modules[module]):
            return f"{module}.{name}"
    return name if name.isidentifier() else None
