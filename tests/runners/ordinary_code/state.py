"""Places where training code keeps its state."""

import argparse
import collections
import contextvars
import dataclasses
import functools
import io
import itertools
import multiprocessing
import queue
import random
import threading

import numpy as np
import torch
from common import LATE, Net, blobs, cross_entropy, kind, ramped, with_term
from torch.utils.data import DataLoader, TensorDataset

STEP = 0
UNLABELLED = DataLoader(TensorDataset(blobs(40, 7)[0]), batch_size=8)


def entropy(model, x):
    return torch.special.entr(model.head(model.features(x)).softmax(1)).mean()


@kind({"stacks": True, "workers": True}, workers=1)
def global_counter():
    def count():
        global STEP
        STEP += 1
        return STEP

    return ramped(count)


@kind({"stacks": True})
def global_that_the_first_step_defines():
    def count():
        globals()["calls"] = globals().get("calls", 0) + 1
        return globals()["calls"]

    return ramped(count)


@kind({"stacks": True})
def closure_function_attribute_and_mutable_default():
    calls = 0

    def count(seen=[]):  # noqa: B006
        nonlocal calls
        calls += 1
        seen.append(None)
        count.calls = getattr(count, "calls", 0) + 1
        return (calls + len(seen) + count.calls) / 3

    return ramped(count)


@kind({"stacks": True})
def class_attribute_and_singleton():
    class Clock:
        instance, ticks = None, 0

        @classmethod
        def tick(cls):
            cls.instance = cls.instance or cls()
            cls.ticks += 1
            cls.instance.own = getattr(cls.instance, "own", 0) + 1
            return (cls.ticks + cls.instance.own) / 2

    return ramped(Clock.tick)


@kind({"stacks": True})
def global_behind_a_static_method():
    class Clock:
        @staticmethod
        def tick():
            global STEP
            STEP += 1
            return STEP

    return ramped(lambda: Clock.tick())


@kind({"stacks": True})
def vocabulary_that_numbers_its_new_words():
    calls = []
    numbers = collections.defaultdict(lambda: calls.append(None) or len(calls))
    return ramped(lambda: numbers[len(numbers)])


@kind({"stacks": True})
def weights_read_line_by_line():
    lines = io.BufferedReader(io.BytesIO(b"\n".join(b"%d" % step for step in range(100))))
    return ramped(lambda: int(lines.readline()))


@kind({"stacks": False})
def perturbation_that_follows_its_summed_gradient():
    shift = torch.zeros(6, requires_grad=True)
    shift.grad = torch.zeros(6)
    return with_term(lambda model, x, y: entropy(model, x + shift + 9 * shift.grad.clone()))


@kind({"stacks": True})
def dataclass_and_argparse_configs():
    @dataclasses.dataclass(slots=True)
    class Config:
        step: int = 0

    config, args = Config(), argparse.Namespace()

    def count():
        config.step += 1
        args.step = getattr(args, "step", 0) + 1
        return (config.step + args.step) / 2

    return ramped(count)


@kind({"stacks": True})
def dict_with_attribute_access():
    class Config(dict):
        __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__

    config = Config(train=Config(step=0))

    def count():
        config.train.step += 1
        return config.train.step

    return ramped(count)


@kind({"stacks": True})
def meters_in_collections():
    meters, window, tally = collections.defaultdict(list), collections.deque([0], 5), collections.Counter(a=0)

    def count():
        meters["loss"].append(1)
        window.append(len(meters["loss"]))
        tally.update("ab")
        return (max(window) + tally.total()) / 3

    return ramped(count)


@kind()
def log_in_a_data_frame():
    import pandas as pd

    log = pd.DataFrame({"step": [0.0]})

    def count():
        log.loc[len(log)] = [log["step"].iloc[-1] + 1]
        return log["step"].iloc[-1]

    return ramped(count)


@kind({"stacks": True})
def context_variable():
    step = contextvars.ContextVar("step", default=0)
    return ramped(lambda: step.set(step.get() + 1) and step.get())


@kind({"stacks": True})
def thread_local():
    local = threading.local()

    def count():
        local.step = getattr(local, "step", 0) + 1
        return local.step

    return ramped(count)


@kind({"stacks": True})
def counter_shared_with_loader_processes():
    step = multiprocessing.Value("i", 0)

    def count():
        with step.get_lock():
            step.value += 1
            return step.value

    return ramped(count)


@kind({"stacks": True})
def replay_from_a_queue():
    past = queue.Queue()

    def term(model, x, y):
        past.put((x, y))
        x, y = past.get() if past.qsize() > 4 else (x, y)
        return cross_entropy(model.head(model.features(x)), y)

    return with_term(term)


@kind({"stacks": True})
def lazily_imported_module():
    def count():
        import lazy_clock

        return lazy_clock.tick()

    return ramped(count)


@kind({"stacks": True})
def cached_singleton():
    clock = functools.cache(lambda: itertools.count(1))
    return ramped(lambda: next(clock()))


