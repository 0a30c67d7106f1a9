"""CUDA graphs are off unless asked for, and safe when they are on. Without a GPU, a model of CUDA stands in for it."""

import contextlib
import gc
import itertools
import random
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from optim_catalog import MATRIX, RULES, assert_close, make_params, needs_gpu, noise, on_path, train, trajectory

from steepest import optim
from steepest.optim.engine import graphs
from steepest.optim.engine.graphs import StackGraph
from steepest.optim.engine.stacks import Stack

SHAPES = [(4, 4), (5,), (4, 4), (3, 2, 2, 2)]
pytestmark = pytest.mark.filterwarnings("error:The optimizer's step goes on without")


@pytest.fixture
def captures(monkeypatch):
    """Gets an entry for each capture."""
    made, capture = [], StackGraph._capture
    monkeypatch.setattr(StackGraph, "usable", True)
    monkeypatch.setattr(StackGraph, "_capture", lambda *args: made.append(1) or capture(*args))
    return made


def double_and_count(stack):
    stack.work.mul_(2)
    stack.factor("calls").add_(1)


@pytest.mark.parametrize("outcome", ["right", "wrong", "fails"])
def test_a_graph_is_kept_only_if_it_replays_the_plain_work(outcome, monkeypatch, recwarn):
    stack = Stack(torch.empty(2, 2), [{}], False, torch.ones(4), {})

    def capture(*_):
        double_and_count(stack)  # as the warm-up does
        if outcome == "fails":
            raise RuntimeError("operation not permitted when stream is capturing")
        return SimpleNamespace(replay=lambda: double_and_count(stack) if outcome == "right" else stack.work.mul_(2))

    monkeypatch.setattr(StackGraph, "usable", True)
    monkeypatch.setattr(StackGraph, "_capture", capture)
    step = StackGraph(double_and_count, [stack], Counter())
    for _ in range(5):
        step()
    assert (stack.work.unique().item(), stack.factors["calls"].item()) == (32, 5)
    assert (step._graph is not None) == StackGraph.usable == (len(recwarn) == 0) == (outcome == "right")


def step_with_a_layer_often_skipped(**options):
    params, skips = make_params([(4, 4)] * 3), random.Random(0)
    optimizer = RULES["Muon"](params, foreach=True, **options)
    for step in range(100):
        for index, param in enumerate(params):
            param.grad = None if index == 2 and skips.random() < 0.2 else noise((4, 4), step + index)
        optimizer.step()
    return params


@pytest.mark.parametrize(("options", "expected"), [({}, 0), ({"graph": True}, 4)])
def test_graphs_are_captured_only_on_request_and_only_a_few_times(options, expected, monkeypatch):
    plain, made = step_with_a_layer_often_skipped(), []

    def capture(self, settings):
        made.append(1)
        return SimpleNamespace(replay=lambda: self._run(settings))

    monkeypatch.setattr(StackGraph, "_capture", capture)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.cuda, "device_of", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    assert_close(step_with_a_layer_often_skipped(**options), plain)
    assert len(made) == expected


def test_a_graph_is_refused_where_there_are_no_products():
    with pytest.raises(ValueError, match="AdamW has none"):
        optim.AdamW(make_params(), graph=True)


