"""How a study was run, in a paragraph fit for a paper."""

from collections.abc import Iterator

from steepest.analysis import Analysis
from steepest.records import StudyRecord
from steepest.report.units import SPLITS, count, duration, listing

_SCHEDULES = {
    "cosine": "a 5% warm-up and cosine decay",
    "linear": "a 5% warm-up and linear decay",
    "warmup": "a 5% warm-up and then a constant rate",
    "constant": "a constant rate",
}
_SOFTWARE = {"steepest": "steepest", "torch": "PyTorch", "python": "Python"}


def method(analysis: Analysis) -> str:
    """The task, the tuning, the statistics, and what it all ran on."""
    study = analysis.study
    return " ".join([*_training(study), *_tuning(analysis), *_statistics(analysis), *_environment(study)])


def _training(study: StudyRecord) -> Iterator[str]:
    task = study.task
    length = count(task.steps, "step")
    if task.epochs is not None:
        length = f"{count(task.epochs, 'epoch')} ({length})"
    batches = "" if task.batch_size is None else f" with batches of {task.batch_size:,}"
    yield f"We compared {count(len(study.contenders), 'optimizer')} on {task.name}, by test {task.metric}."
    yield f"Each run trained a model of {count(task.parameters, 'parameter')} for {length}{batches}."
    if sizes := [f"{size:,} {name}" for split, name in SPLITS.items() if (size := task.examples.get(split))]:
        yield f"There were {listing(sizes)} examples."
    if task.split_afresh:
        splits = listing([SPLITS[split] for split in task.split_afresh])
        yield f"The {splits} data were split off the training data afresh in each repeat."
    users = {
        _SCHEDULES[schedule]: [facts.name for facts in study.contenders if facts.schedule == schedule]
        for schedule in _SCHEDULES
    }
    usual, *others = sorted(users, key=lambda schedule: -len(users[schedule]))
    exceptions = "".join(f"; {listing(users[other])} used {other}" for other in others if users[other])
    yield f"The learning-rate schedule was {usual}{exceptions}."


def _tuning(analysis: Analysis) -> Iterator[str]:
    study = analysis.study
    if piloted := [standing.name for standing in analysis.standings if standing.pilot]:
        who = "each optimizer" if len(piloted) == len(study.contenders) else listing(piloted)
        runs = count(max(len(standing.pilot) for standing in analysis.standings), "run")
        yield f"A pilot of {runs} at rates a decade apart, scored on validation data, set the range searched for {who}."
    repeats = f"{count(analysis.repeats, 'independent repeat')} (seed {study.seed})"
    if any(facts.space for facts in study.contenders):
        yield (
            f"In each of {repeats}, every optimizer with settings to tune had {count(study.trials, 'trial')} at "
            "scrambled Sobol points, and its score was the test result of the trial that was best on validation data."
        )
    else:
        yield f"No setting was tuned, and each optimizer was trained once in each of {repeats}."
    yield "Within a repeat, all runs shared the data split, the initial weights and the order of batches."
    if diverged := sum(standing.diverged for standing in analysis.standings):
        yield (
            f"Of {count(len(study.runs), 'run')}, {diverged:,} diverged; a repeat in which all of an optimizer's runs "
            "did was scored as the untrained model."
        )


def _statistics(analysis: Analysis) -> Iterator[str]:
    verdict, rivals = analysis.verdict, len(analysis.ranked)
    if verdict is None or rivals < 2:
        yield "No statistical test was made."
        return
    tests = "anytime-valid paired t-tests (mixture martingales)" if verdict.sequential else "paired t-tests"
    yield (
        f"Scores were compared by one-sided {tests}: a winner had to beat every rival at level 0.025, and the "
        f"shortlist and the bound on the leader's regret used level 0.05/{rivals}."
    )
    if verdict.gaps:
        yield f"Gaps to {analysis.study.baseline} have simultaneous 95% intervals (Bonferroni)."


def _environment(study: StudyRecord) -> Iterator[str]:
    environment = study.environment
    if software := [f"{name} {environment[key]}" for key, name in _SOFTWARE.items() if key in environment]:
        rest = "; ".join(f"{key}: {value}" for key, value in environment.items() if key not in _SOFTWARE)
        yield f"We used {listing(software)}" + (f" ({rest})." if rest else ".")
    if seconds := sum(run.outcome.worker_seconds or run.outcome.seconds or 0 for run in study.pilot + study.runs):
        yield f"Training took {duration(seconds)} of worker time."
