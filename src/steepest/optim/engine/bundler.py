"""Sorts parameters into bundles, and keeps the plan for as long as it holds."""

import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steepest.optim.engine import layout
from steepest.optim.engine.bundles import Bundle
from steepest.optim.engine.counters import Counters, SharedCounters, are_shared
from steepest.optim.engine.planner import read_counters, refuse_capture
from steepest.optim.engine.stacks import Scratch, room_for

# Elements in a bundle, unless one tensor has more. It bounds the scratch memory and the products' temporaries.
LARGEST = 1 << 25


class Member(NamedTuple):
    param: Tensor
    stacked: bool


class Bundler:
    """Serves one list of parameters, step after step."""

    def __init__(self) -> None:
        self._params: list[Tensor] = []
        self._stacked: list[bool] = []
        self._bundles: list[Bundle] = []
        self._loose: list[Member] = []

    def bundles(
        self, owner: Any, params: list[Tensor], stacked: list[bool], counters: Mapping[str, float]
    ) -> Iterator[Bundle]:
        """Each bundle, begun. The caller ends its step with `descend` or `finish`."""
        if not params:
            return
        refuse_capture(params[0])
        if not (
            stacked == self._stacked
            and all(map(operator.is_, params, self._params))
            and all(bundle.holds(owner.state) for bundle in self._bundles)
        ):
            self._plan(owner, params, stacked, counters)
        for bundle in self._bundles:
            yield bundle.begin(owner.initial_state)
        # One at a time, and forgotten afterwards: a sharded model must not be gathered all at once.
        for member in self._loose:
            if member.param.numel():
                values = None if _is_direct(*member) else [_whole_copy(member.param)]
                bundle = _bundle(owner, [member], values, counters, Scratch(_room([member])), False)
                yield bundle.begin(owner.initial_state)

    def _plan(self, owner: Any, params: list[Tensor], stacked: list[bool], counters: Mapping[str, float]) -> None:
        self._stacked, self._bundles, self._loose = [], [], []
        overlapping = layout.share_memory(params)
        alike = defaultdict(list)
        for param, several in zip(params, stacked, strict=True):
            layout.refuse_unless_whole_and_real(param)
            state = owner.state[param]
            if overlapping or not param.numel() or not _is_direct(param, several) or are_shared(tuple(counters), state):
                self._loose.append(Member(param, several))
            else:
                alike[param.device, param.dtype, read_counters(counters, state)].append(Member(param, several))
        parts = [part for members in alike.values() for part in _cut(members)]
        sizes = list(map(_room, parts))
        scratch = Scratch(max(sizes, default=0))
        self._bundles = [_bundle(owner, part, None, counters, scratch, sum(sizes) <= LARGEST) for part in parts]
        self._params, self._stacked = params, stacked


def _room(members: list[Member]) -> int:
    return sum(room_for(member.param.numel()) for member in members)


def _cut(members: list[Member]) -> list[list[Member]]:
    parts: list[list[Member]] = [[]]
    size = 0
    for member in sorted(members, key=lambda member: member.param.shape):
        size += _room([member])
        if size > LARGEST and parts[-1]:
            parts.append([])
            size = _room([member])
        parts[-1].append(member)
    return parts


def _is_direct(param: Tensor, stacked: bool) -> bool:
    return layout.is_flat(param) and (not stacked or param.is_contiguous())


def _whole_copy(param: Tensor) -> Tensor:
    value = torch.empty(param.shape, dtype=param.dtype, device=param.device)
    value.copy_(layout.whole(param))
    return value


def _bundle(
    owner: Any,
    members: list[Member],
    values: list[Tensor] | None,
    counters: Mapping[str, float],
    scratch: Scratch,
    small: bool,
) -> Bundle:
    params, stacked = [member.param for member in members], [member.stacked for member in members]
    names, states = tuple(counters), [owner.state[param] for param in params]
    shared = are_shared(names, states[0])
    counted = (
        SharedCounters(names, states[0]) if shared else Counters(names, read_counters(counters, states[0]), states)
    )
    return Bundle(params, values or params, states, stacked, counted, names, scratch, small)
