"""An optimizer's entry in a study."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cache
from pathlib import Path
from typing import Any

from steepest.contenders.builtin_defaults import DEFAULTS
from steepest.contenders.catalog import GROUPS, OPTIMIZERS
from steepest.contenders.schedules import Schedule, check_schedule
from steepest.contenders.spaces import check_space
from steepest.errors import SteepestError, unknown
from steepest.origins import code_name
from steepest.user_files import is_reference, load_reference


@dataclass(frozen=True)
class Contender:
    """An optimizer to compare, with what to tune in it and what to keep fixed.

    For example, `Contender("adamw-fast", "adamw", fixed={"betas": (0.9, 0.95)}, space={"eps": [1e-8, 1e-6]})`.

    Args:
        name: What reports call it.
        optimizer: A built-in name, or any callable `(params, **hyperparameters)`.
        space: Hyperparameters to tune, each a frozen SciPy distribution or a list of choices. Unless `lr` is here or
            in `fixed`, the study finds a range for it.
        fixed: Hyperparameters that stay constant.
        groups: `groups(model)` gives the optimizer's parameters or parameter groups.
        schedule: A learning-rate schedule for this optimizer, in place of the study's.
    """

    name: str
    optimizer: str | Callable[..., Any]
    _: KW_ONLY
    space: Mapping[str, Any] | None = None
    fixed: Mapping[str, Any] | None = None
    groups: Callable[[Any], Any] | None = None
    schedule: Schedule | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise SteepestError(f"A contender's name must be some text, not {self.name!r}.")
        if isinstance(self.optimizer, str):
            if self.optimizer.lower() not in OPTIMIZERS:
                raise unknown("optimizer", self.optimizer, OPTIMIZERS)
        elif not callable(self.optimizer):
            raise SteepestError(
                f"{self.name}: pass an optimizer's class or name, not a {type(self.optimizer).__name__}."
            )
        for option in "space", "fixed":
            if not isinstance(getattr(self, option), Mapping | None):
                raise SteepestError(f"{self.name}: {option} must be a dict of hyperparameters.")
        check_space(self.name, self.space or {})
        if both := set(self.space or ()) & set(self.fixed or ()):
            raise SteepestError(f"{self.name}: {', '.join(sorted(both))} cannot be in both space and fixed.")
        if self.groups is not None and not callable(self.groups):
            raise SteepestError(f"{self.name}: groups must be a function of the model, as each run has its own.")
        if self.schedule is not None:
            check_schedule(self.schedule)

    @property
    def user_settings(self) -> set[str]:
        """The names of the hyperparameters that the user has set, here or through `functools.partial`."""
        return {*(self.fixed or ()), *(self.space or ()), *getattr(self.optimizer, "keywords", ())}

    @property
    def fixed_settings(self) -> dict[str, Any]:
        """`fixed`, on top of the settings that a built-in name stands for."""
        preset = OPTIMIZERS[self.optimizer.lower()].preset if isinstance(self.optimizer, str) else {}
        return {key: value for key, value in preset.items() if key not in (self.space or ())} | dict(self.fixed or {})

    @property
    def has_own_decay(self) -> bool:
        """Whether the user gave it a weight decay, which then stays in place of the study's or the script's."""
        return "weight_decay" in self.user_settings

    @property
    def factory(self) -> Callable[..., Any]:
        """The callable that builds the optimizer. For a built-in name, this imports torch."""
        if isinstance(self.optimizer, str):
            return optimizer_class(OPTIMIZERS[self.optimizer.lower()].class_name)
        return self.optimizer


def gather(optimizers: Any) -> list[Contender]:
    """Make contenders from names, groups of names, `file.py:name`, classes and contenders."""
    contenders: list[Contender] = []
    for contender in _expand("default" if optimizers is None else optimizers):
        if contender not in contenders:  # One may come twice, as in `-o papers -o adam`.
            contenders.append(contender)
    if not contenders:
        raise SteepestError("There are no optimizers to compare.")
    name, times = Counter(contender.name for contender in contenders).most_common(1)[0]
    if times > 1:
        raise SteepestError(f"{times} optimizers are called {name!r}. Name them apart with Contender(name, optimizer).")
    return contenders


def _expand(entry: Any, name: str | None = None) -> list[Contender]:
    if isinstance(entry, Contender):
        return [entry]
    if isinstance(entry, str):
        if is_reference(entry):
            return _expand(load_reference(entry), entry.rpartition(":")[2])
        if entry.lower() not in (*OPTIMIZERS, *GROUPS):
            raise unknown("optimizer", entry, [*OPTIMIZERS, *GROUPS])
        return [Contender(known, known) for known in GROUPS.get(entry.lower(), [entry.lower()])]
    if isinstance(entry, Mapping):
        return [Contender(key, optimizer) for key, optimizer in entry.items()]
    if hasattr(entry, "param_groups") and not isinstance(entry, type):
        raise SteepestError(f"Pass the class {type(entry).__name__}, not an instance: each run makes its own.")
    if callable(entry):
        return [Contender(name or getattr(getattr(entry, "func", entry), "__name__", type(entry).__name__), entry)]
    if isinstance(entry, Iterable):
        return [contender for part in entry for contender in _expand(part)]
    raise SteepestError(f"{entry!r} is not an optimizer: give a name, a class or a Contender.")


def optimizer_class(class_name: str) -> type:
    """Import a class of steepest.optim, and with it torch."""
    from steepest import optim

    return getattr(optim, class_name)


def code_digest(contender: Contender) -> str:
    """Hash the code that builds a contender's optimizer and its parameter groups."""
    if isinstance(contender.optimizer, str):
        class_name = OPTIMIZERS[contender.optimizer.lower()].class_name
    else:
        class_name = (code_name(contender.optimizer) or "").partition("steepest.optim.")[2]
    if class_name in DEFAULTS and contender.groups is None:
        return _builtin_digest(class_name)
    from steepest.identity.fingerprint import fingerprint

    return fingerprint((contender.factory, contender.groups))


@cache
def _builtin_digest(class_name: str) -> str:
    """Hash the file that defines a built-in class, without importing it."""
    sources = (file.read_bytes() for file in (Path(__file__).parents[1] / "optim" / "rules").glob("*.py"))
    (source,) = (source for source in sources if f"\nclass {class_name}(".encode() in source)
    return hashlib.sha256(class_name.encode() + source).hexdigest()
