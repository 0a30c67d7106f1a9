"""Captures CUDA graphs, and replays an optimizer step's matrix products as one to speed up `graph=True`."""

import logging
import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from steepest.optim.engine.stacks import Stack
from steepest.optim.engine.torch_versions import matmul_precision

logger = logging.getLogger(__name__)

# A graph freezes its arguments, so a hyperparameter on a schedule would otherwise need a new capture at every step.
_EQUAL_CALLS_BEFORE_CAPTURE = 3
_MOST_CAPTURES = 4
_TOLERANCE = 1e-2  # A replay may differ from eager mode by this share of a tensor's norm.

Result = TypeVar("Result")


def capture(work: Callable[[], Result], stream: Any) -> tuple[Any, Result]:
    """Record `work()` on `stream`, whose device it must use. Give the graph, and what `work` returned.

    The work must have run on its streams before, since libraries cannot set themselves up during a capture.
    """
    graph = torch.cuda.CUDAGraph()
    # torch keeps a cuBLAS workspace for each stream, and frees them when another graph is destroyed or torch.compile
    # records one. With none left before the capture, the graph makes its own in its private pool. With none left
    # after it, no other work is given those.
    torch._C._cuda_clearCublasWorkspaces()
    try:
        # A failed capture leaves its stream current, so the caller's is put back. Other threads, such as a
        # DataLoader's, may go on using the device.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
        ):
            result = work()
    finally:
        torch._C._cuda_clearCublasWorkspaces()
    return graph, result


class StackGraph:
    """Calls `function(stack, *settings)` for each stack, and replays that as one graph once the calls repeat.

    A stack batches the matrices of one shape. The function may change only its scratch tensor `work` and its `factors`,
    which are optimizer state such as preconditioners. `captures` counts each function's captures. It outlives this
    object, which is made anew whenever the set of parameters with gradients changes.
    """

    usable = True  # One failed capture stops all further ones in this process.

    def __init__(self, function: Callable[..., None], stacks: list[Stack], captures: Counter[Hashable]) -> None:
        self._function, self._stacks, self._captures = function, stacks, captures
        self._conditions: Hashable = None
        self._repeats = 0
        self._graph: Any = None

    def __call__(self, *settings: Hashable) -> None:
        conditions = settings, matmul_precision("cuda")
        if conditions != self._conditions:
            self._conditions, self._repeats, self._graph = conditions, 0, None
        self._repeats += 1
        with torch.cuda.device_of(self._stacks[0].work):
            if self._graph is not None:
                self._graph.replay()
            elif self._repeats == _EQUAL_CALLS_BEFORE_CAPTURE and self._may_capture():
                self._graph = self._run_and_record(settings)
            else:
                self._run(settings)

    def _may_capture(self) -> bool:
        self._captures[self._function] += 1
        if self._captures[self._function] == _MOST_CAPTURES + 1:
            logger.info("The optimizer's step keeps changing, so no more CUDA graphs are captured for it.")
        return StackGraph.usable and self._captures[self._function] <= _MOST_CAPTURES

    def _run(self, settings: tuple[Hashable, ...]) -> None:
        for stack in self._stacks:
            self._function(stack, *settings)

    def _run_and_record(self, settings: tuple[Hashable, ...]) -> Any:
        """Run the function in eager mode, and return a graph of it if a replay from the same state agrees."""
        tensors = [tensor for stack in self._stacks for tensor in (stack.work, *stack.factors.values())]
        before = [tensor.clone() for tensor in tensors]
        self._run(settings)
        after = [tensor.clone() for tensor in tensors]
        try:
            graph = self._capture(settings)
            torch._foreach_copy_(tensors, before)
            graph.replay()
            if not all(tensor.isfinite().all() for tensor in after):  # A diverged run proves nothing.
                return None
            if all(map(_agree, tensors, after)):
                return graph
            problem = "its replay gave other numbers"
        except RuntimeError as error:
            problem = str(error)
        finally:
            torch._foreach_copy_(tensors, after)
        StackGraph.usable = False
        warnings.warn(f"The optimizer's step goes on without a CUDA graph: {problem}", stacklevel=2)
        return None

    def _capture(self, settings: tuple[Hashable, ...]) -> Any:
        # Each shape gets a branch. The graph gets a new stream too, as torch's default one is on the first GPU.
        branches = [torch.cuda.Stream() for _ in self._stacks]
        self._run_on(branches, settings)
        return capture(lambda: self._run_on(branches, settings), torch.cuda.Stream())[0]

    def _run_on(self, branches: list[Any], settings: tuple[Hashable, ...]) -> None:
        main = torch.cuda.current_stream()
        others = [branch for branch in branches if branch != main]  # torch hands out the same 32 streams in turn.
        for branch in others:
            branch.wait_stream(main)
        try:
            for stack, branch in zip(self._stacks, branches, strict=True):
                with torch.cuda.stream(branch):
                    self._function(stack, *settings)
        finally:
            for branch in others:
                main.wait_stream(branch)


def _agree(replayed: Tensor, plain: Tensor) -> bool:
    return bool(torch.linalg.vector_norm(replayed - plain) <= _TOLERANCE * torch.linalg.vector_norm(plain))
