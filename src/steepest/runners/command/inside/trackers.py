"""Makes W&B and TensorBoard describe the run that is really trained, and records the numbers that they are given."""

import inspect
import json
import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from steepest.runners.command.inside.patching import when_imported, wrap, wrap_when_imported
from steepest.runners.command.inside.step_log import StepLog, process_rank

LOGGED = "logged.jsonl"  # In the run's folder.
WANDB, TENSORBOARD = "wandb", "tensorboard"

# The keys under which scripts and libraries keep these in a W&B config.
_OPTIMIZER_KEYS = {"optimizer", "optimizer_name", "optim", "opt"}
_CLASS_KEYS = {"name", "type", "_target_", "class_path"}  # These name it inside a section such as `optimizer`.
_SETTING_KEYS = {"lr": "lr", "learning_rate": "lr", "weight_decay": "weight_decay"}


@dataclass(frozen=True)
class RunLabel:
    """What a tracker is told about a run.

    Args:
        optimizer: The name of the optimizer that takes the steps.
        settings: Its learning rate, and its other settings.
        replaces_optimizer: Whether it is another one than the script believes it has.
        group: The name that the runs of one study share.
        name: The run's own name.
        facts: More for the config, such as the run's seed, stage and length.
        lr_factor: What each of the script's learning rates is multiplied by, or None if it is told its rate.
    """

    optimizer: str
    settings: dict[str, Any] = field(default_factory=dict)
    replaces_optimizer: bool = False
    group: str = ""
    name: str = ""
    facts: dict[str, Any] = field(default_factory=dict)
    lr_factor: float | None = None

    def corrected(self, key: Any, value: Any, section: Any = None) -> Any:
        """Return what is true of this run, where the script's config holds `value` under `key`."""
        if isinstance(value, dict) and key not in ("steepest", "_wandb"):
            return {name: self.corrected(name, part, key) for name, part in value.items()}
        names_optimizer = key in _OPTIMIZER_KEYS or (key in _CLASS_KEYS and section in ("optimizer", "optim"))
        if names_optimizer and self.replaces_optimizer and isinstance(value, str):
            return self.optimizer
        if _SETTING_KEYS.get(key) == "lr" and self.lr_factor is not None and isinstance(value, int | float):
            return float(f"{value * self.lr_factor:.12g}")  # Its groups or optimizers may each have their own.
        return self.settings.get(_SETTING_KEYS.get(key, ""), value)


