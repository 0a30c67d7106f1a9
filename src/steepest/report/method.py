"""Describes how a study was run, in a paragraph fit for a paper."""

from collections.abc import Iterator

from steepest.analysis import Analysis
from steepest.analysis.words import count, listing
from steepest.records import OWN_SCHEDULE, USERS_SCHEDULE, StudyRecord
from steepest.report.units import SPLITS, Units, duration

_SCHEDULES = {
    "cosine": "a 5% warm-up and cosine decay",
    "linear": "a 5% warm-up and linear decay",
    "wsd": "a 5% warm-up, a constant learning rate, and linear decay over the last fifth",
    USERS_SCHEDULE: "a function of the user's",
    "warmup": "a 5% warm-up and then a constant learning rate",
    "constant": "a constant learning rate",
    OWN_SCHEDULE: "the training code's own",
}
_SOFTWARE = {"steepest": "steepest", "torch": "PyTorch", "python": "Python"}


def method(analysis: Analysis) -> str:
    """Describe the task, the tuning, the statistics, and what it all ran on."""
    study = analysis.study
    sentences = [*_training(analysis), *_schedules(study), analysis.summary.method, *_runs(analysis)]
    return " ".join(filter(None, [*sentences, *_environment(study)]))


def _training(analysis: Analysis) -> Iterator[str]:
    study, task = analysis.study, analysis.study.task
    scored = Units(analysis).split + task.metric
    yield f"We compared {count(len(study.contenders), 'optimizer')} on {task.name}, by {scored}."
    if task.steps is not None:
        model = "a model" if task.parameters is None else f"a model of {count(task.parameters, 'parameter')}"
        length = count(task.steps, "step")
        length = length if task.epochs is None else f"{count(task.epochs, 'epoch')} ({length})"
        batches = "" if task.batch_size is None else f" with batches of {task.batch_size:,}"
        yield f"A whole run trained {model} for {length}{batches}."
    if study.equal == "time":
        yield f"That is the length for {study.baseline}; each other optimizer had the steps that fit in the same time."
    if study.is_warm:
        yield f"Tuning started from the settings that were found at the value of {study.axis} before this one."
    if task.score_at == "best":
        yield "A run's scores are those of its checkpoint that was best on validation data."
    if sizes := [f"{size:,} {name}" for split, name in SPLITS.items() if (size := task.examples.get(split))]:
        yield f"There were {listing(sizes)} examples."
    if task.split_afresh:
        splits = listing([SPLITS[split] for split in task.split_afresh])
        yield f"The {splits} data were split off the training data afresh in each repeat."


def _schedules(study: StudyRecord) -> Iterator[str]:
    users = {
        words: [facts.name for facts in study.contenders if facts.factory and facts.schedule == schedule]
        for schedule, words in _SCHEDULES.items()
    }
    if not any(users.values()):
        return
    usual, *others = sorted(users, key=lambda schedule: -len(users[schedule]))
    exceptions = "".join(f"; {listing(users[other])} used {other}" for other in others if users[other])
    yield f"The learning-rate schedule was {usual}{exceptions}."
    if any("warmup" in facts.space for facts in study.contenders):
        yield "The length of the warm-up was tuned, in place of 5%."


def _runs(analysis: Analysis) -> Iterator[str]:
    if analysis.summary.budget is not None:
        stages = [run.stage for run in analysis.study.runs]
        tuning, confirming = count(stages.count("tune"), "run"), stages.count("confirm")
        yield f"The study made {tuning} to tune and {confirming:,} to confirm (study seed {analysis.study.seed})."
    if short := [run.length for run in analysis.study.runs if run.length < 1]:
        yield (
            f"Of those, {count(len(short), 'short run')} trained for {max(short):.0%} of the length, with the schedule "
            "compressed. Short runs found settings, and only whole runs were ranked."
        )
    if retried := sum(run.outcome.attempts > 1 for run in analysis.study.runs):
        yield f"After a failure, {count(retried, 'run')} had to be started again."
    if analysis.summary.noise:
        yield f"The standard deviation between seeds was about {Units(analysis).gap(analysis.summary.noise)}."


def _environment(study: StudyRecord) -> Iterator[str]:
    environment = study.environment
    if software := [f"{name} {environment[key]}" for key, name in _SOFTWARE.items() if key in environment]:
        rest = "; ".join(f"{key}: {value}" for key, value in environment.items() if key not in _SOFTWARE)
        yield f"We used {listing(software)}" + (f" ({rest})." if rest else ".")
    if seconds := sum(run.outcome.worker_seconds or run.outcome.seconds or 0 for run in study.pilot + study.runs):
        yield f"Training took {duration(seconds)} of worker time."
