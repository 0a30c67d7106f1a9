"""All that is done for a task before its first run: every check, and the estimate of the cost."""

import gc
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from steepest.contenders.contender import Contender
from steepest.study.assignment import Assignment
from steepest.study.costs import Cost, Work, affordable
from steepest.study.entrants import Entrant, code_digest, enter, tunes_rate
from steepest.study.options import Options
from steepest.study.plan import PILOT_EXPONENTS
from steepest.study.preflight import CheckedTask, check_task
from steepest.tasks.task import Task
from steepest.training.surroundings import Arithmetic, surroundings
from steepest.training.workload import PROBE_SEED, Repeat


@dataclass(frozen=True)
class Prepared:
    task: CheckedTask
    entrants: dict[str, Entrant]
    options: Options

    @property
    def assignment(self) -> Assignment:
        recipes = {name: entrant.recipe for name, entrant in self.entrants.items()}
        return Assignment(self.task.workload, recipes, self.options.threads, self.task.landmark, Arithmetic.current())

    def work(self, optimizers: Iterable[str]) -> Work:
        """A run of each of these."""
        seconds = []
        for name in optimizers:
            entrant = self.entrants[name]
            model_seconds = self.task.stacked_seconds if entrant.stackable else self.task.alone_seconds
            seconds.append(model_seconds + self.task.workload.steps * (entrant.facts.step_seconds or 0))
        return Work(len(seconds), sum(seconds))

    def repeat_work(self) -> Work:
        return self.work(name for name, entrant in self.entrants.items() for _ in range(entrant.facts.trials))

    def cost(self, workers: int, work: Work, repeats: int) -> Cost:
        workers, facts = max(1, min(workers, work.runs)), self.task.facts
        return Cost(facts.name, len(self.entrants), repeats, work.runs, facts.steps, workers, work.seconds / workers)

    def whole_cost(self, workers: int, seconds: float) -> Cost:
        """From scratch, with as many repeats as fit in the time, but at least one."""
        pilot = self.work(name for name, e in self.entrants.items() if e.pilot_rate for _ in PILOT_EXPONENTS)
        repeats, work = affordable(pilot, [self.repeat_work()] * self.options.repeats, seconds * workers)
        return self.cost(workers, max(work, pilot + self.repeat_work()), max(1, repeats))


def prepare(task: Task, contenders: list[Contender], options: Options, device: torch.device) -> Prepared:
    codes = [code_digest(contender) for contender in contenders]
    tuned = any(tunes_rate(each, options) or (each.space and options.trials) for each in contenders)
    with surroundings(device, options.threads):
        checked = check_task(task, options, tuned, tuned or len(contenders) > 1, device)
        repeat = Repeat(checked.workload, PROBE_SEED, device)
        entrants = {
            contender.name: enter(contender, code, options, repeat, repeatable=bool(checked.identity.probe))
            for contender, code in zip(contenders, codes, strict=True)
        }
    if device.type == "cuda":  # the workers need the memory of the trial steps
        gc.collect()
        torch.cuda.empty_cache()
    return Prepared(checked, entrants, options)
