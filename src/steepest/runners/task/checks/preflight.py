"""All that is done for a task before its first run: the checks, its identity, and estimates of its cost."""

import gc
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from steepest.contenders.contender import Contender
from steepest.contenders.resolved import ResolvedOptimizer, is_tuned, resolve
from steepest.contenders.tuning import Tuning
from steepest.errors import SteepestError, blame
from steepest.execution.site import Site
from steepest.execution.torch_settings import Arithmetic, torch_settings
from steepest.identity.fingerprint import fingerprint, survey
from steepest.identity.readings import digest_paths
from steepest.identity.recorder import Recorder
from steepest.isolation.snapshot import StateSnapshot
from steepest.records import SHORT_LENGTH, TaskFacts
from steepest.runners.base import Subject
from steepest.runners.task.assignment import TaskAssignment, release_memory
from steepest.runners.task.checks.data import CheckedData
from steepest.runners.task.checks.model import build_model, check_batches, probe_gradients
from steepest.runners.task.checks.optimizer import check_users_optimizer, probe, state_bytes, time_steps
from steepest.runners.task.engine import Engine
from steepest.runners.task.scoring import further_metrics, score
from steepest.runners.task.speedups import choice
from steepest.runners.task.workload import PROBE_SEED, Repeat, Workload
from steepest.tasks.sources import Examples
from steepest.tasks.task import Task
from steepest.torch_internals import process_hook_tables, process_hooks

LARGE_BYTES = 2**25  # A model with more bytes of weights is freed before the next is built.
CURVE_COST = 0.04  # Scoring for the learning curves may add this share to a run.
RETIMED_SECONDS = 10  # Scoring that seems to add more than this to a run is timed a second time.
FEWEST_POINTS, MOST_POINTS = 4, 50  # A learning curve has so many points.


