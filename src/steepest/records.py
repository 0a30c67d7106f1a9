"""What a study knows, as plain data: training writes it, the store keeps it, and reports read it."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from steepest.summary import Summary

# An "undefined" run trained soundly, but its metric is no number, as a correlation with constant outputs is not.
Status = Literal["ok", "diverged", "undefined", "failed"]
Stage = Literal["pilot", "grid", "tune", "confirm", "timing", "imported"]

PILOT = -1  # It stands in place of a repeat's number.
OWN_SCHEDULE = "own"  # As a schedule's name, it means that the user's loop or script has its own.
USERS_SCHEDULE = "your_schedule"  # As a schedule's name, it means that the user gave a function.
UNTRAINED = ""  # As an optimizer's name, it asks for the score of the initial model.
UNTOUCHED = "untouched"  # This contender is the user's own script, as it stands.
LENGTHS = "steps", "epochs"  # A run's length varies along these axes.
SHORT_LENGTH = 0.2  # A short run trains for this share of a whole run.
SHORTEN_FROM_STEPS = 1000  # Short runs are the default for runs at least this long.


def usual_baseline(names: Collection[str]) -> str:
    """Return the optimizer that the others are measured against if the user names none."""
    return "adamw" if "adamw" in names else next(iter(names))


@dataclass(slots=True)
class Curves:
    """A run's progress. Every run of a study is measured at the same steps; a diverged run's lists end early."""

    train_steps: list[int] = field(default_factory=list)
    train_loss: list[float] = field(default_factory=list)  # the mean since the previous point
    held_out_steps: list[int] = field(default_factory=list)  # on the split named by `TaskFacts.curve_split`
    held_out_metric: list[float] = field(default_factory=list)
    held_out_loss: list[float] = field(default_factory=list)
    # Seconds of training up to each point, without scoring. Empty where a run has no time of its own.
    train_seconds: list[float] = field(default_factory=list, compare=False)
    held_out_seconds: list[float] = field(default_factory=list, compare=False)


@dataclass(frozen=True, slots=True)
class Reading:
    """What a run read from outside its code, such as "file:config.json", and one hash of all that it found there."""

    names: tuple[str, ...] = ()
    digest: str = ""


@dataclass(slots=True)
class Outcome:
    """How one run ended. Numbers are finite or None; only an `ok` run has scores."""

    status: Status
    val: float | None = None  # None when the study has no validation data
    test: float | None = None  # None in a pilot or tuning run, which never touches the test data
    test_loss: float | None = None
    seconds: float | None = None  # the run's own; None if it was trained in a stack, or was not timed
    curves: Curves = field(default_factory=Curves)
    error: str | None = None  # the traceback of a failed run
    artifacts: dict[str, bytes] = field(default_factory=dict)  # from the task's `artifacts` function
    metrics: dict[str, float | None] = field(default_factory=dict)  # further test metrics, which are not judged
    worker_seconds: float = 0.0  # what it cost: runs that were trained together share their time equally
    ways: list[str] = field(default_factory=list)  # the speed-ups that the run was trained with
    ignored_length: bool = False  # it was asked to be short, and the user's code trained it whole
    attempts: int = field(default=1, compare=False)  # how often it was started; all attempts but the last failed
    is_cold: bool = field(default=False, compare=False)  # it came first and warmed things up, so it is in no timing
    reading: Reading = field(default=Reading(), compare=False, repr=False)


@dataclass(slots=True)
class Run:
    """One model, trained once, as results hold it and as callbacks are given it."""

    optimizer: str
    repeat: int  # -1 in the pilot
    trial: int
    hyperparameters: dict[str, Any]  # tuned and fixed together, as JSON values; `lr` is there if the optimizer has one
    outcome: Outcome
    stage: Stage = "grid"
    length: float = 1.0  # 1.0, or a short run's share of a whole one


@dataclass(frozen=True, slots=True, eq=False)
class Planned:
    """A run to train, as `Study.ask` returns it. Runs with the same `seed` are compared in pairs."""

    name: str  # The name of the optimizer.
    settings: dict[str, Any]  # Its hyperparameters, tuned and fixed together.
    seed: int  # It is under 2³².
    stage: Stage
    repeat: int
    trial: int
    steps: int | None = None  # its length, where the study sets that
    length: float = 1.0  # 1.0, or a short run's share of a whole one

    @property
    def is_tested(self) -> bool:
        """Whether the run is scored on the test data."""
        return self.stage not in ("pilot", "tune", "timing")


def count_whole_runs(runs: Iterable[Planned]) -> float:
    """Return what these runs cost of a budget. A short run costs its length, and the untrained model nothing."""
    return sum(run.length for run in runs if run.name != UNTRAINED)


@dataclass(slots=True)
class Dimension:
    """One tuned hyperparameter: a list of `choices`, or a distribution between `low` and `high` (None: unbounded)."""

    description: str  # such as "loguniform(0.001, 0.1)"
    low: float | None = None
    high: float | None = None
    log: bool = False
    choices: list[Any] | None = None


@dataclass(slots=True)
class ContenderFacts:
    """One optimizer, as the study ran it."""

    name: str
    factory: str  # for display in code, such as "steepest.optim.Adam" or "MyOptimizer"; never imported
    parameters: str  # its first argument in that code, such as "model.parameters()"
    schedule: str  # a built-in one's name, OWN_SCHEDULE or USERS_SCHEDULE
    trials: int  # runs in each repeat: the study's `trials`, or 1 if it has nothing to tune
    space: dict[str, Dimension] = field(default_factory=dict)  # `lr` is missing until its pilot has finished
    fixed: dict[str, Any] = field(default_factory=dict)
    has_modes: bool = False  # whether it needs `train()` and `eval()` calls
    step_seconds: float | None = None  # one `step()` on this model, timed apart from the runs
    state_bytes: int | None = None
    script: dict[str, Any] | None = None  # with a Command, the script's own optimizer; empty if nothing was replaced
    defaults: dict[str, Any] = field(default_factory=dict)  # the settings that were left to its class, as JSON values
    same_rule_as: str | None = None  # such as "AdamW", if on this model it does nothing of its own
    decoupled: bool = False  # whether `factory` is wrapped in `steepest.decoupled`
    tunes_warmup: bool = False  # whether its setting `warmup` belongs to the schedule
    steps: int | None = None  # at equal time, in place of the task's

    @property
    def is_adamw(self) -> bool:
        """Whether it does what AdamW does. Adam differs from it only in a decay that is added to the gradient."""
        kind = self.factory.removeprefix("steepest.optim.").removeprefix("torch.optim.")
        decays = self.fixed.get("weight_decay") or "weight_decay" in self.space
        is_alike = kind == "AdamW" or (kind == "Adam" and (not decays or self.fixed.get("decoupled_weight_decay")))
        return self.same_rule_as == "AdamW" or bool(is_alike and not self.fixed.get("amsgrad") and self.script is None)


@dataclass(slots=True)
class TaskFacts:
    """The model, data and training length."""

    name: str
    metric: str  # "accuracy" (a fraction), "loss", or the name of the user's function
    higher_is_better: bool
    steps: int | None  # None, like the next three, where the user's own loop keeps it to itself
    epochs: int | None
    batch_size: int | None  # None when the user's own loader makes the batches
    parameters: int | None  # trainable ones
    examples: dict[str, int | None]  # by split: "train", "test" and, if used, "val"; None when not known
    split_afresh: list[str]  # the splits that each repeat takes off the training data
    curve_split: Literal["val", "test"]  # "test" only when nothing is tuned
    notes: list[str] = field(default_factory=list)  # caveats that every report must show
    score_at: str = "end"
    ways: dict[str, str] = field(default_factory=dict)  # each speed-up, and why it was not used; "" if it was

    @classmethod
    def of_own_loop(cls, name: str, metric: str, higher_is_better: bool, steps: int | None = None) -> "TaskFacts":
        """Return the facts of a user's own loop, which keeps its model and data to itself."""
        return cls(name, metric, bool(higher_is_better), steps, None, None, None, {}, [], "val")

    @property
    def sign(self) -> int:
        """1 if a higher score is better, and -1 if a lower one is."""
        return 1 if self.higher_is_better else -1

    @property
    def known_resolution(self) -> float:
        """The step between possible scores; 0 if only the scores can tell."""
        return 1 / examples if self.metric == "accuracy" and (examples := self.examples.get("test")) else 0.0


