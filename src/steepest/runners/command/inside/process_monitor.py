"""Sees how a script's process ends, which a pipe or a signal handler hides from the command's exit status."""

import atexit
import builtins
import ctypes
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from steepest.runners.command.inside.patching import when_imported, wrap
from steepest.runners.command.inside.step_log import Marks
from steepest.runners.command.inside.trackers import RunLabel, Trackers
from steepest.runners.divergence import CHECK_EVERY_STEPS, has_diverged, weights_to_watch

EXIT_STATUS = "exit-status-"  # With a process's id, this names a file in the channel.
# With these a scheduler or a person asks a job to save its work and stop.
_STOP_SIGNALS = {"SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU"}


def install(journal: Any, home: str, label: RunLabel | None, watches_steps: bool = False) -> "Witness":
    """Watch this process of a study's run.

    Args:
        journal: Takes the events, and halts the run.
        home: The run's folder.
        label: What trackers are told about the run, or None for a probe.
        watches_steps: Whether to count the steps of every torch optimizer, as nobody will call `before_step`.
    """
    witness = Witness(journal, home, label)
    journal.note("began", parent=os.getppid(), is_one_liner=sys.argv[:1] == ["-c"])
    witness.listen_for_signals()
    atexit.register(witness.note_ending)
    _keep_exit_status(os.path.join(journal.channel, f"{EXIT_STATUS}{os.getpid()}"))
    for owner, function in (sys, "exit"), (builtins, "exit"), (builtins, "quit"):
        wrap(owner, function, witness.exit)
    wrap(os, "_exit", witness.exit_at_once)
    for module, function in ("torch", "load"), ("safetensors.torch", "load_file"):
        when_imported(module, partial(wrap, name=function, around=witness.load))
    when_imported("torch", lambda torch: wrap(torch.nn.Module, "load_state_dict", witness.load_state_dict))
    if watches_steps:
        when_imported("torch.optim.optimizer", lambda module: module.register_optimizer_step_pre_hook(witness.any_step))
    if hasattr(os, "register_at_fork"):  # A signal to a data loader's worker does not concern the run.
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
    return witness


def _keep_exit_status(file: str) -> None:
    """Have the C library append the exit status to a file, as one byte. Python shows `raise SystemExit(1)` to no hook.

    Only glibc has `on_exit`. It calls a function with the status and a pointer, which is just what `fputc` takes.
    """
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "on_exit"):
        libc.fopen.restype = ctypes.c_void_p
        if stream := libc.fopen(os.fsencode(file), b"ae"):
            libc.on_exit(libc.fputc, ctypes.c_void_p(stream))


class Witness:
    """Notes the events from which `why_unfinished` tells whether a run finished, and stops one that has diverged."""

    def __init__(self, journal: Any, home: str, label: RunLabel | None) -> None:
        self.journal, self.marks = journal, Marks(home)
        self.trackers = Trackers(label, home, self.marks)
        self.process, self.began, self.is_training = os.getpid(), time.time(), False
        self.exit_status, self.signal_pipe, self.signals = 0, -1, b""
        self.has_old_weights = False  # Whether the model was loaded from a file that is older than the run.
        # For each optimizer, the ids of the weights that were not finite to begin with.
        self.unwatched: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()
        self.old_tensors: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def before_step(self, steps: int, optimizers: Sequence[Any]) -> None:
        """Call this before each step of the script's optimizers, with the number of steps that they have taken."""
        if self.process != os.getpid():  # This process was forked to train.
            self.process, self.is_training = os.getpid(), False
            self.listen_for_signals()
        if not self.is_training:
            self.is_training = True
            self.journal.note("training", parent=os.getppid())
        for optimizer in optimizers:
            if optimizer not in self.unwatched:
                weights = _parameters(optimizer)
                self.unwatched[optimizer] = {*map(id, weights)} - {*map(id, weights_to_watch(weights))}
        self.exit_status, self.has_old_weights = 0, False  # The script trains on, whatever it did before.
        self.marks.before_step(steps)
        if steps and steps % CHECK_EVERY_STEPS == 0:
            self._stop_if_diverged()

    def any_step(self, optimizer: Any, *_: Any) -> None:
        if not sys.modules["torch"].compiler.is_compiling():
            self.before_step(self.marks.steps or 0, [optimizer])

    def end(self) -> None:
        """Call this before a short run is halted, so that its scores and logs are whole."""
        if has_diverged(self._weights()):
            self.journal.note("diverged")
        self.trackers.close()

    def _weights(self) -> list[Any]:
        pairs = self.unwatched.items()
        return [weight for optimizer, ids in pairs for weight in _parameters(optimizer) if id(weight) not in ids]

    def _stop_if_diverged(self) -> None:
        if has_diverged(self._weights()):
            self.end()
            self.journal.halt()

    def load(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loaded = original(*args, **kwargs)
        source = next(iter((*args, *kwargs.values())), None)
        path = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
        if self.is_training and isinstance(path, str | os.PathLike):
            with suppress(OSError):
                if os.path.getmtime(path) < self.began:
                    self.old_tensors.update({id(tensor): tensor for tensor in _tensors_in(loaded)})
        return loaded

    def load_state_dict(self, original: Callable[..., Any], module: Any, state_dict: Any, *args: Any, **kw: Any) -> Any:
        """Loading a checkpoint would wipe out the signs of divergence, and an old one the whole run."""
        if self.is_training and self.process == os.getpid():
            trained = {*map(id, self._weights())}
            if any(id(parameter) in trained for parameter in module.parameters()):
                self._stop_if_diverged()
                self.has_old_weights = any(id(tensor) in self.old_tensors for tensor in _tensors_in(state_dict))
        return original(module, state_dict, *args, **kw)

    def listen_for_signals(self) -> None:
        """Python writes the number of each signal that the script handles to this pipe, whatever its handler does."""
        with suppress(ValueError, OSError, AttributeError):  # This is not the main thread, or it is Windows.
            pipe = os.pipe()
            for end in pipe:
                os.set_blocking(end, False)
            signal.set_wakeup_fd(pipe[1], warn_on_full_buffer=False)
            self.signal_pipe = pipe[0]

    def exit(self, original: Callable[..., Any], code: Any = None) -> None:
        if threading.current_thread() is threading.main_thread():
            self.exit_status = int(code) if isinstance(code, int) else int(code is not None)
        original(code)

    def exit_at_once(self, original: Callable[..., Any], status: int) -> None:
        try:
            self.exit_status = status
            self.note_ending()
        finally:
            original(status)

    def note_ending(self) -> None:
        if self.process != os.getpid():
            return
        with suppress(OSError):
            self.signals += os.read(self.signal_pipe, 1 << 16)
        names = [each.name for each in signal.Signals if each.name in _STOP_SIGNALS and each in self.signals]
        error = getattr(sys, "last_value", None)  # Python keeps an uncaught exception here.
        self.marks.mark(is_last=True)
        facts = {"status": self.exit_status, "signals": names, "has_old_weights": self.has_old_weights}
        self.journal.note("ended", error=None if error is None else type(error).__name__, **facts)
        with suppress(RuntimeError):  # A broken device cannot show its weights.
            if has_diverged(self._weights(), raised=error is not None or self.exit_status != 0):
                self.journal.note("diverged")


def _parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _tensors_in(loaded: Any) -> Iterator[Any]:
    if isinstance(loaded, Mapping):
        for value in loaded.values():
            yield from _tensors_in(value)
    elif isinstance(loaded, sys.modules["torch"].Tensor):
        yield loaded
