"""Starts the command once, with the working folder guarded, and gathers what it left."""

import itertools
import json
import os
import pickle
import re
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from steepest.errors import SteepestError
from steepest.files import DEFAULT_FOLDER
from steepest.runners.command.inside.orders import CHANNEL, HALT, JOURNAL, ORDERS, READS, Orders
from steepest.runners.command.mirror import Mirror, remove

OUTPUT, OUT = "output.txt", "out"
_SCRATCH, _CHANNEL = ".scratch", ".channel"
_BOOT = Path(__file__).parent / "inside" / "boot"


@dataclass(frozen=True)
class Finished:
    """All that one start of the command showed."""

    status: int | None  # None if it was halted
    output: bytes
    events: list[dict[str, Any]]
    reads: list[tuple[str, str]]  # kinds and names
    seconds: float
    began: int  # in nanoseconds
    file: Path  # of its output

    def all(self, event: str) -> list[dict[str, Any]]:
        return [each for each in self.events if each["event"] == event]

    def leading(self, event: str) -> list[dict[str, Any]]:
        """Those of the first process that trained."""
        lead = min(self.all("optimizer"), key=lambda each: each["rank"], default={}).get("process")
        return [each for each in self.all(event) if each["process"] == lead]


class Launcher:
    """Starts commands in `folder`. They see all its files and change none; what they keep goes under `outputs`."""

    def __init__(self, folder: Path, outputs: Path) -> None:
        self.folder, self.outputs = folder, outputs
        self.has_overlay: bool | None = None  # until it has been tried
        # Installed packages and downloads are caches, which every run would otherwise fill anew.
        caches = {Path.home() / ".cache", Path(sys.prefix), *(file.parent for file in folder.glob("*/pyvenv.cfg"))}
        self.caches = [cache for cache in caches if cache.is_dir() and folder in cache.resolve().parents]
        # As when the folder for checkpoints is a link to a larger disk.
        links = (link.resolve() for depth in ("*/", "*/*/") for link in folder.glob(depth) if link.is_symlink())
        apart = {each for each in links if not (each.is_relative_to(folder) or folder.is_relative_to(each))}
        self.linked = [str(each) for each in apart if each.is_dir() and _holds_results(each)]

    def launch(
        self,
        arguments: Sequence[str],
        variables: Mapping[str, str],
        orders: Orders,
        home: Path,
    ) -> Finished:
        """`home` is the run's own folder."""
        if not self.folder.is_dir():
            raise SteepestError(f"A worker has no folder {self.folder}. A Command needs a disk that all workers share.")
        with self._slot() as slot:
            remove(home)
            channel = home / _CHANNEL
            channel.mkdir(parents=True)
            orders = replace(orders, began=time.time_ns(), output=str(home / OUTPUT))
            (home / OUT).mkdir()
            (home / OUTPUT).touch()
            try:
                finished = self._overlaid(arguments, variables, orders, channel, slot)
                return finished or self._mirrored(arguments, variables, orders, channel, slot)
            finally:
                remove(channel)
                with suppress(OSError):
                    (home / OUT).rmdir()

    def halt(self, home: Path) -> None:
        """End a run, even one on another machine."""
        with suppress(FileNotFoundError):
            (home / _CHANNEL / HALT).touch()

    def tidy(self) -> None:
        """Remove the copies that no run is using."""
        for lock in (self.outputs / _SCRATCH).glob("*.lock"):
            with suppress(Timeout), FileLock(lock, timeout=0):
                remove(lock.with_suffix(""))

    @contextmanager
    def _slot(self) -> Iterator[Path]:
        """Scratch space that no other run has, in any process."""
        (self.outputs / _SCRATCH).mkdir(parents=True, exist_ok=True)
        for number in itertools.count():
            lock = FileLock(self.outputs / _SCRATCH / f"{number}.lock", timeout=0)
            with suppress(Timeout):
                lock.acquire()
                break
        try:
            yield self.outputs / _SCRATCH / str(number)
        finally:
            lock.release()

    def _overlaid(
        self, arguments: Sequence[str], variables: Mapping[str, str], orders: Orders, channel: Path, slot: Path
    ) -> Finished | None:
        if self.has_overlay is False:
            return None
        remove(scratch := slot / "layers")
        scratch.mkdir(parents=True)
        through = [channel.parent, *self.caches]
        layers: dict[str, Any] = {
            "scratch": str(scratch),
            "hidden": [str(self.outputs)],
            "through": list(map(str, through)),
        }
        layers |= {"linked": self.linked, "is_proven": bool(self.has_overlay)}
        try:
            finished = _supervised(arguments, self.folder, os.environ | variables, orders, channel, layers)
        finally:
            remove(scratch)
        self.has_overlay = finished is not None
        return finished

    def _mirrored(
        self, arguments: Sequence[str], variables: Mapping[str, str], orders: Orders, channel: Path, slot: Path
    ) -> Finished:
        mirror = Mirror(self.folder, slot / "copy", [self.outputs], [self.folder / DEFAULT_FOLDER, *self.caches])
        mirror.refresh()
        copy = mirror.place_of(self.folder)
        spared = [str(place) for place in (self.outputs, *self.caches)]

        def moved(text: str) -> str:
            """With the full paths that lead into the folder changed to lead into the copy."""
            parts = re.split("([=:,])", text)
            is_inside = (
                Path(part).is_relative_to(self.folder) and not part.startswith(tuple(spared)) for part in parts
            )
            return "".join(str(mirror.root) * inside + part for part, inside in zip(parts, is_inside, strict=True))

        environment = {name: moved(value) for name, value in (os.environ | variables).items()}
        orders = replace(orders, fenced=str(self.folder), unfenced=spared)
        try:
            finished = _supervised(list(map(moved, arguments)), copy, environment, orders, channel, None)
        finally:
            for path in mirror.rescue(self.outputs / "rescued"):
                warnings.warn(
                    f"{path} changed during a run. Its old content is in {self.outputs / 'rescued'}.", stacklevel=1
                )
        assert finished is not None
        return replace(finished, reads=[(kind, name.removeprefix(str(mirror.root))) for kind, name in finished.reads])


