"""Results from a folder. Reading one runs no code from it, and needs no torch."""

import os
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steepest.contenders.schedules import schedule
from steepest.contenders.spaces import as_json
from steepest.errors import SteepestError
from steepest.files import STUDY_FILE
from steepest.records import ContenderFacts
from steepest.results import Results, Suite
from steepest.study.folders import suite_tasks
from steepest.study.store import NotBegunError, open_store

if TYPE_CHECKING:
    from steepest.study.entrants import Entrant


def load(folder: str | os.PathLike[str]) -> Results | Suite:
    """The results in a study's or a suite's folder, as far as they have come: it may still be running."""
    path = Path(folder).expanduser()
    if (path / STUDY_FILE).is_file():
        return _study(path)
    return load_suite(path)


def load_suite(folder: Path, at_hand: Mapping[str, Results] | None = None) -> Suite:
    """One task that has not begun, or cannot be read, does not hide the others."""
    tasks, studies, unreadable = suite_tasks(folder), {}, {}
    for name, place in tasks.items():
        try:
            if (place / STUDY_FILE).is_file():
                studies[name] = (at_hand or {}).get(name) or _study(place)
        except NotBegunError:
            continue
        except SteepestError as error:
            unreadable[name] = str(error)
    if not studies:
        raise SteepestError(" ".join(unreadable.values()) or f"There is no study in {folder}.")
    if (kind := suite_class(folder)) is not Suite:
        return kind(studies, folder, unreadable)
    # Tasks run in order, so the first is of the latest command. Later ones may still hold an earlier command's study.
    command = next(iter(studies.values())).study.command
    studies = {name: each for name, each in studies.items() if each.study.command == command}
    return Suite(studies, folder, unreadable, [name for name in tasks if name not in {*studies, *unreadable}])


def suite_class(folder: Path) -> Callable[..., Suite]:
    """A reproduction must come back as one, or saving it would replace its report with a plain suite's."""
    from steepest.papers import reproduction_class  # the one import from a higher layer

    return reproduction_class(suite_tasks(folder)) or Suite


def _study(folder: Path) -> Results:
    with open_store(folder) as store:
        study, ahead = store.read()
    return Results(study, folder, Builder({}), ahead)


class Builder:
    """Makes an optimizer and its scheduler as tuned. The user's own code is at hand only straight after `compare`."""

    def __init__(self, entrants: Mapping[str, "Entrant"]) -> None:
        self.entrants = entrants

    def __call__(self, facts: ContenderFacts, recommended: dict[str, Any], model: Any, steps: int) -> tuple[Any, Any]:
        hyperparameters = {name: tuple(v) if isinstance(v, list) else v for name, v in recommended.items()}
        if entrant := self.entrants.get(facts.name):
            for name, choices in entrant.space.items():  # the choices themselves, in place of their JSON
                if isinstance(choices, list):
                    matches = (choice for choice in choices if as_json(choice) == recommended[name])
                    hyperparameters[name] = next(matches, hyperparameters[name])
            optimizer = entrant.recipe.build(model, hyperparameters | entrant.fixed)
        else:
            optimizer = _stock_recipe(facts, hyperparameters).build(model, hyperparameters)
        if facts.has_modes:
            optimizer.train()
        return optimizer, schedule(optimizer, facts.schedule, steps=steps)


def _stock_recipe(facts: ContenderFacts, hyperparameters: dict[str, Any]) -> Any:
    """Only these two modules' optimizers: a name in a file must not decide what gets imported or called."""
    import torch

    from steepest.contenders.recipe import PARAMETERS, Recipe

    module, _, name = facts.factory.rpartition(".")
    literal = not any(isinstance(value, str) and value.startswith("<") for value in hyperparameters.values())
    if module in ("steepest.optim", "torch.optim") and facts.parameters in PARAMETERS and literal:
        factory = getattr(import_module(module), name, None)
        if isinstance(factory, type) and issubclass(factory, torch.optim.Optimizer):
            return Recipe(factory, facts.parameters, facts.schedule)
    raise SteepestError(
        f"{facts.name} needs your own code, which a folder does not hold. Call compare() again as before: it redoes "
        "no run, and its results can build it."
    )
