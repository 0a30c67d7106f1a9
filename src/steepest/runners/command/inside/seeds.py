"""Shifts the seeds that a script sets, and sets those that it does not."""

import ctypes
import gc
import itertools
import operator
import os
import random
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from steepest.origins import is_library_file
from steepest.runners.command.inside.patching import when_imported, wrap, wrap_when_imported
from steepest.seeds import derive

_CHILDS_SEED = "steepest_seed"


def seed_process(run_seed: int, folder: str) -> None:
    """Give this process a seed of its own, so that processes that set none draw different numbers, as they do alone.

    The processes of one rank number themselves in `folder`. Those that `multiprocessing` spawns come up in no fixed
    order, so their parent sends them their seeds.
    """
    seed, children = 0, itertools.count()

    def send(original: Callable[..., dict[str, Any]], *args: Any) -> dict[str, Any]:
        return original(*args) | {_CHILDS_SEED: derive(seed, "child", next(children))}

    def receive(original: Callable[..., None], data: dict[str, Any]) -> None:
        nonlocal seed
        if _CHILDS_SEED in data:
            _seed_globals(seed := data[_CHILDS_SEED])
        original(data)

    wrap_when_imported("multiprocessing.spawn", "get_preparation_data", send)
    wrap_when_imported("multiprocessing.spawn", "prepare", receive)
    if "--multiprocessing-fork" not in sys.orig_argv:
        rank = os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or ""
        for number in itertools.count():
            with suppress(FileExistsError):
                os.mkdir(os.path.join(folder, f"process-{derive(0, rank)}-{number}"))
                break
        _seed_globals(seed := derive(run_seed, rank, number))


def _seed_globals(seed: int) -> None:
    random.seed(seed)
    when_imported("numpy.random", lambda module: module.seed(seed))
    when_imported("torch", lambda torch: torch.manual_seed(seed))


def shift_seeds(shift: int) -> None:
    """Shift the global generators, all of torch's, and the others that the user's own code makes.

    A library's own NumPy generator is left: it may cache what it draws under the seed that it was given.
    """
    always, if_users = partial(_call_shifted, shift, False), partial(_call_shifted, shift, True)

    def shift_numpy(module: Any) -> None:
        wrap(module, "seed", always)
        wrap(module, "default_rng", if_users)
        module.RandomState = _shifted_class(module.RandomState, if_users)

    wrap(random, "seed", always)
    wrap(random.Random, "seed", lambda seed, self, *args, **kwargs: if_users(partial(seed, self), *args, **kwargs))
    when_imported("numpy.random", shift_numpy)
    when_imported("torch", lambda torch: _shift_generators(torch.Generator, shift))
    for name in "PRNGKey", "key":
        wrap_when_imported("jax.random", name, if_users)


def shifted(seed: Any, shift: int) -> Any:
    """Return the shifted seed. Seeds that differ still differ, and one that fits in 32 bits still fits."""
    if isinstance(seed, list | tuple) and seed:
        return [shifted(seed[0], shift), *seed[1:]]
    if isinstance(seed, str | float):
        return f"{seed}+{shift}"
    try:
        high, low = divmod(operator.index(seed), 2**32)
    except TypeError:  # It is None, or a generator.
        return seed
    return high * 2**32 + (low + shift) % 2**32


def _call_shifted(shift: int, only_users: bool, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if only_users and not _is_users_call():
        return original(*args, **kwargs)
    kwargs = {name: shifted(value, shift) if name in ("seed", "a") else value for name, value in kwargs.items()}
    return original(*(shifted(seed, shift) for seed in args[:1]), *args[1:], **kwargs)


def _is_users_call() -> bool:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__") in (__name__, wrap.__module__, "random"):
        frame = frame.f_back
    return frame.f_globals.get("__name__") == "__main__" or not is_library_file(frame.f_code.co_filename)


def _shifted_class(original: type, call: Callable[..., Any]) -> type:
    """Return a class that makes instances of `original` through `call`, and passes for it in `isinstance`."""

    class Shifting(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return call(original, *args, **kwargs) if cls is shifting else super().__call__(*args, **kwargs)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, original) if cls is shifting else super().__instancecheck__(instance)

    shifting = Shifting(original.__name__, (original,), {"__module__": "numpy.random"})
    return shifting


def _shift_generators(generator: Any, shift: int) -> None:
    """Every way to seed torch, on any device, ends in this method. Its class is written in C, and refuses `setattr`."""
    original = generator.manual_seed
    (methods,) = gc.get_referents(vars(generator))
    methods["manual_seed"] = lambda self, seed: original(self, shifted(seed, shift))
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(generator))
