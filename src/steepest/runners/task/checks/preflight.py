"""All that is done for a task before its first run."""

import gc
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any

from steepest.contenders.contender import Contender
from steepest.contenders.resolved import ResolvedOptimizer, is_tuned, resolve
from steepest.contenders.tuning import Tuning
from steepest.errors import SteepestError, blame
from steepest.execution.site import Site
from steepest.execution.torch_settings import Arithmetic, torch_settings
from steepest.identity.fingerprint import fingerprint, survey
from steepest.identity.readings import digest_paths
from steepest.identity.recorder import Recorder
from steepest.isolation.overlap import overlap
from steepest.isolation.snapshot import StateSnapshot
from steepest.records import SHORT_LENGTH, TaskFacts
from steepest.runners.base import Subject
from steepest.runners.task.assignment import TaskAssignment, release_memory
from steepest.runners.task.checks import optimizer as optimizer_checks
from steepest.runners.task.checks import task as task_checks
from steepest.runners.task.checks.data import Data, stack_long_list, take_in
from steepest.runners.task.speedups.choice import LANES, STACKS, SpeedupFit
from steepest.runners.task.workload import PROBE_SEED, Repeat, Workload
from steepest.tasks.sources import Examples, as_source, users_objects
from steepest.tasks.task import Task
from steepest.torch_internals import process_hooks

LARGE_BYTES = 2**25  # of weights; a model this large is collected before the next is built
_NOT_CODE = ("train", "val", "test", "name", "notes")


@dataclass(frozen=True)
class CheckedTask:
    """What the checks have found out about a task."""

    subject: Subject
    assignment: TaskAssignment
    fit: SpeedupFit
    fitting: dict[str, set[str]]  # the optimizers that a stack or a lane can take
    job_bytes: int
    rehearsal: task_checks.RunRehearsal
    slowest_steps: dict[str, float]


def preflight(task: Task, contenders: Sequence[Contender], tuning: Tuning, site: Site) -> CheckedTask:
    with torch_settings(site.device, site.threads, site.precision):
        checked = _Preflight(task, contenders, tuning, site).run()
    release_memory(site.device, checked.assignment.is_large)
    return checked


