"""Turns runs into starts of the command, and has them made here, by workers or on a cluster."""

import hashlib
import logging
import os
import re
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from steepest.errors import SteepestError
from steepest.execution.jobs import Ended, Job
from steepest.execution.site import Site
from steepest.execution.workers import LocalWorkers, thread_variables
from steepest.files import safe_name
from steepest.records import Planned
from steepest.runners.base import StudyContext
from steepest.runners.command.checks import check_any_run
from steepest.runners.command.command import Command
from steepest.runners.command.file_kinds import OUTPUTS, SNAPSHOTS
from steepest.runners.command.finished import Finished
from steepest.runners.command.inside.protocol import ChildConfig, Swap
from steepest.runners.command.inside.step_log import OUT
from steepest.runners.command.launchers import uses_srun
from steepest.runners.command.launching import Launcher, Start
from steepest.runners.command.outcomes import label_of, why_unfinished
from steepest.runners.command.resuming import find_inputs, new_inputs, save_call, stop_if_changed
from steepest.runners.command.snapshot import remove
from steepest.runners.command.supervisor import Limits
from steepest.runners.command.workspace import remove_idle_workspaces
from steepest.seeds import derive

logger = logging.getLogger(__name__)

OWN_SEED = derive(0, "repeat", 0)  # In the first repeat of the default study, the script keeps its own seeds.
FIRST_PATIENCE = 24 * 3600  # Until a run has ended, only so many seconds of silence are a hang.
_BUSY_PORT = re.compile(rb"(?i)address already in use|EADDRINUSE|port \S+ is (already )?in use")


@dataclass(frozen=True)
class _Assignment:
    """What a worker needs to make starts."""

    launcher: Launcher
    picks_device: bool  # Otherwise the script sees all devices, as it does alone.

    def arrive(self, device: torch.device) -> "_Assignment":
        return self

    def do(self, job: Job, device: torch.device) -> Ended:
        assert isinstance(job, Start)
        variables = (_showing_only(device) if self.picks_device else {}) | job.variables
        return _Launched([], finished=self.launcher.launch(replace(job, variables=variables)))


@dataclass
class _Launched(Ended):
    finished: Finished | None = None


