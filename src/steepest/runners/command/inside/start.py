"""Prepares a process before the first line of the script."""

import atexit
import base64
import io
import itertools
import os
import pickle
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn

from steepest.runners.command.inside import files, seeds
from steepest.runners.command.inside.patching import when_imported, wrap
from steepest.runners.command.inside.places import watch_trainers
from steepest.runners.command.inside.process_monitor import install
from steepest.runners.command.inside.protocol import ADVICE, CHANNEL, ORDERS, Advice, ChildConfig, Journal
from steepest.runners.command.inside.trackers import RunLabel, Trackers
from steepest.seeds import derive

if TYPE_CHECKING:
    from steepest.runners.command.inside.in_study import StudyTakeover
    from steepest.runners.command.inside.takeover import Takeover

OLDEST_TORCH = "2.4"


def start() -> None:
    """Prepare this process for a study's run or for `steepest run`, as its environment says."""
    if CHANNEL in os.environ:
        _start_in_study(os.environ[CHANNEL])
    elif ADVICE in os.environ:
        _start_advised(pickle.loads(zlib.decompress(base64.b64decode(os.environ[ADVICE]))))


def _start_in_study(channel: str) -> None:
    with open(os.path.join(channel, ORDERS), "rb") as file:
        config: ChildConfig = pickle.load(file)
    journal = Journal(channel)
    journal.note("python")
    for stream in sys.stdout, sys.stderr:  # Processes share the file, and must write whole lines, in order.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, write_through=False)
    seeds.seed_process(lambda: _own_seed(config.seed, channel))
    if config.shift:
        seeds.shift_seeds(config.shift)
    files.guard(journal, channel)
    witness = install(journal, config.home, _label(config), watches_steps=config.swap is None)
    checkpoints = files.Checkpoints(journal, config.began)
    takeover: StudyTakeover | None = None

    def end() -> None:
        atexit.unregister(end)
        checkpoints.check()
        if takeover is not None:
            takeover.report()

    def take_over() -> "Takeover":
        nonlocal takeover
        from multiprocessing.util import Finalize

        from steepest.runners.command.inside.in_study import ProbeTakeover, StudyTakeover

        Finalize(None, end, exitpriority=0)  # A forked process skips `atexit`.
        kind = StudyTakeover if config.probe_steps is None else ProbeTakeover
        takeover = kind(config, journal, witness, checkpoints)
        return takeover

    atexit.register(end)
    if config.swap is not None:
        _watch_optimizers(take_over, journal.refuse)


def _label(config: ChildConfig) -> RunLabel | None:
    label, swap = config.label, config.swap
    if label is None or swap is None or "lr" not in label.settings:
        return label
    return replace(label, lr_factor=1.0 if swap.settings is None else label.settings["lr"] / swap.own_rate)


def _start_advised(advice: Advice) -> None:
    trackers = Trackers(RunLabel(optimizer=advice.name, settings={}, replaces_optimizer=False), home=None)

    def take_over() -> "Takeover":
        from steepest.runners.command.inside.advised import AdvisedTakeover

        return AdvisedTakeover(advice, trackers)

    _watch_optimizers(take_over, lambda reason: sys.exit(f"steepest: {reason}"))


def _own_seed(seed: int, channel: str) -> int:
    """Processes that seed nothing draw different numbers, as they do alone."""
    rank = os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or ""
    for number in itertools.count():
        with suppress(FileExistsError):
            os.mkdir(os.path.join(channel, f"process-{derive(0, rank)}-{number}"))
            break
    return derive(seed, rank, number)


def _watch_optimizers(take_over: "Callable[[], Takeover]", refuse: Callable[[str], NoReturn]) -> None:
    """Mark each optimizer that is built. A process that builds none, such as a launcher, loads nothing more."""
    takeover: Takeover | None = None

    def mark(original: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        nonlocal takeover
        original(optimizer, *args, **kwargs)
        if takeover is None:
            if (version := sys.modules["torch"].__version__) < OLDEST_TORCH:  # torch compares these as versions.
                refuse(f"The script has torch {version}, and replacing its optimizer needs {OLDEST_TORCH} or later.")
            try:
                takeover = take_over()
            except ImportError as error:
                refuse(f"The script's Python, {sys.executable}, needs torch and NumPy: {error}.")
        takeover.mark(optimizer)

    def watch(module: Any) -> None:
        for method in "__init__", "__setstate__":
            wrap(module.Optimizer, method, mark)

    when_imported("torch.optim.optimizer", watch)
    watch_trainers()
