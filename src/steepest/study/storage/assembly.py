"""From a stored plan to a study's record. Of a grid, only complete repeats count, and each look at them is noted."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from steepest.records import PILOT, UNTRAINED, Run, StudyRecord
from steepest.stats import FEWEST_REPEATS
from steepest.study.storage.log_scale import logged
from steepest.study.storage.release_0_2.summary import summarize_budgeted
from steepest.study.storage.store import Store

_GRIDS = "grid", "cells"


def assemble(store: Store, note_look: bool = False) -> tuple[StudyRecord, list[Run]]:
    """Return the folder's study, and the runs that have ended in repeats that are not complete.

    With `note_look`, remember at how many repeats it was judged: a later verdict at another number is a second look.
    """
    scope, record, runs = store.load_plan()
    is_grid, repeats, ahead = record.design["kind"] in _GRIDS, _Repeats(runs), []
    complete = repeats.shared_by_all(repeats.done)
    for run in runs:
        if run.outcome is None:
            continue
        if record.scale == "log":
            run = replace(run, outcome=logged(run.outcome, record.task.metric))
        if is_grid and run.repeat >= complete:
            ahead.append(run)
        elif run.optimizer == UNTRAINED:
            record.untrained.append(run.outcome)
        else:
            (record.pilot if is_grid and run.repeat == PILOT else record.runs).append(run)
    if record.design["kind"] == "budgeted":
        record.summary = summarize_budgeted(record)
    if is_grid:
        record.planned_repeats = repeats.shared_by_all(repeats.goal) or record.planned_repeats
        in_pairs = repeats.shared_by_pairs(repeats.done)
        looks = {*store.recall(scope, "looks", []), complete, *in_pairs, *repeats.shared_by_pairs(repeats.goal)}
        record.sequential = complete < record.planned_repeats or sum(n >= FEWEST_REPEATS for n in looks) > 1
        if note_look:  # Any two of a paper's cells may have been compared over the repeats that they share.
            _add_looks(store, scope, in_pairs if record.design["kind"] == "cells" else [complete])
    return record, ahead


def note_cut_short(store: Store) -> None:
    """Count the length of a grid that is about to be replaced as a look, or a shorter one would hide a chosen stop."""
    if store.has_rows("study"):
        scope, record, runs = store.load_plan()
        if record.design["kind"] in _GRIDS:
            repeats = _Repeats(runs)
            seen = [name for name in repeats.waiting - {UNTRAINED} if repeats.done[name] >= FEWEST_REPEATS]
            _add_looks(store, scope, [repeats.goal[name] for name in seen])


def _add_looks(store: Store, scope: str, looks: Iterable[int]) -> None:
    store.remember(scope, "looks", sorted({*store.recall(scope, "looks", []), *looks}))


class _Repeats:
    """How many repeats each optimizer of a grid has `done`, with no gap, and its `goal`. A paper's goals differ."""

    def __init__(self, runs: Iterable[Run]) -> None:
        planned, unfinished = defaultdict[str, set[int]](set), defaultdict[str, set[int]](set)
        self.failed = set()
        for run in (run for run in runs if run.repeat != PILOT):
            planned[run.optimizer].add(run.repeat)
            if run.outcome is None:
                unfinished[run.optimizer].add(run.repeat)
            elif run.outcome.status == "failed" and run.optimizer != UNTRAINED:
                self.failed.add(run.optimizer)
        done = {name: min(set(range(len(own) + 1)) - (own - unfinished[name])) for name, own in planned.items()}
        self.goal = {name: max(own) + 1 if unfinished[name] else done[name] for name, own in planned.items()}
        self.done = {name: min(n, done.get(UNTRAINED, n)) for name, n in done.items()}
        self.waiting = {name for name in done if self.done[name] < self.goal[name]}

    def shared_by_all(self, repeats: dict[str, int]) -> int:
        """An optimizer that has failed is not judged, so once it has stopped it holds nobody back."""
        going = [n for name, n in repeats.items() if name not in self.failed or name in self.waiting]
        return min(going or repeats.values(), default=0)

    def shared_by_pairs(self, repeats: dict[str, int]) -> list[int]:
        """Return each number of repeats that some two optimizers share."""
        return sorted(n for name, n in repeats.items() if name != UNTRAINED and name not in self.failed)[:-1]