@dataclass(slots=True)
class Activity:
    """What a study is doing at this moment. Counts are in whole runs."""

    running: list[str]  # a label for each run in training, such as "muon (lr=0.02, short)"
    spent: float
    left: float  # at the most
    expected_end: float | None  # as from `time.time()`; None until a run has been timed


@dataclass(slots=True)
class StudyRecord:
    """A whole study. `runs` holds complete repeats only, so no contender is ever short of trials."""

    task: TaskFacts
    contenders: list[ContenderFacts]
    planned_repeats: int
    trials: int
    seed: int
    baseline: str | None
    environment: dict[str, str]  # versions and hardware: "steepest", "torch", "python", "device", "precision", ...
    sequential: bool = False  # cut short, still running, or extended after a verdict
    pilot: list[Run] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    untrained: list[Outcome] = field(default_factory=list)  # the initial model's scores, one for each complete repeat
    command: str = ""  # a hash of the optimizers and settings, which the studies of one suite must share
    design: dict[str, Any] = field(default_factory=lambda: {"kind": "grid"})  # the design's account of itself, as JSON
    target: float | None = None  # the score that speed-ups are measured to, in place of the baseline's last
    equal: str = "steps"  # or "time"
    scale: str = "linear"  # with "log", the scores here are logarithms, and so is the target
    axis: str | None = None  # what is varied, if the study is one point of several
    value: Any = None  # on that axis
    is_warm: bool = False  # whether tuning started from the settings of the point before
    summary: Summary | None = None  # what the design concluded from these runs
    activity: Activity | None = None  # set only while `compare` is working on the study

    @property
    def complete_repeats(self) -> int:
        """How many repeats of a grid are complete. A user's own loop has no untrained scores to count them by."""
        return len(self.untrained) or 1 + max((run.repeat for run in self.runs), default=-1)
