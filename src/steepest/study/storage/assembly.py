"""From a stored plan to a study's record. Of a grid, only complete repeats count, and each look at them is noted."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count

from steepest.records import PILOT, UNTRAINED, Run, StudyRecord
from steepest.stats.verdict import FEWEST_REPEATS
from steepest.study.storage.log_scale import logged
from steepest.study.storage.release_0_2.summary import summarize_budgeted
from steepest.study.storage.store import NotBegunError, Shown, Store


def assemble(store: Store, note_look: bool = False) -> tuple[StudyRecord, list[Run]]:
    """The folder's study, and the runs that have ended in repeats that are not complete.

    With `note_look`, remember at how many repeats it was judged: a later verdict at another number is a second look.
    """
    shown = store.shown()
    record, ended = shown.record, [run for run in shown.runs if run.outcome is not None]
    if record.scale == "log":
        ended = [replace(run, outcome=logged(run.outcome, record.task.metric)) for run in ended]
    if not _is_grid(record):
        record.untrained = [run.outcome for run in ended if run.optimizer == UNTRAINED]
        record.runs = [run for run in ended if run.optimizer != UNTRAINED]
        if record.design["kind"] == "budgeted":
            record.summary = summarize_budgeted(record)
        return record, []
    completion, ahead = _Completion.of(shown), []
    complete, planned = completion.complete, completion.shared(completion.goal) or record.planned_repeats
    for run in ended:
        if run.repeat >= complete:
            ahead.append(run)
        elif run.optimizer == UNTRAINED:
            record.untrained.append(run.outcome)
        else:
            (record.pilot if run.repeat == PILOT else record.runs).append(run)
    counts = {
        *store.recall(shown.scope, "looks", []),
        complete,
        *completion.by_pairs(completion.done),
        *completion.by_pairs(completion.goal),
    }
    if note_look:  # of a paper's cells, any two may have been compared over the repeats that they share
        _add_looks(
            store, shown, completion.by_pairs(completion.done) if record.design["kind"] == "cells" else [complete]
        )
    sequential = complete < planned or sum(n >= FEWEST_REPEATS for n in counts) > 1
    return replace(record, planned_repeats=planned, sequential=sequential), ahead


def note_cut_short(store: Store) -> None:
    """Before a plan is replaced: its length counts as a look, or a shorter plan would hide a chosen stop."""
    with suppress(NotBegunError):
        if _is_grid((shown := store.shown()).record):
            completion = _Completion.of(shown)
            seen = (
                name for name in completion.waiting if name != UNTRAINED and completion.done[name] >= FEWEST_REPEATS
            )
            _add_looks(store, shown, (completion.goal[name] for name in seen))


def _is_grid(record: StudyRecord) -> bool:
    return record.design["kind"] in ("grid", "cells")


def _add_looks(store: Store, shown: Shown, looks: Iterable[int]) -> None:
    store.remember(shown.scope, "looks", sorted({*store.recall(shown.scope, "looks", []), *looks}))


@dataclass(frozen=True)
class _Completion:
    """How far each optimizer of the plan has come, and the untrained model. In a reproduction their goals differ."""

    done: dict[str, int]  # repeats from the first, with no gap, that have their untrained score too
    goal: dict[str, int]
    failed: set[str]

    @classmethod
    def of(cls, shown: Shown) -> "_Completion":
        ended, failed = defaultdict[str, dict[int, bool]](dict), set()
        for run in shown.runs:
            if run.repeat != PILOT:
                ended[run.optimizer][run.repeat] = (
                    ended[run.optimizer].get(run.repeat, True) and run.outcome is not None
                )
                if run.outcome is not None and run.outcome.status == "failed" and run.optimizer != UNTRAINED:
                    failed.add(run.optimizer)
        done = {name: next(n for n in count() if not each.get(n)) for name, each in ended.items()}
        goal = {name: done[name] if all(each.values()) else max(each) + 1 for name, each in ended.items()}
        return cls({name: min(n, done.get(UNTRAINED, n)) for name, n in done.items()}, goal, failed)

    @property
    def waiting(self) -> list[str]:
        return [name for name in self.done if self.done[name] < self.goal[name]]

    @property
    def complete(self) -> int:
        return self.shared(self.done)

    def shared(self, repeats: dict[str, int]) -> int:
        """One that has failed is not judged, so once it has stopped it holds nobody back."""
        stopped = self.failed.difference(self.waiting)
        going = [n for name, n in repeats.items() if name not in stopped]
        return min(going or repeats.values(), default=0)

    def by_pairs(self, repeats: dict[str, int]) -> list[int]:
        """Each number of repeats that some two optimizers share."""
        return sorted(n for name, n in repeats.items() if name != UNTRAINED and name not in self.failed)[:-1]
