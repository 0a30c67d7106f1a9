"""Results from a folder. Reading one runs no code from it, and needs no torch."""

from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path

from steepest.contenders.resolved import ResolvedOptimizer
from steepest.errors import SteepestError
from steepest.files import STUDY_FILE
from steepest.records import Activity, usual_baseline
from steepest.results import Results, Suite
from steepest.study.building import build_as_tuned
from steepest.study.storage.assembly import assemble
from steepest.study.storage.folders import is_claimed, suite_tasks
from steepest.study.storage.release_0_2.summary import summarize_budgeted
from steepest.study.storage.store import NotBegunError, Store

# It makes a suite from its studies, its folder, and why each task that is left out could not be read.
SuiteMaker = Callable[[dict[str, Results], Path, dict[str, str]], Suite]


def read_results(
    store: Store, folder: Path | None, optimizers: Mapping[str, ResolvedOptimizer], note_look: bool = False
) -> Results:
    """Return the study that the store shows. It can build the user's own optimizers only if they are given here."""
    record, ahead = assemble(store, note_look)
    return Results(record, folder, partial(build_as_tuned, optimizers), ahead)


def load_study(folder: Path) -> Results:
    """Read one study's folder, with what the study is doing if it is running now."""
    with closing(Store(folder)) as store:
        results = read_results(store, folder, {})
        if (activity := store.recall("", "activity")) and is_claimed(folder):
            results.study.activity = Activity(**activity)
    return results


def of_latest_command(studies: dict[str, Results], folder: Path, unreadable: dict[str, str]) -> Suite:
    """Make a suite of the latest command's studies. Tasks run in order, so later ones may be of an older command."""
    command = next(iter(studies.values())).study.command
    studies = {name: results for name, results in studies.items() if results.study.command == command}
    for study in (results.study for results in studies.values()):
        if study.design["kind"] == "budgeted" and study.baseline is None:  # Release 0.2 left the gaps to the suite.
            study.baseline = usual_baseline([facts.name for facts in study.contenders])
            study.summary = summarize_budgeted(study)
    pending = [name for name in suite_tasks(folder) if name not in {*studies, *unreadable}]
    return Suite(studies, folder, unreadable, pending)


def load_suite(folder: Path, make: SuiteMaker, at_hand: Mapping[str, Results] | None = None) -> Suite:
    """Read a suite's studies, but for those `at_hand`. One that has not begun, or is damaged, hides no other."""
    studies, unreadable = {}, {}
    for name, subfolder in suite_tasks(folder).items():
        try:
            if (subfolder / STUDY_FILE).is_file():
                studies[name] = (at_hand or {}).get(name) or load_study(subfolder)
        except NotBegunError:
            continue
        except SteepestError as error:
            unreadable[name] = str(error)
    if not studies:
        absent = f"There is no study in {folder}. `steepest compare` stores one, and `steepest judge` does not."
        raise SteepestError(" ".join(unreadable.values()) or absent)
    return make(studies, folder, unreadable)
