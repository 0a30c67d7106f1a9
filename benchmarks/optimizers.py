"""Times optimizer steps beside torch.optim, other packages and the memory floor.

python benchmarks/optimizers.py steps [--rule adam nadam] [--size mlp gpt2] [--device cuda]
python benchmarks/optimizers.py whole [--cpu-time]    the whole-tensor rules, at sizes that take a few minutes in all
python benchmarks/optimizers.py first | dead | memory [--rule ...]
"""

import argparse
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time

import torch
from optimizers_field import (
    CYCLE,
    FACTORING,
    ORTHOGONALISING,
    RULES,
    SIZES,
    SUMMING,
    WHOLE_TENSOR,
    ours,
    rivals,
    shapes_for,
)
from torch.utils._python_dispatch import TorchDispatchMode

from steepest import optim
from steepest.optim.engine.program import program_for

TURN = 0.06  # seconds
WHOLE_ROWS = {
    "mlp": WHOLE_TENSOR,
    "cnn": (*SUMMING, *ORTHOGONALISING),
    "gpt-tiny": FACTORING,
    "gpt-mini": (*SUMMING, *ORTHOGONALISING),
    "gpt2": ("adafactor", "lamb", "prodigy"),
}
clock = time.perf_counter


def make_params(shapes, device):
    # One block of noise, repeated: drawing 124 M numbers takes longer than the timing.
    noise = torch.randn(1 << 20, device=device)

    def filled(shape, shift):
        size = math.prod(shape)
        return noise.roll(shift).repeat(-(-size // len(noise)))[:size].clone().view(shape)

    params = [torch.nn.Parameter(filled(shape, 2 * i).mul_(0.02)) for i, shape in enumerate(shapes)]
    for i, param in enumerate(params):
        param.grad = filled(param.shape, 2 * i + 1).mul_(0.01)
    return params


def stepper(build, params, warm_up=2):
    """A function that takes one step, with the first ones already taken."""
    optimizer = build(params)
    if hasattr(optimizer, "train"):
        optimizer.train()
    if isinstance(optimizer, optim.ESGD):  # its probe is a backward pass, and is not timed
        optimizer.param_groups[0]["probe_every"] = 10**9
        grads = [param.grad for param in params]
        for param in params:
            param.grad = param * 2
        optimizer.step()
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
    step = (lambda: optimizer.step(loss=1.0)) if isinstance(optimizer, optim.Eve) else optimizer.step
    for _ in range(warm_up):
        step()
    return step


def seconds(function, calls):
    wait = torch.accelerator.synchronize if torch.accelerator.is_available() else lambda: None
    wait()
    start = clock()
    for _ in range(calls):
        function()
    wait()
    return (clock() - start) / calls


def race(functions, budget, multiple=1):
    """Each function's median time.

    They take turns, so that a busy machine slows all alike, but long enough turns for each to fill the caches.
    """
    once = [seconds(function, multiple) for function in functions]
    if multiple * sum(once) > 5:
        return once
    # A single call finds the caches cold, and would make the turns too short.
    once = [seconds(f, 20 * multiple) if took < TURN / 20 else took for f, took in zip(functions, once, strict=True)]
    calls = [multiple * max(1, int(TURN / (multiple * took))) for took in once]
    rounds = max(3, int(budget / TURN))
    times = [[seconds(f, count) for f, count in zip(functions, calls, strict=True)] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def arrays_moved(rule):
    """How many arrays of the model's size the rule must read, plus how many it must write."""
    optimizer = ours(rule)([torch.zeros(1)])
    program = program_for(optimizer.rule, optimizer.param_groups[0], list(optimizer.counters.values()), False)
    return program.operands + len(program.results)


class ProductTimer(TorchDispatchMode):
    """Adds up the time spent in matrix products and factorisations."""

    spent = 0.0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        start = clock()
        result = operation(*args, **(kwargs or {}))
        if re.search(r"mm_?\.|linalg_(qr|eigh|solve)", str(operation)):
            self.spent += clock() - start
        return result


def in_products(step, calls):
    times = []
    with ProductTimer() as timer:
        for _ in range(3):
            timer.spent = 0
            seconds(step, calls)
            times.append(timer.spent / calls)
    return statistics.median(times)


def time_steps(rule, size, options):
    shapes = shapes_for(rule, size)
    multiple = CYCLE if rule in FACTORING else 1

    def prepared(build):
        # New tensors, since some rivals overwrite gradients. The warm-up outlasts the first steps' extra work.
        return stepper(build, make_params(shapes, options.device), max(multiple, 2 if options.device == "cpu" else 5))

    others = {} if options.alone else rivals(rule)
    close_race = {"steepest": prepared(ours(rule))}
    if rule not in WHOLE_TENSOR:
        a, b = (torch.ones(sum(map(math.prod, shapes)), device=options.device) for _ in range(2))
        close_race["floor"] = lambda: a.add_(b)
    if "torch fused" in others:
        close_race["torch fused"] = prepared(others.pop("torch fused"))
    times = dict(zip(close_race, race(close_race.values(), options.seconds, multiple), strict=True))
    products = rule in (*ORTHOGONALISING, *FACTORING) and options.device == "cpu"
    ratios = {"× products": times["steepest"] / in_products(close_race["steepest"], multiple)} if products else {}
    close_race.clear()
    for name, build in others.items():  # one at a time, to fit in memory
        (times[name],) = race([prepared(build)], 0, multiple)

    if "floor" in times:
        times["floor"] *= arrays_moved(rule) / 3
        ratios["× floor"] = times["steepest"] / times["floor"]
    if rival_times := [value for name, value in times.items() if name not in ("steepest", "floor")]:
        ratios["speed-up"] = min(rival_times) / times["steepest"]
    return {name: 1e3 * value for name, value in times.items()} | ratios


def time_first_step(rule, size, options):
    """Importing steepest.optim, building the optimizer and stepping once, in a new process that has torch loaded."""
    name, settings = RULES[rule]
    script = f"""
import time, torch
params = [torch.randn(shape, device={options.device!r}, requires_grad=True) for shape in {SIZES[size]}]
for param in params:
    param.grad = param * 2
start = time.perf_counter()
from steepest import optim
optim.{name}(params, **{settings}).step(lambda: 1.0)
print(time.perf_counter() - start)
"""
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"STEEPEST_CACHE": cache, "TRITON_CACHE_DIR": cache}
        return {
            key: 1e3 * float(subprocess.check_output([sys.executable, "-c", script], env=env))
            for key in ("cold", "warm")
        }


def time_dead_units(rule, size, options):
    """A step after 3,000 in which half of the gradients were zero, beside one with all units alive."""
    params = make_params(SIZES[size], options.device)
    aged = stepper(ours(rule), params)
    for param in params:
        param.grad.view(-1)[::2] = 0
    seconds(aged, 3000)
    alive, dead = race([stepper(ours(rule), make_params(SIZES[size], options.device)), aged], options.seconds)
    return {"alive": 1e3 * alive, "dead": 1e3 * dead, "ratio": dead / alive}


def measure_memory(rule, size, options):
    """Bytes that torch allocates during a step."""
    step = stepper(ours(rule), make_params(SIZES[size], options.device))
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = profile.events()
    return {"bytes": sum(max(0, e.self_cpu_memory_usage) + max(0, e.self_device_memory_usage) for e in events)}


MEASURES = {
    "steps": time_steps,
    "whole": time_steps,
    "first": time_first_step,
    "dead": time_dead_units,
    "memory": measure_memory,
}


def main():
    global clock
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=MEASURES, nargs="?", default="steps")
    parser.add_argument("--rule", nargs="+", choices=RULES)
    parser.add_argument("--size", nargs="+", choices=SIZES)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--alone", action="store_true", help="time no rivals")
    parser.add_argument("--seconds", type=float, default=0.3, help="time spent on each figure")
    parser.add_argument("--save", type=argparse.FileType("a"), help="append each row to this file, as JSON")
    parser.add_argument("--cpu-time", action="store_true", help="one thread's CPU time, for a busy machine")
    options = parser.parse_args()
    if options.cpu_time:
        torch.set_num_threads(1)
        clock = time.process_time
    # Thousands of SOAP's steps take many minutes, so the whole-tensor rules age only on request.
    rules = options.rule or [rule for rule in RULES if options.measure != "dead" or rule not in WHOLE_TENSOR]
    print(f"torch {torch.__version__}, {options.device}, {torch.get_num_threads()} threads; times in ms")
    for size in options.size or (SIZES if options.measure in ("steps", "whole") else ["cnn"]):
        print(f"{size}: {sum(map(math.prod, SIZES[size])):,} parameters in {len(SIZES[size])} tensors")
        for rule in WHOLE_ROWS[size] if options.measure == "whole" and not options.rule else rules:
            row = MEASURES[options.measure](rule, size, options)
            print(f"  {rule:18}", " | ".join(f"{name} {value:.4g}" for name, value in row.items()), flush=True)
            if options.save:
                print(
                    json.dumps({"measure": options.measure, "size": size, "rule": rule, **row}),
                    file=options.save,
                    flush=True,
                )


if __name__ == "__main__":
    main()