class ModelOfCuda:
    """Streams, and cuBLAS workspaces as torch keeps them. `torch.cuda.graph` itself stays real."""

    def __init__(self, monkeypatch):
        self.device, self.capturing = 0, None
        self.workspaces, self.owners = {}, []
        self.pools = [itertools.cycle([self.new_stream(device) for _ in range(32)]) for device in range(2)]
        self.current = {device: self.new_stream(device) for device in range(2)}
        fakes = {
            "Stream": lambda: next(self.pools[self.device]),
            "current_stream": lambda: self.current[self.device],
            "stream": self.on,
            "CUDAGraph": self.new_graph,
            "synchronize": lambda: None,
            "empty_cache": lambda: None,
        }
        for name, fake in fakes.items():
            monkeypatch.setattr(torch.cuda, name, fake)
        monkeypatch.setattr(torch.cuda.graph, "default_capture_stream", None)
        monkeypatch.setattr(torch._C, "_host_emptyCache", lambda: None, raising=False)
        monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", self.workspaces.clear, raising=False)

    def new_stream(self, device):
        return type("Stream", (), {"device": device, "wait_stream": lambda *_: None})()

    def new_graph(self):
        def begin(**_):
            self.capturing, graph.device = graph, self.device

        graph = SimpleNamespace(capture_begin=begin, capture_end=lambda: setattr(self, "capturing", None))
        return graph

    @contextlib.contextmanager
    def on(self, stream):
        before = self.device, dict(self.current)
        self.device, self.current[stream.device] = stream.device, stream
        yield
        self.device, self.current = before

    def multiply(self, stack):
        """A stream's first product makes its workspace, in the pool of the graph that is being captured, if any."""
        owner = self.workspaces.setdefault(self.current[self.device], self.capturing)
        self.owners.append(owner is self.capturing)


def test_a_graph_is_captured_on_its_own_gpu_and_shares_no_workspace(monkeypatch):
    cuda = ModelOfCuda(monkeypatch)
    for cuda.device in [0, 1] * 6:
        assert StackGraph(cuda.multiply, [None] * 6, Counter())._capture(()).device == cuda.device
    assert cuda.owners == [True] * (12 * 6 * 2)


@needs_gpu
@pytest.mark.parametrize("own_stream", [False, True])
@pytest.mark.parametrize("name", [*MATRIX, "Adafactor"])
def test_steps_in_a_cuda_graph_are_the_plain_ones(name, own_stream, captures):
    with on_path("cuda"), torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        plain = trajectory(RULES[name], 10, SHAPES)
        assert not captures
        assert_close(trajectory(RULES[name], 10, SHAPES, graph=True), plain)
    assert captures


def destroy_another_graph():
    x, graph = torch.ones(512, 512), torch.cuda.CUDAGraph()
    x @ x
    with torch.cuda.graph(graph):
        x @ x


def compile_with_graphs():
    multiply, x = torch.compile(lambda x: (x @ x).relu(), mode="reduce-overhead"), torch.ones(512, 512)
    for _ in range(3):
        multiply(x)


@needs_gpu
@pytest.mark.parametrize("free_workspaces", [destroy_another_graph, compile_with_graphs])
def test_a_replay_writes_to_no_memory_that_torch_has_freed(free_workspaces, captures):
    shapes = [(64, 32768), (512, 512), (512, 512)]  # A product with a long inner axis uses its workspace.
    with on_path("cuda"):
        params = make_params(shapes)
        optimizer = RULES["Muon"](params, graph=True)
        train(optimizer, params, 4)
        free_workspaces()
        gc.collect()
        torch.cuda.empty_cache()
        bystanders = [torch.ones(1 << 21) for _ in range(64)]
        assert_close(train(optimizer, params, 4, start=4), trajectory(RULES["Muon"], 8, shapes), 1e-4)
    assert captures
    assert all(tensor.eq(1).all() for tensor in bystanders)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_each_gpu_has_a_graph_of_its_own(captures):
    with torch.device("cuda:0"):
        first = trajectory(RULES["Muon"], 8, SHAPES, graph=True)
    with torch.device("cuda:1"):
        assert_close(trajectory(RULES["Muon"], 8, SHAPES, graph=True), first)
    assert len(captures) == 2


@needs_gpu
def test_a_layer_that_is_often_skipped_costs_only_a_few_captures(captures):
    with on_path("cuda"):
        assert_close(step_with_a_layer_often_skipped(graph=True), step_with_a_layer_often_skipped())
    assert len(captures) == graphs._MOST_CAPTURES
