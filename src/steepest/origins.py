"""Tells the user's own code from installed libraries."""

import os
import sys
import sysconfig
from functools import cache
from pathlib import Path
from types import ModuleType

_LIBRARY_ROOTS = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parent)


def is_library_file(file: str) -> bool:
    if file.startswith("<"):  # typed at a prompt, or generated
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
    return any(each.name in _installed_in(str(each.parent)) for each in (path, *path.parents))


@cache
def _installed_in(folder: str) -> set[str]:
    """What pip has put there, as with `--target`. The user's own files may lie beside it."""
    if folder not in map(os.path.realpath, sys.path):
        return set()
    records = (record.read_text("utf-8") for record in Path(folder).glob("*.dist-info/RECORD"))
    return {line.partition(",")[0].partition("/")[0] for record in records for line in record.splitlines()}


def is_users(module: ModuleType | None) -> bool:
    """None stands for a module that was never registered, which no library does."""
    if module is None or module.__name__ == "__main__":
        return True
    # Through `vars`: some modules make up an answer to any attribute.
    places = [
        vars(module).get("__file__"),
        *(getattr(vars(module).get("__spec__"), "submodule_search_locations", None) or ()),
    ]
    place = next((place for place in places if isinstance(place, str)), "")
    return os.path.isabs(place) and not is_library_file(place)


def code_name(value: object) -> str | None:
    """How a program would refer to a class or function: by its library's module, or by its bare name."""
    name = getattr(value, "__name__", "")
    home = getattr(value, "__module__", None) or ""
    for module in "steepest.optim", "torch.optim", "torch.nn", home.partition(".")[0], home:
        if getattr(sys.modules.get(module), name, None) is value and not is_users(sys.modules[module]):
            return f"{module}.{name}"
    return name if name.isidentifier() else None
