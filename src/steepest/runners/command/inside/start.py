"""Prepares a process before the first line of the script."""

import atexit
import io
import itertools
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from steepest.identity.watcher import paused
from steepest.runners.command.inside import seeds
from steepest.runners.command.inside.files import Checkpoints, Reads, fence
from steepest.runners.command.inside.orders import CHANNEL, ORDERS, Journal, Orders
from steepest.runners.command.inside.patching import when_imported, wrap
from steepest.seeds import derive

if TYPE_CHECKING:
    from steepest.runners.command.inside.takeover import Takeover


def start() -> None:
    if (channel := os.environ.get(CHANNEL)) is None:
        return
    with open(os.path.join(channel, ORDERS), "rb") as file:
        orders: Orders = pickle.load(file)
    journal = Journal(channel)
    journal.note("python")
    for stream in sys.stdout, sys.stderr:  # whole lines, in order, though processes share the file
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, write_through=False)
    if "--multiprocessing-fork" not in sys.orig_argv:  # such workers start in no fixed order
        seeds.seed_globals(_own_seed(orders.seed, channel))
    if orders.shift:
        seeds.shift_seeds(orders.shift)
    if orders.fenced is not None:
        fence(journal, orders.fenced, orders.unfenced)
    process = _Process(orders, journal)
    atexit.register(process.end)
    if orders.swap is not None:
        when_imported("torch.optim.optimizer", process.watch_optimizers)
    reads = Reads(channel).__enter__()
    for argument in sys.orig_argv[1:]:  # native code may be what reads it
        if os.path.isfile(path := argument.rpartition("=")[2]):
            reads.note_file(path)


def _own_seed(seed: int, channel: str) -> int:
    """Processes that seed nothing draw different numbers, as they do alone."""
    rank = os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or ""
    for place in itertools.count():
        with suppress(FileExistsError):
            os.mkdir(os.path.join(channel, f"process-{derive(0, rank)}-{place}"))
            break
    return derive(seed, rank, place)


class _Process:
    def __init__(self, orders: Orders, journal: Journal) -> None:
        self.orders, self.journal = orders, journal
        self.checkpoints = Checkpoints(journal, orders.began)
        self.takeover: Takeover | None = None

    def watch_optimizers(self, module: Any) -> None:
        for method in "__init__", "__setstate__":
            wrap(module.Optimizer, method, self._mark)

    def _mark(self, original: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        if self.takeover is None:
            with paused():
                from multiprocessing.util import Finalize

                try:
                    from steepest.runners.command.inside.takeover import Takeover
                except ImportError as error:
                    self.journal.refuse(f"Install steepest in the script's Python, {sys.executable}: {error}.")
                self.takeover = Takeover(self.orders, self.journal, self.checkpoints)
            Finalize(None, self.end, exitpriority=0)  # a forked process skips `atexit`
        self.takeover.mark(optimizer)

    def end(self) -> None:
        atexit.unregister(self.end)
        self.checkpoints.check()
        if self.takeover is not None:
            self.takeover.report(is_last=True)
