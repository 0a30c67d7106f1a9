"""The training loop. There is one, for single runs and stacks, pilots and papers."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from steepest.contenders.recipe import Recipe
from steepest.errors import SteepestError
from steepest.records import Outcome
from steepest.training.batch_norm import redo_statistics
from steepest.training.engines import Alone, Engine, Stack
from steepest.training.learner import Learner, describe
from steepest.training.scoring import Score, score
from steepest.training.seeds import derive, reseed
from steepest.training.workload import Repeat, in_evaluation

Setting = tuple[Recipe, dict[str, Any]]

TRAIN_POINTS = 100
STEPS_PER_POINT = 4  # at the least: reading a loss makes a GPU wait


def train(repeat: Repeat, settings: Sequence[Setting], tested: bool = True) -> list[Outcome]:
    """Train a model for each setting, as one stack if there are several. Whatever goes wrong becomes an outcome."""
    started = time.perf_counter()
    training = None
    try:
        training = Training(repeat, settings)
        training.run(tested)
        outcomes = [learner.outcome for learner in training.learners]
    except torch.AcceleratorError:
        raise  # the device is of no more use to this process
    except Exception as error:
        if len(settings) > 1:  # there is no telling whose fault it was
            return [outcome for setting in settings for outcome in train(repeat, [setting], tested)]
        if training is None or isinstance(error, MemoryError | torch.OutOfMemoryError):
            outcomes = [Outcome("failed", error=describe(error))]
        else:
            training.learners[0].stop(error)
            outcomes = [training.learners[0].outcome]
    for outcome in outcomes:
        outcome.seconds = (time.perf_counter() - started) / len(outcomes)
        if outcome.status != "ok":
            outcome.val = outcome.test = outcome.test_loss = None
    return outcomes


def untrained(repeat: Repeat) -> Outcome:
    """The initial model's scores: what an optimizer gets when all its runs diverge."""
    try:
        engine = Alone(repeat)
        scores = {split: score(engine, split)[0] for split in dict.fromkeys((repeat.workload.curve_split, "test"))}
    except Exception as error:
        return Outcome("failed", error=describe(error))
    if not all(result.finite for result in scores.values()):
        return Outcome("diverged")
    return Outcome("ok", scores["val"].metric if "val" in scores else None, *scores["test"])


def marks(steps: int, points: int) -> set[int]:
    """Evenly spaced steps, ending with the last."""
    return {math.ceil(steps * (point + 1) / points) for point in range(points)}


class Training:
    def __init__(self, repeat: Repeat, settings: Sequence[Setting]) -> None:
        self.repeat, self.workload = repeat, repeat.workload
        self.engine: Engine = Stack(repeat, len(settings)) if len(settings) > 1 else Alone(repeat)
        self.learners = []
        if self.engine.can_replay:
            self.engine.use_replays()
        with self.engine.lent():
            for model, (recipe, hyperparameters) in zip(self.engine.models, settings, strict=True):
                reseed(derive(repeat.seed, "optimizer"), repeat.device)
                self.learners.append(Learner(model, recipe, hyperparameters, self.workload.steps))
        if isinstance(self.engine, Stack):
            for learner in self.learners:
                learner.pin()
        elif not self.learners[0].ordinary:
            self.engine.forgo_replays()
        self.batches = repeat.training_batches()

    def run(self, tested: bool) -> None:
        steps = self.workload.steps
        train_marks = marks(steps, min(TRAIN_POINTS, math.ceil(steps / STEPS_PER_POINT)))
        held_out_marks = marks(steps, self.workload.held_out_points)
        recent: list[Tensor] = []
        for done in range(1, steps + 1):
            recent.append(self.step(done - 1))
            if done in train_marks:
                self._note_losses(done, torch.stack(recent).float().mean(0).tolist())
                recent.clear()
            if not any(learner.alive for learner in self.learners):
                return
            if done in held_out_marks:
                with self.scoring_weights():
                    self._note_scores(done, score(self.engine, self.workload.curve_split))
                    if done == steps:
                        self._finish(tested)

    def step(self, step: int) -> Tensor:
        """One optimizer step for every living run. Returns the losses."""
        batches = list(islice(self.batches, self.repeat.task.accumulate))

        def backward() -> Tensor:
            return self.engine.backward(batches, step, self.learners[0].needs_graph)

        losses = backward()
        for learner, loss in zip(self.learners, losses.unbind(), strict=True):
            if learner.alive:
                try:
                    learner.step(step, loss, lambda: backward()[0])
                except Exception as error:
                    if len(self.learners) == 1:
                        raise
                    learner.stop(error)
        return losses

    @contextmanager
    def scoring_weights(self) -> Iterator[None]:
        """Swap in the weights that an optimizer with modes wants scored, with BatchNorm statistics to match."""
        swapped = [learner for learner in self.learners if learner.alive and learner.has_modes]
        for learner in swapped:
            learner.set_training(False)
        for learner in swapped:
            redo_statistics(learner.model, self.repeat)
        yield
        for learner in swapped:
            learner.set_training(True)

    def _living(self, values: Sequence[Any]) -> list[tuple[Outcome, Any]]:
        pairs = zip(self.learners, values, strict=True)
        return [(learner.outcome, value) for learner, value in pairs if learner.alive]

    def _note_losses(self, step: int, losses: list[float]) -> None:
        for outcome, loss in self._living(losses):
            if math.isfinite(loss):
                outcome.curves.train_steps.append(step)
                outcome.curves.train_loss.append(loss)
            else:
                outcome.status = "diverged"

    def _note_scores(self, step: int, scores: list[Score]) -> None:
        for outcome, result in self._living(scores):
            if result.finite:
                outcome.curves.held_out_steps.append(step)
                outcome.curves.held_out_metric.append(result.metric)
                outcome.curves.held_out_loss.append(result.loss)
            elif step == self.workload.steps or not math.isfinite(result.loss):
                outcome.status = "diverged"

    def _finish(self, tested: bool) -> None:
        for outcome, _ in self._living(self.learners):
            if self.workload.curve_split == "val":
                outcome.val = outcome.curves.held_out_metric[-1]
            else:
                outcome.test, outcome.test_loss = outcome.curves.held_out_metric[-1], outcome.curves.held_out_loss[-1]
        if not tested:
            return
        if self.workload.curve_split == "val":
            for outcome, result in self._living(score(self.engine, "test")):
                outcome.test, outcome.test_loss = result
                if not result.finite:
                    outcome.status = "diverged"
        for outcome, learner in self._living(self.learners):
            outcome.artifacts = self.artifacts(learner)

    @torch.no_grad()
    def artifacts(self, learner: Learner) -> dict[str, bytes]:
        if self.repeat.task.artifacts is None:
            return {}
        self.engine.release(learner.model)
        made = dict(self.repeat.task.artifacts(in_evaluation(learner.model), self.repeat.held_out_batches("test")))
        if not all(isinstance(name, str) and isinstance(content, bytes) for name, content in made.items()):
            raise SteepestError("artifacts must return a dict from names to bytes.")
        return made
