"""The training loop. There is one, for single runs and stacks, tuning and papers."""

import io
import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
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
from steepest.runners.task import trainer_clock
from steepest.runners.task.batch_norm import redo_statistics
from steepest.runners.task.engine import Engine
from steepest.runners.task.learner import Learner
from steepest.runners.task.scoring import Score, further_metrics, score
from steepest.runners.task.speedups import layout
from steepest.runners.task.speedups.choice import CHANNELS_LAST, LANES, STACKS
from steepest.runners.task.speedups.lanes import LaneEngine
from steepest.runners.task.speedups.stack import StackedEngine
from steepest.runners.task.workload import Repeat, changing_weights
from steepest.seeds import derive

Setting = tuple[Recipe, dict[str, Any]]

WEIGHTS = "weights"
TRAIN_POINTS = 100
STEPS_PER_POINT = 4  # at the least: reading a loss makes a GPU wait


def train(
    repeat: Repeat,
    settings: Sequence[Setting],
    tested: bool = True,
    speedups: Collection[str] = (),
    trace: list[float] | None = None,
    keeps_weights: bool = False,
) -> list[Outcome]:
    """Train a model for each setting. Whatever goes wrong becomes an outcome. `trace` takes each step's loss."""
    started, training = time.perf_counter(), None
    try:
        training = Training(repeat, settings, speedups)
        training.keeps_weights = keeps_weights
        with training.clock():
            for losses in training.steps(tested):
                if trace is not None:
                    trace.append(float(losses[0]))
        outcomes = [learner.outcome for learner in training.learners]
    except Exception as error:
        if isinstance(error, torch.AcceleratorError) or (speedups and is_our_bug(error)):
            raise  # the device is of no more use to this process; or training plainly would hide the bug
        if training is None or speedups or isinstance(error, MemoryError | torch.OutOfMemoryError):
            outcomes = [Outcome("failed", error=describe(error)) for _ in settings]
        else:
            training.learners[0].stop(error)
            outcomes = [training.learners[0].outcome]
    for outcome in outcomes:
        outcome.worker_seconds = (time.perf_counter() - started) / len(outcomes)
        outcome.seconds = None if {STACKS, LANES}.intersection(speedups) else outcome.worker_seconds
        if outcome.status != "ok":
            outcome.val = outcome.test = outcome.test_loss = None
    return outcomes


def untrained(repeat: Repeat) -> Outcome:
    """The initial model's scores: what an optimizer gets when all its runs diverge."""
    try:
        engine = Engine(repeat)
        scores = {split: score(engine, split)[0] for split in dict.fromkeys((repeat.workload.curve_split, "test"))}
    except Exception as error:
        return Outcome("failed", error=describe(error))
    if statuses := [each.status for each in scores.values() if each.status != "ok"]:
        return Outcome(statuses[0])
    return Outcome("ok", scores["val"].metric if "val" in scores else None, *scores["test"])


def marks(steps: int, points: int) -> set[int]:
    """Evenly spaced steps, ending with the last."""
    return {math.ceil(steps * (point + 1) / points) for point in range(points)}