def _holds_results(folder: Path) -> bool:
    is_cache = (folder / "pyvenv.cfg").exists() or folder.is_relative_to(Path.home() / ".cache")
    return (
        not is_cache and folder.parts[1] not in ("dev", "proc", "sys") and not Path(sys.prefix).is_relative_to(folder)
    )


def _supervised(
    arguments: Sequence[str],
    folder: Path,
    environment: dict[str, str],
    orders: Orders,
    channel: Path,
    layers: dict[str, Any] | None,
) -> Finished | None:
    """None if the system allows no overlay."""
    (channel / ORDERS).write_bytes(pickle.dumps(orders, protocol=5))
    path = os.pathsep.join(filter(None, [str(_BOOT), environment.get("PYTHONPATH")]))
    environment = {"PYTHONHASHSEED": str(orders.seed), **environment, "PYTHONPATH": path, CHANNEL: str(channel)}
    request = {"arguments": arguments, "folder": str(folder), "environment": environment | {"PWD": str(folder)}}
    began = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "steepest.runners.command.supervisor"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])},
        start_new_session=True,  # Ctrl-C reaches only the driver, which then closes the pipe
    ) as supervisor:
        assert supervisor.stdin is not None
        assert supervisor.stdout is not None
        try:
            supervisor.stdin.write(json.dumps(request | {"output": orders.output, "layers": layers}).encode() + b"\n")
            supervisor.stdin.flush()
            _wait(supervisor, channel / HALT, orders)
        finally:
            supervisor.stdin.close()
            supervisor.wait()
        answer = json.loads(supervisor.stdout.read() or '{"status": -9}')
    if "no_overlay" in answer:
        return None
    if "unstartable" in answer:
        raise SteepestError(f"{arguments[0]} cannot be started: {answer['unstartable']}.")
    events, reads = (_lines(channel / name) for name in (JOURNAL, READS))
    output = Path(orders.output)
    seconds = time.perf_counter() - began
    return Finished(
        answer["status"], output.read_bytes(), events, list(map(tuple, reads)), seconds, orders.began, output
    )


def _wait(supervisor: subprocess.Popen[bytes], halt: Path, orders: Orders) -> None:
    printed, since = 0, time.monotonic()
    while supervisor.poll() is None and not halt.exists() and time.monotonic() - since < orders.patience:
        time.sleep(0.02)
        if (size := os.path.getsize(orders.output)) != printed:
            printed, since = size, time.monotonic()


def _lines(file: Path) -> list[Any]:
    return list(map(json.loads, file.read_bytes().split(b"\n")[:-1])) if file.exists() else []
