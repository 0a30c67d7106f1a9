"""Sees how a script's process ends, which a pipe or a signal handler hides from the command's exit status."""

import atexit
import builtins
import ctypes
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from steepest.runners.command.inside.patching import when_imported, wrap, wrap_when_imported
from steepest.runners.command.inside.protocol import RESUMES, ChildConfig, Journal
from steepest.runners.command.inside.step_log import StepLog
from steepest.runners.command.inside.trackers import Trackers
from steepest.runners.divergence import CHECK_EVERY_STEPS, has_diverged, weights_to_watch

EXIT_STATUS = "exit-status-"  # With a process's id, this names a file in the channel.
# With these a scheduler or a person asks a job to save its work and stop.
_STOP_SIGNALS = {"SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU"}
_LOADERS = {"torch": "load", "safetensors.torch": "load_file", "numpy": "load", "pickle": "load"}


class ProcessMonitor:
    """Notes the events that tell whether a study's run finished, and stops one that diverges or resumes a checkpoint.

    Args:
        config: What the study tells this process.
        journal: Takes the events, and halts the run.
    """

    def __init__(self, config: ChildConfig, journal: Journal) -> None:
        self.config, self.journal, self.step_log = config, journal, StepLog(config.home)
        label, swap = config.label, config.swap
        if label and swap and "lr" in label.settings:
            label = replace(label, lr_factor=1.0 if swap.settings is None else label.settings["lr"] / swap.own_rate)
        self.trackers = Trackers(label, self.step_log)
        self.at_exit: Callable[[], None] = lambda: None
        self.process, self.is_training = os.getpid(), False
        self.exit_status, self.signal_pipe, self.signals = 0, -1, b""
        # For each optimizer, the ids of the weights that were not finite to begin with.
        self.unwatched: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()
        # Of the files that are older than the run: those loaded before training, and the tensors of those loaded later.
        self.old_files: dict[str, int] = {}
        self.old_tensors: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.has_old_weights = False  # Whether the model has been given such tensors since its last step.

    def install(self) -> None:
        """Hook into Python, torch and the trackers."""
        self.journal.note("began", parent=os.getppid(), is_one_liner=sys.argv[:1] == ["-c"])
        sys.addaudithook(self.step_log.audit)
        self.trackers.install()
        self._listen_for_signals()
        atexit.register(self._note_ending)
        _keep_exit_status(os.path.join(self.journal.channel, f"{EXIT_STATUS}{os.getpid()}"))
        for owner, function in (sys, "exit"), (builtins, "exit"), (builtins, "quit"):
            wrap(owner, function, self._exit)
        wrap(os, "_exit", self._exit_at_once)  # A forked process ends this way, and skips `atexit`.
        for module, function in _LOADERS.items():
            wrap_when_imported(module, function, self._load)
        wrap_when_imported("torch", "nn.Module.load_state_dict", self._load_state_dict)
        if self.config.swap is None:  # Nothing else will then call `before_step`.
            when_imported("torch.optim.optimizer", lambda module: module.register_optimizer_step_pre_hook(self._step))
        if hasattr(os, "register_at_fork"):  # A signal to a data loader's worker does not concern the run.
            os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))

    def before_step(self, steps: int, optimizers: Sequence[Any]) -> None:
        """Call this before each step of the script's optimizers, with the number of steps that they have taken."""
        if self.process != os.getpid():  # This process was forked to train.
            self.process, self.is_training = os.getpid(), False
            self._listen_for_signals()
        if not self.is_training:
            self.is_training = True
            self.journal.note("training", parent=os.getppid())
        for optimizer in optimizers:
            if optimizer not in self.unwatched:
                weights = _parameters(optimizer)
                self.unwatched[optimizer] = {*map(id, weights)} - {*map(id, weights_to_watch(weights))}
        self.exit_status, self.has_old_weights = 0, False  # The script trains on, whatever it did before.
        self.step_log.before_step(steps)
        if steps % CHECK_EVERY_STEPS == 0:
            self._refuse_resuming()
            if steps:
                self._stop_if_diverged()

    def before_halt(self) -> None:
        """Call this before the script is ended in mid-run, so that its scores and logs are whole."""
        if has_diverged(self._weights()):
            self.journal.note("diverged")
        self.step_log.mark(is_last=True)
        self.trackers.close()

    def _step(self, optimizer: Any, *_: Any) -> None:
        if not sys.modules["torch"].compiler.is_compiling():
            self.before_step(self.step_log.steps or 0, [optimizer])

    def _weights(self) -> list[Any]:
        pairs = self.unwatched.items()
        return [weight for optimizer, ids in pairs for weight in _parameters(optimizer) if id(weight) not in ids]

    def _stop_if_diverged(self) -> None:
        if has_diverged(self._weights()):
            self.before_halt()
            self.journal.halt()

    def _load(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loaded = original(*args, **kwargs)
        source = next(iter((*args, *kwargs.values())), None)
        path = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
        is_file = isinstance(path, str | os.PathLike) and os.path.isfile(path)
        if path and is_file and (changed := os.stat(path).st_mtime_ns) < self.config.began:
            if self.is_training:
                self.old_tensors.update({id(tensor): tensor for tensor in _tensors_in(loaded)})
            else:
                self.old_files[os.path.abspath(path)] = changed
        return loaded

    def _refuse_resuming(self) -> None:
        """A script that loads a file before its first step, and later writes it anew, has resumed from it."""
        for path, changed in self.old_files.items():
            if os.path.isfile(path) and os.stat(path).st_mtime_ns != changed:
                self.journal.refuse(RESUMES.format(f"it loaded {os.path.relpath(path)}, and then saved over it"))

    def _load_state_dict(
        self, original: Callable[..., Any], module: Any, state_dict: Any, *args: Any, **kw: Any
    ) -> Any:
        """Loading a checkpoint would wipe out the signs of divergence, and an old one the whole run."""
        if self.is_training and self.process == os.getpid():
            trained = {*map(id, self._weights())}
            if any(id(parameter) in trained for parameter in module.parameters()):
                self._stop_if_diverged()
                self.has_old_weights = any(id(tensor) in self.old_tensors for tensor in _tensors_in(state_dict))
        return original(module, state_dict, *args, **kw)

    def _listen_for_signals(self) -> None:
        """Have Python write the number of each signal that the script handles to a pipe, whatever its handler does."""
        with suppress(ValueError, OSError, AttributeError):  # This is not the main thread, or it is Windows.
            pipe = os.pipe()
            for end in pipe:
                os.set_blocking(end, False)
            signal.set_wakeup_fd(pipe[1], warn_on_full_buffer=False)
            self.signal_pipe = pipe[0]

    def _exit(self, original: Callable[..., Any], code: Any = None) -> None:
        if threading.current_thread() is threading.main_thread():
            self.exit_status = int(code) if isinstance(code, int) else int(code is not None)
        original(code)

    def _exit_at_once(self, original: Callable[..., Any], status: int) -> None:
        try:
            self.exit_status = status
            self._note_ending()
        finally:
            original(status)

    def _note_ending(self) -> None:
        if self.process != os.getpid():
            return
        self._refuse_resuming()
        self.at_exit()
        with suppress(OSError):
            self.signals += os.read(self.signal_pipe, 1 << 16)
        names = [number.name for number in signal.Signals if number.name in _STOP_SIGNALS and number in self.signals]
        error = getattr(sys, "last_value", None)  # Python keeps an uncaught exception here.
        self.step_log.mark(is_last=True)
        facts = {"status": self.exit_status, "signals": names, "has_old_weights": self.has_old_weights}
        self.journal.note("ended", error=None if error is None else type(error).__name__, **facts)
        with suppress(RuntimeError):  # A broken device cannot show its weights.
            if has_diverged(self._weights(), raised=error is not None or self.exit_status != 0):
                self.journal.note("diverged")


def _keep_exit_status(file: str) -> None:
    """Have the C library append the exit status to a file, as one byte. Python shows `raise SystemExit(1)` to no hook.

    Only glibc has `on_exit`. It calls a function with the status and a pointer, which is just what `fputc` takes.
    """
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "on_exit"):
        libc.fopen.restype = ctypes.c_void_p
        if stream := libc.fopen(os.fsencode(file), b"ae"):
            libc.on_exit(libc.fputc, ctypes.c_void_p(stream))


def _parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _tensors_in(loaded: Any) -> Iterator[Any]:
    if isinstance(loaded, dict):
        for value in loaded.values():
            yield from _tensors_in(value)
    elif isinstance(loaded, sys.modules["torch"].Tensor):
        yield loaded
