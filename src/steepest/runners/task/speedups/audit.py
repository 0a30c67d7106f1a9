"""Trains one run both plainly and with some speed-ups, and compares the two at every step.

Rounding errors grow chaotically, so the fast run is given the plain run's gradients and weights as soon as its own
have been compared with them. Any difference is then that of one step, and can be held to a tight bound.
"""

import math
import warnings
from collections import deque
from collections.abc import Callable, Collection, Iterable
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from steepest.errors import SteepestError, is_our_bug
from steepest.execution.jobs import Ended
from steepest.isolation.snapshot import StateSnapshot
from steepest.records import Outcome
from steepest.runners.task.loop import Training
from steepest.runners.task.precision import HALVES
from steepest.runners.task.speedups.choice import CHANNELS_LAST, LANES, STACKS
from steepest.runners.task.speedups.stack import StackedEngine
from steepest.runners.task.workload import Repeat, weights

RECORD_BYTES = 2**28  # When the plain run's recorded steps take so much memory, the fast run catches up.
TOLERANCE = 1e-4
LOOSE_TOLERANCE = 3e-3  # This is for TF32, and for convolutions, whose sums and max-pool ties depend on the layout.
# Rounding can put a ReLU on its other side, which changes a gradient by up to KINK, in up to this share of the steps.
KINK, KINK_SHARE = 0.1, 0.02
FLOOR = 0.01  # A tensor's error is measured against no less than this share of the largest norm of all together.


class _Step(NamedTuple):
    loss: float
    gradients: list[Tensor | None]
    weights: list[Tensor]


