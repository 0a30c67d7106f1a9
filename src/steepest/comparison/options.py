"""What one call of `compare` or `reproduce` asks of each of its studies."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from steepest.comparison.progress import Display
from steepest.contenders.tuning import Tuning
from steepest.errors import SteepestError
from steepest.execution.devices import unusable_gpu
from steepest.execution.site import Site
from steepest.records import Run
from steepest.study.designs.choice import Plan

Callback = Callable[[Run], object]


@dataclass
class CallOptions:
    optimizers: Any
    tuning: Tuning
    plan: Plan
    site: Site
    display: Display
    seconds: float = math.inf  # for all the studies together
    callbacks: Sequence[Callback] = ()
    started: float = field(default_factory=monotonic)
    keeps_weights: bool = False
    variant: Any = None  # whatever else makes one command's studies differ from another's
    arguments: Mapping[str, Any] = field(default_factory=dict)  # as the user gave them
    command: str = ""  # a hash of the optimizers and options, which the first study sets

    def __post_init__(self) -> None:
        self.callbacks = [self.callbacks] if callable(self.callbacks) else list(self.callbacks)
        if not all(map(callable, self.callbacks)):
            raise SteepestError("callbacks must be functions of a run.")
        if self.site.environment["device"] == "cpu" and self.site.has_default_device and (warning := unusable_gpu()):
            self.display.say(warning)
