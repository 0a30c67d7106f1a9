"""The training loop of a `Task`. The same loop trains a single run, a stack of runs, or lanes."""

import io
import math
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from steepest.contenders.recipe import Recipe
from steepest.errors import SteepestError, describe, is_our_bug
from steepest.execution import watchdog
from steepest.execution.generators import reseed
from steepest.records import Outcome
from steepest.runners.divergence import has_diverged, is_diverged_score
from steepest.runners.task.engine import Engine
from steepest.runners.task.learner import Learner
from steepest.runners.task.scoring import Score, further_metrics, redo_batch_norm, score
from steepest.runners.task.speedups.choice import CHANNELS_LAST, LANES, STACKS
from steepest.runners.task.speedups.lanes import LaneEngine
from steepest.runners.task.speedups.layout import ChannelsLast
from steepest.runners.task.speedups.stack import StackedEngine
from steepest.runners.task.workload import Repeat, changing_weights
from steepest.seeds import derive

Setting = tuple[Recipe, dict[str, Any]]  # An optimizer, and its hyperparameters in one run.

WEIGHTS = "weights"  # The artifact that holds a saved `state_dict`.
TRAIN_POINTS = 100
STEPS_PER_POINT = 4  # The training loss is read no more often, because reading it makes a GPU wait.


def train(
    repeat: Repeat,
    settings: Sequence[Setting],
    tested: bool = True,
    speedups: Collection[str] = (),
    trace: list[float] | None = None,
    keeps_weights: bool = False,
) -> list[Outcome]:
    """Train a model for each setting, and return their outcomes. An error in the user's code becomes an outcome.

    Args:
        repeat: The task and the seed.
        settings: One setting, or several for a stack or lanes.
        tested: Whether to score the final model on the test data.
        speedups: The names of the speed-ups to use.
        trace: A list that is given the first run's loss at each step.
        keeps_weights: Whether the outcome's artifact is the final `state_dict`.
    """
    started, training = time.perf_counter(), None
    try:
        training = Training(repeat, settings, speedups, keeps_weights)
        with training.lightning_counters():
            for losses in training.steps(tested):
                if trace is not None:
                    trace.append(float(losses[0]))
        outcomes = [learner.outcome for learner in training.learners]
    except Exception as error:
        if isinstance(error, torch.AcceleratorError) or (speedups and is_our_bug(error)):
            raise  # The device is of no more use to this process, or training plainly would hide the bug.
        outcomes = [Outcome("failed", error=describe(error)) for _ in settings]
        if training is not None and not speedups and not isinstance(error, MemoryError | torch.OutOfMemoryError):
            outcomes[0].curves = training.learners[0].outcome.curves
            if has_diverged(training.learners[0].watched, raised=True):
                outcomes[0].status, outcomes[0].error = "diverged", None
    for outcome in outcomes:
        outcome.worker_seconds = (time.perf_counter() - started) / len(outcomes)
        outcome.seconds = None if {STACKS, LANES}.intersection(speedups) else outcome.worker_seconds
        if outcome.status != "ok":
            outcome.val = outcome.test = outcome.test_loss = None
    return outcomes


def untrained(repeat: Repeat) -> Outcome:
    """Score the initial model. An optimizer gets these scores when all its runs diverge."""
    try:
        engine = Engine(repeat)
        scores = {split: score(engine, split)[0] for split in dict.fromkeys((repeat.workload.curve_split, "test"))}
    except Exception as error:
        return Outcome("failed", error=describe(error))
    if statuses := [result.status for result in scores.values() if result.status != "ok"]:
        return Outcome(statuses[0])
    return Outcome("ok", scores["val"].metric if "val" in scores else None, *scores["test"])


def _spaced_steps(steps: int, points: int) -> set[int]:
    """Return evenly spaced steps, ending with the last."""
    return {math.ceil(steps * (point + 1) / points) for point in range(points)}


