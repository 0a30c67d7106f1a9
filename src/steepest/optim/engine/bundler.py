"""Sorts parameters into bundles, and keeps the plan for as long as it holds."""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steepest.optim.engine import layout
from steepest.optim.engine.bundles import Bundle
from steepest.optim.engine.counters import Counters, SharedCounters, are_shared
from steepest.optim.engine.planner import read_counters, refuse_capture
from steepest.optim.engine.stacks import Scratch, room_for

# A step's temporary tensors are up to four times the size of one bundle's state. So a bundle has at most a quarter of
# all the state, unless that is small anyway, and at most LARGEST weights. One tensor is never cut.
LARGEST, _SMALL_STATE, _PARTS = 1 << 25, 12 << 20, 4


class Member(NamedTuple):
    param: Tensor
    stacked: bool
    state_size: int


class Bundler:
    """Serves one list of parameters, step after step."""

    def __init__(self) -> None:
        self._params: list[Tensor] = []
        self._stacked: list[bool] = []
        self._bundles: list[Bundle] = []
        self._loose: list[Member] = []
        self._captures: Counter[Hashable] = Counter()

    def bundles(
        self,
        owner: Any,
        params: list[Tensor],
        stacked: list[bool],
        counters: Mapping[str, float],
        state_size: Callable[[Tensor, bool], int] = lambda param, stacked: param.numel(),
    ) -> Iterator[Bundle]:
        """Begin and give each bundle. The caller ends its step with `descend` or `finish`."""
        if not params:
            return
        refuse_capture(params[0])
        if not (
            stacked == self._stacked
            and all(map(operator.is_, params, self._params))
            and all(bundle.holds(owner.state) for bundle in self._bundles)
        ):
            members = [Member(*pair, state_size(*pair)) for pair in zip(params, stacked, strict=True)]
            self._plan(owner, members, counters)
            self._params, self._stacked = params, stacked
        for bundle in self._bundles:
            yield bundle.begin(owner.initial_state)
        # One at a time, and forgotten afterwards: a sharded model must not be gathered all at once.
        for member in self._loose:
            if member.param.numel():
                values = None if _is_direct(member) else [_whole_copy(member.param)]
                bundle = _bundle(owner, [member], values, counters, Scratch(_room([member])), None)
                yield bundle.begin(owner.initial_state)

    def _plan(self, owner: Any, members: list[Member], counters: Mapping[str, float]) -> None:
        self._stacked, self._bundles, self._loose = [], [], []
        overlapping = layout.share_memory([member.param for member in members])
        alike = defaultdict(list)
        for member in members:
            layout.refuse_unless_whole_and_real(param := member.param)
            state = owner.state[param]
            if overlapping or not param.numel() or not _is_direct(member) or are_shared(tuple(counters), state):
                self._loose.append(member)
            else:
                alike[param.device, param.dtype, read_counters(counters, state)].append(member)
        all_state = sum(member.state_size for member in members)
        parts = [part for some in alike.values() for part in _cut(some, max(_SMALL_STATE, all_state // _PARTS))]
        scratch = Scratch(max(map(_room, parts), default=0))
        # A graph of large products saves little time, and holds on to their temporary memory.
        captures = self._captures if all_state <= LARGEST else None
        self._bundles = [_bundle(owner, part, None, counters, scratch, captures) for part in parts]


def _room(members: list[Member]) -> int:
    return sum(room_for(member.param.numel()) for member in members)


def _cut(members: list[Member], most_state: int) -> list[list[Member]]:
    parts: list[list[Member]] = [[]]
    weights = state = 0
    for member in sorted(members, key=lambda member: member.param.shape):
        if parts[-1] and (weights + _room([member]) > LARGEST or state + member.state_size > most_state):
            parts.append([])
            weights = state = 0
        parts[-1].append(member)
        weights, state = weights + _room([member]), state + member.state_size
    return parts


def _is_direct(member: Member) -> bool:
    return layout.is_flat(member.param) and (not member.stacked or member.param.is_contiguous())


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
    captures: Counter[Hashable] | None,
) -> Bundle:
    params, stacked = [member.param for member in members], [member.stacked for member in members]
    names, states = tuple(counters), [owner.state[param] for param in params]
    shared = are_shared(names, states[0])
    counted = (
        SharedCounters(names, states[0]) if shared else Counters(names, read_counters(counters, states[0]), states)
    )
    return Bundle(params, values or params, states, stacked, counted, names, scratch, captures)