def audit(
    plain: Callable[[], Training], fast: Callable[[], Training], tolerance: float, start: StateSnapshot, tested: bool
) -> Ended:
    """Train the two in turns, and object if they differ by more than the relative `tolerance`.

    Both change the same objects of the user's, so each turn begins by restoring that run's own state.

    Returns:
        The plain run's outcome and losses, with any objection. If the plain run raised an error, it has "failed".
    """
    comparison, leader = _Comparison(tolerance), None
    plain_state = fast_state = start
    follower = None
    while True:
        try:
            plain_state.restore()
            if leader is None:
                leader = plain()
                leader.on_gradients, plain_steps = comparison.record_gradients, leader.steps(tested)
                size = sum(tensor.nbytes for tensor in weights(leader.engine.model) if not tensor.is_sparse)
                turn = max(1, RECORD_BYTES // (2 * size))
            with leader.lightning_counters():
                for losses in islice(plain_steps, turn):
                    comparison.record_step(leader, losses)
            plain_state = leader.engine.snapshot() if leader.is_running else start
        except Exception as error:  # The run will show this error when it is trained.
            _objection(error)
            return Ended([Outcome("failed")])
        outcome = leader.learners[0].outcome
        try:
            fast_state.restore()
            if follower is None:
                follower = fast()
                follower.on_gradients, fast_steps = comparison.compare_gradients, follower.steps(tested)
                follower.engine.is_audited = True
            with follower.lightning_counters():
                for losses in islice(fast_steps, turn):
                    comparison.compare_step(follower, losses)
            if not leader.is_running:
                comparison.compare_scores(outcome, follower.learners[-1].outcome)
                return Ended([outcome], comparison.losses)
            fast_state = follower.engine.snapshot()
        except Exception as error:
            return Ended([outcome], objection=_objection(error))


def try_stack(repeat: Repeat) -> str:
    """Take one stacked step. Return what stands in the way of stacks, or ""."""
    try:
        stack = StackedEngine(repeat, 2)
        stack.is_audited = True
        with warnings.catch_warnings(action="ignore"):  # The study may never use a stack.
            stack.backward([next(repeat.training_batches())], 0)
    except Exception as error:
        return _objection(error)
    return ""


def tolerance_for(speedups: Collection[str], precision: str) -> float:
    """Return the relative difference that rounding alone may make to one step with these speed-ups."""
    backends = torch.backends.cuda.matmul, torch.backends.cudnn.conv  # type: ignore[attr-defined]
    has_tf32 = torch.cuda.is_initialized() and any(backend.fp32_precision == "tf32" for backend in backends)
    is_rough = (has_tf32 or precision in HALVES) and {STACKS, LANES}.intersection(speedups)
    return LOOSE_TOLERANCE if is_rough or CHANNELS_LAST in speedups else TOLERANCE


def _objection(error: Exception) -> str:
    """Return the first sentence of an error. A bug in steepest is raised again, as training plainly would hide it."""
    if is_our_bug(error):
        raise error
    cause = str(error) if isinstance(error, SteepestError) else f"{type(error).__name__}: {error}"
    return " ".join(cause.split()).partition(". ")[0][:200]


class _Comparison:
    """Records the plain run's steps, and raises SteepestError if the fast run's differ from them."""

    def __init__(self, tolerance: float) -> None:
        self.tolerance, self.kinks = tolerance, 0
        self.losses: list[float] = []
        self.steps: deque[_Step] = deque()
        self.largest = {"loss": 0.0, "gradients": 0.0, "weights": 0.0}

    def record_gradients(self, plain: Training) -> None:
        found = (parameter.grad for parameter in plain.learners[0].parameters)
        self.gradients = [None if gradient is None else gradient.detach().clone() for gradient in found]

    def record_step(self, plain: Training, losses: Tensor) -> None:
        self.losses.append(float(losses[0]))
        self.steps.append(_Step(self.losses[-1], self.gradients, [tensor.clone() for tensor in _changing(plain, 0)]))

    def compare_gradients(self, fast: Training) -> None:
        if not self.steps:
            raise SteepestError("it trains on where the plain run has stopped")
        expected, step = self.steps[0].gradients, fast.done + 1
        for learner in fast.learners:
            found = [parameter.grad for parameter in learner.parameters]
            if [gradient is None for gradient in found] != [gradient is None for gradient in expected]:
                raise SteepestError(f"other parameters have gradients, at step {step}")
            ours, theirs = ([gradient for gradient in side if gradient is not None] for side in (found, expected))
            self._adopt("gradients", ours, theirs, step, is_compared=learner is fast.learners[-1])

    def compare_step(self, fast: Training, losses: Tensor) -> None:
        expected, rows = self.steps.popleft(), len(fast.learners)
        if math.isfinite(expected.loss):
            self._compare("loss", [losses[-1]], [losses.new_tensor(expected.loss)], fast.done)
        for row in range(rows):
            self._adopt("weights", _changing(fast, row), expected.weights, fast.done, is_compared=row == rows - 1)

    def compare_scores(self, plain: Outcome, fast: Outcome) -> None:
        def agree(ours: list[float | None], theirs: list[float | None]) -> bool:
            floor = self.tolerance * FLOOR * max(abs(number or 0) for number in ours)
            return len(ours) == len(theirs) and all(
                math.isclose(a or 0, b or 0, rel_tol=10 * self.tolerance, abs_tol=floor)
                for a, b in zip(ours, theirs, strict=True)
            )

        losses = ([*outcome.curves.held_out_loss, outcome.test_loss] for outcome in (plain, fast))
        metrics = ([*outcome.curves.held_out_metric, outcome.test] for outcome in (plain, fast))
        if plain.status == "ok" and not (agree(*losses) and agree(*metrics)):
            raise SteepestError("the audit found its scores to differ from the plain run's")

    def _adopt(self, what: str, found: list[Tensor], expected: list[Tensor], step: int, is_compared: bool) -> None:
        """Overwrite the fast run's tensors with the plain run's, after any comparison."""
        if [tensor.shape for tensor in found] != [tensor.shape for tensor in expected]:
            raise SteepestError(f"its {what} have other shapes")
        if is_compared:
            self._compare(what, found, expected, step)
        for ours, theirs in zip(found, expected, strict=True):
            if not ours.is_sparse:
                ours.data.copy_(theirs)

    def _compare(self, what: str, found: list[Tensor], expected: list[Tensor], step: int) -> None:
        pairs = [(_as_floats(ours), _as_floats(theirs)) for ours, theirs in zip(found, expected, strict=True)]
        sizes, errors = _norms(theirs for _, theirs in pairs), _norms(ours - theirs for ours, theirs in pairs)
        self.largest[what] = max(self.largest[what], math.hypot(*filter(math.isfinite, sizes)))
        bounds = (size + FLOOR * self.largest[what] for size in sizes)
        shares = [error / (bound or 1e-30) for error, bound in zip(errors, bounds, strict=True) if math.isfinite(bound)]
        if all(share <= self.tolerance for share in shares):
            return
        self.kinks += 1
        is_kink = what == "gradients" and all(share <= KINK for share in shares)
        if not is_kink or self.kinks > 1 + KINK_SHARE * (step - 1):
            raise SteepestError(f"the audit found its {what} to differ from the plain run's at step {step}")


def _changing(training: Training, row: int) -> list[Tensor]:
    """Return the tensors of one run that a step may change: its trainable parameters and its buffers."""
    with training.engine.member(row):
        buffers = list(training.engine.model.buffers())
    return [*(tensor.detach() for tensor in training.learners[row].parameters if tensor.requires_grad), *buffers]


def _as_floats(tensor: Tensor) -> Tensor:
    dense = tensor.detach().to_dense()
    return dense if dense.dtype in (torch.float32, torch.float64) or dense.is_complex() else dense.float()


def _norms(tensors: Iterable[Tensor]) -> list[float]:
    """Return the norms of the tensors, waiting for a GPU only once."""
    norms = [tensor.norm() for tensor in tensors]
    return torch.stack(norms).tolist() if norms else []
