"""Results from a folder. Reading one runs no code from it, and needs no torch."""

from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from steepest.errors import SteepestError
from steepest.files import STUDY_FILE
from steepest.records import Activity
from steepest.results import Results, Suite
from steepest.study.building import Builder
from steepest.study.storage.assembly import assemble
from steepest.study.storage.folders import is_claimed, suite_tasks
from steepest.study.storage.store import NotBegunError, Store

if TYPE_CHECKING:
    from steepest.contenders.resolved import ResolvedOptimizer

# Makes a suite from its studies, its folder, and why each task that is left out could not be read.
SuiteMaker = Callable[[dict[str, Results], Path, dict[str, str]], Suite]


def read_results(
    store: Store, folder: Path | None, entrants: Mapping[str, "ResolvedOptimizer"], note_look: bool = False
) -> Results:
    """The study that the store shows. It can build the user's own optimizers only if they are among `entrants`."""
    record, ahead = assemble(store, note_look)
    return Results(record, folder, Builder(entrants), ahead)


def load_study(folder: Path) -> Results:
    with closing(Store(folder)) as store:
        results = read_results(store, folder, {})
        if (activity := store.recall("", "activity")) and is_claimed(folder):
            results.study.activity = Activity(**activity)
    return results


def of_latest_command(studies: dict[str, Results], folder: Path, unreadable: dict[str, str]) -> Suite:
    """Tasks run in order, so the first is of the latest command. Later ones may still hold an earlier one's study."""
    command = next(iter(studies.values())).study.command
    studies = {name: each for name, each in studies.items() if each.study.command == command}
    pending = [name for name in suite_tasks(folder) if name not in {*studies, *unreadable}]
    return Suite(studies, folder, unreadable, pending)


def load_suite(folder: Path, make: SuiteMaker, at_hand: Mapping[str, Results] | None = None) -> Suite:
    """One task that has not begun, or cannot be read, does not hide the others."""
    studies, unreadable = {}, {}
    for name, place in suite_tasks(folder).items():
        try:
            if (place / STUDY_FILE).is_file():
                studies[name] = (at_hand or {}).get(name) or load_study(place)
        except NotBegunError:
            continue
        except SteepestError as error:
            unreadable[name] = str(error)
    if not studies:
        raise SteepestError(" ".join(unreadable.values()) or f"There is no study in {folder}.")
    return make(studies, folder, unreadable)