@kind({"stacks": True})
def cache_that_the_script_has_used():
    masks = functools.cache(lambda phase: torch.arange(8) >= phase)
    masks(0)
    return with_term(lambda model, x, y: (model.features(x) * masks(model.steps // 4)).square().mean())


@kind()
def anchor_in_a_cached_property():
    class Anchored(Net):
        @functools.cached_property
        def anchor(self):
            return self.head.weight.detach().clone()

    return with_term(lambda model, *_: model.is_late and (model.head.weight - model.anchor).square().sum(), Anchored)


@kind({"stacks": True})
def schedule_from_itertools():
    schedule = itertools.chain(itertools.repeat(0, LATE), map(float, itertools.count(LATE)))
    return ramped(lambda: next(schedule))


@kind({"stacks": True})
def bound_next_of_a_counter():
    return ramped(itertools.count().__next__)


@kind(refusal="Scoring advances the iterator .*schedule.* only if model.training")
def generator_that_scoring_advances_too():
    def schedule():
        yield from range(100)

    steps = schedule()
    return ramped(lambda: next(steps))


@kind({"stacks": True})
def generator_that_reads_a_variable():
    scale = 0
    shifts = (scale * step for step in itertools.count())

    def term(model, x, y):
        nonlocal scale
        scale = 0.1 * model.is_late
        return entropy(model, x + next(shifts)) if model.training else 0

    return with_term(term)


@kind({"stacks": True})
def passes_cut_from_an_endless_cycle():
    batches = itertools.cycle([blobs(12, seed) for seed in range(7)])
    return {"train": lambda seed: itertools.islice(batches, 5)}


@kind({"stacks": True})
def cycle_over_the_layers():
    model = Net()
    layers = itertools.cycle([model.first, model.head, model.head])
    return with_term(lambda *_: next(layers).weight.square().mean(), model)


@kind({"stacks": True})
def endless_generator_of_unlabelled_data():
    def forever(*loaders):
        while True:
            yield from itertools.chain(*loaders)

    batches = forever(UNLABELLED)
    return with_term(lambda model, *_: entropy(model, *next(batches)) if model.training else 0)


@kind({"stacks": True})
def cycle_of_a_loader():
    batches = itertools.cycle(UNLABELLED)
    return with_term(lambda model, *_: entropy(model, *next(batches)) if model.training else 0)


@kind({"stacks": True})
def loader_restarted_when_it_runs_out():
    batches = iter(UNLABELLED)

    def term(model, *_):
        nonlocal batches
        if not model.training:
            return 0
        try:
            (x,) = next(batches)
        except StopIteration:
            (x,) = next(batches := iter(UNLABELLED))
        return entropy(model, x)

    return with_term(term)


@kind({"stacks": True})
def generator_that_only_training_advances():
    noise = np.random.default_rng(0)
    shifts = (noise.normal() for _ in itertools.count())
    return with_term(lambda model, x, y: entropy(model, x + (next(shifts) if model.training else 0)))


@kind({"stacks": True})
def own_random_generators():
    own = np.random.default_rng(0), np.random.RandomState(1), random.Random(2)
    sobol = torch.quasirandom.SobolEngine(1)
    return with_term(lambda model, x, y: entropy(model, x + sum(each.random() for each in own) + sobol.draw()))


@kind()
def mixup_with_a_torch_generator():
    generator = torch.Generator().manual_seed(3)
    return with_term(lambda model, x, y: entropy(model, x.lerp(x[torch.randperm(len(x), generator=generator)], 0.3)))


@kind({"stacks": True})
def scheduler_of_a_loss_weight():
    dummy = torch.optim.SGD([torch.zeros(1)], lr=1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(dummy, 1.22)

    def count():
        dummy.step()
        scheduler.step()
        return scheduler.get_last_lr()[0]

    return ramped(count)


@kind({"stacks": True})
def long_table_of_records():
    records = [{"seen": 0} for _ in range(1000)]

    def count():
        records[500]["seen"] += 1
        return records[500]["seen"]

    return ramped(count)


@kind({"stacks": True})
def long_table_of_records_written_late():
    records = [{"seen": 0} for _ in range(1000)]

    def term(model, x, y):
        records[500]["seen"] += model.is_late
        return records[500]["seen"] * entropy(model, x)

    return with_term(term)


@kind({"stacks": True})
def class_counts_in_numpy():
    counts = np.ones(3)

    def loss(logits, y):
        np.add.at(counts, y.numpy(), 1)
        return cross_entropy(logits + (counts.sum() > 100) * torch.tensor(counts).log().float(), y)

    return {"loss": loss}


@kind({"stacks": False})
def flooding_by_the_history_of_losses():
    history = []

    def loss(logits, y):
        history.append((value := cross_entropy(logits, y)).item())
        return value * (0.3 if len(history) > LATE and history[-1] < np.mean(history) else 1)

    return {"loss": loss}
