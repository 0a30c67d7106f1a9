"""One whole run, trained plainly and in some speed-ups, and compared at every step.

Rounding errors grow chaotically, so the fast run is given the plain run's gradients and weights as soon as its own
have been compared with them. Any difference is then that of one step, and can be held to a tight bound.
"""

import math
import warnings
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor, nn

from steepest.errors import SteepestError, is_our_bug
from steepest.execution.jobs import Ended
from steepest.isolation.snapshot import StateSnapshot
from steepest.records import Outcome
from steepest.runners.task.loop import Training
from steepest.runners.task.precision import HALVES
from steepest.runners.task.speedups.choice import CHANNELS_LAST, LANES, STACKS
from steepest.runners.task.speedups.stack import StackedEngine
from steepest.runners.task.workload import Repeat, weights

RECORD_BYTES = 2**28  # of the plain run's steps; when they are full, the fast run catches up
TOLERANCE = 1e-4
LOOSE_TOLERANCE = 3e-3  # for convolutions, whose long sums and ties of a max-pool depend on the layout, and for TF32
# Rounding can put a ReLU on its other side, which changes a gradient by far more than itself, but seldom.
KINK, KINK_SHARE = 0.1, 0.02
FLOOR = 0.01  # a tensor's error is measured against no less than this share of the largest that all have been


class Disagreement(SteepestError):
    pass


class _Step(NamedTuple):
    loss: float
    gradients: list[Tensor | None]
    weights: list[Tensor]


class _Side:
    """A run that can be set aside. Both runs change the same objects of the user's, so each keeps their state."""

    def __init__(self, begin: Callable[[], Training], start: StateSnapshot) -> None:
        self.begin, self.state = begin, start
        self.training: Training | None = None

    def advance(self, steps: Iterator[None], count: int) -> None:
        self.state.restore()
        if self.training is None:
            self.training = self.begin()
        with self.training.clock():
            deque(islice(steps, count), 0)
        if self.training.done < self.training.workload.steps:
            self.state = self.training.engine.snapshot()

    def tensors(self, row: int = 0) -> tuple[list[nn.Parameter], list[Tensor]]:
        """The parameters; and all the weights that a step may change."""
        assert self.training is not None
        engine, parameters = self.training.engine, self.training.learners[row].parameters
        with engine.member(row):
            buffers = list(engine.model.buffers())
        return parameters, [*(each.detach() for each in parameters if each.requires_grad), *buffers]