class Starter:
    """Starts a study's runs from its snapshot. A run that has already reached its end is read from its folder."""

    def __init__(self, command: Command, site: Site, context: StudyContext) -> None:
        self.command, self.site = command, site
        has_srun = uses_srun(command.arguments, command.named_paths)
        study = context.out.resolve()
        # A ledger lists what one run has made outside its own folders, which later runs may then save over.
        ledgers = [study / SNAPSHOTS / "ledgers", Path.home().resolve() / ".cache" / "steepest" / "dry-run-ledgers"]
        inputs = earlier = find_inputs(command, site, context)
        if context.folder is None:
            # A dry run only reads the study's folder. `srun` may start it on a machine that has only the user's disks.
            study = Path(tempfile.mkdtemp(prefix=".steepest-", dir=command.folder if has_srun else None)).resolve()
            weakref.finalize(self, remove, study)
            inputs, ledgers = None, [ledgers[1] if os.access(Path.home(), os.W_OK) else study / "ledgers", ledgers[0]]
        self.inputs = inputs or new_inputs(command, site, study)
        self.key, self.outputs = (earlier or self.inputs).snapshot.home.name, study / OUTPUTS
        save_call(self.inputs.snapshot, command, context.arguments)
        remove_idle_workspaces(self.inputs.snapshot)  # The study's folder may have been moved since they were made.
        weakref.finalize(self, remove_idle_workspaces, self.inputs.snapshot)

        self.executor = site.executor if site.is_asked_for else None
        self.workers = self.executor.workers if self.executor else 1
        self.is_local = site.slurm is None and (not self.executor or isinstance(self.executor, LocalWorkers))
        self.launcher = Launcher(self.inputs.snapshot, ledgers, self.is_local and self.workers == 1, not has_srun)
        self.assignment = _Assignment(self.launcher, self.is_local and not site.has_default_device)
        self.patience: float = FIRST_PATIENCE
        self.failed: set[Path] = set()  # The runs in these folders are trained again, though they reached their end.
        self._homes: dict[str, Path] = {}

    def plan(self, run: Planned, key: str, swap: Swap | None, probe_steps: dict[str, Swap] | None = None) -> Start:
        """Return the start of a run.

        Args:
            run: The run.
            key: Tells apart whatever else the same settings and seed might train.
            swap: What takes the script's steps, or None if the command tells the script its optimizer.
            probe_steps: The swaps to try, by name, if the start is only a probe.
        """
        steps = self.command.steps and (run.steps or self.command.steps)
        decisive = self.key, key, run.seed, steps, swap and swap.short and swap.short.steps
        digest = hashlib.sha256(ascii((*decisive, sorted(run.settings.items()))).encode()).hexdigest()[:10]
        folder = self.outputs / safe_name(run.name)
        label = f"{run.stage}-{run.repeat}-{run.trial}" if probe_steps is None else "probe"
        # In a grid, or with other score options, a design may come to the same run as another trial.
        home = self._homes.setdefault(digest, next(folder.glob(f"*-{digest}"), folder / f"{label}-{digest}"))
        seed = run.seed % 2**31  # A script may add its rank, or keep it in 32 signed bits.
        values: dict[str, Any] = {"seed": seed, "steps": steps, "out": home / OUT}
        values |= {} if self.command.replaces else {"optimizer": run.name, **run.settings}
        arguments, variables = self.command.filled(values, self.inputs.snapshot.variables.get("PATH"))
        if self.executor or not self.site.has_default_threads:
            variables = thread_variables(self.site.threads) | variables
        shift = 0 if "seed" in self.command.placeholders else (run.seed - OWN_SEED) % 2**32
        tracked = label_of(run, f"{self.command.name}-{self.key}", self.command.replaces)
        config = ChildConfig(seed, shift, swap, probe_steps, label=tracked if probe_steps is None else None)
        return Start((run,), arguments=arguments, variables=variables, config=config, home=home, limits=Limits())

    def run_alone(self, start: Start) -> Finished:
        """Make one start with no other beside it, and return what it showed."""
        results: list[Finished] = []
        self.run_all([start], lambda _, finished: results.append(finished), is_alone=True)
        return results[0]

    def run_all(
        self, starts: Sequence[Start], finish: Callable[[Start, Finished], None], is_alone: bool = False
    ) -> None:
        """Make the starts, side by side unless `is_alone`, and give `finish` each of them with what it showed."""
        is_alone = is_alone or self.launcher.is_alone
        due, port_was_busy = [], dict[Path, Start]()

        def receive(start: Start, finished: Finished) -> None:
            self._accept(finished)
            was_alone = is_alone or start.home in port_was_busy
            if not was_alone and why_unfinished(finished) and _BUSY_PORT.search(finished.output):
                logger.info("The run in %s found its port in use, so it is started again alone.", start.home)
                port_was_busy[start.home] = start
            else:
                for same in (other for other in starts if other.home == start.home):
                    finish(same, finished)

        for home, start in {start.home: start for start in starts}.items():
            if home in self.failed or (kept := Finished.load(home)) is None or why_unfinished(kept):
                due.append(start)
            else:
                remove(self._job_folder(start))
                receive(start, kept)
        self._launch(due, receive, is_alone)
        for start in port_was_busy.values():
            self._launch([start], receive, is_alone=True)

    def _launch(self, starts: list[Start], receive: Callable[[Start, Finished], None], is_alone: bool) -> None:
        def receive_job(job: Job, ended: Ended) -> None:
            assert isinstance(job, Start)
            receive(job, getattr(ended, "finished", None) or Finished(job.home, -9, lost=ended.outcomes[0].error))

        starts = [replace(start, limits=start.limits._replace(silence=self.patience)) for start in starts]
        if starts and self.site.slurm is not None:
            jobs = {self._job_folder(start): start for start in starts}
            functions = {folder: partial(self.launcher.launch, start) for folder, start in jobs.items()}
            self.site.slurm.run(functions, lambda folder, finished: receive(jobs[folder], finished))
        elif self.executor is None or not starts or (is_alone and self.is_local):
            for start in starts:
                receive_job(start, self.assignment.do(start, self.site.device))
        else:
            try:
                self.executor.run(self.assignment, deque(starts), receive_job)
            finally:
                for start in starts:
                    start.halt()

    def _accept(self, finished: Finished) -> None:
        """Stop the study if the script has a fault, or if its inputs have changed. The run then does not count."""
        if finished.lost:
            return
        try:
            check_any_run(finished, self.command.replaces, self.command.arguments)
            if finished.accesses or not self.inputs.is_settled:
                changes = self.inputs.add(finished.accesses, finished.began)
                stop_if_changed(self.inputs.live_changes() or changes)
                self.inputs.is_settled |= not why_unfinished(finished)
                self.inputs.save()
                replace(finished, accesses=[]).save()
        except SteepestError:
            finished.discard()
            raise

    def _job_folder(self, start: Start) -> Path:
        return self.outputs / ".jobs" / f"{start.home.parent.name}-{start.home.name}"


def _showing_only(device: torch.device) -> dict[str, str]:
    if device.type == "cpu":
        return {"CUDA_VISIBLE_DEVICES": ""}
    if device.type != "cuda" or device.index is None:
        return {}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return {"CUDA_VISIBLE_DEVICES": visible.split(",")[device.index] if visible else str(device.index)}
