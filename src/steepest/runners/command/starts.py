"""Turns runs into starts of the command, and has them made here, by workers or on a cluster."""

import hashlib
import math
import os
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from steepest.errors import SteepestError
from steepest.execution.dispatch import dispatch
from steepest.execution.jobs import Ended, Job
from steepest.execution.site import Site
from steepest.execution.workers import LocalWorkers, thread_variables
from steepest.files import safe_name
from steepest.records import Planned
from steepest.runners.command.inside.orders import Orders, Swap
from steepest.runners.command.launching import OUT, Finished, Launcher
from steepest.seeds import derive

if TYPE_CHECKING:
    from steepest.runners.command.command import Command

OWN_SEED = derive(0, "repeat", 0)  # in the first repeat of the default study, the script keeps its own seeds


@dataclass(frozen=True, eq=False, kw_only=True)
class Start(Job):
    arguments: list[str]
    variables: dict[str, str]
    orders: Orders
    home: Path


@dataclass
class _Left(Ended):
    finished: Finished | None = None


@dataclass
class _Assignment:
    launcher: Launcher
    picks_device: bool  # otherwise the script sees all devices, as it does alone
    variables: dict[str, str] = field(default_factory=dict)

    def arrive(self, device: torch.device) -> "_Assignment":
        return self

    def do(self, job: Job, device: torch.device) -> Ended:
        assert isinstance(job, Start)
        variables = self.variables | (_showing_only(device) if self.picks_device else {}) | job.variables
        return _Left([], finished=self.launcher.launch(job.arguments, variables, job.orders, job.home))


def _showing_only(device: torch.device) -> dict[str, str]:
    if device.type == "cpu":
        return {"CUDA_VISIBLE_DEVICES": ""}
    if device.type != "cuda" or device.index is None:
        return {}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return {"CUDA_VISIBLE_DEVICES": visible.split(",")[device.index] if visible else str(device.index)}


class Starter:
    def __init__(self, command: "Command", site: Site, outputs: Path) -> None:
        self.command, self.site, self.outputs = command, site, outputs
        self.launcher = Launcher(Path(command.folder), outputs)
        self.executor = site.executor if site.is_asked_for else None
        self.is_local = not self.executor or isinstance(self.executor, LocalWorkers)
        keeps_threads = site.has_default_threads and not self.executor
        threads = {} if keeps_threads else thread_variables(site.threads)
        self.assignment = _Assignment(self.launcher, self.is_local and not site.has_default_device, threads)
        self.is_assigned, self.patience = False, math.inf

    def plan(self, run: Planned, key: str, swap: Swap | None, tryouts: Mapping[str, Swap] | None = None) -> Start:
        decisive = key, run.seed, run.steps, sorted(run.settings.items())
        digest = hashlib.sha256(ascii(decisive).encode()).hexdigest()[:6]
        label = "probe" if tryouts is not None else f"{run.stage}-{run.repeat}-{run.trial}-{digest}"
        home = self.outputs / safe_name(run.name) / label
        seed = run.seed % 2**31  # a script may add its rank, or keep it in 32 signed bits
        values: dict[str, Any] = {"seed": seed, "steps": run.steps or self.command.steps, "out": home / OUT}
        values |= {} if self.command.replaces else {"optimizer": run.name, **run.settings}
        arguments, variables = self.command.filled(values)
        shift = 0 if "seed" in self.command.placeholders else (run.seed - OWN_SEED) % 2**32
        orders = Orders(seed, shift, swap, swap == Swap(), None if tryouts is None else dict(tryouts), self.patience)
        return Start((run,), arguments=arguments, variables=variables, orders=orders, home=home)

    def one(self, start: Start) -> Finished:
        ended: list[Finished | str] = []
        self.each([start], lambda _, finished: ended.append(finished), self.is_local)
        if isinstance(ended[0], str):
            raise SteepestError(ended[0])
        return ended[0]

    def each(
        self, starts: Sequence[Start], finish: Callable[[Start, Finished | str], None], here: bool = False
    ) -> None:
        """`finish` is given what each start showed, or how its worker was lost."""

        def note(job: Job, ended: Ended) -> None:
            assert isinstance(job, Start)
            finish(job, getattr(ended, "finished", None) or str(ended.outcomes[0].error))

        if here or self.executor is None:
            for start in starts:
                note(start, self.assignment.do(start, self.site.device))
            return
        if not self.is_assigned:
            self.executor.assign(self.assignment)
            self.is_assigned = self.is_local
        try:
            dispatch(deque(starts), self.executor, note, note)
        finally:
            for start in starts:
                self.launcher.halt(start.home)