class Training:
    """Runs of one seed that train in step with each other: one run, or those of a stack or of lanes."""

    def __init__(self, repeat: Repeat, settings: Sequence[Setting], speedups: Collection[str] = ()) -> None:
        self.repeat, self.workload = repeat, repeat.workload
        together = [kind for speedup, kind in ((STACKS, StackedEngine), (LANES, LaneEngine)) if speedup in speedups]
        self.engine: Engine = together[0](repeat, len(settings)) if together else Engine(repeat)
        self.learners = []
        for row, (recipe, hyperparameters) in enumerate(settings):
            reseed(derive(repeat.seed, "optimizer"), repeat.device)
            with self.engine.member(row):
                self.learners.append(Learner(self.engine.model, recipe, hyperparameters, self.workload.steps))
            if STACKS in speedups:
                self.learners[-1].pin()
        if self.workload.compile:  # torch keeps the compiled code by function, so later runs find it ready
            for model in self.engine.models:
                model.compile()
        if not together:  # `groups` may have added some
            self.engine.parameters = self.learners[0].parameters
        if CHANNELS_LAST in speedups:
            self.engine.layout = layout.ChannelsLast
        self.batches = repeat.training_batches()
        self.done = 0
        self.on_gradients: Callable[[], None] | None = None  # for an audit
        self.is_timed = not together
        self.best: dict[int, tuple[float, list[Tensor]]] = {}  # by row, with `score_at="best"`
        self.keeps_weights = False

    def clock(self) -> AbstractContextManager[None]:
        return trainer_clock.answering(lambda: self.done, lambda: self.repeat.epoch)

    def steps(self, tested: bool) -> Iterator[Tensor]:
        """Yields the losses after each step, and after any scoring that follows it."""
        steps = self.workload.steps
        train_marks = marks(steps, min(TRAIN_POINTS, math.ceil(steps / STEPS_PER_POINT)))
        held_out_marks = marks(steps, self.workload.held_out_points)
        recent: list[Tensor] = []
        self.began = time.perf_counter()
        while self.done < steps and any(learner.alive for learner in self.learners):
            recent.append(losses := self.step())
            if self.done in train_marks:
                self._note_losses(torch.stack(recent).float().mean(0).tolist())
                recent.clear()
            if self.done == steps:
                self._check_weights()
            if self.done in held_out_marks and any(learner.alive for learner in self.learners):
                seconds = self._seconds()
                with self.scoring_weights():
                    self._note_scores(score(self.engine, self.workload.curve_split), seconds)
                    if self.repeat.task.score_at == "best":
                        self._keep_best()
                    if self.done == steps:
                        self._finish(tested)
                self.began = time.perf_counter() - seconds
            yield losses

    def step(self) -> Tensor:
        """One optimizer step for every living run. Returns the losses."""
        batches, step = list(islice(self.batches, self.repeat.task.accumulate)), self.done

        def backward() -> Tensor:
            return self.engine.backward(batches, step, self.learners[0].needs_graph)

        losses = backward()
        if self.on_gradients is not None:
            self.on_gradients()
        for learner, loss in zip(self.learners, losses.unbind(), strict=True):
            if learner.alive and not (self.engine.scale and self.engine.scale.has_overflowed):
                learner.step(step, loss, lambda: backward()[0])
        self.done += 1
        watchdog.beat()
        return losses

    @contextmanager
    def scoring_weights(self) -> Iterator[None]:
        """Swap in the weights that an optimizer with modes wants scored, with BatchNorm statistics to match."""
        swapped = [(row, learner) for row, learner in enumerate(self.learners) if learner.alive and learner.has_modes]
        if not swapped:
            yield
            return
        with self.engine.pause():  # swapping back by arithmetic would round
            for row, learner in swapped:
                learner.set_training(False)
                redo_statistics(self.engine, row)
            yield
            for _, learner in swapped:
                learner.set_training(True)

    def _seconds(self) -> float:
        return time.perf_counter() - self.began

    def _living(self, values: Sequence[Any]) -> list[tuple[Outcome, Any]]:
        pairs = zip(self.learners, values, strict=True)
        return [(learner.outcome, value) for learner, value in pairs if learner.alive]

    def _note_losses(self, losses: list[float]) -> None:
        for outcome, loss in self._living(losses):
            if not is_diverged_score(loss):
                outcome.curves.train_steps.append(self.done)
                outcome.curves.train_loss.append(loss)
                outcome.curves.train_seconds += [round(self._seconds(), 5)] if self.is_timed else []
            else:
                outcome.status = "diverged"

    def _check_weights(self) -> None:
        """The last step's loss was taken before its update, and a best checkpoint would hide what followed it."""
        for outcome, learner in self._living(self.learners):
            if has_diverged(learner.watched):
                outcome.status = "diverged"

    def _note_scores(self, scores: list[Score], seconds: float) -> None:
        for outcome, result in self._living(scores):
            if result.status == "ok":
                outcome.curves.held_out_steps.append(self.done)
                outcome.curves.held_out_metric.append(result.metric)
                outcome.curves.held_out_loss.append(result.loss)
                outcome.curves.held_out_seconds += [round(seconds, 5)] if self.is_timed else []
            elif self.done == self.workload.steps and not (self.best and outcome.curves.held_out_steps):
                outcome.status = result.status

    @torch.no_grad()
    def _keep_best(self) -> None:
        """Of equal checkpoints, the first. After the last step each run goes back to its best."""
        sign = 1 if self.repeat.task.maximizes else -1
        for outcome, row in self._living(range(len(self.learners))):
            with self.engine.member(row):
                changing = changing_weights(self.engine.model)
                if outcome.curves.held_out_steps[-1:] == [self.done]:
                    merit = sign * outcome.curves.held_out_metric[-1]
                    if row not in self.best or merit > self.best[row][0]:
                        self.best[row] = merit, [each.to("cpu", copy=True) for each in changing]
                if self.done == self.workload.steps:
                    for tensor, kept in zip(changing, self.best[row][1], strict=True):
                        tensor.copy_(kept)

    def _finish(self, tested: bool) -> None:
        for outcome, _ in self._living(self.learners):
            if self.workload.curve_split == "val":
                best = max if self.repeat.task.maximizes else min
                outcome.val = best(outcome.curves.held_out_metric[0 if self.best else -1 :])
            else:
                outcome.test, outcome.test_loss = outcome.curves.held_out_metric[-1], outcome.curves.held_out_loss[-1]
        if not tested:
            return
        if self.workload.curve_split == "val":
            for outcome, result in self._living(score(self.engine, "test")):
                outcome.test, outcome.test_loss, outcome.status = result.metric, result.loss, result.status
        for name, values in further_metrics(self.engine).items():
            for outcome, value in self._living(values):
                outcome.metrics[name] = value
        for outcome, row in self._living(range(len(self.learners))):
            outcome.artifacts = self.artifacts(row)
            if self.keeps_weights:
                torch.save(
                    {
                        name: each.cpu() if isinstance(each, Tensor) else each
                        for name, each in self.engine.model.state_dict().items()
                    },
                    file := io.BytesIO(),
                )
                outcome.artifacts = {WEIGHTS: file.getvalue()}

    @torch.no_grad()
    def artifacts(self, row: int) -> dict[str, bytes]:
        if (make := self.repeat.task.artifacts) is None:
            return {}
        with self.engine.member(row, apart=True), self.engine.snapshot():  # saving a row would save the whole stack
            self.engine.model.eval()
            made = dict(make(self.engine.model, self.repeat.held_out_batches("test")))
        if not all(isinstance(name, str) and isinstance(content, bytes) for name, content in made.items()):
            raise SteepestError("artifacts must return a dict from names to bytes.")
        return made
