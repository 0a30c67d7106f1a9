"""Saves the leader's weights. Keeping every run's until the verdict is in would fill a disk."""

import hashlib
from dataclasses import replace
from pathlib import Path

from steepest.files import safe_name, write_atomically
from steepest.results import Results
from steepest.runners.task.runner import TaskRunner
from steepest.study.state import StudyState


def keep_weights(results: Results, state: StudyState, runner: TaskRunner) -> Path | None:
    """Those of its run that was best on validation data, in a file named after that run. None if it has no run."""
    if not (kept := [run for standing in results.analysis.ranked[:1] for run in standing.kept]):
        return None
    sign = results.study.task.sign
    best = max(kept, key=lambda run: sign * (run.outcome.val or 0))
    planned, identity = state.origin(best)
    digest = hashlib.sha256(identity.encode()).hexdigest()[:10]
    path = results.folder / "weights" / f"{safe_name(best.optimizer)}-{digest}.pt"
    if not path.exists():
        # Its best may be a tuning run, which ends before the final scoring that saves the weights.
        write_atomically(path, runner.weights(replace(planned, stage="confirm")))
    return path