class Training:
    """Runs of one seed that train in step with each other: one run, or those of a stack or of lanes."""

    def __init__(
        self, repeat: Repeat, settings: Sequence[Setting], speedups: Collection[str] = (), keeps_weights: bool = False
    ) -> None:
        self.repeat, self.workload, self.keeps_weights = repeat, repeat.workload, keeps_weights
        self.is_alone = not {STACKS, LANES}.intersection(speedups)
        kind = StackedEngine if STACKS in speedups else LaneEngine if LANES in speedups else Engine
        self.engine = kind(repeat, len(settings))
        self.learners = []
        for row, (recipe, hyperparameters) in enumerate(settings):
            reseed(derive(repeat.seed, "optimizer"), repeat.device)
            with self.engine.member(row):
                self.learners.append(Learner(self.engine.model, recipe, hyperparameters, self.workload.steps))
            if STACKS in speedups:
                self.learners[-1].pin()
        if self.workload.compile:  # torch keeps the compiled code by function, so later runs find it ready.
            for model in self.engine.models:
                model.compile()
        if self.is_alone:  # The user's `groups` may have added parameters.
            self.engine.parameters = self.learners[0].parameters
        if CHANNELS_LAST in speedups:
            self.engine.layout = ChannelsLast
        self.batches, self.done = repeat.training_batches(), 0
        self.on_gradients: Callable[[Training], None] | None = None  # An audit looks at the gradients here.
        self.best: dict[int, tuple[float, list[Tensor]]] = {}  # Each row's best checkpoint, with `score_at="best"`.

    @property
    def is_running(self) -> bool:
        """Whether steps are left, and some run has not diverged."""
        return self.done < self.workload.steps and any(learner.is_alive for learner in self.learners)

    @contextmanager
    def lightning_counters(self) -> Iterator[None]:
        """Answer for the Trainer, which a Lightning module asks for its `global_step` and `current_epoch`."""
        counters = {"global_step": lambda _: self.done, "current_epoch": lambda _: self.repeat.epoch}
        with ExitStack() as undo:
            for package in filter(None, map(sys.modules.get, ("lightning.pytorch", "pytorch_lightning"))):
                for name, counter in counters.items():
                    undo.callback(setattr, package.LightningModule, name, getattr(package.LightningModule, name))
                    setattr(package.LightningModule, name, property(counter))
            yield

    def steps(self, tested: bool) -> Iterator[Tensor]:
        """Train to the end. Yield the losses after each step, and after any scoring that follows it."""
        steps = self.workload.steps
        logged_steps = _spaced_steps(steps, min(TRAIN_POINTS, math.ceil(steps / STEPS_PER_POINT)))
        scored_steps = _spaced_steps(steps, self.workload.held_out_points)
        recent: list[Tensor] = []
        began = time.perf_counter()
        while self.is_running:
            recent.append(losses := self.step())
            if self.done in logged_steps:
                self._note_losses(torch.stack(recent).float().mean(0).tolist(), time.perf_counter() - began)
                recent.clear()
            if self.done == steps:  # The last loss came before its update, and a best checkpoint would hide that.
                for outcome, learner in self._living(self.learners):
                    if has_diverged(learner.watched):
                        outcome.status = "diverged"
            if self.done in scored_steps and any(learner.is_alive for learner in self.learners):
                seconds = time.perf_counter() - began
                with self.scoring_weights():
                    self._note_scores(score(self.engine, self.workload.curve_split), seconds)
                    if self.repeat.task.score_at == "best":
                        self._keep_best()
                    if self.done == steps:
                        self._finish(tested)
                began = time.perf_counter() - seconds
            yield losses

    def step(self) -> Tensor:
        """Take one optimizer step in every run that has not diverged, and return the losses."""
        batches, step = list(islice(self.batches, self.repeat.task.accumulate)), self.done

        def backward() -> Tensor:
            return self.engine.backward(batches, step, self.learners[0].needs_graph)

        losses = backward()
        if self.on_gradients is not None:
            self.on_gradients(self)
        for learner, loss in zip(self.learners, losses.unbind(), strict=True):
            if learner.is_alive and not (self.engine.scale and self.engine.scale.has_overflowed):
                learner.step(step, loss, lambda: backward()[0])
        self.done += 1
        watchdog.beat()
        return losses

    @contextmanager
    def scoring_weights(self) -> Iterator[None]:
        """Swap in the weights that a schedule-free optimizer wants scored, with BatchNorm statistics to match."""
        swapped = {row: learner for row, learner in enumerate(self.learners) if learner.is_alive and learner.has_modes}
        if not swapped:
            yield
            return
        with self.engine.pause():  # Swapping back by arithmetic would round the weights.
            for row, learner in swapped.items():
                learner.optimizer.eval()
                redo_batch_norm(self.engine, row)
            yield
            for learner in swapped.values():
                learner.optimizer.train()

    @torch.no_grad()
    def artifacts(self, row: int) -> dict[str, bytes]:
        """Return what the task's `artifacts` makes of one run's model."""
        if (make := self.repeat.task.artifacts) is None:
            return {}
        with self.engine.member(row, apart=True), self.engine.snapshot():  # Saving a row would save the whole stack.
            self.engine.model.eval()
            made = dict(make(self.engine.model, self.repeat.held_out_batches("test")))
        if not all(isinstance(name, str) and isinstance(content, bytes) for name, content in made.items()):
            raise SteepestError("artifacts must return a dict from names to bytes.")
        return made

    def _living(self, values: Sequence[Any]) -> list[tuple[Outcome, Any]]:
        """Pair the outcome of each run that has not diverged with its row of `values`."""
        pairs = zip(self.learners, values, strict=True)
        return [(learner.outcome, value) for learner, value in pairs if learner.is_alive]

    def _note_losses(self, losses: list[float], seconds: float) -> None:
        for outcome, loss in self._living(losses):
            if is_diverged_score(loss):
                outcome.status = "diverged"
            else:
                outcome.curves.train_steps.append(self.done)
                outcome.curves.train_loss.append(loss)
                outcome.curves.train_seconds += [round(seconds, 5)] if self.is_alone else []

    def _note_scores(self, scores: list[Score], seconds: float) -> None:
        for outcome, result in self._living(scores):
            if result.status == "ok":
                outcome.curves.held_out_steps.append(self.done)
                outcome.curves.held_out_metric.append(result.metric)
                outcome.curves.held_out_loss.append(result.loss)
                outcome.curves.held_out_seconds += [round(seconds, 5)] if self.is_alone else []
            elif self.done == self.workload.steps and not (self.best and outcome.curves.held_out_steps):
                outcome.status = result.status

    @torch.no_grad()
    def _keep_best(self) -> None:
        """Keep each run's first best checkpoint. After the last step, each run goes back to it."""
        sign = 1 if self.repeat.task.maximizes else -1
        for outcome, row in self._living(range(len(self.learners))):
            with self.engine.member(row):
                changing = changing_weights(self.engine.model)
                if outcome.curves.held_out_steps[-1:] == [self.done]:
                    merit = sign * outcome.curves.held_out_metric[-1]
                    if row not in self.best or merit > self.best[row][0]:
                        self.best[row] = merit, [tensor.to("cpu", copy=True) for tensor in changing]
                if self.done == self.workload.steps:
                    for tensor, kept in zip(changing, self.best[row][1], strict=True):
                        tensor.copy_(kept)

    def _finish(self, tested: bool) -> None:
        """Give each run its final scores and, if it is `tested`, its further metrics and artifacts."""
        has_val, best = self.workload.curve_split == "val", max if self.repeat.task.maximizes else min
        for outcome, _ in self._living(self.learners):
            metrics = outcome.curves.held_out_metric
            if has_val:
                outcome.val = best(metrics) if self.best else metrics[-1]
            else:
                outcome.test, outcome.test_loss = metrics[-1], outcome.curves.held_out_loss[-1]
        if not tested:
            return
        if has_val:
            for outcome, result in self._living(score(self.engine, "test")):
                outcome.test, outcome.test_loss, outcome.status = result.metric, result.loss, result.status
        for name, values in further_metrics(self.engine).items():
            for outcome, value in self._living(values):
                outcome.metrics[name] = value
        for outcome, row in self._living(range(len(self.learners))):
            outcome.artifacts = {WEIGHTS: self._saved_weights()} if self.keeps_weights else self.artifacts(row)

    def _saved_weights(self) -> bytes:
        state, file = self.engine.model.state_dict(), io.BytesIO()
        torch.save({name: value.cpu() if isinstance(value, Tensor) else value for name, value in state.items()}, file)
        return file.getvalue()
