"""What a worker is given once for each study, and how it does a job."""

import math
from dataclasses import dataclass, replace

import torch

from steepest.contenders.recipe import Recipe
from steepest.errors import SteepestError, blame
from steepest.records import Outcome
from steepest.study.jobs import PILOT, UNTRAINED, Job
from steepest.training import loop
from steepest.training.surroundings import Arithmetic, surroundings
from steepest.training.workload import PROBE_SEED, Repeat, Workload, landmark


@dataclass(frozen=True)
class Assignment:
    workload: Workload
    recipes: dict[str, Recipe]
    threads: int
    landmark: float | None
    arithmetic: Arithmetic

    def arrive(self, device: torch.device) -> "Assignment":
        """Settle into another process, and make sure that the task came through unchanged."""
        self.arithmetic.adopt()
        workload = self.workload.resident_on(device)
        if self.landmark is not None and not math.isnan(self.landmark):
            with surroundings(device, self.threads), blame("Starting the task in a worker"):
                found = landmark(Repeat(workload, PROBE_SEED, device))
            if not math.isclose(
                found, self.landmark, rel_tol=1e-3 if workload.precision == "fp32" else 3e-2, abs_tol=1e-6
            ):
                raise SteepestError(
                    f"The untrained model's loss is {self.landmark:.6g} here but {found:.6g} in a worker, so the task "
                    "depends on something that workers lack, such as a patched library. Set that up inside the "
                    "model function, or train in this process with workers=0."
                )
        return replace(self, workload=workload)

    def do(self, job: Job, device: torch.device) -> list[Outcome]:
        with surroundings(device, self.threads):
            repeat = Repeat(self.workload, job.seed, device)
            if job.runs[0].optimizer == UNTRAINED:
                return [loop.untrained(repeat)]
            settings = [(self.recipes[run.optimizer], run.hyperparameters) for run in job.runs]
            return loop.train(repeat, settings, tested=job.runs[0].repeat != PILOT)
