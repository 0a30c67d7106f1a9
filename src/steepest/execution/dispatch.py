"""Goes once the script runner calls `Executor.run`."""

from typing import Any


def dispatch(jobs: Any, executor: Any, finish: Any, lose: Any) -> None:
    executor.run(executor.assigned, jobs, finish)