def audit(
    plain: Callable[[], Training], fast: Callable[[], Training], tolerance: float, start: StateSnapshot, tested: bool
) -> Ended:
    """Train the two side by side, and object if they differ by more than the relative `tolerance`.

    The result has the plain run's losses, and its outcome if it came to its end.
    """
    leader, follower, result = _Side(plain, start), _Side(fast, start), Ended([])
    record = deque[_Step]()
    leading = _lead(leader, record, result, tested)
    following = _Follower(follower, record, tolerance).follow(tested)
    with start:
        steps = 1
        while not result.outcomes and result.objection is None:
            try:
                if leader.training is None:
                    leader.training = plain()
                    leader.state = leader.training.engine.snapshot()
                    size = sum(each.nbytes for each in weights(leader.training.engine.model) if not each.is_sparse)
                    steps = max(1, RECORD_BYTES // (2 * size))
                leader.advance(leading, steps)
            except Exception as error:  # the run will show it, when it is trained
                if is_our_bug(error):
                    raise
                return Ended([Outcome("failed")])
            try:
                follower.advance(following, steps)
            except Exception as error:
                result.objection = _objection(error)
    if result.objection is None and result.outcomes and follower.training is not None:
        result.objection = _compare_outcomes(result.outcomes[0], follower.training.learners[-1].outcome, tolerance)
    return result


def try_stack(repeat: Repeat) -> str:
    """What one step shows to stand in the way of stacks, so that neither an audit nor a forecast counts on them."""
    try:
        stack = StackedEngine(repeat, 2)
        stack.is_audited = True
        with warnings.catch_warnings(action="ignore"):  # the study may never use a stack
            stack.backward([next(repeat.training_batches())], 0)
    except Exception as error:
        return _objection(error)
    return ""


def _objection(error: Exception) -> str:
    if is_our_bug(error):
        raise error
    cause = str(error) if isinstance(error, SteepestError) else f"{type(error).__name__}: {error}"
    return " ".join(cause.split()).partition(". ")[0][:200]


def _lead(side: _Side, record: deque[_Step], result: Ended, tested: bool) -> Iterator[None]:
    training, gradients = side.training, list[Tensor | None]()
    assert training is not None

    def note_gradients() -> None:
        gradients[:] = [None if each.grad is None else each.grad.detach().clone() for each in side.tensors()[0]]

    training.on_gradients = note_gradients
    for losses in training.steps(tested):
        record.append(_Step(float(losses[0]), list(gradients), [each.clone() for each in side.tensors()[1]]))
        result.trace.append(record[-1].loss)
        if training.done == training.workload.steps or not training.learners[0].alive:
            result.outcomes = [training.learners[0].outcome]
        yield


class _Follower:
    def __init__(self, side: _Side, record: deque[_Step], tolerance: float) -> None:
        self.side, self.record, self.tolerance = side, record, tolerance
        self.scales = {"loss": 0.0, "gradients": 0.0, "weights": 0.0}
        self.kinks = 0

    def follow(self, tested: bool) -> Iterator[None]:
        training = self.side.training
        assert training is not None
        self.training, training.on_gradients = training, self._take_gradients
        if isinstance(training.engine, StackedEngine):
            training.engine.is_audited = True
        for losses in training.steps(tested):
            expected = self.record.popleft()
            if math.isfinite(expected.loss):
                self._compare("loss", [losses[-1]], [losses.new_tensor(expected.loss)])
            for row in range(training.engine.size):
                self._take("weights", self.side.tensors(row)[1], expected.weights, row)
            yield

    def _take_gradients(self) -> None:
        if not self.record:
            raise Disagreement("it trains on where the plain run has stopped")
        expected = self.record[0].gradients
        for row, learner in enumerate(self.training.learners):
            found = [parameter.grad for parameter in learner.parameters]
            if [each is None for each in found] != [each is None for each in expected]:
                raise Disagreement(f"other parameters have gradients, at step {self.training.done + 1}")
            ours, theirs = ([each for each in side if each is not None] for side in (found, expected))
            self._take("gradients", ours, theirs, row)

    def _take(self, what: str, found: list[Tensor], expected: list[Tensor], row: int) -> None:
        if [each.shape for each in found] != [each.shape for each in expected]:
            raise Disagreement(f"its {what} have other shapes")
        if row == self.training.engine.size - 1:
            self._compare(what, found, expected)
        for ours, theirs in zip(found, expected, strict=True):
            ours.data.copy_(theirs) if not ours.is_sparse else None

    def _compare(self, what: str, found: list[Tensor], expected: list[Tensor]) -> None:
        pairs = [(_numbers(ours), _numbers(theirs)) for ours, theirs in zip(found, expected, strict=True)]
        sizes, errors = _norms(theirs for _, theirs in pairs), _norms(ours - theirs for ours, theirs in pairs)
        self.scales[what] = max(self.scales[what], math.hypot(*filter(math.isfinite, sizes)))
        bounds = (size + FLOOR * self.scales[what] for size in sizes)
        shares = [error / (bound or 1e-30) for error, bound in zip(errors, bounds, strict=True) if math.isfinite(bound)]
        if all(share <= self.tolerance for share in shares):
            return
        self.kinks += 1
        is_kink = what == "gradients" and all(share <= KINK for share in shares)
        if not is_kink or self.kinks > 1 + KINK_SHARE * self.training.done:
            step = self.training.done + (what == "gradients")
            raise Disagreement(f"the audit found its {what} to differ from the plain run's at step {step}")


def _numbers(tensor: Tensor) -> Tensor:
    dense = tensor.detach().to_dense()
    return dense if dense.dtype in (torch.float32, torch.float64) or dense.is_complex() else dense.float()


def _norms(tensors: Iterable[Tensor]) -> list[float]:
    """A GPU is waited for once."""
    norms = [tensor.norm() for tensor in tensors]
    return torch.stack(norms).tolist() if norms else []


def tolerance_for(speedups: Collection[str], precision: str) -> float:
    backends = torch.backends.cuda.matmul, torch.backends.cudnn.conv  # type: ignore[attr-defined]
    has_tf32 = torch.cuda.is_initialized() and any(backend.fp32_precision == "tf32" for backend in backends)
    is_rough = (has_tf32 or precision in HALVES) and {STACKS, LANES}.intersection(speedups)
    return LOOSE_TOLERANCE if is_rough or CHANNELS_LAST in speedups else TOLERANCE


def _compare_outcomes(plain: Outcome, fast: Outcome, tolerance: float) -> str | None:
    if plain.status != "ok":
        return None

    def differences(ours: list[float | None], theirs: list[float | None]) -> int:
        if len(ours) != len(theirs):
            return len(ours) + len(theirs)
        pairs = [(a or 0.0, b or 0.0) for a, b in zip(ours, theirs, strict=True)]
        floor = tolerance * FLOOR * max(abs(a) for a, _ in pairs)
        return sum(not math.isclose(a, b, rel_tol=10 * tolerance, abs_tol=floor) for a, b in pairs)

    losses = differences(*([*each.curves.held_out_loss, each.test_loss] for each in (plain, fast)))
    metrics = differences(*([*each.curves.held_out_metric, each.test] for each in (plain, fast)))
    return "the audit found its scores to differ from the plain run's" if losses or metrics else None
