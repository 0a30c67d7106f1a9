"""Turns runs into starts of the command, and has them made here, by workers or on a cluster."""

import hashlib
import logging
import os
import re
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from steepest.errors import SteepestError
from steepest.execution.dispatch import dispatch
from steepest.execution.jobs import Ended, Job
from steepest.execution.site import Site
from steepest.execution.workers import LocalWorkers, thread_variables
from steepest.files import safe_name
from steepest.records import Planned
from steepest.runners.command import checks
from steepest.runners.command.command import Command
from steepest.runners.command.file_kinds import OUTPUTS
from steepest.runners.command.inputs import Inputs
from steepest.runners.command.inside.marks import OUT
from steepest.runners.command.inside.orders import ChildConfig, Swap
from steepest.runners.command.launchers import check_reached, uses_srun
from steepest.runners.command.launching import NO_LIMITS, Finished, Launcher, Limits, halt
from steepest.runners.command.outcomes import label_of, why_unfinished
from steepest.runners.command.resuming import stop_for
from steepest.runners.command.snapshot import remove
from steepest.seeds import derive

logger = logging.getLogger(__name__)

OWN_SEED = derive(0, "repeat", 0)  # In the first repeat of the default study, the script keeps its own seeds.
FIRST_PATIENCE = 24 * 3600  # Until a run has ended, only so many seconds of silence are a hang.
_BUSY_PORT = re.compile(rb"(?i)address already in use|EADDRINUSE|port \S+ is (already )?in use")


@dataclass(frozen=True, eq=False, kw_only=True)
class Start(Job):
    """One start of the command."""

    arguments: list[str]
    variables: dict[str, str]
    config: ChildConfig
    home: Path
    limits: Limits = NO_LIMITS


@dataclass
class _EndedStart(Ended):
    finished: Finished | None = None


@dataclass
class _LaunchAssignment:
    launcher: Launcher
    picks_device: bool  # Otherwise the script sees all devices, as it does alone.
    variables: dict[str, str]

    def arrive(self, device: torch.device) -> "_LaunchAssignment":
        return self

    def do(self, job: Job, device: torch.device) -> Ended:
        assert isinstance(job, Start)
        return _EndedStart([], finished=self.launch(job, _showing_only(device) if self.picks_device else {})())

    def launch(self, start: Start, device_variables: Mapping[str, str]) -> Callable[[], Finished]:
        variables = self.variables | dict(device_variables) | start.variables
        return partial(self.launcher.launch, start.arguments, variables, start.config, start.home, start.limits)


def _showing_only(device: torch.device) -> dict[str, str]:
    if device.type == "cpu":
        return {"CUDA_VISIBLE_DEVICES": ""}
    if device.type != "cuda" or device.index is None:
        return {}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return {"CUDA_VISIBLE_DEVICES": visible.split(",")[device.index] if visible else str(device.index)}


