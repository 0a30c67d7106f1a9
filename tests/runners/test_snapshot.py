"""Random graphs of objects, changed at random, come back equal and identical."""

import copy
import itertools
import random
from collections import Counter, OrderedDict, defaultdict, deque

import numpy as np
import pytest
import torch

from steepest.isolation.snapshot import StateSnapshot


class Open:
    pass


class Other:
    pass


class Slotted:
    __slots__ = "a", "b", "c"


def closure():
    held = None

    def hold(value):
        nonlocal held
        held = value

    return hold


MAKERS = [
    *(list, dict, set, OrderedDict, Counter, bytearray, Open, Slotted, closure),
    *(lambda: defaultdict(list), lambda: deque(maxlen=2), lambda: np.zeros((2, 3)).T, lambda: torch.zeros(3)),
    *(lambda: random.Random(0), lambda: np.random.default_rng(0), torch.Generator),
]


def change(node, value, draw):
    name, removes = draw.choice("abc"), draw.random() < 0.3
    match node:
        case list() | deque():
            node.reverse() if removes else node.append(value)
        case dict():
            node.pop(name, None)
            if not removes:
                node[name] = value
        case set():
            node ^= {name}
        case bytearray():
            node += name.encode()
        case Open() if removes and name == "a":
            node.__class__ = Other
        case Open() | Other() | Slotted():
            delattr(node, name) if removes and hasattr(node, name) else setattr(node, name, value)
        case np.ndarray():
            node[1] = np.nan if removes else draw.random()
        case torch.Tensor() if removes:
            node.data = torch.ones(draw.randrange(1, 4))
        case torch.Tensor():
            draw.choice([node, node.data]).add_(1)
        case random.Random() | np.random.Generator():
            node.random()
        case torch.Generator():
            torch.rand(1, generator=node)
        case _:
            node(value)


def look(node):
    """What it holds itself: numbers by value, and objects by identity."""
    match node:
        case list() | deque():
            return list(map(id, node))
        case dict():
            return [(name, id(value)) for name, value in node.items()]
        case set() | bytearray():
            return node.copy()
        case Open() | Other() | Slotted():
            return type(node), [id(getattr(node, name, None)) for name in "abc"]
        case np.ndarray():
            return node.tobytes()
        case torch.Tensor():
            return node.data_ptr(), node.tolist()
        case random.Random() | np.random.Generator():
            return copy.deepcopy(node).random()
        case torch.Generator():
            return node.get_state().numpy().tobytes()
    return id(node.__closure__[0].cell_contents)


@pytest.mark.parametrize("brief", [False, True])
def test_a_graph_comes_back(brief):
    for seed in range(60):
        draw = random.Random(seed)
        nodes = [draw.choice(MAKERS)() for _ in range(20)]
        for _ in range(60):
            change(draw.choice(nodes), draw.choice(nodes), draw)
        held = {number for node in nodes if isinstance(node, list | deque) for number in look(node)}
        roots = [node for node in nodes if id(node) not in held or isinstance(node, list | deque)]
        before, snapshot = list(map(look, nodes)), StateSnapshot(*roots, brief=brief)
        for _ in range(2):
            with snapshot:
                for _ in range(40):
                    change(draw.choice(nodes), draw.choice([*nodes, []]), draw)
                assert list(map(look, nodes)) != before
            assert list(map(look, nodes)) == before, seed


def test_iterators_come_back_to_their_place():
    layers = [
        *(enumerate, itertools.cycle, lambda inner: map(str, inner), lambda inner: zip(inner, itertools.count())),
        *(
            lambda inner: itertools.chain("ab", inner),
            lambda inner: zip(itertools.repeat(1, 30), inner, itertools.count(0.5, 2)),
        ),
    ]

    def nest(seed):
        draw = random.Random(seed)
        iterator = iter(draw.choice([list, tuple, dict.fromkeys])(range(5)))
        for layer in draw.choices(layers, k=3):
            iterator = layer(iterator)
        take(iterator, draw.randrange(8))
        return iterator

    def take(iterator, count):
        return list(itertools.islice(iterator, count))

    for seed in range(200):
        snapshot = StateSnapshot(holder := [first := nest(seed)])
        snapshot.restore()
        assert holder[0] is first
        for count in 3, 20, 1, 20:
            with snapshot:
                assert take(holder[0], count) == take(nest(seed), count), seed
