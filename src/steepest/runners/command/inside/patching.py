"""Changes to the libraries of a script's process, made when it imports them."""

import functools
import sys
from collections import defaultdict
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any


class _Finder:
    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[Any], None]]] = defaultdict(list)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.waiting:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in others if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            wrap(spec.loader, "exec_module", self._execute)
        return spec

    def _execute(self, original: Callable[..., None], module: Any) -> None:
        original(module)
        for change in self.waiting.pop(module.__name__, ()):
            change(module)


_finder = _Finder()


def when_imported(name: str, change: Callable[[Any], None]) -> None:
    """Call `change` with the module of this name, once it has been imported."""
    if name in sys.modules:
        change(sys.modules[name])
        return
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _finder.waiting[name].append(change)


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Send calls of `owner.name` to `around`, with the original as the first argument."""
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: around(original, *args, **kwargs)))


def wrap_when_imported(module: str, path: str, around: Callable[..., Any]) -> None:
    """Apply `wrap` to a function such as "Optimizer.step", once its module has been imported."""
    *owners, name = path.split(".")
    when_imported(module, lambda found: wrap(functools.reduce(getattr, owners, found), name, around))
