"""Two published comparisons of optimizers, run as ordinary studies and set beside their printed figures."""

from collections.abc import Callable, Collection, Iterable
from contextlib import closing
from functools import partial
from inspect import signature
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steepest.errors import SteepestError, require_count, unknown
from steepest.files import DEFAULT_FOLDER, SUITE_FILE
from steepest.papers.protocols import PAPERS, Paper, pick_columns
from steepest.study.storage import folders

if TYPE_CHECKING:
    from steepest.papers.reproduction import Reproduction

__all__ = ["PAPERS", "reproduce"]

_SITE_OPTIONS = "workers", "threads", "device", "precision", "cluster", "fast", "compile"
_OPTIONS = *_SITE_OPTIONS, "seed", "baseline", "time", "dry_run", "callbacks", "progress"


def reproduce(
    paper: str,
    *,
    tables: int | Iterable[int] | None = None,
    models: str | Iterable[str] | None = None,
    kinds: str | Iterable[str] | None = None,
    optimizers: str | Iterable[str] | None = None,
    repeats: int = 1,
    out: str | PathLike[str] | None = None,
    **options: Any,
) -> Any:
    """Run a paper's experiments with its settings, and write a report of all that `out` then holds.

    Args:
        paper: "soydaner2020" or "tato2018".
        tables: Only these of Soydaner's tables, 3 to 10.
        models: Only these models, such as "cnn1" or "cae2".
        kinds: Only these of "classification", "reconstruction" and "denoising".
        optimizers: Only these of the paper's optimizers.
        repeats: Runs of each cell. The papers made one; three or more give a verdict.
        out: The folder, by default steepest-runs/<paper>. Runs that it already holds are not made again.
        options: As for `compare`: `dry_run`, `seed`, `workers`, `device` and the like.

    Returns:
        A `Reproduction`; from a dry run, the `Costs` by column.
    """
    if paper not in PAPERS:
        raise unknown("paper", paper, PAPERS)
    if fixed := sorted(options.keys() & {"trials", "lr", "epochs", "schedule"}):
        raise SteepestError(f"The paper decides {fixed[0]}. To change it, compare optimizers on a built-in task.")
    if strange := sorted(options.keys() - _OPTIONS):
        raise unknown("option", strange[0], [*signature(reproduce).parameters, *_OPTIONS])
    require_count("repeats", repeats)
    protocol = PAPERS[paper]
    columns = pick_columns(protocol, {"table": _listed(tables), "model": _listed(models), "kind": _listed(kinds)})
    folder = DEFAULT_FOLDER / paper if out is None else Path(out).expanduser()
    folders.check_free(folder, SUITE_FILE, ["comparison.csv"])
    if not _has_columns(protocol, folders.suite_tasks(folder)):
        raise SteepestError(f"{folder} holds studies that are not of {paper}. Choose another folder.")

    return _run(protocol, columns, _listed(optimizers), repeats, folder, options)


def _run(paper: Paper, columns: Any, names: list[str], repeats: int, folder: Path, options: dict[str, Any]) -> Any:
    from steepest.comparison.costs import parse_time
    from steepest.comparison.options import CallOptions
    from steepest.comparison.progress import Display
    from steepest.comparison.studies import run_suite
    from steepest.contenders.tuning import Tuning
    from steepest.execution.site import open_site
    from steepest.papers import training
    from steepest.papers.reproduction import Reproduction
    from steepest.study.designs.choice import Plan

    picks = tuple(contender.name for contender in training.contenders(paper, names))
    plan = Plan(repeats=repeats, trials=0, seed=options.get("seed", 0), baseline=options.get("baseline"), picks=picks)
    seconds = parse_time(options.get("time"))
    tuning, display = Tuning(searches=False, schedule="constant"), Display(options.get("progress", True))
    with closing(open_site(**{name: options[name] for name in _SITE_OPTIONS if name in options})) as site:
        tasks: dict[str, Any] = training.tasks(columns)
        # All the paper's optimizers are entered, since only an entered one's finished runs are recognised.
        everyone = training.contenders(paper, ())
        callbacks, dry_run = options.get("callbacks", ()), options.get("dry_run", False)
        call = CallOptions(everyone, tuning, plan, site, display, seconds, callbacks, dry_run)
        return run_suite(tasks, folder, call, make=partial(Reproduction, paper))


def _listed(choice: Any) -> list[Any]:
    if choice is None:
        return []
    return list(choice) if isinstance(choice, Iterable) and not isinstance(choice, str) else [choice]


def _has_columns(paper: Paper, names: Collection[str]) -> bool:
    return set(names) <= {column.name for column in paper.columns}


def reproduction_class(tasks: Collection[str]) -> "Callable[..., Reproduction] | None":
    """Return the class that opens a suite of these tasks, if they are columns of one paper."""
    for paper in PAPERS.values():
        if tasks and _has_columns(paper, tasks):
            from steepest.papers.reproduction import Reproduction

            return partial(Reproduction, paper)
    return None
