"""Prepares a process before the first line of the script."""

import base64
import io
import os
import pickle
import sys
import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from steepest.runners.command.inside import files, seeds
from steepest.runners.command.inside.call_site import watch_trainers
from steepest.runners.command.inside.patching import wrap_when_imported
from steepest.runners.command.inside.process_monitor import ProcessMonitor
from steepest.runners.command.inside.protocol import ADVICE, CHANNEL, CONFIG, Advice, ChildConfig, Journal
from steepest.runners.command.inside.trackers import RunLabel, Trackers

if TYPE_CHECKING:
    from steepest.runners.command.inside.step_hook import StepHook

OLDEST_TORCH = "2.4"


def start() -> None:
    """Prepare this process for a study's run or for `steepest run`, as its environment says."""
    if CHANNEL in os.environ:
        _start_in_study(os.environ[CHANNEL])
    elif ADVICE in os.environ:
        _start_advised(pickle.loads(zlib.decompress(base64.b64decode(os.environ[ADVICE]))))


def _start_in_study(channel: str) -> None:
    with open(os.path.join(channel, CONFIG), "rb") as file:
        config: ChildConfig = pickle.load(file)
    journal = Journal(channel)
    for stream in sys.stdout, sys.stderr:  # Processes share the file, and must write whole lines, in order.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, write_through=False)
    seeds.seed_process(config.seed, channel)
    if config.shift:
        seeds.shift_seeds(config.shift)
    assert config.guard is not None
    files.guard(journal, config.guard, config.began)
    monitor = ProcessMonitor(config, journal)
    monitor.install()

    def make_hook() -> "StepHook":
        from steepest.runners.command.inside.study_hook import StudyHook

        return StudyHook(config, journal, monitor)

    if config.swap is not None:
        _hook_optimizers(make_hook, journal.refuse)


def _start_advised(advice: Advice) -> None:
    trackers = Trackers(RunLabel(advice.name))
    trackers.install()

    def refuse(reason: str) -> NoReturn:
        sys.exit(f"steepest: {reason}")

    def make_hook() -> "StepHook":
        from steepest.runners.command.inside.advice_hook import AdviceHook

        return AdviceHook(advice, trackers, refuse)

    _hook_optimizers(make_hook, refuse)


def _hook_optimizers(make_hook: "Callable[[], StepHook]", refuse: Callable[[str], NoReturn]) -> None:
    """Hook each optimizer that is built. A process that builds none, such as a launcher, imports nothing more."""
    hook: StepHook | None = None

    def build(original: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        nonlocal hook
        original(optimizer, *args, **kwargs)
        if hook is None:
            if (version := sys.modules["torch"].__version__) < OLDEST_TORCH:  # torch compares these as versions.
                refuse(f"The script has torch {version}, and replacing its optimizer needs {OLDEST_TORCH} or later.")
            try:
                hook = make_hook()
            except ImportError as error:
                refuse(f"The script's Python, {sys.executable}, needs torch and NumPy: {error}.")
        hook.register(optimizer)

    for method in "__init__", "__setstate__":
        wrap_when_imported("torch.optim.optimizer", f"Optimizer.{method}", build)
    watch_trainers()