class Preflight:
    """Checks a task and its optimizers with a few probe steps. Raises SteepestError for any fault that they show.

    Attributes:
        subject: What the study is told about the task.
        assignment: What trains the jobs.
        fit: The speed-ups that could help this task.
        optimizers_for: The names of the optimizers that stacks can take, and of those that lanes can.
        step_seconds: The time of a whole run without its optimizer, divided by its steps.
        reading_share: The share of that time that is spent on reading batches.
        longest_pause: The seconds that it takes to build the model or to score it, whichever is longer.
        slowest_steps: The most seconds that a step of each optimizer took.
    """

    def __init__(self, task: Task, contenders: Sequence[Contender], tuning: Tuning, site: Site) -> None:
        self.site, self.is_large = site, False
        self.optimizers_for: dict[str, set[str]] = {choice.STACKS: set(), choice.LANES: set()}
        self.slowest_steps: dict[str, float] = {}
        with torch_settings(site.device, site.threads, site.precision):
            bare = replace(task, train=(), val=None, test=None, group_by=None)
            code = survey((vars(bare) | {"name": "", "notes": ()}, process_hooks()))
            self.start = StateSnapshot(bare, contenders, tuning, *code.modules, *process_hook_tables())
            needs_val = task.score_at == "best" or any(is_tuned(contender, tuning) for contender in contenders)
            self.data = data = CheckedData(task, bare, needs_val, self.start)
            self.workload = Workload(bare, data.sources, data.holdout, task.steps or 0, site.precision, site.compile)
            self.notes = [*task.notes, *data.notes]
            with blame("Building the model"):
                model_digest = self._check_model()
            with blame("A probe step"):
                numbers = self._check_training()
            optimizers = {contender.name: self._check_optimizer(contender, tuning) for contender in contenders}
            decisive = code.digest, data.digest, model_digest, numbers, digest_paths(task.reads), self.workload.steps
            key = fingerprint((*decisive, *Arithmetic.current(), site.identity))
            recipes = {name: optimizer.recipe for name, optimizer in optimizers.items()}
            probes = {own.name: optimizers[own.name].usual_settings for own in filter(_is_users, contenders)}
            self.assignment = TaskAssignment(
                self.workload, recipes, data.gathered, data.shared, probes, site.threads, self.is_large, self.start
            )
        self.subject = Subject(
            self._facts(), key, optimizers, site.environment, scores_untrained=True, short_length=SHORT_LENGTH
        )
        release_memory(site.device, self.is_large)

    @contextmanager
    def fresh(self, seed: int = PROBE_SEED) -> Iterator[Repeat]:
        """Give a repeat of the task as it was handed over, and put the user's objects back afterwards."""
        if self.is_large:
            gc.collect()
        with self.start, Recorder():
            yield Repeat(self.workload, seed, self.site.device)

    def _check_model(self) -> str:
        """Check that the seed decides the model, settle the length of a run, and return a hash of the model."""
        built = []
        for seed in PROBE_SEED, PROBE_SEED, PROBE_SEED + 1:
            with self.fresh(seed) as repeat:
                built.append(build_model(repeat))
        first, again, other = built
        if first.weights != again.weights:
            raise SteepestError(
                "The model is not repeatable: the same seeds gave two sets of initial weights. Initialise it from the "
                "global generators of torch, NumPy or `random`."
            )
        if first.weights == other.weights and not first.is_lazy:
            self.notes.append(
                "Every repeat starts from the same weights, so the verdict is about this one starting point."
            )
        task, splits = self.workload.task, self.workload.splits(PROBE_SEED)
        steps = task.steps or math.ceil((task.epochs or 0) * (splits["train"].batch_count or 0) / task.accumulate)
        points = _curve_points(task, steps, splits[self.workload.curve_split].batch_count)
        self.workload = replace(self.workload, steps=steps, held_out_points=points, narrow_floats=not first.is_float64)
        # The model may hold something incidental, such as the time at which it was built.
        return first.whole if first.whole == again.whole else first.weights + first.layers

    def _check_training(self) -> list[str]:
        """Check and time the passes through the model. Return losses, norms of gradients and scores, as text.

        Those numbers give away changes that no hash can see, such as a patched library.
        """
        with self.fresh() as repeat:
            self.workload = check_batches(repeat, self.data.gathered)
        with self.fresh() as repeat:
            self.fit = choice.fit(repeat, self.site, bool(self.data.gathered))
        self.is_large = self.fit.weight_bytes > LARGE_BYTES
        with self.fresh() as repeat:
            first, batch_seconds, reading_seconds = probe_gradients(Engine(repeat), seconds=0.05)
        with self.fresh() as repeat:
            started, engine = time.perf_counter(), Engine(repeat)
            self.longest_pause = time.perf_counter() - started
            self.parameters = sum(tensor.numel() for tensor in engine.parameters if tensor.requires_grad)
            numbers, _, _ = probe_gradients(engine)
            if self.data.is_repeatable and not math.isclose(first[0], numbers[0], rel_tol=1e-6):
                raise SteepestError(
                    "Training is not repeatable: the same seeds gave two different losses. Draw random numbers from "
                    "the global generators of torch, NumPy or `random`, or from the one that augment is given."
                )
            # Scoring comes after training batches, as it does in a run.
            fixed_seconds = self.longest_pause
            with blame("Scoring the untrained model"):
                fixed_seconds += self._check_scoring(engine, numbers)
        self.step_seconds = fixed_seconds / self.workload.steps + repeat.task.accumulate * batch_seconds
        self.reading_share = repeat.task.accumulate * reading_seconds / self.step_seconds
        digits = 6 if self.site.device.type == "cpu" else 2  # A GPU's sums vary in their last digits.
        return [f"{number:.{digits}g}" for number in numbers] if self.data.is_repeatable else []

    def _check_scoring(self, engine: Engine, numbers: list[float]) -> float:
        """Add the untrained model's scores to `numbers`, and return the seconds that a run spends on scoring."""
        workload, total = self.workload, 0.0
        for split, times in ({"test": 1} | {workload.curve_split: workload.held_out_points}).items():
            started = time.perf_counter()
            (result,) = score(engine, split)
            seconds = time.perf_counter() - started
            if math.isnan(result.loss):
                raise SteepestError(
                    f"The untrained model's loss on the {split} data is NaN, so every run would count as diverged. "
                    "Look for NaN in that data, or a batch with no label that the loss counts."
                )
            numbers += result
            self.longest_pause = max(self.longest_pause, seconds)
            if (times - 1) * seconds > RETIMED_SECONDS:  # The first scoring may have compiled kernels or filled caches.
                started = time.perf_counter()
                score(engine, split)
                seconds = time.perf_counter() - started
            total += times * seconds
        further_metrics(engine)
        return total

    def _check_optimizer(self, contender: Contender, tuning: Tuning) -> ResolvedOptimizer:
        """Take probe steps with an optimizer, and return it with what they cost."""
        name = contender.name
        with blame(f"A probe step with {name}"):
            with self.fresh() as repeat:
                resolved = resolve(contender, tuning, repeat.new_model)
            if _is_users(contender):
                resolved = check_users_optimizer(name, resolved, self.fresh)
            with self.fresh() as repeat:
                training, numbers = probe(resolved.recipe, resolved.usual_settings, repeat)
                usual_seconds, self.slowest_steps[name] = time_steps(training) if numbers else (None, 0.0)
        learner, factory = training.learners[0], getattr(resolved.recipe.factory, "func", resolved.recipe.factory)
        is_stock = isinstance(factory, type) and factory.__module__.startswith(("steepest.optim.", "torch.optim."))
        if learner.is_ordinary:
            self.optimizers_for[choice.LANES].add(name)
            if is_stock and contender.groups is None:
                self.optimizers_for[choice.STACKS].add(name)
        facts = replace(resolved.facts, step_seconds=usual_seconds, state_bytes=state_bytes(learner.optimizer))
        return replace(resolved, facts=facts)

    def _facts(self) -> TaskFacts:
        task, workload, splits = self.workload.task, self.workload, self.workload.splits(PROBE_SEED)
        return TaskFacts(
            name=task.name,
            metric=task.metric_name,
            higher_is_better=task.maximizes,
            steps=int(workload.steps),
            epochs=task.epochs and int(task.epochs),
            batch_size=int(task.batch_size) if isinstance(splits["train"], Examples) else None,
            parameters=self.parameters,
            examples={split: len(part.rows) if isinstance(part, Examples) else None for split, part in splits.items()},
            split_afresh=list(workload.holdout.splits) if workload.holdout and not task.ordered else [],
            curve_split=workload.curve_split,
            notes=self.notes,
            score_at=task.score_at,
        )


def _curve_points(task: Task, steps: int, held_out_batches: int | None) -> int:
    """Choose how often a run is scored on held-out data."""
    if task.score_at == "best" and (task.epochs or 0) >= FEWEST_POINTS - 1:  # People keep a checkpoint for each epoch.
        return min(task.epochs or 0, steps)
    # A training batch costs about as much as three held-out ones.
    affordable = int(CURVE_COST * 3 * steps * task.accumulate / (held_out_batches or math.inf))
    return min(max(FEWEST_POINTS, affordable), MOST_POINTS, steps)


def _is_users(contender: Contender) -> bool:
    return not isinstance(contender.optimizer, str) or contender.groups is not None