class Starter:
    """Starts a study's runs. One that has already reached its end is read from its folder instead."""

    def __init__(self, command: Command, site: Site, study: Path, inputs: Inputs, ledgers: list[Path]) -> None:
        self.command, self.site, self.outputs, self.inputs = command, site, study / OUTPUTS, inputs
        self.executor = site.executor if site.is_asked_for else None
        self.workers = self.executor.workers if self.executor else 1
        self.is_local = site.slurm is None and (not self.executor or isinstance(self.executor, LocalWorkers))
        is_parent = not uses_srun(command.arguments, command.named_paths)
        launcher = Launcher(inputs.snapshot, ledgers, self.is_local and self.workers == 1, is_parent)
        threads = {} if site.has_default_threads and not self.executor else thread_variables(site.threads)
        self.assignment = _LaunchAssignment(launcher, self.is_local and not site.has_default_device, threads)
        self.is_assigned = False
        self.patience: float = FIRST_PATIENCE
        self.failed: set[Path] = set()  # These runs are trained again, though they reached their end.

    def plan(self, run: Planned, key: str, swap: Swap | None, probe_steps: dict[str, Swap] | None = None) -> Start:
        """Return the start of a run. The `key` tells apart whatever else the same settings and seed might train."""
        snapshot = self.inputs.snapshot
        steps = self.command.steps and (run.steps or self.command.steps)
        decisive = snapshot.home.name, key, run.seed, steps, swap and swap.short and swap.short.steps
        digest = hashlib.sha256(ascii((*decisive, sorted(run.settings.items()))).encode()).hexdigest()[:10]
        folder = self.outputs / safe_name(run.name)
        label = f"{run.stage}-{run.repeat}-{run.trial}" if probe_steps is None else "probe"
        # With other score options, a design may come to the same run as another trial.
        home = next(folder.glob(f"*-{digest}"), folder / f"{label}-{digest}")
        seed = run.seed % 2**31  # A script may add its rank, or keep it in 32 signed bits.
        values: dict[str, Any] = {"seed": seed, "steps": steps, "out": home / OUT}
        values |= {} if self.command.replaces else {"optimizer": run.name, **run.settings}
        arguments, variables = self.command.filled(values, snapshot.variables.get("PATH"))
        shift = 0 if "seed" in self.command.placeholders else (run.seed - OWN_SEED) % 2**32
        group = f"{self.command.name}-{snapshot.home.name}"
        tracked = label_of(run, group, self.command.replaces) if probe_steps is None else None
        config = ChildConfig(seed, shift, swap, probe_steps, label=tracked)
        return Start((run,), arguments=arguments, variables=variables, config=config, home=home)

    def one(self, start: Start) -> Finished:
        ended: list[Finished | str] = []
        self.each([start], lambda _, finished: ended.append(finished), is_alone=True)
        if isinstance(ended[0], str):
            raise SteepestError(ended[0])
        return ended[0]

    def each(
        self, starts: Sequence[Start], finish: Callable[[Start, Finished | str], None], is_alone: bool = False
    ) -> None:
        """Give `finish` what each start showed, or how its worker was lost."""
        is_alone = is_alone or self.assignment.launcher.is_alone
        alike: dict[str, list[Start]] = {}  # A grid may hold one run twice.
        for start in starts:
            alike.setdefault(start.home.name.rpartition("-")[2], []).append(start)
        due, crowded_out = [], []

        def note(start: Start, finished: Finished | str) -> None:
            if isinstance(finished, Finished):
                self._accept(finished)
                if not is_alone and why_unfinished(finished) and _BUSY_PORT.search(finished.output):
                    logger.info("The run in %s found its port in use, so it is started again alone.", start.home)
                    crowded_out.append(start)
                    return
            for each in alike[start.home.name.rpartition("-")[2]]:
                finish(each, finished)

        for start, *_ in alike.values():
            kept = None if start.home in self.failed else Finished.load(start.home)
            if kept is None or why_unfinished(kept):
                due.append(start)
            else:
                remove(self._job_folder(start))
                note(start, kept)
        self._launch(due, note, is_alone)
        is_alone = True
        for start in crowded_out:
            self._launch([start], note, is_alone)

    def _launch(self, starts: list[Start], note: Callable[[Start, Finished | str], None], is_alone: bool) -> None:
        def note_job(job: Job, ended: Ended) -> None:
            assert isinstance(job, Start)
            note(job, getattr(ended, "finished", None) or str(ended.outcomes[0].error))

        def with_limits(start: Start) -> Start:
            return replace(start, limits=start.limits._replace(silence=self.patience))

        if not starts:
            return
        if self.site.slurm is not None:
            jobs = {self._job_folder(start): with_limits(start) for start in starts}
            functions = {folder: self.assignment.launch(start, {}) for folder, start in jobs.items()}
            self.site.slurm.run(functions, lambda folder, finished: note(jobs[folder], finished))
        elif self.executor is None or (is_alone and self.is_local):
            for start in starts:
                note_job(start, self.assignment.do(with_limits(start), self.site.device))
        else:
            if not self.is_assigned:
                self.executor.assign(self.assignment)
                self.is_assigned = self.is_local
            try:
                dispatch(deque(map(with_limits, starts)), self.executor, note_job, note_job)
            finally:
                for start in starts:
                    halt(start.home)

    def _accept(self, finished: Finished) -> None:
        """Stop the study if the script has a fault, or if its inputs have changed. The run then does not count."""
        try:
            checks.check_any_run(finished, self.command.replaces)
            if finished.accesses or not self.inputs.is_settled:
                check_reached(finished, self.command.arguments)
                changes = self.inputs.add(finished.accesses, finished.began)
                stop_for(self.inputs.live_changes() or changes)
        except SteepestError:
            finished.discard()
            raise
        finished.drop_accesses()
        if not self.inputs.is_settled and not why_unfinished(finished):
            self.inputs.is_settled = True
            self.inputs.save()

    def _job_folder(self, start: Start) -> Path:
        return self.outputs / ".jobs" / f"{start.home.parent.name}-{start.home.name}"
