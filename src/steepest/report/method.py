"""How a study was run, in a paragraph fit for a paper."""

from collections.abc import Iterator

from steepest.analysis import Analysis
from steepest.records import OWN_SCHEDULE, USERS_SCHEDULE, StudyRecord
from steepest.report.units import SPLITS, count, duration, listing

_SCHEDULES = {
    "cosine": "a 5% warm-up and cosine decay",
    "linear": "a 5% warm-up and linear decay",
    "wsd": "a 5% warm-up, a constant rate, and linear decay over the last fifth",
    USERS_SCHEDULE: "a function of the user's",
    "warmup": "a 5% warm-up and then a constant rate",
    "constant": "a constant rate",
    OWN_SCHEDULE: "the training code's own",
}
_SOFTWARE = {"steepest": "steepest", "torch": "PyTorch", "python": "Python"}


def method(analysis: Analysis) -> str:
    """The task, the tuning, the statistics, and what it all ran on."""
    study = analysis.study
    design = _two_stages(analysis) if study.is_budgeted else [*_tuning(analysis), *_statistics(analysis)]
    return " ".join([*_training(study), *design, *_environment(study)])


def _training(study: StudyRecord) -> Iterator[str]:
    task = study.task
    scored = task.metric if study.has_one_score else f"test {task.metric}"
    yield f"We compared {count(len(study.contenders), 'optimizer')} on {task.name}, by {scored}."
    if task.steps is not None:
        model = "a model" if task.parameters is None else f"a model of {count(task.parameters, 'parameter')}"
        length = count(task.steps, "step")
        length = length if task.epochs is None else f"{count(task.epochs, 'epoch')} ({length})"
        batches = "" if task.batch_size is None else f" with batches of {task.batch_size:,}"
        yield f"Each run trained {model} for {length}{batches}."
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
    users = {
        _SCHEDULES[schedule]: [facts.name for facts in study.contenders if facts.schedule == schedule]
        for schedule in _SCHEDULES
    }
    usual, *others = sorted(users, key=lambda schedule: -len(users[schedule]))
    exceptions = "".join(f"; {listing(users[other])} used {other}" for other in others if users[other])
    yield f"The learning-rate schedule was {usual}{exceptions}."
    if any("warmup" in facts.space for facts in study.contenders):
        yield "The length of the warm-up was tuned, in place of 5%."


def _two_stages(analysis: Analysis) -> Iterator[str]:
    study, verdict = analysis.study, analysis.verdict
    if study.trials:
        tuned = listing(list(dict.fromkeys(name for facts in study.contenders for name in facts.space)))
        yield (
            f"First we tuned {tuned} by Bayesian search, with {count(study.trials, 'run')} for each optimizer that "
            "had as many settings to try, all on one seed."
        )
    counts = sorted({len(standing.scores) for standing in analysis.ranked})
    seeds = f"{counts[0]} to " * (len(counts) > 1) + count(analysis.repeats, "fresh seed")
    yield f"With its settings fixed, each was trained on {seeds} (study seed {study.seed}), the same ones for all."
    if verdict is None or len(analysis.ranked) < 2:
        yield "No statistical test was made."
        return
    yield (
        "From the third seed on, scores were compared by one-sided, group-sequential paired t-tests, and an optimizer "
        "that was beaten had no further seeds. An error rate of 0.05 was divided among the optimizers before the "
        "first of these seeds (weighted Bonferroni), and spent over the looks."
    )
    if verdict.gaps:
        yield f"Gaps to {study.baseline} have simultaneous 95% intervals that allow for those looks."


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
            "did was scored as the untrained model, or else below all other scores."
        )


def _statistics(analysis: Analysis) -> Iterator[str]:
    verdict, rivals = analysis.verdict, len(analysis.ranked)
    if verdict is None or rivals < 2:
        yield "No statistical test was made."
        return
    tests = "anytime-valid paired t-tests (mixture martingales)" if verdict.sequential else "paired t-tests"
    yield (
        f"Scores were compared by one-sided {tests}: a winner had to beat every rival at level 0.025, the "
        f"shortlist used level 0.025/{rivals - 1}, and the bound on the leader's regret 0.05/{rivals}."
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