class Trackers:
    """Hooks into the trackers that the script imports.

    Args:
        label: The run's description, or None for a probe, which W&B never hears of.
        step_log: That of a study's run. With None the run is the user's own, and only its W&B config is corrected.
    """

    def __init__(self, label: RunLabel | None, step_log: StepLog | None = None) -> None:
        self.label, self.step_log, self.home = label, step_log, step_log.home if step_log else ""
        self.wandb_runs: list[Any] = []
        self.writers: list[Any] = []
        self.event_root = os.path.join(self.home, TENSORBOARD, label.name.replace("/", "-")[:100] if label else "")
        self.event_folders: dict[str, str] = {}  # Where the events go, for each folder that the script named.

    def install(self) -> None:
        """Hook into each tracker, once the script imports it."""
        when_imported("wandb", self._hook_wandb)
        if self.step_log:
            for variable in "WANDB_SWEEP_ID", "WANDB_RESUME_FROM", "WANDB_FORK_FROM":  # No argument overrules these.
                os.environ.pop(variable, None)
            for module in "tensorboard.summary.writer.event_file_writer", "tensorboardX.event_file_writer":
                wrap_when_imported(module, "EventFileWriter.__init__", self._open_events)
                wrap_when_imported(module, "EventFileWriter.add_event", self._add_event)
            # W&B's `sync_tensorboard` sits between the two kinds of writer, and must learn of the new folder.
            for module in "torch.utils.tensorboard.writer", "tensorboardX.writer":
                wrap_when_imported(module, "FileWriter.__init__", self._open_events)

    def relabel(self, label: RunLabel) -> None:
        """Describe the run anew, as when its learning rate is known only after its first steps."""
        self.label = label
        for run in self.wandb_runs:
            self._publish_config(run)

    def close(self) -> None:
        """Write out what the trackers hold, before the script is stopped."""
        for writer in self.writers:
            with suppress(Exception):  # The script may have closed it.
                writer.flush()
        for run in self.wandb_runs:
            run.finish()

    def _record(self, source: str, numbers: Mapping[str, float], place: str = "") -> None:
        if numbers and self.step_log:
            row = {"source": source, "place": place, "rank": process_rank(), **self.step_log.now(), "numbers": numbers}
            with open(os.path.join(self.home, LOGGED), "ab", buffering=0) as file:
                file.write(json.dumps(row).encode() + b"\n")

    def _hook_wandb(self, wandb: Any) -> None:
        if not hasattr(wandb, "sdk"):  # Where W&B is not installed, this is a folder of logs.
            return
        run_class = wandb.sdk.wandb_run.Run
        wrap(wandb, "init", partial(self._init_wandb, wandb))
        wrap(run_class, "_config_callback", self._send_config)
        if self.step_log:
            run_class.name = property(run_class.name.fget, lambda run, name: None)  # The script cannot rename it.
            wrap(run_class, "log", partial(self._log_wandb, ""))
            wrap(wandb.sdk.wandb_summary.Summary, "update", partial(self._log_wandb, "summary"))

    def _init_wandb(self, wandb: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        options = dict(zip(inspect.signature(original).parameters, args, strict=False)) | kwargs
        if self.label is None:
            options["mode"] = "disabled"
        elif self.step_log:
            # With an id of its own, the run can neither resume nor overwrite one of the user's.
            options |= {"id": uuid.uuid4().hex[:12], "resume": "never", "dir": self.home}
            options |= {"name": self.label.name, "group": self.label.group, "job_type": self.label.facts.get("stage")}
            for name in "resume_from", "fork_from":
                options.pop(name, None)
        run = original(**options)
        if not run.disabled:
            self.wandb_runs.append(run)
            self._publish_config(run)
        else:  # A disabled run has a `log` of its own, which drops everything.
            wandb.log = run.log = partial(self._log_wandb, "", lambda *_, **__: None, run)
        return run

    def _publish_config(self, run: Any) -> None:
        if self.label is not None:
            truth = {"optimizer": self.label.optimizer, **self.label.settings}
            config = truth | self.label.corrected("", dict(run.config.items())) | {"steepest": truth | self.label.facts}
            type(run)._config_callback.__wrapped__(run, data=config)  # It must not be corrected a second time.

    def _send_config(
        self, original: Callable[..., None], run: Any, key: Any = None, val: Any = None, data: Any = None
    ) -> None:
        """Correct only what W&B stores, since the script may read its own learning rate from `wandb.config`."""
        if self.label is not None:
            val = self.label.corrected(key, val) if isinstance(key, str) else val
            data = data and self.label.corrected("", data)
        original(run, key=key, val=val, data=data)

    def _log_wandb(self, place: str, original: Callable[..., Any], owner: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(owner, *args, **kwargs)
        self._record(WANDB, dict(_numbers_in(args[0] if args else kwargs.get("data", {}))), place)
        return result

    def _open_events(self, original: Callable[..., None], writer: Any, *args: Any, **kwargs: Any) -> None:
        folder = str(args[0] if args else kwargs.pop("logdir", None) or kwargs.pop("log_dir"))
        if not folder.startswith(self.event_root):  # `add_scalars` opens further writers inside the first one's folder.
            if "://" not in folder:
                os.makedirs(folder, exist_ok=True)  # The script may keep other files there.
            target = os.path.join(self.event_root, os.path.basename(os.path.normpath(folder)))
            if folder not in self.event_folders and target in self.event_folders.values():
                target += f"-{len(self.event_folders)}"
            folder = self.event_folders.setdefault(folder, target)
        original(writer, folder, *args[1:], **kwargs)
        self.writers.append(writer)

    def _add_event(self, original: Callable[..., None], writer: Any, event: Any, *args: Any, **kwargs: Any) -> None:
        original(writer, event, *args, **kwargs)
        numbers = {}
        for value in event.summary.value:
            if value.HasField("simple_value"):
                numbers[value.tag] = value.simple_value
            elif value.metadata.plugin_data.plugin_name == "scalars":
                for number in *value.tensor.float_val, *value.tensor.double_val:
                    numbers[value.tag] = number
        self._record(TENSORBOARD, numbers, os.path.relpath(writer.get_logdir(), self.event_root))


def _numbers_in(logged: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Yield the scalars among what was logged. W&B joins nested keys with dots."""
    for key, value in logged.items():
        if isinstance(value, Mapping):
            yield from _numbers_in(value, f"{prefix}{key}.")
        elif hasattr(value, "__float__"):
            with suppress(TypeError, ValueError, RuntimeError):  # An array is no scalar.
                yield f"{prefix}{key}", float(value.item() if hasattr(value, "item") else value)
