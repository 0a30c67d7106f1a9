"""What the driver tells a script's processes, and the journal in which they answer."""

import json
import math
import os
import sys
import time
from dataclasses import dataclass, field
from typing import Any, NoReturn

CHANNEL = "STEEPEST_CHANNEL"  # the environment variable that names the folder of these files
ORDERS, JOURNAL, READS, HALT = "orders", "journal", "reads", "halt"
TRYOUT_RATE = 1e-3  # stands for the script's rate in a probe, as a warm-up may start at zero


@dataclass(frozen=True)
class Swap:
    """What takes the script's steps. With no arguments, its own optimizer, untouched."""

    factory: bytes | None = None  # pickled, as it must not be loaded before torch; None: the script's own
    settings: bytes | None = None  # pickled too
    own_rate: float = 1.0  # the script's rate that `lr` stands for
    has_own_decay: bool = False


@dataclass(frozen=True)
class Orders:
    seed: int  # for the generators that the script leaves unseeded
    shift: int  # added to the seeds that it sets
    swap: Swap | None  # None: its optimizers are left alone
    watches_modes: bool = False
    tryouts: dict[str, Swap] | None = None  # for a probe, which tries these after one step, and halts
    patience: float = math.inf  # the seconds without output after which it counts as hung
    began: int = 0  # in nanoseconds
    output: str = ""  # the file that it prints to
    fenced: str | None = None  # a folder that it must not write to
    unfenced: list[str] = field(default_factory=list)  # but for these


class Journal:
    """Lines of JSON, each appended in one write, so that processes can share the file and die at any time."""

    def __init__(self, channel: str) -> None:
        self.channel = channel

    def note(self, event: str, **facts: Any) -> None:
        line = json.dumps({"event": event, "process": os.getpid(), **facts}) + "\n"
        with open(os.path.join(self.channel, JOURNAL), "ab", buffering=0) as file:
            file.write(line.encode())

    def refuse(self, reason: str) -> NoReturn:
        """Not by an exception, which the script might catch."""
        self.note("refusal", reason=reason)
        self.halt()

    def halt(self) -> NoReturn:
        """Have the driver end the whole command, lest a launcher go on to its next line."""
        for stream in sys.__stdout__, sys.__stderr__:
            if stream is not None and not stream.closed:
                stream.flush()
        open(os.path.join(self.channel, HALT), "ab").close()
        self.wait()

    def wait(self) -> NoReturn:
        while True:
            time.sleep(60)
