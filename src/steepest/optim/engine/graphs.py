"""Replays the tensor code of a step as one CUDA graph, where launching its kernels takes longer than running them."""

import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from steepest.optim.engine.stacks import Stack
from steepest.optim.engine.torch_versions import matmul_precision

# Calls that must be alike before one is captured. A scheduled number would otherwise be captured at every step.
_REPEATS = 3
_MOST_CAPTURES = 4
_TOLERANCE = 1e-2


class Section:
    """Calls `function(stack, *settings)` for each stack. It may change only the stack's `work` and factors."""

    usable = True

    def __init__(self, function: Callable[..., None], stacks: list[Stack], small: bool) -> None:
        self._function, self._stacks = function, stacks
        self._device = stacks[0].work.device
        self.small = small  # else a graph saves little, and its temporaries would hold on to much memory
        self._conditions: Hashable = None
        self._repeats = self._captures = 0
        self.graph: Any = None

    def __call__(self, *settings: Hashable) -> None:
        if self.small and self._device.type == "cuda" and Section.usable:
            with torch.cuda.device(self._device):
                self._on_cuda(settings)
        else:
            self._run(settings)

    def _run(self, settings: tuple[Hashable, ...]) -> None:
        for stack in self._stacks:
            self._function(stack, *settings)

    def _on_cuda(self, settings: tuple[Hashable, ...]) -> None:
        conditions = (settings, torch.cuda.current_stream().cuda_stream, matmul_precision("cuda"))
        if conditions != self._conditions:
            self._conditions, self._repeats, self.graph = conditions, 0, None
        self._repeats += 1
        if self.graph is not None:
            self.graph.replay()
        elif self._repeats == _REPEATS and self._captures < _MOST_CAPTURES:
            self._captures += 1
            self.graph = self.run_and_record(settings, self._capture)
        else:
            self._run(settings)

    def run_and_record(self, settings: tuple[Hashable, ...], capture: Callable[[Any], Any]) -> Any:
        """Do the work plainly. Gives a graph of it too, if one can be made that does the same from the same start."""
        tensors = [tensor for stack in self._stacks for tensor in (stack.work, *stack.factors.values())]
        before = [tensor.clone() for tensor in tensors]
        self._run(settings)
        after = [tensor.clone() for tensor in tensors]
        try:
            graph = capture(settings)
            torch._foreach_copy_(tensors, before)
            graph.replay()
            if not all(tensor.isfinite().all() for tensor in after):  # a diverged run proves nothing
                return None
            if all(map(_agree, tensors, after)):
                return graph
            problem = "its replay gave other numbers"
        except RuntimeError as error:
            problem = str(error)
        finally:
            torch._foreach_copy_(tensors, after)
        Section.usable = False
        warnings.warn(f"The optimizer's step goes on without a CUDA graph: {problem}", stacklevel=2)
        return None

    def _capture(self, settings: tuple[Hashable, ...]) -> Any:
        home = torch.cuda.current_stream()
        # cuBLAS has a workspace for each stream, which a graph goes on using. A caller with streams of its own may
        # replay several graphs at once, so its graph stays on its stream. Otherwise each shape gets a branch.
        branching = home == torch.cuda.default_stream()
        branches = [torch.cuda.Stream() if branching else home for _ in self._stacks]
        self._run_on(branches, settings)  # libraries set themselves up on a new stream, which cannot be captured
        graph = torch.cuda.CUDAGraph()
        # A failed capture leaves its own stream current, so ours is put back. Other threads, such as a DataLoader's,
        # may go on using the device.
        with (
            torch.cuda.stream(home),
            torch.cuda.graph(graph, stream=None if branching else home, capture_error_mode="thread_local"),
        ):
            self._run_on(branches, settings)
        return graph

    def _run_on(self, branches: list[Any], settings: tuple[Hashable, ...]) -> None:
        main = torch.cuda.current_stream()
        others = [branch for branch in branches if branch != main]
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