class _Preflight:
    def __init__(self, task: Task, contenders: Sequence[Contender], tuning: Tuning, site: Site) -> None:
        self.task, self.contenders, self.tuning, self.site = task, contenders, tuning, site
        given = {"train": task.train, "val": task.val, "test": task.test}
        bare = replace(task, train=(), val=None, test=None, group_by=None)
        self.start = StateSnapshot(bare, contenders, tuning)
        sources = {
            split: stack_long_list(as_source(split, data, task), task, self.start)
            for split, data in given.items()
            if data is not None
        }
        self.workload = Workload(bare, sources, None, task.steps or 0, site.precision, site.compile)
        self.start.add(*self.workload.state)
        self.is_large = False
        self.fitting: dict[str, set[str]] = {STACKS: set(), LANES: set()}
        self.slowest_steps: dict[str, float] = {}

    @contextmanager
    def fresh(self, seed: int = PROBE_SEED) -> Iterator[Repeat]:
        if self.is_large:
            gc.collect()
        with self.start, Recorder():
            yield Repeat(self.workload, seed, self.site.device)

    def run(self) -> CheckedTask:
        task, bare, site = self.task, self.workload.task, self.site
        code = survey(
            ({f.name: getattr(bare, f.name) for f in fields(bare) if f.name not in _NOT_CODE}, process_hooks())
        )
        self.start.add(*code.modules)
        tuned = task.score_at == "best" or any(is_tuned(contender, self.tuning) for contender in self.contenders)
        data = take_in(task, self.workload.sources, tuned, self.start)
        self.workload = replace(self.workload, sources=data.sources, holdout=data.holdout)
        shared = (
            overlap([bare], (users_objects(data.sources[split]) for split in data.gathered)) if data.gathered else []
        )
        data.gathered = {} if shared is None else data.gathered
        with blame("Building the model"):
            model_digest, notes = self._build()
        with blame("A probe step"):
            with self.fresh() as repeat:
                self.workload = task_checks.check_batches(repeat, data.gathered)  # type: ignore[arg-type]
            with self.fresh() as repeat:
                fit, footprint, parameters = task_checks.size_up(repeat, site, bool(data.gathered))
                self.workload = replace(self.workload, held_out_points=task_checks.held_out_points(repeat))
            self.is_large = footprint.weights > LARGE_BYTES
            numbers = self._first_numbers(data)
        with blame("Scoring the untrained model"), self.fresh() as repeat:
            rehearsal = task_checks.rehearse(repeat)
        entrants = {contender.name: self._enter(contender) for contender in self.contenders}
        decisive = (
            code.digest,
            data.digest,
            model_digest,
            digest_paths(task.reads),
            self.workload.steps,
            *Arithmetic.current(),
        )
        key = fingerprint((*decisive, self._rounded(numbers + rehearsal.scores, data), site.identity))
        facts = self._facts(parameters, [*task.notes, *data.notes, *notes])
        recipes = {name: entrant.recipe for name, entrant in entrants.items()}
        probes = {each.name: entrants[each.name].usual_settings for each in self.contenders if _is_users(each)}
        assignment = TaskAssignment(
            self.workload,
            recipes,
            data.gathered,
            probes,
            site.threads,
            self.is_large,
            start=self.start,
            shared=shared or (),
        )
        job_bytes = (1 if fit.obstacles[STACKS] else fit.stack) * footprint.run_bytes
        slowest = {
            name: each + rehearsal.run_seconds / self.workload.steps for name, each in self.slowest_steps.items()
        }
        subject = Subject(facts, key, entrants, site.environment, scores_untrained=True, short_length=SHORT_LENGTH)
        return CheckedTask(subject, assignment, fit, self.fitting, job_bytes, rehearsal, slowest)

    def _build(self) -> tuple[str, list[str]]:
        """A hash of the model, and what the report must say of it."""
        built = []
        for seed in PROBE_SEED, PROBE_SEED, PROBE_SEED + 1:
            with self.fresh(seed) as repeat:
                built.append(task_checks.build(repeat))
        first, again, other = built
        if first.weights != again.weights:
            raise SteepestError(
                "The model is not repeatable: the same seeds gave two sets of initial weights. Initialise it from the "
                "global generators of torch, NumPy or `random`."
            )
        steps = self.workload.steps
        if self.task.epochs is not None:
            batches = self.workload.splits(PROBE_SEED)["train"].batch_count or 0
            steps = math.ceil(self.task.epochs * batches / self.task.accumulate)
        self.workload = replace(self.workload, steps=steps, narrow_floats=not first.is_float64)
        note = "Every repeat starts from the same weights, so the verdict is about this one starting point."
        # It may hold something incidental, such as the time.
        digest = first.whole if first.whole == again.whole else first.weights + first.layers
        return digest, [note] if first.weights == other.weights and not first.is_lazy else []

    def _first_numbers(self, data: Data) -> list[float]:
        tries = []
        for _ in range(2):
            with self.fresh() as repeat:
                tries.append(task_checks.first_numbers(repeat))
        if data.repeatable and not math.isclose(tries[0][0], tries[1][0], rel_tol=1e-6):
            raise SteepestError(
                "Training is not repeatable: the same seeds gave two different losses. Draw random numbers from the "
                "global generators of torch, NumPy or `random`, or from the one that augment is given."
            )
        return tries[0]

    def _rounded(self, numbers: list[float], data: Data) -> list[str]:
        """They give away what no hash can see, such as a patched library. A GPU's sums vary in their last digits."""
        digits = 6 if self.site.device.type == "cpu" else 2
        return [f"{number:.{digits}g}" for number in numbers] if data.repeatable else []

    def _enter(self, contender: Contender) -> ResolvedOptimizer:
        name = contender.name
        with blame(f"A probe step with {name}"):
            with self.fresh() as repeat:
                entrant = resolve(contender, self.tuning, repeat.new_model)
            if _is_users(contender):
                entrant = optimizer_checks.check_users_optimizer(name, entrant, self.fresh)
            with self.fresh() as repeat:
                training, numbers = optimizer_checks.probe(entrant.recipe, entrant.usual_settings, repeat)
                usual, self.slowest_steps[name] = optimizer_checks.time_steps(training) if numbers else (None, 0.0)
        learner, factory = training.learners[0], getattr(entrant.recipe.factory, "func", entrant.recipe.factory)
        is_stock = isinstance(factory, type) and factory.__module__.startswith(("steepest.optim.", "torch.optim."))
        if learner.ordinary and is_stock and contender.groups is None:
            self.fitting[STACKS].add(name)
        if learner.ordinary:
            self.fitting[LANES].add(name)
        facts = replace(entrant.facts, step_seconds=usual, state_bytes=optimizer_checks.state_bytes(learner.optimizer))
        return replace(entrant, facts=facts)

    def _facts(self, parameters: int, notes: list[str]) -> TaskFacts:
        task, workload, splits = self.task, self.workload, self.workload.splits(PROBE_SEED)
        curve_split: Any = workload.curve_split
        return TaskFacts(
            name=task.name,
            metric=task.metric_name,
            higher_is_better=task.maximizes,
            steps=int(workload.steps),
            epochs=task.epochs and int(task.epochs),
            batch_size=int(task.batch_size) if isinstance(splits["train"], Examples) else None,
            parameters=parameters,
            examples={split: len(part.rows) if isinstance(part, Examples) else None for split, part in splits.items()},
            split_afresh=list(workload.holdout.splits) if workload.holdout and not task.ordered else [],
            curve_split=curve_split,
            notes=notes,
            score_at=task.score_at,
        )


def _is_users(contender: Contender) -> bool:
    return not isinstance(contender.optimizer, str) or contender.groups is not None
